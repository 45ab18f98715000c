"""The OCI adapter. A machine is found by its name, and is ours if its tags say so."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from providers.base import (
    INSTANCE_TAG,
    Check,
    CloudEvent,
    GangNetwork,
    Guest,
    Image,
    Machine,
    Needs,
    Offer,
    Order,
    OutcomeUnknown,
    Pool,
    Provider,
    ProviderError,
    Request,
)
from providers.oci import volumes
from providers.oci.account import Account
from providers.oci.checks import Doctor
from providers.oci.errors import Conflict
from providers.oci.events import EventStream
from providers.oci.images import Images
from providers.oci.instances import Instance, Instances
from providers.oci.offers import Offers
from providers.oci.request import build_request, filled
from providers.oci.scripts import script
from providers.oci.settings import Settings
from providers.oci.shapes import Shapes

METADATA_URL = "http://169.254.169.254"


class Adapter(Provider):
    name = "oci"
    listing_lag_s = 120
    launch_weight = 2  # it looks first

    def __init__(self, account: Account) -> None:
        self._account = account
        self._shapes = Shapes(account)
        self._images = Images(account)
        self._offers = Offers(account, self._shapes, self._images)
        self._instances = Instances(account)
        self._stream = EventStream(account)

    @classmethod
    def open(cls, settings: Settings, deployment: str) -> Self:
        return cls(Account(settings, deployment))

    def regions(self) -> list[str]:
        return list(self._account.settings.regions)

    def offers(self, region: str, needs: Needs) -> list[Offer]:
        return [] if needs.reservation else self._offers.find(region, needs)

    def gang_network(self, order: Order) -> GangNetwork:
        if not self._shapes.size(order.pool).shape.rdma_ports:
            return GangNetwork()
        return GangNetwork(
            warning=f"the nodes talk over TCP, because the RDMA network of "
            f"{order.pool.instance_type} joins only the machines of a compute cluster"
        )

    def default_image(self, pool: Pool) -> Image:
        shape = self._shapes.size(pool).shape
        return Image(f"{pool.region}/{shape.name}", self._images.choose(pool.region, shape).id)

    def has_image(self, pool: Pool, image_id: str) -> bool:
        return self._images.find(pool.region, image_id) is not None

    def guest(self, pool: Pool, instance: str) -> Guest:
        given = self._account.settings.metadata_url
        url = METADATA_URL if given is None else given.rstrip("/")
        remove = script(
            "remove.sh",
            metadata_url=url,
            token_url=self._account.api.url("auth", pool.region, "x509"),
            instances_url=self._account.compute(pool.region, "instances"),
        )
        # The boot script keeps the first for itself, and the agent runs the second.
        settings = {"remove_command": remove, "remove_script": remove}
        return Guest(cloud="oci", metadata_url=url, settings=settings)

    def plan(self, order: Order) -> Request:
        size = self._shapes.size(order.pool)
        image = self._images.choose(order.pool.region, size.shape, order.image_id)
        return build_request(self._account, order, size, image)

    def launch(self, pool: Pool, request: Request, job_key: str) -> Machine:
        details = filled(request["launchInstanceDetails"], job_key)
        region, instance = pool.region, details["freeformTags"][INSTANCE_TAG]
        # Each covers the other's gap: a token can lapse, and a new machine may not be listed yet.
        if earlier := self._existing(region, instance):
            return earlier
        url = self._account.compute(region, "instances")
        token = {"opc-retry-token": request["opcRetryToken"]}
        try:
            reply = self._account.api.call("POST", url, body=details, headers=token)
            return reply.read(Instance).as_machine(region)
        except OutcomeUnknown:
            with suppress(ProviderError):
                if made := self._existing(region, instance):
                    return made
            raise

    def machines(self, region: str) -> list[Machine]:
        return self._instances.machines(region)

    def terminate(self, pool: Pool, instance: str, *, abrupt: bool = False) -> bool:
        found = self._instances.with_id(pool.region, instance, maybe_renamed=True)
        for each in found:
            if not each.is_ending:
                url = self._account.compute(pool.region, f"instances/{each.id}")
                # It is busy. A 404 is not let pass: the machine is there, so a right is missing.
                with suppress(Conflict):
                    self._account.api.call("DELETE", url, {"preserveBootVolume": "false"})
        return bool(found) and all(each.is_gone for each in found)

    def sweep(self, region: str) -> list[str]:
        return volumes.sweep(self._account, region, lambda: self._instances.everyones(region))

    def checks(self) -> list[Check]:
        return Doctor(self._account.settings, self._account.deployment).checks()

    def event_regions(self) -> list[str]:
        return self.regions() if self._account.settings.event_stream else []

    def events(self, region: str) -> Iterator[CloudEvent]:
        return self._stream.receive(region)

    def _existing(self, region: str, instance: str) -> Machine | None:
        found = self._instances.with_id(region, instance)
        return min(found, key=lambda each: each.is_ending).as_machine(region) if found else None
