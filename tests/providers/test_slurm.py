"""The Slurm adapter's own promises, against stand-in commands."""

import os
import subprocess
import time

import pytest
from pydantic import ValidationError

from providers.base import (
    Misconfigured,
    Needs,
    NoCapacity,
    OutcomeUnknown,
    QuotaExceeded,
    Throttled,
    Unsupported,
)
from providers.slurm import commands, errors, submission
from providers.slurm.settings import Settings
from tests.support.clouds.slurm import GRACE_S, REFUSED, Failure, Harness
from tests.support.launching import JOB_KEY, launch, listed, order
from tests.support.waiting import wait_for
from workers.clouds import slurm as guest_side

POLICY = f"{REFUSED}Job violates accounting/QOS policy (job submit limit, user's size and/or time)"
NASTY = "'\"; touch pwned; $(touch pwned) `touch pwned` {{prelude}} \\1\n#SBATCH --hold\n"


@pytest.fixture
def cloud(tmp_path):
    with Harness(tmp_path) as cloud:
        yield cloud


def settings(**pool):
    return Settings(pools=[{"partition": "spot", **pool}])


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        (f"{REFUSED}Socket timed out on send/recv operation", OutcomeUnknown),
        (f"Invalid jobs are deleted!\n{REFUSED}Zero Bytes were transmitted", OutcomeUnknown),
        (f"{REFUSED}Unable to contact slurm controller (receive failure)", OutcomeUnknown),
        (f"{REFUSED}Connection timed out reading", OutcomeUnknown),
        (f"{REFUSED}Unspecified error", OutcomeUnknown),
        (f"{REFUSED}Something of a later release", OutcomeUnknown),
        ("", OutcomeUnknown),
        (f"{REFUSED}Unable to contact slurm controller (connect failure)", Throttled),
        (f"{REFUSED}Resource temporarily unavailable", Throttled),
        (f"{REFUSED}MaxJobCount limit reached", Throttled),
        (f"sbatch: error: AssocGrpGRESMinutes\n{POLICY}", QuotaExceeded),
        (f"sbatch: error: QOSMaxGRESPerUser\n{POLICY}", QuotaExceeded),
        (f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}", Misconfigured),
        (f"sbatch: error: QOSMinGRES\n{POLICY}", Misconfigured),
        (f"{REFUSED}Invalid qos specification", Misconfigured),
        (
            f"{REFUSED}Requested time limit is invalid (missing or exceeds some limit)",
            Misconfigured,
        ),
        (f"sbatch: error: Name a project\n{REFUSED}Unspecified error", Misconfigured),
        (f"{REFUSED}Requested partition configuration not available now", NoCapacity),
        (f"{REFUSED}Required node not available (down, drained or reserved)", NoCapacity),
        (f"{REFUSED}Requested node configuration is not available", Unsupported),
    ],
)
def test_a_refusal_is_typed_and_all_else_is_an_unknown_outcome(said, kind):
    assert type(errors.classify("sbatch", said)) is kind


def test_an_error_is_short_and_plain_and_never_holds_the_key(cloud):
    cloud.answers["sbatch"] = Failure(f"{'x' * 9000}\x1b[31mkey={JOB_KEY}\x07\n{POLICY}")
    with pytest.raises(QuotaExceeded) as refusal:
        launch(cloud.provider(), cloud.pool, "m-1")
    assert "xkey=***; Batch job" in str(refusal.value)
    assert len(str(refusal.value)) < 600


def test_a_command_that_hangs_or_is_missing_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "LIMIT_S", 0.05)
    (tmp_path / "sbatch").write_text("#!/bin/sh\nexec sleep 60\n")
    (tmp_path / "sbatch").chmod(0o755)
    with pytest.raises(OutcomeUnknown, match="sbatch: no answer"):
        commands.Commands(str(tmp_path)).run("sbatch")
    with pytest.raises(Misconfigured, match=r"providers\.slurm\.bin"):
        commands.Commands(str(tmp_path)).run("squeue")


