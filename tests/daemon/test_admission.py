"""Groups on the real daemon code and a clock of the test's own: interrupted, raced and upgraded."""

import itertools
from contextlib import suppress

import msgspec
import pytest
from msgspec.structs import replace

from supervisor.core.admission.groups import Group
from supervisor.core.observations import Grant
from supervisor.daemon.errors import DecisionFailed, WrongState
from supervisor.daemon.operations import changes, commands
from supervisor.daemon.operations.job_parts import Uploads
from supervisor.daemon.reconcile import reconciler
from supervisor.daemon.reconcile.admitter import ABANDONED_S
from supervisor.daemon.state.admissions import READING_HOLDS_S, SNAPSHOT_EVERY
from supervisor.daemon.state.records import REVISIONS_STAY_S
from supervisor.daemon.upkeep import archives
from supervisor.daemon.upkeep.retirement import retire_old_jobs
from tests.support.groups import World
from workers.storage import protocol, sealing
from workers.storage.bucket import BucketError

SHA256 = "0" * 64


@pytest.fixture
def world():
    return World()


def crash():
    raise BucketError("the daemon dies here")


def test_a_submit_interrupted_after_any_write_leaves_a_whole_group():
    for write in itertools.count(1):
        world = World()
        world.after_write(write, crash)
        with suppress(BucketError):
            world.submit({"TOKEN": "hush"}, sweep={"X": ["a", "b", "c"]}, secrets=["TOKEN"])
            break
        world.empty_redis()
        world.lead()

        assert world.active() == [0, 1, 2]
        for job, value in zip(world.jobs(), "abc", strict=True):
            task = protocol.decode(world.bucket.get(protocol.task_key(job.id), 9999), protocol.Task)
            secrets = sealing.unseal(task.sealed_secrets, world.daemon.builder.job_key(job.id))
            assert (task.job, task.envs, secrets) == (job.id, {"X": value}, {"TOKEN": "hush"})
        assert world.keys("submits/") == []
    assert write > 6


def test_an_interrupted_submit_keeps_its_code_and_hides_its_secrets_while_it_waits(world):
    world.bucket.put(protocol.archive_key(SHA256), b"code")
    world.after_write(1, crash, "submits/")
    with pytest.raises(BucketError):
        world.submit({"T": "hush"}, Uploads(SHA256, {}), array=2, workdir="/code", secrets=["T"])
    world.now += 2 * archives.GRACE_S
    archives.collect(world.daemon)
    assert world.bucket.stat(protocol.archive_key(SHA256))
    assert b"hush" not in world.bucket.get(world.keys("submits/")[0], 99999)


@pytest.mark.parametrize("submitter_dies", [False, True])
def test_an_array_cancelled_half_way_through_its_submit_is_cancelled_whole(world, submitter_dies):
    def cancel():
        other = world.another_daemon()
        commands.cancel(other, commands.find(other, "array"))
        assert {job.outcome for job in world.jobs()} == {"cancelled"}
        with pytest.raises(WrongState, match="still being submitted"):
            commands.remove(other, commands.find(other, "array"))
        if submitter_dies:
            crash()

    world.after_write(50, cancel, "jobs/")
    with suppress(BucketError):
        world.submit(array=250)
    if submitter_dies:
        world.lead()
    assert [job.outcome for job in world.jobs()] == ["cancelled"] * 250
    world.lead()
    assert not any(job.admitted for job in world.jobs())


def test_a_member_costs_its_submit_two_writes_and_no_worker_any_time(world):
    writes = []
    world.bucket.on_write = lambda key, data: writes.append(key)
    world.submit(array=10)
    assert world.daemon.store.take_due(world.now + 60, 100) == []
    for job in world.jobs():
        world.daemon.reconciler.reconcile(job.id)
    assert len(writes) == 1 + 2 * 10
    assert {job.reason for job in world.jobs()} == {"waiting for its turn in the group"}


