"""`after`, on the real daemon code and a clock of the test's own."""

import pytest
from msgspec.structs import replace

from supervisor.core.observations import Cancel, Revise
from supervisor.daemon.operations import changes, commands
from supervisor.daemon.upkeep.retirement import retire_old_jobs
from tests.support.groups import World
from workers.storage.bucket import BucketError


@pytest.fixture
def world():
    return World()


def job(world, name):
    world.lead()
    return world.target(name).jobs[0]


def test_a_job_waits_for_all_its_parents_and_says_for_which(world):
    first, second = world.submit(name="first"), world.submit(name="second")
    world.submit(name="child", after=["first", "second"])
    assert job(world, "child").reason == (
        f"waiting for first ({first}) to succeed; and for second ({second}) to succeed"
    )
    world.finish(first)
    assert job(world, "child").reason == f"waiting for second ({second}) to succeed"
    world.finish(second)
    assert job(world, "child").admitted


@pytest.mark.parametrize(
    ("outcome", "words"), [("failed", "failed"), ("cancelled", "was cancelled")]
)
def test_a_job_outwaits_a_parent_that_stops_short_and_pages_for_nothing(world, outcome, words):
    parent = world.submit(name="parent")
    child = world.submit(name="child", after=["parent"])
    world.finish(parent, outcome)
    world.now += 86400
    world.daemon.reconciler.reconcile(child)
    waiting = job(world, "child")
    assert f"which {words}: `supervisorctl resume {parent}`" in waiting.reason
    assert (waiting.state, waiting.admitted, waiting.conditions) == ("pending", False, ())

    changes.resume(world.daemon, world.target("parent"))
    assert job(world, "child").reason.endswith("to succeed")
    world.finish(parent)
    assert job(world, "child").admitted


def test_a_job_says_when_its_parent_can_no_longer_succeed(world):
    world.submit(name="parent")
    world.submit(name="child", after=["parent"])
    commands.cancel(world.daemon, world.target("parent"))
    commands.remove(world.daemon, world.target("parent"))
    assert "was removed without succeeding" in job(world, "child").reason


def test_a_group_as_a_parent_has_succeeded_when_every_member_has(world):
    group = world.submit(array=2)
    world.submit(name="child", after=["array"])
    world.finish(f"{group}m0")
    world.finish(f"{group}m1", "failed")
    assert "a member of which failed" in job(world, "child").reason
    changes.resume(world.daemon, world.target())
    world.finish(f"{group}m1")
    assert job(world, "child").admitted


def test_members_get_no_turn_and_no_money_before_their_parent_has_succeeded(world):
    parent = world.submit(name="parent")
    world.submit(array=3, max_parallel=2, after=["parent"], policy={"budget": 90})
    world.lead()
    assert {(m.admitted, m.spec.budget, m.reason) for m in world.target().jobs} == {
        (False, None, f"waiting for parent ({parent}) to succeed")
    }
    world.finish(parent)
    world.lead()
    members = world.target().jobs
    assert [(m.admitted, m.awaits_parents) for m in members] == [(True, False)] * 2 + [(False,) * 2]
    assert members[2].reason == "waiting for its turn in the group"


def test_a_resumed_job_is_checked_again(world):
    parent = world.submit(name="parent")
    child = world.submit(name="child", after=["parent"])
    world.finish(parent)
    assert job(world, "child").admitted
    world.daemon.reconciler.tell(child, Cancel())
    changes.resume(world.daemon, world.target("parent"))
    changes.resume(world.daemon, world.target("child"))
    assert not world.target("child").jobs[0].admitted
    assert job(world, "child").reason.endswith("to succeed")


def test_a_permit_for_the_old_parents_does_not_cover_a_new_one(world):
    old, new = world.submit(name="old"), world.submit(name="new")
    child = world.submit(name="child", after=["old"])
    world.finish(old)
    spec = replace(world.target("child").jobs[0].spec, after=(old, new))
    revise = Revise(version=2, spec=spec)
    world.after_write(1, lambda: world.daemon.reconciler.tell(child, revise), "admissions/")
    world.lead()
    assert not world.target("child").jobs[0].admitted
    assert job(world, "child").reason == f"waiting for new ({new}) to succeed"


def test_a_permit_that_was_stored_and_never_told_survives_an_emptied_redis(world):
    def crash():
        raise BucketError("the daemon dies here")

    world.finish(world.submit(name="parent"))
    world.submit(name="child", after=["parent"])
    world.after_write(1, crash, "admissions/")
    with pytest.raises(BucketError):
        world.lead()
    world.empty_redis()
    assert (job(world, "child").admitted, len(world.keys("admissions/"))) == (True, 1)


@pytest.mark.parametrize("outcome", ["succeeded", "cancelled"])
@pytest.mark.parametrize("shape", [{}, {"array": 2}], ids=["job", "group"])
def test_a_retired_parent_is_read_from_the_bucket_once(world, monkeypatch, shape, outcome):
    parent = world.submit(name="parent", **shape)
    for each in world.jobs():
        world.finish(each.id, outcome)
    world.now += 60 * 86400
    retire_old_jobs(world.daemon)
    assert world.jobs() == []
    world.submit(name="child", after=[parent])
    assert job(world, "child").admitted == (outcome == "succeeded")
    monkeypatch.setattr(world.daemon.records, "newest", None)
    assert ("was cancelled" in job(world, "child").reason) == (outcome == "cancelled")


def test_waiting_writes_nothing_and_jobs_with_no_parents_need_no_admission(world):
    world.submit(name="parent")
    world.lead()
    assert world.keys("admissions/") == []
    world.submit(array=5, after=["parent"])
    world.lead()
    writes = []
    world.bucket.on_write = lambda key, data: writes.append(key)
    world.lead()
    assert writes == []
