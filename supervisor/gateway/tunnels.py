"""The machines that have dialled in, and the ways into them. For one event loop."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from workers.storage.tickets import Machine
from workers.storage.tunnels import Reader, Writer


class Unreachable(Exception):
    """The message says why, in words for a user."""


class Receiver(Protocol):
    def receive(self, data: bytes) -> None: ...
    def end(self, *, is_orderly: bool) -> None:
        """Orderly if the server closed its end, and did not reset it. Only the first call tells."""


class Channel(Protocol):
    def write(self, data: bytes, /) -> None: ...
    def pause_reading(self) -> None: ...
    def resume_reading(self) -> None: ...
    def abort(self) -> None: ...


class Tunnel(Protocol):
    """Every method raises Unreachable."""

    async def connect(self, port: int, receiver: Receiver) -> Channel:
        """On the machine's loopback."""

    async def open_visit(self, ticket: str) -> tuple[Reader, Writer]:
        """To an SSH server that admits the ticket's holder."""


class Tunnels:
    def __init__(self) -> None:
        # Several, because an agent may dial again before its old tunnel is known to be dead.
        self._open: dict[Machine, list[Tunnel]] = defaultdict(list)
        self._arrival = asyncio.Event()

    def get(self, machine: Machine) -> Tunnel | None:
        return self._open[machine][-1] if machine in self._open else None

    async def wait_for(self, machine: Machine) -> Tunnel:
        """For as long as the caller's `asyncio.timeout` allows."""
        while (tunnel := self.get(machine)) is None:
            await self._arrival.wait()
        return tunnel

    @contextmanager
    def holding(self, machine: Machine, tunnel: Tunnel) -> Iterator[None]:
        self._open[machine].append(tunnel)
        self._arrival.set()
        self._arrival.clear()
        try:
            yield
        finally:
            self._open[machine].remove(tunnel)
            if not self._open[machine]:
                del self._open[machine]