def test_a_cancel_that_dies_after_its_first_write_is_finished_by_the_leader(world):
    world.submit(array=4, max_parallel=2)
    world.lead()
    world.after_write(1, crash)
    with pytest.raises(BucketError):
        commands.cancel(world.another_daemon(), world.target())
    world.lead()
    assert [job.outcome for job in world.jobs()] == ["cancelled"] * 4

    changes.resume(world.daemon, world.target(), None)
    world.lead()
    assert world.active() == [0, 1]


def test_a_member_whose_decision_raises_keeps_a_cancel_from_no_other(world, monkeypatch):
    def decide(job, *rest):
        if job.spec.group_index == 0:
            raise ZeroDivisionError
        return real(job, *rest)

    world.submit(array=3)
    world.lead()
    real = reconciler.decide
    monkeypatch.setattr(reconciler, "decide", decide)
    with pytest.raises(DecisionFailed):
        commands.cancel(world.daemon, world.target())
    assert [job.outcome for job in world.jobs()] == [None, "cancelled", "cancelled"]


def test_an_unfinished_cancel_does_not_undo_a_later_resume(world):
    world.submit(array=2)
    world.after_write(1, crash)
    with pytest.raises(BucketError):
        commands.cancel(world.daemon, world.target())
    world.end(0)
    changes.resume(world.daemon, world.target("array-0"), None)
    world.lead()
    world.lead()
    assert [job.outcome for job in world.jobs()] == [None, "cancelled"]


def test_a_cancel_whose_write_was_slow_is_not_made_again_after_a_resume(world):
    def resume_meanwhile():
        world.now += READING_HOLDS_S
        world.lead()
        changes.resume(world.another_daemon(), world.target(), None)

    world.submit(array=2)
    world.after_write(1, resume_meanwhile)
    commands.cancel(world.daemon, world.target())
    world.lead()
    assert world.active() == [0, 1]


def test_a_second_leader_does_not_give_out_a_place_that_the_first_has_promised(world):
    world.submit(array=3, max_parallel=1)
    world.end(0)

    def meanwhile():
        changes.resume(world.daemon, world.target("array-0"), None)
        world.another_daemon().admitter.tick()

    world.after_write(1, meanwhile, "admissions/")
    world.lead()
    assert world.active() == [1]


@pytest.mark.parametrize("paused_s", [0, 3 * REVISIONS_STAY_S], ids=["briefly", "until folded"])
def test_a_leader_that_was_paused_before_its_write_tells_nobody(world, monkeypatch, paused_s):
    world.submit(array=3, max_parallel=1)
    slow = world.another_daemon()
    append = slow.admissions.append

    def late_append(*arguments):
        world.end(0)
        world.lead()
        changes.resume(world.daemon, world.target("array-0"), None)
        world.end(1)
        world.end(0)
        world.lead()
        changes.resume(world.daemon, world.target("array-0"), None)
        world.now += paused_s
        world.fold()
        return append(*arguments)

    monkeypatch.setattr(slow.admissions, "append", late_append)
    slow.admitter.tick()
    world.lead()
    assert world.active() == [2]


def test_a_grant_that_was_stored_and_never_told_survives_an_emptied_redis(world):
    world.submit(array=3, max_parallel=2, policy={"budget": 90})
    world.after_write(1, crash, "admissions/")
    with pytest.raises(BucketError):
        world.lead()
    assert world.active() == []
    world.empty_redis()
    world.lead()
    assert (world.active(), len(world.keys("admissions/"))) == ([0, 1], 1)


def as_format_1_left_it(world):
    """Its members' records say who runs, with no numbers, and nothing else is stored."""
    world.bucket.delete(world.keys("admissions/") + world.keys("submits/"))
    for record in world.daemon.mirror.current().values():
        job = replace(record.job, grant_number=0)
        world.daemon.records.append(replace(record, revision=record.revision + 1, job=job))
    world.empty_redis()


