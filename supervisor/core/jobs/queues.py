"""Requests that wait in a provider's queue: for how long the job counts on them, and keeps them.

A `queued` request is part of its cohort, so the job asks nobody else. A `parked` one is not: the
job goes on as if the pool had refused it, but the request keeps its place and may still start.
"""

import math

from supervisor.core.jobs import deadline, market, moves, room
from supervisor.core.machines import drought, endings
from supervisor.core.machines.placement import Choice
from supervisor.core.machines.pools import scope_key
from supervisor.core.state import Instance
from supervisor.core.step import Step

FIRST_LOOK_S = 15  # even a cluster with room queues a request until its scheduler has looked
MAKING_ROOM_TRIES = 10  # times `retry_max`, for the others to answer before it is asked again


def park(step: Step) -> None:
    """Also withdraws the part of a gang that is left when the rest has gone from the queue."""
    job = step.job
    for instance in job.instances:
        if not instance.is_queued:
            continue
        if not (job.attempt and job.attempt.stop != "now") and not job.has_enough_machines:
            job.drought.refused_since = job.drought.refused_since or step.now
        if instance.state == "queued":
            step.wake_at(ends_at := _patience_ends_at(step, instance))
            if step.reached(ends_at):
                instance.apply("park")
    for instance in parked(step):
        if len(_beside(step, instance)) < job.spec.min_nodes:
            withdraw(step, [instance], "its pool cannot supply the whole gang")


def parked(step: Step) -> list[Instance]:
    return [instance for instance in step.job.instances if instance.state == "parked"]


def _beside(step: Step, instance: Instance) -> list[Instance]:
    """Its cohort, with those that are parked."""
    return [
        i for i in step.job.instances if i.place == instance.place and (i.usable or i.is_queued)
    ]


def _patience_ends_at(step: Step, instance: Instance) -> float:
    timing, cohort = step.view.timing, _beside(step, instance)
    since = max(max(each.queued_at or 0, each.confirmed_at or 0) for each in cohort)
    patience_s = instance.offer.queue_patience_s
    if any(each.exists for each in cohort):
        # Each node that starts gives its gang more time, but it is billed meanwhile.
        patience_s = min(max(patience_s, 2 * timing.retry_max_s), timing.gang_wait_s)
    needed_at = plan.spot_until if (plan := deadline.plan(step)) else math.inf
    if step.job.drought.refused_since is not None:
        needed_at = min(needed_at, market.next_market_at(step, instance.market))
    return min(since + patience_s, max(needed_at, since + FIRST_LOOK_S))


def withdraw(step: Step, requests: list[Instance], why: str) -> None:
    """With a pause, or the next decision could join the same queue again."""
    for instance in requests:
        key = scope_key(instance.offer, instance.market)
        drought.avoid(step, key, step.view.timing.retry_max_s)
        endings.release(step, instance, why)


def withdraw_others(step: Step, cohort: list[Instance]) -> None:
    """If this cohort's pool has answered first."""
    if sum(instance.exists for instance in cohort) >= step.job.spec.min_nodes:
        others = [i for i in step.job.instances if i.is_queued and i.place != cohort[0].place]
        withdraw(step, others, f"{cohort[0].offer.pool} answered first")


def withdraw_pointless(step: Step, members: list[Instance], choices: list[Choice]) -> None:
    """A running job keeps its place wherever it may yet want to go, even between moves."""
    wanted = {(choice.offer.pool, choice.market) for choice in choices}
    if len(members) < step.job.spec.max_nodes:
        wanted.add(members[0].place)
    pointless = [
        instance
        for instance in parked(step)
        if instance.place not in wanted and instance.price >= moves.CHEAPER * members[0].price
    ]
    withdraw(step, pointless, "it is not needed")


def make_room(step: Step, choices: list[Choice]) -> None:
    """A request may start at any moment, so the limits count it. It gives way if they must."""
    job, timing, waiting = step.job, step.view.timing, parked(step)
    if not (waiting and step.view.limits and job.permit.why):
        return
    step.wake_at(*(choice.free_at for choice in choices))
    free = [choice for choice in choices if step.reached(choice.free_at)]
    if not free or not room.has_none_for(step, free):
        return
    # Its place in the queue is worth more than a second question to a pool that has refused.
    untried = any(scope_key(c.offer, c.market) not in job.drought.refusals for c in free)
    since = max(instance.queued_at or 0 for instance in waiting)
    step.wake_at(due_at := since + (FIRST_LOOK_S if untried else timing.gang_wait_s))
    for instance in waiting if step.reached(due_at) else ():
        key = scope_key(instance.offer, instance.market)
        drought.avoid(step, key, MAKING_ROOM_TRIES * timing.retry_max_s)
        endings.release(step, instance, "the limits leave no room to ask other pools beside it")
