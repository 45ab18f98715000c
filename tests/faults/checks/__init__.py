"""The promises. Each checker compares what truly happened with what the bucket records."""

from contextlib import contextmanager

from supervisor.daemon.state.records import JobRecord
from tests.faults.checks.checkpoints import Checkpoints
from tests.faults.checks.deadlines import Deadlines
from tests.faults.checks.limits import Limits
from tests.faults.checks.machines import Machines
from tests.faults.checks.outcomes import Outcomes
from tests.faults.checks.pages import Pages
from tests.faults.checks.quiet import Quiet
from tests.faults.checks.requests import Requests
from tests.faults.checks.spending import Spending
from tests.faults.checks.versions import Versions
from workers.storage import protocol


class Checks:
    def __init__(self, world):
        self._world = world
        self.records = {}  # the newest of each job
        self.record_writes = self.launch_calls = 0
        self._checkpoints = checkpoints = Checkpoints(world, self.records)
        self._machines = machines = Machines(world, self.records)
        self._spending = spending = Spending(world, self.records)
        self._deadlines = Deadlines(world, spending)
        self._outcomes = outcomes = Outcomes(world, self.records, spending)
        self._pages = pages = Pages(world, self.records)
        self._quiet = quiet = Quiet(world)
        self._limits = limits = Limits(world, self.records)
        self._versions = versions = Versions(world, self.records)
        self._requests = requests = Requests(world, self.records)

        self.restore, self.started = checkpoints.restore, checkpoints.started
        self.committed = checkpoints.committed
        self.terminating = machines.terminating
        self.outage = machines.outage
        self.cancelling, self.resuming = outcomes.cancelling, outcomes.resuming
        self.reported = outcomes.reported
        self.machine_ended = spending.machine_ended
        self.expecting_pages, self.bucket_is_out = pages.expecting, pages.bucket_is_out
        self.reconciling = quiet.reconciling
        self.created = limits.created
        self.revising = versions.revising
        self.withdrawing, self.run_ends = requests.withdrawing, requests.run_ends

    def running(self, vm, number):
        self._requests.running(vm)
        self._versions.running(vm, number)

    def launching(self, job, instance):
        self.launch_calls += 1
        self._machines.launching(job, instance)
        self._requests.launching(instance)
        self._quiet.launching(job)

    def recorded(self, data):
        record = protocol.decode(data, JobRecord)
        job, before = record.job, self.records.get(record.job.id)
        self.record_writes += 1
        if before and record.revision <= before.revision:
            self._world.timeline.say(job.id, f"revision {record.revision} is written again")
            return
        for event in record.events:
            self._world.timeline.say(event.instance or job.id, f"[{event.kind}] {event.message}")
        self.records[job.id] = record
        self._quiet.recorded(job)
        self._limits.recorded(before and before.job, job)
        self._requests.recorded(job)
        self._checkpoints.recorded(job)
        self._spending.recorded(before and before.job, job)
        if before:
            self._outcomes.changed(before.job, job)
            self._machines.changed(before.job, job)
            self._pages.changed(before.job, job)
        else:
            self._outcomes.born(job)
        self._deadlines.recorded(before and before.job, job)

    def orphans(self):
        """The jobs that wait for a parent that has stopped short."""
        waiting = [job for job in self._outcomes.unfinished() if job.awaits_parents]
        return [job for job in waiting if self._limits.stopped_short(job)]

    def is_all_over(self):
        return not self._outcomes.unfinished() and not self._machines.left()

    def demand_progress(self):
        self._outcomes.demand_progress()
        self._machines.demand_none_left()

    def settled(self):
        self._machines.demand_none_left()
        self._pages.settled()

    @contextmanager
    def expecting_quiet(self):
        with self._quiet.expecting(self.records):
            yield

    def finished(self):
        self._checkpoints.finished()
        self._pages.finished()
