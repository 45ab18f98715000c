"""Turns $SPOT_METRICS_FILE into latest values and curves, which `workers.storage.metrics` reads."""

import json
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from workers.agent.appended_lines import READ_BYTES, AppendedLines
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError
from workers.storage.metrics import (
    MAX_NAME_BYTES,
    MAX_NAMES,
    MAX_STORED_POINTS,
    Axis,
    Curve,
    Curves,
    Point,
    Value,
    extremes,
    is_name,
)

MAX_LINE_NAMES = 64  # fewer than MAX_NAMES, so that one wide line leaves room for the others
MAX_SPANS = (MAX_STORED_POINTS - 2) // 3  # each has up to three extremes
POLL_S = 0.25
DRAIN_LIMIT_S = 5
STORED_BYTES_PER_S = 50_000  # large curves are stored less often
# As printf and Python's f-strings write them.
_BARE_NAN = re.compile(r":\s*[-+]?(?:nan|inf(?:inity)?)(?=\s*[,}])", re.IGNORECASE)
_DECODER = json.JSONDecoder(parse_int=float)  # so that no integer is too long

log = logging.getLogger(__name__)


def parse_line(line: bytes) -> dict[str, Value]:
    """The numbers in a JSON object. Raises ValueError for a line that has none."""
    try:
        text = line.decode("utf-8-sig")
        try:
            found = _DECODER.decode(text)
        except json.JSONDecodeError:
            found = _DECODER.decode(_BARE_NAN.sub(":NaN", text))
    except (ValueError, RecursionError) as error:
        raise ValueError("a line was not JSON") from error
    fields = found.items() if isinstance(found, dict) else ()
    numbers = {name: value for name, value in fields if isinstance(value, float)}
    if not numbers:
        raise ValueError("a line was not an object of numbers")
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}


class GrowingCurve:
    """Keeps both ends, and the extremes of equal spans of points. The spans double as it grows."""

    def __init__(self, first: Point) -> None:
        self._first = self._last = first
        self._spans: list[list[Point]] = []
        self._width = 1
        self._room = 0  # in the last span

    def add(self, point: Point) -> None:
        if not self._room:
            if len(self._spans) == MAX_SPANS:
                pairs = zip(self._spans[::2], self._spans[1::2], strict=True)
                self._spans = [extremes(left + right) for left, right in pairs]
                self._width *= 2
            self._spans.append([])
            self._room = self._width
        span = self._spans[-1]
        span.append(point)
        self._room -= 1
        if not self._room or len(span) > 64:
            span[:] = extremes(span)
        self._last = point

    def points(self) -> list[Point]:
        points = [self._first, *(point for span in self._spans for point in extremes(span))]
        return points if points[-1] is self._last else [*points, self._last]


class Metrics:
    """All that one node has written in one attempt, in bounded memory."""

    def __init__(self, mask: Callable[[str], str], on_skip: Callable[[str], None]) -> None:
        self._mask = mask
        self._on_skip = on_skip
        self._curves: dict[tuple[str, Axis], GrowingCurve] = {}
        self.latest: dict[str, Value] = {}  # replaced whole, so that any thread may read it
        self.lines = 0

    def add(self, lines: Iterable[bytes], written_at: float) -> None:
        latest = dict(self.latest)
        for line in filter(bytes.strip, lines):
            try:
                self._add(parse_line(line), round(written_at, 3), latest)
            except ValueError as error:
                self._on_skip(str(error))
        self.latest = latest

    def curves(self) -> tuple[Curve, ...]:
        return tuple(
            Curve(name=name, axis=axis, points=curve.points())
            for (name, axis), curve in self._curves.items()
        )

    def _add(self, numbers: dict[str, Value], written_at: float, latest: dict[str, Value]) -> None:
        self.lines += 1
        axis: Axis = "time"
        x = written_at
        if (step := numbers.pop("step", None)) is not None:
            axis, x, latest["step"] = "step", step, step
        if len(numbers) > MAX_LINE_NAMES:
            self._on_skip(f"only the first {MAX_LINE_NAMES} numbers of a line count")
        for name, value in islice(numbers.items(), MAX_LINE_NAMES):
            if curve := self._curves.get((name, axis)):
                curve.add((x, value))
            elif self._admits(name):
                self._curves[name, axis] = GrowingCurve((x, value))
            else:
                continue
            latest[name] = value

    def _admits(self, name: str) -> bool:
        if len(self._curves) >= MAX_NAMES - 1:  # `step` is the last
            self._on_skip(f"an attempt may use {MAX_NAMES} names")
        elif not is_name(name):
            self._on_skip(f"a name must be printable text of up to {MAX_NAME_BYTES} bytes")
        elif self._mask(name) != name:
            self._on_skip("a name held the value of a secret")
        else:
            return True
        return False


