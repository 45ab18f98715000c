"""Compute Engine as a Provider."""

import json
import time
import uuid
from contextlib import suppress
from functools import partial
from typing import Any, Self

from google.api_core.exceptions import BadRequest, Conflict, NotFound
from google.cloud import compute_v1

from providers.base import (
    DEPLOYMENT_TAG,
    INSTANCE_TAG,
    JOB_TAG,
    KEY_PLACEHOLDER,
    Check,
    GangNetwork,
    Guest,
    Image,
    Machine,
    Misconfigured,
    Needs,
    NoCapacity,
    Offer,
    Order,
    OutcomeUnknown,
    Pool,
    Provider,
    ProviderError,
    Request,
)
from providers.gcp import flex, reservations
from providers.gcp.api import ONCE, SCOPE, TIMEOUT_S, Api, timestamp
from providers.gcp.checks import run_checks
from providers.gcp.disks import NOTICE_S
from providers.gcp.errors import failure_of, translated
from providers.gcp.fleet import Fleet, is_done
from providers.gcp.images import Images
from providers.gcp.offers import Offers
from providers.gcp.settings import Settings
from providers.gcp.shapes import Shape
from providers.reservations import reserved_offers
from providers.self_removal import remove_command

_TOKEN_PATH = "/computeMetadata/v1/instance/service-accounts/default/token"
_SERVER_WAIT_S = 120  # the longest that Google holds a call to wait for an operation
_INSERT_WAIT_S = 60  # after this, no further wait is started


