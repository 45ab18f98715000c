"""One sentence on what a job is doing, why it waits and what happens next."""

import math
from datetime import UTC, datetime

from supervisor.core.jobs import market, window
from supervisor.core.machines import (
    drought,
)
from supervisor.core.machines.pools import CAUSE_WORDS
from supervisor.core.replica_state import ReplicaRun
from supervisor.core.state import Instance, Phase
from supervisor.core.step import Step


def explain(step: Step, phase: Phase) -> str:
    job, attempt = step.job, step.job.attempt
    if job.replica and not job.awaits_parents and (attempt or not job.admitted):
        return _replica(step, job.replica)
    if attempt and attempt.stop == "now":
        return f"saving and stopping in {attempt.pool} ({attempt.stop_cause})"
    if job.awaits_parents:
        why = job.permit.why or f"waiting for {_first_few(job.spec.after)} to succeed"
        return f"running in {attempt.pool}; version {job.version} is {why}" if attempt else why
    if attempt and job.is_updating:
        return f"running in {attempt.pool}; version {job.version} follows its next checkpoint"
    if attempt and attempt.stop:
        return f"running in {attempt.pool}; moving at the next checkpoint"
    if attempt:
        return f"{phase} in {attempt.pool} ({attempt.market})"
    if phase == "booting":
        return f"booting in {next(i for i in job.instances if i.usable and i.exists).offer.pool}"
    return _waiting(step)


def _replica(step: Step, replica: ReplicaRun) -> str:
    attempt, ending = step.job.attempt, replica.ending
    if attempt is None:
        return f"standing by; its last replica ended: {ending.detail}" if ending else "standing by"
    where = f"in {attempt.pool} ({attempt.market})"
    if attempt.stop:
        return f"finishing its requests {where}"
    if replica.serving_at is None:
        return f"{'failing its probe' if replica.first_served_at else 'not ready yet'} {where}"
    is_leaving = any(i.id == replica.instance and i.dies_at for i in step.job.instances)
    return f"serving {where}" + ", under notice" * is_leaving


def _waiting(step: Step) -> str:
    job = step.job
    if not job.admitted:
        return "waiting for its turn in the group"
    if not job.begun and (opens_at := window.next_start(job.spec, step.now)) > step.now:
        return f"waiting for its start window, which opens at {_clock(opens_at)}"
    if queued := [instance for instance in job.instances if instance.is_queued]:
        return _queued(step, queued)
    if job.lacks_room:
        return job.permit.why or "held by the limits: waiting for its turn at the room they leave"
    if job.is_held:
        ahead = f"held by the cloud's quota for {job.quota_ahead}, behind jobs that go first"
        return "; ".join([ahead if job.quota_ahead else job.permit.why, *_fallback(step)])
    if job.demand and job.permit.why and job.instances and job.drought.refused_since is None:
        return "waiting for its old machines to go, as the limits leave no room for both"
    since = drought.since(job)
    if since is None or (job.demand and not job.drought.refusals):
        return "asking for a machine"
    return _drought(step, since)


def _first_few(parents: tuple[str, ...]) -> str:
    return ", ".join(parents[:3]) + (" and others" if len(parents) > 3 else "")


def _queued(step: Step, queued: list[Instance]) -> str:
    job, first = step.job, queued[0]
    pools = _first_few(tuple(dict.fromkeys(instance.offer.pool for instance in queued)))
    why = f" ({first.queue_reason})" if first.queue_reason else ""
    parts = [f"queued in {pools} since {_clock(first.queued_at or 0)}{why}"]
    if started := sum(instance.usable and instance.exists for instance in job.instances):
        parts.append(f"{started} of {job.spec.min_nodes} nodes have started")
    elif len(step.places or ()) > 1 and all(instance.state == "parked" for instance in queued):
        parts.append("asking other pools too")
    parts += _fallback(step)
    if (since := drought.since(job)) is not None:
        parts.append(f"paging from {_clock(since + job.spec.page_after_s)}")
    return "; ".join(parts)


def _drought(step: Step, since: float) -> str:
    job, spec = step.job, step.job.spec
    causes = sorted({CAUSE_WORDS[refusal.cause] for refusal in job.drought.refusals.values()})
    cause = ", ".join(causes) or "no pool fits its price limits and resources"
    parts = [f"waiting since {_clock(since)} ({cause}); retrying"]
    if job.demand and job.permit.why:
        parts.append(f"for other pools it is {job.permit.why}")
    parts += _fallback(step)
    if not job.replica:  # its service pages, and only if it has too few
        parts.append(f"paging from {_clock(since + spec.page_after_s)}")
    return "; ".join(parts)


def _fallback(step: Step) -> list[str]:
    since = drought.since(step.job)
    if since is None or step.job.spec.market == "on-demand":
        return []
    moments = {"flex": market.flex_at(step), "on-demand": market.fallback_at(step)}
    return [f"{to} from {_clock(max(at, since))}" for to, at in moments.items() if at < math.inf]


def _clock(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
