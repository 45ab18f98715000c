"""Spot availability over time: read from a file, or drawn from a rate or a pool's history."""

import bisect
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct

from supervisor.files.errors import FileError

MAX_TRACE_BYTES = 64 * 1024 * 1024
MAX_DRAWN_CHANGES = 1_000_000


class _Metadata(Struct):
    gap_seconds: Annotated[float, Meta(gt=0, le=1e9)]


class _TraceFile(Struct):
    metadata: _Metadata
    data: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]


class Trace(Struct, frozen=True):
    """One zone. `counts[i]` instances are available from `times_s[i]` to the next change."""

    name: str
    times_s: list[float]
    counts: list[int]
    length_s: float

    @classmethod
    def from_ticks(cls, name: str, ticks: Sequence[int], gap_s: float) -> Self:
        changes = [i for i, count in enumerate(ticks) if i == 0 or count != ticks[i - 1]]
        times_s = [index * gap_s for index in changes]
        return cls(name, times_s, [ticks[index] for index in changes], len(ticks) * gap_s)

    @property
    def region(self) -> str:
        """From a name that starts with its zone, as us-west-2a or us-central1-a do."""
        match = re.match(r"([a-z]+-[a-z-]+[0-9]+)-?[a-z]", self.name)
        return match[1] if match else self.name

    def count_at(self, moment: float) -> int:
        return self.counts[bisect.bisect_right(self.times_s, moment) - 1]

    def next_change(self, after: float) -> float:
        index = bisect.bisect_right(self.times_s, after)
        return self.times_s[index] if index < len(self.times_s) else math.inf

    def spells(self, nodes: int, start: float, end: float) -> Iterator[tuple[float, float]]:
        """The stretches between `start` and `end` in which this many nodes are available."""
        moment, since = start, None
        while moment < end:
            if self.count_at(moment) >= nodes:
                since = moment if since is None else since
            elif since is not None:
                yield since, moment
                since = None
            moment = self.next_change(moment)
        if since is not None:
            yield since, end


def read_trace(path: Path) -> Trace:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TRACE_BYTES + 1)
    except OSError as error:
        raise FileError(f"cannot read the trace {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_TRACE_BYTES:
        raise FileError(f"the trace {path} is over the limit of 64 MiB; use longer ticks")
    try:
        parsed = msgspec.json.decode(data.decode("utf-8-sig"), type=_TraceFile)
    except (ValueError, RecursionError) as error:
        raise FileError(
            f"{path} is not a trace: {error}; it should be UTF-8 JSON such as "
            '{"metadata": {"gap_seconds": 600}, "data": [1, 1, 0, 1]}'
        ) from None
    return Trace.from_ticks(path.stem, parsed.data, parsed.metadata.gap_seconds)


def from_rate(
    per_hour: float, drought_s: float, nodes: int, length_s: float, seed: int = 0
) -> Trace:
    """Each node is evicted at random at this rate, and is then missing for a random while."""
    return _draw(
        f"{per_hour:g} evictions an hour",
        lambda dice: dice.expovariate(per_hour / 3600) if per_hour else math.inf,
        lambda dice: dice.expovariate(1) * drought_s,
        nodes,
        length_s,
        seed,
    )


def from_history(
    pool: str,
    per_hour: float,
    lifetimes_s: Sequence[float],
    droughts_s: Sequence[float],
    nodes: int,
    length_s: float,
) -> Trace:
    """A pool's own lifetimes and droughts, in random order.

    Only evicted machines leave a lifetime, so these are stretched to match the measured rate,
    which counts the hours of the machines that outlived their jobs too.
    """
    lifetimes_s = [max(lifetime_s, 1) for lifetime_s in lifetimes_s]
    if not per_hour or not lifetimes_s:
        return Trace(pool, [0], [nodes], length_s)
    stretch = 3600 / per_hour * len(lifetimes_s) / sum(lifetimes_s)
    return _draw(
        pool,
        lambda dice: dice.choice(lifetimes_s) * stretch,
        lambda dice: dice.choice(droughts_s),
        nodes,
        length_s,
    )


def _draw(
    name: str,
    lifetime_s: Callable[[random.Random], float],
    drought_s: Callable[[random.Random], float],
    nodes: int,
    length_s: float,
    seed: int = 0,
) -> Trace:
    dice = random.Random(seed)
    times_s: list[float] = []
    moment = 0.0
    while moment < length_s:
        if len(times_s) > MAX_DRAWN_CHANGES:
            raise FileError("that is too many evictions to replay; ask for fewer --starts")
        evicted_at = moment + max(min(lifetime_s(dice) for _ in range(nodes)), 1) // 1
        times_s += [moment, evicted_at] if evicted_at < length_s else [moment]
        moment = evicted_at + max(drought_s(dice), 1) // 1 if evicted_at < length_s else length_s
    counts = list(itertools.islice(itertools.cycle((nodes, nodes - 1)), len(times_s)))
    return Trace(name, times_s, counts, length_s)
