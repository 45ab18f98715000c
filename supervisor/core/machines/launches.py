"""Asking the cloud for machines, and what its answers mean."""

from msgspec.structs import replace

from supervisor.core.instance_states import STATES
from supervisor.core.machines import drought, endings, probes, runs
from supervisor.core.machines.pools import (
    SCOPES,
    UNKNOWN,
    UNSUPPORTED_COOLDOWN_S,
    PoolEvent,
    PoolOffer,
    Refusal,
    backoff_s,
    claims,
    scope_key,
)
from supervisor.core.observations import CallFailed, Launched, LaunchRefused, Queued
from supervisor.core.spec import Market
from supervisor.core.state import (
    Instance,
    instance_id,
    split_instance_id,
)
from supervisor.core.step import Step

LAUNCH_REPLAY_LIMIT_S = 90


def request(step: Step, offer: PoolOffer, market: Market, count: int) -> None:
    job = step.job
    step.pool_events += claims(step.view.pool_stats, offer, market, step.now)
    job.begun = True
    for _ in range(count):
        job.launch_count += 1
        instance = Instance(
            id=instance_id(job.id, job.launch_count),
            state="requested",
            offer=offer,
            market=market,
            version=job.version,
            requested_at=step.now,
            run_s=runs.length_s(step, offer, market),
        )
        job.instances.append(instance)
        # A drought would otherwise fill the history with one request, over and over.
        if scope_key(offer, market) not in job.drought.refusals:
            step.log("requested", f"asking for {offer.pool} ({market})", instance)


def presume(step: Step, instance: Instance, alive_at: float | None = None) -> None:
    """The machine exists, though its cloud has not yet said since when."""
    if alive_at and not instance.exists:
        # With the reply to its launch lost, it may have waited in a queue for hours unseen.
        instance.queued_until = instance.queued_until or instance.requested_at
    was_queued = instance.queued_until is not None
    _confirm(step, instance, (alive_at or step.now) - instance.offer.boot_s if was_queued else 0)


def _date_start(step: Step, instance: Instance, at: float) -> None:
    instance.launched_at = min(max(at, instance.queued_until or instance.requested_at), step.now)
    if instance.queued_until is not None:
        instance.requested_at = instance.launched_at


def _confirm(step: Step, instance: Instance, launched_at: float) -> None:
    if not instance.apply("launch"):
        return
    _date_start(step, instance, launched_at)
    instance.confirmed_at, instance.queue_reason = step.now, ""
    for other in step.job.instances:
        if other.state == "parked" and other.place == instance.place and instance.usable:
            other.apply("recall")
    # A termination sent before the machine existed found nothing to remove.
    instance.call_at, instance.failed_calls, instance.failing_since = 0, 0, None
    for scope in SCOPES:
        key = scope_key(instance.offer, instance.market, scope)
        if scope == "pool" or step.view.pool_stats.get(key, UNKNOWN).refusals_in_a_row:
            step.pool_events.append(PoolEvent(key, "launched", step.now))
    where = f"{instance.offer.pool} ({instance.market}, ${instance.price:.2f}/h)"
    step.log("launched", f"launched in {where}", instance)


def on_launched(step: Step, seen: Launched) -> None:
    instance = step.job.instance(seen.instance)
    if instance is None:
        instance = probes.adopt(step, seen)
        if instance and seen.listed:
            return  # the launch is sent again, and its reply says whether it worked
    if instance := instance or _adopt_stray(step, seen):
        instance.cloud_id = seen.cloud_id or instance.cloud_id
        if isinstance(seen, Queued):
            _on_queued(step, instance, seen)
            return
        if seen.has_ended and seen.at <= (instance.queued_until or 0):
            return
        _confirm(step, instance, seen.at)
        if instance.queued_until is not None and instance.repriced_at is None:
            _date_start(step, instance, seen.at)  # in place of what was presumed
        instance.queued_until, instance.ends_at = None, seen.ends_at or instance.ends_at


