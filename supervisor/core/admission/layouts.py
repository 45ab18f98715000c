"""Which machines a service should have: the layout whose price and risk add up to least.

A zone's machines tend to go together. So with k spares, losing a zone leaves the service short only
if that zone holds more than k replicas. Such a zone is *exposed*, and its risk is how often it is
expected to evict, times what an outage is worth avoiding.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from supervisor.core.admission.replicas import Replica, Target
from supervisor.core.admission.zones import Site, Zone
from supervisor.core.machines.placement import SPREAD_WITHIN

# A new machine counts as this much dearer than one that is there, as its boot is paid for nothing.
# It also keeps a spare from being bought and released in turn.
NEW_MACHINE = 1.25
# Having no replica is worse than having too few, which `availability` does not say. So one that is
# beyond two thirds of them in a zone counts as dearer still, and moves out if that risks little.
CROWDED = 1.3


class Slot(NamedTuple):
    site: Site
    replica: Replica | None = None  # None: to be launched


class Situation(NamedTuple):
    target: Target
    held: Sequence[Slot]  # the machines that stay, those most worth keeping first
    open: Sequence[Site]  # where it may launch
    risks: Mapping[Zone, float]  # dollars an hour, for each zone if it is exposed
    spot_price: float  # the lowest


class Layout:
    def __init__(self, situation: Situation, spares: int) -> None:
        self.situation, self.spares = situation, spares
        self.slots: list[Slot] = []
        self.on_spot: Counter[Zone] = Counter()
        self.size = situation.target.replicas + spares
        self.uncrowded = max(2 * self.size // 3, 1)  # in one zone
        self._in_domain: Counter[tuple[str, ...]] = Counter()  # each zone, region and provider
        self._safest = math.inf  # the least risk among the zones that it has spot in

    @property
    def missing(self) -> int:
        return self.size - len(self.slots)

    @property
    def crowding(self) -> int:
        return sum(max(count - self.uncrowded, 0) for count in self.on_spot.values())

    @property
    def risk(self) -> float:
        risks = self.situation.risks
        return sum(risks[zone] for zone, count in self.on_spot.items() if count > self.spares)

    @property
    def cost(self) -> float:
        price = sum(slot.site.price * (1 if slot.replica else NEW_MACHINE) for slot in self.slots)
        return price + self.risk + self.crowding * (CROWDED - 1) * self.situation.spot_price

    def take(self, slot: Slot) -> None:
        self.slots.append(slot)
        zone = slot.site.zone
        for domain in (zone, zone[:2], zone[:1]):
            self._in_domain[domain] += 1
        if slot.site.market == "spot":
            self.on_spot[zone] += 1
            self._safest = min(self._safest, self.situation.risks[zone])

    def rank(self, site: Site) -> tuple[float, ...]:
        """The lowest gets the next replica: the emptiest zone, then region, then cloud.

        Zones that are much dearer or much riskier than the rest, or were lately in trouble, wait.
        """
        zone = site.zone
        exposes = site.market == "spot" and self.on_spot[zone] == self.spares
        risk = self.situation.risks[zone] if exposes else 0
        is_shaky = risk > self._safest + (SPREAD_WITHIN - 1) * self.situation.spot_price
        return (
            site.refusing,
            site.price if site.dear else 0,
            risk if self.spares else 0,
            site.troubled or is_shaky,
            self._in_domain[zone],
            self._in_domain[zone[:2]],
            self._in_domain[zone[:1]],
            site.evictions_per_s,
            site.price,
        )

    def could_use(self, other: Site, planned: Site) -> bool:
        """Whether a machine there, in place of the planned one, would still be worth having."""
        if other.market != "spot" or other.zone == planned.zone:
            return True
        there, risks = self.on_spot[other.zone], self.situation.risks
        if not self.spares:
            # Not where it would take the place of one that is being moved out.
            held = (slot.site for slot in self.situation.held if slot.site.market == "spot")
            return there >= sum(site.zone == other.zone for site in held)
        relieves = self.on_spot[planned.zone] == self.spares + 1
        return there != self.spares or (relieves and risks[other.zone] <= risks[planned.zone])


def best(situation: Situation) -> Layout:
    """One that cannot be filled is chosen only if none can."""
    return min(_candidates(situation), key=lambda layout: (layout.missing > 0, layout.cost))


def _candidates(situation: Situation) -> Iterator[Layout]:
    wanted = situation.target.replicas
    plain = _fill(situation, 0, wanted)
    yield plain
    if plain.crowding:
        spread = _fill(situation, 0, plain.uncrowded)
        # Crowding is a reason to move to another zone's spot, and none to stay on on-demand.
        if spread.on_spot.total() == plain.on_spot.total():
            yield spread
    affordable = plain.risk / situation.spot_price  # spares, if they took all the risk away
    if affordable <= 1:
        return
    yield _fill(situation, 0, 0)
    # Only a number of spares that covers some zone is of use: as it is now, or spread evenly.
    zones = {site.zone for site in situation.open if site.market == "spot"} | set(plain.on_spot)
    evenly = math.ceil(plain.on_spot.total() / max(len(zones) - 1, 1))
    for spares in sorted({*plain.on_spot.values(), evenly}):
        if spares < affordable:
            yield _fill(situation, spares, wanted + spares)
            yield _fill(situation, spares, spares)


def _fill(situation: Situation, spares: int, most_in_zone: int) -> Layout:
    """The base, then spot up to so many in a zone, then on-demand for what is still missing."""
    layout = Layout(situation, spares)
    steady = [slot for slot in situation.held if slot.site.market != "spot"]
    _add_on_demand(layout, steady, situation.target.on_demand_base)
    for slot in _worth_keeping(layout, most_in_zone):
        layout.take(slot)
    spot = [site for site in situation.open if site.market == "spot"]
    while layout.missing and (spot := [s for s in spot if layout.on_spot[s.zone] < most_in_zone]):
        layout.take(Slot(min(spot, key=layout.rank)))
    _add_on_demand(layout, steady, layout.missing)
    return layout


def _worth_keeping(layout: Layout, most_in_zone: int) -> list[Slot]:
    """The spot machines that it has, less those too many whose going saves most."""
    situation = layout.situation
    by_zone: dict[Zone, list[Slot]] = {}
    for slot in situation.held:
        if slot.site.market == "spot":
            by_zone.setdefault(slot.site.zone, []).append(slot)
    by_zone = {zone: slots[:most_in_zone] for zone, slots in by_zone.items()}
    excess = sum(map(len, by_zone.values())) - layout.missing

    def saving(zone: Zone) -> tuple[float, int, bool, float]:
        count, last = len(by_zone[zone]), by_zone[zone][-1]
        exposed_by = count - layout.spares
        risk = situation.risks[zone] / exposed_by if 0 < exposed_by <= excess else 0
        crowding = (CROWDED - 1) * situation.spot_price if count > layout.uncrowded else 0
        is_booting = last.replica is not None and last.replica.state != "ready"
        return last.site.price + risk + crowding, count, is_booting, last.site.evictions_per_s

    while excess > 0:
        by_zone[max((zone for zone, slots in by_zone.items() if slots), key=saving)].pop()
        excess -= 1
    return [slot for slots in by_zone.values() for slot in slots]


def _add_on_demand(layout: Layout, held: list[Slot], count: int) -> None:
    sites = [site for site in layout.situation.open if site.market != "spot"]
    for _ in range(min(count, layout.missing)):
        if held:
            layout.take(held.pop(0))
        elif sites:
            layout.take(Slot(min(sites, key=layout.rank)))
