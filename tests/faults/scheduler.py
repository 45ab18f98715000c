"""The same cloud with the traits of the newer providers: queues, flex, and no launch tokens."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from providers import base
from tests.faults.cloud import FLEX_PRICE, Cloud, Vm

TRAITS = ("queues", "flex", "no tokens")
SCHEDULING_S = 15  # between the scheduler's looks at a request
SHORT_RUN_S = 600


@dataclass
class Waiting:
    machine: base.Machine
    request: dict
    listed_from: float
    not_before: float
    expires_at: float
    listed_until: float = math.inf  # as queued
    state: str = "queued"  # then "started" or "gone"


class Scheduler(Cloud):
    def __init__(self, world, traits):
        super().__init__(world)
        self.traits = base.Traits(has_launch_tokens="no tokens" not in traits)
        self._queues = ["spot"] * ("queues" in traits) + ["flex"]
        self._patience_s = self._random.choice((0, 60, 300))
        self._longest_wait_s = self._random.choice((90, 600, math.inf))
        self._flex_runs_dry = self._random.random() < 0.5
        if "flex" in traits:
            self.longest_run_s = self._random.choice((SHORT_RUN_S, SHORT_RUN_S, 86400))
        self._requests = {}

    def offers(self, region, needs):
        terms = {"queue_patience_s": self._patience_s}
        if self.longest_run_s:
            terms |= {"flex_price": FLEX_PRICE, "longest_run_s": self.longest_run_s}
        return [replace(offer, **terms) for offer in super().offers(region, needs)]

    def plan(self, order):
        may_have_twin = '"may_have_twin":true' in order.boot_script
        return super().plan(order) | {"run_s": order.run_s, "may_have_twin": may_have_twin}

    def machines(self, region):
        now, listed = self._timeline.now, super().machines(region)
        for name, waiting in self._requests.items():
            if waiting.machine.pool.region != region or now < waiting.listed_from:
                continue
            if now < waiting.listed_until:
                listed = [machine for machine in listed if machine.instance != name]
                listed.append(waiting.machine)
            elif waiting.state == "gone" and self._lists_the_gone:
                listed.append(replace(waiting.machine, state="gone", reason=""))
        return listed

    def terminate(self, pool, instance, *, abrupt=False):
        waiting = self._requests.get(instance)
        if waiting is None or waiting.state == "started":
            return super().terminate(pool, instance, abrupt=abrupt)
        self._may_fail("terminate")
        if waiting.state == "gone" or self._timeline.now < waiting.listed_from:
            return False
        self._world.checks.withdrawing(waiting.machine)
        if self._world.faults.active and self._has_room(waiting) and self._random.random() < 0.2:
            self._leave_queue(waiting, "started", "starts just as it is withdrawn")
            return super().terminate(pool, instance, abrupt=abrupt)
        self._leave_queue(waiting, "gone", "is withdrawn")
        return self._random.random() < 0.5

    def queued(self):
        return [each.machine for each in self._requests.values() if each.state == "queued"]

    def _admit(self, pool, request):
        name, now = request["instance"], self._timeline.now
        for delay_s in (0, self._lag_s):
            self._timeline.after(delay_s, lambda: self._world.nudge("listing", self.poll_s))
        if request["market"] not in self._queues:
            return super()._admit(pool, request)
        if name not in self._requests:
            asked = {key: request[key] for key in ("instance", "job", "market")}
            machine = base.Machine(
                **asked, pool=pool, launched_at=now, cloud_id="", state="queued", reason="Resources"
            )
            slow = request["market"] == "flex" and self._world.faults.active
            wait_s = self._random.choice((5, 20, 200) if slow else (5,)) * self._random.random()
            listed_from = now + self._random.uniform(0, self._lag_s)
            self._requests[name] = Waiting(
                machine, request, listed_from, now + wait_s, now + self._longest_wait_s
            )
            self._count("queued", f"queued {name} in {pool.zone} ({machine.market})")
            self._timeline.after(wait_s, lambda: self._schedule(self._requests[name]))
        if self._requests[name].state == "gone":
            raise base.NoCapacity("its wait is over")
        return self._requests[name].machine

    def _schedule(self, waiting):
        if waiting.state != "queued":
            return
        if self._timeline.now >= waiting.expires_at:
            self._leave_queue(waiting, "gone", "expires")
        elif self._has_room(waiting):
            self._leave_queue(waiting, "started", "starts")
        else:
            self._timeline.after(SCHEDULING_S, lambda: self._schedule(waiting))

    def _has_room(self, waiting):
        """A quota that is short only keeps a request waiting."""
        runs_dry = waiting.machine.market == "spot" or self._flex_runs_dry
        is_dry = runs_dry and waiting.machine.pool in self.dry
        return not is_dry and len(self.existing()) < self.quota

    def _leave_queue(self, waiting, state, what):
        machine, lag_s = waiting.machine, self._random.uniform(0, self._lag_s)
        self._count(f"a request {what}", f"the request for {machine.instance} {what}")
        waiting.state, waiting.listed_until = state, self._timeline.now + lag_s
        if state == "started":
            vm = self._start(machine.pool, waiting.request)
            vm.listed_from, vm.was_queued = waiting.listed_from, True
        for delay_s in (lag_s, self.listing_lag_s + self._lag_s):
            self._timeline.after(delay_s, lambda: self._world.nudge("listing", self.poll_s))

    def _start(self, pool, request):
        vm, faults = super()._start(pool, request), self._world.faults
        self._limit_run(vm, request["run_s"])
        may_twin = not self.traits.has_launch_tokens and faults.active and not faults.market_only
        if may_twin and self._random.random() < 0.15:
            self._make_twin(vm, request)
        return vm

    def _make_twin(self, first, request):
        """As when something on the way sends the request again."""
        self._count("twins", f"created a second machine for {first.instance}")
        place = first.instance, first.job, first.pool, first.market
        twin = Vm(*place, f"{first.cloud_id}-twin", self._timeline.now)
        twin.listed_from = first.listed_from
        self.twins.append(twin)
        self._install(twin, request)
        self._limit_run(twin, request["run_s"])
        ends = [self._world.troubles.begin(first.instance)]
        for vm in (first, twin):
            vm.troubled, vm.on_end = True, lambda: ends and ends.pop()(self.listing_lag_s)

    def _limit_run(self, vm, run_s):
        def end():
            if vm.state == "alive":
                self._world.checks.run_ends(vm)
                self.end(vm, "its run is over")

        def near_the_end():
            vm.troubled = True
            self._world.faults.counts["runs near their end"] += vm.state == "alive"

        if vm.market == "flex":
            vm.ends_at = vm.launched_at + run_s
            # A gang's nodes leave together, and a daemon's clock may be ahead.
            self._timeline.at(vm.ends_at - run_s / 2 - 30, near_the_end)
            self._timeline.at(vm.ends_at, end)

    def _count(self, what, story):
        self._world.faults.counts[what] += 1
        self._timeline.say("cloud", story)