def test_a_pool_becomes_sbatchs_options_in_each_market():
    pool = {"qos": "scavenge", "accelerators": "A100:4", "cpus": 32, "memory": 1.5}
    pool |= {"time_limit": "90m1s", "on_demand": {"qos": "normal", "account": "paid"}}
    chosen = settings(**pool, sbatch_options=["--exclusive"]).model_copy(update={"account": "lab"})

    spot, on_demand = (
        set(submission.options(chosen, chosen.pools[0], market)) for market in ("spot", "on-demand")
    )

    assert spot - on_demand == {"--qos=scavenge", "--account=lab"}
    assert on_demand - spot == {"--qos=normal", "--account=paid"}
    assert spot > {"--partition=spot", "--gres=gpu:4", "--cpus-per-task=32", "--mem=1536M"}
    assert spot > {"--time=91", "--exclusive", "--no-requeue"}


@pytest.mark.parametrize(
    ("pool", "words"),
    [
        ({"partition": "a b"}, "pattern"),
        ({"partition": "-x"}, "pattern"),
        ({"qos": "low\n"}, "pattern"),
        ({"time_limit": 240}, "no unit"),
        ({"time_limit": "4:00:00"}, "not a duration"),
        ({"sbatch_options": ["-N2"]}, "one long option"),
        ({"sbatch_options": ["--comment=a\n#SBATCH --hold"]}, "one long option"),
        ({"sbatch_options": ["--time=5"]}, "the pool's `time_limit`"),
        ({"sbatch_options": ["--arr=1-9"]}, "--array cannot be changed"),
        ({"sbatch_options": ["--hold"]}, "--hold cannot be changed"),
        ({"sbatch_options": ["--ntasks-per-node=8"]}, "--ntasks-per-node cannot be changed"),
    ],
)
def test_a_bad_pool_is_refused_with_the_cause(pool, words):
    with pytest.raises(ValidationError, match=words):
        settings(**pool)


def test_a_pool_fits_only_needs_that_it_is_sure_to_meet():
    [plain], [large] = settings().pools, settings(cpus=8, memory=64).pools
    assert plain.fits(Needs(cpus=1))
    assert not plain.fits(Needs(cpus=2))
    assert not plain.fits(Needs(memory_gb=1))
    assert large.fits(Needs(cpus=8, memory_gb=64))


def test_only_a_bucket_in_a_shared_folder_is_in_reach(cloud):
    cloud.settings = {"shared": ["/lustre/me/"]}
    urls = ("/lustre/me/bucket", "/lustre/mean", "/home/me", "s3://lustre/me")
    assert list(filter(cloud.provider().reaches_bucket, urls)) == ["/lustre/me/bucket"]


def test_sbatch_gets_the_key_only_in_the_script_and_none_of_the_daemons_variables(
    cloud, monkeypatch
):
    monkeypatch.setenv("SBATCH_PARTITION", "other")
    monkeypatch.setenv("SLURM_CONF", "/site/slurm.conf")
    launch(cloud.provider(), cloud.pool, "m-1")

    [(_, arguments, environment)] = [call for call in cloud.calls if call[0] == "sbatch"]
    assert JOB_KEY not in " ".join([*arguments, environment])
    assert "/site/slurm.conf" in environment
    assert "SBATCH_" not in environment
    assert "AWS_SECRET_ACCESS_KEY" not in environment


def test_a_name_that_could_not_be_read_back_is_refused(cloud):
    with pytest.raises(Misconfigured, match="cannot be a Slurm job's name"):
        cloud.provider().plan(order(cloud.pool, "m|1\n#SBATCH --hold"))


def test_an_accepted_job_is_reported_though_squeue_fails_and_sbatch_chatters(cloud):
    cloud.answers["sbatch"] = "Welcome, user 7\n4242;cluster\n"
    cloud.answers["squeue"] = Failure("slurm_load_jobs error: Invalid user id")
    machine = launch(cloud.provider(), cloud.pool, "m-1")
    assert (machine.cloud_id, machine.state) == ("4242", "queued")

    cloud.answers["sbatch"] = "Welcome\n"
    with pytest.raises(OutcomeUnknown, match="named no job"):
        launch(cloud.provider(), cloud.pool, "m-2")


