"""Load, decide, store, perform. Any number of threads and daemons may do this to one job at once.

Decisions are ordered by the bucket's create-only writes, so daemons share no lock for them and a
cancel never waits for a slow cloud. Only an effect is leased, so that one thread performs it.
A call to a cloud is handed to that region's threads, so no decision waits for one.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
import structlog
from msgspec.structs import replace

from supervisor.core.conditions import Condition
from supervisor.core.effects import Effect, due_effects
from supervisor.core.jobs.lifecycle import Decision, decide
from supervisor.core.limits import Limits
from supervisor.core.machines.pools import View, claims
from supervisor.core.observations import ClockSetBack, Grant, Observation, Revoke
from supervisor.core.spec import MAX_CLOCK_SKEW_S, Timeouts
from supervisor.core.state import Instance, Job, Permit
from supervisor.daemon.errors import DecisionFailed
from supervisor.daemon.fleet.catalog import Catalog
from supervisor.daemon.fleet.cloud_calls import Call, Calls, Rank
from supervisor.daemon.fleet.pool_stats import PoolStatsStore
from supervisor.daemon.reconcile.last_words import last_words
from supervisor.daemon.reconcile.performer import Performer
from supervisor.daemon.state.records import (
    REVISIONS_STAY_S,
    JobRecord,
    Profile,
    Records,
    UnreadableJob,
)
from supervisor.daemon.state.store import REDELIVER_S, Envelope, Store
from workers.storage.bucket import Bucket, BucketError

LEASED_RECHECK_S = 1
CONTENDED_RETRIES = 50
RECHECKS_A_SECOND = 100  # of the jobs that wait for one region's threads

log = structlog.get_logger()
_decode_envelope = msgspec.json.Decoder(Envelope).decode


NewProfile = Callable[[JobRecord], Profile]


class Contended(Exception):
    """Someone else changed the job, or took the pool's probe, first."""


class Decided(NamedTuple):
    record: JobRecord | None  # None for a job that does not exist
    probe: Instance | None = None  # the one effect that is not read off the record


