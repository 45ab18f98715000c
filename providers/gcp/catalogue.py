"""List prices from the Cloud Billing catalogue, which sells cores, memory and GPUs separately."""

import re
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from providers.base import Market, ProviderError
from providers.disks import HOURS_A_MONTH
from providers.gcp.api import Api
from providers.gcp.errors import translated
from providers.gcp.shapes import GPUS

_SKUS_PATH = "/v1/services/6F81-5844-456A/skus"  # Compute Engine
_MAX_PAGES = 100
_FRESH_S = 3600
_MARKETS: dict[str, Market] = {"OnDemand": "on-demand", "Preemptible": "spot"}
_LOCAL_SSD = "ssd backed local storage"
_GPU_KINDS = {sku: kind for kind, gpu in GPUS.items() for sku in gpu.skus}
_SERIES = {"compute optimized": "c2", "memory-optimized": "m1"}
# Whole matches only: custom, sole-tenant, reserved and scheduled rates have longer names.
_FLEX = "dws defined duration"
_AROUND_PART = re.compile(
    rf"^(spot preemptible|{_FLEX}) "
    rf"|( attached to ((spot )?preemptible|{_FLEX}) vms)?(( running)? in [\w .,-]+)?$"
)
_CORE_OR_RAM = re.compile(
    r"(compute optimized|memory-optimized|[a-z]\d\w*)"
    r"(?: amd| arm| predefined| memory-optimized)?(?: instance)? (core|ram)"
)


class _Money(Struct):
    units: str = "0"
    nanos: int = 0


class _Rate(Struct, rename="camel"):
    unit_price: _Money


class _Expression(Struct, rename="camel"):
    tiered_rates: list[_Rate] = []


class _Pricing(Struct, rename="camel"):
    pricing_expression: _Expression


class _Category(Struct, rename="camel"):
    usage_type: str = ""


class _Sku(Struct, rename="camel"):
    description: str
    category: _Category
    service_regions: list[str] = []
    pricing_info: list[_Pricing] = []


class _Page(Struct, rename="camel"):
    skus: list[_Sku] = []
    next_page_token: str = ""


class Parts(NamedTuple):
    """What a machine is billed for."""

    series: str
    cpus: float
    memory_gb: float
    gpu: str = ""
    gpu_count: int = 0
    local_ssd_gb: float = 0


class Rates(NamedTuple):
    read_at: float
    hourly: dict[tuple[str, Market, str], float]  # by region, market and part

    def price(self, region: str, market: Market, parts: Parts) -> float | None:
        """None unless every part has a rate: a partial sum would understate the bill."""
        amounts = {parts.gpu: float(parts.gpu_count)}
        if parts.series != "a4":  # whose GPU slices include the rest of the machine
            amounts[f"{parts.series} core"] = parts.cpus
            amounts[f"{parts.series} ram"] = parts.memory_gb
            amounts[_LOCAL_SSD] = parts.local_ssd_gb / HOURS_A_MONTH
        try:
            costs = [self._rate(region, market, part) * n for part, n in amounts.items() if n]
        except KeyError:
            return None
        return round(sum(costs), 6)

    def _rate(self, region: str, market: Market, part: str) -> float:
        # Flex-start has rates of its own only for the parts that it discounts.
        if market == "flex" and (region, market, part) not in self.hourly:
            market = "on-demand"
        return self.hourly[region, market, part]


class Catalogue:
    """The catalogue cannot be filtered and has tens of thousands of rows, so it is read once for
    all regions and jobs."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lock = threading.Lock()
        self._rates: Rates | None = None

    def rates(self) -> Rates:
        """Fresh rates, or failing that the last ones read."""
        with self._lock:
            if self._rates is None or time.time() - self._rates.read_at > _FRESH_S:
                try:
                    self._rates = self._read()
                except ProviderError:
                    if self._rates is None:
                        raise
            return self._rates

    def _read(self) -> Rates:
        hourly = {}
        for sku in self._skus():
            market = _market(sku)
            part = _part(sku.description)
            tiers = sku.pricing_info[0].pricing_expression.tiered_rates if sku.pricing_info else []
            if market and part and tiers:
                money = tiers[-1].unit_price  # an earlier tier is a free allowance
                for region in sku.service_regions:
                    hourly[region, market, part] = int(money.units) + money.nanos / 1e9
        return Rates(time.time(), hourly)

    def _skus(self) -> Iterator[_Sku]:
        query = {"currencyCode": "USD", "pageSize": "5000"}
        for _ in range(_MAX_PAGES):
            with translated():
                page = self._api.call("GET", "cloudbilling", _SKUS_PATH, _Page, params=query)
            yield from page.skus
            if not page.next_page_token:
                return
            query["pageToken"] = page.next_page_token
        raise ProviderError(f"the price catalogue has more than {_MAX_PAGES} pages")


def _market(sku: _Sku) -> Market | None:
    market, description = _MARKETS.get(sku.category.usage_type), sku.description.lower()
    # Google files Flex-start's rates, and the spot rate of a B200, under OnDemand.
    if market and _FLEX in description:
        return None if "calendar mode" in description else "flex"
    return "spot" if market and "preemptible" in description else market


def _part(description: str) -> str | None:
    name = _AROUND_PART.sub("", description.lower())
    if match := _CORE_OR_RAM.fullmatch(name):
        return f"{_SERIES.get(match[1], match[1])} {match[2]}"
    return name if name == _LOCAL_SSD else _GPU_KINDS.get(name.removesuffix(" gpu"))
