"""The working copy that one decision changes, and what it gathers on the way."""

import math

from msgspec.structs import replace

from supervisor.core.machines.pools import UNKNOWN, PoolEvent, PoolOffer, PoolStats, View, scope_key
from supervisor.core.replica_state import Ending, EndingCause
from supervisor.core.spec import Market
from supervisor.core.state import Demand, Drought, Event, Failure, Instance, Job, Outcome


class Step:
    """Dicts and tuples inside the job are shared with the original: replace, never change them."""

    __slots__ = (
        "demand",
        "events",
        "job",
        "next_wake_at",
        "now",
        "places",
        "pool_events",
        "probe",
        "view",
    )

    def __init__(self, job: Job, view: View, now: float) -> None:
        self.job = replace(
            job,
            instances=[replace(instance) for instance in job.instances],
            attempt=job.attempt and replace(job.attempt),
            streaks=replace(job.streaks),
            drought=replace(job.drought),
        )
        self.view = view
        self.now = now
        self.events: list[Event] = []
        self.pool_events: list[PoolEvent] = []
        self.probe: Instance | None = None
        self.demand: Demand | None = None
        self.places: list[tuple[PoolOffer, Market]] | None = None  # where it seeks machines
        self.next_wake_at = math.inf

    def log(self, kind: str, message: str, instance: Instance | None = None) -> None:
        number = self.job.attempt.number if self.job.attempt else None
        self.events.append(
            Event(self.now, kind, message, instance.id if instance else None, number)
        )

    def reached(self, moment: float) -> bool:
        return moment <= self.now

    def overdue(self, moment: float) -> bool:
        """As `reached`, for deadlines that a report on its way could still meet."""
        return moment <= self.view.heard_until

    def wake_at(self, *moments: float) -> None:
        """Decide again by the first of these that is still ahead."""
        for moment in moments:
            if self.now < moment < self.next_wake_at:
                self.next_wake_at = moment

    def wake_when_overdue(self, moment: float) -> None:
        """Nothing says when the inbox will have been read that far, so the job looks again."""
        if not self.overdue(moment):
            lag_s = self.now - self.view.heard_until
            self.wake_at(moment if moment > self.now else self.now + min(max(lag_s / 2, 0.1), 5))

    def stats(self, offer: PoolOffer, market: Market) -> PoolStats:
        return self.view.pool_stats.get(scope_key(offer, market), UNKNOWN)

    def end_job(self, outcome: Outcome, reason: str, failure: Failure = "job_failed") -> None:
        """Only its service can end a member of one, so this ends just the member's replica."""
        if self.job.replica and outcome != "cancelled":
            self.end_posting("budget" if failure == "budget_exhausted" else "failed", reason)
        else:
            self.end_for_good(outcome, reason, failure)

    def end_for_good(self, outcome: Outcome, reason: str, failure: Failure = "job_failed") -> None:
        """The first outcome stands."""
        job = self.job
        if job.outcome is None:
            job.outcome, job.reason, job.ended_at = outcome, reason, self.now
            job.failure = failure if outcome == "failed" else None
            self.log(outcome, reason)

    def end_posting(self, cause: EndingCause, detail: str) -> None:
        """The first ending stands."""
        job = self.job
        if job.replica and job.replica.is_posted:
            ending = Ending(cause=cause, at=self.now, detail=detail)
            job.replica, job.admitted = replace(job.replica, ending=ending, serving_at=None), False
            job.drought = Drought(reservation=job.drought.reservation)
            self.log("replica_failed" if cause == "failed" else "replica_ended", detail)

    def measure(self, name: str, seconds: float) -> None:
        recent = (*getattr(self.job.measures, name), max(seconds, 0))[-5:]
        self.job.measures = replace(self.job.measures, **{name: recent})
