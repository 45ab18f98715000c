"""The cloud of one run. It alone reads the traces, and every policy meets the same one."""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from supervisor.core.spec import Market
from supervisor.sim.serving.world import Lease, Run, World, measure

News = Literal["ready", "notice", "evicted"]


class Machine(Struct):
    id: str
    lease: Lease
    dies_at: float = math.inf

    @property
    def is_ready(self) -> bool:
        return self.lease.ready_s is not None


class Cloud:
    def __init__(self, world: World, start_s: float) -> None:
        self.world, self.start_s = world, start_s
        self.end_s = start_s + world.duration_s
        self.machines: dict[str, Machine] = {}  # oldest first
        self._leases: list[Lease] = []
        # For each zone, the first change of availability that no notice has gone out for.
        self._unannounced_at = [math.inf] * len(world.traces)

    def launch(self, name: str, zone: int, market: Market, now: float) -> Machine | None:
        """None if the zone is full. One that is about to shrink still sells."""
        trace = self.world.traces[zone]
        if market == "spot":
            if len(self._spot_in(zone)) >= trace.count_at(now):
                return None
            self._unannounced_at[zone] = trace.next_change(now)
        self._leases.append(Lease(zone, market, now, None, self.end_s))
        self.machines[name] = Machine(name, self._leases[-1])
        return self.machines[name]

    def end(self, name: str, now: float) -> None:
        if machine := self.machines.pop(name, None):
            machine.lease.ended_s = now

    def next_event_at(self) -> float:
        soonest = min(self._unannounced_at) - self.world.notice_s
        for machine in self.machines.values():
            soonest = min(soonest, machine.dies_at, self._ready_at(machine))
        return soonest

    def advance(self, now: float) -> list[tuple[News, Machine]]:
        """To be called at `next_event_at` at the latest."""
        news: list[tuple[News, Machine]] = []
        for zone in range(len(self.world.traces)):
            news += [("notice", m) for m in self._doom(zone, now) if self.world.notice_s]
        for machine in list(self.machines.values()):
            if machine.dies_at <= now:
                self.end(machine.id, machine.dies_at)
                news.append(("evicted", machine))
            elif (ready_at := self._ready_at(machine)) <= now:
                machine.lease.ready_s = ready_at
                news.append(("ready", machine))
        return news

    def result(self) -> Run:
        return measure(self.world, self.start_s, self._leases)

    def _ready_at(self, machine: Machine) -> float:
        return math.inf if machine.is_ready else machine.lease.launched_s + self.world.boot_s

    def _spot_in(self, zone: int) -> list[Machine]:
        machines = self.machines.values()
        return [m for m in machines if m.lease.trace == zone and m.lease.market == "spot"]

    def _doom(self, zone: int, now: float) -> Iterator[Machine]:
        """The newest machines for which a change within the notice leaves no room."""
        trace = self.world.traces[zone]
        while (change_at := self._unannounced_at[zone]) - self.world.notice_s <= now:
            staying = [machine for machine in self._spot_in(zone) if machine.dies_at > change_at]
            for machine in staying[trace.count_at(change_at) :]:
                machine.dies_at = change_at
                yield machine
            self._unannounced_at[zone] = trace.next_change(change_at) if staying else math.inf
