"""The simulated cloud. It alone reads the traces, and answers in the core's observations."""

import math

from supervisor.core import observations as seen
from supervisor.core.machines.pools import PoolOffer
from supervisor.core.state import Instance
from supervisor.sim.trainer import Machine, Trainer
from supervisor.sim.world import MINIMUM_BILLED_S, Lease, World

PROBE_GAP_S = 60  # a zone may be asked for spot this often
FLEX_PATIENCE_S = 120  # as on Google Cloud


class Cloud:
    def __init__(self, world: World) -> None:
        self.world = world
        self.offers = [
            PoolOffer(
                pool=f"trace/{zone}/{trace.name}",
                provider="trace",
                region=trace.region,
                zone=str(zone),
                instance_type="node",
                accelerator=name,
                gpus=int(count or 1) if name else 0,
                spot_price=world.pool(zone).spot_price,
                on_demand_price=world.pool(zone).on_demand_price,
                flex_price=world.pool(zone).flex_price,
                longest_run_s=world.flex_run_s if world.uses_flex else 0,
                queue_patience_s=FLEX_PATIENCE_S if world.uses_flex else 0,
                notice_s=world.notice_s,
                boot_s=world.boot_s,
                minimum_billed_s=MINIMUM_BILLED_S,
            )
            for zone, trace in enumerate(world.traces)
            for name, _, count in [world.pool(zone).accelerator.partition(":")]
        ]
        self.outbox: list[seen.Observation] = []
        self.trainer = Trainer(world, self.outbox)
        self.machines: dict[str, Machine] = {}
        self._queue: dict[str, tuple[Instance, float]] = {}  # flex requests, and when each starts
        self.leases: list[Lease] = []
        self.asked_at = [-math.inf] * len(world.traces)
        self._probed_at: dict[int, float] = {}
        self.asked_for = [0] * len(world.traces)  # how many instances, that last time
        # For each zone, the first change of availability that no notice has gone out for.
        self._unannounced_at = [math.inf] * len(world.traces)

    def launch(self, instances: list[Instance], now: float) -> None:
        """What one decision asks for counts as one request."""
        allowed_at = [asked_at + PROBE_GAP_S for asked_at in self.asked_at]
        for zone in {int(instance.offer.zone) for instance in instances}:
            if self._probed_at.pop(zone, None) == now:
                allowed_at[zone] = now
        for instance in instances:
            zone = int(instance.offer.zone)
            if instance.market == "spot":
                too_soon = now < allowed_at[zone] - 1e-6
                if not too_soon:
                    self.asked_at[zone], self.asked_for[zone] = now, len(instances)
                if too_soon or not self.has_room(zone, now):
                    cooldown_s = allowed_at[zone] - now if too_soon else PROBE_GAP_S
                    self.outbox.append(
                        seen.LaunchRefused(
                            instance=instance.id, cause="capacity", retry_after_s=cooldown_s
                        )
                    )
                    continue
            if instance.market == "flex" and self.world.flex_wait_s:
                self._queue[instance.id] = instance, now + self.world.flex_wait_s
                self._say_queued(instance, now)
            else:
                self._start(instance, zone, now)

    def _say_queued(self, instance: Instance, now: float) -> None:
        self.outbox.append(
            seen.Queued(instance=instance.id, offer=instance.offer, market=instance.market, at=now)
        )

    def probe(self, instance: Instance, now: float) -> None:
        """One that works counts as one request with the rest of its gang, which follows at once."""
        zone = int(instance.offer.zone)
        self.launch([instance], now)
        if instance.id in self.machines:
            self._probed_at[zone] = now

    def _start(self, instance: Instance, zone: int, now: float) -> None:
        lease = Lease(zone, instance.market, now, math.inf, [])
        self.leases.append(lease)
        report = seen.Reported(instance=instance.id, sequence=0)
        self.machines[instance.id] = Machine(instance.id, lease, report, now + self.world.boot_s)
        self.outbox.append(
            seen.Launched(instance=instance.id, offer=instance.offer, market=lease.market, at=now)
        )
        if instance.run_s is not None:
            self.machines[instance.id].dies_at = now + instance.run_s
        if instance.market == "spot":
            if self.world.advice_after_s is not None:
                self.machines[instance.id].advised_at = now + self.world.advice_after_s
            self._unannounced_at[zone] = self.world.traces[zone].next_change(now)
            self._announce(zone, now)

    def has_room(self, zone: int, moment: float) -> bool:
        return len(self._spot_in(zone)) < self.world.traces[zone].count_at(moment)

    def _spot_in(self, zone: int) -> list[Machine]:
        machines = self.machines.values()
        return [m for m in machines if m.lease.trace == zone and m.lease.market == "spot"]

    def end(self, instance: str, now: float, evicted: bool | None = None) -> None:
        self._queue.pop(instance, None)
        if machine := self.machines.pop(instance, None):
            machine.lease.ended_s = now
            self.trainer.lose(machine, now)
        self.outbox.append(seen.Gone(instance=instance, evicted=evicted, at=now))

    def next_event_at(self) -> float:
        soonest = min(self.trainer.due_at, min(self._unannounced_at) - self.world.notice_s)
        for machine in self.machines.values():
            soonest = min(soonest, machine.ready_at, machine.advised_at, machine.dies_at)
        for _, starts_at in self._queue.values():
            soonest = min(soonest, starts_at)
        return soonest

    def advance(self, now: float) -> None:
        """A save that ends at the very moment of an eviction is in time."""
        if self.trainer.due_at <= now:
            self.trainer.advance(now)
        for zone, change_at in enumerate(self._unannounced_at):
            if change_at - self.world.notice_s <= now:
                self._announce(zone, now)
        for instance, starts_at in list(self._queue.values()):
            if starts_at <= now:
                del self._queue[instance.id]
                self._start(instance, int(instance.offer.zone), now)
            elif self.world.budget is not None:  # as a listing would
                self._say_queued(instance, now)
        for machine in list(self.machines.values()):
            if machine.dies_at <= now:
                self.end(machine.id, now, evicted=machine.lease.market == "spot")
            elif machine.ready_at <= now:
                machine.ready_at = math.inf
                self.trainer.report(machine, ready_at=now)
            elif machine.advised_at <= now:
                machine.advised_at = math.inf
                self.outbox.append(seen.Noticed(instance=machine.id, kind="rebalance"))

    def _announce(self, zone: int, now: float) -> None:
        """Give notice to the newest machines for which a coming change leaves no room."""
        trace, machines = self.world.traces[zone], self._spot_in(zone)
        change_at = self._unannounced_at[zone]
        while change_at - self.world.notice_s <= now:
            staying = [machine for machine in machines if machine.dies_at > change_at]
            for machine in staying[trace.count_at(change_at) :]:
                machine.dies_at = change_at
                if self.world.notice_s:
                    notice = seen.Noticed(instance=machine.id, kind="eviction", deadline=change_at)
                    self.trainer.report(machine, notice=notice)
                    if any(member is machine for member in self.trainer.members):
                        self.trainer.ask_to_save(now)
            change_at = trace.next_change(change_at)
        self._unannounced_at[zone] = change_at if machines else math.inf
