"""The limits and the order. `SharedFleet` fails any launch that passes a limit."""

import random

import pytest
from msgspec.structs import replace

from supervisor.core import observations as seen
from supervisor.core.admission import permits
from tests.support.core_world import START, offer
from tests.support.shared_fleet import SharedFleet

HOUR = 3600
EIGHT_GPUS = [offer("a", 8.0, accelerator="H100", gpus=8, instance_type="big", on_demand_price=24)]
ONE_GPU = [offer("a", 1.0, accelerator="H100", gpus=1)]


def full(machines, **more):
    """A fleet whose total is taken by the jobs r0, r1 and so on."""
    fleet = SharedFleet(total={"machines": machines}, **more)
    for index in range(machines):
        fleet.submit(f"r{index}", owner=f"user{index}")
    fleet.lead()
    return fleet


def test_with_no_limits_a_job_starts_at_once_and_nothing_is_ruled():
    fleet = SharedFleet()
    fleet.submit("a")
    assert fleet.started == ["a"]
    fleet.drain()
    assert fleet.admission.revision == 0


def test_the_highest_priority_goes_first_then_the_least_slack_then_the_oldest():
    fleet = full(1)
    fleet.submit("old")
    fleet.submit("young")
    fleet.submit("low", priority=-1, work_s=HOUR, deadline_at=START + 9 * HOUR)
    fleet.submit("soon", work_s=HOUR, deadline_at=START + 20 * HOUR)
    fleet.submit("tight", work_s=20 * HOUR, deadline_at=START + 30 * HOUR)
    fleet.submit("high", priority=5)
    assert fleet.drain() == ["r0", "high", "tight", "soon", "old", "young", "low"]


def test_a_priority_that_is_raised_later_counts():
    fleet = full(1)
    fleet.submit("a")
    fleet.submit("b")
    fleet.lead()
    fleet.tell("b", seen.Amend(priority=1))
    assert fleet.drain() == ["r0", "b", "a"]


def test_a_held_job_says_why_and_neither_pages_nor_falls_back_nor_writes():
    fleet = full(1)
    fleet.submit("held", on_demand_after_s=60)
    fleet.lead()
    writes, revision = fleet.writes["held"], fleet.admission.revision
    fleet.wait(HOUR)
    assert fleet.reason("held").startswith("held by limits.total.machines (1 machine)")
    assert (fleet.pages("held"), fleet.writes["held"]) == ([], writes)
    assert fleet.admission.revision == revision
    fleet.exit("r0")
    fleet.lead()
    assert fleet.jobs["held"].attempt.market == "spot"


def test_a_held_job_pages_once_its_deadline_needs_a_machine():
    fleet = full(1)
    fleet.submit("held", work_s=HOUR, deadline_at=START + 2 * HOUR)
    fleet.wait(HOUR / 4)
    assert fleet.pages("held") == []
    fleet.wait(3 * HOUR / 4 - 1)
    assert fleet.pages("held") == ["deadline_at_risk"]


def test_a_job_that_has_room_and_finds_no_capacity_pages_as_any_other():
    fleet = SharedFleet(total={"machines": 1})
    fleet.empty.add("a")
    fleet.submit("first")
    fleet.submit("second")
    fleet.wait(1000)
    assert (fleet.pages("first"), fleet.pages("second")) == (["no_capacity"], [])


def test_room_that_is_not_used_yet_is_taken_back_for_a_higher_priority():
    fleet = SharedFleet(total={"machines": 1})
    fleet.empty.add("a")
    fleet.submit("low")
    fleet.wait(100)
    fleet.submit("high", priority=1)
    fleet.wait(100)
    fleet.empty.clear()
    assert fleet.drain(pause_s=60) == ["high", "low"]


@pytest.mark.parametrize("with_notice", [True, False])
def test_an_evicted_job_gets_its_place_back_before_any_new_one(with_notice):
    fleet = full(2)
    fleet.submit("urgent", priority=100)
    fleet.lead()
    if with_notice:
        fleet.notice("r0")
        fleet.slow_to_go = True
        fleet.exit("r0", "interrupted")
        fleet.wait(1000)
        assert "no room for both" in fleet.reason("r0")
        assert "no_capacity" not in fleet.pages("r0")
    fleet.empty.add("a")
    fleet.vanish("r0-1")
    fleet.wait(100)
    fleet.empty.clear()
    fleet.wait(100)
    assert fleet.running == ["r0", "r1"]


