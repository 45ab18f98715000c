"""What is particular to Kubernetes, against the stand-in. tests/clusters/ has the real one."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from providers.base import (
    Accelerator,
    Misconfigured,
    Needs,
    OutcomeUnknown,
    QuotaExceeded,
    Throttled,
    Unsupported,
)
from providers.kubernetes import status
from providers.kubernetes.checks import PERMISSIONS
from providers.kubernetes.errors import error_for
from providers.kubernetes.provider import Adapter
from providers.kubernetes.settings import Settings
from supervisor.files.config import load_config
from supervisor.files.errors import FileError
from tests.support.clouds.kubernetes import POOL, Harness, kubeconfig
from tests.support.clouds.kubernetes_api import QUOTA, TOKEN, refusal, timestamp
from tests.support.launching import JOB_KEY, launch, listed, order

MANIFESTS = Path(__file__).parents[2] / "deploy/kubernetes"


@pytest.fixture
def cloud(tmp_path):
    with Harness(tmp_path / "cloud") as cloud:
        yield cloud


def adapter(pool=None, **settings):
    return Adapter.open(Settings(pools=[POOL | (pool or {})], **settings), "test")


def planned(provider, **more):
    return provider.plan(order(Harness.pool, "m-1", **more))["pod"]


def manifest(file, kind):
    [found] = (m for m in yaml.safe_load_all((MANIFESTS / file).read_text()) if m["kind"] == kind)
    return found


def test_a_pool_becomes_the_pods_placement_and_on_demand_changes_only_what_it_names():
    taint = {"key": "spot", "value": True, "effect": "NoSchedule"}
    spot = {"node_selector": {"spot": True}, "tolerations": [taint], "priority_class": "low"}
    on_demand = {"price": 3, "priority_class": "high", "tolerations": []}
    provider = adapter({**spot, "on_demand": on_demand, "grace_period": "90s"})

    spec = planned(provider, disk_gb=50)["spec"]
    assert (spec["nodeSelector"], spec["priorityClassName"]) == ({"spot": "true"}, "low")
    assert taint | {"value": "true"} in spec["tolerations"]
    assert spec["terminationGracePeriodSeconds"] == 90
    limits = {"memory": "65536Mi", "nvidia.com/gpu": "1"}
    assert spec["containers"][0]["resources"] == {
        "limits": limits,
        "requests": limits | {"cpu": "8000m", "ephemeral-storage": "50Gi"},
    }

    spec = planned(provider, market="on-demand")["spec"]
    assert (spec["nodeSelector"], spec["priorityClassName"]) == ({"spot": "true"}, "high")
    assert [each["key"] for each in spec["tolerations"]] == ["nvidia.com/gpu"]


def test_a_pool_is_offered_only_in_its_markets_and_to_jobs_that_fit():
    provider = adapter({"on_demand": None, "queue_patience": "7m"})
    [offer] = provider.offers("spot-jobs", Harness.needs)
    assert (offer.spot_price, offer.on_demand_price, offer.queue_patience_s) == (1.2, None, 420)
    with pytest.raises(Unsupported, match="on_demand"):
        planned(provider, market="on-demand")
    for needs in (Needs(cpus=9), Needs(memory_gb=65), Needs(accelerators=(Accelerator("L4", 1),))):
        assert provider.offers("spot-jobs", needs) == []


def test_the_jobs_image_replaces_the_default():
    provider = adapter(image="team/base")
    for image, used in ((None, "team/base"), ("team/torch:2", "team/torch:2")):
        assert planned(provider, container_image=image)["spec"]["containers"][0]["image"] == used


def test_templates_add_to_the_pod_and_a_pools_has_the_last_word():
    mounts = [{"name": "work", "mountPath": "/scratch"}]
    ours = {"name": "agent", "resources": {"limits": {"rdma/ib": "1"}}, "volumeMounts": mounts}
    shared = {"spec": {"runtimeClassName": "a", "containers": [ours, {"name": "sidecar"}]}}
    provider = adapter({"pod_template": {"spec": {"runtimeClassName": "b"}}}, pod_template=shared)

    spec = planned(provider)["spec"]

    agent, sidecar = spec["containers"]
    assert (spec["runtimeClassName"], sidecar) == ("b", {"name": "sidecar"})
    assert set(agent["resources"]["limits"]) == {"memory", "nvidia.com/gpu", "rdma/ib"}
    paths = [mount["mountPath"] for mount in agent["volumeMounts"]]
    assert paths == ["/var/lib/spot-supervisor", "/dev/shm", "/scratch"]


def test_a_template_from_a_file_has_the_types_that_the_cluster_wants(tmp_path):
    (tmp_path / "config.yaml").write_text("""
    providers:
      kubernetes:
        pools: [{name: a100, cpus: 1, memory: 1}]
        pod_template:
          metadata: {annotations: {inject: false}}
          spec:
            securityContext: {runAsUser: 10001, runAsNonRoot: true, supplementalGroups: [0, 44]}
            volumes: [{name: keys, secret: {defaultMode: 0440}}]
            priority: high
            containers:
              - name: sidecar
                env: [{name: DEBUG, value: 1}]
                resources: {limits: {cpu: 4}}
                readinessProbe: {tcpSocket: {port: 8080}}
                livenessProbe: {tcpSocket: {port: http}}
    """)
    pod = planned(Adapter.open(load_config(None, tmp_path).providers.kubernetes, "test"))

    spec = pod["spec"]
    security = {"runAsUser": 10001, "runAsNonRoot": True, "supplementalGroups": [0, 44]}
    assert (spec["securityContext"], spec["priority"]) == (security, "high")
    assert spec["volumes"][-1]["secret"] == {"defaultMode": 0o440}
    assert pod["metadata"]["annotations"]["inject"] == "false"
    assert spec["containers"][1] == {
        "name": "sidecar",
        "env": [{"name": "DEBUG", "value": "1"}],
        "resources": {"limits": {"cpu": "4"}},
        "readinessProbe": {"tcpSocket": {"port": 8080}},
        "livenessProbe": {"tcpSocket": {"port": "http"}},
    }


@pytest.mark.parametrize(
    ("pools", "problem"),
    [("[{name: a, cpus: 1}]", "memory: is required; add it"), ("[]", "needs 1 or more entries")],
)
def test_one_fault_in_the_pools_is_one_line(tmp_path, pools, problem):
    (tmp_path / "config.yaml").write_text(f"providers:\n  kubernetes:\n    pools: {pools}")
    with pytest.raises(FileError) as refused:
        load_config(None, tmp_path)
    [line] = str(refused.value).splitlines()
    assert line.endswith(problem)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"pools": [POOL, POOL]}, "the pool a100 is listed twice"),
        ({"pools": [POOL | {"grace_period": 30}]}, "has no unit"),
        ({"pools": [POOL | {"node_selector": {"a": "b,c=d"}}]}, "is not allowed"),
        ({"labels": {"spot-supervisor-job": "x"}}, "kept for finding our machines"),
        ({"namespace": "a/../b"}, "should match pattern"),
        ({"volumes": [{"claim": "a", "path": "/d"}, {"claim": "b", "path": "/d/"}]}, "twice"),
        ({"pod_template": {"containers": []}}, "metadata and spec"),
        ({"pod_template": {"metadata": {"name": "x"}}}, "only annotations"),
        ({"pod_template": {"spec": {"restartPolicy": "Always"}}}, "cannot set restartPolicy"),
        ({"pod_template": {"spec": {"containers": [{"name": "agent", "args": []}]}}}, "set args"),
    ],
)
def test_bad_settings_are_refused_at_start_up(settings, words):
    with pytest.raises(ValidationError, match=words):
        Settings(**{"pools": [POOL], **settings})


def test_the_bucket_is_reached_on_a_writable_volume_or_by_workload_identity():
    volumes = [{"claim": "a", "path": "/team"}, {"claim": "b", "path": "/data", "read_only": True}]
    urls = ("/team/spot", "/teams/spot", "/data/spot", "s3://training/spot")
    reached = [url for url in urls if adapter(volumes=volumes).reaches_bucket(url)]
    assert reached == ["/team/spot"]
    reached = [url for url in urls if adapter(workload_identity=True).reaches_bucket(url)]
    assert reached == ["s3://training/spot"]


def test_the_key_is_in_a_secret_that_goes_with_the_pod(cloud):
    launch(cloud.provider(), cloud.pool, "m-1")
    assert JOB_KEY not in json.dumps(cloud.api.pods)
    assert JOB_KEY in json.dumps(cloud.api.secrets)

    cloud.kill("m-1")

    assert cloud.leftovers() == []


def test_a_refused_secret_takes_its_new_pod_with_it(cloud):
    cloud.api.refusals["POST", "secrets"] = refusal(403, "Forbidden", f"secrets {QUOTA}")
    with pytest.raises(QuotaExceeded):
        launch(cloud.provider(), cloud.pool, "m-1")
    assert cloud.leftovers() == []


def test_a_secret_that_was_lost_on_its_way_is_sent_again_at_once(cloud):
    troubles = [refusal(500, "InternalError", "lost")]
    serve = cloud.api._serve
    cloud.api._serve = lambda call, kind, name: (
        troubles.pop() if kind == "secrets" and troubles else serve(call, kind, name)
    )

    launch(cloud.provider(), cloud.pool, "m-1")

    assert troubles == []
    assert JOB_KEY in cloud.boot_script("m-1")


def test_a_replay_gives_a_pod_the_secret_that_a_dying_daemon_did_not(cloud):
    provider = cloud.provider()
    request = provider.plan(order(cloud.pool, "m-1"))
    for trouble in (refusal(500, "InternalError", "lost"), refusal(403, "Forbidden", QUOTA)):
        cloud.api.refusals["POST", "secrets"] = trouble
        with pytest.raises(OutcomeUnknown):
            provider.launch(cloud.pool, request, JOB_KEY)
    cloud.api.refusals.clear()
    cloud.set_fault("quota")  # which its own pod fills

    assert provider.launch(cloud.pool, request, JOB_KEY).state == "alive"
    assert JOB_KEY in cloud.boot_script("m-1")


@pytest.mark.parametrize(
    ("reason", "message", "at_once", "words"),
    [
        ("ErrImagePull", "docker.io/library/nope:1: not found", True, "cannot pull the image"),
        ("ErrImagePull", "pull access denied", True, "image_pull_secrets"),
        ("InvalidImageName", "invalid reference format", True, "cannot pull the image"),
        ("ImagePullBackOff", "dial tcp: i/o timeout", False, "i/o timeout"),
        ("CreateContainerConfigError", 'secret "m-1" not found', False, "cannot start"),
    ],
)
def test_a_container_that_cannot_start_stops_the_machine(cloud, reason, message, at_once, words):
    launch(cloud.provider(), cloud.pool, "m-1")
    pod = cloud.pod("m-1")
    cloud.api.set_state(pod, "Pending", waiting={"reason": reason, "message": message})

    assert status.machine_of(pod, time.time()).state == ("stopped" if at_once else "alive")
    later = status.machine_of(pod, time.time() + status.START_PATIENCE_S + 2)
    assert (later.state, later.evicted, later.billed) == ("stopped", False, False)
    assert words in later.reason


@pytest.mark.parametrize(
    ("ending", "more", "evicted", "words"),
    [
        ({"exitCode": 1, "message": "noise\nneeds Python 3.11\n"}, {}, False, "^needs Python"),
        (
            {
                "exitCode": 1,
                "message": "a\nno CA\nspot-supervisor: giving up this machine: no agent",
            },
            {},
            False,
            r"^no agent \(no CA\)$",
        ),
        ({"exitCode": 137, "reason": "OOMKilled"}, {}, False, "out of memory"),
        ({}, {"reason": "OutOfcpu", "message": "no room"}, False, "OutOfcpu: no room"),
        (
            {"exitCode": 137},
            {"conditions": [{"type": "DisruptionTarget", "status": "True", "message": "shutdown"}]},
            True,
            "shutdown",
        ),
    ],
)
def test_a_pod_that_has_ended_says_why(cloud, ending, more, evicted, words):
    launch(cloud.provider(), cloud.pool, "m-1")
    cloud.api.set_state(cloud.pod("m-1"), "Failed", terminated=ending)
    cloud.pod("m-1")["status"] |= more

    machine = listed(cloud.provider(), cloud.pool)["m-1"]

    assert (machine.state, machine.evicted) == ("stopped", evicted)
    assert re.search(words, machine.reason)


def test_a_pod_on_a_dead_node_is_given_up_only_long_after_its_grace_period(cloud):
    provider = cloud.provider()
    launch(provider, cloud.pool, "m-1")
    cloud.api.stop = lambda _: True  # no kubelet ever confirms it
    cloud.give_notice("m-1")

    machine = listed(provider, cloud.pool)["m-1"]
    assert (machine.state, machine.evicted) == ("alive", True)
    assert machine.dies_at == pytest.approx(time.time() + 120, abs=60)
    assert provider.terminate(cloud.pool, "m-1", abrupt=True) is False

    cloud.pod("m-1")["metadata"]["deletionTimestamp"] = timestamp(-status.OVERDUE_S - 2)
    assert listed(provider, cloud.pool)["m-1"].state == "stopped"
    assert provider.terminate(cloud.pool, "m-1") is True
    assert cloud.leftovers() == []


@pytest.mark.parametrize(
    ("code", "reason", "message", "error"),
    [
        (403, "Forbidden", "failed quota: q: must specify limits.cpu", Misconfigured),
        (403, "Forbidden", "status unknown for quota: q", Throttled),
        (409, "Conflict", "Operation cannot be fulfilled on resourcequotas", Throttled),
        (422, "Invalid", "spec.tolerations[0].key: Invalid value", Misconfigured),
        (504, "Timeout", "request did not complete", OutcomeUnknown),
    ],
)
def test_refusals_are_sorted(code, reason, message, error):
    found = error_for(code, json.dumps(refusal(code, reason, message)[1]).encode(), None)
    assert (type(found), str(found)) == (error, message)


@pytest.mark.parametrize("answer", [(200, "<html>", {}), (200, {}, {}), (404, "gone", {})])
def test_a_proxys_answer_is_not_taken_for_an_empty_list_or_a_missing_pod(cloud, answer):
    cloud.api.refusals["GET", "pods"] = answer
    with pytest.raises((OutcomeUnknown, Misconfigured)):
        cloud.provider().machines("spot-jobs")
    if answer[1]:
        with pytest.raises((OutcomeUnknown, Misconfigured)):
            cloud.provider().terminate(cloud.pool, "m-1")


def test_renewed_credentials_are_picked_up_with_no_restart(cloud):
    provider, server = cloud.provider(), {"server": cloud.server.url}
    cloud.kubeconfig.write_text(kubeconfig(server, "expired"))
    with pytest.raises(Misconfigured, match="credentials"):
        provider.machines("spot-jobs")

    cloud.kubeconfig.write_text(kubeconfig(server, TOKEN))

    assert provider.machines("spot-jobs") == []


@pytest.mark.parametrize("text", [None, "", "users: [{token: hunter2", "[hunter2]"])
def test_an_unusable_kubeconfig_is_named_and_not_quoted(tmp_path, text):
    if text is not None:
        (tmp_path / "mine").write_text(text)
    [check] = adapter(kubeconfig=tmp_path / "mine").checks()
    assert not check.ok
    assert f"cannot use {tmp_path}/mine" in check.detail
    assert "hunter2" not in check.detail


def test_without_the_extra_the_error_says_what_to_install():
    program = "import sys; sys.modules['kubernetes'] = None; import providers.kubernetes.provider"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Misconfigured" in done.stderr
    assert "install spot-supervisor[kubernetes]" in done.stderr


def test_the_shipped_role_grants_what_doctor_asks_for_and_no_more():
    rules = manifest("access.yaml", "Role")["rules"]
    assert {kind: tuple(r["verbs"]) for r in rules for kind in r["resources"]} == PERMISSIONS


def test_the_shipped_configuration_is_valid(tmp_path, monkeypatch):
    for name in ("SPOT_TOKEN", "SPOT_SECRETS_KEY"):
        monkeypatch.setenv(name, "a-value-of-some-length")
    text = manifest("daemon.yaml", "ConfigMap")["data"]["config.yaml"]
    (tmp_path / "config.yaml").write_text(text)
    [pool] = load_config(None, tmp_path).providers.kubernetes.pools
    assert pool.priority_class == manifest("access.yaml", "PriorityClass")["metadata"]["name"]
