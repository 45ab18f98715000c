"""Jobs on a real Kubernetes, run by a daemon that has only the shipped role."""

import json
import time
from contextlib import contextmanager

import httpx
import pytest
import yaml

from providers.base import Misconfigured, Pool, QuotaExceeded
from tests.support import kubernetes_images as images
from tests.support.clouds.aws_s3 import LoopbackS3
from tests.support.clusters import (
    assert_resumed_exactly,
    assert_trial_passes,
    endings,
    submit_trainer,
    wait_queued,
    wait_training,
)
from tests.support.deployment import Deployment
from tests.support.kubernetes_cluster import ADDRESS, GPUS, MANIFESTS, NAMESPACE, KubernetesCluster
from tests.support.launching import JOB_KEY, launch, listed, order, remove
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.clusters, pytest.mark.timeout(900)]

POOL = Pool("kubernetes", NAMESPACE, NAMESPACE, "t4")
ONE_GPU = {"accelerators": "T4:1"}
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 10001,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with KubernetesCluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.make_room()
    shared_cluster.kubectl("uncordon", "node")
    shared_cluster.kubectl("delete", "pods,quota", "--all", "-n", NAMESPACE, "--now")
    shared_cluster.wait_clean()


@contextmanager
def deployed(cluster, folder, **settings):
    """Its bucket is on the cluster's shared volume. It must leave nothing in the cluster."""
    with Deployment(
        folder,
        bucket=str(cluster.volume / folder.name),
        providers={"kubernetes": cluster.config(**settings)},
        timing={"cloud_poll": "1s"},
    ) as deployment:
        yield deployment
        cluster.wait_clean()


def wait_pending(cluster):
    def is_pending():
        pods = cluster.get("pods", "-n", NAMESPACE)["items"]
        return any("nodeName" not in pod["spec"] for pod in pods)

    wait_for(is_pending, "a replacement to wait for room")


@pytest.mark.parametrize("nodes", [pytest.param(1, marks=pytest.mark.clusters_ci), 2])
def test_a_preempted_trainer_saves_in_the_grace_period_and_resumes(cluster, tmp_path, nodes):
    with deployed(cluster, tmp_path) as deployment:
        job = submit_trainer(deployment, save_s=2, num_nodes=nodes, resources=ONE_GPU)
        wait_training(deployment, job)

        cluster.preempt()
        cluster.wait_preempted()
        wait_pending(cluster)
        cluster.make_room()

        assert endings(deployment.wait_ended(job, timeout_s=400)) == ["evicted", "succeeded"]
        assert_resumed_exactly(deployment, job, nodes)
        assert len(deployment.events(job, "notice")) == nodes


def test_a_gang_keeps_its_survivor(cluster, tmp_path):
    with deployed(cluster, tmp_path) as deployment:
        job = submit_trainer(deployment, num_nodes=2, resources=ONE_GPU)
        wait_training(deployment, job)
        cluster.preempt(gpus=1)
        cluster.wait_preempted()
        cluster.make_room()

        deployment.wait_ended(job, timeout_s=400)
        assert_resumed_exactly(deployment, job, nodes=2)
        launches = list(deployment.bucket.glob(f"jobs/{job}/launches/*"))
        assert len(launches) == 3


def test_a_drain_gives_the_whole_grace_period(cluster, tmp_path):
    """The save takes longer than the agent would allow after a mere shutdown."""
    with deployed(cluster, tmp_path) as deployment:
        job = submit_trainer(deployment, save_s=30, resources=ONE_GPU)
        wait_training(deployment, job)

        cluster.kubectl("drain", "node", "--force", "--delete-emptydir-data")
        wait_queued(deployment, job, "unschedulable")
        cluster.kubectl("uncordon", "node")

        assert endings(deployment.wait_ended(job, timeout_s=400)) == ["evicted", "succeeded"]
        assert_resumed_exactly(deployment, job)


