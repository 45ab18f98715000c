"""A whole job on loopback Oracle Cloud, with instances that run their user data."""

import re

import pytest

from tests.support.clouds.aws_s3 import LoopbackS3
from tests.support.clouds.oci import Harness
from tests.support.deployment import Deployment
from tests.support.waiting import wait_for

BUCKET_KEY = {"access_key_id": "BUCKETKEY", "secret_access_key": "a-customer-secret-key"}


@pytest.fixture
def on_oci(tmp_path):
    with (
        Harness(tmp_path / "oci", run_guests=True) as cloud,
        LoopbackS3() as s3,
        Deployment(
            tmp_path,
            name="test",
            bucket=s3.url,
            bucket_options=s3.options | s3.credentials,
            worker_bucket_options={"oci": BUCKET_KEY},
            providers={"oci": cloud.config()},
            timing={"cloud_poll": "0.5s"},
        ) as deployment,
    ):
        yield deployment, cloud


@pytest.mark.system
def test_a_job_survives_a_failed_launch_a_lost_reply_a_notice_and_a_machine_that_returns(on_oci):
    deployment, cloud = on_oci
    cloud.api.next_faults = ["failed_operation", "lost_reply"]
    job = deployment.submit_counter(resources={"accelerators": "V100"}, envs={"SAVE_EVERY": "20"})
    deployment.wait_checkpoint(job)
    cloud.set_fault(None)
    stillborn, unanswered = cloud.fleet.instances.values()
    assert stillborn.fault in deployment.events(job, "lost")[0]["message"]

    cloud.give_notice(unanswered.name)
    deployment.wait_checkpoint(job, attempt=2)
    deployment.wait_logged(job, "attempt 2 starts")
    cloud.kill(unanswered.name)

    cloud.set_fault("delete_fails")
    stopped = list(cloud.fleet.instances.values())[-1]
    stopped.stop()
    deployment.wait_checkpoint(job, attempt=3)
    stopped.start_again()
    wait_for(lambda: "leaving" in stopped.guest.console(), stopped.guest.console)
    cloud.set_fault(None)
    wait_for(lambda: stopped.state == "TERMINATED", "the one that returned to be terminated")

    # With no daemon, the last machine stores the result and terminates itself.
    deployment.stop()
    deployment.finish()
    last = list(cloud.fleet.instances.values())[-1]
    wait_for(lambda: last.terminated_by == last.id, last.guest.console)
    assert cloud.leftovers() == [stillborn.id.replace("instance", "bootvolume")]
    deployment.start()
    status = deployment.wait_ended(job)
    wait_for(lambda: not cloud.leftovers(), "the failed machine's volume to be swept")

    assert [attempt["end"] for attempt in status["attempts"]] == ["evicted", "lost", "succeeded"]
    logs = deployment.logs(job)
    starts = re.findall(r"attempt (\d+) starts at step (\d+)", logs)
    saved = re.search(r"attempt 1 saved step (\d+) on request", logs)[1]
    assert [attempt for attempt, _ in starts] == ["1", "2", "3"]
    assert 0 < int(saved) == int(starts[1][1]) < int(starts[2][1])
    assert len(cloud.fleet.instances) == 4


@pytest.mark.slow
def test_a_trial_launch_passes_though_the_small_gpus_are_not_preemptible(on_oci):
    deployment, cloud = on_oci
    deployment.stop()
    checks = deployment.ctl_json("doctor", "--launch", "--yes")

    assert (checks[-1]["name"], checks[-1]["ok"]) == ("oci removal", True)
    assert (len(cloud.fleet.instances), cloud.leftovers()) == (2, [])
