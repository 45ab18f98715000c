"""A cloud that keeps the provider contract, as badly as the contract allows."""

import math
import re
from itertools import pairwise

from providers import base
from tests.faults.agent import LONGEST_BOOT_S, Agent
from workers.storage.protocol import Notice

NAME = "sim"
LISTING_LAG_S = 60
LONGEST_LAG_S = 30  # the rest of what the provider declares covers the daemons' clocks
LONGEST_SHUTDOWN_S = 30
POOLS = (
    base.Pool(NAME, "east", "east-a", "gpu"),
    base.Pool(NAME, "east", "east-b", "gpu"),
    base.Pool(NAME, "west", "west-a", "gpu"),
)
ON_DEMAND_PRICE = 36.0  # a cent a second
FLEX_PRICE = 20.0
FIXED_PRICES = {"flex": FLEX_PRICE, "on-demand": ON_DEMAND_PRICE}


class Vm:
    def __init__(self, instance, job, pool, market, cloud_id, now):
        self.instance, self.job, self.pool, self.market = instance, job, pool, market
        self.cloud_id, self.version = cloud_id, 1
        self.launched_at = self.listed_from = now
        self.listed_alive_until = math.inf
        self.state = "alive"
        self.evicted = self.unreachable = False
        self.ended_at = self.ends_at = None
        self.was_queued = self.may_have_twin = False
        self.stop_asked_at = self.billed_until = math.inf
        self.reclaimed = False  # evicted before we ended it, which may make it free
        self.agent = None
        self.on_end = lambda: None
        self.troubled = False  # something was done to it that excuses giving up on it


