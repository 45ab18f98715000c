"""What a service knows of the places where its replicas may run. All of it comes from launches."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from supervisor.core.admission.replicas import Replica
from supervisor.core.machines.placement import DEMOTED_S, SPREAD_WITHIN
from supervisor.core.machines.pools import (
    SCOPES,
    UNKNOWN,
    PoolOffer,
    PoolStats,
    scope_key,
)
from supervisor.core.spec import Market

PATIENCE_S = 120  # for a launch, which Azure can take 90 s over. Then it is not counted on
REFUSAL_HOLDS_S = 120
FIRST_LIFETIME_S = 3600  # a guess at a zone's median, which counts as one eviction
LIFETIMES_USED = 9
UNANNOUNCED = 0.05  # a guess at the share of evictions whose notice never reaches us

Zone = tuple[str, str, str]  # provider, region, zone


class Site(NamedTuple):
    """A pool in one market."""

    pool: str
    market: Market
    zone: Zone
    price: float = 0
    dear: bool = False  # not worth spreading to
    refusing: bool = False
    evicting: bool = False  # a machine launched now would go with the others
    troubled: bool = False  # it evicted or refused a short while ago
    evictions_per_s: float = 0
    outage_s: float = 0  # from an eviction here until a replacement is ready


def zone_of(offer: PoolOffer) -> Zone:
    return offer.provider, offer.region, offer.zone


def is_overdue(replica: Replica, now: float) -> bool:
    late = replica.state == "asking" and now >= replica.since + PATIENCE_S
    return late or replica.state == "refused"


def is_only_sign(replica: Replica, pool_stats: Mapping[str, PoolStats], now: float) -> bool:
    """It waits for spot that has not been refused, as in a queue. Were it released, its pools would
    seem open again, and the on-demand machine that covers for it would be released in turn."""
    waits = replica.market == "spot" and replica.stays and is_overdue(replica, now)
    known = (pool_stats.get(f"{pool} spot", UNKNOWN).refusals_in_a_row for pool in replica.pools)
    return waits and not all(known)


def survey(
    replicas: Sequence[Replica],
    offers: Sequence[PoolOffer],
    pool_stats: Mapping[str, PoolStats],
    now: float,
) -> dict[tuple[str, Market], Site]:
    """By pool and market."""
    boots_s = [r.ready_at - r.since for r in replicas if r.ready_at is not None]
    # The longest, or a spare that booted quickly would make itself seem needless.
    boot_s = max(boots_s) if boots_s else median([offer.boot_s for offer in offers] or [0])
    unanswered = {(pool, r.market) for r in replicas if is_overdue(r, now) for pool in r.pools}
    spot = [r for r in replicas if r.has_machine and r.market == "spot"]
    noticed = {r.pools[0] for r in spot if r.leaves_at is not None}
    held_since: dict[str, float] = {}
    for replica in spot:
        held_since[replica.pools[0]] = min(held_since.get(replica.pools[0], now), replica.since)

    sites = {}
    markets: tuple[Market, ...] = ("spot", "on-demand")
    for market in markets:
        sold = [(offer, price) for offer in offers if (price := offer.price(market)) is not None]
        lowest = min((price for _, price in sold), default=0)
        for offer, price in sold:
            scopes = [pool_stats.get(scope_key(offer, market, scope), UNKNOWN) for scope in SCOPES]
            stats, is_spot = scopes[0], market == "spot"
            evicted_s = _ago_s(stats.evicted_at, now)
            refused_s = min(
                _ago_s(s.refused_at if s.refusals_in_a_row else None, now) for s in scopes
            )
            cooling = any(s.refusals_in_a_row and s.cooldown_until > now for s in scopes)
            up_s = _up_s(stats, held_since.get(offer.pool), now)
            sites[offer.pool, market] = Site(
                pool=offer.pool,
                market=market,
                zone=zone_of(offer),
                price=price,
                dear=price > SPREAD_WITHIN * lowest,
                refusing=cooling
                or refused_s < REFUSAL_HOLDS_S
                or (offer.pool, market) in unanswered,
                evicting=is_spot and (offer.pool in noticed or evicted_s < offer.notice_s),
                troubled=min(evicted_s, refused_s) < DEMOTED_S,
                evictions_per_s=1 / (_usual_life_s(stats) + up_s) if is_spot else 0,
                outage_s=boot_s - (1 - UNANNOUNCED) * min(offer.notice_s, boot_s),
            )
    return sites


def evicting_until(offers: Sequence[PoolOffer], pool_stats: Mapping[str, PoolStats]) -> list[float]:
    """For each pool that has ever evicted: when its last notice ran out, or will."""
    stats = ((offer, pool_stats.get(scope_key(offer, "spot"), UNKNOWN)) for offer in offers)
    return [s.evicted_at + offer.notice_s for offer, s in stats if s.evicted_at is not None]


def _ago_s(moment: float | None, now: float) -> float:
    return float("inf") if moment is None else now - moment


def _up_s(stats: PoolStats, held_since: float | None, now: float) -> float:
    """For how long the pool has been seen to keep its machines. Unwatched, it may have lost any."""
    if held_since is None:
        return 0
    since = held_since if stats.up_since is None else min(held_since, stats.up_since)
    return max(now - max(since, stats.evicted_at or since), 0)


def _usual_life_s(stats: PoolStats) -> float:
    """Spot lifetimes have a long tail: most are short, and a pool that has lasted goes on lasting.

    So the rate of evictions is taken as 1 / (median + age), which is the Lomax distribution's.
    """
    return max(median((FIRST_LIFETIME_S, *stats.lifetimes_s[-LIFETIMES_USED:])), 1)
