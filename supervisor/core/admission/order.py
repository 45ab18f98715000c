"""Who goes first, when there is not room or quota for all."""

import math

from supervisor.core import work
from supervisor.core.state import Job


def rank(job: Job, now: float) -> tuple[bool, int, float, float, int, str]:
    """The lowest goes first: a job that has started, then by priority, slack and age."""
    spec = job.spec
    slack_s = None if spec.deadline_at is None else work.slack_s(job, now)
    return (
        not job.has_started,
        -spec.priority,
        math.inf if slack_s is None else slack_s,
        job.submitted_at,
        spec.group_index,
        job.id,
    )