def test_a_replacement_boots_during_the_notice_where_there_is_room_for_both():
    fleet = SharedFleet(total={"machines": 2})
    fleet.submit("a")
    fleet.lead()
    fleet.notice("a")
    fleet.submit("new", priority=1)
    fleet.lead()
    assert sorted(fleet.machines) == ["a-1", "a-2"]
    fleet.exit("a", "interrupted")
    fleet.lead()
    assert fleet.running == ["a", "new"]


def test_a_user_at_their_own_limit_is_in_nobody_elses_way():
    fleet = SharedFleet(total={"machines": 3}, each_user={"machines": 2})
    for index in range(5):
        fleet.submit(f"ann{index}", priority=9)
    fleet.submit("bob0", owner="bob")
    fleet.submit("bob1", owner="bob")
    fleet.lead()
    assert fleet.running == ["ann0", "ann1", "bob0"]
    assert "limits.each_user.machines (2 machines)" in fleet.reason("ann2")
    assert "limits.total.machines" in fleet.reason("bob1")


@pytest.mark.parametrize("scope", ["total", "each_user"])
def test_small_jobs_of_lower_rank_do_not_starve_a_large_one(scope):
    fleet = SharedFleet(**{scope: {"machines": 3}})
    for name in "abc":
        fleet.submit(name)
    fleet.lead()
    fleet.submit("gang", nodes=3)
    for name in "xyz":
        fleet.submit(name)
    assert fleet.drain() == [*"abc", "gang", *"xyz"]


def test_a_job_with_no_gpus_passes_those_that_wait_for_gpus():
    fleet = SharedFleet(total={"gpus": 8, "machines": 4})
    for index in range(10):
        fleet.submit(f"gpu{index}", offers=EIGHT_GPUS)
    fleet.submit("cpu")
    fleet.lead()
    assert fleet.running == ["gpu0", "cpu"]


def test_a_pool_that_can_never_fit_is_left_out():
    fleet = SharedFleet([replace(EIGHT_GPUS[0], spot_price=0.5), *ONE_GPU], each_user={"gpus": 4})
    fleet.submit("a")
    fleet.lead()
    assert fleet.jobs["a"].attempt.hardware == "h100:1"


def test_an_elastic_gang_starts_with_what_fits_and_grows_only_into_spare_room():
    fleet = SharedFleet(total={"machines": 4})
    fleet.submit("a")
    fleet.submit("b")
    fleet.submit("gang", min_nodes=2, max_nodes=8)
    fleet.submit("later")
    fleet.lead()
    assert len(fleet.jobs["gang"].attempt.members) == 2
    fleet.exit("a")
    fleet.lead()
    assert fleet.running == ["b", "gang", "later"]
    fleet.exit("b")
    fleet.lead()
    assert len(fleet.jobs["gang"].instances) == 3


def test_on_demand_is_taken_only_once_its_price_fits_and_smaller_jobs_wait_for_that():
    fleet = SharedFleet(total={"hourly_cost": 3.5})
    elsewhere = [offer("b", 1.0)]
    fleet.submit("running", offers=elsewhere)
    fleet.empty.add("a")
    fleet.submit("falling", on_demand_after_s=60)
    fleet.wait(100)
    fleet.submit("small", offers=elsewhere)
    fleet.wait(100)
    assert fleet.running == ["running"]
    assert "limits.total.hourly_cost ($3.50 an hour)" in fleet.reason("falling")
    fleet.exit("running")
    fleet.wait(100)
    assert (fleet.running, fleet.jobs["falling"].attempt.market) == (["falling"], "on-demand")


def test_a_move_back_to_spot_waits_until_no_job_needs_the_room():
    fleet = SharedFleet(total={"machines": 2})
    fleet.empty.add("a")
    fleet.submit("mover", on_demand_after_s=0)
    fleet.wait(10)
    fleet.commit("mover")
    fleet.wait(HOUR)
    fleet.submit("new", offers=[offer("b")])
    fleet.wait(10)
    assert fleet.running == ["mover", "new"]
    fleet.empty.clear()
    fleet.wait(100)
    assert [i.market for i in fleet.jobs["mover"].instances] == ["on-demand"]
    fleet.exit("new")
    fleet.wait(100)
    assert [i.market for i in fleet.jobs["mover"].instances] == ["on-demand", "spot"]


