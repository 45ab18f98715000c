"""Which pools fit a job, at what prices. A decision never waits for a cloud to say."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
import structlog

from providers import base
from supervisor.core.machines.pools import PoolOffer
from supervisor.core.observations import Launched, Queued
from supervisor.core.spec import MARKETS
from supervisor.daemon.batches import Mapper
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.fleet.clouds import Clouds
from supervisor.daemon.fleet.untrusted import UntrustedHosts
from supervisor.daemon.state.records import Profile
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError

OFFERS_PREFIX = "offers/"
FRESH_S = base.OFFERS_LAST_S
RETRY_S = 30
MAX_REASON = 300

log = structlog.get_logger()


class Query(NamedTuple):
    provider: str
    region: str
    needs: base.Needs


class Quote(protocol.Record, frozen=True, kw_only=True):
    offers: tuple[PoolOffer, ...] = ()
    error: str | None = None  # of the last look-up; the offers are then partly from earlier ones
    refresh_at: float = 0
    needs_image: frozenset[str] = frozenset()  # pools whose GPU the default image cannot drive
    reserved: dict[str, base.Reservation] = msgspec.field(default_factory=dict)  # by pool

    def objection(self, profile: Profile, offer: PoolOffer) -> tuple[str, str] | None:
        """What the job cannot use of this offer, and why."""
        if not profile.image_id and offer.pool in self.needs_image:
            return (
                f"{offer.accelerator or offer.instance_type} on {offer.provider}",
                "the default image has no driver for this GPU; "
                "name one that has in resources.image_id",
            )
        held = self.reserved.get(offer.pool, base.Reservation()).machines
        if held is not None and held < profile.min_nodes:
            needed = f"the job needs {profile.min_nodes} machines"
            return offer.pool, f"the reservation holds {held} there, and {needed}"
        return None


def matches(infra: tuple[str, ...], *place: str) -> bool:
    """Whether provider, region and perhaps zone fall within any of `infra`."""
    return not infra or any(
        all(wanted in (have.lower(), "*") for wanted, have in zip(parts, place, strict=False))
        for parts in (entry.lower().split("/") for entry in infra)
    )


def place_of(pool: base.Pool) -> PoolOffer:
    """A pool of which nothing else is known."""
    return PoolOffer(
        pool=pool.id,
        provider=pool.provider,
        region=pool.region,
        zone=pool.zone,
        instance_type=pool.instance_type,
    )


def pool_of(offer: PoolOffer) -> base.Pool:
    return base.Pool(offer.provider, offer.region, offer.zone, offer.instance_type)


def sighting(machine: base.Machine, offer: PoolOffer, asked_at: float) -> Launched:
    """What the core is told of a machine that a launch or a listing shows."""
    seen = Launched(
        instance=machine.instance,
        offer=offer,
        market=machine.market,
        at=machine.launched_at,
        cloud_id=machine.cloud_id,
        ends_at=machine.ends_at,
    )
    if machine.state != "queued":
        return seen
    fields = msgspec.structs.asdict(seen)
    fields.update(at=max(asked_at, machine.launched_at), reason=machine.reason[:MAX_REASON])
    return Queued(**fields)


class Catalog:
    def __init__(
        self, clouds: Clouds, bucket: Bucket, access: BucketAccess, clock: Callable[[], float]
    ) -> None:
        self._clouds = clouds
        self._bucket = bucket
        self._access = access
        self._untrusted_hosts = UntrustedHosts(access)
        self._clock = clock
        self._quotes: dict[Query, Quote] = {}
        self._missed: set[Query] = set()  # a decision has gone without these
        self._first_look_up: dict[Query, threading.Lock] = {}

    def offers(self, profile: Profile) -> list[PoolOffer]:
        """Asks the clouds for what no daemon has yet looked up."""
        return self._offers(profile, self._quote)

    def known_offers(self, profile: Profile) -> list[PoolOffer]:
        """Leaves such a region out, until `refresh` has looked it up."""
        return self._offers(profile, self._known_quote)

    def look_again(self, profile: Profile) -> None:
        """Asks the clouds now where an answer is stale. One about a reservation always is."""
        for query in self.queries(profile):
            quote = self._quotes.get(query) or self._stored(query) or Quote()
            if query.needs.reservation or quote.refresh_at <= self._clock():
                self._quotes[query] = self._look_up(query, quote)
                if _prices(self._quotes[query]) != _prices(quote):
                    self._missed.add(query)  # so that the next `refresh` wakes the jobs

    def reservation_warnings(self, profile: Profile) -> list[str]:
        quotes = map(self._quote, self.queries(profile))
        warnings = {held.warning for quote in quotes for held in quote.reserved.values()}
        name = profile.needs.reservation
        return [f"the reservation {name} {warning}" for warning in sorted(warnings) if warning]

    def has_missed(self) -> bool:
        """Whether a decision has gone without some region's offers since the last `refresh`."""
        return bool(self._missed)

    def _offers(self, profile: Profile, quote: Callable[[Query], Quote]) -> list[PoolOffer]:
        return [
            offer
            for found in map(quote, self.queries(profile))
            for offer in found.offers
            if matches(profile.infra, offer.provider, offer.region, offer.zone)
            and self._is_trusted(profile, offer.provider, offer.region, offer.zone)
            and not found.objection(profile, offer)
        ]

    def queries(self, profile: Profile) -> list[Query]:
        return [
            Query(provider, region, profile.needs)
            for provider, region in self._clouds.regions()
            if matches(profile.infra, provider, region)
            and self._is_trusted(profile, provider, region)
            and not self._why_unfit(profile, provider)
        ]

    def _is_trusted(self, profile: Profile, *place: str) -> bool:
        """A wildcard does not name a provider."""
        if not self._clouds.providers[place[0]].traits.is_untrusted:
            return True
        naming = tuple(e for e in profile.infra if e.lower().partition("/")[0] == place[0])
        return bool(naming) and matches(naming, *place)

    def _why_unfit(self, profile: Profile, name: str) -> str | None:
        provider = self._clouds.providers[name]
        traits = provider.traits
        if profile.max_nodes > 1 and not traits.has_gangs:
            return "its machines cannot reach each other, so it runs no gangs"
        if profile.container_image and traits.starts_as_command and not traits.runs_image:
            return "it runs no containers; remove `container`, or start the image in `run`"
        if traits.is_untrusted:
            return self._untrusted_hosts.objection(provider, profile.key_check is not None)
        return self._access.why_unreachable(provider)

    def left_out(self, profile: Profile) -> dict[str, str]:
        """The places that the job allows and cannot use, each with the reason."""
        reasons = {}
        for name in (each for each in self._clouds.providers if matches(profile.infra, each)):
            if self._is_trusted(profile, name):
                if reason := self._why_unfit(profile, name):
                    reasons[name] = reason
            elif not self.offers(profile):  # or every submit would warn of it
                reasons[name] = "its hosts can read their machines, so resources.infra must name it"
        for query in self.queries(profile):
            quote = self._quote(query)
            if quote.error and not quote.offers:
                reasons[f"{query.provider}/{query.region}"] = quote.error
            elif quote.error and all(offer.on_demand_price is None for offer in quote.offers):
                reasons[f"on-demand in {query.provider}/{query.region}"] = quote.error
            reasons.update(filter(None, (quote.objection(profile, o) for o in quote.offers)))
        regions = self._clouds.regions()
        for entry in profile.infra:
            if not any(matches((entry,), *region) for region in regions):
                reasons[entry] = "it is not in the daemon's configuration"
        return reasons

    def refresh(self, wanted: set[Query], map: Mapper = map) -> set[Query]:
        """Look up those that are missing or stale, forget others, and say whose prices changed."""
        missed = sorted(self._missed.copy(), key=_key)
        list(map(self._quote, [query for query in missed if query in wanted]))
        self._missed.difference_update(missed)
        stale = [q for q, quote in list(self._quotes.items()) if quote.refresh_at <= self._clock()]
        for query in set(stale) - wanted:
            del self._quotes[query]
            self._first_look_up.pop(query, None)
        stale = [query for query in stale if query in wanted]
        changed = zip(stale, map(self._renew, stale), strict=True)
        return {*missed, *(query for query, has_changed in changed if has_changed)}

    def _renew(self, query: Query) -> bool:
        quote = self._quotes[query]
        self._quotes[query] = fresh = self._look_up(query, quote)
        return _prices(fresh) != _prices(quote)

    def _quote(self, query: Query) -> Quote:
        if quote := self._quotes.get(query):
            return quote
        with self._first_look_up.setdefault(query, threading.Lock()):
            quote = self._quotes.get(query) or self._stored(query) or self._look_up(query, Quote())
            self._quotes[query] = quote
            return quote

    def _known_quote(self, query: Query) -> Quote:
        if query in self._quotes or query.provider == "local":  # which calls no cloud
            return self._quote(query)
        if query not in self._missed and (quote := self._stored(query)):
            return self._quotes.setdefault(query, quote)
        self._missed.add(query)
        return Quote()

    def _stored(self, query: Query) -> Quote | None:
        # Local pools come from the configuration, which may have changed since.
        if query.provider != "local":
            with suppress(BucketError, protocol.BadRecord):
                if data := self._bucket.get(_key(query), protocol.MAX_RECORD_BYTES):
                    return msgspec.structs.replace(protocol.decode(data, Quote), refresh_at=0)
        return None

    def _look_up(self, query: Query, previous: Quote) -> Quote:
        try:
            provider = self._clouds.take_turn(query.provider, query.region)
            found = provider.offers(query.region, query.needs)
            error = next((offer.price_error for offer in found if offer.price_error), None)
        except base.Unsupported as refusal:  # an answer, so the earlier offers no longer hold
            found, error, previous = [], str(refusal), Quote()
        except Exception as failure:  # a reply that the adapter did not foresee is one more failure
            expected = isinstance(failure, base.ProviderError)
            found, error = [], str(failure) if expected else repr(failure)
        name = query.needs.reservation
        # A reservation's pool has a name of its own: when it is full, other jobs may still launch.
        pools = {
            f"{offer.pool.id}@{name}" if name else offer.pool.id: offer
            for offer in found
            if offer.reservation or not name
        }
        quote = Quote(
            offers=tuple(self._convert(*each) for each in pools.items()),
            refresh_at=self._clock() + self._clouds.providers[query.provider].offers_last_s,
            needs_image=frozenset(pool for pool, offer in pools.items() if offer.needs_image),
            reserved={pool: o.reservation for pool, o in pools.items() if o.reservation},
        )
        if error is not None:
            log.warning("price look-up failed", where=f"{query[0]}/{query[1]}", error=error)
            quote = Quote(
                offers=_filled_in(quote.offers, previous.offers),
                error=error,
                refresh_at=self._clock() + RETRY_S,
                needs_image=quote.needs_image | previous.needs_image.difference(pools),
                reserved=previous.reserved | quote.reserved,
            )
        if error is None or found:
            with suppress(BucketError):
                self._bucket.put(_key(query), protocol.encode(quote))
        return quote

    def _convert(self, pool: str, offer: base.Offer) -> PoolOffer:
        upload_per_gb, download_per_gb = self._access.egress_per_gb(offer)
        return msgspec.structs.replace(
            place_of(offer.pool),
            pool=pool,
            spot_price=offer.spot_price,
            on_demand_price=offer.on_demand_price,
            flex_price=offer.flex_price,
            longest_run_s=offer.longest_run_s,
            priced_at=offer.priced_at,
            notice_s=offer.notice_s,
            boot_s=offer.boot_s,
            accelerator=offer.accelerator.name if offer.accelerator else "",
            gpus=offer.accelerator.count if offer.accelerator else 0,
            quota_family=offer.quota_family,
            obtainability=offer.obtainability,
            minimum_billed_s=offer.billing.minimum_s,
            waived_s=offer.billing.waived_s,
            disk_price=offer.disk_price,
            upload_per_gb=upload_per_gb,
            download_per_gb=download_per_gb,
            queue_patience_s=offer.queue_patience_s,
            has_launch_tokens=self._clouds.providers[offer.pool.provider].traits.has_launch_tokens,
        )


def _filled_in(
    offers: tuple[PoolOffer, ...], earlier: tuple[PoolOffer, ...]
) -> tuple[PoolOffer, ...]:
    """What a failed look-up left out keeps its earlier price, and that price's date."""
    known = {offer.pool: offer for offer in earlier}
    for offer in offers:
        old = known.get(offer.pool, offer)
        kept = {
            name: getattr(old, name)
            for name in ("spot_price", "flex_price", "on_demand_price")
            if getattr(offer, name) is None and getattr(old, name) is not None
        }
        dated = {"priced_at": old.priced_at} if kept else {}
        known[offer.pool] = msgspec.structs.replace(offer, **kept, **dated)
    return tuple(known.values())


def _key(query: Query) -> str:
    """A need that is not set is left out, so that adding a kind of need moves no stored price."""
    needs = {k: v for k, v in msgspec.structs.asdict(query.needs).items() if v is not None}
    named = msgspec.json.encode((query.provider, query.region, needs))
    return f"{OFFERS_PREFIX}{hashlib.sha256(named).hexdigest()[:32]}.json"


def _prices(quote: Quote) -> list[tuple[str, list[float | None]]]:
    return [(offer.pool, [offer.price(market) for market in MARKETS]) for offer in quote.offers]
