"""A service's admission and its members, deciding together."""

import random
from itertools import pairwise

import pytest

from supervisor.core import observations as seen
from supervisor.core.jobs.cost import job_cost, total
from tests.support.core_world import offer
from tests.support.service_world import BOOT_S, CRASH_S, DRAIN_S, LOAD_S, ServiceWorld

START_S = BOOT_S + LOAD_S
HOUR = 3600


def versions(world):
    return sorted(job.version for job in world.ready)


def test_a_service_keeps_its_base_on_demand_and_then_writes_nothing():
    world = ServiceWorld(3, on_demand_base=1).settle()
    assert world.markets == ["on-demand", "spot", "spot"]
    revision = world.admission.revision
    world.wait(6 * HOUR)
    assert (world.admission.revision, world.pages) == (revision, {})


def test_a_replica_under_notice_serves_until_its_replacement_is_ready():
    world = ServiceWorld(2).settle()
    noticed = world.ready[0]
    world.notice(noticed)
    assert world.launches[-1] == world.now
    world.wait(START_S - 1)
    assert world.jobs[noticed.id].reason.endswith("under notice")
    assert world.jobs[noticed.id].orders.stop is None
    world.wait(1)
    assert world.jobs[noticed.id].orders.stop == "now"
    assert world.jobs[noticed.id].instances, "its requests are not over"
    world.wait(DRAIN_S)
    assert (len(world.machines), min(world.ready_counts)) == (2, 2)


def test_a_replica_whose_notice_runs_out_first_is_given_up():
    world = ServiceWorld(2).settle()
    world.notice(world.ready[0], notice_s=30)
    world.wait(31)
    assert (len(world.ready), len(world.machines)) == (1, 2)
    world.wait(START_S)
    assert (len(world.ready), world.service.failures) == (2, 0)


def test_on_demand_covers_only_while_spot_is_short():
    world = ServiceWorld(2).settle()
    world.empty = set("abc")
    world.kill(world.ready[0])
    world.wait(START_S + 30)
    assert (len(world.ready), world.markets) == (2, ["on-demand", "spot"])
    world.wait(600)
    revision = world.admission.revision
    world.wait(HOUR)
    assert world.admission.revision - revision < 5, "a drought must not be a stream of writes"
    assert not world.pages
    world.empty, world.ready_counts = set(), []
    world.wait(900)
    assert (world.markets, min(world.ready_counts)) == (["spot", "spot"], 2)


def test_on_demand_covers_for_a_request_that_waits_in_a_queue():
    world = ServiceWorld(1, zones="a").settle()
    world.queueing = {"a"}
    world.kill(world.ready[0])
    world.wait(600)
    assert [job.spec.market for job in world.ready] == ["on-demand"]
    [queued] = [instance for instance in world.machines if instance.is_queued]
    world.cancel()
    world.wait(60)
    assert (queued.market, world.machines) == ("spot", [])


def test_members_are_used_again_and_all_their_serving_counts_as_useful():
    world = ServiceWorld(2).settle()
    for turn in range(30):
        (world.notice if turn % 2 else world.kill)(world.ready[turn % 2])
        world.wait(1200)
    assert len(world.launches) >= 32
    assert len(world.jobs) <= 4
    report = total(job_cost(job, world.now) for job in world.members)
    assert report.lost_s == 0
    assert report.saving_fraction == pytest.approx(2 / 3, abs=0.05)
    assert report.waiting_s < 600, "standing by is no wait for a machine"


def test_one_crash_is_replaced_at_once_and_pages_nobody():
    world = ServiceWorld(2).settle()
    world.crash(world.ready[0])
    assert world.launches[-1] == world.now
    world.wait(START_S)
    assert len(world.ready) == 2
    world.wait(HOUR)
    assert not world.pages
    assert not any(job.outcome for job in world.members)


def test_max_failures_starts_the_server_again_on_the_same_machine():
    world = ServiceWorld(1, max_failures=1).settle()
    world.crash(world.ready[0])
    world.wait(LOAD_S)
    assert (len(world.ready), len(world.launches)) == (1, 1)
    world.crash(world.ready[0])
    assert len(world.launches) == 2


