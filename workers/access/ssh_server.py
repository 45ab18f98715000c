"""The SSH server that one visitor talks to, from end to end. It listens on no port."""

import asyncio
import logging
import socket
from contextlib import suppress
from typing import Any

import asyncssh

from workers.access.files import open_files
from workers.access.reception import Reception, first_of
from workers.access.session import CUT_SHORT, Session, Stream, Terminal, farewell
from workers.storage import tunnels
from workers.storage.tickets import Ticket

# A session that runs nothing, for a visitor who only forwards and must hear why that ends.
HOLD_SUBSYSTEM = "hold@spot-supervisor"
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
MAX_SESSIONS = 64
FAREWELL_S = 1
# More patient than with a gateway, since a laptop's network comes and goes.
_OPTIONS: dict[str, Any] = tunnels.SSH_OPTIONS | {"keepalive_interval": 60}

log = logging.getLogger(__name__)


class _Rules(asyncssh.SSHServer):
    """What is not allowed here is refused, such as `ssh -R`, which would open a port."""

    def __init__(self, ticket: Ticket) -> None:
        self._key = asyncssh.import_public_key(ticket.visitor_key)

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        return key.public_data == self._key.public_data

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> bool:
        if dest_host not in LOOPBACK_NAMES:
            problem = "only ports of the machine's own localhost are forwarded"
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, problem)
        return True


class _Channel:
    """A session's visitor."""

    def __init__(
        self, reception: Reception, tag: str, process: "asyncssh.SSHServerProcess[bytes]"
    ) -> None:
        self._reception = reception
        self._process = process
        kind = process.term_type
        terminal = None if kind is None else Terminal(kind, *process.term_size[:2])
        self._session = Session(reception, tag, self, terminal)

    async def serve(self) -> None:
        with suppress(OSError, asyncssh.Error):  # the visitor has gone
            await first_of(self._answer(), self._process.wait_closed())

    async def read(self) -> bytes:
        while True:
            try:
                return await self._process.stdin.read(tunnels.CHUNK_BYTES)
            except asyncssh.TerminalSizeChanged as change:
                self._session.resize(change.width, change.height)
            except (asyncssh.BreakReceived, asyncssh.SignalReceived):
                continue

    async def write(self, stream: Stream, data: bytes) -> None:
        writer = self._process.stdout if stream == "stdout" else self._process.stderr
        writer.write(data)
        await writer.drain()

    async def _answer(self) -> None:
        process = self._process
        if process.subsystem is None:
            process.exit(await self._session.run(process.command))
            return
        line = f"spot-supervisor: there is no subsystem {process.subsystem!r}"
        if process.subsystem == HOLD_SUBSYSTEM:
            if not self._reception.closed.is_set():
                await self.write("stdout", b"held\n")
            await self._reception.closed.wait()
            line = farewell(self._reception.reason)
        await self.write("stderr", f"{line}\n".encode())
        process.exit(CUT_SHORT)


async def receive(
    reception: Reception,
    host_key: asyncssh.SSHKey,
    ticket: Ticket,
    channel: tuple[tunnels.Reader, tunnels.Writer],
) -> None:
    """Until the visitor leaves, or the machine is closed to visitors."""
    ours, theirs = socket.socketpair()
    carrying = reception.spawn(tunnels.splice(channel, await asyncio.open_connection(sock=theirs)))
    async with reception.visit() as tag:
        try:
            connection = await asyncssh.run_server(
                ours,
                server_factory=lambda: _Rules(ticket),
                server_host_keys=[host_key],
                process_factory=lambda process: _Channel(reception, tag, process).serve(),
                sftp_factory=lambda channel: open_files(reception.briefing.venue, channel),
                encoding=None,
                line_editor=False,
                agent_forwarding=False,
                max_sessions=MAX_SESSIONS,
                **_OPTIONS,
            )
        except (OSError, asyncssh.Error) as error:
            log.warning("a visitor with %s's ticket did not get in: %s", ticket.user, error)
        else:
            await first_of(connection.wait_closed(), _see_off(reception, connection))
    await carrying


async def _see_off(reception: Reception, connection: asyncssh.SSHServerConnection) -> None:
    await reception.closed.wait()
    await asyncio.sleep(FAREWELL_S)  # in which sessions say why, and most clients leave
    # Not the code for an ordinary end, whose reason ssh does not show.
    connection.disconnect(asyncssh.DISC_SERVICE_NOT_AVAILABLE, farewell(reception.reason))
