"""An instance's pod, and the secret that holds its boot script and so the job's key."""

import hashlib
import math
from functools import reduce

from providers.base import DEPLOYMENT_TAG, INSTANCE_TAG, JOB_TAG, Order
from providers.kubernetes.api import Object
from providers.kubernetes.settings import CONTAINER, Placement, PodPool, Settings
from providers.kubernetes.templates import with_template

POOL_TAG = "spot-supervisor-pool"
MARKET_TAG = "spot-supervisor-market"
SCRIPT_KEY = "boot.sh"
WORK_FOLDER = "/var/lib/spot-supervisor"
# The script is on no command line, and in no variable that the job inherits.
_START = 'script=$SPOT_BOOT_SCRIPT; unset SPOT_BOOT_SCRIPT; eval "$script"'


def pod_name(deployment: str, instance: str) -> str:
    """The name makes a launch idempotent, so it must differ between deployments."""
    return f"{instance}-{hashlib.sha256(deployment.encode()).hexdigest()[:8]}"


def deployment_labels(deployment: str) -> dict[str, str]:
    return {DEPLOYMENT_TAG: _label(deployment)}


def pod_for(
    order: Order, deployment: str, settings: Settings, pool: PodPool, placement: Placement
) -> Object:
    name = pod_name(deployment, order.instance)
    # A label cannot hold every id, so the annotations are what is read back.
    identity = {
        JOB_TAG: order.job,
        INSTANCE_TAG: order.instance,
        POOL_TAG: pool.name,
        MARKET_TAG: order.market,
    }
    job_labels = deployment_labels(deployment) | {JOB_TAG: _label(order.job)}
    tolerations = [t.model_dump(by_alias=True, exclude_none=True) for t in placement.tolerations]
    if pool.accelerator:
        tolerations.append({"key": pool.accelerator_resource, "operator": "Exists"})
    volumes, mounts = _volumes(settings)
    container = {
        "name": CONTAINER,
        "image": order.container_image or settings.image,
        "command": ["bash", "-c", _START],
        "env": [
            _variable("SPOT_BOOT_SCRIPT", secretKeyRef={"name": name, "key": SCRIPT_KEY}),
            _variable("SPOT_POD_IP", fieldRef={"fieldPath": "status.podIP"}),
            {"name": "TMPDIR", "value": WORK_FOLDER},  # where the script makes its folder
        ],
        "resources": _resources(pool, order.disk_gb),
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {
        "containers": [container],
        "volumes": volumes,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(pool.grace_period.total_seconds()),
        # As process 1 the script would ignore a SIGTERM during its boot.
        "shareProcessNamespace": True,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    optional = {
        "nodeSelector": dict(placement.node_selector),
        "tolerations": tolerations,
        "priorityClassName": placement.priority_class,
        "serviceAccountName": settings.service_account,
        "imagePullSecrets": [{"name": each} for each in settings.image_pull_secrets],
        "affinity": order.gang and _one_zone(job_labels),
    }
    pod: Object = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": settings.labels | job_labels,
            # Or Karpenter would move a running job to save a little on nodes.
            "annotations": {"karpenter.sh/do-not-disrupt": "true"},
        },
        "spec": spec | {key: value for key, value in optional.items() if value},
    }
    last: Object = {"metadata": {"annotations": identity}}
    return reduce(with_template, [settings.pod_template, pool.pod_template, last], pod)


def secret_for(pod: Object, script: str) -> Object:
    """It belongs to the pod, so the cluster deletes it even if no daemon ever runs again."""
    name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": pod["metadata"]["labels"], "ownerReferences": [owner]},
        "immutable": True,
        "stringData": {SCRIPT_KEY: script},
    }


def _label(text: str) -> str:
    return text[:63].strip("-._")


def _variable(name: str, **source: object) -> Object:
    return {"name": name, "valueFrom": source}


def _resources(pool: PodPool, disk_gb: int | None) -> Object:
    limits = {"memory": f"{round(pool.memory * 1024)}Mi"}
    if pool.accelerator:
        limits[pool.accelerator_resource] = str(pool.accelerator.count)
    requests = limits | {"cpu": f"{round(pool.cpus * 1000)}m"}
    if disk_gb:
        requests["ephemeral-storage"] = f"{disk_gb}Gi"
    return {"requests": requests, "limits": limits}


def _volumes(settings: Settings) -> tuple[list[Object], list[Object]]:
    volumes: list[Object] = [
        {"name": "work", "emptyDir": {}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},  # data loaders outgrow the usual 64 MB
    ]
    mounts: list[Object] = [
        {"name": "work", "mountPath": WORK_FOLDER},
        {"name": "shm", "mountPath": "/dev/shm"},
    ]
    # A pod that has one claim as two volumes never starts.
    claims = list(dict.fromkeys(volume.claim for volume in settings.volumes))
    for number, claim in enumerate(claims):
        volumes.append({"name": f"claim-{number}", "persistentVolumeClaim": {"claimName": claim}})
    for each in settings.volumes:
        name = f"claim-{claims.index(each.claim)}"
        mounts.append({"name": name, "mountPath": each.path, "readOnly": each.read_only})
    return volumes, mounts


def _one_zone(labels: dict[str, str]) -> Object:
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": "topology.kubernetes.io/zone"}
    wish = {"weight": 100, "podAffinityTerm": term}
    return {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