def test_a_crash_loop_backs_off_and_pages_until_an_update_mends_it():
    world = ServiceWorld(1)
    world.bad_versions = {1}
    world.wait(899)
    assert not world.pages
    world.wait(HOUR)
    pauses = [b - a - BOOT_S - CRASH_S for a, b in pairwise(world.launches)]
    assert pauses[0] == 0
    assert 0 < pauses[1] < 5
    assert 150 <= pauses[-1] <= 300
    assert list(world.pages) == ["replicas_short"]
    assert world.pages["replicas_short"].summary.endswith("the command exited 1")
    world.update()
    world.wait(2 * START_S + 60)
    assert (versions(world), world.pages) == ([2], {})


def test_a_server_that_is_ready_only_for_moments_still_pages():
    world = ServiceWorld(1).settle()
    while world.now < world.launches[0] + 1500:
        world.wait(10)
        for job in world.ready:
            world.crash(job)
    assert "replicas_short" in world.pages


def test_replicas_follow_the_load_up_at_once_and_down_after_a_wait():
    world = ServiceWorld(least=1, most=4, in_flight=10).settle()
    world.load(25)
    assert len(world.machines) == 3
    world.load(1000)
    assert (world.status.wanted, len(world.machines)) == (4, 4)
    world.wait(START_S)
    world.load(0)
    world.wait(200)
    world.load(15)
    world.load(0)
    world.wait(99)
    assert len(world.ready) == 4
    world.wait(1)
    assert len(world.ready) == 2
    world.wait(300 + DRAIN_S)
    assert len(world.machines) == 1


@pytest.mark.parametrize(("replicas", "base"), [(1, 0), (3, 1), (8, 2)])
def test_an_update_replaces_every_replica_with_enough_always_ready(replicas, base):
    world = ServiceWorld(replicas, on_demand_base=base).settle()
    world.update()
    assert (world.status.next_version, len(world.machines)) == (2, replicas + 1)
    world.wait(HOUR)
    assert versions(world) == [2] * replicas
    assert (world.status.version, world.status.next_version) == (2, None)
    assert min(world.ready_counts) == replicas
    assert len(world.launches) == 2 * replicas
    assert world.markets.count("on-demand") == base


def test_an_update_that_never_becomes_ready_stops_and_keeps_the_old_replicas():
    world = ServiceWorld(3).settle()
    before = [instance.id for instance in world.machines]
    world.update(is_bad=True)
    world.wait(HOUR)
    assert [instance.id for instance in world.machines] == before
    assert (len(world.launches), min(world.ready_counts)) == (3 + 3, 3)
    assert (world.status.version, world.status.next_version) == (1, None)
    assert list(world.pages) == ["update_failed"]
    world.kill(world.ready[0])
    world.wait(START_S)
    assert versions(world) == [1, 1, 1]
    world.update()
    world.wait(HOUR)
    assert (versions(world), world.pages) == ([3, 3, 3], {})


def test_a_replica_that_is_lost_during_a_trial_comes_back_with_the_old_version():
    world = ServiceWorld(3).settle()
    world.update(is_bad=True)
    world.kill(world.ready[-1])
    world.wait(START_S)
    assert versions(world) == [1, 1, 1]


def test_an_update_that_fails_half_way_is_taken_back():
    world = ServiceWorld(4).settle()
    world.update()
    world.wait(START_S + DRAIN_S)
    assert versions(world) == [1, 1, 1, 2]
    world.bad_versions = {2}
    world.wait(HOUR)
    assert (versions(world), min(world.ready_counts)) == ([1] * 4, 4)


def test_an_update_goes_on_in_a_drought_and_to_other_hardware():
    world = ServiceWorld(2).settle()
    world.empty = set("abc")
    for job in world.ready:
        world.kill(job)
    world.settle()
    world.update(offers=[offer(zone, instance_type="large") for zone in "ab"])
    world.wait(HOUR)
    assert (versions(world), min(world.ready_counts)) == ([2, 2], 2)
    world.empty = set()
    world.wait(HOUR)
    assert [(i.offer.instance_type, i.market) for i in world.machines] == [("large", "spot")] * 2


def test_an_update_that_gets_no_machine_keeps_the_old_replicas_and_warns():
    world = ServiceWorld(2, max_hourly_cost=2).settle()
    world.empty = set("abc")
    world.update()
    world.wait(901)
    assert (versions(world), list(world.pages)) == ([1, 1], ["update_failed"])
    world.empty = set()
    world.wait(600)
    assert (versions(world), world.pages) == ([2, 2], {})


