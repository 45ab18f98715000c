"""The market between spot and on-demand: queued, and then uninterrupted for a set time."""

import pytest

from supervisor.core import observations as seen
from supervisor.core.machines.runs import NOTICE_S
from tests.support.core_world import START, World, offer

HOUR, WEEK = 3600, 7 * 86400


def pool(zone="a", spot_price=1.0, longest_run_s=WEEK):
    return offer(zone, spot_price, flex_price=2, longest_run_s=longest_run_s, queue_patience_s=120)


class Flex(World):
    """A flex request is queued until the test starts it."""

    def answer_launch(self, instance):
        if instance.market != "flex":
            return super().answer_launch(instance)
        return seen.Queued(instance=instance.id, offer=instance.offer, market="flex", at=self.now)

    @property
    def states(self):
        return [f"{instance.market} {instance.state}" for instance in self.job.instances]

    @property
    def markets(self):
        return [attempt.market for attempt in self.job.attempts]

    def start(self, count=None):
        queued = [instance for instance in self.job.instances if instance.is_queued]
        self.tell(*map(self.launched, queued[:count]))


@pytest.mark.parametrize(
    ("spec", "run_s"),
    [
        ({}, WEEK),
        ({"work_s": 8 * HOUR}, 11 * HOUR),
        ({"work_s": 8 * HOUR, "min_nodes": 1, "max_nodes": 2}, 21 * HOUR),
        ({"work_s": 8 * HOUR, "max_runtime_s": 2 * HOUR}, 3 * HOUR),
        ({"work_s": 2 * WEEK}, WEEK),
    ],
)
def test_a_run_is_as_long_as_the_work_needs(spec, run_s):
    world = Flex([pool()], market="flex", **spec)
    assert {(i.market, i.run_s) for i in world.job.instances} == {("flex", run_s)}


def test_a_job_falls_back_to_flex_then_to_on_demand_and_climbs_down_again():
    world = Flex([pool()], empty="a", flex_after_s=600, on_demand_after_s=HOUR)
    assert "flex from 2027-01-15 08:10:00 UTC; on-demand from 2027-01-15 09" in world.job.reason
    world.wait(599)
    assert world.states == []
    world.wait(HOUR - 600)
    assert world.states == ["flex parked"]
    world.wait(1)
    assert world.states == ["on-demand booting"]

    world.train(HOUR)
    assert world.states == ["on-demand ready", "flex parked"]
    world.start()
    world.train(HOUR)
    assert world.states == ["flex ready"]
    world.empty.clear()
    world.train(HOUR)
    assert (world.markets, world.states) == (["on-demand", "flex", "spot"], ["spot ready"])


@pytest.mark.parametrize(
    "policy", [{"on_demand_after_s": 600}, {"work_s": HOUR, "deadline_at": START + 3 * HOUR}]
)
def test_flex_is_never_bought_unasked(policy):
    world = Flex([pool()], empty="a", **policy)
    world.wait(2 * HOUR)
    world.train(1200)
    assert world.markets == ["on-demand"]
    assert not any("flex" in event.message for event in world.events)


def test_spot_that_returns_first_withdraws_the_flex_request():
    world = Flex([pool()], empty="a", flex_after_s=0)
    world.wait(HOUR)
    assert (world.states, world.pages) == (["flex parked"], ["no_capacity"])
    world.empty.clear()
    world.wait(30)
    assert (world.states, world.job.bills) == (["spot booting"], ())


def test_spot_that_costs_more_than_flex_is_asked_only_after_it():
    world = Flex([pool(spot_price=2.5)], flex_after_s=HOUR)
    assert world.states == ["flex queued"]
    world.wait(120)
    assert world.states == ["spot booting"]


def test_a_deadline_asks_for_flex_before_it_buys_on_demand_and_does_not_wait_for_it():
    policy = {"work_s": HOUR, "deadline_at": START + 3 * HOUR}
    world = Flex([pool()], empty="a", flex_after_s=WEEK, **policy)
    seen_states = []
    while not world.job.has_enough_machines:
        world.wait(60)
        seen_states += [state for state in world.states if state not in seen_states]
    assert seen_states == ["flex queued", "flex parked", "on-demand booting"]
    assert world.now < START + 2 * HOUR


def test_a_deadline_keeps_a_flex_machine_that_outlasts_the_work_where_it_would_leave_spot():
    def after_a_long_gap(market, run_s=WEEK):
        policy = {"work_s": 10 * HOUR, "deadline_at": START + 12 * HOUR}
        world = Flex([pool(longest_run_s=run_s)], market=market, **policy)
        world.start()
        world.boot()
        world.wait(1.9 * HOUR)
        return world.states

    assert after_a_long_gap("spot") == ["spot ready", "on-demand booting"]
    assert after_a_long_gap("flex") == ["flex ready"]
    assert after_a_long_gap("flex", 8 * HOUR) == ["flex ready", "on-demand booting"]


def test_the_end_of_a_run_is_a_notice_that_says_nothing_against_the_pool():
    world = Flex([pool(longest_run_s=2 * HOUR)], market="flex")
    world.wait(5 * HOUR)
    world.start()
    [member], ends_at = world.boot(), world.now + 2 * HOUR
    [end] = world.job.orders.run_ends
    assert (end.instance, end.notice_at, end.at) == (member, ends_at - NOTICE_S, ends_at)

    world.wait(2 * HOUR - NOTICE_S - 1)
    assert world.job.attempt.stop is None
    world.wait(1)
    assert (world.job.orders.stop, world.job.orders.stop_grace_s) == ("now", NOTICE_S)
    assert world.states == ["flex leaving", "flex queued"]
    world.exit(member, "interrupted")
    assert (world.states, world.job.failures) == (["flex queued"], 0)
    assert world.pool_stats["cloud/a/gpu flex"].evictions == 0


def test_the_clouds_word_on_the_end_outweighs_the_reckoning():
    world = Flex([pool()], market="flex")
    [request] = world.job.instances
    place = {"offer": request.offer, "market": "flex"}
    world.tell(seen.Launched(instance=request.id, at=world.now, ends_at=START + HOUR, **place))
    assert [end.at for end in world.job.orders.run_ends] == [START + HOUR]


def test_a_gang_whose_nodes_started_apart_is_replaced_at_once():
    world = Flex([pool(longest_run_s=2 * HOUR)], market="flex", min_nodes=2, max_nodes=2)
    world.start(1)
    world.wait(100)
    world.start(1)
    world.boot()
    world.wait(2 * HOUR - NOTICE_S - 100)
    assert world.states == ["flex leaving"] * 2 + ["flex queued"] * 2
