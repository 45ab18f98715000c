"""Faults of the daemon that the simulation found, each set up directly."""

import pytest
from msgspec.structs import replace

from supervisor.core.observations import Cancel, Resume, Terminating
from supervisor.daemon.operations import changes, commands, submission
from supervisor.daemon.state.rebuild import AUDIT_EVERY_S, rebuild_if_needed
from supervisor.daemon.state.records import REVISIONS_STAY_S
from supervisor.daemon.state.store import Envelope
from supervisor.files.job import JobFile
from tests.faults.world import World, deterministic

JOB = "j1"


@pytest.fixture
def world():
    """A submitted job, one daemon and no faults. Nothing runs until the test moves the clock."""
    with deterministic():
        world = World(seed=0)
        world.faults.stop()
        world.start_daemon()
        world.bucket.on_write = lambda key, data: None
        context = world.daemons[0].context
        rebuild_if_needed(context)
        # Its window is shut, so it waits without any machine.
        file = JobFile.model_validate(
            {"run": "train", "policy": {"start_window": "Mon 03:00-04:00"}}
        )
        submission.submit(context, file, {}, submission.Uploads(None, {}))
        context.reconciler.reconcile(JOB)
        yield world


@pytest.fixture
def context(world):
    return world.daemons[0].context


def append_unseen(context, **changes):
    """A write that reaches the bucket after its writer has given up on it."""
    record = context.records.newest(JOB)
    job = replace(record.job, **changes)
    assert context.records.append(replace(record, revision=record.revision + 1, job=job))


def test_a_rolled_back_record_is_not_used_to_judge_an_observation(world, context):
    earlier = world.redis.contents.copy()
    context.reconciler.tell(JOB, Cancel())
    world.redis.restart(earlier)
    context.store.post([(JOB, Envelope(Terminating(instance="j1-1")))], context.clock())
    context.reconciler.reconcile(JOB)
    assert context.store.open(JOB).record.job.outcome == "cancelled"


def test_a_record_that_comes_back_outside_a_rebuild_has_a_timer(world, context):
    world.redis.flush()
    context.store.save(JOB, context.records.newest(JOB))
    rebuild_if_needed(context)
    assert context.store.take_due(context.clock(), 10) == [JOB]


def test_a_write_that_lands_late_is_found(world, context):
    world.timeline.run_for(10)
    append_unseen(context, name="renamed")
    world.timeline.run_for(AUDIT_EVERY_S)
    assert context.mirror.current()[JOB].job.name == "renamed"


def test_a_cancel_holds_against_a_resume_that_had_no_reply(context):
    context.reconciler.tell(JOB, Cancel())
    append_unseen(context, outcome=None, ended_at=None)
    commands.cancel(context, commands.find(context, JOB))
    assert context.records.newest(JOB).job.outcome == "cancelled"


def test_a_writer_that_outsleeps_compaction_decides_again(world, context):
    def create_after_a_long_sleep(key, data):
        context.bucket.create = world.bucket.create
        context.reconciler.tell(JOB, Cancel())
        context.reconciler.tell(JOB, Resume())
        world.timeline.now += 2 * REVISIONS_STAY_S
        context.records.compact(JOB, context.clock() - REVISIONS_STAY_S)
        return world.bucket.create(key, data)

    context.bucket.create = create_after_a_long_sleep
    context.reconciler.tell(JOB, Cancel())
    assert context.records.newest(JOB).job.outcome == "cancelled"


def test_a_daemon_with_a_slower_clock_does_not_turn_a_job_back(world, context):
    cancelled = context.reconciler.tell(JOB, Cancel())
    world.timeline.now -= 10
    resumed = context.reconciler.tell(JOB, Resume())
    assert resumed.events[0].at >= cancelled.job.ended_at


def test_a_resume_that_is_held_up_does_not_undo_the_next_ending_too(world, context):
    def create_and_sleep(key, data):
        context.bucket.create = world.bucket.create
        created = world.bucket.create(key, data)
        context.reconciler.tell(JOB, Cancel())
        world.timeline.now += REVISIONS_STAY_S
        return created

    context.reconciler.tell(JOB, Cancel())
    world.timeline.now += 1
    context.bucket.create = create_and_sleep
    changes.resume(context, commands.find(context, JOB), None)
    assert context.records.newest(JOB).job.outcome == "cancelled"
