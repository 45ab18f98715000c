"""Which pool to ask next: the one where an hour of useful work is expected to cost least."""

import math
from itertools import takewhile
from typing import NamedTuple

from supervisor.core import speed, work
from supervisor.core.limits import UNLIMITED, Room
from supervisor.core.machines import drought, estimates, quotas
from supervisor.core.machines.estimates import Times
from supervisor.core.machines.pools import SCOPES, UNKNOWN, PoolOffer, Refusal, scope_key
from supervisor.core.spec import Market, Spec
from supervisor.core.state import Instance, Job
from supervisor.core.step import Step

DEMOTED_S = 600
MUCH_DEARER = 2  # times the cost of work: too much to pay for keeping away from trouble
SPREAD_WITHIN = 1.25  # members of a group share out the pools that cost this close to the best
# Demand that empties one pool tends to reach the others of its region soon after.
NEIGHBOUR_RISK = 2


class Choice(NamedTuple):
    offer: PoolOffer
    market: Market
    cost: float  # dollars for an hour of useful work at speed 1, on one node
    demoted: bool  # it refused or evicted someone a moment ago
    free_at: float  # nobody launches there before this
    speed: float = 1
    upload_hourly: float = 0  # dollars, for one node's share of the checkpoints
    download: float = 0  # dollars, for its share of one

    @property
    def price(self) -> float:
        return self.offer.price(self.market) or 0

    @property
    def work_price(self) -> float:
        """Of an hour's work at speed 1, if nothing goes wrong."""
        return self.price / self.speed

    @property
    def running_price(self) -> float:
        """The same with egress. Unlike `cost` it does not drift with the clock, as moves need."""
        return (self.price + self.upload_hourly) / self.speed


def held(step: Step, instance: Instance) -> Choice:
    """A machine that the job has, to set beside those that it could have."""
    its_speed = speed.expected(step.job, instance.offer.hardware)
    egress = _egress(step.job, instance.offer, estimates.times(step))
    cost = instance.price / its_speed
    return Choice(instance.offer, instance.market, cost, False, 0, its_speed, *egress)


def shun(step: Step, offer: PoolOffer, for_s: float) -> None:
    """Demotes the pool for this job alone, and rules out a move to it."""
    standing = {pool: until for pool, until in step.job.shunned.items() if until > step.now}
    step.job.shunned = {**standing, offer.pool: step.now + for_s}


def affordable_nodes(spec: Spec, price: float) -> int:
    if spec.max_hourly_cost is None or price <= 0:
        return spec.max_nodes
    return min(spec.max_nodes, int(spec.max_hourly_cost / price + 1e-9))


def free_at(step: Step, offer: PoolOffer, market: Market) -> float:
    pool_stats, avoid = step.view.pool_stats, step.job.drought.avoid
    keys = [scope_key(offer, market, scope) for scope in SCOPES]
    if any(quotas.is_behind(step, key) for key in keys):
        return math.inf  # its permit will wake it
    if any(i.state == "parked" and i.place == (offer.pool, market) for i in step.job.instances):
        return math.inf  # it is being asked already
    return max(max(pool_stats.get(key, UNKNOWN).cooldown_until, avoid.get(key, 0)) for key in keys)


def speeds_on_offer(step: Step) -> dict[str, float]:
    """The job's expected speed, by hardware."""
    hardware = {offer.hardware for offer in step.view.offers}
    return {name: speed.expected(step.job, name) for name in hardware}


