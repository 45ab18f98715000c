"""Who a request comes from."""

from typing import NamedTuple


class Caller(NamedTuple):
    name: str
    admin: bool


ADMIN = Caller("admin", admin=True)  # the Unix socket, and the daemon's own token
