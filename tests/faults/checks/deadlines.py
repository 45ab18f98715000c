"""A job finishes by its deadline. Evictions and droughts are no excuse for being late."""

import math

from tests.faults.agent import LONGEST_BOOT_S
from tests.faults.timeline import Violation
from tests.faults.troubles import CONTROLLER, LAUNCHES, LISTINGS, WORKERS

HEARING_S = 10  # for all the reports and orders of one start to get through


class Deadlines:
    def __init__(self, world, spending):
        self._world, self._spending = world, spending
        self._free_since = {}  # when each job was last submitted, admitted, resumed or updated
        self._least_budget = {}  # since then

    def recorded(self, before, job):
        if job.spec.deadline_at is None:
            return
        waited = not before or not before.admitted or before.awaits_parents or before.outcome
        if waited or before.version != job.version:
            self._free_since[job.id] = self._world.timeline.now
            self._least_budget[job.id] = math.inf
        if job.spec.budget is not None:
            self._least_budget[job.id] = min(self._least_budget[job.id], job.spec.budget)
        if job.outcome == "succeeded" and not before.outcome:
            self._check(job)

    def _check(self, job):
        world, workload = self._world, self._world.workloads[job.id]
        since = self._free_since[job.id]
        start_s = LONGEST_BOOT_S + workload.restore_s + HEARING_S
        whole_s = start_s + workload.work_s
        if not self._spending.covers_on_demand(job, self._least_budget[job.id], whole_s):
            return
        runs = [run for (name, _), run in world.trainings.items() if name == job.id]
        finished_at = world.trainings[job.id, job.past_attempts[-1].number].halted_at
        due_at = max(job.spec.deadline_at, since + whole_s) + 2 * world.faults.max_daemon_skew_s
        machines = [vm.instance for vm in world.cloud.vms.values() if vm.job == job.id]
        hindered = {CONTROLLER, LAUNCHES, LISTINGS, WORKERS, job.id, *machines}
        stretches = world.troubles.stretches(hindered, since, finished_at)
        excused_s = sum(end - start for start, end in stretches)
        if stretches:
            # A fault may spoil the plan, and so be to blame for every restart that follows it.
            later = [run for run in runs[:-1] if run.is_cut_short_after(stretches[0][0])]
            excused_s += sum(run.lost_s() + start_s + workload.save_s for run in later)
            excused_s += runs[-1].lost_s()
        if finished_at > due_at + excused_s:
            raise Violation(
                f"late: {job.id} by {finished_at - due_at:.0f}s, of which faults "
                f"explain {excused_s:.0f}s"
            )
