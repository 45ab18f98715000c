"""What a deployment keeps does not grow with its age, and nothing that users stored is lost."""

import io
import os
import tarfile
import time
from contextlib import suppress

import pytest

from supervisor.daemon.upkeep.archives import GRACE_S
from tests.support.deployment import Deployment
from tests.support.stand_in_cloud import StandInCloud
from tests.support.stand_ins import all_jobs, job_counts, stand_in_daemon
from tests.support.waiting import wait_for
from workers.storage.bucket import Bucket

pytestmark = pytest.mark.system

BRIEFLY = {"keep_history": "1s"}


def age(bucket, folder):
    """As if every grace had passed for all that is there."""
    then = time.time() - GRACE_S - 0.5
    for entry in Bucket(str(bucket)).list(folder):
        with suppress(FileNotFoundError):
            os.utime(bucket / entry.key, (then, then))


def wait_until_listed(daemon, expected):
    def is_so():
        age(daemon.bucket, "records")
        return job_counts(daemon) == expected

    wait_for(is_so, lambda: f"only {expected} to be left of {job_counts(daemon)}")


def total_cost(daemon):
    return daemon.get("/v1/fleet")["total"]["cost"]


def test_a_retired_job_leaves_redis_yet_opens_by_id_and_is_still_in_the_total(
    tmp_path, redis_server
):
    with Deployment(tmp_path, redis=redis_server.url, timing=BRIEFLY) as daemon:
        job = daemon.submit(run='echo said; echo kept > "$OUTPUT_DIR/result"')
        before, events = daemon.wait_ended(job), daemon.events(job)
        wait_until_listed(daemon, {})

        assert not list((daemon.bucket / "records").iterdir())
        assert not redis_server.client.keys("*:jobs")
        redis_server.client.flushall()
        wait_for(daemon.is_ready, "the rebuild")

        assert all_jobs(daemon) == []
        assert (daemon.status(job), daemon.events(job)) == (before, events)
        assert "said" in daemon.logs(job)
        with tarfile.open(
            fileobj=io.BytesIO(daemon.api.get(f"/v1/jobs/{job}/output").content)
        ) as tar:
            assert tar.extractfile("result").read() == b"kept\n"
        assert total_cost(daemon) == pytest.approx(before["cost"])
        assert daemon.get("/v1/cost", job=job)["items"][0]["cost"] == before["cost"] > 0

        daemon.call("DELETE", f"/v1/jobs/{job}")
        assert daemon.status(job)["removed"]
        assert not (daemon.bucket / "jobs" / job).exists()
        assert total_cost(daemon) == pytest.approx(before["cost"])


def test_a_group_retires_whole_comes_back_whole_and_is_counted_once(tmp_path):
    with (
        StandInCloud(tmp_path, tmp_path / "bucket") as cloud,
        stand_in_daemon(tmp_path / "daemon", cloud, timing=BRIEFLY) as daemon,
    ):
        group, lone = daemon.submit(run="true", array=3), daemon.submit(run="true")
        cloud.finishing |= {f"{group}m0", f"{group}m1", lone}
        wait_until_listed(daemon, {"succeeded": 2, "running": 1})
        daemon.call("POST", f"/v1/jobs/{group}/cancel")
        wait_until_listed(daemon, {})
        assert daemon.status(group)["members"] == {"succeeded": 2, "cancelled": 1}
        assert len(daemon.get("/v1/jobs", group=group)["items"]) == 3

        daemon.call("POST", f"/v1/jobs/{group}/resume")
        wait_until_listed(daemon, {"succeeded": 2, "running": 1})
        cloud.finishing.add(f"{group}m2")
        spent = daemon.wait_ended(group)["cost"] + daemon.status(lone)["cost"]
        assert total_cost(daemon) == pytest.approx(spent)
        wait_until_listed(daemon, {})

        assert total_cost(daemon) == pytest.approx(spent)
        kinds = [event["kind"] for event in daemon.events(f"{group}m2")]
        milestones = ["submitted", "cancelled", "resumed", "succeeded"]
        assert [kind for kind in kinds if kind in milestones] == milestones


def test_code_is_kept_until_the_last_job_that_needs_it_is_removed(tmp_path):
    def folder_with(text):
        (tmp_path / text).mkdir()
        (tmp_path / text / "train.py").write_text(text)
        return str(tmp_path / text)

    def wait_for_archives(count):
        def collected():
            age(daemon.bucket, "holds")
            return len(list((daemon.bucket / "archives").iterdir())) == count

        wait_for(collected, f"{count} archives to be left")

    with (
        StandInCloud(tmp_path, tmp_path / "bucket") as cloud,
        stand_in_daemon(tmp_path / "daemon", cloud, timing=BRIEFLY) as daemon,
    ):
        shared = folder_with("shared")
        retired, recent = (daemon.submit(run="true", workdir=shared) for _ in range(2))
        cloud.finishing.add(retired)
        wait_until_listed(daemon, {"running": 1})
        other = daemon.submit(run="true", workdir=folder_with("other"))
        for job in (recent, other):
            cloud.finishing.add(job)
            daemon.wait_ended(job)
            daemon.call("DELETE", f"/v1/jobs/{job}")

        wait_for_archives(1)
        with tarfile.open(next((daemon.bucket / "archives").iterdir())) as tar:
            assert tar.extractfile("train.py").read() == b"shared"
        daemon.call("DELETE", f"/v1/jobs/{retired}")
        wait_for_archives(0)


def test_redis_holds_no_more_keys_after_many_jobs_than_after_one(tmp_path, redis_server):
    def run_and_count_keys(jobs):
        cloud.finishing |= {daemon.submit(run="true") for _ in range(jobs)}
        wait_until_listed(daemon, {})
        lasting = [
            key for key in redis_server.client.keys("*") if redis_server.client.ttl(key) == -1
        ]
        return len([key for key in lasting if not key.startswith(b"rq:queue:")])

    with (
        StandInCloud(tmp_path, tmp_path / "bucket") as cloud,
        stand_in_daemon(
            tmp_path / "daemon", cloud, redis=redis_server.url, timing=BRIEFLY
        ) as daemon,
    ):
        after_one = run_and_count_keys(1)
        assert run_and_count_keys(20) <= after_one + 2  # the timers and the writes come and go
        wait_for(lambda: not redis_server.client.keys("rq:job:*"), "rq's jobs to be gone")
