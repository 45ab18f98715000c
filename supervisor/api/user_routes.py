"""Users and their tokens."""

import re
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, StrictBool

from supervisor.api.common import TheCaller, TheDaemon
from supervisor.api.schemas import Time
from supervisor.daemon.service import Daemon
from supervisor.daemon.state.roster import User

router = APIRouter(prefix="/v1", tags=["users"])


def valid_name(name: str) -> str:
    # One case and one alphabet, so that no name can pass for another in a listing.
    if not re.fullmatch(r"[a-z0-9][a-z0-9._@-]{0,62}", name):
        raise ValueError(
            "should be up to 63 small letters, digits and . _ @ -, the first a letter or a digit"
        )
    return name


class NewUser(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, AfterValidator(valid_name)]
    admin: StrictBool = False


class Me(BaseModel):
    name: str
    admin: bool


class UserView(Me):
    created_at: Time
    created_by: str


class RemovedUser(UserView):
    warnings: list[str]


class AddedUser(RemovedUser):
    token: str  # shown this once


@router.get("/me")
async def get_me(caller: TheCaller) -> Me:
    """Whose token this is."""
    return Me(name=caller.name, admin=caller.admin)


@router.get("/users")
def list_users(daemon: TheDaemon) -> list[UserView]:
    """By name. The daemon's own token, `admin`, is not among them."""
    return [_view(user) for user in daemon.users.current()]


@router.post("/users", status_code=201)
def add_user(daemon: TheDaemon, caller: TheCaller, body: NewUser, response: Response) -> AddedUser:
    """The reply holds the only copy of the token."""
    warnings = []
    if daemon.users.named(body.name):
        warnings.append(f"{body.name} was a user before; this token owns that user's jobs")
    user, token = daemon.users.add(body.name, body.admin, by=caller.name)
    response.headers["Cache-Control"] = "no-store"
    return AddedUser(**dict(_view(user)), token=token, warnings=warnings + tell_gateways(daemon))


@router.delete("/users/{name}")
def remove_user(daemon: TheDaemon, caller: TheCaller, name: str) -> RemovedUser:
    """Revoke the user's token, on every daemon, and close their shells. Their jobs go on."""
    user = daemon.users.remove(name, by=caller.name)
    return RemovedUser(**dict(_view(user)), warnings=tell_gateways(daemon))


def tell_gateways(daemon: Daemon) -> list[str]:
    """Of a change to the tokens. Returns warnings."""
    untold = daemon.context.gateway.tell_of_tokens()
    if not daemon.users.is_stored() and daemon.context.config.gateway.separate:
        untold = list(daemon.context.config.gateway.address)
    return [
        f"the gateway at {address} has not confirmed this; it holds there once that gateway "
        "reads it in the bucket"
        for address in untold
    ]


def _view(user: User) -> UserView:
    return UserView(
        name=user.name, admin=user.admin, created_at=user.created_at, created_by=user.created_by
    )
