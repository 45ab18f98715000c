"""How the limits are shared out among the jobs, worked out afresh each time.

Machines that exist keep their room, so nothing is ever stopped. The rest goes to the jobs in their
order, whoever holds it now. A job that does not fit has its share set aside, so that smaller jobs
behind it cannot keep it waiting for ever.
"""

from collections.abc import Mapping
from typing import NamedTuple

from supervisor.core.jobs.room import in_use, taken
from supervisor.core.limits import NOTHING, Limits, Room
from supervisor.core.state import Demand, Job


class Share(NamedTuple):
    room: Room = NOTHING
    why: str = ""  # it is less than the job wants


class Tally:
    """What is spoken for, in all and by each user."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._total = NOTHING
        self._by_owner: dict[str, Room] = {}

    def add(self, owner: str, room: Room, *, in_total: bool = True) -> None:
        self._by_owner[owner] = self._by_owner.get(owner, NOTHING).plus(room)
        if in_total:
            self._total = self._total.plus(room)

    def free(self, owner: str) -> dict[str, Room]:
        """By scope. Below zero where a limit is passed, as when it has been lowered."""
        return {
            "each_user": self._limits.each_user.minus(self._by_owner.get(owner, NOTHING)),
            "total": self._limits.total.minus(self._total),
        }

    def most_for(self, owner: str, has: Room) -> Room:
        """That a job can have, for which so much is counted now."""
        users, total = self.free(owner).values()
        return users.at_most(total).plus(has).at_least(NOTHING)

    def obstacle(self, owner: str, has: Room, wants: Room) -> tuple[str, str] | None:
        """The scope and name of a limit that keeps a job from going from one to the other."""
        for scope, free in self.free(owner).items():
            if name := wants.over(free.plus(has)):
                return scope, name
        return None


def share_out(
    limits: Limits, line: list[Job], others: list[Job], unreadable: list[tuple[str, Room]]
) -> Mapping[str, Share]:
    """`line` is the jobs that may run, in order. Of `others`, only the machines count."""
    sharing = _Sharing(limits)
    for owner, room in unreadable:
        sharing.tally.add(owner, room)
    for job in (*line, *others):
        if job.instances:
            sharing.count(job)
    for job in line:
        if job.instances:
            sharing.let_keep(job)
    wanting = [(job, job.demand) for job in line if job.demand]
    # All that have started get their places back before any gets a second machine to overlap with.
    started = [(job, demand) for job, demand in wanting if job.has_started and not demand.spare]
    placed = [(job, demand) for job, demand in started if sharing.place(job, demand)]
    for job, demand in placed:
        sharing.widen(job, demand)
    new = [(job, demand) for job, demand in wanting if not (job.has_started or demand.spare)]
    for job, demand in new + [(job, demand) for job, demand in wanting if demand.spare]:
        if sharing.place(job, demand):
            sharing.widen(job, demand)
    return sharing.shares


class _Sharing:
    def __init__(self, limits: Limits) -> None:
        self.tally = Tally(limits)
        self.shares: dict[str, Share] = {}
        self._limits = limits
        self._counted: dict[str, Room] = {}  # in the tally, by job
        self._turned_away: dict[tuple[str, Room], Share] = {}  # by owner and size

    def count(self, job: Job) -> None:
        self._raise_to(job, taken(self._limits, job.instances))

    def let_keep(self, job: Job) -> None:
        """With room for the machines that it has, a job can replace one without asking."""
        room = in_use(self._limits, job.instances)
        if not self.tally.obstacle(job.owner, self._counted[job.id], room):
            self.shares[job.id] = Share(room)

    def place(self, job: Job, demand: Demand) -> bool:
        """Give it the least that is of use to it, if that fits."""
        kind = job.owner, demand.least
        if not job.instances and kind in self._turned_away:
            self.shares[job.id] = self._turned_away[kind]
            return False
        least, has = self._limits.counted(demand.least), self._counted.get(job.id, NOTHING)
        kept = self.shares.get(job.id, Share()).room
        if objection := self._limits.objection(least):
            why = f"held until the limits are raised: {objection}"
        elif obstacle := self.tally.obstacle(job.owner, has, least):
            why = self._why(job, obstacle)
            if not demand.spare:
                # A user who is at their own limit is in nobody else's way.
                more = least.minus(has).at_least(NOTHING)
                self.tally.add(job.owner, more, in_total=obstacle[0] == "total")
        else:
            self._raise_to(job, least)
            self.shares[job.id] = Share(kept.at_least(least))
            return True
        self.shares[job.id] = Share(kept, why)
        if not job.instances:
            self._turned_away[kind] = self.shares[job.id]
        return False

    def widen(self, job: Job, demand: Demand) -> None:
        room, has = self.shares[job.id].room, self._counted[job.id]
        most = self._limits.counted(demand.most)
        obstacle = self.tally.obstacle(job.owner, has, most)
        room = room.at_least(most.at_most(self.tally.most_for(job.owner, has)))
        self._raise_to(job, room)
        self.shares[job.id] = Share(room, self._why(job, obstacle) if obstacle else "")

    def _raise_to(self, job: Job, room: Room) -> None:
        before = self._counted.get(job.id, NOTHING)
        self._counted[job.id] = after = before.at_least(room)
        self.tally.add(job.owner, after.minus(before))

    def _why(self, job: Job, obstacle: tuple[str, str]) -> str:
        whose = f"{job.owner}'s" if obstacle[0] == "each_user" else "other"
        limit = self._limits.words(*obstacle)
        return f"held by {limit}, which is taken by {whose} jobs that run or go first"
