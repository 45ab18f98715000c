"""Saving and stopping at `max_runtime`."""

from supervisor.core.jobs import attempts
from supervisor.core.state import Job
from supervisor.core.step import Step


def used_s(job: Job, now: float) -> float:
    """Of all attempts together."""
    total_s = job.phase_totals_s.get("running", 0)
    if job.phase == "running":
        return total_s + now - job.phase_since
    if job.attempt and job.attempt.running_at is not None:  # as of this very decision
        return total_s + now - min(max(job.attempt.running_at, job.phase_since), now)
    return total_s


def is_used_up(job: Job, now: float) -> bool:
    # A wake-up that is worked out from these sums may come a rounding error early.
    limit_s = job.spec.max_runtime_s
    return limit_s is not None and used_s(job, now) >= limit_s - 0.001


def enforce(step: Step) -> None:
    """The job ends only after its attempt, which may yet save, or even succeed."""
    job, attempt, limit_s = step.job, step.job.attempt, step.job.spec.max_runtime_s
    if limit_s is None or job.outcome:
        return
    if not is_used_up(job, step.now):
        if attempt and attempt.running_at is not None:
            step.wake_at(step.now + limit_s - used_s(job, step.now))
    elif attempt is None:
        step.end_job("failed", "stopped at policy.max_runtime")
    elif attempt.stop_cause not in ("timed_out", "budget"):
        attempts.stop(step, attempt, "now", "timed_out", step.view.timing.stop_grace_s)
        step.log("stopping", "policy.max_runtime is reached: saving and stopping")