def _on_queued(step: Step, instance: Instance, seen: Queued) -> None:
    """The pool does not cool down for other jobs: each of them wants its own place in the queue."""
    # Even if it is ahead of our clock: a listing's later time is what shows that it has started.
    job, at = step.job, seen.at
    if instance.apply("queue"):
        instance.failed_calls, instance.failing_since, instance.error = 0, None, ""
        why = f": {seen.reason}" if seen.reason else ""
        step.log("queued", f"queued in {instance.offer.pool} ({instance.market}){why}", instance)
    if instance.exists or at < (instance.queued_until or 0):
        return
    instance.queued_at = instance.queued_at or step.now
    instance.queued_until, instance.queue_reason = at, seen.reason
    if instance.is_queued:
        key = scope_key(instance.offer, instance.market)
        job.drought.refusals = {**job.drought.refusals, key: Refusal("queued", seen.reason)}


def _adopt_stray(step: Step, seen: Launched) -> Instance | None:
    """A machine that this job asked for and has finished with is tracked until it is gone."""
    job = step.job
    parts = split_instance_id(seen.instance)
    if parts is None or parts[0] != job.id or parts[1] > job.launch_count:
        return None
    offer = next((o for o in step.view.offers if o.pool == seen.offer.pool), seen.offer)
    since = min(seen.at, step.now)
    if any(bill.instance == seen.instance for bill in job.bills):
        # Most likely a stale listing, so the time already billed is not billed again.
        offer, since = replace(offer, minimum_billed_s=0), step.now
    stray = Instance(
        id=seen.instance,
        state="booting",
        offer=offer,
        market=seen.market,
        requested_at=since,
        launched_at=since,
        confirmed_at=step.now,
    )
    if isinstance(seen, Queued):
        stray = replace(stray, state="queued", launched_at=None, confirmed_at=None)
    job.instances.append(stray)
    endings.release(step, stray, "it turned up after we had finished with it")
    return stray


def on_refused(step: Step, instance: Instance, seen: LaunchRefused) -> None:
    refusal = Refusal(seen.cause, seen.detail)
    if seen.replayed and seen.cause != "capacity":
        # Such a refusal comes before the cloud looks at the token: the first try may have worked.
        failure = CallFailed(instance=instance.id, call="launch", detail=refusal.text)
        on_call_failed(step, instance, failure)
        return
    if seen.replayed and instance.state == "requested":
        # A try that got no reply may still land, and would then spend money that nobody counts.
        endings.release(step, instance, "it was refused, but an earlier try may yet launch it")
    elif not seen.replayed and instance.apply("refusal"):
        step.job.instances.remove(instance)
    else:
        return
    key = scope_key(instance.offer, instance.market, seen.scope)
    if seen.cause == "misconfigured":
        # The cause may be this job's own image or disk, which should not hold back the others.
        drought.avoid(step, key, step.view.timing.retry_max_s)
    elif not seen.shared:
        cooldown_s = UNSUPPORTED_COOLDOWN_S if seen.cause == "unsupported" else seen.retry_after_s
        step.pool_events.append(PoolEvent(key, "refused", step.now, cooldown_s, refusal))
        _avoid_while_evicting(step, instance)
        again = scope_key(instance.offer, instance.market) in step.job.drought.refusals
        if again and key not in step.view.pool_stats:
            # Redis has lost the pool's backoff, and may lose it again.
            drought.avoid(step, key, step.view.timing.retry_max_s)
    drought.note_refusal(step, instance, refusal)


def _avoid_while_evicting(step: Step, refused: Instance) -> None:
    """A full pool that is evicting this job is shrinking, so a new machine would go next."""
    for other in step.job.instances:
        noticed = other.evicted and not other.drill and other.offer.pool == refused.offer.pool
        if noticed and other.market == refused.market and other.dies_at is not None:
            drought.avoid(step, scope_key(other.offer, other.market), other.dies_at - step.now)


def on_call_failed(step: Step, instance: Instance, failure: CallFailed) -> None:
    pending = STATES[instance.state].call
    if failure.call != pending:
        return
    if instance.failing_since is None:
        instance.failing_since = step.now
        step.log(f"{pending}_failed", f"{failure.detail}; trying again", instance)
    retry_max_s = step.view.timing.retry_max_s
    instance.error = failure.detail
    instance.call_at = step.now + backoff_s(instance.failed_calls, retry_max_s, instance.id)
    instance.failed_calls += 1
    if pending == "launch" and step.now - instance.failing_since >= LAUNCH_REPLAY_LIMIT_S:
        drought.avoid(
            step, scope_key(instance.offer, instance.market, "region"), LAUNCH_REPLAY_LIMIT_S
        )
        drought.note_refusal(step, instance, Refusal("no_answer", failure.detail))
        endings.release(step, instance, "the cloud does not say whether it launched")
