"""A job's side of the limits: it says what room it wants, and launches only into what it has.

Room comes by a `Permit` alone. The job may give any of it up, and does so as soon as it can.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from supervisor.core.jobs import window
from supervisor.core.limits import NOTHING, Limits, Room
from supervisor.core.machines import placement, quotas
from supervisor.core.machines.placement import Choice
from supervisor.core.machines.pools import scope_key
from supervisor.core.spec import Market
from supervisor.core.state import Demand, Instance, Permit
from supervisor.core.step import Step


def taken(limits: Limits, instances: Iterable[Instance]) -> Room:
    """A machine counts from the request for it until its cloud says that it is gone."""
    room = NOTHING
    for instance in instances:
        price = instance.price if instance.billed_until is None else 0
        room = room.plus(Room(1, instance.offer.gpus, price))
    return room if room is NOTHING else limits.counted(room)


def in_use(limits: Limits, instances: Iterable[Instance]) -> Room:
    """By the machines that are not on their way out."""
    return taken(limits, (i for i in instances if i.usable or i.is_queued))


def ask(
    step: Step, choices: list[Choice], cohort: Sequence[Instance] = (), *, spare: bool = False
) -> None:
    """The job wants this cohort made whole in one of these pools, best first."""
    job, limits = step.job, step.view.limits
    if not limits:
        return
    # With no choice, the limits themselves may have ruled out every pool.
    nodes = [_node(limits, choice) for choice in choices] or _nodes_on_offer(
        step, limits, job.spec.market
    )
    if not nodes or (spare and not choices):
        return
    everything = taken(limits, job.instances)
    smallest = min(nodes).times(max(job.spec.min_nodes - len(cohort), spare))
    least = smallest.plus(everything if spare else taken(limits, cohort))
    most = least
    for choice, node in zip(choices, nodes, strict=False):
        missing = placement.affordable_nodes(job.spec, choice.price) - len(cohort)
        most = most.at_least(everything.plus(node.times(missing)))
        refused = scope_key(choice.offer, choice.market) in job.drought.refusals
        if step.reached(choice.free_at) and not refused:
            break  # it has no use yet for the pools after this one
    step.demand = Demand(least=least, most=most, spare=spare) if any(most) else None


def narrow(step: Step, choices: list[Choice]) -> list[Choice]:
    """A job waits for the answer to its demand before it makes do with a lesser pool."""
    if not (step.view.limits and step.job.permit.why):
        return choices
    return [c for c in choices if nodes_that_fit(step, c, step.job.spec.min_nodes)]


def nodes_that_fit(step: Step, choice: Choice, count: int, cohort: Sequence[Instance] = ()) -> int:
    """How many of these to add to the cohort now. Too few to make a gang are none."""
    job, limits = step.job, step.view.limits
    if not limits:
        return count
    node = _node(limits, choice)

    def beside(there: Room) -> int:
        free = job.permit.room.minus(there)
        return next((n for n in range(count, 0, -1) if node.times(n).within(free)), 0)

    now = beside(taken(limits, job.instances))
    # An elastic gang would stay small if it did not wait for its old machines to go.
    enough = now == beside(in_use(limits, job.instances))
    return now if enough and now + len(cohort) >= job.spec.min_nodes else 0


def is_refused(step: Step) -> bool:
    """Whether the job lacks even the least that it has just asked for."""
    demand = step.demand
    return bool(demand and not demand.spare and not demand.least.within(step.job.permit.room))


def has_none_for(step: Step, choices: list[Choice]) -> bool:
    """Even a job that has its room may find it taken by its own machines that are leaving."""
    least = step.job.spec.min_nodes
    return bool(step.demand) and not any(nodes_that_fit(step, c, least) for c in choices)


def objection(step: Step, market: Market) -> str | None:
    """Why the limits rule out every pool of this market that would otherwise do."""
    limits = step.view.limits
    if not limits or not (nodes := _nodes_on_offer(step, limits, market)):
        return None
    objections = [limits.objection(node.times(step.job.spec.min_nodes)) for node in sorted(nodes)]
    return objections[0] if all(objections) else None


def must_stop_first(step: Step, choices: list[Choice]) -> bool:
    """For a move that cannot be put off: its new machines fit only once the old ones are gone."""
    if not choices:
        return False
    ask(step, choices)
    return step.demand is not None and not is_refused(step) and not narrow(step, choices)


def settle(step: Step) -> None:
    """Store what the job wants, and give up what it has no use for."""
    job, limits, permit = step.job, step.view.limits, step.job.permit
    if job.outcome:
        job.demand, job.quota_waits = None, {}
        _keep(step, Permit(number=permit.number))
        return
    if limits and not (job.admitted or job.attempt or job.replica) and _could_start(step):
        # So that it takes its place in the order in the same moment as it gets its turn.
        ask(step, placement.ranked(step, job.spec.market))
    if not _demand_stands(step):
        job.demand = step.demand
    if step.places is not None and not job.has_enough_machines:
        job.quota_waits = quotas.waits(step, step.places)
    else:
        job.quota_waits = {}

    if job.demand is None:
        room = permit.room.at_most(in_use(limits, job.instances)) if limits else NOTHING
        permit = replace(permit, room=room)
    if not job.quota_waits:
        permit = replace(permit, quotas=())
    if not (job.demand or job.quota_waits or job.awaits_parents):
        permit = replace(permit, why="")
    _keep(step, permit)


def _keep(step: Step, permit: Permit) -> None:
    if permit != step.job.permit:  # the default is left out of the record only if it is untouched
        step.job.permit = permit


def _could_start(step: Step) -> bool:
    return window.next_start(step.job.spec, step.now) <= step.now


def _demand_stands(step: Step) -> bool:
    job, limits = step.job, step.view.limits
    old, fresh = job.demand, step.demand
    if old is None or not limits or not limits.counts(old.most):
        return False
    if fresh is None:
        # A launch may yet be refused, and an attempt that is stopping will need another.
        launching = not job.has_enough_machines and any(i.usable for i in job.instances)
        return launching or bool(job.attempt and job.attempt.stop)
    if job.instances or not job.lacks_room:
        return False
    # Prices move, and 10,000 waiting jobs must not follow them: each does when its room comes.
    same_machines = old.least._replace(hourly_cost=0) == fresh.least._replace(hourly_cost=0)
    return same_machines and old.least.within(limits.ceiling)


def _node(limits: Limits, choice: Choice) -> Room:
    return limits.counted(Room(1, choice.offer.gpus, choice.price))


def _nodes_on_offer(step: Step, limits: Limits, market: Market) -> list[Room]:
    spec = step.job.spec
    return [
        limits.counted(Room(1, offer.gpus, price))
        for offer in step.view.offers
        if (price := offer.price(market)) is not None
        and placement.affordable_nodes(spec, price) >= spec.min_nodes
    ]
