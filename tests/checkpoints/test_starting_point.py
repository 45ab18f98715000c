"""`submit --from PATH`: what a job resumes from until it has a checkpoint of its own."""

import json
import os

import pytest

from tests.support.checkpointers import KEYS, as_zip, read, write
from workers.checkpoints.checkpointer import RestoreFailed
from workers.checkpoints.starting_point import StartingPoint


class Source:
    """A folder's files, or one file's content. Like an archive, it keeps no mtimes."""

    def __init__(self, name, content):
        self.fetches = 0
        self._content = content
        self.start = StartingPoint(name, self._fetch)

    def _fetch(self, path, stopped):
        self.fetches += 1
        if isinstance(self._content, dict):
            write(path, self._content)
        else:
            path.write_text(self._content)
        for entry in [path, *path.rglob("*")]:
            os.utime(entry, (10**9, 10**9))


def trainer_save(step, folder=None):
    files = {"trainer_state.json": json.dumps({"global_step": step}), "optimizer.pt": "moments"}
    folder = f"checkpoint-{step}/" if folder is None else folder
    return {folder + name: content for name, content in files.items()}


def files(*names):
    return dict.fromkeys(names, "data")


FINAL_MODEL = files("config.json", "model.safetensors")


@pytest.mark.parametrize(
    ("name", "content", "resume_from", "step"),
    [
        ("last.pt", "data", "last.pt", None),
        ("notes.txt", "data", "notes.txt", None),
        ("checkpoint-500", trainer_save(500, ""), "checkpoint-500", 500),
        ("pulled", trainer_save(500, "") | trainer_save(100), "checkpoint-500", 500),
        ("step-7", files("model-7.pt", "optimizer-7.pt"), "step-7", 7),
        ("saved", files("_SUCCESS", "weights.pt"), "saved", None),
        ("my-model", FINAL_MODEL, "my-model", None),
        ("unknown", files("a.txt"), "unknown", None),
        ("..", files("a.txt"), "start", None),
        ("run", trainer_save(900) | trainer_save(1000), "checkpoint-1000", 1000),
        (
            "finished",
            trainer_save(900) | FINAL_MODEL | {"trainer_state.json": '{"global_step": 950}'},
            "checkpoint-900",
            900,
        ),
        ("run", files("epoch-9.pt", "epoch-10.pt", "best.pt"), "epoch-10.pt", 10),
        ("run", files("epoch-9.pt", "last.pt", "best.pt", "config.json"), "last.pt", None),
        ("run", files("step-9/model.pt", "step-10/model.pt"), "step-10", 10),
        ("500", files("step-9/_SUCCESS", "step-10/_SUCCESS"), "step-10", 10),
    ],
)
def test_resume_from_names_what_the_user_meant(world, name, content, resume_from, step):
    machine = world.running(start=Source(name, content).start)

    path, commit = machine.restored
    assert (path, commit.name, commit.step) == (
        machine.checkpoints / resume_from,
        resume_from,
        step,
    )
    assert path.exists()
    assert len(read(machine.checkpoints)) == (len(content) if isinstance(content, dict) else 1)


def test_a_trainer_that_looks_for_itself_finds_the_same_save(world, tmp_path):
    write(tmp_path / "seed", trainer_save(2000) | {"config.yaml": "from the workdir"})
    cut_short = files("checkpoint-1100/optimizer.pt")
    source = Source("run", trainer_save(1000) | trainer_save(900) | cut_short)

    machine = world.running(start=source.start, seed=tmp_path / "seed")

    by_age = sorted(machine.checkpoints.glob("checkpoint-*"), key=os.path.getmtime)
    assert [path.name for path in by_age] == ["checkpoint-900", "checkpoint-1000"]
    assert (machine.checkpoints / "config.yaml").exists()
    assert "checkpoint-1100, checkpoint-2000" in dict(machine.notes)["later_saves_removed"]


def test_it_is_used_afresh_until_the_job_has_a_checkpoint_and_never_after(world):
    source = Source("run", {"last.pt": as_zip("given"), "vocab.txt": "words"})
    first = world.machine(start=source.start)
    first.checkpointer.prefetch()
    first.begin(1)
    assert source.fetches == 1
    write(first.checkpoints, {"last.pt": as_zip("torn")[:20]})
    first.finish(clean=False)

    assert first.begin(2).path.read_bytes() == as_zip("given")
    write(first.checkpoints, {"last.pt": as_zip("own")})
    first.finish()
    later = world.machine(start=source.start)
    later.checkpointer.prefetch()
    later.begin(3)

    assert read(later.checkpoints) == {"last.pt": as_zip("own"), "vocab.txt": b"words"}
    world.bucket.delete([entry.key for entry in world.bucket.list(KEYS.commits)])
    with pytest.raises(RestoreFailed, match="missing"):
        world.machine(start=source.start).begin(4, expected=(2, 1))
    assert source.fetches == 2


def test_a_script_that_ignores_it_pages(world):
    machine = world.running(start=Source("step-500", files("_SUCCESS")).start)
    machine.commit("step-10")

    assert "step 500" in machine.await_trouble("step_went_backwards")


def test_a_nodes_new_save_outranks_what_the_other_nodes_were_given(world):
    source = Source("run", {f"rank{rank}.pt": as_zip("given") for rank in (0, 1)})
    nodes = world.gang(1, [world.machine(start=source.start) for _ in range(2)])
    for rank in (1, 0):
        write(nodes[rank].checkpoints, {f"rank{rank}.pt": as_zip(f"by {rank}")})
    nodes[0].await_commit("rank0.pt")

    restored = read(world.running(2).checkpoints)

    assert restored == {"rank0.pt": as_zip("by 0"), "rank1.pt": as_zip("by 1")}


def test_with_the_format_outputs_it_is_the_work_already_done(world):
    machine = world.running(format="outputs", start=Source("done", files("item-1")).start)
    write(machine.outputs, files("item-2"))
    machine.finish()

    assert machine.restored.path is None
    assert read(world.running(2, "outputs").outputs).keys() == {"item-1", "item-2"}


def test_an_empty_folder_fails_the_attempt(world):
    machine = world.machine(start=Source("run", {}).start)
    machine.checkpointer.prefetch()

    with pytest.raises(RestoreFailed, match="holds no files"):
        machine.begin(1)