class Reconciler:
    def __init__(
        self,
        *,
        store: Store,
        bucket: Bucket,
        catalog: Catalog,
        pools: PoolStatsStore,
        performer: Performer,
        calls: Calls,
        timing: Timeouts,
        clock: Callable[[], float],
        limits: Limits | None = None,
    ) -> None:
        self._store = store
        self._bucket = bucket
        self._records = Records(bucket)
        self._catalog = catalog
        self._pools = pools
        self._performer = performer
        self._calls = calls
        self._timing = timing
        self._clock = clock
        self._limits = limits
        self._turns: WeakValueDictionary[str, AbstractContextManager[bool]] = WeakValueDictionary()
        self._turns_lock = threading.Lock()

    def create(self, record: JobRecord) -> None:
        job = record.job.id
        self._store.begin_write(job, self._clock() + REDELIVER_S)
        # A taken key is this write after a lost reply, or another submit with the same key.
        if self._records.append(record):
            self._store.save(job, record)
        else:
            self._catch_up(job)
        self._store.wake([job], self._clock())

    def create_waiting(self, record: JobRecord, observations: Sequence[Observation]) -> None:
        """A job that may not start yet is decided as it is recorded, so no worker has to look.

        Others may be creating it too, and whoever fails must try again.
        """
        job, now = record.job.id, self._clock()
        offers, pool_stats = self._catalog.known_offers(record.profile), self._pools.pool_stats()
        view = View(
            offers=offers,
            pool_stats=pool_stats,
            timing=self._timing,
            heard_until=now,
            limits=self._limits,
        )
        decision = decide(record.job, observations, view, now)
        events = (*record.events, *decision.events)
        record = replace(record, job=decision.job, events=events, wake_at=decision.wake_at)
        if self._records.append(record):
            self._store.save(job, record)
            self._store.schedule(job, record.revision, record.wake_at)
        else:
            self.tell(job, *observations)

    def tell(
        self, job: str, *observations: Observation, profile: NewProfile | None = None
    ) -> JobRecord | None:
        """Record a request before it is acknowledged. Its effects are left to the workers.

        What `profile` makes of the newest record is stored in the same write.
        """
        # A request that seems to change nothing writes nothing, so it cannot find a newer revision.
        self._catch_up(job)
        record = self._decide(job, observations, profile).record
        # A large sweep's launches wait their turn, as any new job's do, behind evictions.
        routine = all(
            isinstance(observation, Grant | Revoke | Permit) for observation in observations
        )
        routine = routine and not (record and record.job.has_started)  # it needs a replacement
        self._store.wake([job], self._clock() if routine else 0)
        return record

    def reconcile(self, job: str) -> None:
        # Such a job keeps its queue and stays due, for a daemon that can read it.
        with suppress(UnreadableJob):
            self._follow_up(job, self._decide(job, ()), {})

    def _follow_up(self, job: str, decided: Decided, waits_s: dict[Effect, float]) -> None:
        """Start the effects that are due, but for those in `waits_s`, and set the job's timer."""
        record, probe = decided
        for effect in self._due(record):
            if not effect.instance:  # a write to the bucket, as quick as the decision was
                if performed := self._perform(job, effect):
                    record, probe = performed
                else:
                    waits_s[effect] = LEASED_RECHECK_S
        calls = []
        for effect in self._due(record):
            if record and effect not in waits_s and (at := record.job.instance(effect.instance)):
                calls.append(call := self._as_call(record.job, at, effect))
                # The job is looked at again in case this daemon dies with the call in its queue.
                waits_s[effect] = REDELIVER_S + self._calls.backlog(call) / RECHECKS_A_SECOND
        if record and probe and (effect := Effect("launch", probe.id)) not in waits_s:
            calls.append(self._as_call(record.job, probe, effect))
        self._set_timer(job, record, waits_s)
        for call in calls:
            self._calls.submit(call)

    def _due(self, record: JobRecord | None) -> list[Effect]:
        return [] if record is None else due_effects(record.job, self._clock())

    def _as_call(self, job: Job, instance: Instance, effect: Effect) -> Call:
        offer, make = instance.offer, partial(self._call, job.id, effect)
        return Call(job.id, effect, offer.provider, offer.region, _rank(job, effect), make)

    def _call(self, job: str, effect: Effect) -> None:
        try:
            decided = self._perform(job, effect)
        except DecisionFailed:
            raise
        except Exception:
            # Its timer allowed for the calls ahead of it, and they are over.
            self._store.wake([job], self._clock() + REDELIVER_S)
            raise
        if decided:
            self._follow_up(job, decided, {effect: LEASED_RECHECK_S})
        else:
            self._store.wake([job], self._clock() + LEASED_RECHECK_S)

    def _perform(self, job: str, effect: Effect) -> Decided | None:
        """What was decided after the effect. None when it has to wait for someone else."""
        with self._lease(f"{job}/{effect.kind}/{effect.instance}") as held:
            if not held:
                return None
            # Read again under the lease: its last holder may have finished, or a cancel have come.
            with self._turn_at(job):
                opened = self._store.open(job)
                trusted = opened.record and not opened.suspect
                record = opened.record if trusted else self._catch_up(job)
            if record and effect in self._due(record):
                return self._record_result(job, self._performer.perform(record, effect))
            record, probe = decided = self._decide(job, ())
            if record and probe and effect == Effect("launch", probe.id):
                return self._probe(record, probe)
            return decided

    def _probe(self, record: JobRecord, probe: Instance) -> Decided | None:
        """One at a time for each job, and one job on behalf of all for each pool."""
        job, pools = record.job.id, self._pools
        with self._lease(f"{job}/probe") as held:
            needed = claims(pools.pool_stats(), probe.offer, probe.market, probe.requested_at)
            if not held or not all(map(pools.tell, needed)):
                return None
            return self._record_result(job, self._performer.probe(record, probe))

    def _record_result(self, job: str, result: Observation) -> Decided:
        try:
            return self._decide(job, [result])
        except (DecisionFailed, BucketError):
            # Or the next decision would go on without it, and repeat the effect or probe elsewhere.
            self._store.post([(job, Envelope(result))], self._clock())
            raise

    @contextmanager
    def _lease(self, name: str) -> Iterator[bool]:
        held = self._store.acquire(name)
        try:
            yield held
        finally:
            if held:
                self._store.release(name)

    def _set_timer(
        self, job: str, record: JobRecord | None, waits_s: Mapping[Effect, float]
    ) -> None:
        if record is None:
            self._store.schedule(job, 0, None)
            return
        now = self._clock()
        times = [now + waits_s.get(effect, 0) for effect in due_effects(record.job, now)]
        if record.wake_at is not None:
            times.append(record.wake_at)
        self._store.schedule(job, record.revision, min(times, default=None))

    def _decide(
        self, job: str, observations: Sequence[Observation], new_profile: NewProfile | None = None
    ) -> Decided:
        with self._turn_at(job):
            for _ in range(CONTENDED_RETRIES):
                with suppress(Contended):
                    return self._decide_once(job, observations, new_profile)
            return self._decide_once(job, observations, new_profile)

    def _turn_at(self, job: str) -> AbstractContextManager[bool]:
        """Only for speed: this daemon's threads would lose many races against each other."""
        with self._turns_lock:
            return self._turns.setdefault(job, threading.RLock())

    def _decide_once(
        self, job: str, observations: Sequence[Observation], new_profile: NewProfile | None
    ) -> Decided:
        began = self._clock()
        opened = self._store.open(job)
        record = self._catch_up(job) if opened.suspect or not opened.record else opened.record
        envelopes, junk = _sort_out(opened.queued)
        probe = None
        if record is None:
            junk = opened.queued
        else:
            ended = record.job.outcome is not None and not observations
            profile = new_profile(record) if new_profile else record.profile
            view = View(
                offers=() if ended else self._catalog.known_offers(profile),
                pool_stats=self._pools.pool_stats(),
                timing=self._timing,
                heard_until=opened.heard_until,
                limits=self._limits,
            )
            seen = [*observations, *(envelope.observation for envelope in envelopes)]
            now = self._clock()
            if record.decided_at > now + MAX_CLOCK_SKEW_S:
                seen.insert(0, ClockSetBack(by_s=record.decided_at - now))
            else:
                # Clocks differ, and a limit that one daemon saw pass must not come round again.
                now = max(now, record.decided_at)
            decision = self._ask_core(record, seen, view, now, began)
            if unheard := last_words(self._bucket, record.job, decision.job):
                decision = self._ask_core(record, [*unheard, *seen], view, now, began)
            record = self._commit(replace(record, profile=profile, decided_at=now), decision, began)
            probe = decision.probe
        if opened.queued:
            if junk:
                log.warning("set aside events that make no sense", job=job, count=len(junk))
            self._store.acknowledge(job, opened.queued, junk)
            # Only now may the inbox forget: until the record was written, Redis had the one copy.
            self._bucket.delete([e.inbox_key for e in envelopes if e.inbox_key])
        return Decided(record, probe)

    def _ask_core(
        self, record: JobRecord, seen: list[Observation], view: View, now: float, read_at: float
    ) -> Decision:
        try:
            return decide(record.job, seen, view, now)
        except Exception as error:
            raise self._put_off(record, error, read_at) from error

    def _put_off(self, record: JobRecord, error: Exception, read_at: float) -> DecisionFailed:
        """Page through the job's own conditions, which its next good decision replaces."""
        job, now = record.job, self._clock()
        failure = DecisionFailed(job.id, error)
        failing = next((c for c in job.conditions if c.kind == "decision_failing"), None)
        if failing is None:
            failing = Condition(
                kind="decision_failing",
                key=f"decision_failing/{job.spec.group or job.id}",
                subject=job.id,
                name=job.name,
                since=now,
                summary=str(failure),
                checkpoint_at=job.checkpoint.committed_at if job.checkpoint else None,
                help=f"supervisorctl status {job.id}",
            )
            paged = replace(job, conditions=(*job.conditions, failing))
            record = self._commit(record, Decision(paged, [], [], [], wake_at=now), read_at)
            log.error("deciding on a job failed", job=job.id, exc_info=error)
        # Waiting for as long as it has been failing doubles each pause.
        pause_s = min(max(now - failing.since, 1), self._timing.retry_max_s)
        self._store.postpone(job.id, record.revision, now + pause_s)
        return failure

    def _commit(self, record: JobRecord, decision: Decision, read_at: float) -> JobRecord:
        job = record.job.id
        if decision.job == record.job and not decision.events:
            self._share(decision)
            return replace(record, wake_at=decision.wake_at)
        if not all(self._pools.tell(e) for e in decision.pool_events if e.kind == "probing"):
            raise Contended
        record = replace(
            record,
            revision=record.revision + 1,
            job=decision.job,
            events=tuple(decision.events),
            wake_at=decision.wake_at,
        )
        self._store.begin_write(job, self._clock() + REDELIVER_S)
        # A writer this slow may have taken the place of a revision that was compacted meanwhile.
        if not self._records.append(record) or self._clock() - read_at > REVISIONS_STAY_S / 2:
            self._catch_up(job)
            raise Contended
        self._store.save(job, record)
        self._share(decision)
        for event in decision.events:
            log.info(event.message, kind=event.kind, job=job, instance=event.instance)
        return record

    def _share(self, decision: Decision) -> None:
        for pool_event in decision.pool_events:
            if pool_event.kind != "probing":
                self._pools.tell(pool_event)

    def _catch_up(self, job: str) -> JobRecord | None:
        try:
            record = self._records.newest(job) if job.isascii() and job.isalnum() else None
        except UnreadableJob as unreadable:
            self._store.save(job, unreadable)
            raise
        self._store.save(job, record)
        return record


def _rank(job: Job, effect: Effect) -> Rank:
    if effect.kind != "launch":
        return Rank.TERMINATION
    if job.attempt_count or (job.replica and job.has_started):
        return Rank.REPLACEMENT
    return Rank.MEMBER_LAUNCH if job.spec.group else Rank.FIRST_LAUNCH


def _sort_out(queued: list[bytes]) -> tuple[list[Envelope], list[bytes]]:
    envelopes, junk = [], []
    for item in queued:
        try:
            envelopes.append(_decode_envelope(item))
        except (ValueError, RecursionError):
            junk.append(item)
    return envelopes, junk
