"""When to leave machines that still work: for new code, the deadline, advice or the price."""

import math
from typing import NamedTuple

from supervisor.core import speed, work
from supervisor.core.jobs import budget, deadline, market
from supervisor.core.jobs.deadline import Plan
from supervisor.core.machines import (
    advice,
    billing,
    drought,
    estimates,
    placement,
    prices,
    runs,
)
from supervisor.core.machines.estimates import Times
from supervisor.core.machines.placement import Choice
from supervisor.core.state import Attempt, Instance
from supervisor.core.step import Step

CHEAPER = 0.85  # a move for the price alone must get it under this share
PAUSE_PAYS = 2  # times its cost, before on-demand is given up on the chance of spot
FLAPS = 3  # this many short lives in a row, and a pool has to prove itself
MOVE_PAYS = 2  # times its cost, before one spot pool is left for another
LONGEST_STAY_S = 8 * 3600  # that a job owes a spot pool, however often it has moved
LONGEST_PROBATION_S = 1200  # under the time for which an agent waits for an attempt


class Move(NamedTuple):
    why: str
    choices: list[Choice]
    pause: bool = False  # stop with nowhere to go
    not_before: float = 0  # however soon the new machines are ready
    stop_by: float | None = None  # cannot wait for a checkpoint
    optional: bool = False  # an elastic gang does not shrink for it, and may grow instead


def wanted(
    step: Step, attempt: Attempt, members: list[Instance], spares: list[Instance]
) -> Move | None:
    """Where a running job should go instead, if anywhere. `spares` are on their way already."""
    job, plan = step.job, deadline.plan(step)
    if prices.is_over_limit(job, members):
        return Move("the price has passed max_hourly_cost", [], pause=True)
    is_exposed = _is_exposed(step, plan, attempt, members)
    if job.is_updating:
        urgent = _to_safety(step, plan, spares) if is_exposed else None
        return urgent or _to_new_version(step, attempt, spares)
    may_move = may_interrupt(step, attempt)
    may_flee = is_exposed and (may_move or not job.streaks.setup_failures)
    move = _to_safety(step, plan, spares) if may_flee else None
    if move or not may_move:
        return move
    if attempt.market == "spot":
        return (
            _to_faster(step, plan, attempt, members, spares)
            or _on_advice(step, plan, attempt, members)
            or _off_dear_spot(step, members, spares)
            or _to_cheaper_spot(step, plan, attempt, members, spares)
        )
    if job.checkpoint is None:
        return None
    move = _to_faster(step, plan, attempt, members, spares)
    if move or job.spec.market == "on-demand":
        return move
    cheap = [choice for choice in market.discounted(step) if choice.market != attempt.market]
    if plan and not spares and (why := _reason_to_wait(step, plan, attempt, members, cheap)):
        return Move(why, [], pause=True)
    return _to_cheaper_market(step, plan, attempt, members, spares, cheap)


def _is_exposed(step: Step, plan: Plan | None, attempt: Attempt, members: list[Instance]) -> bool:
    """Whether a deadline has to reckon with these machines being taken before the job is done."""
    if plan is None or attempt.market == "on-demand":
        return False
    since = _working_since(attempt, plan.times)
    return attempt.market == "spot" or not runs.outlast_the_work(step, members, since)


def _to_new_version(step: Step, attempt: Attempt, spares: list[Instance]) -> Move:
    """The attempt stops whether or not there is room elsewhere: its own may be all there is."""
    job, choices = step.job, []
    on_request = estimates.saves_when_asked(job)
    # A machine boots ahead only if it is known how long it will have to wait.
    step.wake_at(stalls_at := work.stalls_at(job))
    expected = on_request or (job.measures.checkpoint_gap_s and not step.reached(stalls_at))
    if expected and (spares or _launch_now_or_wake(step, estimates.times(step), job.stay_until)):
        choices = market.choices_when_idle(step)
        if attempt.market in job.spec.markets[1:]:
            choices += placement.ranked(step, attempt.market)
        choices = budget.narrow(step, choices)
    coming = bool(choices) and (bool(spares) or any(step.reached(c.free_at) for c in choices))
    return Move(f"version {job.version} is waiting", choices, pause=not (on_request and coming))