def test_a_group_from_before_admissions_were_stored_goes_on_undisturbed(world):
    world.submit(array=4, max_parallel=2, on_demand_members=1, policy={"budget": 80})
    world.lead()
    as_format_1_left_it(world)
    before = world.daemon.mirror.current()
    world.lead()
    assert world.daemon.mirror.current() == before

    world.end(0)
    world.lead()
    running = world.jobs()[1:3]
    assert (world.active(), running[0]) == ([1, 2], before[running[0].id].job)
    assert running[1].spec.market == "on-demand"
    assert sum(job.spec.budget for job in running) <= 80


def test_half_a_group_from_before_submits_were_stored_is_cancelled(world):
    world.after_write(3, crash, "jobs/")
    with pytest.raises(BucketError):
        world.submit(array=4)
    as_format_1_left_it(world)
    world.now += ABANDONED_S
    world.lead()
    assert [(job.outcome, job.admitted) for job in world.jobs()] == [("cancelled", False)] * 2


def test_members_at_work_are_not_cancelled_because_anothers_record_is_lost(world):
    world.submit(array=3, max_parallel=2)
    world.lead()
    world.bucket.delete(world.keys(f"records/{world.jobs()[2].id}/"))
    world.empty_redis()
    world.now += ABANDONED_S
    world.lead()
    assert world.active() == [0, 1]


def test_an_admission_that_a_newer_release_wrote_is_left_alone_and_pages(world):
    newer = world.submit(array=2, max_parallel=1)
    world.lead()
    (key,) = world.keys("admissions/")
    stored = msgspec.json.decode(world.bucket.get(key, 9999))
    world.bucket.put(key, msgspec.json.encode(stored | {"priority": 1}))
    commands.cancel(world.daemon, world.target("array-0"))
    world.submit(name="other", array=2)
    world.empty_redis()
    with pytest.raises(protocol.BadRecord):
        world.lead()
    assert not world.target("array-1").jobs[0].admitted
    assert all(job.admitted for job in world.target("other").jobs)
    assert "needs a newer" in world.daemon.admitter.conditions[newer].summary


def test_a_long_admission_stays_cheap_to_write_and_to_read_and_folds_into_one_object(world):
    admissions, size = world.daemon.admissions, 3 * SNAPSHOT_EVERY + 50
    group = Group(id="g", name="g", size=size)
    reading = admissions.read(group)
    for number in range(1, size + 1):
        reading = admissions.append(reading, {f"gm{number}": Grant(number=number, market="spot")})
    assert sum(entry.size_bytes for entry in world.bucket.list("admissions/")) < 500 * size
    assert admissions.read(group).admission == reading.admission

    world.fold()
    assert len(world.keys("admissions/")) == size, "a slow writer could create a young one again"
    world.now += REVISIONS_STAY_S + 1
    world.fold()
    assert len(world.keys("admissions/")) == 1
    assert admissions.read(group, reading).admission.rulings == reading.admission.rulings


def test_a_retired_group_keeps_one_object_until_it_is_removed_and_can_be_resumed(world):
    group = world.submit(array=3, max_parallel=1)
    for index in range(3):
        world.lead()
        world.end(index)
    world.now += 60 * 86400
    world.fold()
    retire_old_jobs(world.daemon)
    assert (world.jobs(), len(world.keys("admissions/"))) == ([], 1)

    changes.resume(world.daemon, world.target(f"{group}m2"), None)
    world.lead()
    world.lead()
    assert world.active() == [2]

    commands.cancel(world.daemon, world.target(group))
    commands.remove(world.daemon, world.target(group))
    assert world.keys("admissions/") == []


def test_the_admission_that_an_interrupted_rm_leaves_is_deleted_later(world):
    world.submit(array=2)
    commands.cancel(world.daemon, world.target())
    for name in ("array-0", "array-1"):
        world.fold()
        assert world.keys("admissions/")
        commands.remove(world.daemon, world.target(name))
    world.fold()
    assert world.keys("admissions/") == []
