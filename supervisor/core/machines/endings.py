"""How machines end: released, written off, and at last gone and billed."""

import math

from supervisor.core.machines import billing, drought, evictions
from supervisor.core.machines.pools import (
    SCOPES,
    UNKNOWN,
    PoolEvent,
    Refusal,
    backoff_s,
    scope_key,
)
from supervisor.core.observations import Gone
from supervisor.core.state import (
    HISTORY_KEPT,
    Bill,
    Exit,
    Instance,
)
from supervisor.core.step import Step

TERMINATE_AGAIN_S = 30
WAIVER_PATIENCE_S = 60
MAX_BOOT_FAILURES = 10


def on_terminating(step: Step, instance: Instance) -> None:
    if instance.terminating:
        instance.call_at = step.now + TERMINATE_AGAIN_S
        instance.failed_calls, instance.failing_since, instance.error = 0, None, ""


def release(step: Step, instance: Instance, why: str) -> None:
    if not instance.apply("release"):
        return
    instance.released_at = step.now
    instance.call_at, instance.failed_calls, instance.failing_since = 0, 0, None
    if instance.has_run and not instance.evicted:
        key = scope_key(instance.offer, instance.market)
        step.pool_events.append(PoolEvent(key, "vacated", step.now))
    step.log("released", f"removing the machine: {why}", instance)


def write_off(step: Step, instance: Instance, at: float) -> None:
    """Expect nothing more of this machine, which the job had not finished with."""
    job, attempt = step.job, step.job.attempt
    if not instance.apply("write_off"):
        return
    if attempt and instance.id in attempt.members:
        if instance.id not in attempt.exits:
            noticed = instance.evicted and instance.dies_at is not None
            ending = Exit(kind="evicted" if noticed else "lost", at=at)
            attempt.exits = {**attempt.exits, instance.id: ending}
    elif not instance.has_run and not attempt:
        drought.count_early_death(step, 1 / job.spec.max_nodes)


def on_gone(step: Step, instance: Instance, gone: Gone) -> None:
    job = step.job
    if instance.launched_at is None:
        if instance.is_queued:
            _explain_drop(step, instance, gone)
        if gone.lingers:
            release(step, instance, "it has stopped")
        elif instance.apply("end"):
            job.instances.remove(instance)
        return
    at = max(instance.launched_at, step.now if gone.at is None else min(gone.at, step.now))
    at = min(at, instance.billed_until or at)
    if not instance.released:
        _explain_loss(step, instance, gone, at)
        write_off(step, instance, at)
    if gone.lingers:
        if not gone.billed:
            instance.billed_until = at
        release(step, instance, "it has stopped")
        return

    waived = billing.is_waived(instance, at) and _was_taken_back(step, instance, gone)
    bill = Bill(
        instance=instance.id,
        pool=instance.offer.pool,
        market=instance.market,
        launched_at=instance.launched_at,
        ended_at=at,
        cost=0 if waived else billing.cost_until(instance, at),
        on_demand_price=instance.offer.on_demand_price,
        ready_at=instance.ready_at,
        evicted=instance.evicted,
        waived=waived,
    )
    instance.apply("end")
    job.instances.remove(instance)
    job.bills = (*job.bills, bill)[-HISTORY_KEPT:]
    job.billed += bill.cost
    job.billed_s += at - bill.launched_at
    job.disk_cost += billing.disk_cost_until(instance, at)
    step.pool_events.append(
        PoolEvent(scope_key(instance.offer, bill.market), "ended", at, at - bill.launched_at)
    )
    # Where quota had no room for an overlap, the replacement can launch now.
    for scope in SCOPES[1:]:
        key = scope_key(instance.offer, instance.market, scope)
        refusal = step.view.pool_stats.get(key, UNKNOWN).refusal
        if refusal and refusal.cause == "quota":
            step.pool_events.append(PoolEvent(key, "freed", step.now))
    step.log("gone", f"the machine is gone; it cost ${bill.cost:.2f}", instance)


def _explain_drop(step: Step, instance: Instance, gone: Gone) -> None:
    """Of a request that never left its queue. It expired, was cancelled, or could not start."""
    if gone.lingers and gone.reason and not gone.evicted:
        boot_failed(step, instance, gone.reason)
        return
    why = gone.reason or "the request left the queue without starting"
    step.log("dropped", f"{instance.offer.pool} ({instance.market}): {why}", instance)
    drought.avoid(step, scope_key(instance.offer, instance.market), step.view.timing.retry_max_s)
    drought.note_refusal(step, instance, Refusal("capacity", why))


def _was_taken_back(step: Step, instance: Instance, gone: Gone) -> bool:
    """A notice that ran out is good evidence, but its agent may have ended the machine first.

    So a budget rests on the cloud's word alone.
    """
    if gone.evicted is not None or step.job.spec.budget is not None:
        return bool(gone.evicted)
    return instance.dies_at is not None and instance.dies_at <= (instance.released_at or math.inf)


def _explain_loss(step: Step, instance: Instance, gone: Gone, at: float) -> None:
    expected = instance.dies_at is not None
    # Where the cloud gives no reason, a spot machine that was working and vanished was evicted.
    presumed = instance.market == "spot" and not expected and instance.report_sequence >= 0
    if not instance.evicted and (presumed if gone.evicted is None else gone.evicted):
        evictions.count(step, instance, at)
    if not expected:
        loss = f"the machine in {instance.offer.pool} died without notice"
        step.log("lost", f"{loss}: {gone.reason}" if gone.reason else loss, instance)
    if not instance.evicted and instance.ready_at is None:
        boot_failed(
            step,
            instance,
            gone.reason or "it went away before it was ready; see its console output",
        )


def boot_failed(step: Step, instance: Instance, why: str) -> None:
    job = step.job
    job.streaks.boot_failures += 1
    cooldown_s = backoff_s(
        job.streaks.boot_failures, 20 * step.view.timing.retry_max_s, instance.id
    )
    drought.avoid(step, scope_key(instance.offer, instance.market), cooldown_s)
    drought.note_refusal(step, instance, Refusal("boot_failed", why))
    if job.streaks.boot_failures >= MAX_BOOT_FAILURES * job.spec.max_nodes and not job.attempt:
        count = job.streaks.boot_failures
        reason = f"{count} machines in a row failed to boot; the last: {why}"
        step.end_job("failed", reason)


def check_notices(step: Step) -> None:
    """Give up on machines whose notice has run out."""
    for instance in step.job.instances:
        if instance.dies_at is not None and not instance.terminating:
            _check_notice(step, instance, instance.dies_at)


def _check_notice(step: Step, instance: Instance, dies_at: float) -> None:
    attempt = step.job.attempt
    working = attempt and instance.id in attempt.members and instance.id not in attempt.exits
    # A machine that we terminate is billed in full, so leave a free one to the cloud.
    free = billing.is_waived(instance, dies_at)
    if working or free:
        step.wake_when_overdue(dies_at)
        if not step.overdue(dies_at):
            return
    write_off(step, instance, min(dies_at, step.now))
    release_at = dies_at + WAIVER_PATIENCE_S if free else step.now
    step.wake_at(release_at)
    if step.reached(release_at):
        release(step, instance, "its work is over")
