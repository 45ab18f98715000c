"""A region's pools, priced from Oracle's public list, which is the same for every region."""

import time

from providers.base import Billing, Needs, Offer, Pool, ProviderError
from providers.memo import Memo
from providers.oci import volumes
from providers.oci.account import Account
from providers.oci.api import Model, memo
from providers.oci.events import NOTICE_S
from providers.oci.images import Images
from providers.oci.shapes import Shapes, Size
from providers.prices import Price

_PRICE_HOST = "https://apexapps.oracle.com"
_PRICE_PATH = "/pls/apex/cetools/api/v1/products/?currencyCode=USD"
_PREEMPTIBLE_SHARE = 0.5
# Traffic is left at nothing, since the first 10 TB of each month are free.
_VIRTUAL = Billing(minimum_s=60, waived_s=60)
_BARE_METAL = Billing(minimum_s=3600)


class _Tier(Model):
    model: str = ""
    value: float | None = None


class _InCurrency(Model):
    currency_code: str = ""
    prices: list[_Tier] | None = None


class _Product(Model):
    part_number: str = ""
    currency_code_localizations: list[_InCurrency] | None = None


class _PriceList(Model):
    items: list[_Product]


class Offers:
    def __init__(self, account: Account, shapes: Shapes, images: Images) -> None:
        self._account = account
        self._shapes = shapes
        self._images = images
        self._rates: Memo[dict[str, float]] = memo(3600)

    def find(self, region: str, needs: Needs) -> list[Offer]:
        pools = {
            Pool("oci", region, zone, size.name): size
            for zone, domain in self._account.usable_domains(region).items()
            for size in self._shapes.fitting(region, domain, needs)
        }
        if not pools:
            return []
        failure = None
        try:
            rates, priced_at = self._rates.get("", None, self._read_rates)
        except ProviderError as error:
            rates, priced_at, failure = {}, time.time(), error
        settings, offers = self._account.settings, []
        for pool, size in pools.items():
            spot, on_demand = settings.prices.get(size.name, Price()).over(*_listed(size, rates))
            if spot is None and on_demand is None:
                continue
            is_metal = size.name.startswith("BM.")
            offer = Offer(
                pool=pool,
                spot_price=spot,
                on_demand_price=on_demand,
                priced_at=priced_at,
                notice_s=NOTICE_S if settings.event_stream else 0,
                boot_s=600 if is_metal else 300,
                accelerator=size.accelerator,
                cpus=size.cpus,
                memory_gb=size.memory_gb,
                # Each availability domain has limits of its own.
                quota_family=f"{pool.zone}:{min(size.shape.quota_names or [size.shape.name])}",
                billing=_BARE_METAL if is_metal else _VIRTUAL,
                needs_image=self._needs_image(region, size),
                price_error=str(failure) if failure else None,
                disk_price=volumes.price(volumes.boot_gb(size, needs.disk_gb)),
            )
            offers.append(offer)
        if failure and not offers:
            raise failure
        return offers

    def _needs_image(self, region: str, size: Size) -> bool:
        images, shape = self._images, size.shape
        return bool(shape.gpus) and not (images.configured(shape) or images.oracles(region, shape))

    def _read_rates(self) -> dict[str, float]:
        """Dollars by part number. Of several tiers the dearest counts, since the first is free."""
        host = (self._account.settings.endpoint_url or _PRICE_HOST).rstrip("/")
        rates: dict[str, float] = {}
        for product in self._account.api.get_public(_PriceList, host + _PRICE_PATH).items:
            tiers = [
                tier.value
                for local in product.currency_code_localizations or []
                for tier in local.prices or []
                if local.currency_code == "USD" and tier.model == "PAY_AS_YOU_GO" and tier.value
            ]
            if tiers and product.part_number:
                rates[product.part_number] = max(tiers)
        if not rates:
            raise ProviderError("Oracle's price list has no price in dollars")
        return rates


def _listed(size: Size, rates: dict[str, float]) -> tuple[float | None, float | None]:
    """Preemptible and on demand."""
    series = size.shape.series
    amounts = {series.part: size.shape.gpus or size.ocpus}
    if series.memory_part:
        amounts[series.memory_part] = size.memory_gb
    if not amounts.keys() <= rates.keys():
        return None, None
    price = sum(rates[part] * amount for part, amount in amounts.items())
    return price * _PREEMPTIBLE_SHARE if series.preemptible else None, price
