"""Which machines a job should have: launches, holds, handovers and releases.

A cohort is a job's usable instances in one pool and market; an attempt runs on one cohort. A job
keeps at most two: the one it is working on, and the one it is gathering to work on next.
"""

import math
from collections.abc import Sequence

from supervisor.core.jobs import attempts, budget, deadline, market, moves, queues, room, steering
from supervisor.core.jobs.moves import Move
from supervisor.core.machines import (
    drought,
    endings,
    estimates,
    launches,
    placement,
    probes,
)
from supervisor.core.machines.placement import Choice
from supervisor.core.machines.pools import scope_key
from supervisor.core.state import Attempt, Instance
from supervisor.core.step import Step

Cohort = list[Instance]

HANDOVER_LIMIT_S = 1500  # under the time for which an agent waits for an attempt
GANG_COOLDOWN_TRIES = 10  # times `retry_max`, between looks at a pool that has only part of a gang
CRAMPED_FOR_S = 3600  # the same for a move by choice, since every look is billed


def arrange(step: Step) -> None:
    job = step.job
    outdated = [instance for instance in job.instances if instance.version < job.version]
    steering.release_idle(step, outdated, "it has an older version of the job")
    queues.park(step)
    if not job.attempt:
        _recover(step)
    if job.attempt and job.attempt.stop != "now":
        _improve(step, job.attempt)
    if job.attempt and job.attempt.stop == "now":
        _recover(step)


def _cohorts(candidates: list[Instance]) -> list[Cohort]:
    """Oldest first."""
    cohorts: dict[tuple[str, str], Cohort] = {}
    for instance in candidates:
        if instance.usable:
            cohorts.setdefault(instance.place, []).append(instance)
    return list(cohorts.values())


def _ready(cohort: Cohort) -> Cohort:
    return [instance for instance in cohort if instance.state == "ready"]


def _stage(cohort: Cohort, nodes: int) -> int:
    """2 if this many are ready, 1 if they are launched."""
    launched = sum(instance.exists for instance in cohort)
    return (len(_ready(cohort)) >= nodes) + (launched >= nodes)


def _furthest(step: Step, cohorts: list[Cohort]) -> Cohort:
    """The first of those that have come furthest. A gang that is leaving its queue has begun."""

    def progress(cohort: Cohort) -> tuple[int, bool]:
        arriving = any(instance.exists and instance.queued_at is not None for instance in cohort)
        return _stage(cohort, step.job.spec.min_nodes), arriving

    return max(cohorts, key=progress, default=[])


def _has_answered(cohort: Cohort) -> bool:
    return any(i.exists for i in cohort) and all(i.state != "requested" for i in cohort)


def _release(step: Step, cohort: Cohort, why: str) -> None:
    places = {instance.place for instance in cohort}
    for instance in (*cohort, *(i for i in queues.parked(step) if i.place in places)):
        endings.release(step, instance, why)


def _recover(step: Step) -> None:
    """The job has no attempt, or is about to lose the one it has."""
    job = step.job
    working = job.attempt.members if job.attempt else ()
    cohorts = _cohorts([i for i in job.instances if i.version == job.version])
    # A machine that is ready beats one that is not, and a newer cohort was gathered for a reason.
    cohort = _furthest(step, cohorts[::-1])
    queues.withdraw_others(step, cohort)
    for other in cohorts:
        # A request that is still open may yet turn out to be the better cohort.
        if other is not cohort and (_ready(cohort) or _has_answered(other)):
            if cohorts.index(other) > cohorts.index(cohort):
                # This cohort was launched to replace the one kept; without a pause, the
                # next decision would launch it again.
                job.stay_until = max(job.stay_until, step.now + step.view.timing.return_after_s)
            _release(step, [i for i in other if i.id not in working], "the job goes on elsewhere")

    if cohort and not job.attempt and (why := moves.reason_to_give_up(step, cohort)):
        _release(step, cohort, why)
        cohort = []

    choices = budget.narrow(step, market.choices_when_idle(step))
    cohort = _gather(step, cohort, choices, working)
    if not room.is_refused(step):
        step.places = [(choice.offer, choice.market) for choice in choices]
    if not cohort:
        _note_drought(step, choices)
    elif not job.attempt and _may_start(step, cohort):
        attempts.start(step, _ready(cohort))
    elif len(cohorts) == 1 and _may_seek_rival(step, cohort):
        _seek_rival(step, cohort)