def may_interrupt(step: Step, attempt: Attempt) -> bool:
    """By choice. A gang that is stopped just as it exits would do its unsaved work again."""
    job = step.job
    if attempt.kept_until is not None and (left_s := work.left_after_checkpoint_s(job)):
        ends_at = attempt.kept_until + left_s / work.pace(job, attempt)
        margin_s = estimates.times(step).handover_s
        step.wake_at(ends_at - margin_s, ends_at + margin_s)
        if step.reached(ends_at - margin_s) and not step.reached(ends_at + margin_s):
            return False
    return step.reached(job.stay_until)


def _to_safety(step: Step, plan: Plan | None, spares: list[Instance]) -> Move | None:
    """So much is unsaved that one more eviction would make the job late."""
    if plan is None:
        return None
    stop_by = plan.too_late + plan.times.boot_s
    step.wake_at(plan.last_call, plan.too_late, stop_by, stalls_at := work.stalls_at(step.job))
    # A job that has hung would only hang at a higher price.
    if not step.reached(plan.last_call) or step.reached(stalls_at):
        return None
    on_the_way = {spare.offer.pool for spare in spares if spare.market == "on-demand"}
    if on_the_way and (estimates.saves_when_asked(step.job) or not step.reached(stop_by)):
        choices = [c for c in placement.ranked(step, "on-demand") if c.offer.pool in on_the_way]
    elif not step.reached(plan.too_late):
        choices = market.for_deadline(step, plan)
    else:
        return None
    return Move("the deadline has no room for another eviction", choices, stop_by=stop_by)


def time_to_save_s(step: Step, attempt: Attempt, move: Move) -> float:
    """A save that is slower than expected is cut off before it can make the job late."""
    plan = deadline.plan(step)
    if plan is None:
        return math.inf
    times = plan.times
    if move.stop_by is None:
        spare_s = plan.spot_until + times.boot_s - _working_since(attempt, times)
        return max(spare_s, times.save_s)
    spare_s = move.stop_by - step.now
    # A save may overrun by the work that it keeps.
    repaid = times.save_s <= spare_s + work.unsaved_s(step.job, step.now) / plan.speed
    if spare_s < 0 or (repaid and estimates.saves_when_asked(step.job)):
        return max(spare_s, times.save_s)
    return spare_s


def _to_faster(
    step: Step, plan: Plan | None, attempt: Attempt, members: list[Instance], spares: list[Instance]
) -> Move | None:
    """The job would be late on this accelerator, and not on another."""
    job = step.job
    if plan is None or job.checkpoint is None:
        return None
    since = _working_since(attempt, plan.times)
    if not placement.lateness_s(step, attempt.hardware, since - plan.times.restart_s):
        return None
    choices = []
    if attempt.market != "on-demand" and since < plan.spot_until:
        choices += placement.ranked(step, attempt.market)
    if attempt.market == "on-demand" or since >= plan.wait_until:
        choices += market.for_deadline(step, plan)
    here = placement.held(step, members[0])
    choices = [
        choice
        for choice in choices
        if CHEAPER * speed.assured(job, choice.offer.hardware) > here.speed
        and plan.left_s * plan.speed * (1 / here.speed - 1 / choice.speed) > plan.times.move_s
    ]
    if not choices or not (spares or _launch_now_or_wake(step, plan.times)):
        return None
    return Move("this accelerator is too slow for the deadline", choices, optional=True)


def _on_advice(
    step: Step, plan: Plan | None, attempt: Attempt, members: list[Instance]
) -> Move | None:
    if not advice.stands(step, members):
        return None
    here = placement.held(step, members[0])
    choices = [c for c in _other_spot(step, plan, attempt) if advice.pays(step, here, c)]
    return Move("the cloud advises it", choices, optional=True) if choices else None


