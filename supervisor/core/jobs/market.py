"""Which market, for a job that has nowhere to run; `moves` has the job that is running."""

import math

from supervisor.core import speed
from supervisor.core.jobs import deadline
from supervisor.core.jobs.deadline import Plan
from supervisor.core.machines import (
    billing,
    drought,
    placement,
    prices,
)
from supervisor.core.machines.placement import Choice
from supervisor.core.machines.pools import scope_key
from supervisor.core.spec import Market
from supervisor.core.state import Job
from supervisor.core.step import Step

SHUTDOWN_S = 120  # about what a cloud takes to free the room of a machine that we terminate
FLEX_LEAD_S = 300  # even with room to spare, a flex request is queued for a while
MUCH_CHEAPER = 0.8  # of the price of work in another spot pool


def permits_on_demand(job: Job) -> bool:
    return job.spec.on_demand_after_s is not None or job.spec.deadline_at is not None


def choices_when_idle(step: Step) -> list[Choice]:
    """Where a job with nowhere to run may launch, in the order to try."""
    job = step.job
    if job.spec.market == "on-demand":
        return placement.ranked(step, "on-demand")
    cheap = _spot_and_flex(step)
    if not permits_on_demand(job):
        return _wait_for_room(step, cheap)
    plan = deadline.plan(step)
    if plan:
        step.wake_at(plan.spot_until)
        if step.reached(plan.spot_until) and (rescue := for_deadline(step, plan)):
            return rescue + cheap
    step.wake_at(on_demand_at := fallback_at(step))
    on_demand = placement.ranked(step, "on-demand")
    saving = _cheaper_than_on_demand(cheap, on_demand)
    if saving and not step.reached(on_demand_at):
        return _wait_for_room(step, _wait_for_best_hardware(step, plan, saving) if plan else saving)
    return _untried(step, plan, saving) + on_demand + cheap


def discounted(step: Step) -> list[Choice]:
    """The pools of every market below on-demand that the job may use."""
    markets = [market for market in step.job.spec.markets if market != "on-demand"]
    return [choice for market in markets for choice in placement.ranked(step, market)]


def _spot_and_flex(step: Step) -> list[Choice]:
    spec = step.job.spec
    own = placement.ranked(step, spec.market)
    if "flex" not in spec.markets[1:] or not (flex := placement.ranked(step, "flex")):
        return own
    limit = min(choice.work_price for choice in flex)
    saving = [choice for choice in own if choice.work_price < limit]
    step.wake_at(moment := flex_at(step))
    if saving and not step.reached(moment):
        return saving
    first = _untried(step, deadline.plan(step), saving)
    return first + flex + [choice for choice in own if choice not in first]


def _untried(step: Step, plan: Plan | None, choices: list[Choice]) -> list[Choice]:
    """Each pool gets one try before a fallback; asking them all again would never end."""
    return [
        choice
        for choice in choices
        if scope_key(choice.offer, choice.market) not in step.job.drought.refusals
        and not drought.is_churning(step.job)
        and not (plan and is_too_slow(step, plan, choice, step.now))
    ]


def next_market_at(step: Step, market: Market) -> float:
    """When a job that has had nothing from this market turns to a dearer one, if ever."""
    if market == "on-demand":
        return math.inf
    return min(fallback_at(step), flex_at(step) if market == "spot" else math.inf)


def flex_at(step: Step) -> float:
    """When a job that is refused spot turns to flex, if ever: in time to spare it on-demand."""
    spec = step.job.spec
    if spec.flex_after_s is None or "flex" not in spec.markets[1:]:
        return math.inf
    if all(offer.flex_price is None for offer in step.view.offers):
        return math.inf
    return min(_dry_since(step) + spec.flex_after_s, fallback_at(step) - FLEX_LEAD_S)


def _dry_since(step: Step) -> float:
    since = drought.since(step.job)
    return step.now if since is None else since


def fallback_at(step: Step) -> float:
    """When a job that is refused spot or flex turns to on-demand, if ever."""
    job, since = step.job, _dry_since(step)
    moment = math.inf if job.spec.on_demand_after_s is None else since + job.spec.on_demand_after_s
    if (plan := deadline.plan(step)) and _may_buy_time(step, plan):
        return min(moment, plan.wait_until)
    return moment


def _cheaper_than_on_demand(spot: list[Choice], on_demand: list[Choice]) -> list[Choice]:
    limit = on_demand[0].work_price if on_demand else None
    return [choice for choice in spot if not prices.is_near_on_demand(choice.work_price, limit)]


def _wait_for_room(step: Step, spot: list[Choice]) -> list[Choice]:
    """A pool that one of our own machines is just leaving is worth a short wait."""
    since = step.job.drought.refused_since
    since = step.now if since is None else since
    freeing = [
        choice.cost
        for choice in spot
        if (step.stats(choice.offer, choice.market).vacated_at or -math.inf) > since - SHUTDOWN_S
    ]
    limit = placement.MUCH_DEARER * min(freeing, default=math.inf)
    return [not_before(c, since + SHUTDOWN_S) if c.cost > limit else c for c in spot]


def _wait_for_best_hardware(step: Step, plan: Plan, spot: list[Choice]) -> list[Choice]:
    """A job with slack to spare waits for the accelerator on which its work costs much less."""
    spec, best = step.job.spec, min(spot, key=lambda choice: choice.work_price)
    if not spec.speeds or spec.on_demand_after_s is not None:
        return spot
    until = plan.wait_until

    def is_dearer(choice: Choice) -> bool:
        other = choice.offer.hardware != best.offer.hardware
        return other and best.work_price < MUCH_CHEAPER * choice.work_price

    if is_too_slow(step, plan, best, until):
        return spot
    return [not_before(choice, until) if is_dearer(choice) else choice for choice in spot]


def not_before(choice: Choice, moment: float) -> Choice:
    return choice._replace(free_at=max(choice.free_at, moment))


def is_too_slow(step: Step, plan: Plan, choice: Choice, launch_at: float) -> bool:
    """Slower than the fallback, so that working there spends slack, and more than the job has."""
    assured = speed.assured(step.job, choice.offer.hardware)
    lost_s = plan.left_s * (plan.speed / assured - 1)
    return lost_s >= 1 and launch_at + lost_s > plan.wait_until


def for_deadline(step: Step, plan: Plan) -> list[Choice]:
    """On-demand pools in which to finish. One that the budget would stop half-way is no use."""
    money, work_s = billing.money_left(step.job, step.now), plan.left_s * plan.speed
    return [
        choice
        for choice in placement.ranked(step, "on-demand")
        if prices.price_of_work(step, [choice], work_s + plan.times.restart_s * choice.speed)
        <= money
    ]


def _may_buy_time(step: Step, plan: Plan) -> bool:
    """A budget that cannot pay for all the rest on on-demand must still cover it on spot."""
    spec = step.job.spec
    if (spec.budget is None and spec.max_hourly_cost is None) or for_deadline(step, plan):
        return True
    on_demand, spot = placement.ranked(step, "on-demand"), placement.ranked(step, spec.market)
    stint = prices.price_of_work(step, on_demand, plan.worthwhile_s * plan.speed)
    rest = prices.price_of_work(step, spot, (plan.left_s + plan.reserve_s) * plan.speed)
    affordable = stint + rest < billing.money_left(step.job, step.now)
    return affordable and not step.reached(plan.spot_until)
