"""The one function that decides where a service's replicas run, and how many: `plan`.

It chooses a layout twice. The first may use only pools that are not refusing, and says which
machines to have now. The second may use all, and says what to keep asking for: a replica with no
machine costs nothing, and asking is the only way to learn that a zone is back.
"""

import math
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
    """To be called again when a replica changes, and at the plan's `wake_at`."""
    ready = sum(replica.state == "ready" for replica in replicas)
    if target.availability is not None:
        account = downtime.note(account, ready, target.replicas, target.availability, now)
    sites = zones.survey(replicas, offers, pool_stats, now)
    staying = sorted((r for r in replicas if r.has_machine and r.stays), key=_seniority)
    held = [Slot(_site_of(replica, sites), replica) for replica in staying]
    usable = _usable(list(sites.values()))
    answering = [site for site in usable if site.market != "spot" or not site.refusing]
    price = min((s.price for s in sites.values() if s.market == "spot" and s.price), default=1)
    risks = _risks(target, account, list(sites.values()), held, now)
    situation = Situation(target, held, answering, {z: r * price for z, r in risks.items()}, price)

    layout = layouts.best(situation)
    places = _places(layout, usable)
    kept = {slot.replica.id for slot in layout.slots if slot.replica}
    queued = {r.id for r in replicas if zones.is_only_sign(r, pool_stats, now)}
    if refusing := [site for site in usable if site.market == "spot" and site.refusing]:
        wish = layouts.best(situation._replace(open=usable))
        places += _places(wish, refusing)
        # A zone with room for only some of them would otherwise be tried and left for ever. So
        # would two machines that pay only together, while each in turn waits in a queue.
        kept |= {s.replica.id for s in wish.slots if s.replica and (queued or s.site in refusing)}

    add, redirect, unwanted = _match(places, [r for r in replicas if not r.has_machine])
    if sum(slot.site.market != "spot" for slot in layout.slots) > target.on_demand_base:
        unwanted = [name for name in unwanted if name not in queued]
    surplus = _surplus(target, layout, kept, [r for r in replicas if r.has_machine])
    return Plan(
        add=add,
        redirect=redirect,
        release=(*unwanted, *surplus),
        spares=layout.spares,
        downtime=account,
        wake_at=_wake_at(replicas, offers, pool_stats, now),
    )


def _seniority(replica: Replica) -> tuple[bool, bool, float, str]:
    """The lowest is most worth keeping. An update starts over if its only replica is let go."""
    return replica.state != "ready", replica.outdated, replica.since, replica.id


def _site_of(replica: Replica, sites: Mapping[tuple[str, Market], Site]) -> Site:
    """A machine whose pool is no longer on offer goes on serving, as a zone of its own."""
    pool, market = replica.pools[0], replica.market
    return sites.get((pool, market)) or Site(pool, market, (pool, "", ""))


def _usable(sites: list[Site]) -> list[Site]:
    steady = (site.price for site in sites if site.market != "spot" and not site.refusing)
    dearest = min(steady, default=math.inf)
    return [s for s in sites if s.market != "spot" or not (s.evicting or s.price > dearest)]


def _risks(
    target: Target, account: Downtime, sites: list[Site], held: list[Slot], now: float
) -> dict[Zone, float]:
    """In spot replicas. A zone's is that of its safest pool, of those in use if any is."""
    in_use = {slot.site for slot in held}
    risks = dict.fromkeys((site.zone for site in (*sites, *in_use)), 0.0)
    if target.availability is None:
        return risks
    owed_s = downtime.owed_s(account, target.availability, now)
    for site in sorted(sites, key=lambda site: (site in in_use, -site.evictions_per_s)):
        if site.market == "spot":
            weight_s = downtime.weight_s(owed_s, site.outage_s, target.availability)
            risks[site.zone] = site.evictions_per_s * weight_s
    return risks


def _places(layout: Layout, sites: list[Site]) -> list[Place]:
    """For each machine to be launched at one of these: its own pool, then others that would do."""
    places = []
    so_far = Layout(layout.situation, layout.spares)
    for slot in sorted(layout.slots, key=lambda slot: slot.replica is None):
        first = slot.site
        if slot.replica is None and first in sites:
            others = (s for s in sites if s.market == first.market and s != first)
            others = (s for s in others if layout.could_use(s, first))
            pools = (site.pool for site in (first, *sorted(others, key=so_far.rank)))
            places.append(Place(first.market, tuple(pools)))
        so_far.take(slot)
    return places


def _match(
    places: list[Place], asking: list[Replica]
) -> tuple[tuple[Place, ...], dict[str, Place], list[str]]:
    """Replicas that are asking already are used first, and as they are if that will do."""
    unused = sorted(asking, key=_seniority)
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
    now: float,
) -> float:
    moments = [now + REVIEW_S]
    moments += [r.since + zones.PATIENCE_S for r in replicas if r.state == "asking"]
    moments += zones.evicting_until(offers, pool_stats)
    return min(moment for moment in moments if moment > now)