def _seek_rival(step: Step, cohort: Cohort) -> None:
    rivals = moves.rivals(step, cohort)
    room.ask(step, rivals, spare=True)
    if rival := _free_or_wake(step, rivals):
        # No probe: its one machine would lose to the whole gang that is booting.
        nodes = placement.affordable_nodes(step.job.spec, rival.price)
        _request(step, rival, nodes, may_probe=False)


def _may_seek_rival(step: Step, cohort: Cohort) -> bool:
    booting = _stage(cohort, step.job.spec.min_nodes) == 1 and not _ready(cohort)
    return booting and step.job.stay_until <= step.now


def _may_start(step: Step, cohort: Cohort) -> bool:
    ready = _ready(cohort)
    if len(ready) < step.job.spec.min_nodes:
        return False
    # An elastic gang's survivors go straight on; a new one waits a while for its stragglers.
    if len(ready) == len(cohort) or any(instance.has_run for instance in ready):
        return True
    first_ready_at = min(instance.ready_at or 0 for instance in ready)
    start_at = first_ready_at + step.view.timing.gang_wait_s
    step.wake_at(start_at)
    return step.reached(start_at)


def _note_drought(step: Step, choices: list[Choice]) -> None:
    """A job that skips a pool because it refused another job shows that refusal as its own."""
    job = step.job
    if room.is_refused(step) or room.has_none_for(step, choices):
        # The wait for room brings neither on-demand nor a page nearer.
        if not any(job.permit.room):
            job.drought.refused_since = None
        return
    if job.drought.refused_since is None:
        job.drought.refused_since = step.now
        step.wake_at(market.next_market_at(step, job.spec.market))
    if not choices:
        step.wake_at(step.now + step.view.timing.retry_max_s)
    for choice in choices:
        key = scope_key(choice.offer, choice.market)
        if key not in job.drought.refusals and (refusal := placement.last_refusal(step, choice)):
            job.drought.refusals = {**job.drought.refusals, key: refusal}


def _gather(
    step: Step, cohort: Cohort, choices: list[Choice], working: tuple[str, ...], spare: bool = False
) -> Cohort:
    """Start a cohort or fill its gaps. Returns it as it now stands. See `Demand` for `spare`."""
    job = step.job
    if cohort and not _has_waited_out(step, cohort, choices):
        return cohort + _top_up(step, cohort, spare)
    if cohort:
        if any(instance.id in working for instance in cohort):
            return cohort
        key = scope_key(cohort[0].offer, cohort[0].market)
        drought.avoid(step, key, _gang_cooldown_s(step, cohort))
        _release(step, cohort, "its pool cannot supply the whole gang")
        choices = [c for c in choices if scope_key(c.offer, c.market) != key]
    job.drought.partial_since = None
    asked = {instance.place for instance in queues.parked(step)}
    choices = [choice for choice in choices if (choice.offer.pool, choice.market) not in asked]
    room.ask(step, choices, spare=spare)
    if not spare:
        queues.make_room(step, choices)
    choice = None if room.is_refused(step) else _free_or_wake(step, room.narrow(step, choices))
    if choice is None:
        return []
    nodes = placement.affordable_nodes(job.spec, choice.offer.price(choice.market) or 0)
    return _request(step, choice, nodes)


def _gang_cooldown_s(step: Step, cohort: Cohort) -> float:
    """Each look at a pool with only part of a gang is billed, but a deadline cannot wait long."""
    retry_s = step.view.timing.retry_max_s
    patience_s = min(cohort[0].offer.queue_patience_s, step.view.timing.gang_wait_s)
    look_s = retry_s + (patience_s if cohort[0].price and cohort[0].queued_at else 0)
    cooldown_s = GANG_COOLDOWN_TRIES * look_s if _only_samples_pool(step) else 0
    if not step.job.attempt and (plan := deadline.plan(step)):
        cooldown_s = min(cooldown_s, plan.last_call - step.now)
    return max(cooldown_s, 2 * retry_s)