class Adapter(Provider):
    name = "gcp"
    listing_lag_s = 120

    def __init__(self, settings: Settings, deployment: str) -> None:
        self._settings = settings
        self._project = settings.project
        self._api = Api(settings)
        self._fleet = Fleet(self._api, deployment)
        self._offers = Offers(self._api, settings)
        self._images = Images(self._api)

    @classmethod
    def open(cls, settings: Any, deployment: str) -> Self:
        return cls(settings, deployment)

    def regions(self) -> list[str]:
        return list(self._settings.regions)

    def offers(self, region: str, needs: Needs) -> list[Offer]:
        if needs.reservation:
            held = reservations.held(self._api, region, needs.reservation)
            return reserved_offers(held, needs, partial(self._offers.find, region))
        return self._offers.find(region, needs)

    def gang_network(self, order: Order) -> GangNetwork:
        """NCCL knows gVNIC by its vendor, and opens more sockets on it unasked."""
        shape = Shape.parse(order.pool.instance_type)
        if shape.has_gpudirect:
            # Google's images may name a GPUDirect plug-in, with which NCCL would not start.
            return GangNetwork(
                variables={"NCCL_NET": "Socket"},
                warning="the nodes use TCP on one gVNIC, because GPUDirect needs a network "
                "for each GPU card, which this adapter does not set up",
            )
        if not self._gets_gvnic(order, shape):
            return GangNetwork(
                warning="the nodes use VirtIO, which is slower than gVNIC; "
                "name an image that has the guest OS feature GVNIC"
            )
        return GangNetwork()

    def default_image(self, pool: Pool) -> Image | None:
        return self._images.newest(self._settings.image)

    def has_image(self, pool: Pool, image_id: str) -> bool:
        return self._images.can_boot(image_id)

    def guest(self, pool: Pool, instance: str) -> Guest:
        name = self._fleet.prefix + instance
        path = f"/compute/v1/projects/{self._project}/zones/{pool.zone}/instances/{name}"
        url, metadata_url = self._api.url("compute") + path, self._settings.metadata_url
        command = remove_command(metadata_url, _TOKEN_PATH, "Metadata-Flavor: Google", url)
        return Guest(
            cloud="gcp",
            metadata_url=metadata_url,
            settings={"instance_url": url, "notice_s": str(NOTICE_S), "remove_command": command},
        )

    def plan(self, order: Order) -> Request:
        settings, zone = self._settings, order.pool.zone
        shape = Shape.parse(order.pool.instance_type)
        name = self._fleet.prefix + order.instance
        labels = settings.labels | {
            DEPLOYMENT_TAG: self._fleet.label,
            JOB_TAG: order.job,
            INSTANCE_TAG: order.instance,
        }
        image = order.image_id or settings.image
        disks = self._offers.disks(order.pool, order.disk_gb, bool(order.reservation))
        reserved = (
            reservations.find(self._api, zone, order.reservation) if order.reservation else None
        )
        if reserved and not self._offers.machine_type(order.pool).bundled_local_ssds:
            disks = disks._replace(local_ssds=reservations.local_ssds(reserved))
        interface: dict[str, Any] = {
            "subnetwork": f"regions/{order.pool.region}/subnetworks/{settings.subnetwork}",
            "nicType": "GVNIC" if self._gets_gvnic(order, shape) else "VIRTIO_NET",
        }
        if settings.public_ip:
            interface["accessConfigs"] = [{"type": "ONE_TO_ONE_NAT"}]
        instance: dict[str, Any] = {
            "name": name,
            "machineType": f"zones/{zone}/machineTypes/{shape.machine_type}",
            "labels": labels,
            "scheduling": _scheduling(order, shape),
            "disks": disks.attached(zone, image, labels),
            "networkInterfaces": [interface],
            "serviceAccounts": [{"email": settings.service_account, "scopes": [SCOPE]}],
            "metadata": {"items": [{"key": "startup-script", "value": order.boot_script}]},
        }
        if shape.attached_gpu:
            kind = f"zones/{zone}/acceleratorTypes/{shape.attached_gpu}"
            instance["guestAccelerators"] = [
                {"acceleratorType": kind, "acceleratorCount": shape.attached_count}
            ]
        if order.market == "flex":
            instance |= flex.request_fields(order, settings)
        if reserved and order.reservation:
            reservations.consume(instance, reserved, order.reservation)
        return {
            "project": self._project,
            "zone": zone,
            "requestId": str(uuid.uuid5(uuid.NAMESPACE_URL, f"{self._project}/{zone}/{name}")),
            "instanceResource": instance,
        }

    def launch(self, pool: Pool, request: Request, job_key: str) -> Machine:
        """The request id makes a replay return the first operation, even once the machine is
        deleted. When Google has forgotten that, the name still allows only one machine."""
        text = json.dumps(request).replace(KEY_PLACEHOLDER, json.dumps(job_key)[1:-1])
        try:
            return self._insert(pool, compute_v1.InsertInstanceRequest.from_json(text))
        except ProviderError as error:
            # Google quotes the value of a field that it refuses.
            error.args = (str(error).replace(job_key, KEY_PLACEHOLDER),)
            raise error from None

    def machines(self, region: str) -> list[Machine]:
        return self._fleet.machines(region)

    def terminate(self, pool: Pool, instance: str, *, abrupt: bool = False) -> bool:
        name = self._fleet.prefix + instance
        with translated():
            found = self._fleet.get(pool.zone, name)
            if found is None or not self._fleet.owns(found):
                return False
            self._fleet.note(pool.region, found)
            request = {"project": self._project, "zone": pool.zone, "instance": name}
            try:
                operation = self._instances.delete_unary(
                    {**request, "no_graceful_shutdown": abrupt}, **ONCE
                )
            except NotFound:
                return True
            except BadRequest as error:
                if any(entry.get("reason") == "resourceNotReady" for entry in error.errors):
                    return False  # it is still being made, or already being deleted
                raise
        return is_done(operation) and not operation.error.errors

    def sweep(self, region: str) -> list[str]:
        """Only disks can outlive a machine: its interface and address are parts of it."""
        swept = []
        with translated():
            disks = self._api.client(compute_v1.DisksClient)
            for zone in self._api.zones(region):
                place = {"project": self._project, "zone": zone}
                for disk in list(disks.list({**place, "filter": self._fleet.filter}, **ONCE)):
                    if self._is_orphan(zone, disk):
                        with suppress(NotFound):
                            disks.delete_unary({**place, "disk": disk.name}, **ONCE)
                            swept.append(f"{zone}/disks/{disk.name}")
        return swept

    def checks(self) -> list[Check]:
        return run_checks(self._api, self._settings, self._offers.catalogue)

    @property
    def _instances(self) -> compute_v1.InstancesClient:
        return self._api.client(compute_v1.InstancesClient)

    def _gets_gvnic(self, order: Order, shape: Shape) -> bool:
        image = order.image_id or self._settings.image
        return shape.needs_gvnic or (order.gang and self._images.drives_gvnic(image))

    def _insert(self, pool: Pool, insert: compute_v1.InsertInstanceRequest) -> Machine:
        operation = None
        with translated(), suppress(Conflict):
            operation = self._instances.insert_unary(insert, **ONCE)
        try:
            with translated():
                if operation is not None:
                    operation = self._answered(pool.zone, insert.instance_resource, operation)
                found = self._fleet.get(pool.zone, insert.instance_resource.name)
        except ProviderError as error:
            # The insert was accepted, so no later refusal may pass for a refused launch.
            raise OutcomeUnknown(f"the launch was accepted but not confirmed: {error}") from error
        return self._outcome(pool, insert.instance_resource, operation, found)

    def _answered(
        self, zone: str, planned: compute_v1.Instance, operation: compute_v1.Operation
    ) -> compute_v1.Operation:
        """Once it is done, or its request is in the queue, which it may be for hours."""
        # Not the SDK's own `result()`, which ignores the endpoint and misses some failures.
        operations = self._api.client(compute_v1.ZoneOperationsClient)
        deadline = time.monotonic() + _INSERT_WAIT_S
        pause_s = 0.0
        while not is_done(operation):
            if time.monotonic() > deadline:
                raise OutcomeUnknown(f"operation {operation.name} is still running")
            time.sleep(pause_s)  # a busy server returns at once
            pause_s = min(2 * pause_s + 0.1, 5)
            which = {"project": self._project, "zone": zone, "operation": operation.name}
            if not flex.wait_s(planned):
                operation = operations.wait(which, retry=None, timeout=_SERVER_WAIT_S + TIMEOUT_S)
                continue
            operation = operations.get(which, **ONCE)
            if self._fleet.get(zone, planned.name) is not None:
                break
        return operation

    def _outcome(
        self,
        pool: Pool,
        planned: compute_v1.Instance,
        operation: compute_v1.Operation | None,
        found: compute_v1.Instance | None,
    ) -> Machine:
        if found is not None and not self._fleet.owns(found):
            raise Misconfigured(
                f"{found.name} in {pool.zone} exists without this deployment's labels"
            )
        if operation is not None and (failure := failure_of(operation)):
            if flex.has_expired(planned, operation):
                failure = NoCapacity(f"the wait in the Flex-start queue ran out: {failure}")
            if found is None:
                raise failure
            # A refusal promises that nothing is left, so it waits for the replay that finds so.
            with suppress(ProviderError):
                self.terminate(pool, planned.labels[INSTANCE_TAG], abrupt=True)
            raise OutcomeUnknown(f"removing what a failed launch left: {failure}")
        if found is not None:
            return self._fleet.note(pool.region, found)
        if operation is None:
            raise OutcomeUnknown(f"the name {planned.name} is taken, but not by a machine")
        return Machine(
            instance=planned.labels[INSTANCE_TAG],
            job=planned.labels[JOB_TAG],
            pool=pool,
            market=flex.market_of(planned),
            launched_at=timestamp(operation.insert_time),
            cloud_id=str(operation.target_id),
            state="gone",
        )

    def _is_orphan(self, zone: str, disk: compute_v1.Disk) -> bool:
        # A boot disk has its machine's name, and is unattached for a moment while that is made.
        boot_disk = disk.name == self._fleet.prefix + disk.labels.get(INSTANCE_TAG, "")
        idle = not disk.users and disk.status in ("READY", "FAILED")
        return boot_disk and idle and self._fleet.get(zone, disk.name) is None


def _scheduling(order: Order, shape: Shape) -> dict[str, Any]:
    if order.market == "spot":
        return {
            "provisioningModel": "SPOT",
            "instanceTerminationAction": "DELETE",
            "preemptionNoticeDuration": {"seconds": str(NOTICE_S)},
            "onHostMaintenance": "TERMINATE",
            "automaticRestart": False,
        }
    # A machine with GPUs cannot migrate, and an on-demand E2 must.
    return {
        "provisioningModel": "STANDARD",
        "onHostMaintenance": "TERMINATE" if shape.has_gpus else "MIGRATE",
        "automaticRestart": False,
    }