def test_an_update_of_the_number_alone_keeps_the_replicas():
    world = ServiceWorld(2).settle()
    world.update(least=3, most=3, code_version=1)
    world.wait(HOUR)
    assert (len(world.launches), len(world.ready), world.status.version) == (3, 3, 2)


def test_so_does_one_that_comes_while_no_replica_is_ready():
    world = ServiceWorld(1).settle()
    world.kill(world.ready[0])
    world.update(least=2, most=2, code_version=1)
    world.wait(HOUR)
    assert (len(world.launches), len(world.ready), world.status.version) == (3, 2, 2)


def test_no_pool_over_max_hourly_cost_is_used_even_as_cover():
    world = ServiceWorld(1, max_hourly_cost=2).settle()
    world.empty = set("abc")
    world.kill(world.ready[0])
    world.wait(1000)
    assert (world.machines, list(world.pages)) == ([], ["replicas_short"])


@pytest.mark.parametrize("budget", [0.5, 40])
def test_a_service_ends_within_its_budget_and_not_long_before(budget):
    world = ServiceWorld(3, on_demand_base=1, budget=budget).settle()
    was_warned = False
    while not all(job.outcome for job in world.members):
        held = sum(job.spec.budget for job in world.members if job.admitted or job.instances)
        idle = sum(job.billed for job in world.members if not (job.admitted or job.instances))
        assert held + idle <= budget + 1e-9
        if spot := [job for job in world.ready if job.spec.market == "spot" and budget > 1]:
            world.notice(spot[0])
        world.wait(900)
        was_warned |= "budget_warning" in world.pages
    world.wait(60)
    assert 0.7 * budget < world.spent <= budget
    assert (world.machines, list(world.pages)) == ([], ["budget_exhausted"])
    assert was_warned or budget < 1


def test_one_spent_allowance_does_not_end_a_service_whose_other_replica_has_yet_to_start():
    world = ServiceWorld(2, budget=2, max_hourly_cost=2).settle()
    waiting = world.ready[0]
    world.empty = set("abc")
    world.kill(waiting)
    world.wait(2 * HOUR)
    assert (world.machines, world.spent < 1.5) == ([], True)
    assert not any(job.outcome for job in world.members)


def test_a_member_that_has_not_heard_its_ruling_holds_up_no_other():
    world = ServiceWorld(2).settle()
    deaf, other = world.ready
    world.deaf = {deaf.id}
    world.kill(deaf)
    world.kill(other)
    world.wait(START_S)
    assert len(world.ready) == 2


def test_a_cancel_ends_every_member_and_a_resume_begins_again():
    world = ServiceWorld(2).settle()
    late = world.admission.rulings["gm1"]
    world.cancel()
    world.tell("gm1", late)
    world.wait(HOUR)
    assert ({job.state for job in world.members}, world.machines) == ({"cancelled"}, [])
    for job in world.members:
        world.tell(job.id, seen.Resume())
    world.admit()
    world.wait(START_S)
    assert (len(world.ready), len(world.jobs), world.pages) == (2, 2, {})


@pytest.mark.parametrize("seed", range(4))
def test_after_any_run_of_mishaps_the_service_is_whole_and_of_one_version(seed):
    pick = random.Random(seed)
    budget = pick.choice([None, 200])
    world = ServiceWorld(least=2, most=5, in_flight=1, on_demand_base=1, budget=budget).settle()

    def some(choices):
        return set(pick.sample(sorted(choices), pick.randint(0, min(len(choices), 3))))

    mishaps = [
        *(
            lambda deed=deed: world.ready and deed(pick.choice(world.ready))
            for deed in (world.notice, world.kill, world.crash)
        ),
        lambda: world.update(is_bad=pick.random() < 0.4),
        lambda: world.load(pick.randint(0, 6)),
        lambda: setattr(world, "empty", some("abc")),
        lambda: setattr(world, "deaf", some(world.jobs)),
    ]
    for _ in range(25):
        pick.choice(mishaps)()
        world.wait(pick.choice([1, 10, 70, 200]))
    world.empty, world.deaf = set(), set()
    world.load(0)
    world.wait(2 * HOUR)
    assert (world.status.next_version, world.status.wanted) == (None, 2)
    assert versions(world) == [world.status.version] * 2
    assert world.markets == ["on-demand", "spot"]
    assert set(world.pages) <= {"update_failed"}
