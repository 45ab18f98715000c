"""Puts the routes together, and gives every failure the shape `{"error": text}`."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from redis import RedisError
from starlette.exceptions import HTTPException

from providers.base import ProviderError
from supervisor.api import (
    alert_routes,
    dashboard,
    data_routes,
    fleet_routes,
    job_metrics,
    job_routes,
    metrics,
    schemas,
    token_routes,
    user_routes,
    visit_routes,
)
from supervisor.api.access import authorise
from supervisor.api.common import TheDaemon
from supervisor.api.gate import Gate
from supervisor.api.job_index import JobIndex
from supervisor.api.spool import Spool
from supervisor.daemon.errors import DecisionFailed, NotFound, RequestError, WrongState
from supervisor.daemon.reconcile.reconciler import Contended
from supervisor.daemon.service import Daemon
from supervisor.daemon.sources.cloud_events import CloudEvents
from supervisor.daemon.state.mirror import Rebuilding
from supervisor.daemon.state.records import UnreadableJob
from workers.storage.bucket import BucketError
from workers.storage.checkpoints.errors import Damaged, NothingStored
from workers.storage.protocol import BadRecord

_ROUTES = (
    job_routes,
    data_routes,
    job_metrics,
    visit_routes,
    fleet_routes,
    alert_routes,
    user_routes,
    token_routes,
    metrics,
)
_FAILURES: dict[type[Exception], tuple[int, str]] = {
    RequestError: (400, "{}"),
    NotFound: (404, "{}"),
    NothingStored: (404, "{}"),
    WrongState: (409, "{}"),
    DecisionFailed: (500, "{}"),
    UnreadableJob: (409, "{}"),
    ProviderError: (502, "a provider failed: {}; `supervisorctl doctor` checks them"),
    Damaged: (502, "the stored data is damaged: {}"),
    BadRecord: (502, "the bucket holds a record that cannot be read: {}"),
    Rebuilding: (503, "{}"),
    Contended: (503, "the job is changing too fast; try again"),
    RedisError: (503, "the daemon cannot reach Redis ({}); running jobs carry on meanwhile"),
    BucketError: (503, "{}; `supervisorctl doctor` checks the bucket"),
}
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": schemas.Problem, "description": "The cause and the next step."}
    for status in ("4XX", 422, "5XX")
}

health = APIRouter(tags=["health"], responses={503: {"model": schemas.Health}})


@health.get("/healthz")
async def healthz(daemon: TheDaemon, response: Response) -> schemas.Health:
    """Fails only when restarting the daemon would help."""
    response.status_code = 200 if daemon.is_alive() else 503
    return schemas.Health(ok=response.status_code == 200)


@health.get("/readyz")
def readyz(daemon: TheDaemon, response: Response) -> schemas.Health:
    """Whether an eviction would be acted on now."""
    problems = daemon.problems()
    response.status_code = 503 if problems else 200
    return schemas.Health(ok=not problems, problems=problems)


def create_app(daemon: Daemon, token: str | None) -> FastAPI:
    config = daemon.context.config
    # FastAPI's own documentation pages load scripts from elsewhere.
    app = FastAPI(
        title="spot-supervisor",
        version=version("spot-supervisor"),
        docs_url=None,
        redoc_url=None,
        dependencies=[Depends(authorise)],
    )
    app.state.daemon = daemon
    app.state.cloud_events = CloudEvents(daemon.context)
    app.state.index = JobIndex(daemon.context.mirror, daemon.context.bucket)
    app.state.spool = Spool()
    app.state.metrics = metrics.registry(daemon, app.state.index)
    app.include_router(health)
    app.include_router(dashboard.router)
    described_token = [Depends(HTTPBearer(auto_error=False))]  # the gate is what checks it
    for routes in _ROUTES:
        app.include_router(routes.router, responses=_PROBLEMS, dependencies=described_token)

    for kind, (status, wording) in _FAILURES.items():
        app.add_exception_handler(kind, _answer_with(status, wording))
    app.exception_handler(HTTPException)(_on_http_error)
    app.exception_handler(RequestValidationError)(_on_invalid)
    app.add_middleware(
        Gate, token=token, users=daemon.users, requests_per_second=config.api_requests_per_second
    )
    return app


def _problem(status: int, message: str, headers: Any = None) -> Response:
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status, headers)


def _answer_with(status: int, wording: str) -> Callable[[Request, Exception], Awaitable[Response]]:
    async def answer(_: Request, error: Exception) -> Response:
        soon = isinstance(error, Rebuilding | Contended)
        return _problem(status, wording.format(error), {"Retry-After": "1"} if soon else None)

    return answer


async def _on_http_error(_: Request, error: HTTPException) -> Response:
    return _problem(error.status_code, error.detail, error.headers)


async def _on_invalid(_: Request, error: RequestValidationError) -> Response:
    """Says where and why, and never quotes the input, which may hold secrets."""
    faults = [f"{'.'.join(map(str, e['loc']))[:200]}: {e['msg']}" for e in error.errors()[:10]]
    return _problem(422, "; ".join(faults))
