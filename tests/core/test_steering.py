"""New code, going back, max_runtime and keep_failed, on the core alone."""

import pytest
from msgspec.structs import replace

from supervisor.core import observations as seen
from supervisor.core.state import Rewind
from tests.support.core_world import World, offer


def revise(world, version=2, **spec):
    world.tell(seen.Revise(version=version, spec=replace(world.job.spec, **spec)))


def versions(world):
    return [attempt.version for attempt in world.job.attempts]


def crash(world):
    world.exit(world.job.attempt.members[0], "crashed", code=1, detail="NameError")


@pytest.mark.parametrize("nodes", [1, 3])
def test_new_code_starts_on_new_machines_after_the_next_checkpoint(nodes):
    world = World(min_nodes=nodes, max_nodes=nodes)
    world.train(900)
    old = set(world.job.attempt.members)
    revise(world)
    assert world.job.orders.stop == "at_checkpoint"
    assert "version 2 follows its next checkpoint" in world.job.reason

    world.train(900)
    assert (versions(world), world.ends, world.job.lost_s) == ([1, 2], ["moved", None], 0)
    assert {i.id for i in world.job.instances} == set(world.job.attempt.members) - old


def test_the_new_machine_boots_just_before_the_checkpoint_that_it_waits_for():
    world = World()
    world.train(7200, gap_s=3600)
    revise(world)
    world.wait(1800)
    assert len(world.usable) == 1
    world.wait(1790)
    assert [instance.version for instance in world.usable] == [1, 2]


def test_an_update_needs_no_room_for_a_second_machine():
    world = World(offers=[offer("a")])
    world.room["a"] = 1
    world.train(900)
    revise(world)
    world.train(1500)
    assert versions(world) == [1, 2]


def test_a_job_that_stops_saving_does_not_keep_a_second_machine_waiting_for_ever():
    world = World()
    world.train(900)
    revise(world)
    for _ in range(48):
        world.wait(600)
        world.boot()
    assert (len(world.usable), world.job.orders.stop) == (1, "at_checkpoint")
    assert len(world.launches) <= 4


def test_a_trainer_that_saves_when_asked_is_stopped_once_its_new_machine_is_ready():
    world = World()
    [first] = world.boot()
    world.notice(first)
    world.commit()
    world.exit(first, "interrupted", asked_at=world.now)
    world.train(600)
    revise(world)
    assert world.job.orders.stop is None
    world.boot()
    assert world.job.orders.stop == "now"


def test_a_machine_that_was_booting_with_the_old_code_never_runs():
    world = World()
    [old] = world.usable
    revise(world)
    world.report(old.id, ready_at=world.now)
    world.boot()
    assert versions(world) == [2]
    assert old.id not in world.job.attempt.members


def test_a_crash_of_the_old_code_does_not_fail_a_job_that_has_new_code():
    world = World()
    world.boot()
    revise(world)
    crash(world)
    world.boot()
    assert (world.job.state, world.job.failures, versions(world)) == ("running", 0, [1, 2])


def test_a_version_that_comes_late_or_twice_changes_nothing():
    world = World()
    revise(world, 3, max_failures=3)
    before = world.job
    revise(world, 2, max_failures=2)
    revise(world, 3, max_failures=3)
    assert world.job == before


def test_going_back_is_not_undone_by_a_late_report_of_a_newer_checkpoint():
    world = World(work_s=3600)
    world.train(300)
    chosen = world.job.checkpoint
    world.train(600)
    [member] = world.job.attempt.members
    world.tell(seen.Cancel())
    world.tell(seen.Resume(at=chosen))
    world.commit()
    world.exit(member, "interrupted", asked_at=world.now)
    world.boot()

    assert world.job.checkpoint == chosen
    assert world.job.work_kept_s == 300
    assert world.job.orders.rewind == Rewind(to=(1, chosen.sequence), first_attempt=2)
    world.train(300)
    assert world.job.checkpoint.attempt == 2


def test_max_runtime_counts_the_running_of_all_attempts_and_lets_the_last_one_save():
    world = World(max_runtime_s=1000)
    world.train(600)
    world.kill(world.job.attempt.members[0])
    world.wait(2000)  # booting is not running
    [member] = world.boot()
    world.wait(399)
    assert world.job.orders.stop is None
    world.wait(1)
    assert (world.job.orders.stop, world.job.outcome, len(world.usable)) == ("now", None, 1)

    world.commit()
    world.exit(member, "interrupted", asked_at=world.now)
    assert (world.job.outcome, world.ends[-1]) == ("failed", "timed_out")
    assert (world.job.checkpoint.attempt, world.job.instances) == (2, [])
    assert "max_runtime" in world.job.reason


def test_a_job_that_finishes_as_its_time_runs_out_has_succeeded():
    world = World(max_runtime_s=100)
    [member] = world.boot()
    world.wait(101)
    world.exit(member, "succeeded")
    assert world.job.outcome == "succeeded"


def kept_world(**spec):
    world = World(keep_failed_s=1200, **spec)
    world.boot()
    crash(world)
    assert (world.job.outcome, len(world.usable), world.pages) == ("failed", 1, ["job_failed"])
    assert world.job.orders.dismissed == ()
    return world


def test_a_crashed_jobs_machine_is_held_for_keep_failed_and_no_longer():
    world = kept_world()
    world.wait(1199)
    assert len(world.usable) == 1
    world.wait(1)
    assert (world.job.instances, world.job.machines_kept_until) == ([], None)


def test_cancel_lets_a_held_machine_go_and_the_job_stays_failed():
    world = kept_world()
    world.tell(seen.Cancel())
    assert (world.job.outcome, world.job.instances) == ("failed", [])


def test_a_resumed_job_does_not_run_on_the_machine_that_was_looked_into():
    world = kept_world()
    [held] = world.usable
    world.tell(seen.Resume())
    assert held.id not in world.boot()
    assert len(world.job.instances) == 1


def test_a_held_machine_stays_within_the_budget():
    world = kept_world(budget=0.2)
    world.wait(1199)
    assert world.job.instances == []
    assert world.job.billed <= 0.2


def test_a_cancelled_jobs_machine_is_not_held():
    world = World(keep_failed_s=1200)
    world.boot()
    world.tell(seen.Cancel())
    crash(world)
    assert world.job.instances == []


def test_a_shorter_wait_for_spot_takes_effect_at_once():
    world = World(empty="ab")
    world.wait(600)
    world.tell(seen.Amend(on_demand_after_s=60))
    assert [instance.market for instance in world.usable] == ["on-demand"]


def test_a_raised_budget_moves_the_agents_own_limit_and_ends_the_warning():
    world = World(budget=9)
    world.train(8.5 * 3600, gap_s=1800)
    stop_by = world.job.orders.stop_by
    assert world.pages == ["budget_warning"]
    world.tell(seen.Amend(budget=18))
    assert (world.pages, world.job.orders.stop_by) == ([], pytest.approx(stop_by + 36000))
