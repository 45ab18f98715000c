"""A whole job on Flex-start, against loopback Google Cloud through its real SDK."""

import re

import pytest

from tests.support.clouds import gcp, gcp_flex
from tests.support.clouds.aws_s3 import LoopbackS3
from tests.support.deployment import Deployment
from tests.support.waiting import wait_for

pytestmark = pytest.mark.system

POOL = gcp.Harness.pool
RESOURCES = {"instance_type": POOL.instance_type, "infra": f"gcp/{POOL.region}/{POOL.zone}"}
WAIT_S, RUN_S = 1800, 7200


@pytest.fixture
def cloud(tmp_path):
    with gcp.Harness(tmp_path / "gcp", run_guests=True) as cloud:
        yield cloud


@pytest.fixture
def deployment(tmp_path, cloud):
    settings = {"flex_wait": f"{WAIT_S}s", "flex_max_run": f"{RUN_S}s"}
    with (
        LoopbackS3() as s3,
        Deployment(
            tmp_path / "daemon",
            name="test",
            bucket=s3.url,
            bucket_options=s3.options | s3.credentials,
            worker_bucket_options={"gcp": {"access_key_id": "KEY", "secret_access_key": "secret"}},
            providers={"gcp": cloud.config() | settings},
            timing={"cloud_poll": "0.5s", "retry_max": "2s"},
        ) as deployment,
    ):
        yield deployment


def queued(deployment, other_than=None):
    def look():
        machines = deployment.get("/v1/instances")
        return next((m for m in machines if m["queued"] and m["id"] != other_than), None)

    return wait_for(look, "a queued request")


def test_a_job_outlasts_a_lost_reply_an_expired_wait_and_the_end_of_its_run(deployment, cloud):
    cloud.set_capacity(POOL, 0)
    cloud.set_flex_capacity(POOL, 0)
    cloud.set_fault("lost_reply")
    job = deployment.submit_counter(resources=RESOURCES, policy={"market": "flex"})
    wait_for(lambda: deployment.events(job, "launch_failed"), "the reply to be lost")
    cloud.set_fault(None)
    first = queued(deployment)
    status = deployment.wait_until(job, lambda s: "Flex-start queue" in s["reason"], "the reason")
    assert (status["state"], len(cloud.api.instances)) == ("pending", 1)
    assert "queued: waiting in the Flex-start queue" in deployment.ctl("instances").stdout
    assert "FLEX/H" in deployment.ctl("pools").stdout

    cloud.api.pass_time(WAIT_S)
    second = queued(deployment, other_than=first["id"])
    assert deployment.events(job, "dropped")
    assert deployment.ctl_json("cost", job)["total"]["cost"] == 0

    cloud.set_flex_capacity(POOL, 1)
    deployment.wait_checkpoint(job)
    assert gcp_flex.run_s(cloud.received(second["id"])) == RUN_S
    cloud.api.pass_time(RUN_S - 500)
    deployment.wait_running(job, 2)
    deployment.finish()
    status = deployment.wait_ended(job)

    attempts = [(attempt["market"], attempt["end"]) for attempt in status["attempts"]]
    assert attempts == [("flex", "evicted"), ("flex", "succeeded")]
    [notice] = deployment.events(job, "notice")
    assert notice["message"].startswith("time limit in")
    logs = deployment.logs(job)
    [saved] = re.findall(r"saved step (\d+) on request", logs)
    assert re.findall(r"starts at step (\d+)", logs) == ["0", saved]
    assert cloud.leftovers() == []