def _off_dear_spot(step: Step, members: list[Instance], spares: list[Instance]) -> Move | None:
    first = members[0]
    if (
        not prices.is_near_on_demand(first.price, first.offer.on_demand_price)
        or step.job.checkpoint is None
    ):
        return None
    here, times = placement.held(step, first), estimates.times(step)
    left_s = work.left_after_checkpoint_s(step.job)
    choices = [
        choice
        for choice in placement.ranked(step, "spot")
        if choice.work_price < CHEAPER * here.work_price and _repays(here, choice, times, left_s)
    ]
    if market.permits_on_demand(step.job):
        on_demand = placement.ranked(step, "on-demand")
        choices += [choice for choice in on_demand if choice.work_price <= here.work_price]
    if plan := deadline.plan(step):
        since = _working_since(step.job.attempts[-1], times)
        choices = [c for c in choices if not market.is_too_slow(step, plan, c, since)]
    if not spares and not _launch_now_or_wake(step, times):
        return None
    return Move("spot here is near the on-demand price", choices)


def _to_cheaper_spot(
    step: Step, plan: Plan | None, attempt: Attempt, members: list[Instance], spares: list[Instance]
) -> Move | None:
    job, here = step.job, placement.held(step, members[0])
    if job.checkpoint is None or not _may_be_cheaper(step, here):
        return None
    times, left_s = estimates.times(step), work.left_after_checkpoint_s(job)
    # With no word of its length, a job is likely to run as long again as it has.
    left_s = job.work_kept_s if left_s is None else left_s
    choices = []
    for choice in _other_spot(step, plan, attempt):
        stats = step.stats(choice.offer, "spot")
        lifetime_s = estimates.lifetime_s(choice.offer, stats, _working_since(attempt, times))
        work_s = min(left_s, lifetime_s / job.spec.max_nodes * choice.speed)
        # What a machine on its way has cost so far is spent either way.
        coming = any(spare.offer.pool == choice.offer.pool for spare in spares)
        cheaper = choice.running_price < market.MUCH_CHEAPER * here.running_price
        if cheaper and _repays(here, choice, times, work_s, 1 if coming else MOVE_PAYS):
            # Nothing is lost meanwhile, so running jobs ask an empty pool far less often.
            refused_at = stats.refused_at if stats.refusals_in_a_row and not coming else None
            again_at = (refused_at or -math.inf) + step.view.timing.return_after_s
            choices.append(market.not_before(choice, again_at))
    if not choices:
        return None
    not_before = attempt.assigned_at + _least_stay_s(step, times)
    move = _once_proven(step, "work costs much less there", choices, spares, not_before)
    return move and move._replace(optional=True)


def _may_be_cheaper(step: Step, here: Choice) -> bool:
    """Spares most decisions the ranking."""
    speeds, limit = placement.speeds_on_offer(step), market.MUCH_CHEAPER * here.running_price
    return any(
        offer.spot_price is not None and offer.spot_price < limit * speeds[offer.hardware]
        for offer in step.view.offers
    )


def _other_spot(step: Step, plan: Plan | None, attempt: Attempt) -> list[Choice]:
    """Where a job on spot may go by choice: not into trouble, and not at its deadline's cost."""
    if plan and not _has_slack_to_move(plan, attempt):
        return []
    choices = []
    for choice in placement.ranked(step, "spot"):
        too_slow = plan and market.is_too_slow(
            step, plan, choice, _working_since(attempt, plan.times)
        )
        if choice.offer.pool != attempt.pool and not too_slow:
            evicted_at = step.stats(choice.offer, "spot").evicted_at or -math.inf
            shunned_until = step.job.shunned.get(choice.offer.pool, 0)
            calm_at = max(evicted_at + placement.DEMOTED_S, shunned_until)
            choices.append(market.not_before(choice, calm_at))
    return choices


def _least_stay_s(step: Step, times: Times) -> float:
    """Four times as long after each move in a row, so that swinging prices cause few."""
    stay_s = max(step.view.timing.return_after_s, times.restart_s)
    for attempt in reversed(step.job.past_attempts):
        if attempt.end != "moved" or attempt.market != "spot" or stay_s >= LONGEST_STAY_S:
            break
        stay_s *= 4
    return min(stay_s, LONGEST_STAY_S)


