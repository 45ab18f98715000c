"""`resume` and `update`. All that can refuse one is asked before any job is told."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from msgspec import UNSET
from msgspec.structs import replace

from supervisor.core.admission.groups import Group
from supervisor.core.jobs import runtime, steering
from supervisor.core.observations import Amend, Observation, Resume
from supervisor.core.state import Checkpoint, Job
from supervisor.daemon.errors import RequestError, WrongState
from supervisor.daemon.operations import commands, dependencies, planning, services, versions
from supervisor.daemon.operations.commands import Target
from supervisor.daemon.operations.drafts import Version
from supervisor.daemon.operations.versions import NewFile
from supervisor.daemon.reconcile.agent_reports import checkpoint_of
from supervisor.daemon.sources.endings import record_ending
from supervisor.daemon.state.records import JobRecord, Profile
from workers.storage.checkpoints import catalog


class Parts(services.Parts, Protocol):
    pass


class _Change(NamedTuple):
    record: JobRecord
    version: Version | None
    at: Checkpoint | None = None


class _NewCode(NamedTuple):
    file: NewFile | None
    envs: Mapping[str, str] | None
    key: str | None


def resume(
    parts: Parts,
    target: Target,
    budget: float | None = None,
    *,
    new: NewFile | None = None,
    envs: Mapping[str, str] | None = None,
    at: str | None = None,
    key: str | None = None,
) -> list[str]:
    """Returns warnings. A repeat of `key` leaves alone the jobs that already have its version."""
    if group := target.service():
        if at:
            raise RequestError("a service has no checkpoints to go back to; leave out --at")
        return _resume_service(parts, target, group, _NewCode(new, envs, key), budget)
    done = _carried_out(target, key)
    if len(done) == len(target.records):
        return []
    ended = [
        r for r in commands.resumable(parts, target, may_be_none=bool(done)) if r.job.id not in done
    ]
    if not ended:
        return []
    source, warnings = versions.with_envs(parts, envs) if envs else None, list[str]()
    if new:
        source, warnings = _take_file(parts, target, ended[0], new)
        if budget is None:
            budget = _budget_of(parts, ended[0].job, new)
    if not (new and budget is None and not ended[0].job.spec.group):  # the file lifts the limit
        commands.demand_money(parts, ended[0].job, budget)

    def plan(record: JobRecord) -> _Change:
        version = source(record) if source else None
        _demand_runnable(parts, record, version)
        commit = catalog.find_commit(parts.bucket, record.job.id, at) if at else None
        return _Change(record, version, checkpoint_of(commit) if commit else None)

    def carry_out(change: _Change) -> None:
        request = Resume(budget=budget, ended_at=change.record.job.ended_at, at=change.at)
        _tell(parts, change, key, request)

    changes = list(parts.map(plan, ended))
    if new and (version := changes[0].version):
        warnings += versions.surprises(parts.bucket, ended[0], version)
    # Or a quick resume would hide the ending from `policy.notify`.
    record_ending(parts.bucket, parts.mirror.current(), target.id, parts.clock())
    list(parts.map(carry_out, changes))
    return warnings


def update_code(parts: Parts, target: Target, new: NewFile, key: str | None = None) -> list[str]:
    """Returns warnings."""
    if group := target.service():
        return _update_service(parts, target, group, new, key)
    done = _carried_out(target, key)
    live = [r for r in _live(parts, target, may_be_none=bool(done)) if r.job.id not in done]
    if not live:
        return []
    first = live[0]
    source, warnings = _take_file(parts, target, first, new)
    if (budget := _budget_of(parts, first.job, new)) is not None:
        _demand_new_budget(parts, first.job, budget)
    changes = list(parts.map(lambda record: _Change(record, source(record)), live))
    for change in changes:
        _demand_runnable(parts, change.record, change.version)
    if version := changes[0].version:
        _demand_parents_done(parts, live, version)
        warnings += versions.surprises(parts.bucket, first, version)
    list(parts.map(lambda change: _tell(parts, change, key), changes))
    return warnings


def update_policy(parts: Parts, target: Target, request: Amend) -> list[str]:
    """Returns warnings. A group's members that have stopped short get the change too."""
    if target.service():
        services.demand_fitting(request)
    live, warnings = _live(parts, target), []
    if request.budget is not UNSET:
        _demand_new_budget(parts, live[0].job, request.budget)
    if request.deadline_at is not UNSET or request.work_s is not UNSET:
        # Of a group, the member that has the most left to do.
        slowest = min(live, key=lambda record: record.job.work_kept_s)
        job = replace(slowest.job, spec=steering.amended(slowest.job.spec, request))
        if job.spec.deadline_at is not None and job.spec.work_s is None:
            raise RequestError(
                "a deadline needs policy.work, the job's compute time if never interrupted; "
                "give --work too"
            )
        warnings = planning.check_deadline(parts, job, slowest.profile)
    jobs = [job.id for job in target.jobs if job.outcome != "succeeded" and not job.removed]
    list(parts.map(lambda job: parts.reconciler.tell(job, request), jobs))
    return warnings


