"""New code that was acknowledged is what runs, and an attempt runs the version that it records."""

from contextlib import contextmanager

from tests.faults.timeline import Violation


class Versions:
    def __init__(self, world, records):
        self._world, self._records = world, records
        self._promised = {}  # job -> the last attempt before, and the least version after it

    @contextmanager
    def revising(self, jobs, code):
        """A job may end, or be resumed by someone else, before the request reaches it."""
        before = {job: self._records[job].job for job in jobs}
        yield
        for name, old in before.items():
            job = self._records[name].job
            tasks = [self._world.task(name, n) for n in range(old.version + 1, job.version + 1)]
            new = [n for n, task in enumerate(tasks, old.version + 1) if task.envs["CODE"] == code]
            if new:
                self._promised[name] = job.attempt_count, new[0]
            elif not (job.outcome or job.removed or job.version > old.version):
                raise Violation(f"update lost: it was acknowledged, and {name} has no new version")

    def running(self, vm, number):
        job = self._records[vm.job].job
        recorded = next((a.version for a in job.attempts if a.number == number), vm.version)
        last, least = self._promised.get(job.id, (number, 0))
        if vm.version != recorded or (number > last and vm.version < least):
            raise Violation(f"old code: attempt {number} of {job.id} runs version {vm.version}")
