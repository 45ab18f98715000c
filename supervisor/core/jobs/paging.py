"""When a person should be told. Each condition stands for as long as its cause does.

A summary never holds the present time or cost: a condition that changes is a write to the bucket.
"""

import math
from collections.abc import Iterator

from supervisor.core import speed, work
from supervisor.core.conditions import Condition, Finding, Kind
from supervisor.core.jobs import budget, deadline, market, replicas
from supervisor.core.machines import (
    drought,
    placement,
    prices,
)
from supervisor.core.machines.pools import scope_key
from supervisor.core.step import Step

FAILURE_PAGES_FOR_S = 86400
TERMINATE_PAGE_AFTER_S = 600
LINGER_PAGE_AFTER_S = 1800

_TROUBLES: tuple[Kind, ...] = ("uploads_failing", "step_went_backwards", "unrecognised_checkpoints")
# One cause stalls many jobs, and must page once.
_FLEET_WIDE: tuple[Kind, ...] = (
    "no_capacity",
    "terminate_failing",
    "uploads_failing",
    "price_high",
)


def conditions(step: Step) -> tuple[Condition, ...]:
    job = step.job
    found = [*_leaks(step), *(_failure(step) if job.outcome else _while_active(step))]
    if not found:
        return ()
    began = {condition.kind: condition.since for condition in job.conditions}
    if (drought_since := drought.since(job)) is not None:
        began.setdefault("no_capacity", drought_since)
    return tuple(
        Condition(
            kind=kind,
            key=kind if kind in _FLEET_WIDE else f"{kind}/{job.spec.group or job.id}",
            subject=job.id,
            name=job.name,
            since=began.get(kind, step.now),
            summary=summary,
            answers=job.answers if kind == "no_capacity" else {},
            checkpoint_at=job.checkpoint.committed_at if job.checkpoint else None,
            help=f"supervisorctl {command}",
        )
        for kind, (summary, command) in {kind: rest for kind, *rest in found}.items()
    )


def _failure(step: Step) -> Iterator[Finding]:
    job = step.job
    if not job.failure or job.removed:
        return
    step.wake_at(lapses_at := (job.ended_at or 0) + FAILURE_PAGES_FOR_S)
    if step.reached(lapses_at):
        return
    if job.failure == "budget_exhausted":
        yield job.failure, job.reason, f"resume {job.spec.group or job.id} --budget DOLLARS"
    else:
        yield job.failure, job.reason, f"logs {job.id}"


def _leaks(step: Step) -> Iterator[Finding]:
    patience_s = min(step.job.spec.page_after_s, TERMINATE_PAGE_AFTER_S)
    for instance in step.job.instances:
        if instance.released_at is None:
            continue
        since = instance.failing_since
        failing_at = math.inf if since is None else since + patience_s
        lingering_at = instance.released_at + LINGER_PAGE_AFTER_S
        step.wake_at(failing_at)
        step.wake_when_overdue(lingering_at)
        if step.reached(failing_at) or step.overdue(lingering_at):
            cause = instance.error or "the cloud has not confirmed its end"
            yield "terminate_failing", f"{instance.id} may still be billing: {cause}", "instances"


def _while_active(step: Step) -> Iterator[Finding]:
    job = step.job
    if job.replica:
        # The service is what must not lack machines, and a replica has no checkpoints.
        yield from replicas.findings(step, job.service) if job.service else ()
        yield from _money(step) if job.admitted else ()
        return
    if _lacks_capacity(step):
        churning = drought.is_churning(job)
        why = "machines keep dying before a checkpoint" if churning else "no pool has capacity"
        yield "no_capacity", why, f"status {job.id}"
    for instance in job.instances:
        for kind in _TROUBLES:
            if kind in instance.troubles and not instance.terminating:
                yield kind, instance.troubles[kind], f"events {job.id}"
    yield from _checkpoints(step)
    yield from _deadline_and_price(step)
    yield from _money(step)


def _lacks_capacity(step: Step) -> bool:
    job = step.job
    since = drought.since(job)
    if since is None or job.is_held or (job.attempt and job.attempt.market != "spot"):
        return False
    step.wake_at(page_at := since + job.spec.page_after_s)
    if drought.is_churning(job):
        return step.reached(page_at)
    # Once raised it stands until an attempt starts: a machine may yet die while it boots.
    if any(condition.kind == "no_capacity" for condition in job.conditions):
        return True
    return not job.has_enough_machines and step.reached(page_at)


