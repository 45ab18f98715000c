"""What jobs leave behind: events, logs, checkpoints and outputs."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from supervisor.api import schemas, views
from supervisor.api.common import Limit, TheContext, TheTarget
from supervisor.daemon.context import Context
from supervisor.daemon.errors import RequestError
from supervisor.daemon.state.mirror import Rebuilding
from supervisor.daemon.state.records import JobRecord
from workers.storage.checkpoints import catalog
from workers.storage.logs import last_lines_cursor, read_logs, tail_cursor

router = APIRouter(prefix="/v1", tags=["data"])

_WARNING_CHARACTERS = 500
_TAR: dict[int | str, dict[str, Any]] = {200: {"content": {"application/x-tar": {}}}}


@router.get("/events")
def list_events(
    context: TheContext,
    cursor: Annotated[str, Query(pattern="^([0-9]{1,15}-[0-9]{1,15})?$")] = "",
    limit: Limit = 100,
) -> schemas.Page[schemas.EventView]:
    """Of all jobs, oldest first: the last few, or those after the cursor."""
    found = context.store.recent_events(cursor or None, limit)
    records: dict[str, JobRecord] = {}
    with suppress(Rebuilding):
        records = context.mirror.current()
    return schemas.Page(
        items=[views.event_view(job, event, records.get(job)) for _, job, event in found],
        cursor=found[-1][0] if found else cursor or "0-0",
        more=bool(cursor) and len(found) == limit,
    )


@router.get("/jobs/{job}/events")
def list_job_events(
    context: TheContext,
    target: TheTarget,
    cursor: Annotated[str, Query(pattern="^[0-9]{0,12}$")] = "",
) -> schemas.Page[schemas.EventView]:
    """The job's history, oldest first."""
    record = target.only()
    after = int(cursor or 0)
    events = context.records.events(target.id, after, record.revision)
    items = [views.event_view(target.id, event, record) for _, event in events]
    return schemas.Page(items=items, cursor=str(max(record.revision, after)), more=False)


@router.get("/jobs/{job}/logs")
def get_logs(
    *,
    context: TheContext,
    target: TheTarget,
    attempt: Annotated[int | None, Query(ge=1, le=10**9)] = None,
    cursor: str = "",
    tail_bytes: Annotated[
        int | None, Query(ge=1, description="With no cursor, start at least this far from the end.")
    ] = None,
    tail_lines: Annotated[
        int | None,
        Query(ge=0, le=10**9, description="With no cursor, start this many lines from the end."),
    ] = None,
) -> schemas.Page[schemas.LogPartView]:
    """Of `setup` and every attempt, or of one attempt."""
    job = target.only().job
    if attempt is not None and attempt > job.attempt_count:
        raise RequestError(f"{job.id} has had {job.attempt_count} attempt(s) so far")
    if tail_lines is not None and not cursor:
        cursor = last_lines_cursor(context.bucket, job.id, attempt, tail_lines)
    elif tail_bytes and not cursor:
        cursor = tail_cursor(context.bucket, job.id, attempt, tail_bytes)
    try:
        page = read_logs(context.bucket, job.id, attempt, cursor)
    except ValueError as error:
        raise RequestError(str(error)) from error
    items = [schemas.LogPartView(source=part.source, text=part.text) for part in page.parts]
    return schemas.Page(items=items, cursor=page.cursor, more=page.more)


@router.get("/jobs/{job}/checkpoints")
def list_checkpoints(context: TheContext, target: TheTarget) -> list[schemas.CheckpointView]:
    """Oldest first."""
    commits = catalog.list_commits(context.bucket, target.only().job.id)
    return list(map(views.checkpoint_view, commits))


@router.get("/jobs/{job}/output", response_class=StreamingResponse, responses=_TAR)
def pull_output(context: TheContext, target: TheTarget) -> StreamingResponse:
    """A tar of OUTPUT_DIR: the result, or else the newest that was stored."""
    return _export(context, target.only(), "output")


@router.get("/jobs/{job}/checkpoint", response_class=StreamingResponse, responses=_TAR)
def pull_checkpoint(
    context: TheContext,
    target: TheTarget,
    at: Annotated[
        str | None, Query(description="A checkpoint's id, or the newest of this name; no other.")
    ] = None,
) -> StreamingResponse:
    """A tar of the newest checkpoint that verifies, with what was written after it."""
    return _export(context, target.only(), "checkpoint", at)


def _export(
    context: Context,
    record: JobRecord,
    what: Literal["checkpoint", "output"],
    at: str | None = None,
) -> StreamingResponse:
    job = record.job
    winner = job.attempt_count if job.outcome == "succeeded" else None
    tar, commit, warnings = catalog.export(context.bucket, job.id, what, winner, at)
    about = schemas.PullView(
        checkpoint=views.checkpoint_view(commit) if commit else None,
        warnings=[warning[:_WARNING_CHARACTERS] for warning in warnings],
    )
    # The standard encoder escapes all that is not ASCII, which a header could not hold.
    headers = {"Spot-Pull": json.dumps(about.model_dump(mode="json"))}
    return StreamingResponse(tar, media_type="application/x-tar", headers=headers)
