"""Finds one deployment's machines, and what became of those that vanished."""

import hashlib
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from google.api_core.exceptions import NotFound
from google.cloud import compute_v1
from msgspec.structs import replace

from providers.base import DEPLOYMENT_TAG, INSTANCE_TAG, JOB_TAG, Machine, Pool, ProviderError
from providers.gcp import flex
from providers.gcp.api import ONCE, Api, last_part, timestamp, zones_of
from providers.gcp.errors import translated
from providers.gcp.shapes import Shape

_STOPPED = {"STOPPING", "STOPPED", "SUSPENDING", "SUSPENDED", "DEPROVISIONING", "TERMINATED"}
_PREEMPTED = "compute.instances.preempted"
_DELETED = ("delete", "compute.instances.deferredDelete")  # the second, at the end of a run
_REMEMBER_S = 600
_MACHINES_A_QUERY = 20


class Fleet:
    """A deleted machine leaves only operations, which name it but carry no labels or type. So the
    machines last seen are remembered. Losing that memory loses only the cause of their end."""

    def __init__(self, api: Api, deployment: str) -> None:
        self._api = api
        digest = hashlib.sha256(deployment.encode()).hexdigest()[:8]
        # Names, unlike labels, can be tested by IAM: deploy/gcp derives this same prefix.
        self.prefix = f"spot-{digest}-"
        label = re.sub(r"[^a-z0-9_-]", "-", deployment.lower())[:63]
        self.label = label if label == deployment else f"{label[:54]}-{digest}"
        self.filter = f'labels.{DEPLOYMENT_TAG} = "{self.label}"'
        self._lock = threading.Lock()
        self._seen: dict[str, tuple[Machine, float]] = {}

    def owns(self, instance: compute_v1.Instance) -> bool:
        # A person's clone of a worker keeps its labels, but cannot keep its name.
        ours = instance.labels.get(DEPLOYMENT_TAG) == self.label
        return ours and instance.name == self.prefix + instance.labels.get(INSTANCE_TAG, "")

    def get(self, zone: str, name: str) -> compute_v1.Instance | None:
        instances = self._api.client(compute_v1.InstancesClient)
        with suppress(NotFound):
            return instances.get(project=self._api.project, zone=zone, instance=name, **ONCE)
        return None

    def note(
        self, region: str, instance: compute_v1.Instance, quotas: Iterable[compute_v1.Quota] = ()
    ) -> Machine:
        """Describe a machine, and remember it."""
        shape = Shape.of(last_part(instance.machine_type), instance.guest_accelerators)
        machine = Machine(
            instance=instance.labels[INSTANCE_TAG],
            job=instance.labels.get(JOB_TAG, ""),
            pool=Pool("gcp", region, last_part(instance.zone), shape.instance_type),
            market=flex.market_of(instance),
            launched_at=flex.started_at(instance) or timestamp(instance.creation_timestamp),
            cloud_id=str(instance.id),
            state="stopped" if instance.status in _STOPPED else "alive",
            ends_at=flex.ends_at(instance),
        )
        if flex.is_queued(instance):
            machine = replace(machine, state="queued", reason=flex.why_waiting(instance, quotas))
        with self._lock:
            self._seen[machine.cloud_id] = (machine, time.monotonic())
        return machine

    def machines(self, region: str) -> list[Machine]:
        # Zone by zone, because the aggregated list can leave a zone out without failing.
        with translated():
            instances = self._api.client(compute_v1.InstancesClient)
            described = self._api.region(region)
            listed = [
                self.note(region, instance, described.quotas)
                for zone in zones_of(described)
                for instance in instances.list(
                    {"project": self._api.project, "zone": zone, "filter": self.filter}, **ONCE
                )
                if self.owns(instance)
            ]
        missing = self._missing(region, listed)
        unexplained = [machine for machine in missing if machine.state != "gone"]
        history = self._history(unexplained + [m for m in listed if m.state == "stopped"])
        ended = [_ended(machine, history[machine.cloud_id]) for machine in missing]
        gone = [machine for machine in ended if machine.state == "gone"]
        with self._lock:
            for machine in gone:
                if known := self._seen.get(machine.cloud_id):
                    self._seen[machine.cloud_id] = (machine, known[1])
        return gone + [
            replace(machine, evicted=True) if _preempted(history[machine.cloud_id]) else machine
            for machine in listed
        ]

    def _missing(self, region: str, listed: list[Machine]) -> list[Machine]:
        present = {machine.cloud_id for machine in listed}
        oldest = time.monotonic() - _REMEMBER_S
        with self._lock:
            self._seen = {key: entry for key, entry in self._seen.items() if entry[1] > oldest}
            known = [machine for machine, _ in self._seen.values()]
        return [m for m in known if m.pool.region == region and m.cloud_id not in present]

    def _history(self, machines: list[Machine]) -> defaultdict[str, list[compute_v1.Operation]]:
        """Their operations, by cloud id. The listing is whole without them, so it does not fail."""
        project = self._api.project
        terms = defaultdict(list)
        for machine in machines:
            zone, name = machine.pool.zone, self.prefix + machine.instance
            path = f"projects/{project}/zones/{zone}/instances/{name}"
            terms[zone].append(f'(targetLink = "https://www.googleapis.com/compute/v1/{path}")')
        history = defaultdict(list)
        with suppress(ProviderError), translated():
            operations = self._api.client(compute_v1.ZoneOperationsClient)
            for zone, links in terms.items():
                for start in range(0, len(links), _MACHINES_A_QUERY):
                    any_of = " OR ".join(links[start : start + _MACHINES_A_QUERY])
                    query = {"project": project, "zone": zone, "filter": any_of}
                    for operation in list(operations.list(query, **ONCE)):
                        history[str(operation.target_id)].append(operation)
        return history


def is_done(operation: compute_v1.Operation) -> bool:
    return bool(operation.status == compute_v1.Operation.Status.DONE)


def _preempted(history: list[compute_v1.Operation]) -> bool:
    return any(operation.operation_type == _PREEMPTED for operation in history)


def _ended(machine: Machine, history: list[compute_v1.Operation]) -> Machine:
    """A machine that is missing from the list is gone only if an operation says so: lists lag."""
    ends = [timestamp(each.end_time) for each in history if _is_end(machine, each)]
    if not ends:
        return machine
    evicted = _preempted(history)
    return replace(machine, state="gone", evicted=evicted, ended_at=min(ends), reason="")


def _is_end(machine: Machine, operation: compute_v1.Operation) -> bool:
    if not is_done(operation):
        return False
    if operation.error.errors:  # a wait that expires fails the insert
        return operation.operation_type == "insert" and machine.state == "queued"
    return operation.operation_type in (_PREEMPTED, *_DELETED)