def test_a_pending_pod_costs_nothing_and_a_cancel_withdraws_it(cluster, tmp_path):
    cluster.preempt()
    cluster.wait_preempted()
    with deployed(cluster, tmp_path, pool={"price": 3600}) as deployment:
        job = deployment.submit(run="true", resources=ONE_GPU)
        wait_queued(deployment, job, "Insufficient nvidia.com/gpu")

        deployment.ctl("cancel", job)

        assert deployment.wait_ended(job, "cancelled")["cost"] == 0


def test_with_no_daemon_a_pod_ends_by_itself_and_the_next_daemon_deletes_it(cluster, tmp_path):
    def phases():
        return [pod["status"]["phase"] for pod in cluster.get("pods", "-n", NAMESPACE)["items"]]

    with deployed(cluster, tmp_path) as deployment:
        finish = cluster.volume / "finish"
        job = deployment.submit(run=f"until [ -e {finish} ]; do sleep 0.2; done", resources=ONE_GPU)
        deployment.wait_running(job)
        deployment.stop()
        finish.touch()
        wait_for(lambda: phases() == ["Succeeded"], lambda: f"the pod to end: {phases()}")

        deployment.start()

        assert endings(deployment.wait_ended(job)) == ["succeeded"]


def test_a_job_runs_in_its_own_image_with_no_root_and_sees_no_key(cluster, tmp_path):
    template = {"spec": {"containers": [{"name": "agent", "securityContext": RESTRICTED}]}}
    run = 'echo "$IMAGE $(id -u) $SPOT_NUM_GPUS" >"$OUTPUT_DIR/me"; env >"$OUTPUT_DIR/env"'
    (cluster.volume / tmp_path.name).mkdir()
    with deployed(cluster, tmp_path, image="images.test/absent", pod_template=template) as daemon:
        cluster.kubectl("cordon", "node")
        job = daemon.submit(run=run, container=images.WORKER, resources=ONE_GPU)
        wait_pending(cluster)
        for path in (daemon.bucket, *daemon.bucket.rglob("*")):  # as if both ran as one user
            path.chmod(0o777)
        cluster.kubectl("uncordon", "node")

        daemon.wait_ended(job, timeout_s=400)
        outputs = daemon.outputs(job)
        assert outputs["me"] == f"{images.WORKER} 10001 1\n"
        assert "SPOT_BOOT_SCRIPT" not in outputs["env"]
        assert "SPOT_JOB_KEY" not in outputs["env"]


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ("images.test/absent:1", "cannot pull the image images.test/absent:1"),
        (images.PAUSE, "the image has no bash"),
    ],
)
def test_a_job_whose_image_cannot_serve_fails_and_says_so(cluster, tmp_path, image, words):
    template = {"spec": {"containers": [{"name": "agent", "imagePullPolicy": "Never"}]}}
    with deployed(cluster, tmp_path, pod_template=template) as deployment:
        job = deployment.submit(run="true", container=image, resources=ONE_GPU)
        assert words in deployment.wait_ended(job, "failed", timeout_s=400)["reason"]


def test_a_failed_boot_is_explained_after_the_pods_log_is_gone(cluster, tmp_path):
    hidden = {"name": "agent", "volumeMounts": [{"name": "work", "mountPath": "/etc/ssl"}]}
    settings = cluster.config(pod_template={"spec": {"containers": [hidden]}})
    with LoopbackS3(ADDRESS) as s3:
        bucket = {"bucket": s3.url, "bucket_options": s3.options | s3.credentials}
        keys = {"worker_bucket_options": {"kubernetes": s3.credentials}}
        with Deployment(tmp_path, providers={"kubernetes": settings}, **bucket, **keys) as daemon:
            job = daemon.submit(run="true", resources=ONE_GPU)
            lost = wait_for(lambda: daemon.events(job, "lost"), "the boot to fail")[0]

    assert "cannot fetch the agent from the bucket" in lost["message"]
    assert "No CA certificates" in lost["message"]


