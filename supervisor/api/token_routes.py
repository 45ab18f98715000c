"""Tokens that open one service's endpoint, and nothing else."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import AfterValidator, BaseModel

from supervisor.api import schemas
from supervisor.api.common import TheCaller, TheDaemon, TheTarget
from supervisor.api.user_routes import tell_gateways, valid_name
from supervisor.daemon.errors import NotFound, RequestError
from supervisor.daemon.operations.commands import Target
from supervisor.daemon.state.roster import User

router = APIRouter(prefix="/v1/jobs/{job}/tokens", tags=["users"])


class TokenRequest(schemas.Request):
    name: Annotated[str, AfterValidator(valid_name)]


class TokenView(BaseModel):
    name: str
    service: str
    created_at: schemas.Time
    created_by: str


class RemovedToken(TokenView):
    warnings: list[str]


class AddedToken(RemovedToken):
    token: str  # shown this once


@router.get("")
def list_tokens(daemon: TheDaemon, target: TheTarget) -> list[TokenView]:
    """By name."""
    return [_view(holder) for holder in daemon.users.current(_service(target))]


@router.post("", status_code=201)
def add_token(
    daemon: TheDaemon, caller: TheCaller, target: TheTarget, body: TokenRequest, response: Response
) -> AddedToken:
    """The reply holds the only copy of the token."""
    service = _service(target)
    holder, token = daemon.users.add(f"{service}/{body.name}", False, caller.name, service)
    response.headers["Cache-Control"] = "no-store"
    return AddedToken(**dict(_view(holder)), token=token, warnings=tell_gateways(daemon))


@router.delete("/{name}")
def remove_token(
    daemon: TheDaemon, caller: TheCaller, target: TheTarget, name: str
) -> RemovedToken:
    """Revoke it, on every gateway. Requests under way go on."""
    if not daemon.users.named(full_name := f"{_service(target)}/{name}"):
        raise NotFound(f"{target.id} has no token {name!r}; `supervisorctl tokens` lists them")
    holder = daemon.users.remove(full_name, by=caller.name)
    return RemovedToken(**dict(_view(holder)), warnings=tell_gateways(daemon))


def _service(target: Target) -> str:
    if not (target.group and target.group.is_service):
        raise RequestError(f"{target.id} is not a service; a token for the API is `users add`")
    return target.id


def _view(holder: User) -> TokenView:
    service, _, name = holder.name.partition("/")
    return TokenView(
        name=name, service=service, created_at=holder.created_at, created_by=holder.created_by
    )
