"""Looking at jobs."""

from collections import Counter
from typing import Annotated

from fastapi import APIRouter, Query

from supervisor.api import job_filters, job_metrics, schemas, steering_routes, views
from supervisor.api.common import (
    JobCursor,
    Limit,
    TheCaller,
    TheContext,
    TheIndex,
    TheTarget,
    find_for,
)
from supervisor.api.job_filters import Metrics, TheScope
from supervisor.api.job_index import JobIndex, page_by_rank, page_of
from supervisor.core.state import State
from supervisor.daemon.context import Context
from supervisor.daemon.errors import RequestError
from supervisor.daemon.operations import commands
from supervisor.daemon.state.records import JobRecord

router = APIRouter(prefix="/v1", tags=["jobs"])
router.include_router(steering_routes.router)


@router.get("/jobs")
def list_jobs(
    *,
    context: TheContext,
    caller: TheCaller,
    index: TheIndex,
    scope: TheScope,
    state: Annotated[list[State], Query(default_factory=list)],
    group: str = "",
    search: Annotated[str, Query(description="Part of an id, a name or a swept value.")] = "",
    ranked: Annotated[bool, Query(description="Best first, if the group has `rank_by`.")] = False,
    cursor: JobCursor = "",
    limit: Limit = 100,
) -> schemas.JobPage:
    """Newest first, without those that were removed. A group's members are listed one by one."""
    if ranked and not group:
        raise RequestError("only a group's members can be ranked; name the group too")
    every = find_for(context, caller, group, latest=True).records if group else index.newest_first()
    found = [record for record in scope.within(every) if not record.job.removed]
    if search := search.casefold():
        found = [record for record in found if job_filters.matches(record, search)]
    counts = Counter(record.job.state for record in found)
    if state:
        found = [record for record in found if record.job.state in state]
    if ranked and (by := views.latest_version(every).profile.rank_by):
        metrics = _metrics(context, found)
        page = page_by_rank(job_filters.best_first(found, by, metrics), cursor, limit)
    else:
        page = page_of(found, cursor, limit)
        metrics = _metrics(context, page.items)
    items = views.job_views(page.items, index, context.clock(), metrics)
    return schemas.JobPage(items=items, cursor=page.cursor, more=page.more, counts=counts)


@router.get("/groups")
def list_groups(
    context: TheContext,
    index: TheIndex,
    scope: TheScope,
    cursor: JobCursor = "",
    limit: Limit = 100,
) -> schemas.Page[schemas.JobView]:
    """Sweeps, arrays and services, newest first, without those that were removed."""
    by_first_member = {
        members[0].job.id: commands.Target(group, members, members[0].profile.group)
        for group, members in index.groups().items()
        if any(scope.covers(member) and not member.job.removed for member in members)
    }
    page = page_of(index.newest_first(), cursor, limit, lambda job: job.id in by_first_member)
    items = [views.target_view(context, by_first_member[r.job.id], index) for r in page.items]
    return schemas.Page(items=items, cursor=page.cursor, more=page.more)


@router.get("/find")
def find_job(
    context: TheContext,
    caller: TheCaller,
    index: TheIndex,
    job: str,
    latest: Annotated[
        bool, Query(description="Of several with this name, the newest, and live ones first.")
    ] = False,
) -> schemas.JobView:
    """As /v1/jobs/{job}, for any name, even one that a path cannot hold."""
    return _view(context, index, find_for(context, caller, job, latest=latest))


@router.get("/jobs/{job}")
def get_job(context: TheContext, index: TheIndex, target: TheTarget) -> schemas.JobView:
    return _view(context, index, target)


def _view(context: Context, index: JobIndex, target: commands.Target) -> schemas.JobView:
    metrics = None if target.group else _metrics(context, target.records)
    return views.target_view(context, target, index, metrics)


def _metrics(context: Context, records: list[JobRecord]) -> Metrics:
    return job_metrics.latest(context, (record.job for record in records))


@router.get("/jobs/{job}/machines")
def list_machines(context: TheContext, target: TheTarget) -> list[schemas.MachineView]:
    return views.machine_views(target.only().job, context.clock())
