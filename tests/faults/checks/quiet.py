"""The controller does not spin, and with nothing happening it does nothing."""

from collections import Counter
from contextlib import contextmanager

from tests.faults.timeline import Violation
from workers.storage import protocol

IDLE_TURNS = 60  # in a row for one job, once there are no faults to excuse them
TURNS_A_PROBE = 2  # for each other job that waits for the pool: as it falls due, and at its answer
RECORD_WRITES = 3000
LAUNCH_CALLS = 1500
ATTEMPTS_A_MINUTE = 8
MACHINES_AT_ONCE = 60


class Quiet:
    def __init__(self, world):
        self._world = world
        self._idle_turns = Counter()

    def reconciling(self, job):
        if not self._world.faults.active:
            self._idle_turns[job] += 1
            if self._idle_turns[job] > IDLE_TURNS:
                raise Violation(f"spinning: {job} keeps waking with nothing to do")

    def launching(self, job):
        """A probe is work, though it writes no record."""
        self._idle_turns[job] = 0
        self._idle_turns -= Counter(dict.fromkeys(self._idle_turns, TURNS_A_PROBE))
        if self._world.checks.launch_calls > LAUNCH_CALLS:
            raise Violation(f"spinning: {job} keeps calling the cloud")

    def recorded(self, job):
        self._idle_turns[job.id] = 0
        if len(job.instances) > MACHINES_AT_ONCE:
            raise Violation(f"spinning: {job.id} asks for one machine after another")
        recent = job.past_attempts[-ATTEMPTS_A_MINUTE:]
        if len(recent) == ATTEMPTS_A_MINUTE and recent[-1].assigned_at < recent[0].assigned_at + 60:
            raise Violation(f"spinning: {job.id} starts one attempt after another")
        if self._world.checks.record_writes > RECORD_WRITES:
            raise Violation(f"spinning: the record of {job.id} keeps changing")

    @contextmanager
    def expecting(self, records):
        # A failed job's page lapses after a day, which takes one write.
        allowed = {job: r.revision + bool(r.job.conditions) for job, r in records.items()}
        yield
        held = self._world.redis.contents
        for job, record in records.items():
            if record.revision > allowed[job]:
                raise Violation(f"not quiet: the record of {job} changed for no reason")
            if job not in held.records or held.records[job].revision != record.revision:
                raise Violation(f"not quiet: Redis is behind the bucket for {job}")
        waiting = [*held.due, *(job for job, queue in held.queues.items() if queue)]
        for prefix in (protocol.INBOX, protocol.HEARTBEATS):
            waiting += [entry.key for entry in self._world.bucket.list(prefix)]
        # A claim outlives its machine by a week, in case a twin is slow to boot.
        if waiting := [key for key in waiting if not key.endswith(".claim")]:
            raise Violation(f"not quiet: still waiting: {waiting}")
