"""What is on offer, and what all jobs together have learned about it."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from supervisor.core.limits import Limits
from supervisor.core.spec import Market, Timeouts

UNSUPPORTED_COOLDOWN_S = 3600
PROBE_S = 5
LIFETIMES_KEPT = 50

Cause = Literal[
    "capacity",
    "price",
    "unsupported",
    "quota",
    "throttled",
    "misconfigured",
    "no_answer",
    "boot_failed",
    "queued",
]

CAUSE_WORDS: dict[Cause, str] = {
    "capacity": "no capacity",
    "price": "price too low",
    "unsupported": "not offered here",
    "quota": "quota exceeded",
    "throttled": "throttled",
    "misconfigured": "misconfigured",
    "no_answer": "no answer",
    "boot_failed": "boot failed",
    "queued": "queued",
}


class Refusal(Struct, frozen=True, omit_defaults=True):
    """Why a pool gave no machine. Decisions read the cause; the detail is for people."""

    cause: Cause
    detail: str = ""

    @property
    def text(self) -> str:
        words = CAUSE_WORDS[self.cause]
        return f"{words}: {self.detail}" if self.detail else words


class PoolOffer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A pool that fits a job. Prices are dollars an hour for one node; None is not sold."""

    pool: str
    provider: str
    region: str
    zone: str
    instance_type: str
    spot_price: float | None = None
    on_demand_price: float | None = None
    flex_price: float | None = None
    longest_run_s: float = 0  # of a flex machine
    priced_at: float = 0
    notice_s: float = 0
    boot_s: float = 0  # typical of its provider, from launch to ready; a job measures its own
    accelerator: str = ""
    gpus: int = 0
    quota_family: str = ""
    obtainability: float | None = None
    minimum_billed_s: float = 0
    waived_s: float = 0  # a spot machine that the cloud takes back this young is free
    disk_price: float = 0  # dollars an hour, beside the machine's price
    upload_per_gb: float = 0  # egress from this pool to the bucket
    download_per_gb: float = 0  # and from the bucket to this pool
    queue_patience_s: float = 0  # after which a queued request is no reason not to ask others
    has_launch_tokens: bool = True  # or a launch is sent at most once

    def price(self, market: Market) -> float | None:
        if market == "spot":
            return self.spot_price
        return self.flex_price if market == "flex" else self.on_demand_price

    @property
    def hardware(self) -> str:
        """Such as `h100:8`. A job is taken to run alike in all pools that have the same."""
        return f"{self.accelerator.lower()}:{self.gpus}" if self.accelerator else ""


Scope = Literal["pool", "family", "region", "provider"]


def scope_key(offer: PoolOffer, market: Market, scope: Scope = "pool") -> str:
    """Names the pools that one answer from the cloud speaks for."""
    if scope == "pool":
        return f"{offer.pool} {market}"
    if scope == "provider":
        return f"{offer.provider} {market}"
    family = f":{offer.quota_family or offer.instance_type}" if scope == "family" else ""
    return f"{offer.provider}/{offer.region}{family} {market}"


SCOPES: tuple[Scope, ...] = ("pool", "family", "region", "provider")