@pytest.mark.parametrize(
    ("job", "state", "evicted", "reason"),
    [
        ({"state": "PENDING", "reason": "Priority"}, "queued", None, "Priority"),
        ({"state": "PENDING", "reason": "QOSMaxGRESPerJob"}, "queued", None, "will not cure"),
        ({"state": "PENDING", "restarts": 1}, "stopped", True, ""),
        ({"state": "RUNNING", "restarts": 1}, "stopped", True, ""),
        ({"state": "COMPLETING", "restarts": 1}, "alive", None, ""),
        ({"state": "SUSPENDED"}, "stopped", True, ""),
        ({"state": "A_STATE_OF_LATER_RELEASES"}, "alive", None, ""),
        ({"state": "TIMEOUT"}, "gone", True, ""),
        ({"state": "CANCELLED", "preempted": 5}, "gone", True, ""),
        ({"state": "COMPLETED"}, "gone", False, ""),
        ({"state": "OUT_OF_MEMORY"}, "gone", False, "raise the pool's `memory`"),
        ({"state": "FAILED", "comment": "spot-supervisor: a|b"}, "gone", False, "a|b"),
    ],
)
def test_each_state_of_a_job_is_one_of_a_machine(cloud, job, state, evicted, reason):
    provider = cloud.provider()
    launch(provider, cloud.pool, "m-1")
    vars(cloud.job("m-1")).update(job)

    machine = listed(provider, cloud.pool)["m-1"]

    assert (machine.state, machine.evicted) == (state, evicted)
    assert reason in machine.reason
    assert bool(reason) == bool(machine.reason)


def test_the_users_other_jobs_are_passed_over_and_a_garbled_line_of_ours_is_not(cloud):
    cloud.answers["squeue"] = "my|job\nof two lines|7|RUNNING|\nspot:test:notes|8|RUNNING|\n"
    assert cloud.provider().machines("cluster") == []

    cloud.answers["squeue"] += "spot:test:m-1:job-1:spot:a100:spot|9|RUNN"
    with pytest.raises(OutcomeUnknown, match="cannot read"):
        cloud.provider().machines("cluster")


def test_the_notice_is_the_grace_time_of_the_partition_or_qos_or_else_the_kill_wait(cloud):
    def offered(**pool):
        cloud.settings = {"pools": [{"partition": "spot", **pool}]}
        [offer] = cloud.provider().offers("cluster", Needs())
        return offer.notice_s

    assert (offered(), offered(partition="owned")) == (GRACE_S, 21)
    cloud.slurm_conf |= {"PreemptType": "preempt/qos", "PreemptMode": "CANCEL"}
    cloud.answers["sacctmgr"] = "normal|cluster|00:00:00\nlow|requeue|00:05:00\n"
    assert (offered(qos="low"), offered(qos="normal")) == (300, 21)
    cloud.answers["sacctmgr"] = Failure("sacctmgr: error: Access/permission denied")
    assert offered(qos="low") == 21


def test_doctor_names_each_fault_with_a_fix(cloud):
    def failures():
        return {check.name: check.detail for check in cloud.provider().checks() if check.fix}

    pools = [{"partition": "spot", "time_limit": "2d"}, {"partition": "gone"}]
    cloud.settings = {"pools": pools, "shared": ["/no/such/folder"]}
    assert failures() == {
        "slurm spot/node spot": "time_limit is 2d, and the partition spot allows 1d",
        "slurm gone/node spot": "sbatch: Batch job submission failed: "
        "Invalid partition name specified",
        "slurm shared folder": "/no/such/folder is not a folder on this host",
    }
    cloud.slurm_conf |= {"PreemptType": "preempt/qos", "PreemptMode": "GANG,SUSPEND"}
    cloud.answers["sacctmgr"] = ""
    assert "no time to save" in failures()["slurm spot/node spot preemption"]
    cloud.answers["sbatch"] = "slurm 20.11.9\n"
    assert failures() == {"slurm commands": "this Slurm is 20.11.9"}


class Node:
    """Runs the batch script as slurmd would."""

    def __init__(self, cloud):
        self.cloud, self.scratch = cloud, cloud.folder / "node's $scratch"
        self.job = cloud.job(launch(cloud.provider(), cloud.pool, "m-1").instance)

    def start(self, boot_script, prelude="", **env):
        values = {"scratch": str(self.scratch), "python": NASTY, "stop_s": "60", "prelude": prelude}
        script = submission.batch_script(values | {"boot_script": boot_script})
        env |= {"SLURM_JOB_ID": str(self.job.id), "SLURMD_NODENAME": "n1", "SLURM_NTASKS": "1"}
        env["PATH"] = f"{self.cloud.bin}:{os.defpath}"
        return subprocess.Popen(["bash", "-c", script], env=env, cwd=self.cloud.folder)

    def folders(self):
        return list(self.scratch.iterdir())


