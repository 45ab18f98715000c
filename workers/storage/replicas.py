"""What a replica and a gateway tell each other over their tunnel.

The gateway opens the channel `CHANNEL`, which any other machine refuses. There the replica sends a
Status at every change and at least once a second, and the gateway answers each with a Load. Both
are lines of JSON. Requests travel apart from this, each on a channel to the replica's port.
"""

from typing import Literal

from msgspec import Struct

CHANNEL = "replica"
STATUS_EVERY_S = 1.0

# "noticed": ready, on a machine that will be taken. "draining": it wants no more requests.
State = Literal["unready", "ready", "noticed", "draining"]


class Status(Struct, frozen=True, kw_only=True):
    state: State = "unready"
    port: int = 0  # on the machine's loopback


class Load(Struct, frozen=True, kw_only=True):
    heard: Status  # so "draining" with no requests means that no more will come
    requests: int  # in flight now
    mean_requests: float  # since the last Load
