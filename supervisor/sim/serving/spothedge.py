"""The baseline: SpotHedge, from "SkyServe" (EuroSys 2025) by Mao and others.

It always wants one spot replica more than the target, and runs an on-demand one for each of those
that is not ready. It ignores the notice.
"""

import itertools
import random

from supervisor.sim.serving.cloud import Cloud, Machine
from supervisor.sim.serving.world import Run, World

TICK_S = 30
SPARES = 1


def spothedge(world: World, start_s: float) -> Run:
    return _SpotHedge(world, start_s).run()


class _SpotHedge:
    def __init__(self, world: World, start_s: float) -> None:
        self._cloud = Cloud(world, start_s)
        self._zones = range(len(world.traces))
        self._trusted = set(self._zones)
        self._dice = random.Random(start_s)
        self._names = map(str, itertools.count())

    def run(self) -> Run:
        cloud = self._cloud
        for tick in itertools.count():
            now = min(cloud.start_s + tick * TICK_S, cloud.end_s)
            while (moment := cloud.next_event_at()) <= now and moment < cloud.end_s:
                for news, machine in cloud.advance(moment):
                    if news == "evicted":
                        self._trusted.discard(machine.lease.trace)
                    elif news == "ready" and machine.lease.market == "spot":
                        self._trusted.add(machine.lease.trace)
            if now == cloud.end_s:
                break
            self._decide(now)
        return cloud.result()

    def _decide(self, now: float) -> None:
        cloud, target = self._cloud, self._cloud.world.target
        above_base = max(target.replicas - target.on_demand_base, 0)
        wanted = above_base and above_base + SPARES
        spot = self._machines("spot")
        for zone in self._choose(wanted - len(spot), {machine.lease.trace for machine in spot}):
            if not cloud.launch(next(self._names), zone, "spot", now):
                self._trusted.discard(zone)

        missing = wanted - sum(machine.is_ready for machine in spot)
        steady = target.replicas - above_base + min(missing, above_base)
        on_demand = self._machines("on-demand")
        for machine in on_demand[steady:]:
            cloud.end(machine.id, now)
        for _ in range(steady - len(on_demand)):
            cheapest = min(self._zones, key=lambda zone: cloud.world.pools[zone].on_demand_price)
            cloud.launch(next(self._names), cheapest, "on-demand", now)

    def _choose(self, count: int, used: set[int]) -> list[int]:
        """Zones in good standing, the unused first. When none has any, all get another chance."""
        self._trusted = self._trusted or set(self._zones)
        chosen: list[int] = []
        for _ in range(count):
            unused = self._trusted - used - set(chosen)
            chosen.append(self._dice.choice(sorted(unused or self._trusted)))
        return chosen

    def _machines(self, market: str) -> list[Machine]:
        return [m for m in self._cloud.machines.values() if m.lease.market == market]
