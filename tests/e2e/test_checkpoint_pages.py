"""Trouble with checkpoints, from the agent that meets it to the pager."""

import shutil
from contextlib import contextmanager, suppress

import pytest

from tests.support.deployment import Deployment
from tests.support.waiting import wait_for
from tests.support.webhook_receiver import WebhookReceiver
from workers.storage.checkpoints.records import Layout

pytestmark = pytest.mark.system


@pytest.fixture
def pager():
    with WebhookReceiver() as receiver:
        yield receiver


@pytest.fixture
def deployment(tmp_path, pager):
    with Deployment(tmp_path, alerts=[{"type": "webhook", "url": pager.url}]) as deployment:
        yield deployment


def page(pager, kind, type="alert.firing"):
    return wait_for(lambda: pager.alerts(type, kind), f"{type} of {kind}", 120)[0]


@contextmanager
def uploads_refused(deployment, job):
    """Every upload begins with a pin, so a file in place of their folder stops them all."""
    pins = deployment.bucket / Layout(job).pins

    def block():
        shutil.rmtree(pins, ignore_errors=True)
        with suppress(OSError):  # the agent has made the folder again
            pins.write_text("")
        return pins.is_file()

    wait_for(block, "uploads to be refused")
    yield
    pins.unlink()


def test_refused_uploads_page_and_the_job_succeeds_only_once_its_result_is_stored(
    deployment, pager
):
    job = deployment.submit_counter(checkpoint={"page_after": "5s"})
    deployment.wait_checkpoint(job)

    with uploads_refused(deployment, job):
        assert page(pager, "checkpoint_stale")["jobs"] == [job]
        deployment.finish()
        deployment.wait_logged(job, "finished")
        assert page(pager, "uploads_failing")["jobs"] == [job]
        assert deployment.status(job)["state"] == "running"

    status = deployment.wait_ended(job)
    steps = int(deployment.outputs(job)["steps-0"])
    assert [attempt["end"] for attempt in status["attempts"]] == ["succeeded"]
    assert status["checkpoint"]["name"] == f"step-{steps - steps % 5}"
    for kind in ("checkpoint_stale", "uploads_failing"):
        page(pager, kind, "alert.resolved")


def test_a_script_that_does_not_resume_pages_and_its_progress_is_kept(deployment, pager):
    run = """
        folder="$CHECKPOINT_DIR/step-$((900 / SPOT_ATTEMPT))"
        mkdir "$folder" && touch "$folder/_SUCCESS" && sleep 600
    """
    job = deployment.submit(run=run, checkpoint={"keep": 1})
    deployment.wait_checkpoint(job)

    deployment.evict(job, notice_s=0)

    assert page(pager, "step_went_backwards")["jobs"] == [job]
    stored = deployment.get(f"/v1/jobs/{job}/checkpoints")
    assert [checkpoint["name"] for checkpoint in stored] == ["step-900", "step-450"]


def test_a_job_whose_checkpoints_were_deleted_pages_and_does_not_start_over(deployment, pager):
    run = 'cd "$CHECKPOINT_DIR" && mkdir step-1 && touch step-1/_SUCCESS && sleep 600'
    job = deployment.submit(run=run)
    deployment.wait_checkpoint(job)
    shutil.rmtree(deployment.bucket / Layout(job).commits)

    deployment.evict(job, notice_s=0)

    assert "is missing" in deployment.wait_ended(job, "failed")["reason"]
    assert page(pager, "restore_failed")["jobs"] == [job]