def saving_on_request(fleet, name):
    job = fleet.jobs[name]
    fleet.jobs[name] = replace(job, measures=replace(job.measures, save_s=(1,)))


def test_new_code_with_no_room_beside_the_old_stops_first_and_keeps_its_place():
    fleet = full(1)
    fleet.submit("urgent", priority=9)
    saving_on_request(fleet, "r0")
    fleet.tell("r0", seen.Revise(version=2, spec=fleet.jobs["r0"].spec))
    fleet.lead()
    assert fleet.jobs["r0"].attempt.stop == "now"
    fleet.exit("r0", "interrupted")
    fleet.lead()
    assert (fleet.running, fleet.jobs["r0"].attempt.version) == (["r0"], 2)


def test_a_deadline_with_no_room_beside_spot_stops_first_and_goes_on_on_demand():
    fleet = SharedFleet(total={"machines": 1})
    fleet.submit("a", work_s=4 * HOUR, deadline_at=START + 6 * HOUR, checkpoint_page_after_s=None)
    fleet.submit("urgent", priority=-1)
    fleet.lead()
    saving_on_request(fleet, "a")
    while not fleet.jobs["a"].attempt.stop:
        assert fleet.now < START + 2 * HOUR
        fleet.wait(10)
    fleet.exit("a", "interrupted")
    fleet.lead()
    assert (fleet.running, fleet.jobs["a"].attempt.market) == (["a"], "on-demand")


def test_a_machine_that_is_kept_for_a_look_counts_until_it_is_gone():
    fleet = SharedFleet(total={"machines": 1})
    fleet.submit("crashes", keep_failed_s=600)
    fleet.submit("next")
    fleet.lead()
    fleet.exit("crashes", "crashed")
    fleet.wait(599)
    assert fleet.started == ["crashes"]
    fleet.wait(2)
    assert fleet.running == ["next"]


def test_a_resumed_job_takes_its_place_in_the_order_afresh():
    fleet = full(1)
    fleet.submit("high", priority=1)
    fleet.exit("r0", "crashed")
    fleet.tell("r0", seen.Resume())
    fleet.lead()
    assert fleet.running == ["high"]


def test_a_limit_that_is_added_stops_nothing_and_replaces_nothing_until_it_is_kept():
    fleet = SharedFleet()
    for name in "abc":
        fleet.submit(name)
    fleet.lead()
    fleet.set_limits(total={"machines": 2})
    fleet.submit("new", priority=1)
    fleet.wait(100)
    assert fleet.running == [*"abc"]
    fleet.vanish("a-1")
    fleet.wait(100)
    assert fleet.running == [*"bc"]
    fleet.exit("b")
    fleet.wait(100)
    assert fleet.running == [*"ac"]


def test_a_job_that_no_longer_fits_says_so_blocks_nobody_and_runs_when_it_fits_again():
    fleet = full(3)
    fleet.submit("gang", nodes=3)
    fleet.submit("small")
    fleet.set_limits(total={"machines": 2})
    assert fleet.drain() == ["r0", "r1", "r2", "small"]
    assert "needs 3 machines, which is over limits.total.machines" in fleet.reason("gang")
    fleet.wait(HOUR)
    assert fleet.pages("gang") == []
    fleet.set_limits(total={"machines": 3})
    fleet.lead()
    assert fleet.running == ["gang"]


@pytest.mark.parametrize("after", [{}, {"total": {"gpus": 1}}], ids=["removed", "replaced"])
def test_a_limit_that_is_gone_holds_nobody(after, monkeypatch):
    monkeypatch.setattr(permits, "EXPLAINED", 1)
    fleet = full(1)
    for name in "abc":
        fleet.submit(name)
    fleet.lead()
    assert fleet.reason("c").startswith("held by the limits")
    fleet.set_limits(**after)
    fleet.lead()
    assert fleet.running == ["r0", *"abc"]


