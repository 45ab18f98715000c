"""Requests that wait in a provider's queue, and pools that cost nothing."""

import pytest
from msgspec.structs import replace

from supervisor.core import observations as seen
from supervisor.core.jobs.cost import job_cost
from supervisor.core.jobs.queues import FIRST_LOOK_S
from supervisor.core.machines import billing
from tests.support.core_world import START, World, offer

HOUR = 3600
PATIENCE_S = 300


def cluster(zone="k", price=0.0, patience_s=PATIENCE_S):
    return offer(zone, price, on_demand_price=None, queue_patience_s=patience_s)


class Clusters(World):
    """The zones k and s queue every request, and start it when the test says so."""

    def answer_launch(self, instance):
        if instance.offer.zone not in "ks":
            return super().answer_launch(instance)
        self.launches.append(instance.offer.zone)
        return self.still_queued(instance)

    def still_queued(self, instance):
        place = {"offer": instance.offer, "market": instance.market}
        return seen.Queued(instance=instance.id, at=self.now, reason="Resources", **place)

    @property
    def queued(self):
        return [instance for instance in self.job.instances if instance.is_queued]

    @property
    def states(self):
        return [f"{instance.offer.zone} {instance.state}" for instance in self.job.instances]

    def start(self, count=None):
        self.tell(*map(self.launched, self.queued[:count]))


def test_a_queued_request_is_neither_billed_nor_booting_and_does_not_end_a_drought():
    world = Clusters([cluster(price=2)])
    assert world.job.reason.startswith("queued in cloud/k/gpu since 2027-01-15 08:00:00 UTC (Res")
    world.wait(20 * HOUR)
    assert (world.launches, world.job.state, world.pages) == (["k"], "pending", ["no_capacity"])
    assert world.job.answers == {"cloud/k/gpu spot": "queued: Resources"}
    assert world.decision.wake_at is None

    world.start()
    world.wait(60)
    world.boot()
    assert (world.job.state, world.pages, world.job.measures.boot_s) == ("running", [], (60,))
    assert billing.spent(world.job, world.now) == pytest.approx(2 / 60)


def test_others_are_asked_after_its_patience_and_the_first_to_answer_wins():
    world = Clusters([cluster(), cluster("s", patience_s=60), offer("a")], empty="a")
    world.wait(PATIENCE_S - 1)
    assert world.launches == ["k"]
    world.wait(61)
    assert (world.launches, world.states) == (["k", "s", "a"], ["k parked", "s parked"])
    assert "asking other pools too" in world.job.reason

    world.empty.clear()
    world.wait(30)
    assert world.states == ["a booting"]


def test_a_parked_request_that_starts_first_is_used():
    world = Clusters([cluster(), cluster("s")])
    world.wait(PATIENCE_S)
    world.start(1)
    assert world.states == ["k booting"]


def test_a_job_uses_the_free_cluster_moves_to_the_cloud_when_pushed_out_and_comes_back():
    world = Clusters([offer("a"), cluster()], budget=50, max_hourly_cost=5)
    world.start()
    world.train(HOUR)
    [member] = world.job.attempt.members
    assert billing.spent(world.job, world.now) == 0
    world.notice(member)
    world.exit(member, "interrupted")
    world.wait(PATIENCE_S)
    world.train(5 * HOUR)
    # One request keeps its place for all those hours.
    assert (world.launches, world.states) == (list("kkak"), ["a ready", "k parked"])

    world.start()
    world.train(HOUR)
    assert (world.zones, world.ends, world.pages) == ("kak", ["evicted", "moved", None], [])
    assert job_cost(world.job, world.now).cost == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize(
    ("policy", "within_s"),
    [
        ({"on_demand_after_s": 0}, FIRST_LOOK_S),
        ({"on_demand_after_s": 600}, 600),
        ({"work_s": HOUR, "deadline_at": START + 2 * HOUR}, HOUR * 0.9),
    ],
)
def test_a_fallback_does_not_wait_for_a_queue(policy, within_s):
    offers = [cluster(patience_s=10 * HOUR), offer("a", None)]
    world = Clusters(offers, **policy)
    world.wait(FIRST_LOOK_S - 1)
    assert world.states == ["k queued"]
    world.wait(within_s - FIRST_LOOK_S + 1)
    assert [(i.market, i.state) for i in world.job.instances] == [("on-demand", "booting")]


def test_each_node_that_starts_gives_its_gang_more_time():
    world = Clusters([cluster(), offer("a")], empty="a", min_nodes=3, max_nodes=3)
    world.wait(HOUR)
    for _ in range(3):
        world.start(1)
        world.boot()
        world.wait(PATIENCE_S - 1)
    assert (len(world.job.attempt.members), world.launches.count("k")) == (3, 3)