def _to_cheaper_market(
    step: Step,
    plan: Plan | None,
    attempt: Attempt,
    members: list[Instance],
    spares: list[Instance],
    cheap: list[Choice],
) -> Move | None:
    if plan and not _has_slack_to_move(plan, attempt):
        return None
    here, times = placement.held(step, members[0]), estimates.times(step)
    left_s, since = work.left_after_checkpoint_s(step.job), _working_since(attempt, times)
    choices = [
        choice
        for choice in cheap
        if choice.work_price < CHEAPER * here.work_price
        and _repays(here, choice, times, left_s)
        and not (plan and market.is_too_slow(step, plan, choice, since))
    ]
    not_before = attempt.assigned_at + step.view.timing.return_after_s
    on_flex = any(spare.market == "flex" and spare.exists for spare in spares)
    why = "its flex request has started" if on_flex else "spot is back"
    return _once_proven(step, why, choices, spares, not_before)


def _has_slack_to_move(plan: Plan, attempt: Attempt) -> bool:
    times = plan.times
    return _working_since(attempt, times) + times.handover_s <= plan.spot_until + times.restart_s


def _once_proven(
    step: Step, why: str, choices: list[Choice], spares: list[Instance], not_before: float
) -> Move | None:
    """In a pool whose last machines died young, the new one has to outlive them first."""
    times = estimates.times(step)
    if not spares and not _launch_now_or_wake(step, times, not_before - times.boot_s):
        return None
    # A machine that lives no longer than this does next to no work.
    short_s = max(times.boot_s + times.handover_s, 2 * step.view.timing.return_after_s)
    rested = []
    for choice in choices:
        if (evicted_at := _flapped_at(step, choice, short_s)) is not None:
            choice = market.not_before(choice, evicted_at + short_s)
            for spare in spares:
                if spare.place == (choice.offer.pool, choice.market):
                    probation_s = min(short_s, times.boot_s + LONGEST_PROBATION_S)
                    not_before = max(not_before, spare.requested_at + probation_s)
        rested.append(choice)
    return Move(why, rested, not_before=not_before)


def _working_since(attempt: Attempt, times: Times) -> float:
    """An on-demand machine keeps its unsaved work, so its job's slack stands as it did then."""
    if attempt.kept_until is None:
        return attempt.assigned_at + times.restore_s
    return attempt.kept_until


def _repays(
    here: Choice, there: Choice, times: Times, work_s: float | None, times_over: float = 1
) -> bool:
    """Whether doing this much work there saves more than the move costs."""
    if work_s is None:
        return True
    cost = there.price * (times.restart_s + times.save_s) + here.price * times.save_s
    cost += 3600 * there.download
    moved_s = work_s - (times.boot_s + times.at_risk_s / 2) * here.speed
    return moved_s * (here.running_price - there.running_price) > times_over * cost


def _flapped_at(step: Step, choice: Choice, short_s: float) -> float | None:
    stats = step.stats(choice.offer, choice.market)
    recent = stats.lifetimes_s[-FLAPS * step.job.spec.max_nodes :]
    return stats.evicted_at if len(recent) >= FLAPS and max(recent) < short_s else None


def _launch_now_or_wake(step: Step, times: Times, earliest: float = 0) -> bool:
    """A move that waits for a checkpoint launches so as to be ready just before one."""
    job, attempt = step.job, step.job.attempt
    step.wake_at(earliest)
    if not step.reached(earliest):
        return False
    if estimates.saves_when_asked(job) or not attempt or attempt.kept_until is None:
        return True
    gap_s = min(job.measures.checkpoint_gap_s, default=0)
    early_s = max(gap_s / 10, 2 * step.view.timing.retry_max_s)
    if gap_s <= 2 * early_s:
        return True
    first_close = attempt.kept_until - times.boot_s
    closes_at = first_close + (math.floor((step.now - first_close) / gap_s) + 1) * gap_s
    step.wake_at(closes_at - early_s, closes_at)
    return step.reached(closes_at - early_s) and not step.reached(closes_at)


