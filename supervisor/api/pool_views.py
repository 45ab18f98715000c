"""Pools, as the API shows them."""

from collections import Counter

from providers.local.provider import Adapter as LocalProvider
from supervisor.api import schemas
from supervisor.core.jobs.cost import eviction_rate_per_hour
from supervisor.core.machines.pools import SCOPES, UNKNOWN, PoolOffer, PoolStats, scope_key
from supervisor.core.state import Instance
from supervisor.daemon.context import Context
from supervisor.daemon.state.records import Profile


def pool_views(context: Context) -> list[schemas.PoolView]:
    records = context.mirror.current().values()
    wants = (r.profile for r in records if r.job.outcome is None)
    distinct = {(each.needs, each.infra, each.image_id): each for each in wants}
    profiles = [Profile(infra=("local",)), *distinct.values()]
    offers = {o.pool: o for profile in profiles for o in context.catalog.offers(profile)}
    for key, stats in context.pools.pool_stats().items():
        pool, _, market = key.partition(" ")
        if market != "on-demand" and stats.launches and pool.count("/") == 2 and pool not in offers:
            provider, zone, kind = pool.split("/")
            offers[pool] = PoolOffer(
                pool=pool, provider=provider, region="", zone=zone, instance_type=kind
            )
    live: list[Instance] = [i for r in records for i in r.job.instances if i.launched_at]
    every = Counter(instance.offer.pool for instance in live)
    spot = Counter(instance.offer.pool for instance in live if instance.market == "spot")
    return [_pool(context, offers[pool], every[pool], spot[pool]) for pool in sorted(offers)]


def _pool(context: Context, offer: PoolOffer, instances: int, on_spot: int) -> schemas.PoolView:
    now, known = context.clock(), context.pools.pool_stats()
    stats = known.get(scope_key(offer, "spot"), UNKNOWN)
    # A quota speaks for every pool that shares it.
    scopes = (known.get(scope_key(offer, "spot", scope), UNKNOWN) for scope in SCOPES)
    refusing = (each for each in scopes if each.refusals_in_a_row)
    last = max(refusing, key=lambda each: each.refused_at or 0, default=stats)
    provider = context.clouds.providers.get(offer.provider)
    local = provider if isinstance(provider, LocalProvider) and offer.priced_at else None
    capacity = local.capacity(offer.pool) if local else None
    # A job that still wanted the pool would have asked again by now.
    is_recent = now < last.cooldown_until + context.config.timing.retry_max.total_seconds()
    flag = _flag(capacity, on_spot, last if is_recent else UNKNOWN)
    return schemas.PoolView(
        pool=offer.pool,
        spot_price=offer.spot_price,
        flex_price=offer.flex_price,
        on_demand_price=offer.on_demand_price,
        priced_at=offer.priced_at or None,
        accelerators=f"{offer.accelerator}:{offer.gpus}" if offer.gpus else None,
        capacity=capacity,
        instances=instances,
        launches=stats.launches,
        refusals=stats.refusals,
        evictions=stats.evictions,
        evictions_per_hour=eviction_rate_per_hour(stats),
        lived_s=stats.lived_s,
        lifetimes_s=list(stats.lifetimes_s),
        droughts_s=list(stats.droughts_s),
        resting_until=stats.cooldown_until if stats.cooldown_until > now else None,
        answer=last.refusal.text if flag and last.refusal and last.refusals_in_a_row else None,
        flag=flag,
        last_refusal=last.refusal.text if last.refusal else None,
        refused_at=last.refused_at if last.refusal else None,
    )


def _flag(capacity: int | None, on_spot: int, recent: PoolStats) -> schemas.PoolFlag | None:
    """Where the capacity is known, it outweighs any earlier answer about capacity."""
    if capacity is not None and on_spot >= capacity:
        return "full" if capacity else "no_capacity"
    if not (recent.refusal and recent.refusals_in_a_row):
        return None
    return None if capacity and recent.refusal.cause == "capacity" else "refusing"
