"""The gateway's end of a tunnel. The only module of the controller that loads asyncssh."""

import socket
from collections.abc import Awaitable
from typing import TypeVar

import asyncssh

from supervisor.gateway.tunnels import Channel, Receiver, Unreachable
from workers.storage import replicas, tickets
from workers.storage.sealing import derive_job_key, machine_key
from workers.storage.tickets import Machine
from workers.storage.tunnels import LOOPBACK, SSH_OPTIONS, USER, Reader, Writer, send_no_decoys

WINDOW_BYTES = 256 * 1024  # of one reply, on its way to a client that may have stopped reading

T = TypeVar("T")


class _Session(asyncssh.SSHTCPSession[bytes]):
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        self._receiver.receive(data)

    def eof_received(self) -> bool:
        self._receiver.end(is_orderly=True)
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self._receiver.end(is_orderly=False)


class SshTunnel:
    def __init__(self, connection: asyncssh.SSHClientConnection) -> None:
        self.connection = connection

    async def connect(self, port: int, receiver: Receiver) -> Channel:
        opening = self.connection.create_connection(
            lambda: _Session(receiver), LOOPBACK, port, window=WINDOW_BYTES
        )
        return (await _opened(opening))[0]

    async def open_statuses(self) -> tuple[Reader, Writer]:
        """Only a replica lets it open."""
        channel = await _opened(self.connection.open_unix_connection(replicas.CHANNEL))
        # Statuses show that it is alive. SSH's own check sets a timer anew for every packet.
        self.connection.set_keepalive(0)
        return channel

    async def open_visit(self, ticket: str) -> tuple[Reader, Writer]:
        return await _opened(self.connection.open_unix_connection(ticket))


async def _opened(opening: Awaitable[T]) -> T:
    try:
        return await opening
    except asyncssh.Error as error:
        raise Unreachable(error.reason) from error


async def accept(line: socket.socket, machine: Machine, secrets_key: str) -> SshTunnel:
    """Raises Unreachable unless the caller holds that machine's key."""
    own_key = machine_key(derive_job_key(secrets_key, machine.job), machine.instance)
    expected = tickets.instance_key(own_key, machine.instance)
    try:
        connection = await asyncssh.run_client(
            line,
            known_hosts=([asyncssh.import_public_key(expected.public)], [], []),
            username=USER,
            client_keys=[asyncssh.import_private_key(tickets.gateway_key(secrets_key).private)],
            agent_path=None,
            preferred_auth="publickey",
            **SSH_OPTIONS,
        )
    except asyncssh.HostKeyNotVerifiable as error:
        raise Unreachable("it does not hold that machine's key") from error
    except (OSError, asyncssh.Error) as error:
        raise Unreachable(str(error)) from error
    send_no_decoys(connection)
    return SshTunnel(connection)
