"""Saving and stopping before the money runs out."""

from collections.abc import Iterable

from supervisor.core.jobs import attempts
from supervisor.core.machines import (
    billing,
    endings,
)
from supervisor.core.machines.placement import Choice, affordable_nodes
from supervisor.core.machines.pools import PoolOffer
from supervisor.core.spec import Market
from supervisor.core.state import Instance
from supervisor.core.step import Step

WARN_AT = 0.8
TERMINATE_S = 60


def _margin_s(step: Step, budget: float, hourly: float) -> float:
    """Half is for saving and half for being terminated. Never over a fifth of a small budget."""
    saving_s = step.view.timing.stop_grace_s + max(step.job.measures.upload_s, default=0)
    return min(saving_s + max(saving_s, TERMINATE_S), 0.2 * budget / hourly * 3600)


def moment_of(step: Step, share: float) -> float | None:
    """When this share of the budget will have been spent, at the present rate."""
    return _moment(step, share, [i for i in step.job.instances if not i.was_last_seen_queued])


def earliest_end(step: Step) -> float | None:
    """The same for all of it, had each queued request started just after it was last seen.

    Agents keep to this, so the budget holds when a request starts with no controller watching.
    """
    return _moment(step, 1, step.job.instances)


def _moment(step: Step, share: float, instances: list[Instance]) -> float | None:
    job = step.job
    hourly = _hourly(instances)
    if job.spec.budget is None or hourly <= 0:
        return None
    left = share * job.spec.budget - billing.spent(job, step.now) - _in_flight(step, instances)
    return step.now + left / hourly * 3600


def _hourly(instances: Iterable[Instance]) -> float:
    return sum(instance.price for instance in instances if instance.billed_until is None)


def _in_flight(step: Step, instances: Iterable[Instance]) -> float:
    """A launch in flight is taken to have been billed from the moment it was asked for."""
    unconfirmed = (instance for instance in instances if not instance.exists)
    return (
        sum(i.price * (step.now - (i.queued_until or i.requested_at)) for i in unconfirmed) / 3600
    )


def _covers(step: Step, offer: PoolOffer, market: Market, count: int) -> bool:
    """Whether what is left pays for these machines to boot and to stop again."""
    job = step.job
    added = (offer.price(market) or 0) * count
    if job.spec.budget is None or (added <= 0 < job.spec.budget):
        return True
    left = job.spec.budget - billing.spent(job, step.now)
    left -= _in_flight(step, (i for i in job.instances if i.was_last_seen_queued))
    hourly = _hourly(job.instances) + added
    if left <= 0 or hourly <= 0:
        return False
    boot_s = min(job.measures.boot_s, default=offer.boot_s)
    needed_s = max(offer.minimum_billed_s, boot_s) + _margin_s(step, job.spec.budget, hourly)
    return left > hourly * needed_s / 3600


def narrow(step: Step, choices: list[Choice]) -> list[Choice]:
    """A pool that is too expensive must not end a job that could wait for a cheaper one."""
    spec = step.job.spec
    if spec.budget is None:
        return choices
    covered = [
        c for c in choices if _covers(step, c.offer, c.market, affordable_nodes(spec, c.price))
    ]
    return covered or choices


def allows_launch(step: Step, offer: PoolOffer, market: Market, count: int) -> bool:
    """A job that cannot pay for a machine is over, once those that are going have been billed."""
    job = step.job
    if job.spec.budget is None or _covers(step, offer, market, count):
        return True
    if not job.attempt and all(i.usable and not i.is_queued for i in job.instances):
        _exhaust(step, job.spec.budget)
    return False


def _withdraw_what_it_could_not_pay(step: Step) -> None:
    """That a request may have started is a reason to withdraw it, and none to end the job."""
    job = step.job
    queued = [instance for instance in job.instances if instance.is_queued and instance.price]
    if not queued or job.spec.budget is None or (ends_at := earliest_end(step)) is None:
        return
    step.wake_at(due_at := ends_at - _margin_s(step, job.spec.budget, _hourly(job.instances)))
    for instance in queued if step.reached(due_at) else ():
        endings.release(step, instance, "the budget may not cover it")


def enforce(step: Step) -> None:
    job = step.job
    _withdraw_what_it_could_not_pay(step)
    runs_out_at = moment_of(step, 1)
    if job.spec.budget is None or runs_out_at is None or all(i.terminating for i in job.instances):
        return
    margin_s = _margin_s(step, job.spec.budget, billing.hourly_cost(job))
    save_at, release_at = runs_out_at - margin_s, runs_out_at - margin_s / 3
    step.wake_at(save_at, release_at)
    if not step.reached(save_at):
        return
    if job.attempt and job.attempt.stop_cause != "budget":
        attempts.stop(step, job.attempt, "now", "budget", margin_s / 2)
        step.log("stopping", "the budget is nearly spent: saving and stopping")
    # Machines that are under notice may yet be taken back for free.
    may_wait = job.attempt or not any(instance.usable for instance in job.instances)
    if may_wait and not step.reached(release_at):
        return
    _exhaust(step, job.spec.budget)
    for instance in job.instances:
        endings.write_off(step, instance, step.now)
        endings.release(step, instance, "the budget is spent")


def is_stopping(step: Step) -> bool:
    return step.job.attempt is not None and step.job.attempt.stop_cause == "budget"


def _exhaust(step: Step, budget: float) -> None:
    job = step.job
    if job.outcome is None:
        whose = "its group's budget" if job.spec.group else f"its budget of ${budget:.2f}"
        step.end_job("failed", f"stopped to stay within {whose}", "budget_exhausted")
