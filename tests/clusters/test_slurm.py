"""Whole jobs on a real Slurm. The daemon and its jobs belong to a user who is not root."""

import os
import re
from pathlib import Path

import pytest

from tests.support.clusters import (
    assert_resumed_exactly,
    assert_trial_passes,
    endings,
    submit_trainer,
    trial,
    wait_queued,
    wait_training,
)
from tests.support.slurm_cluster import GRACE_S, SlurmCluster
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.clusters, pytest.mark.timeout(900)]

MANUAL = Path(__file__).parents[2] / "docs/slurm.md"


@pytest.fixture
def slurm(tmp_path):
    with SlurmCluster(tmp_path / "slurm") as cluster:
        yield cluster


def preempt_and_finish(slurm, deployment, job):
    """Returns the last status. The job waits in the queue while the other user has the nodes."""
    wait_training(deployment, job)
    slurm.preempt()
    wait_for(slurm.preemptor_runs, "the job of higher priority to run")
    assert deployment.status(job)["state"] != "succeeded"
    slurm.make_room()
    status = deployment.wait_ended(job, timeout_s=400)
    wait_for(lambda: not slurm.leftovers(), lambda: f"these to go: {slurm.leftovers()}")
    return status


@pytest.mark.clusters_ci
def test_a_preempted_trainer_saves_in_the_grace_time_and_ends_as_if_undisturbed(slurm):
    with slurm.deployment(slurm.config(accelerators="A100", memory=1)) as deployment:
        job = submit_trainer(deployment, save_s=2, resources={"accelerators": "A100"})
        status = preempt_and_finish(slurm, deployment, job)

        assert endings(status) == ["evicted", "succeeded"]
        assert_resumed_exactly(deployment, job)
        [notice] = deployment.events(job, "notice")
        left_s = int(notice["message"].split()[-2].removesuffix("s"))
        assert 0 < left_s <= GRACE_S
        assert status["cost"] == 0
        assert {path.stat().st_uid for path in deployment.bucket.rglob("*")} != {os.getuid()}


def test_a_gang_of_two_on_one_host_is_preempted_and_resumes(slurm):
    with slurm.deployment() as deployment:
        job = submit_trainer(deployment, num_nodes=2)
        status = preempt_and_finish(slurm, deployment, job)

        assert endings(status) == ["evicted", "succeeded"]
        assert_resumed_exactly(deployment, job, nodes=2)


def test_with_no_grace_time_the_save_fits_between_sigterm_and_sigkill(slurm):
    with slurm.deployment(slurm.config(partition="graceless")) as deployment:
        job = submit_trainer(deployment)
        status = preempt_and_finish(slurm, deployment, job)

        assert endings(status) == ["evicted", "succeeded"]
        assert_resumed_exactly(deployment, job)


def test_a_job_crosses_a_time_limit(slurm):
    config = slurm.config(time_limit="2m") | {"time_limit_notice": "1m"}
    with slurm.deployment(config) as deployment:
        job = submit_trainer(deployment)
        status = deployment.wait_ended(job, timeout_s=600)

        assert len(status["attempts"]) == 2
        assert_resumed_exactly(deployment, job)
        states = slurm.run("squeue", "--noheader", "--states=all", "--format=%T").split()
        assert len(states) == 2
        assert "TIMEOUT" not in states
        [notice] = deployment.events(job, "notice")
        assert notice["message"].startswith("time limit in slurm/spot/small")
        wait_for(lambda: not slurm.leftovers(), lambda: f"these to go: {slurm.leftovers()}")


def test_a_pending_job_costs_nothing_and_a_cancel_withdraws_it(slurm):
    slurm.preempt()
    wait_for(slurm.preemptor_runs, "the job of higher priority to run")
    with slurm.deployment(slurm.config(price=3600)) as deployment:
        job = deployment.submit(run="true")
        wait_queued(deployment, job, "Resources")

        deployment.ctl("cancel", job)

        assert deployment.wait_ended(job, "cancelled")["cost"] == 0
        assert slurm.leftovers() == []


def test_the_manuals_scancel_is_a_notice_and_spares_other_jobs(slurm):
    [command] = re.findall(r"^squeue .*scancel$", MANUAL.read_text(), re.MULTILINE)
    options = ("--parsable", "--output=/dev/null", "--chdir=/", "--wrap=sleep infinity")
    other = slurm.run("sbatch", *options, user="trainer").strip()
    with slurm.deployment() as deployment:
        job = submit_trainer(deployment)
        wait_training(deployment, job)

        slurm.run("sh", "-c", command.replace("NAME", "test"), user="trainer")

        assert endings(deployment.wait_ended(job, timeout_s=400)) == ["evicted", "succeeded"]
        assert_resumed_exactly(deployment, job)
    assert slurm.run("squeue", "--noheader", "--states=RUNNING", "--format=%i").split() == [other]


def test_doctors_trial_passes_and_leaves_nothing(slurm):
    assert_trial_passes(slurm.deployment(), "slurm")
    assert slurm.leftovers() == []


def test_doctors_trial_names_a_prelude_that_fails(slurm):
    deployment = slurm.deployment(slurm.config() | {"prelude": "false"})
    [failed] = [check for check in trial(deployment).values() if not check["ok"]]

    assert "providers.slurm.prelude exited with 1" in failed["detail"]
    assert failed["fix"].startswith("Check providers.slurm. Where it starts the agent")


def test_a_job_gets_its_own_home_and_python_and_not_the_daemons_environment(slurm):
    deployment = slurm.deployment(slurm.config(accelerators="A100") | {"prelude": "export SITE=1"})
    deployment.env["A_DAEMONS_SECRET"] = "hunter2"
    run = 'touch ~/litter; env >"$OUTPUT_DIR/env"; command -v python >"$OUTPUT_DIR/python"'
    with deployment:
        job = deployment.submit(run=run)
        deployment.wait_ended(job, timeout_s=400)
        outputs = deployment.outputs(job)

        refusal = deployment.api.post("/v1/jobs", json={"job": {"run": "true", "container": "x"}})
        assert refusal.status_code == 400
        assert "container" in refusal.json()["error"]

    env = dict(line.partition("=")[::2] for line in outputs["env"].splitlines())
    assert (env["SITE"], env["CUDA_VISIBLE_DEVICES"], env["USER"]) == ("1", "0", "trainer")
    assert "A_DAEMONS_SECRET" not in env
    assert [name for name in env if name.startswith("SLURM")] == ["SLURM_CONF"]
    assert outputs["python"].startswith(env["SPOT_SLURM_FOLDER"])
    wait_for(lambda: not slurm.leftovers(), lambda: f"these to go: {slurm.leftovers()}")