class PoolStats(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What has been seen of one scope in one market."""

    cooldown_until: float = field(default=0, name="resting_until")  # no launch before this
    refusals_in_a_row: int = 0
    refused_at: float | None = None
    refusal: Refusal | None = None  # the last
    dry_since: float | None = None  # the first of the refusals in a row
    up_since: float | None = None  # the first launch since it last refused or evicted
    evicted_at: float | None = None
    vacated_at: float | None = None  # a job began to shut down a machine that it had done with
    updated_at: float = 0  # the latest time in any event
    launches: int = 0
    refusals: int = 0
    evictions: int = 0
    lived_s: float = 0  # of all ended instances, evicted or not
    lifetimes_s: tuple[float, ...] = ()  # of the last few that were evicted
    droughts_s: tuple[float, ...] = ()  # the last few, for as long as someone kept asking


UNKNOWN = PoolStats()


class PoolEvent(Struct, frozen=True):
    """One thing a job found out."""

    key: str
    kind: Literal[
        "launched", "refused", "probing", "evicted", "vacated", "ended", "freed", "clock_set_back"
    ]
    at: float
    seconds: float | None = None  # a lifetime, or for a refusal the cooldown
    refusal: Refusal | None = None


class View(Struct, frozen=True, kw_only=True):
    """The world as one decision sees it."""

    offers: Sequence[PoolOffer]
    pool_stats: Mapping[str, PoolStats]
    timing: Timeouts
    # Every report sent before this time has been delivered. Nobody is presumed dead on a later
    # deadline, so a controller that was down, or cannot read the bucket, blames no machine.
    heard_until: float
    limits: Limits | None = None  # None where nobody gives permits, as in a simulation


def jitter(seed: str) -> float:
    """Between 0.5 and 1, and the same for the same seed."""
    return 0.5 + zlib.crc32(seed.encode()) / 2**33


def backoff_s(tries: int, limit_s: float, seed: str) -> float:
    return min(float(2 ** min(tries, 20)), limit_s) * jitter(f"{seed}/{tries}")


def claims(
    pool_stats: Mapping[str, PoolStats], offer: PoolOffer, market: Market, now: float
) -> list[PoolEvent]:
    """What a job must be the first to tell before it launches where others were refused."""
    keys = [scope_key(offer, market, scope) for scope in SCOPES]
    refusing = [key for key in keys if pool_stats.get(key, UNKNOWN).refusals_in_a_row]
    return [PoolEvent(key, "probing", now) for key in refusing]


def learn(stats: PoolStats, pool_event: PoolEvent, timing: Timeouts) -> PoolStats:
    stats = replace(stats, updated_at=max(stats.updated_at, pool_event.at))
    match pool_event.kind:
        case "launched":
            droughts_s = stats.droughts_s
            if stats.dry_since is not None:
                until = min(pool_event.at, (stats.refused_at or 0) + timing.retry_max_s)
                droughts_s = (*droughts_s, until - stats.dry_since)[-LIFETIMES_KEPT:]
            return replace(
                stats,
                dry_since=None,
                droughts_s=droughts_s,
                cooldown_until=0,
                refusals_in_a_row=0,
                launches=stats.launches + 1,
                up_since=pool_event.at if stats.up_since is None else stats.up_since,
            )
        case "refused":
            in_a_row = stats.refusals_in_a_row + 1
            seed = f"{pool_event.key}/{stats.refusals}"
            cooldown_s = pool_event.seconds or backoff_s(in_a_row, timing.retry_max_s, seed)
            return replace(
                stats,
                cooldown_until=pool_event.at + cooldown_s,
                refusals_in_a_row=in_a_row,
                refusals=stats.refusals + 1,
                refused_at=pool_event.at,
                dry_since=pool_event.at if stats.dry_since is None else stats.dry_since,
                refusal=pool_event.refusal,
                up_since=None,
            )
        case "probing":
            # One job asks a doubtful pool on behalf of all; its answer ends this cooldown.
            return replace(stats, cooldown_until=pool_event.at + min(PROBE_S, timing.retry_max_s))
        case "evicted":
            return replace(
                stats,
                evicted_at=pool_event.at,
                evictions=stats.evictions + 1,
                lifetimes_s=(*stats.lifetimes_s, pool_event.seconds or 0)[-LIFETIMES_KEPT:],
                up_since=None,
            )
        case "vacated":
            return replace(stats, vacated_at=pool_event.at)
        case "ended":
            return replace(stats, lived_s=stats.lived_s + (pool_event.seconds or 0))
        case "freed":
            return replace(stats, cooldown_until=0, refusals_in_a_row=0)
        case "clock_set_back":
            now = pool_event.at
            return replace(
                stats,
                updated_at=now,
                cooldown_until=0,
                refused_at=stats.refused_at and min(stats.refused_at, now),
                dry_since=stats.dry_since and min(stats.dry_since, now),
                up_since=stats.up_since and min(stats.up_since, now),
                evicted_at=stats.evicted_at and min(stats.evicted_at, now),
                vacated_at=stats.vacated_at and min(stats.vacated_at, now),
            )
