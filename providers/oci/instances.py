"""Lists a deployment's instances. OCI cannot filter by tag, so that is done here."""

import time
from contextlib import suppress
from datetime import datetime
from typing import Literal

from msgspec import field

from providers.base import DEPLOYMENT_TAG, INSTANCE_TAG, JOB_TAG, Machine, Pool, ProviderError
from providers.oci.account import Account, zone_name
from providers.oci.api import Model
from providers.oci.shapes import instance_type

_PAGE = 500
_MOST_FAULTS_A_LISTING = 10
_LONGEST_PROVISIONING_S = 3600
# Any other state is alive: a new one must not get a working machine terminated.
_STATES: dict[str, Literal["stopped", "gone"]] = {
    "STOPPING": "stopped",
    "STOPPED": "stopped",
    "TERMINATING": "stopped",
    "TERMINATED": "gone",
}


class _ShapeConfig(Model):
    ocpus: float | None = None
    memory_gb: float | None = field(name="memoryInGBs", default=None)


class Instance(Model):
    id: str
    availability_domain: str
    lifecycle_state: str
    shape: str
    time_created: datetime
    display_name: str | None = None
    freeform_tags: dict[str, str] | None = None
    preemptible_instance_config: dict[str, object] | None = None
    shape_config: _ShapeConfig | None = None

    def tag(self, name: str) -> str:
        return (self.freeform_tags or {}).get(name, "")

    @property
    def is_gone(self) -> bool:
        return self.lifecycle_state == "TERMINATED"

    @property
    def is_ending(self) -> bool:
        return self.lifecycle_state in ("TERMINATING", "TERMINATED")

    def as_machine(self, region: str, reason: str = "") -> Machine:
        """A stopped one counts as billed: it is, if it shut itself down, and OCI does not say."""
        size = self.shape_config or _ShapeConfig()
        name = instance_type(self.shape, size.ocpus or 0, size.memory_gb or 0)
        return Machine(
            instance=self.tag(INSTANCE_TAG) or self.id,
            job=self.tag(JOB_TAG),
            pool=Pool("oci", region, zone_name(region, self.availability_domain), name),
            market="spot" if self.preemptible_instance_config else "on-demand",
            launched_at=self.time_created.timestamp(),
            cloud_id=self.id,
            state=_STATES.get(self.lifecycle_state, "alive"),
            reason=reason,
        )


class _WorkRequest(Model):
    id: str
    status: str


class _WorkError(Model):
    message: str


class Instances:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._provisioned: dict[str, set[str]] = {}  # by region, as of its last listing
        self._faults: dict[str, dict[str, str]] = {}

    def everyones(self, region: str, **filters: str) -> list[Instance]:
        """Terminated ones are listed for 12 hours or more."""
        account = self._account
        return account.api.get_all(
            Instance,
            account.compute(region, "instances"),
            compartmentId=account.compartment(region),
            limit=_PAGE,
            # Oldest first, so that a launch between two pages shifts nothing.
            sortBy="TIMECREATED",
            sortOrder="ASC",
            **filters,
        )

    def ours(self, region: str, **filters: str) -> list[Instance]:
        found = self.everyones(region, **filters)
        return [each for each in found if each.tag(DEPLOYMENT_TAG) == self._account.deployment]

    def with_id(self, region: str, instance: str, *, maybe_renamed: bool = False) -> list[Instance]:
        found = self.ours(region, displayName=self._account.prefix + instance)
        if maybe_renamed and not found:
            found = self.ours(region)
        return [each for each in found if each.tag(INSTANCE_TAG) == instance]

    def machines(self, region: str) -> list[Machine]:
        found = self.ours(region)
        known, provisioned = self._faults.get(region, {}), self._provisioned.get(region, set())
        faults = {each.id: known[each.id] for each in found if each.id in known}
        since = time.time() - _LONGEST_PROVISIONING_S
        stillborn = [
            each.id
            for each in found
            if each.is_ending
            and each.id not in provisioned
            and each.time_created.timestamp() > since
        ]
        for cloud_id in stillborn[:_MOST_FAULTS_A_LISTING]:
            with suppress(ProviderError):  # the reason only adds to a message
                faults[cloud_id] = self._fault(region, cloud_id)
        self._faults[region] = faults
        self._provisioned[region] = {
            each.id for each in found if each.lifecycle_state != "PROVISIONING"
        }
        return [each.as_machine(region, faults.get(each.id, "")) for each in found]

    def _fault(self, region: str, cloud_id: str) -> str:
        """An instance does not say why it never started. Its work request does."""
        account, url = self._account, self._account.compute(region, "workRequests")
        requests = account.api.get_all(
            _WorkRequest, url, compartmentId=account.compartment(region), resourceId=cloud_id
        )
        return "; ".join(
            error.message[:500]
            for request in requests
            if request.status == "FAILED"
            for error in account.api.get_all(_WorkError, f"{url}/{request.id}/errors")
        )
