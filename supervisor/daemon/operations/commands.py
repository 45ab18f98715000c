"""What an operator can ask of a job, or of a whole group."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from supervisor.core.admission import groups
from supervisor.core.admission.groups import Group
from supervisor.core.admission.members import is_ready
from supervisor.core.machines import billing
from supervisor.core.machines.pools import PoolEvent
from supervisor.core.observations import Cancel, Drill, Observation, Remove
from supervisor.core.state import Job
from supervisor.daemon.batches import Mapper
from supervisor.daemon.errors import NotFound, RequestError, WrongState
from supervisor.daemon.fleet.pool_stats import PoolStatsStore
from supervisor.daemon.reconcile.admitter import Admitter
from supervisor.daemon.reconcile.reconciler import Reconciler
from supervisor.daemon.state.admissions import Admissions
from supervisor.daemon.state.mirror import Mirror
from supervisor.daemon.state.records import (
    JobRecord,
    Records,
    family_of,
    is_group_removed,
    members_by_group,
)
from supervisor.daemon.state.store import Store
from supervisor.daemon.state.submits import Submits
from supervisor.daemon.upkeep.janitor import delete_cache, delete_job_data
from workers.storage.bucket import Bucket

NAMED_IN_AN_ERROR = 5
_ID = re.compile("[jg][0-9a-f]{12}(m[0-9]{1,9})?")


class Parts(Protocol):
    admissions: Admissions
    admitter: Admitter
    bucket: Bucket
    clock: Callable[[], float]
    map: Mapper
    mirror: Mirror
    pools: PoolStatsStore
    reconciler: Reconciler
    records: Records
    store: Store
    submits: Submits


class Target(NamedTuple):
    """One job, or all the members of a group."""

    id: str
    records: list[JobRecord]
    group: Group | None = None

    @property
    def jobs(self) -> list[Job]:
        return [record.job for record in self.records]

    def only(self) -> JobRecord:
        if self.group:
            example = self.records[0].job.id
            raise RequestError(f"{self.id} is a group; name one of its members, such as {example}")
        return self.records[0]

    def service(self) -> Group | None:
        """For a command that a service takes only as a whole."""
        job = self.records[0].job
        if job.replica and not self.group:
            raise RequestError(
                f"{job.id} is one member of a service; name the service, {job.spec.group}, "
                "or `evict` the member to have its replica replaced"
            )
        return self.group if job.replica else None

    def with_a_machine(self) -> JobRecord:
        """The job itself, or a service's ready replica. On spot if it has one there."""
        if not (self.group and self.group.is_service):
            return self.only()

        def is_settled(job: Job) -> bool:
            return is_ready(job) and any(instance.usable for instance in job.instances)

        def turn(record: JobRecord) -> tuple[bool, float]:
            job = record.job
            return job.spec.market != "spot", (job.replica and job.replica.serving_at) or 0

        ready = [record for record in self.records if is_settled(record.job)]
        if not ready:
            raise WrongState(
                f"{self.id} has no ready replica that is not under notice; wait for one, or name "
                f"a member that `supervisorctl status {self.id}` lists"
            )
        return min(ready, key=turn)


def find(parts: Parts, wanted: str, *, latest: bool = False, user: str | None = None) -> Target:
    """By id, or by a name that only one has. A retired job is known by its id alone.

    If `user` has jobs of that name, other users' do not count. With `latest`, a name that several
    have had means the newest live one, or else the newest.
    """
    records, unreadable = parts.mirror.snapshot()
    if wanted in records:
        return Target(wanted, [records[wanted]])
    for job in unreadable.values():
        if wanted in (job.id, job.name, family_of(job.id)):
            raise WrongState(str(job))
    if _ID.fullmatch(wanted) and (target := _by_id(parts, wanted, records)):
        return target
    named = [
        Target(job, [record])
        for job, record in records.items()
        if record.job.name == wanted and not record.job.removed
    ]
    for group_id, members in members_by_group(records).items():
        group = members[0].profile.group
        if group_id == wanted:
            return Target(group_id, members, group)
        if group and group.name == wanted and not all(member.job.removed for member in members):
            named.append(Target(group_id, members, group))
    if not named:
        raise NotFound(f"no job has the id or name {wanted!r}; `supervisorctl status` lists them")
    named = [target for target in named if target.jobs[0].owner == user] or named
    named.sort(key=lambda target: -target.jobs[0].submitted_at)
    if latest:
        named = [next((t for t in named if any(job.outcome is None for job in t.jobs)), named[0])]
    if len(named) > 1:
        ids = ", ".join(target.id for target in named[:NAMED_IN_AN_ERROR])
        raise WrongState(f"{len(named)} jobs are named {wanted!r}; use an id (newest first): {ids}")
    return find(parts, named[0].id) if unreadable else named[0]


def _by_id(parts: Parts, wanted: str, records: dict[str, JobRecord]) -> Target | None:
    members = [record for record in records.values() if record.job.spec.group == wanted]
    group = members[0].profile.group if members else None
    # Only the bucket knows how many members a service had, once they may have been retired.
    has_ended = group and group.is_service and all(member.job.outcome for member in members)
    if group is None or len(members) < group.size or has_ended:
        is_group = wanted.startswith("g") and family_of(wanted) == wanted
        retired = set(parts.records.retired_in(wanted) if is_group else [wanted]) - records.keys()
        members += filter(None, parts.map(parts.records.newest, retired))
    if not members:
        return None
    members.sort(key=lambda record: record.job.spec.group_index)
    return Target(
        wanted, members, members[0].profile.group if members[0].job.id != wanted else None
    )


def _tell(parts: Parts, jobs: list[Job], observation: Observation) -> list[JobRecord | None]:
    return list(parts.map(lambda job: parts.reconciler.tell(job.id, observation), jobs))


