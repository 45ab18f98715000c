"""The adapter against Slurm's real commands, which the stand-ins only imitate."""

import pytest

from providers.base import KEY_PLACEHOLDER, Misconfigured, Needs, NoCapacity, Unsupported
from tests.support.launching import JOB_KEY, launch, listed, remove
from tests.support.slurm_cluster import GRACE_S, SlurmCluster
from tests.support.waiting import wait_for

pytestmark = pytest.mark.clusters


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with SlurmCluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.make_room()
    cluster.run("scancel", "--user=trainer")
    wait_for(lambda: not cluster.leftovers(), lambda: f"these to go: {cluster.leftovers()}")


def open_pool(slurm, settings=None, **pool):
    provider = slurm.provider(slurm.config(**pool) | (settings or {}))
    [offer] = provider.offers("cluster", Needs())
    return provider, offer.pool


def wait_listed(provider, pool, instance, holds):
    def found():
        machine = listed(provider, pool)[instance]
        return holds(machine) and machine

    return wait_for(found, lambda: f"a change to {listed(provider, pool)[instance]}")


def start(slurm, provider, pool, instance, script=""):
    """Returns once the script has run, with the file to which it adds a line at each start."""
    starts = slurm.shared / f"{instance}.starts"
    script = f"key={KEY_PLACEHOLDER}\n{script}\necho >>{starts}\nsleep 600 & wait"
    machine = launch(provider, pool, instance, boot_script=script)
    wait_for(starts.exists, f"{instance} to start")
    return machine, starts


@pytest.mark.parametrize(
    ("pool", "error", "words"),
    [
        ({"partition": "nowhere"}, Misconfigured, "Invalid partition"),
        ({"partition": "private"}, Misconfigured, "not permitted"),
        ({"partition": "drained"}, NoCapacity, "inactive or drain"),
        ({"memory": 500}, Unsupported, "not available"),
        ({"gres": "gpu:h100:1"}, Unsupported, "not available"),
        ({"gres": "fpga:1"}, Misconfigured, "Invalid generic resource"),
        ({"sbatch_options": ["--constraint=ib"]}, Misconfigured, "Invalid feature"),
        ({"sbatch_options": ["--no-such-option"]}, Misconfigured, "unrecognized option"),
    ],
)
def test_a_refusal_is_typed_and_doctor_foresees_it(slurm, pool, error, words):
    provider, pool = open_pool(slurm, **pool)
    with pytest.raises(error, match=words):
        launch(provider, pool, "refused")
    assert not slurm.leftovers()
    assert [check.name for check in provider.checks() if not check.ok] == [
        f"slurm {pool.zone}/small spot"
    ]


def test_a_job_that_can_never_start_says_so(slurm):
    provider, pool = open_pool(slurm, time_limit="9h")
    launch(provider, pool, "too-long")

    machine = wait_listed(provider, pool, "too-long", lambda m: "PartitionTimeLimit" in m.reason)

    assert machine.state == "queued"
    assert "lower the pool's time_limit" in machine.reason
    [failed] = [check for check in provider.checks() if not check.ok]
    assert failed.detail == "time_limit is 9h, and the partition spot allows 8h"
    remove(provider, pool, "too-long")
    assert listed(provider, pool)["too-long"].launched_at == machine.launched_at


def test_another_user_sees_the_job_and_not_its_key(slurm):
    provider, pool = open_pool(slurm)
    machine, _ = start(slurm, provider, pool, "private")

    for command in (
        ("squeue", "--format=%all"),
        ("scontrol", "--details", "show", "job", machine.cloud_id),
        ("scontrol", "write", "batch_script", machine.cloud_id, "-"),
        ("sh", "-c", "cat /proc/[0-9]*/cmdline"),
    ):
        shown = slurm.run(*command, user="neighbour", check=False)
        assert shown
        assert JOB_KEY not in shown
    assert "spot:test:private:" in slurm.run("squeue", "--format=%j", user="neighbour")
    own = slurm.run("scontrol", "write", "batch_script", machine.cloud_id, "-", user="trainer")
    assert JOB_KEY in own


def test_a_job_that_an_administrator_requeues_does_not_run_twice(slurm):
    provider, pool = open_pool(slurm)
    machine, starts = start(slurm, provider, pool, "requeued")

    slurm.run("scontrol", "update", f"JobId={machine.cloud_id}", "Requeue=1")
    slurm.run("scontrol", "requeue", machine.cloud_id)
    assert wait_listed(provider, pool, "requeued", lambda m: m.state == "stopped").evicted
    slurm.run("scontrol", "update", f"JobId={machine.cloud_id}", "StartTime=now")
    wait_listed(provider, pool, "requeued", lambda m: m.state == "gone")

    assert slurm.run("squeue", "-h", "-tall", f"-j{machine.cloud_id}", "-o%T") == "COMPLETED\n"
    assert starts.read_text() == "\n"


def test_the_grace_time_shows_in_the_listing_and_signals_nothing_of_the_instance(slurm):
    provider, pool = open_pool(slurm)
    signalled = slurm.shared / "signalled"
    start(slurm, provider, pool, "preempted", f"trap 'touch {signalled}; exit' TERM")
    wait_for(lambda: "notice" in slurm.run("squeue", "--steps"), "the step to run")

    slurm.preempt()
    machine = wait_listed(provider, pool, "preempted", lambda m: m.dies_at)
    wait_for(lambda: "notice" not in slurm.run("squeue", "--steps"), "the step to end")

    assert machine.dies_at - machine.launched_at >= GRACE_S
    assert not signalled.exists()
    remove(provider, pool, "preempted")
    assert listed(provider, pool)["preempted"].evicted
    assert signalled.exists()


def test_an_instance_that_ignores_sigterm_is_cleaned_up_before_sigkill(slurm):
    provider, pool = open_pool(slurm)
    script = 'trap "" TERM; mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a; (setsid sleep 600 &)'
    start(slurm, provider, pool, "stubborn", script)

    remove(provider, pool, "stubborn")

    assert slurm.leftovers() == []


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("prelude", {"prelude": "#SBATCH --hold\nfalse"}, "providers.slurm.prelude exited with 1"),
        ("scratch", {"scratch": "/proc/a b"}, "cannot make a folder in /proc/a b on n"),
    ],
)
def test_a_failed_start_is_listed_with_its_cause(slurm, name, settings, reason):
    provider, pool = open_pool(slurm, settings)
    launch(provider, pool, name)

    machine = wait_listed(provider, pool, name, lambda m: m.state == "gone")

    assert machine.evicted is False
    assert machine.reason.startswith(reason)
