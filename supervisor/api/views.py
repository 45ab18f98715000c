"""Jobs, as the API shows them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from supervisor import reasons
from supervisor.api import schemas
from supervisor.api.job_filters import Metrics
from supervisor.api.job_index import JobIndex
from supervisor.api.service_views import of_service, replica_state
from supervisor.core import work
from supervisor.core.admission import groups
from supervisor.core.admission.members import is_ready
from supervisor.core.machines import billing
from supervisor.core.state import Attempt, Checkpoint, Event, Instance, Job, State
from supervisor.daemon.context import Context
from supervisor.daemon.operations.commands import Target
from supervisor.daemon.state.records import JobRecord
from workers.storage.checkpoints.records import Serial
from workers.storage.protocol import Commit

# A group is in the first of these states that any of its members is in.
STATES: tuple[State, ...] = (
    "running",
    "recovering",
    "starting",
    "pending",
    "failed",
    "cancelled",
    "succeeded",
)


def hourly_cost(jobs: Iterable[Job]) -> float:
    """Unlike a budget's reckoning, this leaves out launches that have no answer yet."""
    machines = (i for job in jobs for i in job.instances if i.launched_at is not None)
    return sum(machine.price for machine in machines if machine.billed_until is None)


def target_view(
    context: Context, target: Target, index: JobIndex, metrics: Metrics | None = None
) -> schemas.JobView:
    now = context.clock()
    if target.group is None:
        return job_views(target.records, index, now, metrics)[0]
    jobs = target.jobs
    counts = Counter(job.state for job in jobs)
    reason = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])
    ended = all(job.outcome for job in jobs)
    view = schemas.JobView(
        id=target.id,
        name=target.group.name,
        state=next(state for state in STATES if counts[state]),
        reason=reason,
        gist=reason,
        attempts=[],
        ended_at=max(job.ended_at or 0 for job in jobs) if ended else None,
        members=counts,
        progress=counts["succeeded"] / len(jobs),
        alerts=sorted({condition.kind for job in jobs for condition in job.conditions}),
        **_of_one_or_many(target.records, index, now),
        **_budget(groups.shared_budget(jobs), jobs, index, now),
    )
    if not target.group.is_service:
        return view
    return view.model_copy(update=of_service(jobs, context.gateway.endpoint(target.id)))


def job_views(
    records: list[JobRecord], index: JobIndex, now: float, metrics: Metrics | None = None
) -> list[schemas.JobView]:
    """Without `metrics`, each job has those that its record holds."""

    @cache
    def group_budget(group: str) -> dict[str, Any]:
        members = [record.job for record in index.groups().get(group, ())]
        return _budget(groups.shared_budget(members), members, index, now)

    def view(record: JobRecord) -> schemas.JobView:
        job = record.job
        if job.spec.group:
            # What a retired group spent is not in memory, so its members give only the limit.
            budget = group_budget(job.spec.group) or {"budget": job.group_budget}
        else:
            budget = _budget(job.spec.budget, [job], index, now)
        shared = _of_one_or_many([record], index, now) | budget
        return _job_view(record, now, metrics[job.id] if metrics else job.metrics, shared)

    return list(map(view, records))


def latest_version(records: Iterable[JobRecord]) -> JobRecord:
    return max(records, key=lambda record: record.job.version)


def _of_one_or_many(records: list[JobRecord], index: JobIndex, now: float) -> dict[str, Any]:
    """What a job and a group have alike. A group's settings are its latest version's."""
    jobs = [record.job for record in records]
    latest = latest_version(records)
    job, profile, report = latest.job, latest.profile, index.cost(jobs, now)
    by = profile.rank_by
    return {
        "submitted_at": jobs[0].submitted_at,
        "removed": all(job.removed for job in jobs),
        "owner": job.owner,
        "labels": profile.labels,
        "rank_by": by and schemas.RankByView(metric=by.metric, goal=by.goal),
        "version": job.version,
        "priority": job.spec.priority,
        "after": list(job.spec.after),
        "workdir": profile.workdir,
        "workdir_archive": profile.workdir_archive,
        "cost": report.cost,
        "on_demand_cost": report.on_demand_cost,
        "saving": report.saving,
        "saving_fraction": report.saving_fraction,
        "hourly_cost": hourly_cost(jobs),
        "machine_count": sum(len(job.instances) for job in jobs),
        "shutting_down": sum(map(_shutting_down, jobs)),
        "machines_kept_until": max(
            filter(None, (job.machines_kept_until for job in jobs)), default=None
        ),
    }


def _budget(limit: float | None, payers: list[Job], index: JobIndex, now: float) -> dict[str, Any]:
    if limit is None:
        return {}
    spent = index.cost(payers, now).cost
    return {"budget": limit, "budget_spent": spent, "budget_left": max(limit - spent, 0)}


def _shutting_down(job: Job) -> int:
    """Only of a job that has ended. A live one's reason says what its machines are doing."""
    kept = job.machines_kept_until is not None
    return sum(not (kept and i.usable) for i in job.instances) if job.outcome else 0


def _job_view(
    record: JobRecord, now: float, metrics: Mapping[str, float | None], shared: dict[str, Any]
) -> schemas.JobView:
    job = record.job
    newest, outran = None if job.removed else job.checkpoint, has_outrun_estimate(job, now)
    running_s = None if job.outcome or outran else _running_left_s(job, now)
    return schemas.JobView(
        id=job.id,
        name=job.name,
        state=job.state,
        reason=job.reason,
        gist=reasons.gist(job.reason),
        attempts=list(_attempts(job)),
        ended_at=job.ended_at,
        group=job.spec.group,
        index=job.spec.group_index if job.spec.group else None,
        values=record.profile.values,
        metrics=dict(metrics),
        checkpoint=checkpoint_view(newest) if newest else None,
        progress=_progress(job, now),
        deadline=job.spec.deadline_at,
        slack_s=slack_s(job, now),
        outran_estimate=outran and job.outcome is None,
        finish_at=None if running_s is None else now + running_s,
        refusals={} if job.outcome else job.answers,
        alerts=[condition.kind for condition in job.conditions],
        can_drill=_can_drill(job),
        is_ready=is_ready(job) if job.replica else None,
        replica_state=replica_state(job) if job.replica else None,
        **shared,
    )