def test_text_in_the_batch_script_stays_text(cloud):
    node = Node(cloud)
    script = submission.batch_script(
        dict.fromkeys(("scratch", "python", "prelude", "stop_s", "boot_script"), NASTY)
    )
    header = script.partition("\n[ ")[0]
    assert all(line.startswith(("# ", "#!")) for line in header.splitlines() if line)

    assert node.start('printf %s "$SPOT_PYTHON${SLURM_NTASKS:-}" >seen').wait() == 0

    assert (cloud.folder / "seen").read_text() == NASTY
    assert not (cloud.folder / "pwned").exists()
    assert node.folders() == []


def test_a_requeued_job_runs_nothing(cloud):
    assert Node(cloud).start("touch ran", SLURM_RESTART_COUNT="1").wait() == 0
    assert not (cloud.folder / "ran").exists()


def test_only_the_boot_scripts_verdict_goes_into_the_public_comment(cloud):
    node = Node(cloud)
    assert node.start("echo a-secret; exit 3").wait() == 1
    assert node.job.comment == "spot-supervisor: the boot script exited with code 3"
    assert node.start("echo 'spot-supervisor: no Python' >&2; exit 1").wait() == 1
    assert node.job.comment == "spot-supervisor: no Python"


def test_the_next_job_deletes_a_killed_jobs_folder_and_not_a_running_ones(cloud):
    node = Node(cloud)
    running = node.start("touch started; exec sleep 600")
    try:
        wait_for((cloud.folder / "started").exists, "the first job to start")
        [kept] = node.folders()
        abandoned = kept.with_suffix(".killed")
        abandoned.mkdir()
        (abandoned / "lock").touch()

        assert node.start("true").wait() == 0
        assert node.folders() == [kept]
    finally:
        running.terminate()
    assert running.wait(60) == 0
    assert node.folders() == []


@pytest.fixture
def inside(cloud, monkeypatch):
    """The agent's adapter, in a job that has just started."""
    provider = cloud.provider()
    machine = launch(provider, cloud.pool, "m-1")
    (cloud.folder / "job").write_text(f"{machine.cloud_id}\0n1\0{cloud.bin}\0")
    monkeypatch.setenv("SPOT_SLURM_FOLDER", str(cloud.folder))
    return guest_side.Adapter("", provider.guest(cloud.pool, "m-1").settings)


def test_the_agent_asks_slurm_only_at_its_start_and_when_the_step_ends(cloud, inside):
    cloud.calls.clear()
    assert [inside.notice() for _ in range(5)] == [None] * 5
    cloud.give_notice("m-1")
    assert inside.notice() is None

    (cloud.folder / "step-ended").write_text("143\n")
    notice = wait_for(inside.notice, "the notice")

    assert (notice.deadline, notice.planned) == (cloud.job("m-1").end, False)
    assert len(cloud.calls) == 2


def test_a_step_that_ends_for_another_reason_is_no_notice(cloud, inside):
    (cloud.folder / "step-ended").write_text("143\n")
    assert inside.notice() is None


@pytest.mark.parametrize(("code", "is_notice"), [(143, True), (1, False)])
def test_when_slurm_does_not_answer_the_steps_sigterm_is_believed(cloud, inside, code, is_notice):
    cloud.answers["squeue"] = Failure("slurm_load_jobs error: Socket timed out")
    (cloud.folder / "step-ended").write_text(f"{code}\n")
    notice = inside.notice()
    assert bool(notice) == is_notice
    assert not notice or notice.deadline == pytest.approx(time.time() + GRACE_S, abs=60)


def test_the_time_limit_is_a_notice_five_minutes_ahead(cloud, inside, monkeypatch):
    monkeypatch.setattr(guest_side, "ASK_EVERY_S", -1)
    job = cloud.job("m-1")
    job.end = int(time.time()) + 400
    assert inside.notice() is None
    job.end -= 101
    notice = inside.notice()
    assert (notice.deadline, notice.planned) == (job.end, True)
