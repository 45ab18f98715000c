"""The one function that decides which members of a group may run: `decide`.

Its rulings, grants and revocations, are stored as the next revision of the `Admission` before any
job is told. Each carries that revision as its number, and a job ignores any number that is not
above the last it was told. So rulings may be told late, twice or by two leaders.

The jobs that `decide` looks at may be out of date, too. That is safe because a job gains a place or
money only by a ruling, and one that it is not known to have been told is counted as in force.
"""

from collections.abc import Container

from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.admission import allowances
from supervisor.core.admission.groups import Group, member_id, shared_budget
from supervisor.core.admission.service_state import Service
from supervisor.core.jobs.budget import WARN_AT
from supervisor.core.machines import billing
from supervisor.core.observations import Grant, Recall, Revoke
from supervisor.core.state import Job, Permit

Ruling = Grant | Recall | Revoke | Permit


class Admission(Struct, frozen=True, kw_only=True):
    """At revision 0 nothing is stored, and the members' own records say who may run."""

    group: Group
    revision: int = 0
    rulings: dict[str, Ruling] = {}  # the newest for each job
    service: Service | None = None

    def then(self, rulings: dict[str, Ruling]) -> "Admission":
        return replace(self, revision=self.revision + 1, rulings=self.rulings | rulings)


def decide(
    admission: Admission, members: list[Job], now: float, held: Container[str] = ()
) -> dict[str, Ruling]:
    """The grants of the next revision. `members` is in order; until it is whole, nobody starts.

    Those that are `held` by their parents get no turn, and so none of the money.
    """
    group, pending = admission.group, untold(admission, members)
    granted = {job: ruling for job, ruling in pending.items() if isinstance(ruling, Grant)}
    # A revocation may hide a grant that is still on its way, so nothing can be counted until then.
    if len(members) < group.size or len(granted) < len(pending):
        return {}
    members = [_holding(job, granted[job.id]) if job.id in granted else job for job in members]
    active = [job for job in members if job.admitted and job.outcome is None]
    waiting = [job for job in members if not (job.admitted or job.outcome or job.id in held)]
    # Or a crash at the start would leave a machine for every member, whatever `max_parallel` says.
    kept = sum(job.outcome is not None and job.machines_kept_until is not None for job in members)
    entering = waiting[: max((group.max_parallel or group.size) - len(active) - kept, 0)]

    allowed: dict[str, float | None]
    if (budget := shared_budget(members)) is None:
        allowed, low = {job.id: None for job in entering}, False
    else:
        spent = {job.id: billing.spent(job, now) for job in members}
        allowed = allowances.deal(budget, spent, members, active, entering)
        low = sum(spent.values()) >= WARN_AT * budget

    grants: dict[str, Ruling] = {}
    steady = sum(job.spec.market == "on-demand" for job in active)
    for job in active + entering:
        if job.id not in allowed:
            continue
        market = job.spec.market if job.admitted else group.market
        if not job.admitted and steady < group.on_demand_members:
            market, steady = "on-demand", steady + 1
        if not job.admitted or (allowed[job.id], low) != (job.spec.budget, job.budget_low):
            grants[job.id] = Grant(
                number=admission.revision + 1, market=market, budget=allowed[job.id], budget_low=low
            )
    return grants


def revoke_all(admission: Admission, members: list[Job]) -> dict[str, Ruling]:
    """The next revision of a group that is cancelled. It covers members yet to be recorded."""
    group, pending = admission.group, untold(admission, members)
    over = {job.id for job in members if job.outcome and job.id not in pending}
    revocation = Revoke(number=admission.revision + 1)
    everyone = [member_id(group.id, index) for index in range(group.size)]
    everyone += admission.rulings  # a service's later members
    return {job: revocation for job in everyone if job not in over}


def revoked_after(admission: Admission, revision: int) -> set[str]:
    rulings = admission.rulings.items()
    return {job for job, r in rulings if isinstance(r, Revoke) and r.number > revision}


def untold(admission: Admission, jobs: list[Job]) -> dict[str, Ruling]:
    """Read off the stored state, so a crash loses none. Those that may have machines come first."""
    rulings = admission.rulings
    behind = [
        job for job in jobs if job.id in rulings and rulings[job.id].number > job.grant_number
    ]
    return {job.id: rulings[job.id] for job in sorted(behind, key=lambda job: not job.admitted)}


def _holding(job: Job, grant: Grant) -> Job:
    """Even a job that has ended may use the grant, if it is resumed before it is told."""
    spec = replace(job.spec, market=grant.market, budget=grant.budget)
    return replace(job, spec=spec, admitted=True, outcome=None, budget_low=grant.budget_low)