def cancel(parts: Parts, target: Target) -> None:
    """Cancelling what has ended changes nothing, and is no error."""
    if group := target.service() or target.group:
        parts.admitter.cancel(group, target.jobs)
    else:
        # Even if it seems to have ended: the record may hold a resume that had no reply.
        parts.reconciler.tell(target.id, Cancel())


def resumable(parts: Parts, target: Target, *, may_be_none: bool = False) -> list[JobRecord]:
    """An ended job, or the members of a group that have stopped short."""
    demand_whole(parts, target)
    if group := target.records[0].profile.group:
        parts.admitter.finish_cancel(group, target.jobs)
        target = find(parts, target.id)
    ended = [r for r in target.records if r.job.outcome and not r.job.removed]
    ended = [r for r in ended if not (r.job.spec.group and r.job.outcome == "succeeded")]
    if ended or may_be_none:
        return ended
    why = "nothing of it has stopped short"
    if all(job.removed for job in target.jobs):
        why = "its checkpoints were removed"
    elif any(job.outcome is None for job in target.jobs):
        why += "; `update` changes a live job, and --at needs a `cancel` first"
    raise WrongState(f"{target.id} cannot be resumed: {why}")


class Spending(NamedTuple):
    spent: float
    limit: float | None


def spending(parts: Parts, job: Job) -> Spending:
    """Of the job, or of its whole group."""
    payers = find(parts, job.spec.group).jobs if job.spec.group else [job]
    limit = groups.shared_budget(payers) if job.spec.group else job.spec.budget
    return Spending(sum(billing.spent(payer, parts.clock()) for payer in payers), limit)


def demand_money(parts: Parts, job: Job, budget: float | None) -> None:
    """That the job has something to spend, under a new budget or else under its own."""
    spent, limit = spending(parts, job)
    if budget is not None and budget <= spent:
        raise RequestError(f"${spent:.2f} is already spent; give a budget above that")
    if budget is not None and job.spec.group and limit is not None and budget < limit:
        raise RequestError(f"a group's budget can only be raised; it is ${limit:.2f}")
    if budget is None and limit is not None and spent >= limit:
        raise WrongState(f"its budget of ${limit:.2f} is spent; raise it with --budget")
    raised = budget is not None and budget != limit
    if not raised and not job.spec.group and job.failure == "budget_exhausted":
        raise WrongState(f"{job.id} stopped at its budget; raise it with --budget")


def demand_data(job: Job, what: str) -> None:
    if job.removed:
        raise RequestError(f"{what} is of {job.id}, whose checkpoints and outputs were removed")


def evict(parts: Parts, target: Target, notice_s: float | None, node: int) -> None:
    """With no `notice_s`, the drill gives as much notice as the pool would."""
    job = target.with_a_machine().job
    machines = [i for i in job.instances if i.launched_at is not None and i.usable]
    names = job.attempt.members if job.attempt else [instance.id for instance in machines]
    if names and node >= len(names):
        raise RequestError(f"{job.id} has {len(names)} node(s), numbered from 0")
    instance = next((i for i in machines if i.id == names[node]), None)
    if instance is None or job.outcome:
        raise WrongState(f"{job.id} has no machine to evict: it is {job.state} ({job.reason})")
    notice_s = instance.offer.notice_s if notice_s is None else notice_s
    _tell(parts, [job], Drill(instance=instance.id, notice_s=notice_s))


def remove(parts: Parts, target: Target) -> None:
    """The record stays, so that what the job cost is not forgotten."""
    target.service()
    if any(job.outcome is None for job in target.jobs):
        raise WrongState(f"{target.id} has not ended; cancel it first")
    if any(job.machines_kept_until for job in target.jobs):
        raise WrongState(f"keep_failed holds a machine of {target.id}; `cancel` lets it go")
    _demand_no_readers(parts, target)
    going = WrongState(f"{target.id} still has a machine that is shutting down; try again shortly")
    if any(job.instances for job in target.jobs):
        raise going
    demand_whole(parts, target)

    def remove_one(job: Job) -> bool:
        # One at a time, so that on a full disk each job's data makes room for the next record.
        record = parts.reconciler.tell(job.id, Remove())
        if removed := bool(record and record.job.removed):
            delete_job_data(parts.bucket, job.id)
        return removed

    if not all(list(parts.map(remove_one, target.jobs))):
        raise going
    if target.group and len(target.records) >= target.group.size:
        parts.admissions.delete(target.id)
    if group := target.jobs[0].spec.group:
        with suppress(WrongState):  # a member that cannot be read may still need it
            if is_group_removed(find(parts, group).records):
                delete_cache(parts.bucket, group)


def _demand_no_readers(parts: Parts, target: Target) -> None:
    """A job fetches its mounts again on each new machine."""
    ids = {job.id for job in target.jobs}
    for record in parts.mirror.current().values():
        if record.job.outcome is None and not ids.isdisjoint(record.profile.reads):
            reader = family_of(record.job.id)
            raise WrongState(f"{reader} mounts what {target.id} stored; wait for it, or cancel it")


def demand_whole(parts: Parts, target: Target) -> None:
    group = target.group
    if group and len(target.records) < group.size and parts.submits.is_open(group.id):
        raise WrongState(f"{target.id} is still being submitted; try again shortly")


def reopen_pool(parts: Parts, pool: str) -> None:
    """An operator says that the pool has room, so the jobs that wait need not sit out its rest."""
    now = parts.clock()
    parts.pools.tell(PoolEvent(f"{pool} spot", "freed", now))
    waiting = [job for job, record in parts.mirror.current().items() if record.job.answers]
    parts.store.wake(waiting, now)
