"""What `convert` makes of a SkyServe service."""

from datetime import timedelta

import pytest
import yaml

from supervisor.files.errors import FileError
from supervisor.files.job import load_job
from supervisor.files.skypilot import convert


@pytest.fixture
def converted(write):
    def converted(service, run="python server.py", resources=(), **more):
        task = {"service": service, "resources": {"ports": 8080, **dict(resources)}, "run": run}
        conversion = convert(write(yaml.safe_dump(task | more), "task.yaml"))
        return load_job(write(conversion.text)), "\n".join(conversion.notes)

    return converted


def test_a_typical_service_carries_over(converted):
    probe = {
        "path": "/health",
        "initial_delay_seconds": 900,
        "consecutive_failure_threshold_timeout": 180,
    }
    policy = {
        "min_replicas": 2,
        "max_replicas": 5,
        "target_qps_per_replica": 2.5,
        "base_ondemand_fallback_replicas": 1,
        "dynamic_ondemand_fallback": True,
    }
    job, notes = converted(
        {"readiness_probe": probe, "replica_policy": policy},
        "vllm serve $MODEL --port 8080",
        {"use_spot": True},
    )
    service, replicas = job.service, job.service.replicas
    assert (service.ready, service.on_demand_base, service.port) == ("/health", 1, None)
    assert (replicas.min, replicas.max, replicas.in_flight) == (2, 5, 3)
    assert service.ready_within == timedelta(minutes=15)
    assert service.unhealthy_after == timedelta(minutes=3)
    assert job.policy.market == "spot"
    assert job.run.endswith("vllm serve $MODEL --port $SPOT_PORT")
    for words in ("2.5 times the seconds", "api: openai", "with a token", "service.retry: false"):
        assert words in notes
    for words in ("left out", "checkpoint", "stand in"):
        assert words not in notes


@pytest.mark.parametrize(
    ("run", "more"),
    [
        ("python server.py", {}),
        ("serve --port 80800", {}),
        ("docker run -p 8080:8080 image --port 8080", {}),
        ("docker run --network host image --port 8080", {}),
        ("bash -c 'serve --port 8080'", {}),
        ("serve --port 8080 & curl localhost:8080/warm; wait", {}),
        ("serve --port 8080", {"envs": {"URL": "http://localhost:8080"}}),
    ],
)
def test_a_port_that_cannot_safely_be_changed_is_kept(converted, run, more):
    job, notes = converted({"readiness_probe": "/"}, run, **more)
    assert job.service.port == 8080
    assert job.run.endswith(run)
    assert "must listen on 8080" in notes


@pytest.mark.parametrize(
    ("service", "run", "named"),
    [
        ({"load_balancing_policy": "round_robin"}, "s", "fewest in flight"),
        ({"tls": {"keyfile": "k", "certfile": "c"}}, "s", "service.tls"),
        ({"novel": 1}, "s", "service.novel has no counterpart"),
        ({"readiness_probe": {"path": "/", "timeout_seconds": 9}}, "s", "probe.timeout_seconds"),
        ({"readiness_probe": {"path": "/", "headers": {"A": "b"}}}, "s", "probe.headers"),
        ({"readiness_probe": {"path": "/p", "post_data": "{}"}}, "s", "GET of '/p'"),
        ({"readiness_probe": {"path": "/v1/x", "post_data": {}}}, "s", "GET of '/v1/models'"),
        ({"replica_policy": {"num_overprovision": 1}}, "s", "service.availability"),
        ({"replica_policy": {"spot_placer": "x"}}, "s", "replica_policy.spot_placer"),
        ({"replica_policy": {"upscale_delay_seconds": 9}}, "s", "upscale_delay_seconds"),
        ({"replica_policy": {"min_replicas": 0}}, "s", "does not scale to zero"),
        ({"replica_policy": {"max_replicas": 3}}, "s", "max_replicas was left out"),
        ({"replica_policy": {"target_qps_per_replica": {"L4": 3}}}, "s", "the size is fixed"),
        ({"replica_policy": {"base_ondemand_fallback_replicas": 2}}, "s", "base became 1"),
        ({"replica_policy": {}, "replicas": 2}, "s", "service.replicas was left out"),
        ({}, "s", "service.ready became /"),
        ({"ports": 9000}, "s", "'8080' is not opened"),
        ({}, "s --api-key $KEY", "remove --api-key"),
        ({}, "a --host 0.0.0.0 & s --host ${HOST_IP}", "check --host '${HOST_IP}'"),
        ({}, "s", "stand in whenever spot is short"),
    ],
)
def test_every_difference_has_a_note(converted, service, run, named):
    assert named in converted(service, run, {"use_spot": True})[1]


def test_a_service_gets_none_of_what_only_a_job_may_have(converted):
    job, notes = converted(
        {"replicas": 2},
        resources={"any_of": [{"use_spot": True}, {"use_spot": False}]},
        file_mounts={"/checkpoints": {"source": "s3://models/llama"}},
    )
    assert (job.checkpoint.dir, job.policy.on_demand_after) == (None, None)
    assert job.file_mounts == {"/checkpoints": "s3://models/llama"}
    assert "either market" in notes


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_nodes": 2}, "one machine"),
        ({"resources": {"ports": None}}, "service.ports"),
        ({"resources": {"ports": [8080, 9090]}}, "service.ports"),
        ({"resources": {"ports": "8000-8010"}}, "service.ports"),
        ({"service": {"replicas": 5000}}, "replicas"),
        ({"service": {"replicas": -1}}, "replicas"),
        ({"service": {"readiness_probe": "health check"}}, "such as /health"),
    ],
)
def test_what_cannot_be_a_service_here_is_refused(converted, changes, named):
    with pytest.raises(FileError, match=named):
        converted(**{"service": {}} | changes)
