"""Resume, update and submit's extras, through the real operations on a bucket in memory."""

import pytest

from supervisor.api import bodies
from supervisor.core.observations import Cancel
from supervisor.daemon.errors import RequestError, WrongState
from supervisor.daemon.operations import changes, commands, submission
from supervisor.daemon.operations.job_parts import Uploads
from supervisor.daemon.operations.versions import NewFile
from supervisor.files.job import JobFile
from tests.support.stepped_daemon import Crash, SteppedDaemon
from workers.storage import protocol
from workers.storage.bucket import BucketError
from workers.storage.checkpoints.records import BRANCHED, Layout

NO_UPLOADS = Uploads(None, {})


class Desk(SteppedDaemon):
    def file(self, **fields):
        return JobFile.model_validate({"name": "train", "run": "old", **fields})

    def send(self, user="ann", key=None, secret_values=None, **fields):
        file = self.file(**fields)
        with submission.claim(self.context, file, user, key) as (family, is_taken):
            if is_taken:
                return family
            secrets = secret_values or {}
            return submission.submit(self.context, file, secrets, NO_UPLOADS, family, user=user)

    def find(self, job, **options):
        return commands.find(self.context, job, **options)

    def cancelled(self, **fields):
        job = self.send(**fields)
        commands.cancel(self.context, self.find(job))
        return job

    def resume(self, job, file=None, **options):
        new = None if file is None else NewFile(self.file(**file), {}, NO_UPLOADS)
        return changes.resume(self.context, self.find(job), new=new, **options)

    def update_code(self, job, key=None, **fields):
        new = NewFile(self.file(**fields), {}, NO_UPLOADS)
        return changes.update_code(self.context, self.find(job), new, key)

    def update(self, job, **policy):
        request = bodies.UpdateRequest.model_validate(policy).amendment(self.now)
        return changes.update_policy(self.context, self.find(job), request)

    def record(self, job):
        return self.context.records.newest(job)

    def task(self, job):
        key = protocol.task_key(job, self.record(job).job.version)
        return protocol.decode(self.bucket.get(key, 10**6), protocol.Task)


@pytest.fixture
def desk():
    return Desk()


def test_a_file_replaces_code_and_settings_and_keeps_name_owner_and_labels(desk):
    job = desk.cancelled(labels={"team": "speech"}, envs={"LR": "3e-4"}, policy={"budget": 50})
    new = {"name": "other", "run": "new", "envs": {"LR": "1"}, "checkpoint": {"keep": 9}}
    warnings = desk.resume(job, new)

    record = desk.record(job)
    assert (record.job.name, record.job.owner, record.job.outcome) == ("train", "ann", None)
    assert (record.profile.labels, record.profile.keep) == ({"team": "speech"}, 9)
    assert (desk.task(job).run, record.job.version, record.job.spec.budget) == ("new", 2, None)
    assert "LR was '3e-4' and is now '1'" in warnings[0]
    assert "$50.00 no longer holds" in warnings[1]


def test_the_launch_names_the_new_version(desk):
    desk.resume(desk.cancelled(), {"run": "new"})
    desk.run(60, until=lambda: desk.cloud.launches)
    assert '"version":2' in desk.cloud.launches[-1][1]["boot_script"]


def test_env_changes_one_variable_and_nothing_else(desk):
    job = desk.cancelled(envs={"LR": "1", "SEED": "7"}, secrets=["T"], secret_values={"T": "x"})
    with pytest.raises(RequestError, match="T is under secrets"):
        desk.resume(job, envs={"T": "plain"})
    before = desk.task(job)
    desk.resume(job, envs={"LR": "2"})
    after = desk.task(job)
    assert (after.envs, after.sealed_secrets) == ({"LR": "2", "SEED": "7"}, before.sealed_secrets)


