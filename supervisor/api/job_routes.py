"""Looking at jobs."""

from typing import Annotated

from fastapi import APIRouter, Query

from supervisor.api import schemas, steering_routes, views
from supervisor.api.common import JobCursor, Limit, TheContext, TheIndex, TheTarget
from supervisor.api.job_index import page_of
from supervisor.core.state import State
from supervisor.daemon.operations import commands
from supervisor.daemon.state.records import members_by_group

router = APIRouter(prefix="/v1", tags=["jobs"])
router.include_router(steering_routes.router)


@router.get("/jobs")
def list_jobs(
    context: TheContext,
    index: TheIndex,
    state: Annotated[list[State], Query(default_factory=list)],
    group: str = "",
    search: Annotated[str, Query(description="Part of an id or a name.")] = "",
    cursor: JobCursor = "",
    limit: Limit = 100,
) -> schemas.Page[schemas.JobView]:
    """Newest first, without those that were removed. A group's members are listed one by one."""
    search, now = search.casefold(), context.clock()
    page = page_of(
        commands.find(context, group).records if group else index.newest_first(),
        cursor,
        limit,
        lambda job: (
            not job.removed
            and (not state or job.state in state)
            and (search in job.id or search in job.name.casefold())
        ),
    )
    items = [views.job_view(record.job, now) for record in page.records]
    return schemas.Page(items=items, cursor=page.cursor, more=page.more)


@router.get("/groups")
def list_groups(
    context: TheContext, index: TheIndex, cursor: JobCursor = "", limit: Limit = 100
) -> schemas.Page[schemas.JobView]:
    """Sweeps and arrays, newest first, without those that were removed."""
    by_first_member = {
        members[0].job.id: commands.Target(group, members, members[0].profile.group)
        for group, members in members_by_group(context.mirror.current()).items()
        if not all(member.job.removed for member in members)
    }
    page = page_of(index.newest_first(), cursor, limit, lambda job: job.id in by_first_member)
    now = context.clock()
    items = [views.target_view(by_first_member[r.job.id], index, now) for r in page.records]
    return schemas.Page(items=items, cursor=page.cursor, more=page.more)


@router.get("/find")
def find_job(context: TheContext, index: TheIndex, job: str) -> schemas.JobView:
    """As /v1/jobs/{job}, for any name, even one that a path cannot hold."""
    return views.target_view(commands.find(context, job), index, context.clock())


@router.get("/jobs/{job}")
def get_job(context: TheContext, index: TheIndex, target: TheTarget) -> schemas.JobView:
    return views.target_view(target, index, context.clock())


@router.get("/jobs/{job}/machines")
def list_machines(context: TheContext, target: TheTarget) -> list[schemas.MachineView]:
    return views.machine_views(target.only().job, context.clock())
