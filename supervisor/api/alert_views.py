"""Alerts as the dashboard shows them: with what is at stake, and from one job's point of view."""

from functools import cached_property
from typing import Any

from msgspec.structs import replace
from pydantic import BaseModel

from supervisor.alerts import incidents, wording
from supervisor.alerts.records import Alert
from supervisor.api import access, views
from supervisor.api.caller import Caller
from supervisor.api.job_index import JobIndex
from supervisor.core import work
from supervisor.core.admission import groups
from supervisor.core.conditions import STOPPED
from supervisor.core.state import Job
from supervisor.daemon.sources.job_conditions import conditions_of
from supervisor.daemon.state.records import JobRecord, family_of, members_by_group


class Stake(BaseModel):
    """Of an alert's jobs together. For a budget or a service, of all the jobs that share it."""

    cost: float
    hourly_cost: float
    unsaved_s: float
    least_slack_s: float | None
    budget: float | None
    budget_left: float | None


class AlertBrief(BaseModel):
    alert: dict[str, Any]  # as /v1/alerts gives it
    detail: str | None  # the summary as its one job gave it: whole, and with its line breaks
    stake: Stake | None  # None for the deployment's own alerts, and while Redis is down
    other_job_count: int  # that it covers, beside those of the job or group that was asked for
    may_acknowledge: bool
    cleared: bool


class AlertDigest(BaseModel):
    items: list[AlertBrief]
    count: int  # listed or not
    critical: int
    cleared: int


class TrialView(BaseModel):
    target: str
    ok: bool
    detail: str


class Briefing:
    """`about` is the id of a job or of a group, or empty for the whole fleet."""

    def __init__(
        self, records: dict[str, JobRecord], index: JobIndex, caller: Caller, about: str, now: float
    ) -> None:
        self._records = records
        self._index = index
        self._caller = caller
        self._about = about
        self._now = now

    @cached_property
    def _members(self) -> dict[str, list[JobRecord]]:
        return members_by_group(self._records)

    def concerns(self, alert: Alert) -> bool:
        return not self._about or any(map(self._is_own, alert.jobs))

    def is_cleared(self, alert: Alert) -> bool:
        """Nothing more will happen to a stopped job. But a member that fails later is news."""
        if alert.kind not in STOPPED or alert.acknowledged is None or alert.resolved_at:
            return False
        ends = (record.job.ended_at or 0 for record in self._covered(alert))
        return max(ends, default=0) <= alert.acknowledged.at

    def brief(self, whole: Alert, jobs_listed: int) -> AlertBrief:
        alert = self._narrowed(whole) if self._about else whole
        records = self._covered(alert)
        conditions = records[0].job.conditions if len(records) == 1 else ()
        shown = wording.view(alert, self._about, jobs_listed)
        # The ledger keeps the values of its first jobs only.
        listed = (self._records[job] for job in shown["job_names"] if job in self._records)
        shown["job_values"] |= {r.job.id: r.profile.values for r in listed if r.profile.values}
        return AlertBrief(
            alert=shown,
            detail=next((c.summary for c in conditions if c.key == alert.key), None),
            stake=self._stake(alert, [record.job for record in records]),
            other_job_count=whole.job_count - alert.job_count,
            may_acknowledge=access.may_acknowledge(self._caller, whole, self._records),
            cleared=self.is_cleared(whole),
        )

    def _is_own(self, subject: str) -> bool:
        return self._about in (subject, family_of(subject)) or subject == family_of(self._about)

    def _covered(self, alert: Alert) -> list[JobRecord]:
        """An alert may name a group in place of its members."""
        found = [self._records[job] for job in alert.jobs if job in self._records]
        return found + [member for job in alert.jobs for member in self._members.get(job, ())]

    def _narrowed(self, alert: Alert) -> Alert:
        own = {job: name for job, name in alert.jobs.items() if self._is_own(job)}
        if len(own) == alert.job_count:
            return alert
        # What the ledger has of causes, answers and checkpoints is of all its jobs together.
        bare = replace(
            alert, jobs=own, job_count=len(own), causes=(), answers={}, checkpoint_at=None, help=""
        )
        records = self._covered(bare) if alert.resolved_at is None else []
        standing = [c for record in records for c in conditions_of(record) if c.key == alert.key]
        if not standing:
            return bare
        since = min(condition.since for condition in standing)
        return incidents.described(replace(bare, since=since), standing)

    def _stake(self, alert: Alert, jobs: list[Job]) -> Stake | None:
        if not jobs:
            return None
        budget = None
        if alert.kind in ("budget_warning", "budget_exhausted"):
            budget = jobs[0].spec.budget
            if group := jobs[0].spec.group:
                jobs = [member.job for member in self._members[group]]
                budget = groups.shared_budget(jobs)
        elif services := {job.spec.group or "" for job in jobs if job.service}:
            # One member raises its service's alerts, and all of them are at stake.
            others = [job for job in jobs if job.spec.group not in services]
            jobs = others + [member.job for id in services for member in self._members[id]]
        cost, now = self._index.cost(jobs, self._now).cost, self._now
        slacks = (views.slack_s(job, now) for job in jobs if job.outcome is None)
        return Stake(
            cost=cost,
            hourly_cost=views.hourly_cost(jobs),
            unsaved_s=sum(work.unsaved_s(job, now) for job in jobs),
            least_slack_s=min((slack for slack in slacks if slack is not None), default=None),
            budget=budget,
            budget_left=None if budget is None else max(budget - cost, 0),
        )
