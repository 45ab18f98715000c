"""The controller's adapter for Vast.ai."""

import shlex
import time
from contextlib import nullcontext
from typing import Any, Self

from providers.base import (
    KEY_PLACEHOLDER,
    Check,
    Guest,
    Machine,
    Market,
    Needs,
    NoCapacity,
    Offer,
    Order,
    OutcomeUnknown,
    Pool,
    PriceTooLow,
    Provider,
    ProviderError,
    Request,
    Throttled,
    Traits,
)
from providers.checks import run_check
from providers.vast import boot_text, errors, rentals
from providers.vast.api import Api, Ask, Contract
from providers.vast.market import REGION, Marketplace, disk_price, least_price
from providers.vast.settings import Settings

_NO_RENTAL = 0  # no instance has this id
_ROUNDING = 1e-6


class Adapter(Provider):
    name = "vast"
    traits = Traits(
        starts_as_command=True,
        runs_image=True,
        has_launch_tokens=False,
        has_gangs=False,
        is_untrusted=True,
    )
    listing_lag_s = 60
    offers_last_s = 300

    def __init__(self, settings: Settings, deployment: str) -> None:
        self._settings = settings
        self._deployment = deployment
        self._api = Api(settings)
        self._market = Marketplace(self._api, settings)
        # By instance id, from the last listing. It spares each deletion a listing of its own.
        self._rentals: dict[str, list[int]] = {}

    @classmethod
    def open(cls, settings: Any, deployment: str) -> Self:
        return cls(settings, deployment)

    def regions(self) -> list[str]:
        return [REGION]

    def offers(self, region: str, needs: Needs) -> list[Offer]:
        return self._market.offers(needs)

    def guest(self, pool: Pool, instance: str) -> Guest:
        url = self._settings.endpoint_url
        remove_command = (
            "curl -fsS --max-time 30 --retry 5 -o /dev/null -X DELETE "
            '-H "Authorization: Bearer $CONTAINER_API_KEY" '
            f'{shlex.quote(url)}"/v0/instances/$CONTAINER_ID/"'
        )
        return Guest(cloud="vast", metadata_url=url, settings={"remove_command": remove_command})

    def plan(self, order: Order) -> Request:
        """An offer's id does not last, so `launch` looks it up. It also packs the script."""
        return {
            "market": order.market,
            "price": order.price,
            "boot_script": order.boot_script,
            "rental": {
                "client_id": "me",
                "image": order.container_image or order.image_id or self._settings.image,
                "disk": order.disk_gb or self._settings.disk_gb,
                "label": rentals.label_of(self._deployment, order.instance, order.job),
                "runtype": "args",
                "onstart": "/bin/sh",
                "args": ["-c", boot_text.LOADER],
                "cancel_unavail": True,
            },
        }

    def launch(self, pool: Pool, request: Request, job_key: str) -> Machine:
        market: Market = request["market"]
        script = request["boot_script"].replace(KEY_PLACEHOLDER, job_key)
        body = request["rental"] | {"env": boot_text.variables(script)}
        quoted, disk_gb = request["price"], body["disk"]
        ask = self._ask_in(pool, market, disk_gb, quoted)
        if market == "spot":
            # A winner pays its own bid, so with the disk this is what the job's bill counts on.
            bid = quoted - disk_price(ask, disk_gb) if quoted else self._market.bid_on(ask)
            body["price"] = round(bid, 6)
        rental = self._rental_in(self._api.rent(ask.id, body))
        instance, job = rentals.instance_and_job(body["label"])
        return Machine(
            instance=instance,
            job=job,
            pool=pool,
            market=market,
            launched_at=time.time(),
            cloud_id=str(rental),
        )

    def _ask_in(self, pool: Pool, market: Market, disk_gb: int, quoted: float | None) -> Ask:
        try:
            ask = self._market.ask_in(pool, market, disk_gb)
        except OutcomeUnknown as error:  # of the search; nothing has been rented
            raise Throttled(f"cannot search the offers: {error}") from error
        if ask is None:
            raise NoCapacity(f"{pool.zone} no longer offers {pool.instance_type}")
        price = least_price(ask, market) + disk_price(ask, disk_gb)
        if quoted is not None and price > quoted + _ROUNDING:
            raise PriceTooLow(f"{pool.zone} now asks ${price:.4f} an hour, up from ${quoted:.4f}")
        return ask

    def _rental_in(self, contract: Contract) -> int:
        rental, words = (
            contract.new_contract,
            f"{contract.error or ''} {contract.msg or ''}".strip(),
        )
        if contract.success:
            if rental is None:
                raise OutcomeUnknown("Vast.ai accepted the rental, and gave no id")
            return rental
        if rental is None:
            raise errors.refusal(200, words)
        # A bid that loses still makes a machine, which is stopped and pays for its disk.
        try:
            self._api.destroy(rental)
        except ProviderError as error:
            raise OutcomeUnknown(
                f"the bid lost, and its machine is still there: {error}"
            ) from error
        raise NoCapacity("another renter bid more")

    def machines(self, region: str) -> list[Machine]:
        found = self._api.rentals(rentals.label_prefix(self._deployment))
        machines = [rentals.machine_of(rental) for rental in found]
        by_instance: dict[str, list[int]] = {}
        for machine in machines:
            by_instance.setdefault(machine.instance, []).append(int(machine.cloud_id))
        self._rentals = by_instance
        return machines

    def terminate(self, pool: Pool, instance: str, *, abrupt: bool = False) -> bool:
        if instance not in self._rentals:
            self.machines(pool.region)
        known = self._rentals
        were_there = [self._api.destroy(rental) for rental in known.get(instance, ())]
        known.pop(instance, None)
        return any(were_there)

    def checks(self) -> list[Check]:
        probes = (
            ("listing", self._check_listing, "Give the API key the permission instance_read."),
            ("rentals", self._check_writing, "Give the API key the permission instance_write."),
            (
                "offers",
                self._check_offers,
                "Give the API key the permission misc, or loosen the filters in providers.vast.",
            ),
        )
        return [run_check(f"vast {name}", probe, fix, nullcontext()) for name, probe, fix in probes]

    def _check_listing(self) -> str:
        return f"this deployment has {len(self.machines(REGION))} machines"

    def _check_writing(self) -> str:
        self._api.destroy(_NO_RENTAL)
        return "the key may destroy machines"

    def _check_offers(self) -> str:
        offers = self._market.offers(Needs())
        if not offers:
            raise NoCapacity("no host passes the filters")
        least = min(offer.spot_price or offer.on_demand_price or 0 for offer in offers)
        return f"hosts pass the filters, from ${least:.3f} an hour"