def has_outrun_estimate(job: Job, now: float) -> bool:
    """A job that reports its own progress corrects the estimate, and so cannot outrun it."""
    work_s = job.spec.work_s
    if work_s is None or job.progress_kept is not None or job.outcome == "succeeded":
        return False
    return job.work_kept_s + work.unsaved_s(job, now) >= work_s


def slack_s(job: Job, now: float) -> float | None:
    """Of a job that has outrun its estimate, only that the deadline has passed can be known."""
    if job.outcome or job.spec.deadline_at is None:
        return None
    if has_outrun_estimate(job, now):
        return job.spec.deadline_at - now if now > job.spec.deadline_at else None
    return work.slack_s(job, now)


def _running_left_s(job: Job, now: float) -> float | None:
    slack = work.slack_s(job, now)
    return None if slack is None else (job.spec.deadline_at or 0) - now - slack


def _progress(job: Job, now: float) -> float | None:
    if has_outrun_estimate(job, now):
        return None
    left_s, progress = work.left_s(job, now), job.progress_kept
    if progress is None and left_s is not None and job.spec.work_s:
        progress = 1 - left_s / job.spec.work_s
    return 1 if progress is not None and job.outcome == "succeeded" else progress


def _can_drill(job: Job) -> bool:
    attempt = job.attempt
    if job.outcome or not attempt or attempt.stop == "now":
        return False
    return all((member := job.instance(name)) and member.usable for name in attempt.members)


def _attempts(job: Job) -> Iterator[schemas.AttemptView]:
    idle_since = job.submitted_at
    for attempt in job.attempts:
        yield _attempt(attempt, idle_since)
        idle_since = attempt.ended_at or idle_since


def _startup(attempt: Attempt, idle_since: float) -> schemas.StartupView | None:
    times = attempt.startup
    if times is None or attempt.running_at is None:
        return None

    def between(start: float, end: float) -> float:
        return round(max(end - start, 0), 3)

    return schemas.StartupView(
        idle_s=between(idle_since, attempt.running_at),
        waiting_s=between(idle_since, times.began_at - times.boot_s),
        boot_s=times.boot_s,
        fetch_s=times.fetch_s,
        fetches_s=times.fetches_s,
        setup_s=times.setup_s,
        handover_s=between(times.began_at + times.fetch_s + times.setup_s, attempt.running_at),
        cache_bytes=times.cache_bytes,
    )


def _attempt(attempt: Attempt, idle_since: float) -> schemas.AttemptView:
    ended_at, kept_until = attempt.ended_at, attempt.kept_until
    return schemas.AttemptView(
        number=attempt.number,
        pool=attempt.pool,
        market=attempt.market,
        started_at=attempt.assigned_at,
        ended_at=attempt.ended_at,
        end=attempt.end,
        nodes=len(attempt.members),
        running_at=attempt.running_at,
        kept_until=attempt.kept_until,
        resumed_from=attempt.resumed_from,
        startup=_startup(attempt, idle_since),
        version=attempt.version,
        checkpointing_s=attempt.checkpointing_s,
        lost_s=None if ended_at is None or kept_until is None else max(ended_at - kept_until, 0),
    )


def machine_views(job: Job, now: float) -> list[schemas.MachineView]:
    gone = [
        schemas.MachineView(
            id=bill.instance,
            pool=bill.pool,
            market=bill.market,
            state="gone",
            launched_at=bill.launched_at,
            ready_at=bill.ready_at,
            ended_at=bill.ended_at,
            cost=bill.cost,
        )
        for bill in job.bills
    ]
    return gone + [_machine(job, instance, now) for instance in job.instances]


def _machine(job: Job, instance: Instance, now: float) -> schemas.MachineView:
    return schemas.MachineView(
        id=instance.id,
        pool=instance.offer.pool,
        market=instance.market,
        state=_machine_state(job, instance),
        reason=instance.queue_reason if instance.is_queued else "",
        launched_at=instance.launched_at,
        ready_at=instance.ready_at,
        ended_at=None,
        cost=billing.cost_until(instance, now),
    )


def _machine_state(job: Job, instance: Instance) -> schemas.MachineState:
    if instance.is_queued:
        return "queued"
    if not instance.usable:
        return "noticed" if instance.evicted and not instance.terminating else "terminating"
    if instance.ready_at is None:
        return "requested" if instance.launched_at is None else "booting"
    return "working" if job.attempt and instance.id in job.attempt.members else "ready"


def checkpoint_view(stored: Checkpoint | Commit) -> schemas.CheckpointView:
    return schemas.CheckpointView(
        id=str(Serial(stored.attempt, stored.sequence)),
        name=stored.name,
        attempt=stored.attempt,
        size_bytes=stored.size_bytes,
        committed_at=stored.committed_at,
    )


def event_view(job: str, event: Event, record: JobRecord | None) -> schemas.EventView:
    return schemas.EventView(
        at=event.at,
        job=job,
        kind=event.kind,
        message=event.message,
        instance=event.instance,
        attempt=event.attempt,
        name=record.job.name if record else None,
        values=record.profile.values if record else {},
    )