class Cloud(base.Provider):
    name = NAME
    listing_lag_s = LISTING_LAG_S
    longest_run_s = 0  # of a flex machine, where those are sold

    def __init__(self, world):
        self._world, self._timeline, self._random = world, world.timeline, world.random
        random = world.random
        self.pools = POOLS[: random.choice((1, 2, 2, 3))]
        self.prices = {pool: random.uniform(8, 14) for pool in self.pools}
        self.price_changes = {pool: [(-math.inf, price)] for pool, price in self.prices.items()}
        self.notice_s = random.choice((30, 120))
        self.billing = base.Billing(minimum_s=60, waived_s=random.choice((0, 0, 3600)))
        self._lag_s = random.choice((0, 5, LONGEST_LAG_S))
        self._lists_the_gone = random.random() < 0.5
        self._gives_reasons = random.random() < 0.5
        self._left_state = random.choice(("gone", "gone", "stopped"))
        self._has_events = random.random() < 0.4
        self.vms = {}
        self.twins = []  # machines whose instance id another holds in `vms`
        self.dry = set()  # pools with no spot
        self.quota = math.inf
        self.failing = set()  # "launch", "list", "terminate", "self-removal", "offers"
        self._events = []

    @classmethod
    def open(cls, settings, deployment):
        raise NotImplementedError

    def checks(self):
        return []

    def regions(self):
        return list(dict.fromkeys(pool.region for pool in self.pools))

    def offers(self, region, needs):
        self._may_fail("offers")
        return [
            base.Offer(
                pool=pool,
                spot_price=self.prices[pool],
                on_demand_price=ON_DEMAND_PRICE,
                priced_at=self._timeline.now,
                notice_s=self.notice_s,
                boot_s=LONGEST_BOOT_S,
                billing=self.billing,
            )
            for pool in self.pools
            if pool.region == region
        ]

    def guest(self, pool, instance):
        return base.Guest(cloud=NAME, metadata_url="")

    def plan(self, order):
        version = re.search(r'"version":(\d+)', order.boot_script)
        asked = {"instance": order.instance, "job": order.job, "market": order.market}
        return asked | {"version": int(version[1]) if version else 1}

    def launch(self, pool, request, job_key):
        self._world.checks.launching(request["job"], request["instance"])
        if "launch" in self.failing:
            # All of these come before the cloud has looked at the token.
            error = self._random.choice((base.Throttled, base.OutcomeUnknown, base.Misconfigured))
            raise error("the API is having a bad day")
        if vm := self.vms.get(request["instance"]):
            return self._describe(vm, "alive")
        return self._admit(pool, request)

    def _admit(self, pool, request):
        if request["market"] == "spot" and pool in self.dry:
            raise base.NoCapacity("none left")
        if len(self.existing()) >= self.quota:
            raise base.QuotaExceeded("at the limit", "provider")
        return self._describe(self._start(pool, request), "alive")

    def _start(self, pool, request):
        vm = self.create(request["instance"], request["job"], pool, request["market"])
        self._install(vm, request)
        self._world.checks.created(vm)
        return vm

    def _install(self, vm, request):
        vm.version, vm.may_have_twin = request["version"], request.get("may_have_twin", False)
        vm.agent = Agent(self._world, vm)

    def machines(self, region):
        self._may_fail("list")
        now, machines = self._timeline.now, []
        for vm in self.with_twins():
            state = "alive" if now < vm.listed_alive_until else vm.state
            shown = vm.listed_from <= now and (state != "gone" or self._lists_the_gone)
            if shown and vm.pool.region == region:
                machines.append(self._describe(vm, state))
        return machines

    def terminate(self, pool, instance, *, abrupt=False):
        self._may_fail("terminate")
        vms = [vm for vm in self.with_twins() if vm.instance == instance and vm.state != "gone"]
        gone = [self._terminate(vm, abrupt) for vm in vms]
        return bool(gone) and all(gone)

    def _terminate(self, vm, abrupt):
        if self._timeline.now < vm.listed_from:
            return False
        self._world.checks.terminating(vm)
        if vm.unreachable:
            return False
        vm.stop_asked_at = min(vm.stop_asked_at, self._timeline.now)
        if abrupt or vm.state == "stopped" or self._random.random() < 0.5:
            self.end(vm, "terminated")
            return True
        self.shut_down(vm, "terminated")
        return False

    def event_regions(self):
        return self.regions()[:1] if self._has_events else []

    def events(self, region):
        while self._events:
            yield self._events[0]
            del self._events[:1]

    def existing(self):
        return [vm for vm in self.vms.values() if vm.state != "gone"]

    def with_twins(self):
        return [*self.vms.values(), *self.twins]

    def put_first(self, vm):
        """Of two with one id, faults and checks follow the one that has claimed it."""
        if vm in self.twins:
            self.twins[self.twins.index(vm)], self.vms[vm.instance] = self.vms[vm.instance], vm

    def queued(self):
        return []

    def running(self):
        return [vm for vm in self.vms.values() if vm.state == "alive"]

    def set_price(self, pool, price):
        self.prices[pool] = price
        self.price_changes[pool].append((self._timeline.now, price))
        self._timeline.say("cloud", f"{pool.zone} now costs {price:.2f}")

    def bill(self, vm, until, rise_counts_from=lambda moment: moment):
        """Dollars for the machine as they stood at that time."""
        start, end = vm.launched_at, min(until, vm.billed_until)
        waived = vm.reclaimed and until >= vm.billed_until and end - start < self.billing.waived_s
        if until < start or waived:
            return 0
        end = max(end, start + self.billing.minimum_s)
        if vm.market in FIXED_PRICES:
            return (end - start) * FIXED_PRICES[vm.market] / 3600
        changes = self.price_changes[vm.pool]
        lapses = [*(rise_counts_from(at) for at, _ in changes[1:]), math.inf]
        quotes = [(at, lapse, price) for (at, price), lapse in zip(changes, lapses, strict=True)]
        edges = sorted({min(max(moment, start), end) for quote in quotes for moment in quote[:2]})
        return sum(
            (right - left) * min(price for at, lapse, price in quotes if at <= left < lapse) / 3600
            for left, right in pairwise(edges)
        )

    def create(self, instance, job, pool, market):
        now = self._timeline.now
        vm = self.vms[instance] = Vm(instance, job, pool, market, f"i-{len(self.vms)}", now)
        vm.listed_from += self._random.uniform(0, self._lag_s)
        self._timeline.say("cloud", f"created {instance} in {pool.zone} ({market})")
        return vm

    def evict(self, vm, with_notice):
        vm.troubled = vm.evicted = True
        if not with_notice:
            self.end(vm, "evicted without notice")
            return
        deadline = self._timeline.now + self.notice_s
        self._timeline.say("cloud", f"{vm.instance} has {self.notice_s} s of notice")
        self.announce(base.CloudEvent(cloud_id=vm.cloud_id, kind="eviction", deadline=deadline))
        vm.agent.hear(Notice(kind="eviction", seen_at=vm.agent.clock(), deadline=deadline))
        self._timeline.at(deadline, lambda: self.end(vm, "evicted"))

    def advise(self, vm):
        self._timeline.say("cloud", f"{vm.instance} is advised to move")
        self.announce(base.CloudEvent(cloud_id=vm.cloud_id, kind="rebalance"))
        vm.agent.hear(Notice(kind="rebalance", seen_at=vm.agent.clock()))

    def shut_down(self, vm, why):
        if vm.agent:
            vm.agent.hear_shutdown()
        self._timeline.after(self._random.uniform(5, LONGEST_SHUTDOWN_S), lambda: self.end(vm, why))

    def remove_from_inside(self, vm):
        if "self-removal" not in self.failing:
            vm.stop_asked_at = min(vm.stop_asked_at, self._timeline.now)
            self.end(vm, "removed by its agent", self._left_state)

    def end(self, vm, why, state="gone"):
        if vm.state in ("gone", state):
            return
        self._timeline.say("cloud", f"{vm.instance} is {state}: {why}")
        now, lag_s = self._timeline.now, self._random.uniform(0, self._lag_s)
        vm.state, vm.ended_at = state, now
        vm.listed_alive_until = min(vm.listed_alive_until, now + lag_s)
        vm.reclaimed |= vm.evicted and vm.stop_asked_at == math.inf
        vm.billed_until, vm.stop_asked_at = min(vm.billed_until, now), min(vm.stop_asked_at, now)
        vm.on_end()
        if vm.agent:
            vm.agent.die()
            self._world.checks.machine_ended(vm)
        self.announce(base.CloudEvent(cloud_id=vm.cloud_id, kind="ended"))
        for delay_s in (lag_s, max(vm.launched_at + LISTING_LAG_S + LONGEST_LAG_S - now, lag_s)):
            self._timeline.after(delay_s, lambda: self._world.nudge("listing", self.poll_s))

    def announce(self, event):
        """Never, once or twice, and in any order."""

        def arrive():
            self._events.append(event)
            self._world.nudge("events", 0.1)

        for _ in range(self._random.choice((0, 1, 1, 2)) * self._has_events):
            self._timeline.after(
                self._random.choice((1, 1, 20, 200)) * self._random.random(), arrive
            )

    def _may_fail(self, what):
        if what in self.failing:
            raise base.OutcomeUnknown(f"{what} is down")

    def _describe(self, vm, state):
        over = state != "alive" and self._gives_reasons
        return base.Machine(
            instance=vm.instance,
            job=vm.job,
            pool=vm.pool,
            market=vm.market,
            launched_at=vm.launched_at,
            cloud_id=vm.cloud_id,
            state=state,
            evicted=vm.reclaimed if over else None,
            ended_at=vm.ended_at if over else None,
            ends_at=vm.ends_at,
        )