def _checkpoints(step: Step) -> Iterator[Finding]:
    job, attempt = step.job, step.job.attempt
    if not attempt or attempt.running_at is None:
        return
    fresh_at = max(attempt.running_at, job.checkpoint.committed_at if job.checkpoint else 0)
    if job.spec.checkpoint_page_after_s is not None:
        step.wake_when_overdue(stale_at := fresh_at + job.spec.checkpoint_page_after_s)
        if step.overdue(stale_at):
            yield "checkpoint_stale", "running with no new checkpoint", f"logs {job.id}"
    member = job.instance(attempt.members[0])
    if member and member.market == "spot" and member.offer.notice_s:
        needed_s = min(job.measures.save_s, default=0) + min(job.measures.upload_s, default=0)
        if needed_s > member.offer.notice_s:
            summary = (
                f"saving and uploading takes {needed_s:.0f}s, and the notice is "
                f"{member.offer.notice_s:.0f}s: only periodic checkpoints protect this job"
            )
            yield "checkpoint_too_slow", summary, f"checkpoints {job.id}"


def _money(step: Step) -> Iterator[Finding]:
    job = step.job
    if job.spec.group:
        low = job.budget_low
    else:
        # Sticky, because the rate and with it the moment are unknown between machines.
        low = any(condition.kind == "budget_warning" for condition in job.conditions)
        if (moment := budget.moment_of(step, budget.WARN_AT)) is not None:
            step.wake_at(warn_at := moment - 0.001)
            low = step.reached(warn_at)
    if low:
        summary = f"{budget.WARN_AT:.0%} of the budget is spent"
        yield "budget_warning", summary, f"cost {job.spec.group or job.id}"


def _deadline_and_price(step: Step) -> Iterator[Finding]:
    job = step.job
    if risk := _deadline_risk(step):
        yield "deadline_at_risk", risk, f"status {job.id}"
    members = [i for i in job.instances if job.attempt and i.id in job.attempt.members]
    if prices.is_over_limit(job, members):
        yield "price_high", f"{members[0].offer.pool} costs more than max_hourly_cost", "pools"
    elif any(
        i.market == "spot" and prices.is_near_on_demand(i.price, i.offer.on_demand_price)
        for i in members
    ):
        yield "price_high", f"spot in {members[0].offer.pool} is near the on-demand price", "pools"


def _deadline_risk(step: Step) -> str | None:
    job, plan = step.job, deadline.plan(step)
    if plan is None or job.spec.deadline_at is None:
        return None
    attempt, too_much = job.attempt, "the work that is left does not fit before the deadline"
    work_s = work.left_after_checkpoint_s(job) or 0
    if attempt and attempt.kept_until is not None:
        # A machine that is too slow is left in time for the fallback, if that is faster.
        gain = max(plan.speed / speed.expected(job, attempt.hardware), 1)
        late = attempt.kept_until + work_s / work.pace(job, attempt) / gain > job.spec.deadline_at
        step.wake_at(job.spec.deadline_at, hung_at := max(work.stalls_at(job), plan.last_call))
        if step.reached(hung_at):
            return "it has stored no checkpoint for too long, and may have hung"
        return too_much if late or step.reached(job.spec.deadline_at) else None
    top_speed = max(placement.speeds_on_offer(step).values(), default=1)
    step.wake_at(plan.last_call, hopeless_at := job.spec.deadline_at - work_s / top_speed)
    if step.reached(hopeless_at):
        return too_much
    if attempt or job.has_enough_machines or not step.reached(plan.last_call):
        return None
    if job.is_held and (job.admitted or job.awaits_parents):
        return "the deadline needs a machine now, and the job waits for other jobs"
    if not market.for_deadline(step, plan):
        return "the deadline needs on-demand now, and none fits budget and max_hourly_cost"
    refused = any(
        scope_key(offer, "on-demand") in job.drought.refusals for offer in step.view.offers
    )
    return "the deadline needs on-demand now, and it was refused" if refused else None
