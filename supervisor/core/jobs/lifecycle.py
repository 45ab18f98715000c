"""The one function that decides: `decide`.

    pending ──► starting ──► running ──► succeeded
                    ▲           │  ▲         failed      ──resume──► recovering
                    └─ refused  ▼  │         cancelled
                            recovering

A decision has three parts. Observations are folded into the state; the state is compared with what
the job should have, which ends and starts attempts and requests and releases instances; then what
the agents and the pager should be told is worked out afresh. Nothing depends on an observation
arriving once or in order, and deciding again with nothing new changes nothing.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from supervisor.core import observations as seen
from supervisor.core.effects import Effect, due_effects, pending_call
from supervisor.core.jobs import (
    attempts,
    budget,
    capacity,
    clock,
    paging,
    replicas,
    reports,
    room,
    runtime,
    steering,
    window,
)
from supervisor.core.jobs.explain import explain
from supervisor.core.limits import NOTHING
from supervisor.core.machines import (
    drought,
    endings,
    estimates,
    evictions,
    launches,
    prices,
    probes,
    runs,
    startup,
)
from supervisor.core.machines.pools import UNKNOWN, PoolEvent, View, learn
from supervisor.core.replica_state import ServiceStatus
from supervisor.core.state import End, Event, Instance, Job, Orders, Permit, Phase
from supervisor.core.step import Step

CANCEL_GRACE_S = 20


class Decision(NamedTuple):
    job: Job
    effects: list[Effect]
    events: list[Event]
    pool_events: list[PoolEvent]  # for `pools.learn`
    wake_at: float | None
    probe: Instance | None = None  # to launch, if this job can claim its pool; see `probes`


def decide(job: Job, observations: Iterable[seen.Observation], view: View, now: float) -> Decision:
    step = Step(job, view, now)
    for observation in observations:
        _observe(step, observation)
    job = step.job

    prices.follow(step)
    _settle(step)
    _wait_for_parents(step)
    _apply_own_pool_events(step)
    # Before as well as after, or an attempt stopped for the budget would be followed by another.
    budget.enforce(step)
    runtime.enforce(step)
    stopping = budget.is_stopping(step) or runtime.is_used_up(job, now)
    if job.outcome is None and not stopping and _may_begin(step):
        _arrange(step)
    budget.enforce(step)
    if job.replica:
        replicas.wind_down(step, job.replica)
    if job.outcome is not None:
        _wind_down(step)
    _settle(step)
    if job.replica:
        replicas.check_serving(step, job.replica)
    room.settle(step)

    _track_phase(step)
    _write_orders(step)
    job.conditions = paging.conditions(step)
    for instance in job.instances:
        if pending_call(instance):
            step.wake_at(instance.call_at)
    wake_at = None if math.isinf(step.next_wake_at) else step.next_wake_at
    return Decision(job, due_effects(job, now), step.events, step.pool_events, wake_at, step.probe)


def _arrange(step: Step) -> None:
    if replica := step.job.replica:
        replicas.arrange(step, replica)
    else:
        capacity.arrange(step)


def _observe(step: Step, observation: seen.Observation) -> None:
    job = step.job
    match observation:
        case seen.Launched():
            launches.on_launched(step, observation)
        case seen.Published():
            # An old revision that lands late has overwritten the new one, which is then sent again.
            job.published_revision = observation.revision
        case seen.ClockSetBack():
            clock.set_back(step, observation.by_s)
        case seen.Cancel():
            steering.cancel(step)
        case seen.Resume():
            steering.resume(step, observation)
        case seen.Revise():
            steering.revise(step, observation)
        case seen.Amend():
            steering.amend(step, observation)
        case seen.Remove():
            job.removed = job.removed or (job.outcome is not None and not job.instances)
        case seen.Grant() | seen.Recall() | seen.Revoke() | Permit() | ServiceStatus():
            _hear_admission(step, observation)
        case _:
            if instance := job.instance(observation.instance) or probes.adopt(step, observation):
                _observe_instance(step, instance, observation)


def _observe_instance(step: Step, instance: Instance, observation: seen.Observation) -> None:
    if isinstance(observation, seen.Gone | seen.Silent) and observation.last_report:
        reports.on_report(step, instance, observation.last_report)
    match observation:
        case seen.Reported():
            reports.on_report(step, instance, observation)
        case seen.LaunchRefused():
            launches.on_refused(step, instance, observation)
        case seen.CallFailed():
            launches.on_call_failed(step, instance, observation)
        case seen.Terminating():
            endings.on_terminating(step, instance)
        case seen.Noticed():
            launches.presume(step, instance)
            evictions.on_notice(step, instance, observation)
        case seen.Drill():
            evictions.on_drill(step, instance, observation)
        case seen.Visit():
            steering.visit(step, instance, observation)
        case seen.Gone():
            endings.on_gone(step, instance, observation)
        case seen.Silent():
            endings.write_off(step, instance, step.now)
            endings.release(step, instance, "its heartbeat stopped long ago")


def _hear_admission(
    step: Step, news: seen.Grant | seen.Recall | seen.Revoke | Permit | ServiceStatus
) -> None:
    match news:
        case Permit():
            _follow_permit(step, news)
        case ServiceStatus():
            replicas.on_status(step, news)
        case _:
            _follow_admission(step, news)


def _follow_admission(step: Step, ruling: seen.Grant | seen.Recall | seen.Revoke) -> None:
    job = step.job
    if ruling.number <= job.grant_number:
        return
    job.grant_number = ruling.number
    if job.replica:
        replicas.follow(step, job.replica, ruling)
    elif isinstance(ruling, seen.Revoke):
        steering.cancel(step)
    elif isinstance(ruling, seen.Grant):
        job.admitted, job.budget_low = True, ruling.budget_low
        job.spec = replace(job.spec, market=ruling.market, budget=ruling.budget)


def _follow_permit(step: Step, permit: Permit) -> None:
    job = step.job
    if permit.number <= job.permit.number:
        return
    awaited, job.permit = job.awaits_parents, replace(permit, owner="", counted=NOTHING)
    if awaited and not job.awaits_parents and job.outcome is None:
        step.log("unblocked", "all that it waited for has succeeded")


def _wait_for_parents(step: Step) -> None:
    """An attempt of the version before may go on. Nothing else is launched or kept."""
    job = step.job
    if job.outcome is None and job.spec.group is None:
        job.admitted = not job.awaits_parents
    if job.outcome is None and job.awaits_parents:
        job.drought.refused_since = None
        steering.release_idle(step, job.instances, "the job waits for another")


def _settle(step: Step) -> None:
    """Draw the consequences of what has happened to machines, for the attempt on them."""
    job = step.job
    startup.check_deadlines(step)
    runs.give_notice(step)
    endings.check_notices(step)
    if job.attempt:
        attempts.advance(step, job.attempt)
    if job.attempt and job.drought.early_deaths:
        survived_at = job.attempt.assigned_at + drought.EARLY_DEATH_S
        step.wake_at(survived_at)
        if step.reached(survived_at):
            job.drought.early_deaths, job.drought.early_deaths_since = 0, None


def _apply_own_pool_events(step: Step) -> None:
    """The pool that has just refused or evicted this job must not be its next choice."""
    if step.pool_events:
        pool_stats = dict(step.view.pool_stats)
        for pool_event in step.pool_events:
            pool_stats[pool_event.key] = learn(
                pool_stats.get(pool_event.key, UNKNOWN), pool_event, step.view.timing
            )
        step.view = replace(step.view, pool_stats=pool_stats)


def _may_begin(step: Step) -> bool:
    job = step.job
    if not job.admitted or job.awaits_parents:
        return False
    if job.begun:
        return True
    opens_at = window.next_start(job.spec, step.now)
    step.wake_at(opens_at)
    return step.reached(opens_at)


def _wind_down(step: Step) -> None:
    """An ended job's last attempt may save, so that it can be resumed. All else goes at once,
    unless `keep_failed` holds it."""
    job, attempt = step.job, step.job.attempt
    if attempt:
        grace_s = min(CANCEL_GRACE_S, step.view.timing.stop_grace_s)
        cause: End = "budget" if job.failure == "budget_exhausted" else "cancelled"
        attempts.stop(step, attempt, "now", cause, grace_s)
        attempts.advance(step, attempt)
    kept = _kept_for_a_look(step)
    steering.release_idle(step, [i for i in job.instances if i.id not in kept], "the job has ended")


def _kept_for_a_look(step: Step) -> tuple[str, ...]:
    job = step.job
    if job.machines_kept_until is None:
        return ()
    step.wake_at(job.machines_kept_until)
    members = job.past_attempts[-1].members
    kept = tuple(i.id for i in job.instances if i.usable and i.id in members)
    if step.reached(job.machines_kept_until) or not kept:
        job.machines_kept_until = None
        return ()
    return kept


def _track_phase(step: Step) -> None:
    job, attempt = step.job, step.job.attempt
    phase: Phase
    since = step.now
    if attempt and attempt.running_at is not None:
        phase, since = "running", attempt.running_at
    elif attempt:
        phase = "restoring"
    elif job.outcome or (job.replica and not job.admitted):
        phase = "ended"
    else:
        phase = "booting" if job.has_enough_machines else "waiting"
    if phase != job.phase:
        since = min(max(since, job.phase_since), step.now)
        total_s = job.phase_totals_s.get(job.phase, 0) + since - job.phase_since
        job.phase_totals_s = {**job.phase_totals_s, job.phase: total_s}
        job.phase, job.phase_since = phase, since
    # Last, because the time that a phase took moves the fallback that the reason names.
    if job.outcome is None:
        job.reason = explain(step, phase)


def _write_orders(step: Step) -> None:
    job, orders = step.job, step.job.orders
    if not job.instances:
        return
    if attempt := job.attempt:
        if attempt.number != orders.attempt:
            newest = job.checkpoint
            orders = Orders(
                attempt=attempt.number,
                members=attempt.members,
                addresses=attempt.addresses,
                checkpoint_interval_s=estimates.checkpoint_interval_s(step, attempt),
                last_try=attempts.is_last_try(job),
                after_early_crash=attempts.after_early_crash(job),
                checkpoint=(newest.attempt, newest.sequence) if newest else None,
                stop_by=orders.stop_by,
            )
        orders = replace(orders, stop=attempt.stop, stop_grace_s=attempt.stop_grace_s)
    elif (
        orders.attempt
        and orders.stop != "now"
        and any(i.id in orders.members for i in job.instances)
    ):
        # A member that was given up for lost may be alive, and only cut off.
        orders = replace(orders, stop="now", stop_grace_s=0)
    stop_by = budget.earliest_end(step)
    if stop_by is not None and orders.stop_by is not None and abs(stop_by - orders.stop_by) < 1:
        stop_by = orders.stop_by
    orders = replace(
        orders,
        dismissed=tuple(i.id for i in job.instances if i.released and not i.drill),
        drills=tuple((i.id, i.dies_at) for i in job.instances if i.drill and i.dies_at is not None),
        visits=tuple((i.id, i.visited_until) for i in job.instances if i.visited_until),
        run_ends=runs.ends(step),
        rewind=job.rewind,
        stop_by=stop_by,
    )
    if orders != job.orders:
        job.orders = orders
        job.orders_revision += 1
