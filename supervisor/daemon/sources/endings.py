"""The endings that `policy.notify` asks to hear of. A group has one, when its last member ends."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from supervisor.alerts import notifier
from supervisor.alerts.notices import Notice, notice_id
from supervisor.alerts.wording import one_line
from supervisor.core.jobs.cost import job_cost, total
from supervisor.core.state import Outcome
from supervisor.daemon.state.records import JobRecord, family_of, members_by_group
from supervisor.reasons import gist
from workers.storage.bucket import Bucket

_WORST_FIRST: tuple[Outcome, ...] = ("failed", "cancelled", "succeeded")

Endings = dict[str, Callable[[], Notice]]  # by notice id; most are old, and are never built


class RecentEndings:
    """Works them out again only when a record has changed."""

    def __init__(self) -> None:
        self._records: dict[str, JobRecord] = {}
        self._ended: list[list[JobRecord]] = []
        self.expected = False  # some job asks for notices

    def of(self, records: dict[str, JobRecord], now: float) -> Endings:
        if records is not self._records:
            self.expected = any(record.profile.notify for record in records.values())
            self._ended = _ended_families(records) if self.expected else []
            self._records = records
        self._ended = [each for each in self._ended if now - _ended_at(each) < notifier.NEWS_FOR_S]
        return {
            notice_id(family_of(each[0].job.id), _ended_at(each)): partial(_notice, each, now)
            for each in self._ended
        }


def record_ending(bucket: Bucket, records: dict[str, JobRecord], job: str, now: float) -> None:
    """Before a resume, which would hide the ending from a leader that has not looked yet."""
    family = {id: record for id, record in records.items() if family_of(id) == family_of(job)}
    for notice in RecentEndings().of(family, now).values():
        notifier.record(bucket, notice())


def _ended_families(records: dict[str, JobRecord]) -> list[list[JobRecord]]:
    singles = [[r] for r in records.values() if r.profile.notify and not r.job.spec.group]
    whole = [
        members
        for members in members_by_group(records).values()
        if members[0].profile.group and len(members) >= members[0].profile.group.size
    ]
    return [
        family
        for family in singles + whole
        if (outcome := _outcome(family)) and any(outcome in r.profile.notify for r in family)
    ]


def _outcome(family: list[JobRecord]) -> Outcome | None:
    outcomes = {record.job.outcome for record in family}
    return None if None in outcomes else next(each for each in _WORST_FIRST if each in outcomes)


def _ended_at(family: list[JobRecord]) -> float:
    return max(record.job.ended_at or 0 for record in family)


def _notice(family: list[JobRecord], now: float) -> Notice:
    job, profile = family[0].job, family[0].profile
    counts = Counter(record.job.outcome for record in family)
    members = {str(state): counts[state] for state in _WORST_FIRST if counts[state]}
    tally = ", ".join(f"{count} {state}" for state, count in members.items())
    group = profile.group
    return Notice(
        job=group.id if group else job.id,
        name=group.name if group else job.name,
        owner=job.owner,
        state="failed" if counts["failed"] else "succeeded",
        reason=tally if group else one_line(gist(job.reason), 1000),
        cost=total(job_cost(record.job, now) for record in family).cost,
        submitted_at=job.submitted_at,
        ended_at=_ended_at(family),
        labels=profile.labels,
        metrics={} if group else job.metrics,
        members=members if group else None,
    )