def _reason_to_wait(
    step: Step,
    plan: Plan,
    attempt: Attempt,
    members: list[Instance],
    spot: list[Choice],
    eagerness: float = 1,
) -> str | None:
    """Why a job on on-demand for its deadline alone should stop, with no spot in hand."""
    job, here = step.job, placement.held(step, members[0])
    if here.market != "on-demand":
        return None
    # Of the work that this machine does in an hour.
    price = here.speed * min((choice.work_price for choice in spot), default=math.inf)
    if job.spec.on_demand_after_s is not None or price >= CHEAPER * here.price:
        return None
    since = _working_since(attempt, plan.times)
    hourly = here.price * len(members)
    money = billing.money_left(job, step.now) + hourly * (step.now - since) / 3600
    if money < hourly * plan.left_s * plan.speed / here.speed / 3600:
        kept_back = prices.price_of_work(step, spot, (plan.left_s + plan.reserve_s) * plan.speed)
        if money - kept_back < hourly * plan.worthwhile_s / 3600 / 2 * eagerness:
            return f"the rest of the budget is needed to finish on {job.spec.market}"
    # Waiting costs another restart, and gains only if spot turns up meanwhile.
    cost = here.price * (plan.times.restart_s + plan.times.save_s)
    gain = (
        (here.price - price) * _spot_share(step, plan) * min(plan.wait_until - since, plan.left_s)
    )
    pays = gain * eagerness > PAUSE_PAYS * cost
    return f"the deadline has room to wait for {job.spec.market}" if pays else None


def _spot_share(step: Step, plan: Plan) -> float:
    """Of the job's time so far, starting from a guess of one half."""
    job = step.job
    on_spot_s, until = 0.0, job.submitted_at
    for attempt in job.attempts:
        if attempt.running_at is not None and attempt.kept_until is not None:
            on_spot_s += (attempt.market != "on-demand") * (attempt.kept_until - attempt.running_at)
            until = attempt.kept_until
    guess_s = (job.spec.work_s or 0) / 4
    return (on_spot_s + guess_s / 2) / (until - job.submitted_at + guess_s)


def reason_to_give_up(step: Step, cohort: list[Instance]) -> str | None:
    """Why a job with no attempt should not start one on the machines that it holds."""
    job, plan = step.job, deadline.plan(step)
    if prices.is_over_limit(job, cohort):
        return "its price has passed max_hourly_cost"
    if plan is None or job.spec.market == "on-demand":
        return None
    if cohort[0].market == "on-demand":
        last = job.past_attempts[-1] if job.past_attempts else None
        if not (last and last.end == "moved" and cohort[0].id in last.members):
            return None
        return _reason_to_wait(step, plan, last, cohort, market.discounted(step), eagerness=2)
    since = max(instance.requested_at for instance in cohort) + plan.times.restart_s
    if all(instance.state == "ready" for instance in cohort):
        since = step.now + plan.times.restore_s  # as `_is_exposed` will judge the next attempt
    if len(cohort) >= job.spec.min_nodes and runs.outlast_the_work(step, cohort, since):
        return None  # it is as safe as on-demand, and further along
    step.wake_at(plan.last_call, plan.too_late)
    if step.reached(plan.last_call) and not step.reached(plan.too_late):
        rescue = market.for_deadline(step, plan)
        if any(choice.free_at <= step.now and not choice.demoted for choice in rescue):
            return "the deadline cannot wait for it"
    return None


def rivals(step: Step, cohort: list[Instance]) -> list[Choice]:
    """Spot pools to take instead of on-demand machines that are under half-way through booting."""
    job, here = step.job, cohort[0]
    if here.market != "on-demand" or job.spec.market != "spot" or drought.is_churning(job):
        return []
    plan = deadline.plan(step)
    if plan is None:
        return []
    until = min(here.requested_at + plan.times.boot_s / 2, plan.spot_until)
    step.wake_at(until)
    if step.reached(until):
        return []
    limit = CHEAPER * placement.held(step, here).work_price
    return [
        choice
        for choice in placement.ranked(step, "spot")
        if choice.work_price < limit and not market.is_too_slow(step, plan, choice, until)
    ]


def growth_pays(step: Step, attempt: Attempt, nodes: int) -> bool:
    """Whether restarting an elastic gang on more nodes saves more time than it takes."""
    left_s = work.left_after_checkpoint_s(step.job)
    if left_s is None:
        return True
    full = step.job.spec.max_nodes
    left_s /= speed.expected(step.job, attempt.hardware)
    saved_s = left_s * (full / len(attempt.members) - full / nodes)
    return saved_s > 2 * estimates.times(step).handover_s