def test_each_member_of_a_sweep_gets_the_new_code_with_its_own_values(desk):
    group = desk.cancelled(sweep={"LR": ["1", "2"]})
    desk.resume(group, {"run": "new", "sweep": {"LR": ["1", "2"]}})
    tasks = [desk.task(job.id) for job in desk.find(group).jobs]
    assert [(t.run, t.envs, t.array_size) for t in tasks] == [
        ("new", {"LR": "1"}, 2),
        ("new", {"LR": "2"}, 2),
    ]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ({}, "has 2 members and the file makes 1"),
        ({"sweep": {"LR": ["1", "3"]}}, "other values"),
        ({"sweep": {"LR": ["1", "2"]}, "max_parallel": 1}, "cannot be changed"),
        ({"sweep": {"LR": ["1", "2"]}, "resources": {"max_hourly_cost": 0.01}}, "no pool fits"),
    ],
)
def test_a_file_that_does_not_fit_changes_no_member(desk, file, cause):
    group = desk.cancelled(sweep={"LR": ["1", "2"]})
    with pytest.raises(RequestError, match=cause):
        desk.resume(group, file)
    assert {(job.version, job.outcome) for job in desk.find(group).jobs} == {(1, "cancelled")}


def test_a_daemon_that_dies_after_storing_the_task_leaves_the_job_as_it_was(desk):
    job = desk.cancelled()

    def die(key, _):
        if key == protocol.task_key(job, 2):
            raise Crash

    desk.bucket.on_write = die
    with pytest.raises(Crash):
        desk.resume(job, {"run": "lost"})
    desk.restart()
    assert (desk.task(job).run, desk.record(job).job.outcome) == ("old", "cancelled")
    desk.bucket.on_write = lambda *_: None
    desk.resume(job, {"run": "new"})
    assert desk.task(job).run == "new"


def test_a_repeated_key_makes_no_second_version_and_undoes_no_later_cancel(desk):
    job = desk.cancelled()
    desk.resume(job, {"run": "new"}, key="k")
    desk.context.reconciler.tell(job, Cancel())
    desk.resume(job, {"run": "new"}, key="k")
    assert (desk.record(job).job.version, desk.record(job).job.outcome) == (2, "cancelled")


def test_update_is_for_live_jobs_and_resume_for_ended_ones(desk):
    with pytest.raises(WrongState, match=r"resume j\w+ FILE"):
        desk.update_code(desk.cancelled())
    with pytest.raises(WrongState, match="`update` changes a live job"):
        desk.resume(desk.send(), {})


def test_update_changes_only_what_it_names(desk):
    job = desk.send(policy={"budget": 10, "on_demand_after": "1h", "work": "1h"})
    desk.now += 100
    desk.update(job, deadline="9h", priority=4, budget=None)
    spec = desk.record(job).job.spec
    assert (spec.deadline_at, spec.priority) == (desk.now + 9 * 3600, 4)
    assert (spec.budget, spec.on_demand_after_s, spec.work_s) == (10, 3600, 3600)
    desk.update(job, on_demand_after="never")
    assert desk.record(job).job.spec.on_demand_after_s is None


@pytest.mark.parametrize(
    ("policy", "change", "cause"),
    [
        ({}, {"deadline": "9h"}, "needs policy.work"),
        ({"work": "2h"}, {"deadline": "1h"}, "cannot be met"),
        ({"work": "2h", "deadline": "9h"}, {"work": "10h"}, "cannot be met"),
        ({"work": "2h"}, {"deadline": "2001-01-01T00:00Z"}, "already passed"),
    ],
)
def test_an_update_is_checked_as_a_submit_is(desk, policy, change, cause):
    job = desk.send(policy=policy)
    before = desk.record(job).job.spec
    with pytest.raises(RequestError, match=cause):
        desk.update(job, **change)
    assert desk.record(job).job.spec == before


def test_a_groups_budget_can_be_raised_and_not_lowered(desk):
    group = desk.send(array=2, policy={"budget": 10})
    with pytest.raises(RequestError, match="only be raised"):
        desk.update(group, budget=5)
    desk.update(group, budget=20)
    assert [job.group_budget for job in desk.find(group).jobs] == [20, 20]


@pytest.mark.parametrize("shape", [{}, {"array": 3}])
def test_a_key_gives_its_user_the_first_job_again_even_after_a_restart(desk, shape):
    first = desk.send(key="nightly", **shape)
    desk.restart()
    assert desk.send(key="nightly", **shape) == desk.send(key="nightly", array=2) == first
    assert desk.send(key="nightly", user="bob", **shape) != first
    assert len(desk.context.mirror.current()) == 2 * shape.get("array", 1)


