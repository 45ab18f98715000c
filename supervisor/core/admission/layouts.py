"""Which machines a service should have: the layout whose price and risk add up to least.

A zone's machines tend to go together. So with k spares, losing a zone leaves the service short only
if that zone holds more than k replicas. Such a zone is *exposed*, and its risk is how often it is
expected to evict, times what an outage is worth avoiding.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from supervisor.core.admission.replicas import Replica, Target
from supervisor.core.admission.zones import Site, Zone

# A new machine counts as this much dearer than one that is there, as its boot is paid for nothing.
# It also keeps a spare from being bought and released in turn.
NEW_MACHINE = 1.25


class Slot(NamedTuple):
    site: Site
    replica: Replica | None = None  # None: to be launched


class Situation(NamedTuple):
    target: Target
    held: Sequence[Slot]  # the machines that stay, those most worth keeping first
    open: Sequence[Site]  # where it may launch
    risks: Mapping[Zone, float]  # dollars an hour, for each zone if it is exposed


class Layout:
    def __init__(self, situation: Situation, spares: int) -> None:
        self.situation, self.spares = situation, spares
        self.slots: list[Slot] = []
        self._spot: Counter[Zone] = Counter()
        self._all: Counter[tuple[str, ...]] = Counter()  # by zone, region and provider

    @property
    def missing(self) -> int:
        return self.situation.target.replicas + self.spares - len(self.slots)

    @property
    def cost(self) -> float:
        price = sum(slot.site.price * (1 if slot.replica else NEW_MACHINE) for slot in self.slots)
        risks = self.situation.risks
        return price + sum(risks[zone] for zone, n in self._spot.items() if n > self.spares)

    def take(self, slot: Slot) -> None:
        self.slots.append(slot)
        zone = slot.site.zone
        self._spot[zone] += slot.site.market == "spot"
        self._all.update((zone, zone[:2], zone[:1]))

    def in_zone(self, site: Site) -> int:
        return self._spot[site.zone]

    def could_use(self, other: Site, planned: Site) -> bool:
        """Whether a machine there, in place of the planned one, would leave the spares of use."""
        if not self.spares or other.market != "spot" or other.zone == planned.zone:
            return True
        risks = self.situation.risks
        exposes = self._spot[other.zone] == self.spares
        relieves = self._spot[planned.zone] == self.spares + 1
        return not exposes or (relieves and risks[other.zone] <= risks[planned.zone])

    def rank(self, site: Site) -> tuple[float, ...]:
        """The lowest gets the next replica: the emptiest zone, then region, then cloud."""
        zone = site.zone
        exposes = self.spares and site.market == "spot" and self._spot[zone] == self.spares
        return (
            site.refusing,
            site.dear and site.price,
            self.situation.risks[zone] if exposes else 0,
            site.troubled,
            self._all[zone],
            self._all[zone[:2]],
            self._all[zone[:1]],
            site.evictions_per_s,
            site.price,
        )


def best(situation: Situation) -> Layout:
    """One that cannot be filled is chosen only if none can."""
    return min(_candidates(situation), key=lambda layout: (layout.missing > 0, layout.cost))


def _candidates(situation: Situation) -> Iterator[Layout]:
    wanted = situation.target.replicas
    plain = _fill(situation, 0, wanted)
    yield plain
    if not any(situation.risks.values()):
        return
    yield _fill(situation, 0, 0)
    # Only a number of spares that covers some zone is of use: as it is now, or spread evenly.
    counts = {plain.in_zone(slot.site) for slot in plain.slots}
    zones = {
        s.zone for s in (*situation.open, *(x.site for x in plain.slots)) if s.market == "spot"
    }
    on_spot = wanted - situation.target.on_demand_base
    for spares in sorted({*counts, -(-on_spot // max(len(zones) - 1, 1))} - {0}):
        yield _fill(situation, spares, wanted + spares)
        yield _fill(situation, spares, spares)


def _fill(situation: Situation, spares: int, most_in_zone: int) -> Layout:
    """The base, then spot up to so many in a zone, then on-demand for what is still missing."""
    layout = Layout(situation, spares)
    steady = [slot for slot in situation.held if slot.site.market != "spot"]
    _add_on_demand(layout, steady, situation.target.on_demand_base)

    # Every zone's first machine comes before any zone's second, so what is left over is crowded.
    seen: Counter[Zone] = Counter()
    turns = []
    for slot in situation.held:
        if slot.site.market == "spot":
            seen[slot.site.zone] += 1
            turns.append((seen[slot.site.zone], slot))
    for turn, slot in sorted(turns, key=lambda pair: _keep_order(situation, spares, *pair)):
        if layout.missing and turn <= most_in_zone:
            layout.take(slot)

    spot = [site for site in situation.open if site.market == "spot"]
    while layout.missing and (spot := [s for s in spot if layout.in_zone(s) < most_in_zone]):
        layout.take(Slot(min(spot, key=layout.rank)))
    _add_on_demand(layout, steady, layout.missing)
    return layout


def _keep_order(situation: Situation, spares: int, turn: int, slot: Slot) -> tuple[float, ...]:
    risk = situation.risks[slot.site.zone] if turn > spares > 0 else 0
    is_booting = slot.replica is None or slot.replica.state != "ready"
    return risk, turn, is_booting, slot.site.evictions_per_s


def _add_on_demand(layout: Layout, held: list[Slot], count: int) -> None:
    sites = [site for site in layout.situation.open if site.market != "spot"]
    for _ in range(min(count, layout.missing)):
        if held:
            layout.take(held.pop(0))
        elif sites:
            layout.take(Slot(min(sites, key=layout.rank)))