class MetricsWriter:
    """Reads the file and stores its curves under `key`, if any, each in a thread of its own."""

    def __init__(
        self,
        path: Path,
        bucket: Bucket,
        key: str | None,
        restored: protocol.Commit | None,
        interval_s: float,
        mask: Callable[[str], str],
        note: Callable[[str, str], None],
    ) -> None:
        self._bucket = bucket
        self._key = key
        self._is_shown = key is not None
        self._resumed_from = (restored.attempt, restored.saved_at) if restored else None
        self._interval_s = interval_s
        self._note = note
        self._has_skipped = False
        self._file = AppendedLines(path, self._note_skip)
        self._metrics = Metrics(mask, self._note_skip)
        self._lock = threading.Lock()
        self._stored_lines = 0
        self._closed = threading.Event()
        self._drain_by = math.inf
        self._drained = threading.Event()
        self.stored = threading.Event()  # set once it is closed and nothing is left to send
        threading.Thread(target=self._keep_reading, name="metrics", daemon=True).start()
        threading.Thread(target=self._keep_storing, name="curves", daemon=True).start()

    @property
    def lines(self) -> int:
        return self._metrics.lines

    def latest(self) -> dict[str, Value]:
        return self._metrics.latest if self._is_shown else {}

    def close(self, within_s: float = DRAIN_LIMIT_S) -> None:
        """What is unread after that long is skipped, but for its end."""
        self._drain_by = min(self._drain_by, time.monotonic() + within_s)
        self._closed.set()

    def abandon(self) -> None:
        """Store nothing more."""
        self._key = None
        self.close(0)

    def _note_skip(self, reason: str) -> None:
        if not self._has_skipped:
            self._has_skipped = True
            self._note("metrics_skipped", f"part of SPOT_METRICS_FILE was skipped: {reason}")

    def _keep_reading(self) -> None:
        try:
            while not self._closed.is_set():
                began_at = time.monotonic()
                # A flood gets half of the agent's time: the other half is the checkpoints'.
                has_read = self._take(self._file.read())
                self._closed.wait(time.monotonic() - began_at if has_read else POLL_S)
            while time.monotonic() < self._drain_by and self._take(self._file.read()):
                pass
            self._take(self._file.read(READ_BYTES))
            self._take(self._file.close())
        finally:
            self._drained.set()

    def _take(self, batches: Iterable[tuple[float, list[bytes]]]) -> bool:
        has_read = False
        for written_at, lines in batches:
            has_read = True
            with self._lock:
                self._metrics.add(lines, written_at)
        return has_read

    def _keep_storing(self) -> None:
        pause_s = self._interval_s
        while True:
            last_round = self._drained.wait(pause_s)
            try:
                pause_s = max(self._interval_s, self._store() / STORED_BYTES_PER_S)
            except BucketError as error:
                log.warning("the metrics are not stored yet: %s", error)
                time.sleep(min(self._interval_s, 1))
                continue
            if last_round:
                self.stored.set()
                return

    def _store(self) -> int:
        with self._lock:
            key, lines = self._key, self._metrics.lines
            if key is None or lines == self._stored_lines:
                return 0
            record = Curves(resumed_from=self._resumed_from, curves=self._metrics.curves())
        self._bucket.put(key, data := protocol.encode(record))
        self._stored_lines = lines
        return len(data)