def test_parents_are_stored_by_id_and_a_mount_implies_after(desk):
    parent = desk.send(name="pretrain")
    child = desk.send(file_mounts={"model": "job://pretrain/output"})
    assert desk.record(child).job.spec.after == (parent,)
    assert desk.task(child).mounts == (protocol.Mount(path="model", job=parent, part="output"),)


def test_an_unknown_parent_and_a_cycle_are_refused(desk):
    with pytest.raises(RequestError, match="no job has that id or name"):
        desk.send(after="nothing")
    with pytest.raises(RequestError, match="cycle"):
        desk.send(after="train")
    first = desk.cancelled(name="a")
    second = desk.send(name="b", after="a")
    third = desk.send(name="c", after="b", array=2)
    with pytest.raises(RequestError, match=f"{first} waits for {third} waits for {second} waits"):
        desk.resume(first, {"after": "c"})
    assert len(desk.context.mirror.current()) == 4


def test_what_a_live_job_mounts_cannot_be_removed(desk):
    parent = desk.cancelled(name="pretrain")
    child = desk.send(file_mounts={"model": "job://pretrain/checkpoint"})
    with pytest.raises(WrongState, match=f"{child} mounts"):
        commands.remove(desk.context, desk.find(parent))
    commands.cancel(desk.context, desk.find(child))
    commands.remove(desk.context, desk.find(parent))
    with pytest.raises(RequestError, match="were removed"):
        desk.resume(child)


def test_a_reused_name_means_the_live_job_or_else_the_newest_for_readers_only(desk):
    live = desk.send()
    desk.now += 1
    newest = desk.cancelled()
    assert desk.find("train", latest=True).id == live
    with pytest.raises(WrongState, match="2 jobs are named"):
        desk.find("train")
    commands.cancel(desk.context, desk.find(live))
    assert desk.find("train", latest=True).id == newest


def test_of_several_live_jobs_with_one_name_a_reader_gets_the_newest(desk):
    desk.send()
    desk.now += 1
    newest_live = desk.send()
    desk.now += 1
    desk.cancelled()
    assert desk.find("train", latest=True).id == newest_live


def test_a_parents_name_means_the_submitters_own_job_before_a_namesake(desk):
    anns = desk.cancelled(name="pretrain")
    desk.now += 1
    bobs = desk.send(name="pretrain", user="bob")
    mount = {"file_mounts": {"model": "job://pretrain/checkpoint"}}
    for user, parent in (("ann", anns), ("bob", bobs), ("cy", bobs)):
        assert desk.record(desk.send(user=user, **mount)).job.spec.after == (parent,)
    desk.resume(child := desk.cancelled(), mount)
    assert desk.record(child).job.spec.after == (anns,)


def test_a_file_whose_mount_now_names_another_job_is_warned_of(desk):
    first = desk.cancelled(name="pretrain")
    mount = {"file_mounts": {"model": "job://pretrain/output"}}
    child = desk.cancelled(**mount)
    assert desk.resume(child, mount) == []
    desk.now += 1
    second = desk.send(name="pretrain")
    assert (
        f"model came from {first} and now comes from {second}"
        in desk.update_code(child, **mount)[0]
    )


def test_a_copy_that_fails_spares_what_a_repeat_of_its_submit_has_stored(desk, monkeypatch):
    """Two run at once when the first one's lease on their key is lost, as with Redis."""
    start, child = submission.OtherJob(desk.cancelled()), "j" + "1" * 12
    keys = Layout(child)

    def submit_failing_after(*stored):
        def branch(*_):
            for key in stored:
                desk.bucket.put(key, b"{}")
            raise BucketError("timed out")

        monkeypatch.setattr(submission, "branch", branch)
        with pytest.raises(BucketError):
            submission.submit(desk.context, desk.file(), {}, NO_UPLOADS, child, start=start)
        return {key for key in stored if desk.bucket.stat(key)}

    monkeypatch.setattr(submission.catalog, "find_commit", lambda *_: None)
    assert submit_failing_after(keys.blobs + "pack") == set()
    whole = {keys.blobs + "pack", keys.commit(BRANCHED)}
    assert submit_failing_after(*whole) == whole
