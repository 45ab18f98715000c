"""What a user's commands do to a job: resume it, give it new code, change its policy, enter it."""

from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict, replace

from supervisor.core import work
from supervisor.core.jobs import attempts
from supervisor.core.machines import endings
from supervisor.core.observations import Amend, Resume, Revise, Visit
from supervisor.core.spec import Spec
from supervisor.core.state import Drought, Instance, Job, Rewind, Streaks
from supervisor.core.step import Step

_POLICY_KEYS = {
    "deadline_at": "deadline",
    "work_s": "work",
    "budget": "budget",
    "on_demand_after_s": "on_demand_after",
    "priority": "priority",
}


def cancel(step: Step) -> None:
    step.end_job("cancelled", "cancelled on request")
    step.job.machines_kept_until = None


def resume(step: Step, request: Resume) -> None:
    job = step.job
    if job.outcome is None or job.removed or request.ended_at not in (None, job.ended_at):
        return
    if request.budget is not None:
        _set_budget(step, request.budget)
    if job.machines_kept_until is not None:
        # Someone may have edited its files, and an attempt runs only what is on record.
        release_idle(step, job.instances, "the job goes on on a clean one")
    job.outcome = job.failure = job.ended_at = job.machines_kept_until = None
    job.failures, job.streaks, job.drought = 0, Streaks(), Drought()
    job.admitted, job.begun = job.spec.group is None, False
    job.service = job.service and job.service.afresh()
    if at := request.at:
        job.rewind = Rewind(to=(at.attempt, at.sequence), first_attempt=job.attempt_count + 1)
        job.checkpoint, job.metrics = at, {}
        work.build_on(job, at)
    step.log("resumed", "resumed on request" + (f", at {at.name}" if at else ""))


def is_news(job: Job, revision: Revise) -> bool:
    return revision.version > job.version and not job.removed


def revise(step: Step, revision: Revise) -> None:
    """A machine runs one version, so `capacity` goes on to replace them all."""
    job, spec = step.job, revision.spec
    if not is_news(job, revision):
        return
    if job.spec.group:
        if (spec.budget or 0) > (job.group_budget or 0) and spec.budget is not None:
            _set_budget(step, spec.budget)
        # These are the group's to grant.
        spec = replace(spec, market=job.spec.market, budget=job.spec.budget)
    job.version = revision.version
    job.spec = replace(spec, group=job.spec.group, group_index=job.spec.group_index)
    job.failures, job.streaks, job.drought, job.stay_until = 0, Streaks(), Drought(), 0
    step.log("updated", f"version {job.version} of the code and settings is stored")
    if job.attempt and job.attempt.running_at is None:
        attempts.stop(step, job.attempt, "now", "moved", step.view.timing.stop_grace_s)


def _changes(request: Amend) -> dict[str, Any]:
    return {name: value for name, value in asdict(request).items() if value is not UNSET}


def amended(spec: Spec, request: Amend) -> Spec:
    """But for the budget, which may be a group's."""
    return replace(spec, **_changes(replace(request, budget=UNSET)))


def amend(step: Step, request: Amend) -> None:
    job = step.job
    before = job.spec, job.group_budget
    job.spec = amended(job.spec, request)
    if request.budget is not UNSET:
        _set_budget(step, request.budget)
    if (job.spec, job.group_budget) != before:
        step.log(
            "updated",
            f"changed on request: {', '.join(_POLICY_KEYS[name] for name in _changes(request))}",
        )


def _set_budget(step: Step, budget: float) -> None:
    job = step.job
    if job.spec.group:
        job.group_budget = budget
    else:
        job.spec = replace(job.spec, budget=budget)
        # The warning is sticky, and was about another sum.
        job.conditions = tuple(c for c in job.conditions if c.kind != "budget_warning")


def visit(step: Step, instance: Instance, request: Visit) -> None:
    instance.visited_until = max(instance.visited_until or 0, request.until)
    step.log(request.kind, request.message, instance)


def release_idle(step: Step, instances: list[Instance], why: str) -> None:
    """A machine that is already going is left to go, since its eviction may be free."""
    working = step.job.attempt.members if step.job.attempt else ()
    for instance in instances:
        if instance.id not in working and instance.dies_at is None:
            endings.release(step, instance, why)