def ranked(step: Step, market: Market) -> list[Choice]:
    """Every pool that the job can afford in this market and that the limits allow, best first."""
    job, spec, times = step.job, step.job.spec, estimates.times(step)
    speeds = speeds_on_offer(step)
    left_s = work.left_after_checkpoint_s(job) or estimates.USUAL_LIFETIME_S
    pool_stats = [(offer, step.stats(offer, market)) for offer in step.view.offers]
    evicting = {(o.provider, o.region) for o, s in pool_stats if _is_recent(step, s.evicted_at)}
    ceiling = step.view.limits.ceiling if step.view.limits else UNLIMITED
    choices = []
    for offer, stats in pool_stats:
        price = offer.price(market)
        if price is None or affordable_nodes(spec, price) < spec.min_nodes:
            continue
        if step.view.limits and not Room(1, offer.gpus, price).times(spec.min_nodes).within(
            ceiling
        ):
            continue
        evictions_per_s = 0.0
        if market == "spot":
            risk = NEIGHBOUR_RISK if (offer.provider, offer.region) in evicting else 1
            lifetime_s = estimates.lifetime_s(offer, stats, step.now)
            evictions_per_s = risk * spec.max_nodes / lifetime_s
        its_speed = speeds[offer.hardware]
        upload_hourly, download = _egress(job, offer, times)
        # The price, the time billed for nothing at each eviction, and moving the checkpoint.
        cost = price * (1 + evictions_per_s * estimates.wasted_by_eviction_s(job, offer, times))
        downloads_per_hour = 3600 * (evictions_per_s + its_speed / left_s)
        cost = (cost + upload_hourly + downloads_per_hour * download) / its_speed
        refused_at = stats.refused_at if stats.refusals_in_a_row else None
        demoted = (
            _is_recent(step, refused_at)
            or _is_recent(step, stats.evicted_at)
            or (market == "spot" and step.now < job.shunned.get(offer.pool, 0))
        )
        free = free_at(step, offer, market)
        choice = Choice(offer, market, cost, demoted, free, its_speed, upload_hourly, download)
        choices.append(choice)
    if job.replica and job.replica.posting:
        by_pool = {choice.offer.pool: choice for choice in choices}
        return [by_pool[pool] for pool in job.replica.posting.pools if pool in by_pool]
    return _in_order(step, choices, market) if len(choices) > 1 else choices


def _in_order(step: Step, choices: list[Choice], market: Market) -> list[Choice]:
    spec, hardware = step.job.spec, {choice.offer.hardware for choice in choices}
    choices = _weigh_demotions(step, choices)
    late_s = {name: lateness_s(step, name, step.now) for name in hardware}
    choices.sort(key=lambda c: (late_s[c.offer.hardware], c.demoted, c.cost, c.offer.pool))
    if not spec.group or market != "spot":
        return choices
    timely = [c for c in choices if late_s[c.offer.hardware] == late_s[choices[0].offer.hardware]]
    return _spread(timely, spec.group_index) + choices[len(timely) :]


def lateness_s(step: Step, hardware: str, launch_at: float) -> float:
    """By how much the job would miss its deadline on this hardware, even undisturbed."""
    job = step.job
    if job.spec.deadline_at is None or not (job.spec.speeds or job.paces):
        return 0
    left_s = (work.left_after_checkpoint_s(job) or 0) / speed.assured(job, hardware)
    times = estimates.times(step)
    if not job.measures.restore_s:
        launch_at += estimates.unknown_restore_s(job.spec.work_s or 0, left_s, times)
    return max(launch_at + times.restart_s + left_s - job.spec.deadline_at, 0)


def _weigh_demotions(step: Step, choices: list[Choice]) -> list[Choice]:
    """A pool keeps its place if all untroubled ones are much dearer, until it fails this job."""
    job = step.job
    untroubled = min((choice.cost for choice in choices if not choice.demoted), default=0)
    return [
        choice._replace(demoted=False)
        if MUCH_DEARER * choice.cost < untroubled
        and scope_key(choice.offer, choice.market) not in job.drought.refusals
        and not drought.is_churning(job)
        else choice
        for choice in choices
    ]


def _is_recent(step: Step, moment: float | None) -> bool:
    return moment is not None and step.now - moment < DEMOTED_S


def _egress(job: Job, offer: PoolOffer, times: Times) -> tuple[float, float]:
    """Dollars for one node: an hour of uploads, and one download."""
    if job.checkpoint is None or not (offer.upload_per_gb or offer.download_per_gb):
        return 0, 0
    gb_per_node = job.checkpoint.size_bytes / 1e9 / job.spec.max_nodes
    uploads_per_hour = 3600 / max(times.at_risk_s, 1)
    return gb_per_node * offer.upload_per_gb * uploads_per_hour, gb_per_node * offer.download_per_gb


def _spread(choices: list[Choice], index: int) -> list[Choice]:
    """So that one pool's drought does not take the whole group."""
    best = choices[0].cost if choices else 0
    near = list(
        takewhile(lambda c: not c.demoted and best <= c.cost <= best * SPREAD_WITHIN, choices)
    )
    if not near:
        return choices
    turn = index % len(near)
    return near[turn:] + near[:turn] + choices[len(near) :]


def last_refusal(step: Step, choice: Choice) -> Refusal | None:
    """Of the pool or a wider scope that holds it, unless a launch has worked since."""
    for scope in SCOPES:
        stats = step.view.pool_stats.get(scope_key(choice.offer, choice.market, scope), UNKNOWN)
        if stats.refusals_in_a_row:
            return stats.refusal
    return None
