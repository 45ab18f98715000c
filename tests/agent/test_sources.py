"""Real agents read what another job has stored, and what `submit --from` names."""

import pytest

from tests.support import bucket_servers
from tests.support.agents import Rig
from tests.support.checkpointers import JOB, World, noise, read, write
from workers.agent.fetching import Destination, SetupFailed
from workers.agent.sources import JobMount
from workers.storage.protocol import Caching, Mount, Rewind


@pytest.fixture
def parent(tmp_path):
    """It shares its bucket with `child`."""
    world = World(tmp_path)
    yield world
    world.close()


@pytest.fixture
def child(tmp_path):
    with Rig(tmp_path, job="child") as rig:
        yield rig


def succeed(world, attempt, outputs, weights="weights"):
    machine = world.running(attempt)
    machine.commit(f"step-{attempt}", {"model": weights})
    write(machine.outputs, outputs)
    machine.finish()
    machine.checkpointer.store_result()


def mounted(world, part, folder):
    JobMount(world.bucket, JOB, part).fetch(Destination(folder, True), world.folder, lambda: False)
    return read(folder)


def run_on_a_new_machine(rig, **assignment):
    machine = rig.boot()
    rig.assign(machine, **assignment)
    return machine, machine.wait_exit()


def test_a_job_mount_holds_what_pull_would_give(parent, tmp_path):
    succeed(parent, 1, {"old": "result"})
    succeed(parent, 2, {"deep/new": "result"}, weights="newest")

    outputs = mounted(parent, "output", tmp_path / "a")
    checkpoint = mounted(parent, "checkpoint", tmp_path / "b")

    assert outputs == parent.export("output", 2) == {"deep/new": b"result"}
    assert checkpoint == parent.export("checkpoint") == {"model": b"newest", "_SUCCESS": b""}


@pytest.mark.parametrize("part", ["output", "checkpoint"])
def test_a_job_mount_that_is_empty_or_damaged_is_an_error_and_leaves_nothing(
    parent, tmp_path, part
):
    with pytest.raises(SetupFailed, match=f"job://{JOB}/{part}: {JOB} has stored no {part}"):
        mounted(parent, part, tmp_path / "a")
    succeed(parent, 1, {"result": "older"})
    succeed(parent, 2, {"result": noise(1)}, weights=noise(2))
    for content in (noise(1), noise(2)):
        blob = parent.blob_holding(content)
        blob.write_bytes(blob.read_bytes().replace(content, noise(3)))

    with pytest.raises(SetupFailed, match="does not match its checksum"):
        mounted(parent, part, tmp_path / "a")
    assert not (tmp_path / "a").exists()


@pytest.mark.system
def test_setup_sees_a_job_mount_and_its_cache_is_not_used_once_that_has_changed(parent, child):
    mounts = (Mount(path="in", job=JOB), Mount(path="in/save", job=JOB, part="checkpoint"))
    setup = "[ -d made ] || { mkdir made; cat in/result in/save/model > made/both; echo made; }"
    cache = Caching(owner=child.job, paths=("made",))
    child.submit("cat made/both", mounts=mounts, setup=setup, cache=cache)
    assert "has stored no" in child.boot().wait_report(lambda r: r.setup_error).setup_error

    succeed(parent, 1, {"result": "first "}, weights="one\n")
    child.boot().wait_report(lambda r: any(note.kind == "cache_stored" for note in r.notes))
    run_on_a_new_machine(child)
    succeed(parent, 2, {"result": "second "}, weights="two\n")
    run_on_a_new_machine(child)

    assert (child.logs(1), child.logs(2)) == ("first one\n", "second two\n")
    assert child.logs().count("made") == 2


@pytest.mark.system
def test_a_job_starts_from_an_archive_then_from_its_own_and_then_goes_back(child):
    archive = child.upload({"content/_SUCCESS": "", "content/count": "500"})
    run = """
        count=$(cat "$RESUME_FROM/count"); echo "${RESUME_FROM#$CHECKPOINT_DIR/} $count"
        mkdir "$CHECKPOINT_DIR/step-$((count += 1))"; cd "$CHECKPOINT_DIR/step-$count"
        echo $count > count; touch _SUCCESS
    """
    child.submit(run, start_from=Mount(path="step-500", archive=archive))
    rewind = Rewind(to=(1, 1), first_attempt=4)

    for assignment in [{}, {}, {}, {"rewind": rewind}, {"rewind": rewind}]:
        machine, ending = run_on_a_new_machine(child, **assignment)
        assert (ending.kind, machine.report().troubles) == ("succeeded", {})

    assert child.logs().splitlines() == [f"step-{n} {n}" for n in (500, 501, 502, 501, 502)]


@pytest.mark.system
def test_a_job_starts_from_a_url_or_says_that_nothing_is_there(tmp_path):
    with (
        bucket_servers.moto(tmp_path) as (url, options),
        Rig(tmp_path, bucket_url=url, bucket_options=options) as rig,
    ):
        for name in ("epoch-9.pt", "epoch-10.pt"):
            rig.bucket.put(f"old/run/{name}", name.encode())
        endings = []
        for key in ("old/run", "old/run/epoch-9.pt", "old/typo"):
            start = Mount(path=key.rpartition("/")[2], url=f"{url}/{key}")
            rig.submit('cat "$RESUME_FROM"', start_from=start)
            endings.append(run_on_a_new_machine(rig)[1])

        assert (rig.logs(1).strip(), rig.logs(2).strip()) == ("epoch-10.pt", "epoch-9.pt")
        assert endings[2].kind == "restore_failed"
        assert f"nothing at {url}/old/typo; check it under --from" in endings[2].detail
