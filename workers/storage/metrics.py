"""A job's metrics in the bucket: their layout, their thinning, and the controller's reader.

An attempt keeps its curves in one object, which is rewritten as they grow. A gang's attempt has
two, for its first node and its last: those are where trainers log.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from workers.storage import protocol
from workers.storage.bucket import Bucket, Entry, TooLarge

MAX_NAMES = 100
MAX_NAME_BYTES = 64
MAX_STORED_POINTS = 1000  # of one curve of one attempt
MAX_CURVES_BYTES = 6 * 1024 * 1024  # room for all of those at their longest
# What one request reads, from the newest attempt back.
READ_OBJECTS = 500
READ_BYTES = 16 * 1024 * 1024

Axis = Literal["step", "time"]
Value = float | None  # None stands for NaN and the infinities, which JSON lacks
Point = tuple[float, Value]

_KEY = re.compile(r"(?P<attempt>[0-9]{1,9})\.(?P<rank>[0-9]{1,9})\.json")


def metrics_prefix(job: str) -> str:
    return f"{protocol.job_prefix(job)}metrics/"


def curves_key(job: str, attempt: int, rank: int) -> str:
    return f"{metrics_prefix(job)}{attempt}.{rank}.json"


def is_name(text: str) -> bool:
    """Whether a terminal and a page can show it as it is."""
    return text.isprintable() and bool(text.strip()) and len(text.encode()) <= MAX_NAME_BYTES


def presentable(values: dict[str, Value]) -> dict[str, Value]:
    """A report's values, held to the limits that a job could evade by writing the report itself."""
    return dict(islice(((name, values[name]) for name in filter(is_name, values)), MAX_NAMES))


class Curve(Struct, frozen=True, kw_only=True):
    name: str
    axis: Axis
    points: Annotated[list[Point], Meta(min_length=1, max_length=MAX_STORED_POINTS)]


class Curves(protocol.Record, frozen=True, kw_only=True):
    """What one node wrote in one attempt."""

    # The checkpoint that the attempt resumed from: which attempt saved it, and when.
    resumed_from: tuple[int, float] | None = None
    curves: Annotated[tuple[Curve, ...], Meta(max_length=MAX_NAMES)] = ()


class Segment(NamedTuple):
    attempt: int
    redone: bool  # by a later attempt
    points: list[Point]


class History(NamedTuple):
    curves: dict[tuple[str, Axis], list[Segment]]
    left_out_attempts: int


class _Run(NamedTuple):
    """One attempt's share of one curve."""

    attempt: int
    resumed_from: tuple[int, float] | None
    points: list[Point]


def extremes(points: Sequence[Point]) -> list[Point]:
    """The lowest, the highest and the first NaN, in order. So thinning never hides a spike."""
    numbers = [(y, index) for index, (_, y) in enumerate(points) if y is not None]
    kept = {min(numbers)[1], max(numbers)[1]} if numbers else set()
    if len(numbers) < len(points):
        kept.add(next(index for index, (_, y) in enumerate(points) if y is None))
    return [points[index] for index in sorted(kept)]


def thin(points: list[Point], width: int) -> list[Point]:
    """Both ends, and the extremes of every `width` points between them."""
    if width <= 2 or len(points) <= 2:
        return points
    first, *middle, last = points
    spans = (middle[start : start + width] for start in range(0, len(middle), width))
    return [first, *(point for span in spans for point in extremes(span)), last]


def read_history(
    bucket: Bucket,
    job: str,
    names: Collection[str] = (),
    points: int = MAX_STORED_POINTS,
    map: Callable[[Any, Any], Iterable[Curves]] = map,
) -> History:
    """All curves or those named, across attempts, with about `points` each. Raises BucketError."""
    stored = sorted(_list(bucket, job), key=lambda found: (found[0], -found[1]))
    left_out = _too_old(stored)
    stored = [found for found in stored if found[0] not in left_out]
    records = map(partial(_read, bucket), [entry for *_, entry in stored])
    runs: dict[tuple[str, Axis], dict[int, _Run]] = {}
    for (attempt, *_), record in zip(stored, records, strict=True):
        for curve in record.curves:
            if is_name(curve.name) and (not names or curve.name in names):
                # The first node comes last, and so wins.
                run = _Run(attempt, record.resumed_from, curve.points)
                runs.setdefault((curve.name, curve.axis), {})[attempt] = run
    # Where attempts have written more names between them than one may, the newer ones stay.
    newest = set(sorted(runs, key=lambda key: -max(runs[key]))[:MAX_NAMES])
    curves = {
        key: _segments(list(by_attempt.values()), key[1], points)
        for key, by_attempt in runs.items()
        if key in newest
    }
    return History(curves, len(left_out))


def _list(bucket: Bucket, job: str) -> Iterator[tuple[int, int, Entry]]:
    for entry in bucket.list(metrics_prefix(job)):
        key = _KEY.fullmatch(entry.key.removeprefix(metrics_prefix(job)))
        if key and entry.size_bytes <= MAX_CURVES_BYTES:
            yield int(key["attempt"]), int(key["rank"]), entry


def _too_old(stored: list[tuple[int, int, Entry]]) -> set[int]:
    size_bytes, attempts = 0, set()
    for count, (attempt, _, entry) in enumerate(reversed(stored), 1):
        size_bytes += entry.size_bytes
        if count > READ_OBJECTS or size_bytes > READ_BYTES:
            attempts.add(attempt)
    return attempts


def _read(bucket: Bucket, entry: Entry) -> Curves:
    """The job can write here too, and one bad object must not hide the other attempts."""
    with suppress(TooLarge, protocol.BadRecord):
        return protocol.decode(bucket.get(entry.key, MAX_CURVES_BYTES) or b"", Curves)
    return Curves()


def _segments(runs: list[_Run], axis: Axis, points: int) -> list[Segment]:
    width = math.ceil(2 * sum(len(run.points) for run in runs) / points)
    segments = []
    for index, run in enumerate(runs):
        redone_from = min(
            (_redoes_from(later, run.attempt, axis) for later in runs[index + 1 :]),
            default=math.inf,
        )
        for redone, part in groupby(run.points, key=lambda point: point[0] >= redone_from):
            segments.append(Segment(run.attempt, redone, thin(list(part), width)))
    return segments


def _redoes_from(later: _Run, attempt: int, axis: Axis) -> float:
    """From which x the later run does that attempt's work again."""
    if axis == "step":
        return later.points[0][0]
    saved_by, saved_at = later.resumed_from or (0, 0)
    if saved_by == attempt:
        return math.nextafter(saved_at, math.inf)
    return -math.inf if saved_by < attempt else math.inf
