"""A job that was decided on by a clock that ran ahead must not wait for that time to come."""

from msgspec.structs import replace

from supervisor.core.step import Step


def set_back(step: Step, by_s: float) -> None:
    """What has happened moves to the present at the latest, and waits are cut short."""
    job, now = step.job, step.now

    def past(moment: float | None) -> float | None:
        return None if moment is None else min(moment, now)

    job.phase_since, job.ended_at = min(job.phase_since, now), past(job.ended_at)
    job.machines_kept_until = job.machines_kept_until and job.machines_kept_until - by_s
    job.stay_until = max(job.stay_until - by_s, 0)
    job.shunned = {pool: until - by_s for pool, until in job.shunned.items()}
    job.advice = job.advice and replace(job.advice, at=min(job.advice.at, now))
    drought = job.drought
    drought.refused_since = past(drought.refused_since)
    drought.partial_since = past(drought.partial_since)
    drought.early_deaths_since = past(drought.early_deaths_since)
    drought.avoid = {key: until - by_s for key, until in drought.avoid.items()}
    for instance in job.instances:
        instance.call_at = 0
        instance.requested_at = min(instance.requested_at, now)
        instance.queued_at = past(instance.queued_at)
        instance.queued_until = past(instance.queued_until)
        instance.launched_at = past(instance.launched_at)
        instance.confirmed_at = past(instance.confirmed_at)
        instance.repriced_at = past(instance.repriced_at)
        instance.released_at = past(instance.released_at)
        instance.failing_since = past(instance.failing_since)
    if attempt := job.attempt:
        attempt.assigned_at = min(attempt.assigned_at, now)
        attempt.running_at, attempt.kept_until = past(attempt.running_at), past(attempt.kept_until)
        attempt.stop_asked_at, attempt.told_at = past(attempt.stop_asked_at), past(attempt.told_at)
    step.log("clock", f"the last decision was made by a clock {by_s:.0f}s ahead of this one")
