"""One sentence on what a job is doing, why it waits and what happens next."""

import math
from datetime import UTC, datetime

from supervisor.core.jobs import market, window
from supervisor.core.machines import (
    drought,
)
from supervisor.core.machines.pools import CAUSE_WORDS
from supervisor.core.state import Phase
from supervisor.core.step import Step


def explain(step: Step, phase: Phase) -> str:
    job, attempt = step.job, step.job.attempt
    if attempt and attempt.stop == "now":
        return f"saving and stopping in {attempt.pool} ({attempt.stop_cause})"
    if attempt and job.is_updating:
        return f"running in {attempt.pool}; version {job.version} follows its next checkpoint"
    if attempt and attempt.stop:
        return f"running in {attempt.pool}; moving at the next checkpoint"
    if attempt:
        return f"{phase} in {attempt.pool} ({attempt.market})"
    if phase == "booting":
        return f"booting in {next(i for i in job.instances if i.usable).offer.pool}"
    if not job.admitted:
        return "waiting for its turn in the group"
    if not job.begun and (opens_at := window.next_start(job.spec, step.now)) > step.now:
        return f"waiting for its start window, which opens at {_clock(opens_at)}"
    since = drought.since(job)
    return "asking for a machine" if since is None else _drought(step, since)


def _drought(step: Step, since: float) -> str:
    job, spec = step.job, step.job.spec
    causes = sorted({CAUSE_WORDS[refusal.cause] for refusal in job.drought.refusals.values()})
    cause = ", ".join(causes) or "no pool fits its price limits and resources"
    parts = [f"waiting since {_clock(since)} ({cause}); retrying"]
    if spec.market == "spot" and (fallback_at := market.fallback_at(step)) < math.inf:
        parts.append(f"on-demand from {_clock(max(fallback_at, since))}")
    parts.append(f"paging from {_clock(since + spec.page_after_s)}")
    return "; ".join(parts)


def _clock(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
