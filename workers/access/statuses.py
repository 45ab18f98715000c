"""Tells every gateway the replica's status, and tells the agent what they answer."""

import asyncio
import sys
from contextlib import suppress

import asyncssh
import msgspec

from workers.access.reception import first_of
from workers.agent import venue
from workers.storage.replicas import STATUS_EVERY_S, Load, Status

DRAINING_STATUS_EVERY_S = 0.1  # so that the last request's end is soon known


class Statuses:
    def __init__(self) -> None:
        self._status = Status()
        self._changed = asyncio.Event()
        self._loads: dict[object, Load] = {}  # by channel

    def announce(self, status: Status) -> None:
        if status != self._status:
            self._status = status
            self._changed.set()
            self._changed = asyncio.Event()

    async def serve(
        self, reader: "asyncssh.SSHReader[bytes]", writer: "asyncssh.SSHWriter[bytes]"
    ) -> None:
        """One gateway's channel."""
        # Counted before it is told anything, or a drain could end while it starts a request.
        self._note(reader, Load(heard=Status(), requests=0, mean_requests=0))
        try:
            with suppress(OSError, ValueError, asyncssh.Error):
                await first_of(self._tell(writer), self._listen(reader))
        finally:
            self._note(reader, None)
            writer.close()

    async def _tell(self, writer: "asyncssh.SSHWriter[bytes]") -> None:
        while True:
            status, changed = self._status, self._changed
            writer.write(msgspec.json.encode(status) + b"\n")
            with suppress(TimeoutError):
                pause_s = DRAINING_STATUS_EVERY_S if status.state == "draining" else STATUS_EVERY_S
                await asyncio.wait_for(changed.wait(), pause_s)

    async def _listen(self, reader: "asyncssh.SSHReader[bytes]") -> None:
        while line := await reader.readline():
            self._note(reader, msgspec.json.decode(line, type=Load))

    def _note(self, channel: object, load: Load | None) -> None:
        if load:
            self._loads[channel] = load
        else:
            del self._loads[channel]
        with suppress(BrokenPipeError):  # the agent has gone, which ends this process too
            sys.stdout.buffer.write(venue.encode(venue.Traffic(loads=tuple(self._loads.values()))))
            sys.stdout.buffer.flush()
