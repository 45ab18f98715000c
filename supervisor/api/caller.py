"""Who a request comes from."""

from typing import NamedTuple

from supervisor.core import state


class Caller(NamedTuple):
    name: str
    admin: bool


ADMIN = Caller(state.ADMIN, admin=True)  # the Unix socket, and the daemon's own token
