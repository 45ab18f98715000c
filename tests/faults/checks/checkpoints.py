"""No committed checkpoint is lost, and no superseded attempt displaces a newer one."""

import math

from tests.faults import storing
from tests.faults.timeline import Violation
from workers.storage.checkpoints.errors import RestoreFailed
from workers.storage.checkpoints.records import NO_CHECKPOINT, Serial
from workers.storage.checkpoints.store import CheckpointStore


class Checkpoints:
    def __init__(self, world, records):
        self._world, self._records = world, records
        self._started = {}  # job -> the newest attempt that has begun to train
        self._head = {}  # job -> what that attempt has committed, or else what it resumed from
        self._rewinds = {}

    def recorded(self, job):
        """Once the user has gone back, no earlier attempt can add to what the job builds on."""
        if job.rewind and job.rewind != self._rewinds.get(job.id):
            self._rewinds[job.id] = job.rewind
            self._started[job.id] = job.rewind.first_attempt - 0.5
            self._head[job.id] = Serial(*job.rewind.to)

    def _is_before_rewind(self, job, attempt):
        return job in self._rewinds and attempt < self._rewinds[job].first_attempt

    def started(self, job, attempt, base):
        self._world.timeline.say(job, f"attempt {attempt} trains from {tuple(base)}")
        if attempt > self._started.get(job, 0):
            self._started[job], self._head[job] = attempt, base
            self._demand_head(job)

    def committed(self, job, serial):
        self._world.timeline.say(job, f"checkpoint {tuple(serial)} is committed")
        if serial.attempt == self._started[job]:
            self._head[job] = serial
        else:
            self._demand_head(job)

    def _demand_head(self, job):
        """Where attempts overlap, without waiting for a restore that may never come."""
        if self._is_before_rewind(job, self._started[job]):
            return
        newest = max(CheckpointStore(self._world.bucket, job).history().current, default=None)
        if newest and newest > self._head[job] and not self._records[job].job.removed:
            raise Violation(f"superseded attempt won: {tuple(newest)} is the newest of {job}")

    def restore(self, job, instance, rewind, attempt=math.inf):
        if self._is_before_rewind(job, attempt):
            return storing.restore(self._world.bucket, job, instance, rewind)
        head = self._head.get(job, NO_CHECKPOINT)
        try:
            fetched = storing.restore(self._world.bucket, job, instance, rewind)
        except RestoreFailed as error:
            if self._records[job].job.removed:
                raise
            raise Violation(f"checkpoint lost: {job} had {tuple(head)}, but {error}") from None
        serial = fetched.serial if fetched else NO_CHECKPOINT
        if serial != head and not self._records[job].job.removed:
            displaced = serial > head or 0 < serial.attempt < head.attempt
            what = "superseded attempt won" if displaced else "checkpoint lost"
            raise Violation(f"{what}: {job} restores {tuple(serial)}, not {tuple(head)}")
        return fetched

    def finished(self):
        for job in self._head:
            if not self._records[job].job.removed:
                self.restore(job, "checker", self._rewinds.get(job))
