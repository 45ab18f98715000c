"""Choosing a stored checkpoint, and giving a new job a copy of it."""

import io
import tarfile
import time

import pytest

from tests.support.checkpointers import JOB, KEYS, MIB, WatchedBucket, noise, read, write
from workers.storage.bucket import BucketError
from workers.storage.checkpoints import catalog
from workers.storage.checkpoints.branch import branch
from workers.storage.checkpoints.catalog import NothingStored, find_commit
from workers.storage.checkpoints.records import Layout, Pin, Serial
from workers.storage.checkpoints.retention import BRANCH_PIN_S
from workers.storage.checkpoints.store import CheckpointStore

CHILD = "job-2"


def delete_job(world, job):
    world.bucket.delete([entry.key for entry in world.bucket.list(f"jobs/{job}/")])


def exported(world, what, at):
    data = b"".join(catalog.export(world.bucket, JOB, what, None, at).tar)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}


def test_a_checkpoint_is_found_by_id_or_as_the_newest_of_its_name(world):
    with pytest.raises(NothingStored, match="has stored no checkpoint"):
        find_commit(world.bucket, JOB, None)
    parent = world.running()
    first, second = parent.commit("run/step-1"), parent.commit("run/step-2")
    parent.finish()
    again = world.running(2).commit("run/step-1", {"weights": "again"})

    def find(at):
        return find_commit(world.bucket, JOB, at)

    assert [find(at) for at in ("1-1", "run/step-2", "step-2/")] == [first, second, second]
    assert find(None) == find("run/step-1") == again
    for at in ("step-9", "7-7", ""):
        with pytest.raises(NothingStored, match=r"run/step-2 \(1-2\).*checkpoint\.keep"):
            find(at)
    world.bucket.put(KEYS.commit(Serial(2, 1)), b"{")
    with pytest.raises(NothingStored, match=r"2-1 .* is damaged"):
        find(None)


def test_pull_at_gives_that_checkpoint_or_an_error_and_never_another(world):
    parent = world.running()
    write(parent.outputs, {"log": "early"})
    parent.commit("step-1", {"weights": noise(1)})
    write(parent.outputs, {"log": "and late"})
    parent.commit("step-2", {"weights": noise(2)})

    assert exported(world, "checkpoint", "step-1") == {"weights": noise(1), "_SUCCESS": b""}
    assert exported(world, "output", "1-1") == {"log": b"early"}
    world.blob_holding(noise(2)).unlink()
    with pytest.raises(NothingStored, match="damaged"):
        exported(world, "checkpoint", "step-2")


def test_a_branch_outlives_its_parent_and_has_neither_its_outputs_nor_its_progress(world):
    parent = world.running()
    parent.fraction_done = 0.5
    write(parent.outputs, {"result": "the parent's"})
    chosen = parent.commit("step-1", {"weights": noise(1, 9 * MIB)})
    parent.commit("step-2")
    parent.finish()

    first = branch(world.bucket, JOB, CHILD, chosen)
    delete_job(world, JOB)
    child = world.running(job=CHILD)

    assert (chosen.progress, first.progress, first.attempt, first.step) == (0.5, None, 0, 1)
    assert child.restored == (child.checkpoints / "step-1", first)
    assert read(child.checkpoints) == {"step-1/weights": noise(1, 9 * MIB), "step-1/_SUCCESS": b""}
    assert read(child.outputs) == {}
    assert branch(world.bucket, JOB, CHILD, chosen) == first
    child.commit("step-2")
    assert not any(child.troubles.values())
    assert world.running(2, job=CHILD).restored.commit.name == "step-2"


def test_a_branch_of_a_job_whose_outputs_are_its_progress_has_them(world):
    parent = world.running(format="outputs")
    write(parent.outputs, {"item-1": "done"})
    parent.finish()

    branch(world.bucket, JOB, CHILD, find_commit(world.bucket, JOB, None))

    assert read(world.running(format="outputs", job=CHILD).outputs) == {"item-1": b"done"}


def test_a_gangs_checkpoint_is_branched_whole_and_a_branch_can_be_branched(world):
    nodes = world.gang(1, [world.machine(), world.machine()])
    nodes[1].save("step-1", {"shard-1": "one"}, marker=None)
    chosen = nodes[0].commit("step-1", {"shard-0": "zero"})

    branch(world.bucket, CHILD, "job-3", branch(world.bucket, JOB, CHILD, chosen))
    delete_job(world, CHILD)

    restored = read(world.running(job="job-3").restored.path)
    assert restored == {"shard-0": b"zero", "shard-1": b"one", "_SUCCESS": b""}


def test_a_branch_that_was_cut_short_is_no_checkpoint_and_a_repeat_finishes_it(world):
    chosen = world.running().commit("step-1", {"weights": noise(1, 9 * MIB)})
    asked = []

    def only_the_first(copy, packs):
        asked.append(len(packs))
        yield copy(packs[0])
        if packs[1:]:
            raise BucketError("503")

    with pytest.raises(BucketError):
        branch(world.bucket, JOB, CHILD, chosen, only_the_first)
    assert catalog.list_commits(world.bucket, CHILD) == []
    branch(world.bucket, JOB, CHILD, chosen, only_the_first)

    assert asked == [2, 1]
    assert read(world.running(job=CHILD).restored.path)["weights"] == noise(1, 9 * MIB)


def test_the_parents_pruning_spares_what_is_being_copied_and_collects_it_afterwards(world):
    parent = world.running()
    chosen = parent.commit("step-1", {"weights": noise(1)})
    parent.commit("step-2")
    parent.finish()
    bucket = WatchedBucket(world.bucket.url)
    bucket.before["list", Layout(CHILD).blobs] = lambda: world.prune(keep=1, now=time.time())

    branch(bucket, JOB, CHILD, chosen)

    assert world.names() == ["step-2"]
    world.prune(keep=1)
    assert not any(noise(1) in blob.read_bytes() for blob in world.blobs())
    assert read(world.running(job=CHILD).restored.path)["weights"] == noise(1)


def test_the_pin_of_a_branch_whose_daemon_died_runs_out(world):
    CheckpointStore(world.bucket, JOB).write(KEYS.branch_pin(CHILD), Pin())

    world.prune(keep=1, now=time.time())
    assert world.bucket.list(KEYS.pins)
    world.prune(keep=1, now=time.time() + BRANCH_PIN_S + 60)
    assert not world.bucket.list(KEYS.pins)


@pytest.mark.parametrize("loss", ["pruned", "missing", "cut short"])
def test_a_checkpoint_that_is_no_longer_whole_is_refused_and_nothing_is_left(world, loss):
    parent = world.running()
    chosen = parent.commit("step-1", {"weights": noise(1, 9 * MIB)})
    parent.commit("step-2")
    parent.finish()
    pack = max(world.blobs(), key=lambda path: path.stat().st_size)
    {
        "pruned": lambda: world.prune(keep=1),
        "missing": pack.unlink,
        "cut short": lambda: pack.write_bytes(b"x"),
    }[loss]()

    with pytest.raises(NothingStored, match=rf"cannot copy step-1 \(1-1\) of {JOB}: .*{loss}"):
        branch(world.bucket, JOB, CHILD, chosen)

    assert world.bucket.list(f"jobs/{CHILD}/") == world.bucket.list(KEYS.branch_pins) == []