def _free_or_wake(step: Step, choices: list[Choice]) -> Choice | None:
    """The best pool that may be asked now. With none, the job is woken when the first may."""
    free = next((choice for choice in choices if step.reached(choice.free_at)), None)
    if free is None:
        step.wake_at(*(choice.free_at for choice in choices))
    return free


def _has_waited_out(step: Step, cohort: Cohort, choices: list[Choice]) -> bool:
    """Part of a gang is held briefly if there is somewhere else to ask, and longer if not."""
    job, timing, first = step.job, step.view.timing, cohort[0]
    if sum(instance.exists for instance in cohort) >= job.spec.min_nodes:
        job.drought.partial_since = None
    if len(cohort) >= job.spec.min_nodes:
        return False
    if job.drought.partial_since is None:
        job.drought.partial_since = step.now
    if (
        job.drought.refused_since is None
        and placement.free_at(step, first.offer, first.market) > step.now
    ):
        job.drought.refused_since = step.now
    wait_s = min(timing.gang_wait_s, timing.retry_max_s if _only_samples_pool(step) else math.inf)
    give_up_at = job.drought.partial_since + wait_s
    try_others_at = job.drought.partial_since + 2 * timing.retry_max_s
    step.wake_at(give_up_at, try_others_at)
    if step.reached(give_up_at):
        return True
    others = [c for c in choices if (c.offer.pool, c.market) != (first.offer.pool, first.market)]
    untried = [c for c in others if scope_key(c.offer, c.market) not in job.drought.refusals]
    return step.reached(try_others_at) and _free_or_wake(step, untried) is not None


def _only_samples_pool(step: Step) -> bool:
    """Whether to give up a partial gang soon. It is billed while it waits, which does not pay for
    a job that is running, or that has already waited `gang_wait` once."""
    job = step.job
    if job.attempt:
        return job.attempt.stop != "now"
    if job.drought.refused_since is None or job.drought.partial_since is None:
        return False
    return job.drought.partial_since - job.drought.refused_since >= step.view.timing.gang_wait_s


def _top_up(step: Step, cohort: Cohort, spare: bool) -> Cohort:
    """Ask the cohort's own pool for the missing nodes only."""
    first = cohort[0]
    missing = placement.affordable_nodes(step.job.spec, first.price) - len(cohort)
    if missing <= 0 or any(instance.place == first.place for instance in queues.parked(step)):
        return []
    free_at = placement.free_at(step, first.offer, first.market)
    choice = Choice(first.offer, first.market, first.price, False, free_at)
    room.ask(step, [choice], cohort, spare=spare)
    return _request(step, choice, missing, cohort) if _free_or_wake(step, [choice]) else []


def _request(
    step: Step, choice: Choice, count: int, beside: Sequence[Instance] = (), may_probe: bool = True
) -> Cohort:
    count = room.nodes_that_fit(step, choice, count, beside)
    if not count or not budget.allows_launch(step, choice.offer, choice.market, count):
        return []
    # A probe is in no record, so the limits could not count it.
    if may_probe and not step.view.limits and probes.suits(step, choice.offer, choice.market):
        probes.send(step, choice.offer, choice.market)
        return []
    launches.request(step, choice.offer, choice.market, count)
    return step.job.instances[-count:]


