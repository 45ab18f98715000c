"""What the routes share."""

from typing import Annotated

from fastapi import Depends, Path, Query, Request

from supervisor.api.caller import Caller
from supervisor.api.job_index import JobIndex
from supervisor.daemon.context import Context
from supervisor.daemon.operations import commands
from supervisor.daemon.service import Daemon

MAX_PAGE = 1000


async def _daemon(request: Request) -> Daemon:
    daemon: Daemon = request.app.state.daemon
    return daemon


TheDaemon = Annotated[Daemon, Depends(_daemon)]


async def _context(daemon: TheDaemon) -> Context:
    return daemon.context


TheContext = Annotated[Context, Depends(_context)]


async def _index(request: Request) -> JobIndex:
    index: JobIndex = request.app.state.index
    return index


TheIndex = Annotated[JobIndex, Depends(_index)]


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller  # set by the gate
    return caller


TheCaller = Annotated[Caller, Depends(_caller)]


def find_for(context: Context, caller: Caller, wanted: str, *, latest: bool) -> commands.Target:
    """An admin may change anyone's job, so for a change their own is no safer a guess."""
    user = caller.name if latest or not caller.admin else None
    return commands.find(context, wanted, latest=latest, user=user)


def _target(
    request: Request,
    context: TheContext,
    caller: TheCaller,
    job: Annotated[str, Path(description="A job's or a group's id or name.")],
) -> commands.Target:
    return find_for(context, caller, job, latest=request.method == "GET")


TheTarget = Annotated[commands.Target, Depends(_target)]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
JobCursor = Annotated[str, Query(pattern=r"^([0-9]{1,15}_[0-9]{1,9}_[a-z0-9]{1,40})?$")]
