"""What users stored with any release opens, whole, in this one."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.formats.stored import SECRET, SETTINGS, everything_shown, load_redis
from tests.support.deployment import Deployment, local_pools
from tests.support.waiting import wait_for
from workers.storage.protocol import FORMAT_VERSION


def includes(actual, expected):
    """Later releases may add keys to the JSON, and may change nothing else."""
    if isinstance(expected, dict):
        return {key: includes(actual.get(key), value) for key, value in expected.items()}
    if isinstance(expected, list) and len(actual) == len(expected):
        return [includes(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


def unpack(version, folder, redis_server, with_redis):
    """A deployment that is not started yet, and what was seen of it when it was stored."""
    stored = Path(__file__).with_name(f"version-{version}")
    deployment = Deployment(
        folder, redis=redis_server.url, providers=local_pools(8, 8, 0, 0), **SETTINGS
    )
    with tarfile.open(stored / "bucket.tar.gz") as archive:
        archive.extractall(deployment.bucket, filter="data")
    if with_redis:
        load_redis(redis_server.client, json.loads((stored / "redis.json").read_text()))
    return deployment, json.loads((stored / "expected.json").read_text())


both_ways = pytest.mark.parametrize(
    "with_redis", [True, False], ids=["with its Redis", "bucket alone"]
)


@both_ways
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_deployment_opens_whole_and_its_jobs_go_on(
    tmp_path, redis_server, version, with_redis
):
    deployment, expected = unpack(version, tmp_path, redis_server, with_redis)
    with deployment:
        for job, shown in expected["jobs"].items():
            assert includes(everything_shown(deployment, job), shown) == shown
        assert deployment.status("array")["members"] == {"succeeded": 2}
        assert deployment.get("/v1/pools")[0]["launches"] > 0
        open_alerts = [a["id"] for a in deployment.get("/v1/alerts") if a["status"] == "firing"]
        assert open_alerts == expected["alert_ids"]

        deployment.set_capacity("local/c/small", 1)
        newest = deployment.status("cancelled")["checkpoint"]["name"]
        deployment.call("POST", "/v1/jobs/cancelled/resume")
        assert deployment.wait_ended("cancelled")["attempts"][-1]["resumed_from"] == newest
        outputs = deployment.outputs("cancelled")
        assert (outputs["token"].strip()[::-1], outputs["notes.txt"]) == (
            SECRET,
            "from the workdir\n",
        )
        deployment.wait_ended("waiting")
        wait_for(lambda: deployment.get("/v1/alerts")[0]["status"] == "resolved", "the resolve")


@pytest.mark.system
@both_ways
@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_work_that_was_under_way_when_it_was_stored_is_finished(
    tmp_path, redis_server, version, with_redis
):
    with unpack(version, tmp_path, redis_server, with_redis)[0] as deployment:
        assert deployment.status("revoked")["members"] == {"cancelled": 2}
        deployment.call("POST", "/v1/jobs/revoked/resume")
        deployment.set_capacity("local/d/small", 8)

        attempts = deployment.wait_ended("running")["attempts"]
        assert [attempt["end"] for attempt in attempts] == ["lost", "succeeded"]
        assert deployment.outputs("running") == {"restored": "trained\n"}
        for name, output, values in (
            ("sweep", "rate", "12"),
            ("revoked", "i", "01"),
            ("unfinished", "i", "01"),
        ):
            wait_for(lambda name=name: deployment.api.get(f"/v1/jobs/{name}").is_success, name)
            group = deployment.wait_ended(name)["id"]
            outputs = [deployment.outputs(f"{group}m{index}") for index in range(2)]
            assert outputs == [{output: f"{value}\n"} for value in values]
        deployment.wait_until("service", lambda status: status["replicas_ready"], "it was ready")
        first, second = (deployment.status(f"sweep-{index}")["attempts"][0] for index in range(2))
        assert first["ended_at"] <= second["started_at"]
