"""No launch passes a limit, by the cloud's own count, and none comes before the job's parents."""

import math

from tests.faults.timeline import Violation


class Limits:
    def __init__(self, world, records):
        self._world, self._records = world, records
        self._prices = {}  # the lowest that each instance has had in a record
        self._strays = set()  # made by a launch that landed after its job had given it up
        self._succeeded = set()  # at any time, since a parent may be resumed
        self._end_hold = {}

    def recorded(self, before, job):
        for instance in job.instances:
            self._prices[instance.id] = min(instance.price, self._prices.get(instance.id, math.inf))
        if job.outcome == "succeeded":
            self._succeeded.add(job.id)
        if before and job.launch_count > before.launch_count:
            self._check_parents(job)
        # Only a limit or a quota that the admission names excuses missing a deadline.
        if job.id in self._end_hold and not job.permit.why:
            self._end_hold.pop(job.id)()
        elif job.id not in self._end_hold and job.permit.why and not job.awaits_parents:
            self._end_hold[job.id] = self._world.troubles.begin(job.id)

    def created(self, vm):
        job = self._records[vm.job].job
        instance = job.instance(vm.instance)
        if instance is None or instance.released:
            self._strays.add(vm.instance)
            if vm.instance not in self._prices and self._world.limits:
                raise Violation(f"over the limit: {vm.instance} was in no record to be counted")
            return
        everyones = [
            other
            for other in self._world.cloud.existing()
            if other.instance in self._prices and other.instance not in self._strays
        ]
        owners = [other for other in everyones if self._records[other.job].job.owner == job.owner]
        limits = self._world.config.limits
        for limit, vms in ((limits.total, everyones), (limits.each_user, owners)):
            hourly = sum(self._prices[other.instance] for other in vms if other.state == "alive")
            if len(vms) > (limit.machines or math.inf) or hourly > (limit.hourly_cost or math.inf):
                names = [other.instance for other in vms]
                raise Violation(f"over the limit: {names} cost ${hourly:.2f} an hour, of {limit}")

    def stopped_short(self, job):
        """Whether a parent has ended without success, so that only a person can help."""
        return any(parent.outcome in ("failed", "cancelled") for parent in self._parents(job))

    def _check_parents(self, job):
        for parent in self._parents(job):
            if parent.id not in self._succeeded:
                raise Violation(f"ran before its parent: {job.id} did not wait for {parent.id}")

    def _parents(self, job):
        jobs = (record.job for record in self._records.values())
        return [other for other in jobs if {other.id, other.spec.group} & set(job.spec.after)]