def shipped_daemon(s3):
    """daemon.yaml with what an operator fills in: the image, the bucket and the pools."""
    manifests = list(yaml.safe_load_all((MANIFESTS / "daemon.yaml").read_text()))
    config_map, deployment, _ = manifests
    deployment["spec"]["template"]["spec"]["containers"][0]["image"] = images.DAEMON
    config = yaml.safe_load(config_map["data"]["config.yaml"])
    config |= {"bucket": s3.url, "bucket_options": s3.options}
    # As a cloud's webhook gives a service account's identity to its pods.
    identity = [{"name": name, "value": value} for name, value in credentials("POD").items()]
    settings = config["providers"]["kubernetes"]
    settings["image"] = images.WORKER
    settings["pod_template"] = {"spec": {"containers": [{"name": "agent", "env": identity}]}}
    settings["pools"][0] |= {"cpus": 0.1, "memory": 1, "tolerations": [{"operator": "Exists"}]}
    config_map["data"]["config.yaml"] = yaml.safe_dump(config)
    deployment["spec"]["template"]["spec"]["tolerations"] = [{"operator": "Exists"}]
    return yaml.safe_dump_all(manifests)


def credentials(key):
    return {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": "testing"}


def test_the_shipped_daemon_runs_a_job_from_inside_the_cluster(cluster):
    home, token = "spot-supervisor", "a-token-of-some-length"

    def ready_address():
        for pod in cluster.get("pods", "-n", home)["items"]:
            for container in pod["status"].get("containerStatuses", []):
                assert not container["restartCount"], "the daemon has exited"
                return container["ready"] and pod["status"]["podIP"]
        return None

    cluster.load_image(images.DAEMON)
    keys = {"SPOT_TOKEN": token, "SPOT_SECRETS_KEY": "a-key-of-some-length"}
    cluster.apply("Secret", home, home, stringData=keys | credentials("DAEMON"))
    with LoopbackS3(ADDRESS) as s3:
        cluster.kubectl("apply", "-f", "-", text=shipped_daemon(s3))
        try:
            url = f"http://{wait_for(ready_address, 'the daemon', 240)}:8470"
            login = {"Authorization": f"Bearer {token}"}
            with httpx.Client(base_url=url, headers=login, timeout=90) as api:
                reply = api.post("/v1/jobs", json={"job": {"run": "true"}}).raise_for_status()
                path = f"/v1/jobs/{reply.json()['id']}"
                wait_for(lambda: api.get(path).json()["state"] == "succeeded", "the job", 300)
            cluster.wait_clean()
        finally:
            print(cluster.kubectl("logs", "-n", home, f"deployment/{home}", check=False))
            cluster.kubectl("delete", "deployment", home, "-n", home, "--cascade=foreground")
        assert {call.access_key for call in s3.calls if "heartbeats/" in call.key} >= {"POD"}


def test_a_pending_pod_is_queued_and_its_spec_holds_no_key(cluster):
    provider = cluster.provider()
    machines = [launch(provider, POOL, f"m-{number}") for number in range(GPUS + 1)]
    assert machines[-1].state == "queued"
    last = machines[-1].instance
    wait_for(lambda: "Insufficient nvidia.com/gpu" in listed(provider, POOL)[last].reason, "why")
    assert JOB_KEY not in json.dumps(cluster.get("pods", "-n", NAMESPACE))

    room_at = int(time.time())
    remove(provider, POOL, "m-0")

    wait_for(lambda: listed(provider, POOL)[last].state == "alive", "it to get the room")
    assert listed(provider, POOL)[last].launched_at >= room_at


def test_the_listing_shows_a_preemption_with_its_deadline(cluster):
    provider = cluster.provider({"grace_period": "10m"})
    leave = cluster.volume / "leave"  # the kubelet would not cut short a grace period under way
    script = f"trap '' TERM; echo deaf; until [ -e {leave} ]; do sleep 0.2; done"
    launch(provider, POOL, "m-1", boot_script=script)
    [pod] = cluster.kubectl("get", "pods", "-n", NAMESPACE, "-o", "name").split()
    wait_for(lambda: cluster.kubectl("logs", "-n", NAMESPACE, pod, check=False), "it to start")

    cluster.preempt()

    wait_for(lambda: listed(provider, POOL)["m-1"].dies_at, "the notice")
    machine = listed(provider, POOL)["m-1"]
    assert (machine.state, machine.evicted) == ("alive", True)
    assert machine.dies_at == pytest.approx(time.time() + 600, abs=100)
    leave.touch()
    cluster.wait_clean()


@pytest.mark.parametrize("limited", ["requests.nvidia.com/gpu", "secrets"])
def test_a_full_quota_refuses_a_new_pod_and_not_a_replay(cluster, limited):
    cluster.apply("ResourceQuota", "one", spec={"hard": {limited: "1"}})
    wait_for(lambda: cluster.get("quota", "one", "-n", NAMESPACE)["status"], "it to be counted")
    provider = cluster.provider()
    first = launch(provider, POOL, "m-1")

    with pytest.raises(QuotaExceeded, match="exceeded quota: one"):
        launch(provider, POOL, "m-2")

    assert launch(provider, POOL, "m-1").cloud_id == first.cloud_id
    assert set(listed(provider, POOL)) == {"m-1"}


def test_the_role_reaches_no_other_namespace(cluster):
    provider = cluster.provider(namespace="default")
    elsewhere = Pool("kubernetes", "default", "default", "t4")
    with pytest.raises(Misconfigured, match='cannot create resource "pods"'):
        provider.launch(elsewhere, provider.plan(order(elsewhere, "m-1")), JOB_KEY)
    [check] = provider.checks()
    assert "may not create pods, get pods, list pods, delete pods, create secrets" in check.detail


def test_doctor_passes_with_the_least_role(cluster, tmp_path):
    with deployed(cluster, tmp_path) as deployment:
        said = deployment.ctl("doctor").stdout
        assert "kubernetes access" in said
        assert "at priority -5" in said


def test_doctors_trial_passes_and_leaves_nothing(cluster, tmp_path):
    with deployed(cluster, tmp_path) as deployment:
        assert_trial_passes(deployment, "kubernetes")
        assert cluster.get("pods", "-n", NAMESPACE)["items"] == []


@pytest.mark.parametrize(
    ("pool", "settings", "words"),
    [
        ({}, {}, None),
        ({"priority_class": "absent"}, {}, "no PriorityClass with name absent"),
        ({}, {"service_account": "absent"}, 'serviceaccount "absent" not found'),
        ({}, {"pod_template": {"spec": {"hostIPC": True}}}, "violates PodSecurity"),
        (
            {},
            {"pod_template": {"spec": {"runtimeClass": "a"}}},
            'unknown field "spec.runtimeClass"',
        ),
        ({}, {"volumes": [{"claim": "absent", "path": "/a"}]}, '"absent" not found'),
        ({"tolerations": []}, {}, "0 of the 1 with its labels"),
        ({"accelerators": "T4:4"}, {}, "0 of the 1 with its labels"),
        ({"node_selector": {"a": "b"}, "queue_patience": 0}, {}, "0 of the 0"),
        ({"node_selector": {"a": "b"}}, {}, None),
    ],
)
def test_doctor_finds_what_would_stop_a_pod(shared_cluster, pool, settings, words):
    as_admin = str(shared_cluster.folder / "admin.conf")
    checks = shared_cluster.provider(pool, kubeconfig=as_admin, **settings).checks()
    failed = [check for check in checks if not check.ok]
    assert [words in check.detail for check in failed] == [True] * bool(words), checks
    assert all(check.fix for check in failed)
