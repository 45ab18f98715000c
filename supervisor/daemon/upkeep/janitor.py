"""Keeps the bucket from growing: old checkpoints, revisions, launch requests and junk."""

from collections.abc import Callable
from functools import partial
from heapq import nsmallest
from typing import Protocol

import structlog

from supervisor.core.state import Job
from supervisor.daemon.batches import Mapper
from supervisor.daemon.fleet.catalog import OFFERS_PREFIX
from supervisor.daemon.fleet.pool_stats import PoolStatsStore
from supervisor.daemon.reconcile.launch_requests import launches_prefix
from supervisor.daemon.sources.inbox import JUNK_PREFIX
from supervisor.daemon.state.mirror import Mirror
from supervisor.daemon.state.records import REVISIONS_STAY_S, JobRecord, Records
from supervisor.files.config import Config
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError
from workers.storage.checkpoints.records import NO_CHECKPOINT, Serial
from workers.storage.checkpoints.retention import prune
from workers.storage.logs import logs_prefix
from workers.storage.metrics import metrics_prefix
from workers.storage.visits import visits_prefix

JUNK_STAYS_S = 7 * 86400
SNAPSHOT_EVERY_S = 60
SWEEP_EVERY_S = 3600
JOBS_A_TICK = 20
COPIES_EVERY_S = 60
REPLICAS_EVERY_S = 86400

log = structlog.get_logger()


class Parts(Protocol):
    bucket: Bucket
    clock: Callable[[], float]
    config: Config
    map: Mapper
    mirror: Mirror
    pools: PoolStatsStore
    records: Records


def delete_job_data(bucket: Bucket, job: str) -> None:
    bucket.delete([entry.key for entry in bucket.list(protocol.job_prefix(job))])


def delete_cache(bucket: Bucket, owner: str) -> None:
    """Of a job or a group."""
    bucket.delete([entry.key for entry in bucket.list(protocol.cache_prefix(owner))])


class Janitor:
    """Visits only jobs that have changed. A new leader visits each once, a few at a time."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._grace_s = parts.config.timing.prune_grace.total_seconds()
        # A running job replaces its copy of the outputs without a word to the controller.
        self._revisit_s = max(self._grace_s, COPIES_EVERY_S)
        self._seen: dict[str, JobRecord] = {}
        self._prune_at: dict[str, float] = {}
        self._compact_at: dict[str, float] = {}
        self._snapshot_at = self._sweep_at = 0.0

    def tick(self) -> None:
        parts = self._parts
        now = parts.clock()
        records = parts.mirror.current()
        self._note_changes(records, now)
        for chores, do in ((self._prune_at, self._prune), (self._compact_at, self._compact)):
            due = nsmallest(JOBS_A_TICK, ((at, job) for job, at in chores.items() if at <= now))
            for _, job in due:
                del chores[job]
            visits = [records[job] for _, job in due if job in records]
            outcomes = parts.map(partial(_attempt, do, now), visits)
            for record, again_in_s in zip(visits, outcomes, strict=True):
                if again_in_s is not None:
                    chores[record.job.id] = now + again_in_s
        if now >= self._snapshot_at:
            self._snapshot_at = now + SNAPSHOT_EVERY_S
            parts.pools.store_snapshot()
        if now >= self._sweep_at:
            self._sweep_at = now + SWEEP_EVERY_S
            # Prices in use are stored afresh every few minutes.
            junk = parts.bucket.list(JUNK_PREFIX) + parts.bucket.list(OFFERS_PREFIX)
            parts.bucket.delete([e.key for e in junk if now - e.modified_at > JUNK_STAYS_S])

    def _note_changes(self, records: dict[str, JobRecord], now: float) -> None:
        if records is self._seen:
            return
        for job, record in records.items():
            before = self._seen.get(job)
            if before and before.revision == record.revision:
                continue
            compact_at = now + REVISIONS_STAY_S
            self._compact_at[job] = min(self._compact_at.get(job, compact_at), compact_at)
            if _may_have_data(record) and (not before or _retention(before) != _retention(record)):
                self._prune_at[job] = min(self._prune_at.get(job, now), now)
            elif record.job.attempt:
                self._prune_at.setdefault(job, now + self._revisit_s)
        self._seen = records

    def _prune(self, record: JobRecord, now: float) -> float | None:
        job, bucket = record.job, self._parts.bucket
        if job.removed:
            delete_job_data(bucket, job.id)
            return None
        live = {instance.id for instance in job.instances}
        more = prune(bucket, job.id, record.profile.keep, live, now, self._grace_s, _floor(job))
        if more:
            return max(self._grace_s, 1)
        return self._revisit_s if job.attempt else None

    def _compact(self, record: JobRecord, now: float) -> float | None:
        job, bucket = record.job, self._parts.bucket
        # The requests that made a machine stay, as evidence of what was asked for.
        made = {instance.id for instance in job.instances} | {bill.instance for bill in job.bills}
        prefix = launches_prefix(job.id)
        bucket.delete(
            [
                entry.key
                for entry in bucket.list(prefix)
                if entry.key.removeprefix(prefix).removesuffix(".json") not in made
                and now - entry.modified_at > REVISIONS_STAY_S
            ]
        )
        more = self._parts.records.compact(job.id, now - REVISIONS_STAY_S)
        if job.replica and job.outcome is None:
            self._forget_old_replicas(job, now)
            return REVISIONS_STAY_S if more else REPLICAS_EVERY_S
        return REVISIONS_STAY_S if more else None

    def _forget_old_replicas(self, job: Job, now: float) -> None:
        """A service never ends by itself, so what its machines leave behind must go as it ages."""
        bucket, keep_s = self._parts.bucket, self._parts.config.timing.keep_history.total_seconds()
        in_use = tuple(f"{visits_prefix(job.id)}{instance.id}/" for instance in job.instances)
        bucket.delete(
            [
                entry.key
                for prefix in (logs_prefix(job.id), metrics_prefix(job.id), visits_prefix(job.id))
                for entry in bucket.list(prefix)
                if now - entry.modified_at > keep_s and not entry.key.startswith(in_use)
            ]
        )


def _attempt(
    chore: Callable[[JobRecord, float], float | None], now: float, record: JobRecord
) -> float | None:
    """How soon the chore should be done again, if at all."""
    try:
        return chore(record, now)
    except (BucketError, protocol.BadRecord) as error:
        log.warning("cannot tidy a job's data", job=record.job.id, error=str(error))
        return REVISIONS_STAY_S


def _may_have_data(record: JobRecord) -> bool:
    job = record.job
    # A first upload may have been cut short. While the job lives, its first commit will do.
    cut_short = job.outcome and any(attempt.end != "succeeded" for attempt in job.attempts)
    return bool(job.checkpoint or job.removed or cut_short)


def _floor(job: Job) -> Serial | None:
    """The oldest checkpoint that an attempt may be restoring, or be about to.

    Until the attempt has stored its start, a machine that was given up can still add a newer one.
    """
    newest = job.checkpoint and (job.checkpoint.attempt, job.checkpoint.sequence)
    if job.rewind and job.rewind.to == newest:
        return Serial(*job.rewind.to)
    if not job.instances:
        return None
    starting = job.attempts and job.attempts[-1].running_at is None
    return Serial(*(job.orders.checkpoint if starting else newest) or NO_CHECKPOINT)


def _retention(record: JobRecord) -> object:
    """All that bears on what may be pruned."""
    job = record.job
    return job.checkpoint, _floor(job), job.outcome, job.removed, [i.id for i in job.instances]
