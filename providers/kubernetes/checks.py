"""What `doctor` asks of a cluster. Nothing is created: pods are tried as dry runs."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from providers.base import Check, Market, Misconfigured, Order, Pool
from providers.checks import run_check
from providers.kubernetes.api import Api, Object, path_of
from providers.kubernetes.request import pod_for
from providers.kubernetes.settings import Placement, PodPool, Settings, Volume

# deploy/kubernetes/access.yaml grants exactly these.
PERMISSIONS = {"pods": ("create", "get", "list", "delete"), "secrets": ("create",)}
_MARKETS: tuple[Market, ...] = ("spot", "on-demand")
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_CLAIMS = "persistentvolumeclaims"


def run_checks(api: Api, settings: Settings, deployment: str) -> list[Check]:
    access = _check(
        "access",
        partial(_access, api, settings.namespace),
        "Apply deploy/kubernetes/access.yaml, and check providers.kubernetes.kubeconfig, context"
        " and namespace.",
    )
    if not access.ok:
        return [access]  # the rest would only repeat it
    checks = [access]
    for pool in settings.pools:
        for market in _MARKETS:
            if placement := pool.placement(market):
                checks += _pool_checks(api, settings, deployment, pool, market, placement)
    for volume in settings.volumes:
        checks += _check_if_allowed(
            f"volume {volume.claim}",
            partial(_allows, api, "get", _CLAIMS, settings.namespace),
            partial(_volume, api, settings.namespace, volume),
            "Create the claim in the namespace, with an access mode that several nodes can share.",
        )
    return checks


def _pool_checks(
    api: Api,
    settings: Settings,
    deployment: str,
    pool: PodPool,
    market: Market,
    placement: Placement,
) -> list[Check]:
    place = Pool("kubernetes", settings.namespace, settings.namespace, pool.name)
    order = Order(instance="doctor", job="doctor", pool=place, market=market, boot_script="")
    pod = pod_for(order, deployment, settings, pool, placement)
    admission = _check(
        f"{pool.name} {market} pod",
        partial(_admission, api, settings.namespace, pod),
        "Create what the cluster says is missing, raise the quota, or correct the pool.",
    )
    nodes = _check_if_allowed(
        f"{pool.name} {market} nodes",
        partial(_allows, api, "list", "nodes"),
        partial(_nodes, api, pool, pod["spec"]),
        "Correct the pool's node_selector, tolerations and accelerators, or set its"
        " queue_patience if an autoscaler adds such nodes.",
    )
    return [admission, *nodes]


def _check(name: str, probe: Callable[[], str], fix: str) -> Check:
    return run_check(f"kubernetes {name}", probe, fix, nullcontext())


def _check_if_allowed(
    name: str, is_allowed: Callable[[], bool], probe: Callable[[], str], fix: str
) -> list[Check]:
    """The least role cannot look at these, and does not need to."""
    check = _check(name, lambda: probe() if is_allowed() else "", fix)
    return [check] if check.detail else []


def _allows(api: Api, verb: str, resource: str, namespace: str = "") -> bool:
    asked = {"verb": verb, "resource": resource, "namespace": namespace}
    return bool(
        api.call("POST", _REVIEWS, {"spec": {"resourceAttributes": asked}})["status"]["allowed"]
    )


def _access(api: Api, namespace: str) -> str:
    version = api.call("GET", "/version").get("gitVersion")
    missing = [
        f"{verb} {resource}"
        for resource, verbs in PERMISSIONS.items()
        for verb in verbs
        if not _allows(api, verb, resource, namespace)
    ]
    if missing:
        raise Misconfigured(f"the daemon may not {', '.join(missing)} in {namespace}")
    return f"Kubernetes {version}; the daemon may run pods in {namespace}"


def _admission(api: Api, namespace: str, pod: Object) -> str:
    # Strict, or a misspelt field of a template would be dropped in silence.
    path = path_of(namespace, "pods")
    admitted = api.call("POST", path, pod, dryRun="All", fieldValidation="Strict")
    return f"would be admitted, at priority {admitted['spec'].get('priority', 0)}"


def _nodes(api: Api, pool: PodPool, spec: Object) -> str:
    def suits(node: Object) -> bool:
        offered = int(node["status"].get("allocatable", {}).get(pool.accelerator_resource, 0))
        barriers = [t for t in node["spec"].get("taints", []) if t["effect"] != "PreferNoSchedule"]
        return offered >= (pool.accelerator.count if pool.accelerator else 0) and all(
            any(_tolerates(each, taint) for each in spec.get("tolerations", []))
            for taint in barriers
        )

    labelled = api.list("/api/v1/nodes", spec.get("nodeSelector", {}))
    suited = sum(map(suits, labelled))
    found = f"{suited} of the {len(labelled)} with its labels can take its pods"
    if suited:
        return found
    if labelled or not pool.queue_patience:
        raise Misconfigured(found)
    return "none has its labels now, so its pods will wait for an autoscaler"


def _tolerates(toleration: Object, taint: Object) -> bool:
    same_value = toleration.get("value", "") == taint.get("value", "")
    return (same_value or toleration.get("operator") == "Exists") and all(
        toleration.get(part) in (None, taint[part]) for part in ("key", "effect")
    )


def _volume(api: Api, namespace: str, volume: Volume) -> str:
    modes = api.call("GET", path_of(namespace, _CLAIMS, volume.claim))["spec"]["accessModes"]
    if "ReadWriteMany" not in modes and not (volume.read_only and "ReadOnlyMany" in modes):
        raise Misconfigured(f"it is {', '.join(modes)}, so pods on two nodes cannot both use it")
    return f"can be shared, at {volume.path}"
