"""The gateway's end of a tunnel. The only module of the controller that loads asyncssh."""

import socket
from collections.abc import Awaitable

import asyncssh

from supervisor.gateway.tunnels import Unreachable
from workers.storage import tickets
from workers.storage.sealing import derive_job_key, machine_key
from workers.storage.tickets import Machine
from workers.storage.tunnels import LOOPBACK, SSH_OPTIONS, USER, Reader, Writer


class SshTunnel:
    def __init__(self, connection: asyncssh.SSHClientConnection) -> None:
        self.connection = connection

    async def open_port(self, port: int) -> tuple[Reader, Writer]:
        return await _opened(self.connection.open_connection(LOOPBACK, port))

    async def open_visit(self, ticket: str) -> tuple[Reader, Writer]:
        return await _opened(self.connection.open_unix_connection(ticket))


async def _opened(opening: Awaitable[tuple[Reader, Writer]]) -> tuple[Reader, Writer]:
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
    return SshTunnel(connection)
