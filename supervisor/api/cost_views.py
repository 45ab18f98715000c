"""What jobs cost, as the API shows it: one by one, in all, and by owner or label."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from supervisor.api import schemas
from supervisor.api.job_index import JobIndex
from supervisor.api.views import hourly_cost
from supervisor.core.jobs import cost
from supervisor.core.jobs.cost import CostReport
from supervisor.daemon.context import Context
from supervisor.daemon.state.records import JobRecord

STORAGE_PER_GB_MONTH = 0.023  # a typical list price for a cloud's standard class
MONTH_S = 30 * 86400


def of_job(context: Context, index: JobIndex, record: JobRecord) -> schemas.CostView:
    job, profile = record.job, record.profile
    about = {"owner": job.owner, "labels": profile.labels, "values": profile.values}
    return _view(context, index, [record], id=job.id, name=job.name, **about)


def total(
    context: Context,
    index: JobIndex,
    records: Collection[JobRecord],
    retired: CostReport | None = None,
    name: str = "total",
) -> schemas.CostView:
    return _view(context, index, records, retired, id=None, name=name)


def totals_by(
    context: Context, index: JobIndex, records: Iterable[JobRecord], by: str
) -> list[schemas.CostView]:
    """Dearest first. `by` is `owner` or `label:KEY`. Jobs that lack the label share one row."""
    key = by.partition(":")[2]
    alike: dict[str | None, list[JobRecord]] = defaultdict(list)
    for record in records:
        alike[record.profile.labels.get(key) if key else record.job.owner].append(record)

    def row(value: str | None) -> schemas.CostView:
        labels = {} if value is None else {key: value}
        about: dict[str, Any] = {"labels": labels} if key else {"owner": value}
        return _view(context, index, alike[value], id=None, name=value or "", **about)

    return sorted(map(row, alike), key=lambda view: (-view.cost, view.name))


def _view(
    context: Context,
    index: JobIndex,
    records: Collection[JobRecord],
    retired: CostReport | None = None,
    /,
    **about: Any,
) -> schemas.CostView:
    now, jobs = context.clock(), [record.job for record in records]
    report = cost.total([index.cost(jobs, now), retired or CostReport()])
    gb_months = sum(_stored_gb_s(record, now) for record in records) / MONTH_S
    bucket_estimate = gb_months * STORAGE_PER_GB_MONTH if context.access.cloud else 0
    figures = {field: getattr(report, field) for field in report.__struct_fields__}
    return schemas.CostView(
        saving=report.saving,
        saving_fraction=report.saving_fraction,
        break_even_hours=report.break_even_hours,
        storage_estimate=bucket_estimate + figures.pop("disk_estimate"),
        hourly_cost=hourly_cost(jobs),
        job_count=len(jobs),
        **figures,
        **about,
    )


def _stored_gb_s(record: JobRecord, now: float) -> float:
    """As if `keep` checkpoints like the newest, with nothing shared, were kept from the start."""
    job = record.job
    if job.checkpoint is None:
        return 0
    until = (job.ended_at or now) if job.removed else now
    return record.profile.keep * job.checkpoint.size_bytes / 1e9 * (until - job.submitted_at)
