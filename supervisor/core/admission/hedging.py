"""The one function that decides where a service's replicas run, and how many: `plan`.

It chooses a layout twice. The first may use only pools that are not refusing, and says which
machines to have now. The second may use all, and says what to keep asking for: a replica with no
machine costs nothing, and asking is the only way to learn that a zone is back.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from supervisor.core.admission import downtime, layouts, zones
from supervisor.core.admission.downtime import Downtime
from supervisor.core.admission.layouts import Layout, Situation, Slot
from supervisor.core.admission.replicas import Place, Plan, Replica, Target
from supervisor.core.admission.zones import Site, Zone
from supervisor.core.machines.pools import PoolOffer, PoolStats
from supervisor.core.spec import Market

REVIEW_S = 300  # zones age and debts shrink with no event to tell of it


def plan(
    target: Target,
    replicas: Sequence[Replica],
    offers: Sequence[PoolOffer],
    pool_stats: Mapping[str, PoolStats],
    account: Downtime,
    now: float,
) -> Plan:
    """Once the plan is carried out, planning again changes nothing until its `wake_at`."""
    ready = sum(replica.state == "ready" for replica in replicas)
    if target.availability is not None:
        account = downtime.note(account, ready, target.replicas, target.availability, now)
    sites = zones.survey(replicas, offers, pool_stats, now)
    held = [
        Slot(_site_of(r, sites), r) for r in sorted(replicas, key=_age) if r.has_machine and r.stays
    ]
    usable = _usable(list(sites.values()))
    risks = _risks(target, account, [*sites.values(), *(slot.site for slot in held)], held, now)

    answering = [site for site in usable if site.market != "spot" or not site.refusing]
    layout = wish = layouts.best(Situation(target, held, answering, risks))
    if len(answering) < len(usable) and (
        layout.missing or _on_demand(layout) > target.on_demand_base
    ):
        wish = layouts.best(Situation(target, held, usable, risks))
    places = _places(layout, usable, "on-demand") + _places(wish, usable, "spot")

    add, redirect, unwanted = _match(places, [r for r in replicas if not r.has_machine])
    kept = {slot.replica.id for slot in (*layout.slots, *wish.slots) if slot.replica}
    surplus = _surplus(target, layout, kept, [r for r in replicas if r.has_machine])
    return Plan(
        add=add,
        redirect=redirect,
        release=(*unwanted, *surplus),
        spares=layout.spares,
        downtime=account,
        wake_at=_wake_at(replicas, offers, pool_stats, bool(add), now),
    )


def _age(replica: Replica) -> tuple[bool, float, str]:
    return replica.state != "ready", replica.since, replica.id


def _site_of(replica: Replica, sites: Mapping[tuple[str, Market], Site]) -> Site:
    """A machine whose pool is no longer on offer goes on serving, as a zone of its own."""
    pool, market = replica.pools[0], replica.market
    return sites.get((pool, market)) or Site(pool, market, (pool, "", ""))


def _usable(sites: list[Site]) -> list[Site]:
    steady = min((site.price for site in sites if site.market != "spot"), default=float("inf"))
    return [s for s in sites if s.market != "spot" or not (s.evicting or s.price > steady)]


def _risks(
    target: Target, account: Downtime, sites: list[Site], held: list[Slot], now: float
) -> dict[Zone, float]:
    """A zone's is that of the pools that the service has there, or else of its safest."""
    risks = dict.fromkeys((site.zone for site in sites), 0.0)
    spot = [site for site in sites if site.market == "spot"]
    if target.availability is None or not spot:
        return risks
    owed_s = downtime.owed_s(account, target.availability, now)
    price = min((site.price for site in spot if site.price), default=1)
    in_use = {slot.site for slot in held}
    for site in sorted(spot, key=lambda site: (site in in_use, -site.evictions_per_s)):
        weight_s = downtime.weight(owed_s, site.outage_s, target.availability)
        risks[site.zone] = site.evictions_per_s * weight_s * price
    return risks


def _on_demand(layout: Layout) -> int:
    return sum(slot.site.market != "spot" for slot in layout.slots)


def _places(layout: Layout, usable: list[Site], market: Market) -> list[Place]:
    """For each machine that is to be launched: its own pool, then others that would do."""
    places = []
    so_far = Layout(layout.situation, layout.spares)
    for slot in sorted(layout.slots, key=lambda slot: slot.replica is None):
        if slot.replica is None and slot.site.market == market:
            others = [
                site
                for site in sorted(usable, key=so_far.rank)
                if site.market == market and site != slot.site and layout.could_use(site, slot.site)
            ]
            places.append(Place(market, tuple(site.pool for site in (slot.site, *others))))
        so_far.take(slot)
    return places


def _match(
    places: list[Place], asking: list[Replica]
) -> tuple[tuple[Place, ...], dict[str, Place], list[str]]:
    """Replicas that are asking already are used first, and as they are if that will do."""
    unused = sorted(asking, key=_age)
    unmatched = []
    for place in places:
        same = (r for r in unused if r.stays and r.market == place.market)
        if replica := next((r for r in same if set(r.pools) == set(place.pools)), None):
            unused.remove(replica)
        else:
            unmatched.append(place)
    add, redirect = [], {}
    for place in unmatched:
        if replica := next((r for r in unused if r.stays and r.market == place.market), None):
            unused.remove(replica)
            redirect[replica.id] = place
        else:
            add.append(place)
    return tuple(add), redirect, [replica.id for replica in unused]


def _surplus(target: Target, layout: Layout, kept: set[str], machines: list[Replica]) -> list[str]:
    """A machine outside the layout stands in until enough others are ready, or will be sooner."""
    ahead: Counter[str] = Counter()

    def turn(replica: Replica) -> tuple[bool, bool, bool, float]:
        is_ready, is_noticed = replica.state == "ready", replica.leaves_at is not None
        return not is_ready, is_noticed, is_ready and replica.id not in kept, replica.since

    surplus = []
    for replica in sorted(machines, key=turn):
        is_steady = replica.market != "spot"
        if replica.leaves_at is not None:
            needed = replica.state == "ready" and ahead["ready"] < target.replicas
        elif replica.retiring and replica.state != "ready":
            needed = False
        else:
            needed = (
                replica.id in kept
                or ahead["staying"] < target.replicas + layout.spares
                or (is_steady and ahead["steady"] < target.on_demand_base)
            )
        if not needed:
            surplus.append(replica.id)
            continue
        ahead["ready"] += replica.state == "ready"
        ahead["staying"] += replica.leaves_at is None
        ahead["steady"] += is_steady and replica.leaves_at is None
    return surplus


def _wake_at(
    replicas: Sequence[Replica],
    offers: Sequence[PoolOffer],
    pool_stats: Mapping[str, PoolStats],
    adds: bool,
    now: float,
) -> float:
    moments = [now + (zones.PATIENCE_S if adds else REVIEW_S)]
    moments += [r.since + zones.PATIENCE_S for r in replicas if r.state == "asking"]
    moments += zones.evicting_until(offers, pool_stats)
    return min(moment for moment in moments if moment > now)
