"""Hosts that are for rent. Each is a pool, since each has prices and a record of its own.

A pool's prices include the disk, for which a host may charge more than for its GPU.
"""

import math
import re
import time
from collections.abc import Iterable
from typing import Any

from providers.base import Accelerator, Billing, Market, Needs, Offer, Pool
from providers.vast import gpus
from providers.vast.api import Api, Ask, Hardware
from providers.vast.settings import Settings

REGION = "global"
BOOT_S = 420  # mostly the image's download
HOURS_A_MONTH = 720
_ROWS_FOR_EACH_HOST = 4  # a host is listed once for each number of GPUs that it would rent
_INSTANCE_TYPE = re.compile(r"(\d{1,3})x-(.+)")


def pool_of(hardware: Hardware) -> Pool:
    gpu = gpus.accelerator_of(hardware)
    return Pool("vast", REGION, f"host-{hardware.machine_id}", f"{gpu.count}x-{gpu.name}")


def least_price(ask: Ask, market: Market) -> float:
    """Infinite where it is not sold that way."""
    return (ask.min_bid if market == "spot" else ask.dph_base) or math.inf


def disk_price(ask: Ask, disk_gb: int) -> float:
    return disk_gb * ask.storage_cost / HOURS_A_MONTH


class Marketplace:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings

    def offers(self, needs: Needs) -> list[Offer]:
        typed = [gpu for kind in needs.instance_types if (gpu := _accelerator_in(kind))]
        if needs.reservation or (needs.instance_types and not typed):
            return []
        disk_gb = needs.disk_gb or self._settings.disk_gb
        query = _for_gpus(typed or needs.accelerators)
        query["cpu_cores_effective"] = {"gte": needs.cpus}
        query["cpu_ram"] = {"gte": needs.memory_gb * 1000}
        spot = self._cheapest(self._search(query, "spot", disk_gb), needs, "spot", disk_gb)
        firm = self._search(query, "on-demand", disk_gb)
        on_demand = self._cheapest(firm, needs, "on-demand", disk_gb)
        return [
            self._offer(ask, spot.get(pool), on_demand.get(pool), disk_gb)
            for pool, ask in (on_demand | spot).items()
        ]

    def ask_in(self, pool: Pool, market: Market, disk_gb: int) -> Ask | None:
        """The pool's cheapest at this moment, if its host still passes the filters."""
        gpu, host = _accelerator_in(pool.instance_type), pool.zone.removeprefix("host-")
        if gpu is None or not host.isdecimal() or int(host) in self._settings.excluded_hosts:
            return None
        query = _for_gpus([gpu]) | {"machine_id": {"eq": int(host)}}
        asks = [ask for ask in self._search(query, market, disk_gb) if pool_of(ask) == pool]
        return min(asks, key=lambda ask: least_price(ask, market), default=None)

    def bid_on(self, ask: Ask) -> float:
        return math.ceil(least_price(ask, "spot") * (1 + self._settings.bid_margin) * 1e4) / 1e4

    def _search(self, query: dict[str, Any], market: Market, disk_gb: int) -> list[Ask]:
        settings = self._settings
        filters: dict[str, Any] = {
            "rentable": {"eq": True},
            "rented": {"eq": False},  # by this account: one job must not outbid another
            "external": {"eq": False},
            "cpu_arch": {"eq": "amd64"},
            "reliability": {"gte": settings.min_reliability},
            "duration": {"gte": settings.min_days * 86400},
            "cuda_max_good": {"gte": settings.min_cuda},
            "disk_space": {"gte": disk_gb},
            "inet_up": {"gte": settings.min_mbps},
            "inet_down": {"gte": settings.min_mbps},
            "inet_up_cost": {"lte": settings.max_traffic_price},
            "inet_down_cost": {"lte": settings.max_traffic_price},
            "type": "bid" if market == "spot" else "on-demand",
            "allocated_storage": disk_gb,
            "order": [["dph_total", "asc"]],
            "limit": settings.hosts_offered * _ROWS_FOR_EACH_HOST,
        }
        if settings.verified_only:
            filters["verified"] = {"eq": True}
        if settings.datacenter_only:
            filters["datacenter"] = {"eq": True}
        if settings.countries:
            filters["geolocation"] = {"in": settings.countries}
        if settings.excluded_hosts:
            filters["machine_id"] = {"notin": settings.excluded_hosts}
        asks = self._api.search(filters | query)
        return [ask for ask in asks if least_price(ask, market) < math.inf]

    def _cheapest(
        self, asks: list[Ask], needs: Needs, market: Market, disk_gb: int
    ) -> dict[Pool, Ask]:
        types = {kind.lower() for kind in needs.instance_types}
        best: dict[Pool, Ask] = {}
        for ask in sorted(asks, key=lambda a: least_price(a, market) + disk_price(a, disk_gb)):
            pool = pool_of(ask)
            is_wanted = not types or pool.instance_type.lower() in types
            has_room = len(best) < self._settings.hosts_offered
            if is_wanted and has_room and needs.accepts(gpus.accelerator_of(ask)):
                best.setdefault(pool, ask)
        return best

    def _offer(self, ask: Ask, spot: Ask | None, on_demand: Ask | None, disk_gb: int) -> Offer:
        disk = disk_price(ask, disk_gb)
        return Offer(
            pool=pool_of(ask),
            spot_price=self.bid_on(spot) + disk if spot else None,
            on_demand_price=least_price(on_demand, "on-demand") + disk if on_demand else None,
            priced_at=time.time(),
            notice_s=0,
            boot_s=BOOT_S,
            accelerator=gpus.accelerator_of(ask),
            cpus=ask.cpu_cores_effective,
            memory_gb=ask.cpu_ram / 1000,
            billing=Billing(egress_per_gb=ask.inet_up_cost, ingress_per_gb=ask.inet_down_cost),
        )


def _accelerator_in(instance_type: str) -> Accelerator | None:
    match = _INSTANCE_TYPE.fullmatch(instance_type)
    return Accelerator(match[2], int(match[1])) if match else None


def _for_gpus(wanted: Iterable[Accelerator]) -> dict[str, Any]:
    names = sorted({spelling for gpu in wanted for spelling in gpus.spellings(gpu.name)})
    counts = sorted({gpu.count for gpu in wanted})
    return {"gpu_name": {"in": names}, "num_gpus": {"in": counts}} if names else {}
