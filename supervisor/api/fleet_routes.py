"""The deployment as a whole: machines, pools and money."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request
from redis import RedisError

from providers.base import CloudEvent, Unsupported
from providers.local.provider import Adapter as LocalProvider
from supervisor.api import cost_views, schemas, views
from supervisor.api.common import JobCursor, Limit, TheCaller, TheContext, TheIndex, find_for
from supervisor.api.job_filters import TheScope
from supervisor.api.job_index import page_by_rank, page_of
from supervisor.api.pool_views import pool_views
from supervisor.api.threads import asks_a_cloud
from supervisor.daemon.errors import NotFound, RequestError
from supervisor.daemon.operations import commands
from supervisor.daemon.state.mirror import Rebuilding
from supervisor.daemon.state.records import JobRecord

NAMES_LISTED = 200

router = APIRouter(prefix="/v1", tags=["fleet"])


@router.get("/fleet")
def get_fleet(context: TheContext, index: TheIndex, scope: TheScope) -> schemas.FleetView:
    """The total includes the retired jobs, unless it is of an owner or a label."""
    records = scope.within(context.mirror.current().values())
    jobs = [record.job for record in records if not record.job.removed]
    retired = index.retired_cost(records) if scope.is_whole else None
    return schemas.FleetView(
        name=context.config.name,
        jobs=Counter(job.state for job in jobs),
        machines=Counter(i.market for job in jobs for i in job.instances if i.launched_at),
        hourly_cost=views.hourly_cost(jobs),
        total=cost_views.total(context, index, records, retired),
        omits_retired=not scope.is_whole and index.has_retired(),
        owners=_commonest(record.job.owner for record in records),
        labels=_commonest(f"{k}={v}" for r in records for k, v in r.profile.labels.items()),
    )


def _commonest(names: Iterable[str]) -> list[str]:
    return sorted(name for name, _ in Counter(names).most_common(NAMES_LISTED))


@router.get("/instances")
@asks_a_cloud
def list_instances(context: TheContext) -> list[schemas.InstanceView]:
    """Asks every provider, and fails rather than leave one out."""
    clouds = context.clouds
    listings = context.cloud_map(lambda at: clouds.take_turn(*at).machines(at[1]), clouds.regions())
    machines = [machine for found in listings for machine in found if machine.state != "gone"]
    known: dict[str, JobRecord] = {}
    with suppress(RedisError, Rebuilding):  # the providers' word matters most when Redis is down
        known = context.mirror.current()
    return [
        schemas.InstanceView(
            id=machine.instance,
            job=machine.job,
            pool=machine.pool.id,
            market=machine.market,
            launched_at=machine.launched_at,
            queued=machine.state == "queued",
            reason=machine.reason,
            cloud_id=machine.cloud_id,
            name=known[machine.job].job.name if machine.job in known else None,
            values=known[machine.job].profile.values if machine.job in known else {},
        )
        for machine in sorted(machines, key=lambda machine: machine.launched_at)
    ]


@router.get("/pools")
@asks_a_cloud
def list_pools(context: TheContext) -> list[schemas.PoolView]:
    """The local pools, those that fit a job that has not ended, and those ever measured."""
    return pool_views(context)


@router.put("/pools/capacity", status_code=204)
def set_capacity(context: TheContext, body: schemas.CapacityRequest) -> None:
    """Change a local pool's spot capacity, and evict the machines beyond it."""
    local = context.clouds.providers.get(body.pool.partition("/")[0])
    if not isinstance(local, LocalProvider):
        raise RequestError(f"{body.pool!r} is not a local pool; only those have a capacity to set")
    try:
        local.set_capacity(body.pool, body.capacity)
    except Unsupported as error:
        raise NotFound(str(error)) from error
    if body.capacity:
        commands.reopen_pool(context, body.pool)


@router.post("/events", status_code=202)
def post_event(request: Request, body: schemas.EventRequest) -> schemas.Accepted:
    """Tell of an eviction from outside the machine. Repeats do no harm."""
    deadline = body.deadline.timestamp() if body.deadline else None
    event = CloudEvent(cloud_id=body.instance, kind=body.kind, deadline=deadline)
    return schemas.Accepted(job=request.app.state.cloud_events.accept(event))


@router.get("/cost")
def get_cost(
    *,
    context: TheContext,
    caller: TheCaller,
    index: TheIndex,
    scope: TheScope,
    job: str = "",
    by: Annotated[
        str, Query(description="`owner` or `label:KEY`: a total for each, dearest first.")
    ] = "",
    cursor: JobCursor = "",
    limit: Limit = 100,
) -> schemas.CostPage:
    """Of every job, or of one job or group. Only the total of every job includes the retired."""
    if not re.fullmatch("|owner|label:.+", by):
        raise RequestError(f"costs are totalled by `owner` or by `label:KEY`, not {by[:100]!r}")
    every = find_for(context, caller, job, latest=True).records if job else index.newest_first()
    records, any_retired = scope.within(every), not job and index.has_retired()
    retired = index.retired_cost(records) if any_retired and scope.is_whole else None
    if by:
        totals = cost_views.totals_by(context, index, records, by)
        items, cursor, more = page_by_rank(totals, cursor, limit)
    else:
        listed, cursor, more = page_of(records, cursor, limit)
        items = [cost_views.of_job(context, index, record) for record in listed]
    return schemas.CostPage(
        items=items,
        cursor=cursor,
        more=more,
        total=cost_views.total(context, index, records, retired),
        by=by or None,
        retired=cost_views.total(context, index, [], retired, "retired") if retired else None,
        omits_retired=any_retired and not scope.is_whole,
    )
