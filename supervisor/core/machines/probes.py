"""Asking a pool that keeps refusing, without a write to the bucket for each try.

A probe is a launch that is not in the job's record. What the record holds beforehand is a block of
instance numbers, each tied to one pool and market. So a machine that a probe made is known to be
the job's even after a crash, and joins the job as soon as there is any news of it. A refused probe
joins and leaves in one decision, which changes nothing.

A pool's number moves on with its count of refusals. A probe whose reply was lost is therefore sent
again under the same number, and finds its machine.
"""

from supervisor.core import observations as seen
from supervisor.core.machines.pools import PROBE_S, SCOPES, UNKNOWN, PoolOffer, PoolStats, scope_key
from supervisor.core.spec import Market
from supervisor.core.state import (
    MAX_INSTANCE_NUMBER,
    Instance,
    Reservation,
    instance_id,
    split_instance_id,
)
from supervisor.core.step import Step

ROUNDS = 100  # numbers in a block for each pool


def suits(step: Step, offer: PoolOffer, market: Market) -> bool:
    """Whether the pool has refused this job already, and has launched nothing since."""
    job = step.job
    # A lost probe is found by sending it again, and no record would hold the length of its run.
    if not offer.has_launch_tokens or market not in _MARKETS:
        return False
    # Blocks use numbers up quickly, and ordinary launches must never run out of them.
    if job.launch_count > MAX_INSTANCE_NUMBER / 2:
        return False
    return scope_key(offer, market) in job.drought.refusals and any(
        stats.refusals_in_a_row for stats in _stats(step, offer, market)
    )


def send(step: Step, offer: PoolOffer, market: Market) -> None:
    """One machine, even for a gang: the rest are requested if it comes."""
    step.job.begun = True
    # In case the daemon dies before the reply.
    step.wake_at(step.now + PROBE_S)
    if step.probe is None:
        number = _number(step, offer, market) or _reserve(step, offer, market)
        step.probe = _instance(step, number, offer, market, step.now)


def adopt(step: Step, news: seen.Observation) -> Instance | None:
    """Adds the probe that this news is about to the job, as a launch that is still open."""
    job, reservation = step.job, step.job.drought.reservation
    if reservation is None or not isinstance(news, _NewsOfAProbe):
        return None
    owner, number = split_instance_id(news.instance) or ("", 0)
    keys = list(reservation.refusals)
    if owner != job.id or not 0 <= number - reservation.first < ROUNDS * len(keys):
        return None
    key = keys[(number - reservation.first) % len(keys)]
    for offer in step.view.offers:
        for market in _MARKETS:
            if scope_key(offer, market) == key:
                instance = _instance(step, number, offer, market, _sent_at(step, news, offer))
                job.instances.append(instance)
                if not isinstance(news, seen.LaunchRefused) or news.replayed:
                    # Its number must not be sent, or adopted, again once it is gone.
                    job.drought.reservation = None
                return instance
    return None


_NewsOfAProbe = seen.Launched | seen.LaunchRefused | seen.CallFailed | seen.Reported
_MARKETS: tuple[Market, ...] = ("spot", "on-demand")


def _sent_at(step: Step, news: seen.Observation, offer: PoolOffer) -> float:
    if isinstance(news, seen.Reported):  # an estimate: the agent does not know
        return min(news.ready_at or step.now, step.now) - offer.boot_s
    return min(news.at, step.now) if isinstance(news, seen.Launched) else step.now


def _instance(step: Step, number: int, offer: PoolOffer, market: Market, at: float) -> Instance:
    name, version = instance_id(step.job.id, number), step.job.version
    return Instance(
        id=name, state="requested", offer=offer, market=market, version=version, requested_at=at
    )


def _stats(step: Step, offer: PoolOffer, market: Market) -> list[PoolStats]:
    return [step.view.pool_stats.get(scope_key(offer, market, s), UNKNOWN) for s in SCOPES]


def _refusals(step: Step, offer: PoolOffer, market: Market) -> int:
    return sum(stats.refusals for stats in _stats(step, offer, market))


def _number(step: Step, offer: PoolOffer, market: Market) -> int | None:
    reservation, key = step.job.drought.reservation, scope_key(offer, market)
    if reservation is None or key not in reservation.refusals:
        return None
    keys, round_ = (
        list(reservation.refusals),
        _refusals(step, offer, market) - reservation.refusals[key],
    )
    if not 0 <= round_ < ROUNDS:
        return None
    return reservation.first + round_ * len(keys) + keys.index(key)


def _reserve(step: Step, offer: PoolOffer, market: Market) -> int:
    """A new block, for every pool that the job may come to probe. Returns this pool's number."""
    job = step.job
    markets = [
        each
        for each in _MARKETS
        if any(scope_key(other, each) in job.drought.refusals for other in step.view.offers)
    ]
    places = [(offer, market), *((other, each) for each in markets for other in step.view.offers)]
    refusals = {scope_key(*place): _refusals(step, *place) for place in places}
    first = job.launch_count + 1
    job.drought.reservation = Reservation(first=first, refusals=refusals)
    job.launch_count += ROUNDS * len(refusals)
    return first