def _resume_service(
    parts: Parts, target: Target, group: Group, new: _NewCode, budget: float | None
) -> list[str]:
    is_repeat = services.is_carried_out(parts, group, new.key)
    ended = commands.resumable(parts, target, may_be_none=is_repeat)
    if not ended:
        return []
    if new.file and budget is None:
        budget = _budget_of(parts, ended[0].job, new.file)
    commands.demand_money(parts, ended[0].job, budget)
    warnings, amendments = [], []
    if new.file:
        amendments.append(Amend(priority=new.file.file.policy.priority))
    if new.file and not is_repeat:
        warnings = services.take_file(parts, target, group, new.file, new.key)
    elif new.envs and not is_repeat:
        services.take_envs(parts, group, new.envs, new.key)
    record_ending(parts.bucket, parts.mirror.current(), target.id, parts.clock())
    # In order, since the first member is the one that waits for the service's parents.
    for job in (record.job for record in ended):
        parts.reconciler.tell(job.id, *amendments, Resume(budget=budget, ended_at=job.ended_at))
    return warnings


def _update_service(
    parts: Parts, target: Target, group: Group, new: NewFile, key: str | None
) -> list[str]:
    first, warnings = _live(parts, target)[0].job, []
    if (budget := _budget_of(parts, first, new)) is not None:
        _demand_new_budget(parts, first, budget)
    if not services.is_carried_out(parts, group, key):
        warnings = services.take_file(parts, target, group, new, key)
    request = Amend(priority=new.file.policy.priority, budget=UNSET if budget is None else budget)
    list(parts.map(lambda job: parts.reconciler.tell(job.id, request), target.jobs))
    return warnings


def _carried_out(target: Target, key: str | None) -> set[str]:
    return {r.job.id for r in target.records if key is not None and r.profile.request_key == key}


def _live(parts: Parts, target: Target, *, may_be_none: bool = False) -> list[JobRecord]:
    commands.demand_whole(parts, target)
    live = [record for record in target.records if record.job.outcome is None]
    if not live and not may_be_none:
        raise WrongState(
            f"{target.id} has ended; `supervisorctl resume {target.id} FILE` continues it with "
            "that file's code and settings"
        )
    return live


def _take_file(
    parts: Parts, target: Target, first: JobRecord, new: NewFile
) -> tuple[versions.Source, list[str]]:
    new = new._replace(file=dependencies.resolve(parts, new.file, first.job.owner, target))
    warnings = planning.plan(parts, new.file, first.job).warnings
    return versions.from_file(parts, first, new, parts.clock()), warnings


def _budget_of(parts: Parts, job: Job, new: NewFile) -> float | None:
    """A group keeps a budget that was raised above its file's."""
    budget, limit = new.file.policy.budget, commands.spending(parts, job).limit
    return None if job.spec.group and (budget or 0) <= (limit or 0) else budget


def _demand_new_budget(parts: Parts, job: Job, budget: float) -> None:
    if job.spec.group and commands.spending(parts, job).limit is None:
        raise RequestError(
            "a running group that has no budget cannot be given one; cancel it, then resume it "
            "with --budget"
        )
    commands.demand_money(parts, job, budget)


def _demand_runnable(parts: Parts, record: JobRecord, version: Version | None) -> None:
    job = replace(record.job, spec=version.spec) if version else record.job
    if runtime.is_used_up(job, parts.clock()):
        raise WrongState(
            f"{job.id} has already run for its policy.max_runtime; raise that in the job file, "
            "and give the file with the command"
        )
    for parent in () if version and version.profile != record.profile else record.profile.reads:
        commands.demand_data(commands.find(parts, parent).only().job, "what the job mounts")


def _demand_parents_done(parts: Parts, live: list[JobRecord], version: Version) -> None:
    """A job that has its turn is not sent back to wait."""
    for parent in set(version.spec.after) - set(live[0].job.spec.after):
        waits = any(job.outcome != "succeeded" for job in commands.find(parts, parent).jobs)
        if waits and any(record.job.admitted for record in live):
            raise WrongState(
                f"the job has started, and {parent} has not succeeded yet; cancel the job, then "
                "resume it with this file"
            )


def _tell(parts: Parts, change: _Change, key: str | None, *more: Observation) -> None:
    job, version = change.record.job.id, change.version
    revisions = [versions.store(parts.bucket, change.record, version)] if version else []

    def new_profile(record: JobRecord) -> Profile:
        is_new = version and steering.is_news(record.job, revisions[0])
        return replace(version.profile if version and is_new else record.profile, request_key=key)

    parts.reconciler.tell(job, *revisions, *more, profile=new_profile)
