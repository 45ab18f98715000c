"""What instances cost, by their cloud's rules."""

import math

from supervisor.core.state import Instance, Job


def is_waived(instance: Instance, until: float) -> bool:
    if instance.launched_at is None or not instance.evicted or instance.drill:
        return False
    return until - instance.launched_at < instance.offer.waived_s


def cost_until(instance: Instance, until: float) -> float:
    """Before any waiver, which cannot be counted on until the machine is gone."""
    if instance.launched_at is None:
        return 0
    until = min(until, instance.billed_until or math.inf)
    until = max(until, instance.launched_at + instance.offer.minimum_billed_s)
    since = instance.launched_at if instance.repriced_at is None else instance.repriced_at
    return instance.accrued + instance.price * max(until - since, 0) / 3600


def disk_cost_until(instance: Instance, until: float) -> float:
    if instance.launched_at is None:
        return 0
    return instance.offer.disk_price * max(until - instance.launched_at, 0) / 3600


def spent(job: Job, now: float) -> float:
    return job.billed + sum(cost_until(instance, now) for instance in job.instances)


def hourly_cost(job: Job) -> float:
    """Counts launches in flight too, unless they were last seen in a queue."""
    return sum(
        instance.price
        for instance in job.instances
        if instance.billed_until is None and not instance.was_last_seen_queued
    )


def money_left(job: Job, now: float) -> float:
    return math.inf if job.spec.budget is None else job.spec.budget - spent(job, now)
