"""A budget is not passed, by the cloud's own bill, and stops no job while there is money left."""

import math
from collections import Counter, defaultdict

from supervisor.daemon.fleet.catalog import FRESH_S
from tests.faults.cloud import FIXED_PRICES, ON_DEMAND_PRICE
from tests.faults.timeline import Violation
from tests.faults.troubles import CONTROLLER, LISTINGS, TERMINATIONS, WORKERS

CENT = 0.01
PRICES_SEEN_S = FRESH_S + 300  # a quote's life, and the pause between a daemon's looks at its age
KEPT_BACK = 1 / 5  # of a budget at most, for saving and stopping
TOP_UP_S = 30
SMALLEST_TOP_UP = 1 / 20  # of an allowance
SELF_REMOVAL_S = 15  # for an agent's last report, and its call to the cloud


class Spending:
    def __init__(self, world, records):
        self._world, self._records, self._cloud = world, records, world.cloud
        self._allowances = Counter()  # the most that each member of a group has been granted
        self._excused = Counter()  # dollars past its limit, which faults forced on a job
        self._held = defaultdict(dict)  # job -> instance -> [asked for, last seen in the record]
        self._seen_started = set()

    def recorded(self, before, job):
        now = self._world.timeline.now
        if job.spec.group:
            self._allowances[job.id] = max(self._allowances[job.id], job.spec.budget or 0)
        for instance in (*(before.instances if before else ()), *job.instances):
            self._held[job.id].setdefault(instance.id, [instance, now])[1] = now
        self._seen_started.update(instance.id for instance in job.instances if instance.exists)
        self._seen_started.update(bill.instance for bill in job.bills)

    def machine_ended(self, vm):
        job = self._records[vm.job].job
        budget = self._world.operator.budget(job)
        # A resume may give a budget to a job that had none, and counts once it is recorded.
        if budget is None or job.spec.budget is None:
            return
        limit = self._allowances[job.id] if job.spec.group else budget
        now = self._world.timeline.now
        if (bill := self._bill(job.id, now)) > limit + CENT:
            if delay := self._needless_delay(job.id, limit):
                raise Violation(
                    f"overspent: {job.id} is billed ${bill:.2f} of ${limit:.2f}, {delay}"
                )
            self._excused[job.id] = max(self._excused[job.id], bill - limit)
        # A service takes back part of an allowance, and the sum counts only what is left of it.
        left = job.spec.budget
        if job.replica and bill > left + CENT and not self._needless_delay(job.id, left):
            self._excused[job.id] = max(self._excused[job.id], bill - left)
        members = self._members(job)
        if job.spec.group and not any(vm.job in members for vm in self._cloud.running()):
            total = sum(self._bill(member, now) - self._excused[member] for member in members)
            if total > budget + CENT * len(members):
                raise Violation(
                    f"overspent: group {job.spec.group} is billed ${total:.2f} of ${budget:.2f}"
                )

    def _needless_delay(self, job, limit):
        """In stopping a machine of a job that has passed this limit, if no fault forced it."""
        ran_out_at, now = self._moment_of(job, limit + CENT), self._world.timeline.now
        for vm in self._machines(job):
            late_s = min(vm.stop_asked_at, now) - self._stoppable_at(vm, ran_out_at)
            if late_s > 0:
                return f"and {vm.instance} could have been stopped {late_s:.0f}s earlier"
        return None

    def is_exhausted(self, job):
        """Whether what is left might not start and stop the job's machines once more."""
        limit, operator = job.spec.budget, self._world.operator
        granted = job.spec.group or limit in (operator.first_budget(job), operator.budget(job))
        if limit is None or not granted:
            return False
        if self._most_billed(job) + self._cost_of_a_start(job) + CENT < limit * (1 - KEPT_BACK):
            return False
        return not (job.spec.group and self._was_denied_more(job))

    def covers_on_demand(self, job, budget, seconds):
        """Whether the job could buy this much on-demand time on top of all that it has spent."""
        cost = seconds * job.spec.max_nodes * ON_DEMAND_PRICE / 3600
        return self._most_billed(job) + cost < budget * (1 - KEPT_BACK)

    def billed_by_now(self, job):
        """By the cloud, or by what the controller has to assume if that is more."""
        return max(self._most_billed(job), self._bill(job.id, self._world.timeline.now))

    def _was_denied_more(self, job):
        """A member past half of its allowance gets a share of what no other has been granted."""
        world, last = self._world, job.attempts[-1] if job.attempts else None
        stopping = last and last.stop_cause == "budget" and last.stop_asked_at
        asked_at = (stopping or world.timeline.now) - TOP_UP_S - world.faults.max_daemon_skew_s
        troubled = world.troubles.spans({CONTROLLER}, asked_at, world.timeline.now)
        if troubled or self._bill(job.id, asked_at) <= job.spec.budget / 2 + CENT:
            return False
        members = [self._records[member].job for member in self._members(job)]
        held = sum(max(self._allowances[m.id], self._most_billed(m)) for m in members)
        free = (world.operator.first_budget(job) or 0) - held
        return free / len(members) > SMALLEST_TOP_UP * job.spec.budget + CENT

    def _members(self, job):
        return [j for j, r in self._records.items() if r.job.spec.group == job.spec.group]

    def _machines(self, job):
        ours = (vm for vm in self._cloud.vms.values() if vm.job == job and vm.agent)
        return [vm for vm in ours if not self._left_no_trace(vm)]

    def _left_no_trace(self, vm):
        """A request that started, and was withdrawn before a listing or its agent could tell."""
        is_unseen = vm.was_queued and vm.instance not in self._seen_started
        return is_unseen and vm.stop_asked_at < vm.agent.boots_at

    def _bill(self, job, until):
        """The cloud's, but a rise in price counts only once the controller must have seen it."""

        def seen_by(moment):
            return self._world.troubles.calm_after((CONTROLLER, LISTINGS), moment, PRICES_SEEN_S)

        return sum(self._cloud.bill(vm, until, seen_by) for vm in self._machines(job))

    def _moment_of(self, job, dollars):
        early, late = self._machines(job)[0].launched_at - 1, self._world.timeline.now
        while late - early > 0.01:
            middle = (early + late) / 2
            early, late = (early, middle) if self._bill(job, middle) > dollars else (middle, late)
        return late

    def _stoppable_at(self, vm, ran_out_at):
        """The controller stops a machine when the money runs out, and failing that its agent."""
        troubles, clocks_s = self._world.troubles, 2 * self._world.faults.max_daemon_skew_s
        moment = troubles.calm_after((CONTROLLER, TERMINATIONS, vm.instance), ran_out_at + clocks_s)
        by_itself = max(ran_out_at + clocks_s + abs(vm.agent.skew_s), vm.agent.boots_at)
        by_itself += SELF_REMOVAL_S
        hindered = troubles.stretches(
            (WORKERS, TERMINATIONS, vm.instance), vm.launched_at, by_itself
        )
        return min(moment, math.inf if hindered else by_itself)

    def _most_billed(self, job):
        """All that the controller has to assume: from each request until it hears of the end."""
        total, now = 0, self._world.timeline.now + 2 * self._world.faults.max_daemon_skew_s
        lead_s = now - self._world.timeline.now
        for name, (instance, seen_at) in self._held[job.id].items():
            if name in self._cloud.vms or job.instance(name):
                held_s = max(
                    seen_at + lead_s - instance.requested_at, self._cloud.billing.minimum_s
                )
                total += held_s * self._dearest(instance.market) / 3600
        return total

    def _cost_of_a_start(self, job):
        spec = job.spec
        start_s = max(self._cloud.billing.minimum_s, min(job.measures.boot_s, default=0))
        return start_s * spec.max_nodes * max(map(self._dearest, spec.markets)) / 3600

    def _dearest(self, market):
        changes = (change for pool in self._cloud.price_changes.values() for change in pool)
        return max(price for _, price in changes) if market == "spot" else FIXED_PRICES[market]
