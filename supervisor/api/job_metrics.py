"""What jobs write to $SPOT_METRICS_FILE: the latest values, and curves across attempts."""

import math
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Query
from pydantic import BaseModel

from supervisor.api.common import TheContext, TheTarget
from supervisor.core.state import Job
from supervisor.daemon.context import Context
from workers.storage import metrics, protocol
from workers.storage.bucket import Bucket, BucketError

router = APIRouter(prefix="/v1", tags=["data"])

READS_AT_ONCE = 256  # a longer list has its stalest rows read first
READ_THREADS = 16
WAIT_S = 1  # then a slow bucket leaves a list with the values that were read before
FORGET_AFTER_S = 3600

Values = dict[str, metrics.Value]


class SegmentView(BaseModel):
    attempt: int
    redone: bool  # a later attempt went back before these points, and did their work again
    points: list[tuple[float, float | None]]  # null where the job wrote NaN or an infinity


class CurveView(BaseModel):
    name: str
    axis: metrics.Axis  # time is in Unix seconds
    segments: list[SegmentView]


class MetricsView(BaseModel):
    latest: dict[str, float | None]
    curves: list[CurveView]
    left_out_attempts: int  # the oldest, when there is too much to read


@router.get("/jobs/{job}/metrics")
def get_job_metrics(
    context: TheContext,
    target: TheTarget,
    name: Annotated[list[str], Query(default_factory=list, max_length=metrics.MAX_NAMES)],
    points: Annotated[int, Query(ge=2, le=10_000, description="Roughly, for each curve.")] = 1000,
) -> MetricsView:
    """The latest value of every metric, and the curves of all of them or of those named."""
    job = target.only().job
    history = metrics.read_history(context.bucket, job.id, name, points, context.map)
    curves = [
        CurveView(name=metric, axis=axis, segments=[SegmentView(**s._asdict()) for s in segments])
        for (metric, axis), segments in history.curves.items()
    ]
    return MetricsView(
        latest=latest(context, [job])[job.id],
        curves=curves,
        left_out_attempts=history.left_out_attempts,
    )


def latest(context: Context, jobs: Iterable[Job]) -> dict[str, Values]:
    """By job. A record has the values of its last urgent report, and a heartbeat newer ones."""
    jobs = list(jobs)
    heartbeats = _of_context.get(context) or _of_context.setdefault(context, _Heartbeats())
    sources = {job.id: _sources(job) for job in jobs}
    heard = heartbeats.read(context, [source for some in sources.values() for source in some])
    found = {}
    for job in jobs:
        values = dict(job.metrics)
        for source in sources[job.id]:
            values |= heard[source]
        found[job.id] = values
    return found


def _sources(job: Job) -> list[tuple[str, int]]:
    """A gang's last node, and then its first, which wins."""
    if (attempt := job.attempt) is None:
        return []
    members = dict.fromkeys((attempt.members[-1], attempt.members[0]))
    return [(member, attempt.number) for member in members]


@dataclass
class _Heard:
    values: Values = field(default_factory=dict)
    asked_at: float = -math.inf
    reading: Future[None] | None = None

    @property
    def is_reading(self) -> bool:
        return self.reading is not None and not self.reading.done()


class _Heartbeats:
    """Reads each at most twice in a heartbeat, however many people are looking."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(READ_THREADS, "heartbeat-metrics")
        self._heard: dict[tuple[str, int], _Heard] = {}  # by instance and attempt

    def read(
        self, context: Context, sources: list[tuple[str, int]]
    ) -> dict[tuple[str, int], Values]:
        if not sources:
            return {}
        now, fresh_s = context.clock(), context.config.timing.heartbeat.total_seconds() / 2
        with self._lock:
            known = self._heard.items()
            self._heard = {s: heard for s, heard in known if now - heard.asked_at < FORGET_AFTER_S}
            room = READS_AT_ONCE - sum(heard.is_reading for heard in self._heard.values())
            wanted = {source: self._heard.setdefault(source, _Heard()) for source in sources}
            stale = (
                (source, heard)
                for source, heard in sorted(wanted.items(), key=lambda item: item[1].asked_at)
                if abs(now - heard.asked_at) >= fresh_s and not heard.is_reading
            )
            for source, heard in islice(stale, max(room, 0)):
                heard.asked_at = now
                heard.reading = self._threads.submit(_read, context.bucket, *source, heard)
        recent = (heard for heard in wanted.values() if now - heard.asked_at < WAIT_S)
        wait([heard.reading for heard in recent if heard.reading], WAIT_S)
        return {source: heard.values for source, heard in wanted.items()}


def _read(bucket: Bucket, instance: str, attempt: int, heard: _Heard) -> None:
    with suppress(BucketError, protocol.BadRecord):
        data = bucket.get(protocol.heartbeat_key(instance), protocol.MAX_REPORT_BYTES)
        report = protocol.decode(data or b"", protocol.Report)
        if (report.instance, report.attempt) == (instance, attempt):
            heard.values = metrics.presentable(report.metrics)


_of_context: WeakKeyDictionary[Context, _Heartbeats] = WeakKeyDictionary()