def test_half_a_gang_is_given_back_and_is_mostly_not_held():
    world = Clusters([cluster(price=1)], min_nodes=2, max_nodes=2)
    while world.now < START + 24 * HOUR:
        if len(world.queued) == 2:
            world.start(1)
            world.boot()
            assert "1 of 2 nodes have started" in world.job.reason
        world.wait(60)
    assert (world.job.attempt_count, world.pages) == (0, ["no_capacity"])
    assert 0 < billing.spent(world.job, world.now) < 24 / 8


def test_half_a_gang_gives_way_to_a_pool_that_has_all_of_it():
    world = Clusters([cluster(), offer("a")], min_nodes=2, max_nodes=2)
    world.start(1)
    world.wait(PATIENCE_S + 60)
    assert world.states == ["a booting"] * 2


def test_an_elastic_gang_starts_short_and_grows_as_its_queue_moves():
    world = Clusters([cluster()], min_nodes=1, max_nodes=3)
    for nodes in (1, 2, 3):
        world.start(1)
        world.train(900, gap_s=60)
        assert len(world.job.attempt.members) == nodes
    assert len(world.launches) == 3


def test_agents_are_told_the_earliest_that_a_queued_request_could_spend_the_budget():
    world = Clusters([cluster(price=10)], budget=10)
    [request] = world.queued
    for _ in range(3):
        world.wait(HOUR / 2)
        world.tell(world.still_queued(request))
        assert world.job.orders.stop_by == pytest.approx(world.now + HOUR)
    assert (world.launches, world.pages) == (["k"], ["no_capacity"])

    world.wait(HOUR)  # with no word of it
    assert (world.job.instance(request.id), world.job.outcome) == (None, None)


def test_a_start_that_the_agent_reports_first_is_billed_from_when_the_cloud_says():
    world = Clusters([cluster(price=1)])
    [request] = world.queued
    world.wait(10 * HOUR)
    started = world.launched(request)
    world.wait(HOUR)
    world.report(request.id, ready_at=world.now)
    assert billing.spent(world.job, world.now) == 0
    world.tell(started)
    assert billing.spent(world.job, world.now) == pytest.approx(1)


@pytest.mark.parametrize("field", ["ready_at", "sent_at"])
def test_a_wait_that_nobody_saw_is_not_billed(field):
    world = Clusters([cluster(price=1)], answering=False)
    [request] = world.job.instances
    world.now += 10 * HOUR  # the daemon died before it stored the reply
    started = world.launched(request)
    world.now += 2 * HOUR
    world.report(request.id, **{field: world.now - HOUR})
    assert billing.spent(world.job, world.now) == pytest.approx(1)
    world.tell(started)
    assert billing.spent(world.job, world.now) == pytest.approx(2)


def test_a_request_that_is_listed_as_ended_is_billed_only_if_it_left_its_queue():
    for waited_s, cost in (0, 0), (HOUR / 2, 0.5):
        world = Clusters([cluster(price=1)])
        [request] = world.queued
        world.wait(HOUR)
        listed = replace(world.launched(request), at=START + waited_s, listed=True, has_ended=True)
        world.tell(listed, seen.Gone(instance=request.id))
        assert billing.spent(world.job, world.now) == pytest.approx(cost)


def test_a_clock_that_is_behind_the_providers_does_not_backdate_a_sighting():
    world = Clusters([cluster(price=1)])
    [request] = world.queued
    world.tell(replace(world.still_queued(request), at=world.now + 5))
    assert world.queued[0].queued_until == world.now + 5


def test_a_request_that_expires_is_made_again_and_one_that_cannot_start_fails_the_job():
    world = Clusters([cluster()])
    for _ in range(20):
        world.tell(seen.Gone(instance=world.queued[0].id))
        world.wait(60)
    assert (world.job.outcome, world.job.bills, len(world.launches)) == (None, (), 21)
    while world.queued:
        world.tell(seen.Gone(instance=world.queued[0].id, lingers=True, reason="no such image"))
        world.wait(600)
    assert world.job.reason == "10 machines in a row failed to boot; the last: no such image"


def test_new_code_does_not_wait_in_a_queue_for_the_machine_that_the_old_code_holds():
    world = Clusters([cluster()])
    world.start()
    world.train(600)
    world.job.measures = type(world.job.measures)(save_s=(5,))
    world.tell(seen.Revise(version=2, spec=world.job.spec))
    assert (world.states, world.job.attempt.stop) == (["k ready", "k queued"], None)
    world.wait(PATIENCE_S)
    assert world.job.attempt.stop == "now"


def test_a_time_limit_says_nothing_against_the_pool():
    world = World()
    [member] = world.boot()
    world.tell(seen.Noticed(instance=member, kind="eviction", planned=True))
    world.exit(member, "interrupted")
    assert (world.launches, world.ends) == (["a", "a"], ["evicted"])
    assert world.pool_stats["cloud/a/gpu spot"].evictions == 0