def test_a_long_line_costs_few_writes_however_prices_move(monkeypatch):
    monkeypatch.setattr(permits, "EXPLAINED", 3)
    fleet = SharedFleet(total={"hourly_cost": 2.5})
    for index in range(50):
        fleet.submit(f"j{index}")
    for price in (1.1, 0.9, 1.2):
        fleet.offers = [offer("a", price, priced_at=fleet.now)]
        for name in fleet.jobs:
            fleet.tell(name)
        fleet.wait(10)
        fleet.exit(fleet.running[0])
    fleet.lead()
    assert fleet.running == ["j3", "j4"]
    assert fleet.writes["j49"] == 1
    assert len(fleet.admission.rulings) <= 2 + 3


def test_the_room_of_a_job_that_cannot_be_read_stays_counted():
    fleet = full(1)
    fleet.submit("next")
    untold = fleet.rule({"next": fleet.jobs["next"]})
    assert not any(untold["next"].room)


def test_room_that_is_taken_back_goes_to_nobody_until_its_holder_has_been_told():
    fleet = SharedFleet(total={"machines": 1})
    fleet.submit("low")
    late = fleet.rule()["low"]
    fleet.submit("high", priority=1)
    assert "high" not in fleet.rule()
    fleet.tell("low", late)
    fleet.lead()
    assert fleet.running == ["low"]


@pytest.mark.parametrize("seed", [1, 2, 3, 16, 49])
def test_no_limit_is_passed_on_old_records_and_late_permits_and_all_jobs_end(seed):
    upset(seed)


def upset(seed, turns=200):  # noqa: C901
    dice = random.Random(seed)
    limits = {"machines": dice.randint(3, 5), "gpus": 16, "hourly_cost": dice.choice([26, 40])}
    fleet = SharedFleet(
        [*ONE_GPU, offer("b", 1.5)],
        total=dict(dice.sample(sorted(limits.items()), dice.randint(1, 3))),
        each_user=dice.choice([{}, {"machines": 3}, {"gpus": 8, "hourly_cost": 25}]),
    )
    shapes = [{}, {"nodes": 3}, {"min_nodes": 1, "max_nodes": 4}, {"offers": EIGHT_GPUS}]
    views, permits_sent = [{}], []
    for turn in range(turns):
        name = dice.choice(list(fleet.jobs)) if fleet.jobs else None
        attempt = name and fleet.jobs[name].attempt
        match dice.choice("sllllltttttbbbxxnvecw") if name else "s":
            case "s":
                policy = {"priority": dice.randint(0, 2), "keep_failed_s": dice.choice([0, 50])}
                policy["on_demand_after_s"] = dice.choice([None, 0, 30])
                fleet.submit(f"j{turn}", dice.choice("AB"), **dice.choice(shapes), **policy)
            case "l":
                views.append(dict(fleet.jobs))
                permits_sent += fleet.rule(dice.choice(views[-3:] + views[-9:])).items()
            case "t":
                for sent in dice.sample(permits_sent[-8:], min(len(permits_sent), 3)):
                    fleet.tell(*sent)
            case "b":
                fleet.boot()
            case "x" if attempt:
                fleet.exit(name, dice.choice(["succeeded", "crashed", "interrupted"]))
            case "n" if attempt:
                fleet.notice(name)
            case "v" if fleet.machines:
                fleet.vanish(dice.choice(list(fleet.machines)))
            case "e":
                fleet.empty, fleet.slow_to_go = set(dice.choice(["", "a", "ab"])), turn % 2 == 0
            case "c":
                fleet.tell(name, dice.choice([seen.Cancel(), seen.Resume()]))
            case "w":
                fleet.now += 40
                for name in fleet.jobs:
                    fleet.tell(name)
    fleet.empty, fleet.slow_to_go = set(), False
    fleet.wait(700)
    fleet.drain(pause_s=200)
    assert {job.id: job.reason for job in fleet.jobs.values() if not job.outcome} == {}
    assert len(fleet.started) > 1


@pytest.mark.parametrize("seed", range(5))
def test_jobs_of_any_size_start_in_their_order(seed):
    dice, fleet = random.Random(seed), full(4)
    priorities = {f"j{index}": dice.randint(0, 3) for index in range(12)}
    for name, priority in priorities.items():
        fleet.submit(name, dice.choice("ABC"), nodes=dice.randint(1, 4), priority=priority)
    assert fleet.drain()[4:] == sorted(priorities, key=lambda name: -priorities[name])
