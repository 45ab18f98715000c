"""How much may run at once, and the amounts in which that is counted."""

import math
import operator
from typing import NamedTuple

from msgspec import Struct

ROUNDING = 1e-9  # of sums of prices


class Room(NamedTuple):
    """Its fields are the keys of a limit in the configuration."""

    machines: float = 0
    gpus: float = 0
    hourly_cost: float = 0

    def plus(self, other: "Room") -> "Room":
        return Room(*map(operator.add, self, other))

    def minus(self, other: "Room") -> "Room":
        return Room(*map(operator.sub, self, other))

    def times(self, count: int) -> "Room":
        return Room(self.machines * count, self.gpus * count, self.hourly_cost * count)

    def at_least(self, other: "Room") -> "Room":
        return Room(*map(max, self, other))

    def at_most(self, other: "Room") -> "Room":
        return Room(*map(min, self, other))

    def over(self, other: "Room") -> str | None:
        """The first field in which this is more. None of something is never too much."""
        for name, mine, theirs in zip(self._fields, self, other, strict=True):
            if mine > 0 and mine > theirs + ROUNDING:
                return name
        return None

    def within(self, other: "Room") -> bool:
        return self.over(other) is None


NOTHING = Room()
UNLIMITED = Room(math.inf, math.inf, math.inf)


class Limits(Struct, frozen=True, kw_only=True):
    total: Room = UNLIMITED
    each_user: Room = UNLIMITED

    def __bool__(self) -> bool:
        return self.total != UNLIMITED or self.each_user != UNLIMITED

    @property
    def ceiling(self) -> Room:
        """The most that one job can ever have."""
        return self.total.at_most(self.each_user)

    def counted(self, room: Room) -> Room:
        """Without what has no limit, so that a change of price, say, rewrites no record."""
        return Room(*(n if c < math.inf else 0 for n, c in zip(room, self.ceiling, strict=True)))

    def counts(self, room: Room) -> bool:
        """Whether all that is in it has a limit."""
        return all(c < math.inf for n, c in zip(room, self.ceiling, strict=True) if n)

    def words(self, scope: str, name: str) -> str:
        """Such as `limits.total.gpus (16)`."""
        return f"limits.{scope}.{name} ({amount(name, getattr(getattr(self, scope), name))})"

    def objection(self, needed: Room) -> str | None:
        """Why a job that needs this much could not run even if it were the only one."""
        for scope in ("total", "each_user"):
            if name := needed.over(getattr(self, scope)):
                wanted = amount(name, getattr(needed, name))
                return f"it needs {wanted}, which is over {self.words(scope, name)}"
        return None


def amount(name: str, number: float) -> str:
    if name == "hourly_cost":
        return f"${number:,.2f} an hour"
    return f"{number:,.0f} {'GPU' if name == 'gpus' else 'machine'}{'' if number == 1 else 's'}"
