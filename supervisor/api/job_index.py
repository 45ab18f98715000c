"""Remembers what listings and totals would otherwise work out again for every job ever run."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from supervisor.core.jobs.cost import CostReport, job_cost, total
from supervisor.core.state import Job
from supervisor.daemon.state.mirror import Mirror
from supervisor.daemon.state.records import JobRecord, members_by_group
from supervisor.daemon.upkeep import ledger
from workers.storage.bucket import Bucket

T = TypeVar("T")


class Slice(NamedTuple, Generic[T]):
    items: list[T]
    cursor: str
    more: bool


class JobIndex:
    def __init__(self, mirror: Mirror, bucket: Bucket) -> None:
        self._mirror = mirror
        self._bucket = bucket
        self._ledger: tuple[str | None, ledger.Page] = (None, ledger.Page())
        self._lock = threading.Lock()
        self._records: dict[str, JobRecord] = {}
        self._ids: list[str] = []
        self._ordered: list[JobRecord] = []
        self._groups: tuple[dict[str, JobRecord], dict[str, list[JobRecord]]] = ({}, {})
        self._settled: dict[str, tuple[Job, CostReport]] = {}
        self._settled_in: str | None = None  # an epoch; jobs leave only between two

    def newest_first(self) -> Sequence[JobRecord]:
        with self._lock:
            records = self._mirror.current()
            if records is not self._records:
                if records.keys() != self._records.keys():
                    self._ids = [record.job.id for record in sorted(records.values(), key=_place)]
                self._records, self._ordered = records, [records[job] for job in self._ids]
            return self._ordered

    def groups(self) -> dict[str, list[JobRecord]]:
        """Each group's members, in order."""
        records, (grouped, groups) = self._mirror.current(), self._groups
        if records is not grouped:
            groups = members_by_group(records)
            self._groups = records, groups
        return groups

    def retired_cost(self, records: Iterable[JobRecord]) -> CostReport:
        """Of the jobs that are no longer among `records`, which are the mirror's."""
        return self._ledger_page().total_without(records)

    def has_retired(self) -> bool:
        return self._ledger_page().number > 0

    def _ledger_page(self) -> ledger.Page:
        if (epoch := self._mirror.epoch) != self._ledger[0]:
            self._ledger = epoch, ledger.newest_page(self._bucket)
        return self._ledger[1]

    def cost(self, jobs: Iterable[Job], now: float) -> CostReport:
        if self._mirror.epoch != self._settled_in:
            self._settled, self._settled_in = {}, self._mirror.epoch
        return total(self._cost(job, now) for job in jobs)

    def _cost(self, job: Job, now: float) -> CostReport:
        known = self._settled.get(job.id)
        if known and known[0] is job:
            return known[1]
        report = job_cost(job, now)
        if job.phase == "ended" and not job.instances and not job.attempt:
            self._settled[job.id] = job, report
        return report


def page_of(
    ordered: Sequence[JobRecord],
    cursor: str,
    limit: int,
    wanted: Callable[[Job], bool] = lambda _: True,
) -> Slice[JobRecord]:
    """The cursor is a place in the order, so jobs that arrive between pages shift nothing."""
    start = 0
    if cursor:
        at_ms, index, job = cursor.split("_")
        start = bisect_right(ordered, (-int(at_ms), int(index), job), key=_place)
    found = list(islice((r for r in islice(ordered, start, None) if wanted(r.job)), limit + 1))
    page = found[:limit]
    if page:
        minus_ms, position, last = _place(page[-1])
        cursor = f"{-minus_ms}_{position}_{last}"
    return Slice(page, cursor, len(found) > limit)


def page_by_rank(ranked: Sequence[T], cursor: str, limit: int) -> Slice[T]:
    """For an order that changes as jobs run. The cursor has the usual shape, and holds a count."""
    start = int(cursor.split("_")[1]) if cursor else 0
    page = list(ranked[start : start + limit])
    return Slice(page, f"0_{start + len(page)}_rank", start + limit < len(ranked))


def _place(record: JobRecord) -> tuple[int, int, str]:
    job = record.job
    return -int(job.submitted_at * 1000), job.spec.group_index, job.id
