"""The Kubernetes adapter. A pod's name is its idempotency token, and the namespace its region."""

import time
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Self

import tenacity

from providers.base import (
    KEY_PLACEHOLDER,
    Check,
    Guest,
    Machine,
    Needs,
    Offer,
    Order,
    OutcomeUnknown,
    Pool,
    Provider,
    ProviderError,
    Request,
    Traits,
    Unsupported,
)
from providers.kubernetes import status
from providers.kubernetes.api import Api, Object, path_of
from providers.kubernetes.checks import run_checks
from providers.kubernetes.errors import AlreadyExists, NotFound
from providers.kubernetes.request import deployment_labels, pod_for, pod_name, secret_for
from providers.kubernetes.settings import PodPool, Settings

_BOOT_S = 60
_SCHEDULER_PAUSES_S = (0.02, 0.1, 0.3, 0.6, 1, 1)


class Adapter(Provider):
    name = "kubernetes"
    traits = Traits(starts_as_command=True, runs_image=True)
    listing_lag_s = 5
    poll_s = 5

    def __init__(self, settings: Settings, deployment: str) -> None:
        self._settings = settings
        self._deployment = deployment
        self._pools = {pool.name: pool for pool in settings.pools}
        self._api = Api(settings)

    @classmethod
    def open(cls, settings: Settings, deployment: str) -> Self:
        return cls(settings, deployment)

    def regions(self) -> list[str]:
        return [self._settings.namespace]

    def offers(self, region: str, needs: Needs) -> list[Offer]:
        return [
            Offer(
                pool=Pool(self.name, region, region, pool.name),
                spot_price=pool.price,
                on_demand_price=safe.price if (safe := pool.placement("on-demand")) else None,
                priced_at=time.time(),
                notice_s=pool.grace_period.total_seconds(),
                boot_s=_BOOT_S,
                accelerator=pool.accelerator,
                cpus=pool.cpus,
                memory_gb=pool.memory,
                quota_family=pool.name,  # a quota that refuses one pod may admit a smaller
                queue_patience_s=pool.queue_patience.total_seconds(),
            )
            for pool in self._settings.pools
            if pool.fits(needs)
        ]

    def guest(self, pool: Pool, instance: str) -> Guest:
        return Guest(cloud=self.name, metadata_url="")

    def reaches_bucket(self, url: str) -> bool:
        if not url.startswith("/"):
            return self._settings.workload_identity
        writable = (volume.path for volume in self._settings.volumes if not volume.read_only)
        return any(map(PurePosixPath(url).is_relative_to, writable))

    def plan(self, order: Order) -> Request:
        pool = self._pool(order.pool)
        if not (placement := pool.placement(order.market)):
            raise Unsupported(f"the pool {pool.name} has no on_demand section")
        pod = pod_for(order, self._deployment, self._settings, pool, placement)
        return {"pod": pod, "boot_script": order.boot_script}

    def launch(self, pool: Pool, request: Request, job_key: str) -> Machine:
        """The pod comes first, so that its secret has an owner from the start."""
        pod, is_new = self._create_pod(pool.region, request["pod"])
        if not status.has_started(pod):
            secret = secret_for(pod, request["boot_script"].replace(KEY_PLACEHOLDER, job_key))
            try:
                self._create_secret(pool.region, secret)
            except OutcomeUnknown:
                raise
            except ProviderError as refusal:
                # An older pod may have its secret: a full quota refuses before the name is seen.
                if is_new and self._withdraw(pod):
                    raise
                raise OutcomeUnknown(f"the pod's secret was refused: {refusal}") from refusal
        return status.machine_of(self._await_scheduler(pod), time.time())

    def machines(self, region: str) -> list[Machine]:
        pods = self._api.list(path_of(region, "pods"), deployment_labels(self._deployment))
        machines = ((status.machine_of(pod, time.time()), pod) for pod in pods)
        return [machine for machine, pod in machines if self._is_ours(pod, machine.instance)]

    def terminate(self, pool: Pool, instance: str, *, abrupt: bool = False) -> bool:
        path = path_of(pool.region, "pods", pod_name(self._deployment, instance))
        pod = self._api.find(path)
        if not (pod and self._is_ours(pod, instance)):
            return False
        # No grace at all drops the record without waiting for the node, so it is the last resort.
        self._delete(pod, 0 if status.is_overdue(pod, time.time()) else 1 if abrupt else None)
        return self._api.find(path) is None

    def checks(self) -> list[Check]:
        return run_checks(self._api, self._settings, self._deployment)

    def _pool(self, pool: Pool) -> PodPool:
        if pool.instance_type not in self._pools:
            raise Unsupported(f"providers.kubernetes.pools no longer has {pool.instance_type}")
        return self._pools[pool.instance_type]

    def _is_ours(self, pod: Object, instance: str) -> bool:
        labels = pod["metadata"].get("labels", {})
        has_label = deployment_labels(self._deployment).items() <= labels.items()
        return bool(has_label and pod["metadata"]["name"] == pod_name(self._deployment, instance))

    def _create_pod(self, namespace: str, pod: Object) -> tuple[Object, bool]:
        """The pod, and whether this call made it."""
        pods = path_of(namespace, "pods")
        try:
            return self._api.call("POST", pods, pod, fieldValidation="Strict"), True
        except ProviderError:
            # Admission comes before the name is looked at, so a replay can be refused for the
            # quota that its own pod fills.
            with suppress(ProviderError):
                return self._api.call("GET", f"{pods}/{pod['metadata']['name']}"), False
            raise

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(OutcomeUnknown),
        wait=tenacity.wait_exponential(0.1),
        stop=tenacity.stop_after_attempt(3),
        reraise=True,
    )
    def _create_secret(self, namespace: str, secret: Object) -> None:
        """Tried again here, since a launch is not replayed once a listing has shown its pod."""
        with suppress(AlreadyExists):
            self._api.call("POST", path_of(namespace, "secrets"), secret)

    def _withdraw(self, pod: Object) -> bool:
        """With no secret its container has not started, so there is nothing to wait for."""
        with suppress(ProviderError):
            self._delete(pod, grace_s=0)
            return True
        return False

    def _delete(self, pod: Object, grace_s: int | None) -> None:
        options = {"preconditions": {"uid": pod["metadata"]["uid"]}, "gracePeriodSeconds": grace_s}
        with suppress(NotFound):
            self._api.call("DELETE", _path(pod), options)

    def _await_scheduler(self, pod: Object) -> Object:
        """Every pod is pending for a moment, which is no reason to ask a dearer pool."""
        with suppress(ProviderError):
            for pause_s in _SCHEDULER_PAUSES_S:
                if status.condition(pod, "PodScheduled"):
                    break
                time.sleep(pause_s)
                pod = self._api.call("GET", _path(pod))
        return pod


def _path(pod: Object) -> str:
    return path_of(pod["metadata"]["namespace"], "pods", pod["metadata"]["name"])
