"""What the jobs have to tell the pager, with the rules that take a whole group to apply."""

from collections.abc import Iterator

from msgspec.structs import replace

from supervisor.core.admission.groups import Group, shared_budget
from supervisor.core.conditions import Condition
from supervisor.core.jobs.budget import WARN_AT
from supervisor.core.machines import billing
from supervisor.daemon.state.records import JobRecord, members_by_group

# A spent budget is not among them: it stops the whole group.
_A_MEMBERS_OWN_FAILURE = ("job_failed", "restore_failed")
_OF_A_SERVICE = ("replicas_short", "update_failed")  # one member raises them for all


class JobConditions:
    """Works them out again only when a record has changed."""

    def __init__(self) -> None:
        self._known: tuple[dict[str, JobRecord], list[Condition]] = ({}, [])

    def standing(self, records: dict[str, JobRecord], now: float) -> list[Condition]:
        if records is not self._known[0]:
            found = [c for r in records.values() if not r.job.spec.group for c in r.job.conditions]
            for members in members_by_group(records).values():
                found += _of_group(members, now)
            self._known = records, found
        return list(self._known[1])


def conditions_of(record: JobRecord) -> list[Condition]:
    values = record.profile.values
    return [replace(c, values=values) if values else c for c in record.job.conditions]


def _of_group(members: list[JobRecord], now: float) -> Iterator[Condition]:
    failed = sum(m.job.failure in _A_MEMBERS_OWN_FAILURE and not m.job.removed for m in members)
    newest = max(members, key=lambda member: member.job.version)
    tolerated = failed <= newest.profile.page_after_failures
    warnings = []
    for member in members:
        for condition in conditions_of(member):
            if condition.kind == "budget_warning":
                warnings.append(condition)
            elif condition.kind in _OF_A_SERVICE and (service := member.profile.group):
                yield replace(condition, subject=service.id, name=service.name)
            elif not (tolerated and condition.kind in _A_MEMBERS_OWN_FAILURE):
                yield condition
    if (group := members[0].profile.group) and (warnings or _is_between_waves(members, now)):
        yield _budget_warning(group, warnings, now)


def _is_between_waves(members: list[JobRecord], now: float) -> bool:
    """Those that were warned have ended, the budget is as low as it was, and more are to run."""
    jobs = [member.job for member in members]
    if all(job.outcome for job in jobs) or not any(job.budget_low for job in jobs):
        return False
    budget = shared_budget(jobs)
    return budget is not None and sum(billing.spent(job, now) for job in jobs) >= WARN_AT * budget


def _budget_warning(group: Group, of_members: list[Condition], now: float) -> Condition:
    saved_at = (c.checkpoint_at for c in of_members if c.checkpoint_at is not None)
    return Condition(
        kind="budget_warning",
        key=f"budget_warning/{group.id}",
        subject=group.id,
        name=group.name,
        since=min((c.since for c in of_members), default=now),
        summary=f"{WARN_AT:.0%} of the budget is spent",
        checkpoint_at=min(saved_at, default=None),
        help=f"supervisorctl cost {group.id}",
    )
