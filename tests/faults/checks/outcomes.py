"""Every job has exactly one outcome, and the right one."""

from collections import Counter, defaultdict
from contextlib import contextmanager

from supervisor.daemon.errors import RequestError
from tests.faults.timeline import Violation


class Requests:
    """Each may take effect once: before it is answered, or at any time if it never is."""

    def __init__(self):
        self.unused, self.under_way, self._used = Counter(), Counter(), Counter()

    @contextmanager
    def asking(self, jobs):
        used, answered = self._used.copy(), False
        self.unused.update(jobs)
        self.under_way.update(jobs)
        try:
            yield
            answered = True
        except RequestError:
            answered = True
            raise
        finally:
            self.under_way.subtract(jobs)
            self.unused.subtract(job for job in jobs if answered and self._used[job] == used[job])

    def take(self, job):
        if self.unused[job] <= 0:
            return False
        self.unused[job] -= 1
        self._used[job] += 1
        return True


class Outcomes:
    def __init__(self, world, records, spending):
        self._world, self._records, self._spending = world, records, spending
        self._cancels, self._resumes = Requests(), Requests()
        self._endings = Counter()
        self._doomed = set()  # their cancel is acknowledged, and they have yet to end
        self._successes = defaultdict(dict)  # job and attempt -> when each machine stored one
        self.resuming = self._resumes.asking

    @contextmanager
    def cancelling(self, jobs):
        """A member that awaits its turn, or its first record, may hear later. It must not start."""
        known = {job: self._records[job].job for job in jobs if job in self._records}
        waiting = [j for j in jobs if j not in known or not (known[j].admitted or known[j].outcome)]
        endings = {j: self._endings[j] for j in jobs if j in waiting or not known[j].outcome}
        self._cancels.unused.update(waiting)
        with self._cancels.asking([job for job in jobs if job not in waiting]):
            yield
        for job, count in endings.items():
            if self._endings[job] == count:
                self._doomed.add(job)
                if job in self._records:
                    self._check_doomed(self._records[job].job)

    def _check_doomed(self, job):
        if job.id in self._doomed and job.admitted and not job.outcome:
            raise Violation(f"cancel lost: it was acknowledged, and {job.id} goes on")
        if job.outcome:
            self._doomed.discard(job.id)

    def reported(self, vm, report):
        if report.exit and report.exit.kind == "succeeded":
            stored = self._successes[vm.job, report.attempt]
            stored.setdefault(vm.instance, self._world.timeline.now)

    def born(self, job):
        self._check_doomed(job)
        if job.outcome:
            self._endings[job.id] += 1
            self._check_outcome(job)

    def changed(self, before, after):
        job = after.id
        self._check_doomed(after)
        ending = after.outcome, after.ended_at
        reopened = before.outcome and ending != (before.outcome, before.ended_at)
        if reopened and not self._resumes.take(job):
            raise Violation(f"two outcomes: {job} was {before.outcome}, and is {after.state}")
        began = (after.attempt_count, after.launch_count) > (
            before.attempt_count,
            before.launch_count,
        )
        if before.outcome and began and not reopened:
            raise Violation(f"run after its end: {job} is {after.outcome}")
        if after.outcome and (reopened or not before.outcome):
            self._endings[job] += 1
            self._check_outcome(after)
        workload = self._world.workloads.get(job)
        if after.failures > (workload.crashes if workload else 0):
            raise Violation(f"false crash: {job} is charged with {after.failures}")
        if after.attempt_count > before.attempt_count and after.past_attempts:
            self._check_restart(after)
        if after.spec.group and after.admitted and not before.admitted:
            self._check_turns(after)

    def _check_restart(self, job):
        last = job.past_attempts[-1]
        stored = self._successes[job.id, last.number]
        if set(stored) != set(last.members) or last.end in ("succeeded", "cancelled", "budget"):
            return
        if last.version < job.version or (job.rewind and last.number < job.rewind.first_attempt):
            return  # the user has since asked for something else
        # A daemon that is held up between deciding and recording cannot know what came between.
        decided_at = self._records[job.id].decided_at - self._world.faults.max_daemon_skew_s
        if max(stored.values()) < decided_at:
            raise Violation(f"run twice: attempt {last.number} of {job.id} had succeeded")

    def _check_outcome(self, job):
        workload = self._world.workloads.get(job.id)
        if job.outcome == "succeeded":
            training = self._world.trainings.get((job.id, job.past_attempts[-1].number))
            justified = training and training.finished
        elif job.outcome == "cancelled":
            # A daemon that is still at a cancel repeats it, should a resume come between.
            justified = self._cancels.take(job.id) or self._cancels.under_way[job.id]
        elif job.failure == "budget_exhausted":
            justified = self._spending.is_exhausted(job)
        else:
            limit = job.spec.max_failures
            justified = workload and max(workload.crashes, workload.setup_failures) > limit
        if not justified:
            raise Violation(f"wrong outcome: {job.id} {job.outcome}: {job.reason}")

    def _members(self, job):
        return [r.job for r in self._records.values() if r.job.spec.group == job.spec.group]

    def _check_turns(self, job):
        group = self._records[job.id].profile.group
        active = [m.id for m in self._members(job) if m.admitted and not m.outcome]
        if len(active) > (group.max_parallel or group.size):
            raise Violation(f"too many at once: {active}")

    def unfinished(self):
        return [record.job for record in self._records.values() if not record.job.outcome]

    def demand_progress(self):
        for record in self._records.values():
            if (group := record.profile.group) and len(self._members(record.job)) < group.size:
                raise Violation(f"half a group: {group.id} lacks some of its members")
        for job in self.unfinished():
            raise Violation(f"no progress: {job.id} is still {job.state}: {job.reason}")
