"""The one function that decides what holds a job back, across the deployment: `decide`.

Its rulings are permits, stored and numbered as a group's grants are. A permit says that the job's
parents have succeeded, how much room it has under the limits, and which quotas it may ask.

No limit is passed, however old the records that `decide` sees, because a job launches only into
its permit's room, and that room stays counted until the job's own record shows that it has less.
"""

from collections.abc import Mapping, Set
from functools import cache
from typing import NamedTuple

from supervisor.core.admission import order, quota_lines, shares
from supervisor.core.admission.grants import Admission, Ruling
from supervisor.core.admission.groups import Group
from supervisor.core.admission.quota_lines import Turn
from supervisor.core.admission.shares import Share, Tally
from supervisor.core.jobs.room import taken
from supervisor.core.limits import NOTHING, Limits, Room
from supervisor.core.machines.pools import PoolStats
from supervisor.core.state import Job, Permit

DEPLOYMENT = Group(id="deployment", name="deployment", size=0)
RULINGS_A_REVISION = 500
# Jobs that are told which limit holds them. That changes often, and each change is a write.
EXPLAINED = 100
_NO_SHARE, _NO_TURN = Share(), Turn()


class Fleet(NamedTuple):
    """All that `decide` looks at."""

    jobs: list[Job]  # a job with a ruling that is not among them cannot be read
    limits: Limits
    pool_stats: Mapping[str, PoolStats] = {}
    held: Mapping[str, str] = {}  # by their parents, and why; see `parents.holds`
    granted: Set[str] = frozenset()  # members whose turn has come, though they may not know yet


def concerns(job: Job, limits: Limits) -> bool:
    """With no such job there is nothing to decide, and the admission is not even read."""
    return job.outcome is None and bool(job.spec.after or job.quota_waits or job.demand or limits)


def decide(admission: Admission, fleet: Fleet, now: float) -> dict[str, Ruling]:
    """The permits of the next revision."""
    limits, stored = fleet.limits, _permits(admission)
    line: list[Job] = []
    others: list[Job] = []
    for job in fleet.jobs:
        if job.outcome is None or job.instances or job.id in stored:
            (line if _may_run(job, fleet) else others).append(job)
    line.sort(key=lambda job: order.rank(job, now))
    jobs = {job.id: job for job in (*line, *others)}
    unreadable = [(p.owner, p.counted) for job, p in stored.items() if job not in jobs]

    due = shares.share_out(limits, line, others, unreadable) if limits else {}
    turns = quota_lines.turns(line, list(jobs.values()), fleet.pool_stats)
    counted = {
        job.id: _counted(limits, job, stored.get(job.id))
        for job in jobs.values()
        if job.instances or job.id in stored or any(job.permit.room)
    }
    tally = Tally(limits)
    for owner, room in (*unreadable, *((jobs[job].owner, room) for job, room in counted.items())):
        tally.add(owner, room)

    rulings: dict[str, Ruling] = {}
    explained, counts = 0, cache(limits.counts)
    for job in jobs.values():
        newest = _newest(job, stored.get(job.id))
        (room, why), turn = due.get(job.id, _NO_SHARE), turns.get(job.id, _NO_TURN)
        if why and not any(room) and (explained := explained + 1) > EXPLAINED:
            why = "" if job.awaits_parents else newest.why
        why = fleet.held.get(job.id) or turn.why or why
        after = job.spec.after if job.outcome is None and job.id not in fleet.held else ()
        takes_back = any(newest.room) and not newest.room.within(room)
        same = not takes_back and (not any(room) or room.within(newest.room))
        same = same and (after, turn.quotas, why) == (newest.after, newest.quotas, newest.why)
        # A job that waits under a limit that has been removed must be woken.
        if same and not (job.demand and newest is job.permit and not counts(job.demand.most)):
            continue
        # What takes room back must not wait behind what waits for that room.
        if len(rulings) >= RULINGS_A_REVISION and not takes_back:
            continue
        # Even room that it seems to have is checked: it may since have given that to another.
        has = counted.get(job.id, NOTHING)
        free = tally.most_for(job.owner, has)
        # Others may not have given this room back yet, and nobody behind may take it meanwhile.
        tally.add(job.owner, room.minus(has).at_least(NOTHING))
        if room.within(free) or takes_back:
            room = room.at_most(free)
            rulings[job.id] = Permit(
                number=admission.revision + 1,
                after=after,
                room=room,
                quotas=turn.quotas,
                why=why,
                owner=job.owner,
                counted=has.at_least(room),
            )
    return rulings


def untold(admission: Admission, jobs: Mapping[str, Job]) -> dict[str, Ruling]:
    """Read off the stored state, so a crash loses none. In the order in which they were made."""
    return {
        job: permit
        for job, permit in _permits(admission).items()
        if job in jobs and permit.number > jobs[job].permit.number
    }


def spent(admission: Admission, jobs: Mapping[str, Job]) -> set[str]:
    """The jobs whose permits can be forgotten: told, and with no room and no machine left."""
    return {
        name
        for name, permit in _permits(admission).items()
        if (job := jobs.get(name))
        and job.permit.number >= permit.number
        and not (any(job.permit.room) or (job.instances and any(permit.counted)))
    }


def _permits(admission: Admission) -> dict[str, Permit]:
    return {job: r for job, r in admission.rulings.items() if isinstance(r, Permit)}


def _may_run(job: Job, fleet: Fleet) -> bool:
    has_turn = job.admitted or job.spec.group is None or job.id in fleet.granted
    return job.outcome is None and has_turn and job.id not in fleet.held


def _newest(job: Job, stored: Permit | None) -> Permit:
    return stored if stored and stored.number > job.permit.number else job.permit


def _counted(limits: Limits, job: Job, stored: Permit | None) -> Room:
    """The most that the job can have now, or come to have without a new permit."""
    room = taken(limits, job.instances).at_least(job.permit.room)
    return room.at_least(stored.counted) if stored and stored.number > job.permit.number else room
