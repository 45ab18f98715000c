"""Who may do what. Every route passes through `authorise`, and none checks rights of its own.

A route that is not in `_RULES` takes its rule from its shape: a GET is for any user, another method
with `{job}` in its path is for that job's owner, and all else is for admins.
"""

from collections.abc import Mapping
from typing import Literal

from fastapi import HTTPException, Request
from starlette.concurrency import run_in_threadpool
from starlette.routing import compile_path

from supervisor.alerts.records import Alert, find_alert
from supervisor.api.caller import Caller
from supervisor.api.common import TheContext, find_for
from supervisor.api.gate import is_open
from supervisor.core.admission.groups import member_id
from supervisor.daemon.context import Context
from supervisor.daemon.state.records import JobRecord

Rule = Literal["any user", "job's owner", "alert's owner", "admins"]

_RULES: dict[tuple[str, str], Rule] = {
    ("POST", "/v1/plans"): "any user",
    ("PUT", "/v1/archives/{sha256}"): "any user",
    ("POST", "/v1/jobs"): "any user",
    ("POST", "/v1/alerts/{id}/ack"): "alert's owner",
    ("GET", "/v1/users"): "admins",
}
_PATTERNS = [(method, compile_path(path)[0], rule) for (method, path), rule in _RULES.items()]


async def authorise(request: Request, context: TheContext) -> None:
    if request.method == "GET" and is_open(request.scope["path"]):
        return
    caller: Caller | None = getattr(request.state, "caller", None)
    if caller is None:
        raise HTTPException(401, "this needs a token", {"WWW-Authenticate": "Bearer"})
    rule = _rule(request)
    if caller.admin or rule == "any user":
        return
    named = request.path_params
    if rule == "job's owner":
        # The route gets the id, since by then a name could have come to mean another's job.
        named["job"] = await run_in_threadpool(_own_job, context, caller, named["job"])
    elif rule == "alert's owner":
        await run_in_threadpool(_demand_own_alert, context, caller, named["id"])
    else:
        raise HTTPException(403, f"this is for admins, and {caller.name} is not one; ask an admin")


def may_acknowledge(caller: Caller, alert: Alert, records: Mapping[str, JobRecord]) -> bool:
    """An alert that all jobs share is for admins: another user's job may join it at any time."""
    record = records.get(alert.subject) or records.get(member_id(alert.subject, 0))
    return caller.admin or (record is not None and record.job.owner == caller.name)


def _rule(request: Request) -> Rule:
    for method, pattern, rule in _PATTERNS:
        if method == request.method and pattern.match(request.scope["path"]):
            return rule
    if request.method == "GET":
        return "any user"
    return "job's owner" if "job" in request.path_params else "admins"


def _own_job(context: Context, caller: Caller, wanted: str) -> str:
    target = find_for(context, caller, wanted, latest=False)
    for job in target.jobs:
        if job.owner != caller.name:
            raise HTTPException(
                403,
                f"{target.id} belongs to {job.owner}, and only its owner or an admin may do this; "
                f"you are {caller.name}",
            )
    return target.id


def _demand_own_alert(context: Context, caller: Caller, id: str) -> None:
    alert = find_alert(context.bucket, id)
    if alert and not may_acknowledge(caller, alert, context.mirror.current()):
        raise HTTPException(
            403, f"this {alert.kind} alert is not about a job of yours alone; ask an admin"
        )
    if alert is None:
        raise HTTPException(404, f"no alert has the id {id!r}; `supervisorctl alerts` lists them")