def _improve(step: Step, attempt: Attempt) -> None:
    """The attempt is healthy. It is asked to stop only once somewhere better is ready."""
    job = step.job
    members = [instance for instance in job.instances if instance.id in attempt.members]
    spares = [i for i in job.instances if i.usable and i.id not in attempt.members]
    settled = not attempt.exits and all(member.usable for member in members)
    # Nodes that an elastic gang is growing by are no sign that a move is under way.
    here = attempt.pool, attempt.market, attempt.version
    joining = [i for i in spares if (i.offer.pool, i.market, i.version) == here]
    elsewhere = [spare for spare in spares if spare not in joining]
    step.wake_at(job.stay_until)
    move = moves.wanted(step, attempt, members, elsewhere) if settled else None

    choices = move.choices if move else []
    cohort: Cohort = []
    ready = False
    if move:
        cohort = _gather_for_move(step, attempt, move, spares)
        ready = len(cohort) >= job.spec.min_nodes and _ready(cohort) == cohort
        if ready:
            step.wake_at(move.not_before)
        if _cannot_wait(step, move) and not cohort and room.must_stop_first(step, move.choices):
            move = move._replace(pause=True)
        ready = move.pause or (ready and step.reached(move.not_before))
        queues.withdraw_others(step, cohort)
        if move.optional and not cohort:
            move = None
    if not move and settled and _should_grow(step, attempt):
        cohort = joining + _top_up(step, members + joining, spare=True)
        ready = bool(cohort) and _ready(cohort) == cohort
    elif not settled:
        # A replacement stays while a member's fate is still open.
        cohort = spares
    for spare in spares:
        if spare not in cohort:
            endings.release(step, spare, "it is not needed")
    if settled:
        queues.withdraw_pointless(step, members, choices)
    # Being turned away while the job runs is no drought.
    job.drought.refused_since = None

    if ready:
        _hand_over(step, attempt, cohort, move or Move("more nodes are ready", []))
    elif attempt.stop == "at_checkpoint":
        attempts.withdraw_stop(attempt)


def _cannot_wait(step: Step, move: Move) -> bool:
    return step.job.is_updating or move.stop_by is not None


def _gather_for_move(step: Step, attempt: Attempt, move: Move, spares: Cohort) -> Cohort:
    spec = step.job.spec
    least = len(attempt.members) if move.optional else 0
    choices = [c for c in move.choices if placement.affordable_nodes(spec, c.price) >= least]
    wanted = {(choice.offer.pool, choice.market) for choice in choices}
    coming = [cohort for cohort in _cohorts(spares) if cohort[0].place in wanted]
    cohort = _furthest(step, coming)
    spare = not _cannot_wait(step, move)
    cohort = _gather(step, cohort, choices, attempt.members, spare)
    if not 0 < len(cohort) < least:
        return cohort
    key = scope_key(cohort[0].offer, cohort[0].market)
    drought.avoid(step, key, GANG_COOLDOWN_TRIES * step.view.timing.retry_max_s)
    if cohort[0].market == "spot":
        placement.shun(step, cohort[0].offer, CRAMPED_FOR_S)
    _release(step, cohort, "its pool cannot supply as many nodes as the job has")
    rested = [market.not_before(c, placement.free_at(step, c.offer, c.market)) for c in choices]
    return _gather(step, [], rested, attempt.members, spare)


def _should_grow(step: Step, attempt: Attempt) -> bool:
    job = step.job
    if len(attempt.members) >= job.spec.max_nodes or not moves.may_interrupt(step, attempt):
        return False
    return moves.growth_pays(step, attempt, job.spec.max_nodes)


def _hand_over(step: Step, attempt: Attempt, cohort: Cohort, move: Move) -> None:
    job = step.job
    if attempt.stop is None or move.stop_by is not None:
        grace_s = min(step.view.timing.stop_grace_s, moves.time_to_save_s(step, attempt, move))
        # Asking a trainer that does not save on request would throw away its unsaved work.
        now = estimates.saves_when_asked(job) or move.stop_by is not None
        attempts.stop(step, attempt, "now" if now else "at_checkpoint", "moved", grace_s)
        when = "now" if now else "at the next checkpoint"
        elsewhere = cohort and not job.is_updating
        what = f"moving to {cohort[0].offer.pool}" if elsewhere else "stopping"
        step.log("moving", f"{what} {when}: {move.why}")
    # An agent that waits too long for an attempt removes its machine, so count from its ready.
    idle_since = min((instance.ready_at or step.now for instance in cohort), default=math.inf)
    give_up_at = idle_since + HANDOVER_LIMIT_S if attempt.stop == "at_checkpoint" else math.inf
    step.wake_at(give_up_at)
    if step.reached(give_up_at):
        if not move.pause:
            attempts.withdraw_stop(attempt)
        job.stay_until = step.now + 2 * HANDOVER_LIMIT_S
        _release(step, cohort, "no checkpoint came to move at")
