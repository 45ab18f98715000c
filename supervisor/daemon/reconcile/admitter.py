"""Load an admission, decide, store, tell. Any number of daemons may do this at once.

Each group has an admission for its members' turns and money, and a service is a group. The
deployment has one for all that reaches across jobs: `after`, the limits and the clouds' quotas.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager

from msgspec.structs import replace
from redis import RedisError

from supervisor.core.admission import grants, parents, permits
from supervisor.core.admission.grants import Ruling
from supervisor.core.admission.groups import Group, member_id
from supervisor.core.admission.permits import DEPLOYMENT, Fleet
from supervisor.core.admission.service_state import Service
from supervisor.core.conditions import Condition
from supervisor.core.limits import Limits
from supervisor.core.observations import Cancel, Grant, Observation, Revoke
from supervisor.core.state import Job
from supervisor.daemon.batches import Mapper, for_each_despite_errors
from supervisor.daemon.errors import DecisionFailed
from supervisor.daemon.fleet.pool_stats import PoolStatsStore
from supervisor.daemon.reconcile.reconciler import CONTENDED_RETRIES, Contended, Reconciler
from supervisor.daemon.reconcile.service_turns import ServiceTurns
from supervisor.daemon.state.admissions import Admissions, Reading
from supervisor.daemon.state.mirror import Mirror, Snapshot
from supervisor.daemon.state.past_jobs import PastJobs
from supervisor.daemon.state.records import Records, family_of, members_by_group
from supervisor.daemon.state.submits import Submits
from workers.storage.bucket import BucketError
from workers.storage.protocol import BadRecord

REREAD_S = 5  # for rulings that another daemon stored, and died before telling
TOLD_A_TICK = 500  # for one group; then the others have their turn
ABANDONED_S = 3600


class Admitter:
    def __init__(
        self,
        *,
        admissions: Admissions,
        submits: Submits,
        records: Records,
        mirror: Mirror,
        reconciler: Reconciler,
        services: ServiceTurns,
        pools: PoolStatsStore,
        limits: Limits,
        map: Mapper,
        clock: Callable[[], float],
    ) -> None:
        self._admissions = admissions
        self._submits = submits
        self._records = records
        self._mirror = mirror
        self._reconciler = reconciler
        self._services = services
        self._pools = pools
        self._limits = limits
        self._past = PastJobs(records, map, clock)
        self._map = map
        self._clock = clock
        # Most ticks find the same records as the last, and a long line is costly to go through.
        self._snapshot: Snapshot | None = None
        self._held: Mapping[str, str] = {}
        self._settled: object = None  # all else that the last decision with no news had seen
        self._readings: dict[str, Reading] = {}
        self.conditions: dict[str, Condition] = {}  # of the admissions on which it cannot decide

    def tick(self) -> None:
        """The leader's duty: a turn for each group that has not ended, then for the deployment."""
        snapshot = self._mirror.snapshot()
        groups = members_by_group(snapshot.records)
        jobs = [record.job for record in snapshot.records.values()]
        readings, self._readings = self._readings, {}
        failing: dict[str, Condition] = {}
        granted: set[str] = set()
        if snapshot is not self._snapshot:
            awaited = {name for job in jobs if parents.to_check(job) for name in job.spec.after}
            self._held = parents.holds(jobs, self._past.parents(awaited, snapshot.records, groups))
            self._snapshot, self._settled = snapshot, None
        held = self._held
        for job in snapshot.unreadable:
            groups.pop(family_of(job), None)
        live = {
            group.id: group
            for members in groups.values()
            if (group := members[0].profile.group) and not all(m.job.outcome for m in members)
        }
        if any(permits.concerns(job, self._limits) for job in jobs):
            live[DEPLOYMENT.id] = DEPLOYMENT

        def admit(group: Group) -> None:
            with self._paging(group, failing):
                reading = readings.get(group.id)
                if reading is None or abs(self._clock() - reading.read_at) >= REREAD_S:
                    reading = self._admissions.read(group, reading)
                if group is DEPLOYMENT:
                    fleet = Fleet(jobs, self._limits, self._pools.pool_stats(), held, granted)
                    self._permit(reading, fleet, snapshot.unreadable.keys())
                    return
                members = [member.job for member in groups[group.id]]
                if group.is_service:
                    self._readings[group.id] = self._services.take(reading, members)
                else:
                    granted.update(self._admit(reading, members, held))

        try:
            for_each_despite_errors(admit, live.values())
        finally:
            self.conditions = failing
            self._services.close(
                {id: each for id, each in groups.items() if each[0].job.replica and id not in live}
            )

    def cancel(self, group: Group, jobs: list[Job]) -> None:
        """One write cancels the whole group. If this daemon dies after it, the leader goes on."""
        reading = self._admissions.read(group)
        began = reading.admission.revision
        for _ in range(CONTENDED_RETRIES):
            # A write that seemed to fail may have landed, and a second would undo a resume.
            revoked = grants.revoked_after(reading.admission, began)
            revocations = grants.revoke_all(reading.admission, jobs)
            revocations = {job: revocations[job] for job in revocations if job not in revoked}
            if group.is_service:
                reading = reading.with_service((reading.admission.service or Service()).stopped())
            if not revocations or self._admissions.append(reading, revocations):
                break
            reading = self._admissions.read(group, reading)
        else:
            raise Contended
        revoked.update(revocations)
        # A submit that is under way may have recorded more members since `jobs` were looked up.
        recorded = {job.id: job for job in [*jobs, *self._members(group)]}
        self._tell(grants.untold(reading.admission.then(revocations), list(recorded.values())))
        # Even those that seem to have ended: the record may hold a resume that had no reply.
        self._tell({job.id: Cancel() for job in jobs if job.id not in revoked})

    def finish_cancel(self, group: Group, jobs: list[Job]) -> None:
        """Tell these members of a cancel that has not reached them, lest it undo a resume."""
        untold = grants.untold(self._admissions.read(group).admission, jobs)
        self._tell({job: ruling for job, ruling in untold.items() if isinstance(ruling, Revoke)})

    @contextmanager
    def _paging(self, group: Group, failing: dict[str, Condition]) -> Iterator[None]:
        try:
            yield
        except (BucketError, RedisError, Contended):
            raise  # these pass, or have pages of their own
        except Exception as error:
            known = self.conditions.get(group.id)
            failing[group.id] = known or _cannot_decide(group, error, self._clock())
            raise

    def _admit(self, reading: Reading, jobs: list[Job], held: Mapping[str, str]) -> list[str]:
        """Returns the members that have just been told that their turn has come."""
        group = reading.admission.group
        reading = self._store(reading, grants.decide(reading.admission, jobs, self._clock(), held))
        news = dict(list(grants.untold(reading.admission, jobs).items())[:TOLD_A_TICK])
        self._tell(news)
        if len(jobs) < group.size and not self._submits.is_open(group.id):
            self._look_for_the_rest(group, jobs)
        return [job for job, ruling in news.items() if isinstance(ruling, Grant)]

    def _permit(self, reading: Reading, fleet: Fleet, unreadable: Set[str]) -> None:
        admission, self._readings[DEPLOYMENT.id] = reading.admission, reading
        if (seen := (admission.revision, fleet.granted, fleet.pool_stats)) == self._settled:
            return
        jobs = {job.id: job for job in fleet.jobs}
        absent = sorted(admission.rulings.keys() - jobs.keys() - unreadable)
        found = {job: self._past.find(job) for job in absent}
        jobs |= {record.job.id: record.job for each in found.values() for record in each or ()}
        # A job whose record was deleted must not be counted for ever.
        lost = {job for job, records in found.items() if records == []}
        kept = {job: ruling for job, ruling in admission.rulings.items() if job not in lost}
        fleet = fleet._replace(jobs=list(jobs.values()))
        rulings = permits.decide(replace(admission, rulings=kept), fleet, self._clock())
        reading = self._store(reading, rulings, lost | permits.spent(admission, jobs))
        untold = permits.untold(reading.admission, jobs)
        self._settled = None if rulings or untold else seen
        self._tell(untold)

    def _store(
        self, reading: Reading, rulings: dict[str, Ruling], spent: Set[str] = frozenset()
    ) -> Reading:
        group = reading.admission.group
        if rulings:
            # After a lost race, the next tick decides again on what the winner wrote.
            stored = self._admissions.append(reading, rulings, spent)
            reading = stored or self._admissions.read(group)
        self._readings[group.id] = reading
        return reading

    def _look_for_the_rest(self, group: Group, jobs: list[Job]) -> None:
        missing = {member_id(group.id, index) for index in range(group.size)}
        missing -= {job.id for job in jobs}
        age_s = self._clock() - jobs[0].submitted_at
        if retired := missing.intersection(self._records.retired_in(group.id)):
            # Some were resumed, and their turns and budget depend on all the others.
            list(self._map(self._reconciler.tell, sorted(retired)))
        elif age_s > ABANDONED_S and self._records.newest(min(missing)) is None:
            # Format 1 kept no `Submit`, so one that died part of the way cannot be finished.
            self._tell({job.id: Cancel() for job in jobs if not (job.admitted or job.outcome)})

    def _members(self, group: Group) -> list[Job]:
        return [r.job for r in self._mirror.current().values() if r.job.spec.group == group.id]

    def _tell(self, news: Mapping[str, Observation]) -> None:
        """A member on which the core fails must not keep the news from those after it."""
        failures: list[DecisionFailed] = []

        def tell(job: str) -> None:
            try:
                self._reconciler.tell(job, news[job])
            except DecisionFailed as failure:
                failures.append(failure)

        list(self._map(tell, news))
        if failures:
            raise failures[0]


def _cannot_decide(group: Group, error: Exception, now: float) -> Condition:
    why = str(error) if isinstance(error, BadRecord) else "the daemon's log has the traceback"
    who, which = ("jobs", "") if group is DEPLOYMENT else ("members", f" {group.id}")
    return Condition(
        kind="decision_failing",
        key=f"decision_failing/{group.id}",
        subject=which.strip(),
        name=group.name,
        since=now,
        summary=f"{who} cannot be admitted: {why}",
        help=f"supervisorctl status{which}",
    )
