"""`resume --at`: going back to a checkpoint on purpose."""

import pytest

from tests.support.checkpointers import JOB, KEYS, as_zip, noise, read, write
from workers.checkpoints.checkpointer import RestoreFailed
from workers.storage.checkpoints.catalog import find_commit
from workers.storage.checkpoints.records import Serial
from workers.storage.protocol import Rewind

TO_STEP_20 = Rewind(to=(1, 2), first_attempt=2)


@pytest.fixture
def world(world):
    """Attempt 1 has stored steps 10, 20 and 30."""
    first = world.running()
    for step in (10, 20, 30):
        write(first.outputs, {"log": f"up to {step}"})
        first.commit(f"step-{step}", {"weights": noise(step)})
    first.finish()
    return world


def commit_file(machine, name, content=None):
    count = len(machine.commits)
    write(machine.checkpoints, {name: content or as_zip(name)})
    return machine.await_commit(name, after=count)


def test_the_job_goes_on_from_the_chosen_checkpoint_and_then_from_its_own(world):
    second = world.running(2, rewind=TO_STEP_20)

    assert read(second.checkpoints) == {"step-20/weights": noise(20), "step-20/_SUCCESS": b""}
    assert read(second.outputs) == {"log": b"up to 20"}
    assert world.names() == ["step-10", "step-20"]
    second.commit("step-22")
    third = world.machine()
    assert third.begin(3, rewind=TO_STEP_20, expected=(2, 1)).commit.name == "step-22"
    third.commit("step-24")
    world.prune(keep=2)

    assert not any([*second.troubles.values(), *third.troubles.values(), *third.notes])
    assert world.names() == ["step-22", "step-24"]
    assert not any(noise(30) in blob.read_bytes() for blob in world.blobs())
    assert world.running(4, rewind=TO_STEP_20).restored.commit.name == "step-24"


def test_it_holds_when_the_first_attempts_after_it_never_start_or_store_nothing(world):
    world.running(3, rewind=TO_STEP_20).finish()

    machine = world.machine()
    assert machine.begin(5, rewind=TO_STEP_20, expected=(1, 3)).commit.name == "step-20"
    assert machine.notes == []


def test_a_machine_that_fetches_ahead_fetches_the_chosen_one(world):
    machine = world.machine()
    machine.checkpointer.prefetch()  # before it has heard
    machine.checkpointer.prefetch(TO_STEP_20)
    machine.bucket.fetched.clear()

    assert machine.begin(2, rewind=TO_STEP_20).commit.name == "step-20"
    assert machine.bucket.fetched == []


def test_every_node_of_a_gang_goes_back(world):
    nodes = world.gang(2, [world.machine(), world.machine()], TO_STEP_20)

    assert [read(node.restored.path)["weights"] for node in nodes] == [noise(20)] * 2


@pytest.mark.parametrize("loss", ["damaged", "missing"])
def test_no_other_checkpoint_stands_in_for_the_chosen_one(world, loss):
    if loss == "damaged":
        world.blob_holding(noise(20)).write_bytes(b"rot")
    else:
        world.bucket.delete([KEYS.commit(Serial(1, 2))])

    with pytest.raises(RestoreFailed, match=f"--at chose 1-2, but .* is {loss}"):
        world.running(2, rewind=TO_STEP_20)

    assert world.running(3, rewind=Rewind(to=(1, 3), first_attempt=3)).restored.commit.step == 30


def test_pruning_spares_the_chosen_one_before_and_after_it_is_restored(world):
    world.prune(keep=1, floor=Serial(1, 2))
    world.running(2, rewind=TO_STEP_20).finish()
    world.prune(keep=1)

    assert world.running(3, rewind=TO_STEP_20).restored.commit.name == "step-20"


def test_it_can_be_taken_back_by_id_until_the_job_has_saved_again(world):
    second = world.running(2, rewind=TO_STEP_20)
    world.prune(keep=1)
    second.commit("step-22")
    assert find_commit(world.bucket, JOB, "1-3").name == "step-30"
    world.prune(keep=1, floor=Serial(1, 3))

    third = world.running(3, rewind=Rewind(to=(1, 3), first_attempt=3))

    assert read(third.restored.path)["weights"] == noise(30)
    assert world.names() == ["step-30"]


def test_a_crash_on_the_chosen_one_does_not_make_the_retry_take_an_older_one(world):
    second = world.running(2, format="file")
    unproven = [commit_file(second, "state.bin", noise(seed)) for seed in (1, 2, 3)]
    second.finish()
    rewind = Rewind(to=(2, unproven[1].sequence), first_attempt=3)
    world.running(3, "file", rewind).finish(clean=False)

    assert world.machine("file").begin(4, "retry", rewind).commit == unproven[1]


def test_later_saves_in_the_chosen_tree_are_withheld_and_steps_count_from_it(world):
    second = world.running(2, format="file")
    commit_file(second, "epoch-9.pt")
    started_over = commit_file(second, "epoch-1.pt")
    second.await_trouble("step_went_backwards")
    second.finish()

    rewind = Rewind(to=(2, started_over.sequence), first_attempt=3)
    third = world.running(3, "file", rewind)
    commit_file(third, "epoch-2.pt")

    assert sorted(path.name for path in third.checkpoints.glob("*.pt")) == [
        "epoch-1.pt",
        "epoch-2.pt",
    ]
    assert [kind for kind, message in third.notes if "epoch-9.pt" in message] == [
        "later_saves_removed"
    ]
    assert not any(third.troubles.values())


def test_a_script_that_ignores_the_chosen_checkpoint_still_pages(world):
    second = world.running(2, rewind=TO_STEP_20)
    second.commit("step-10")

    assert "step 20 was stored" in second.await_trouble("step_went_backwards")
