"""Dials every gateway, since a visitor or a request may come by any of them, and keeps at it."""

import asyncio
import logging
import socket
import time
from collections.abc import Sequence
from typing import Any

import asyncssh

from workers.access import ssh_server
from workers.access.reception import MAX_VISITS, Reception
from workers.access.statuses import Statuses
from workers.storage import replicas, tickets, tunnels

CONNECT_LIMIT_S = 10
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.2, 1
MAX_GATEWAYS = 16

Endpoint = tuple[str, int]

log = logging.getLogger(__name__)


class _Rules(asyncssh.SSHServer):
    """A gateway may bring a visitor with a ticket, or reach a port on loopback. It runs nothing."""

    def __init__(self, reception: Reception, host_key: asyncssh.SSHKey, statuses: Statuses) -> None:
        self._statuses = statuses
        self._reception = reception
        self._host_key = host_key

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        pinned = asyncssh.import_public_key(self._reception.setup.boot.gateway_key)
        return key.public_data == pinned.public_data

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> bool:
        return dest_host == tunnels.LOOPBACK

    def unix_connection_requested(self, dest_path: str) -> Any:
        """The path is a ticket, or names a replica's channel."""
        reception = self._reception
        if dest_path == replicas.CHANNEL and reception.setup.is_replica:
            return self._statuses.serve
        try:
            ticket = tickets.check(dest_path, reception.setup.boot.ticket_key, time.time())
        except tickets.BadTicket as error:
            raise _refusal(str(error)) from None
        if ticket.machine != reception.machine:
            raise _refusal("the ticket is for another machine")
        if reception.closed.is_set():
            raise _refusal(f"{reception.reason}; try again when the job has another")
        if reception.is_full:
            raise _refusal(f"the machine has {MAX_VISITS} visits open; end one")
        return lambda *channel: ssh_server.receive(reception, self._host_key, ticket, channel)


def _refusal(reason: str) -> asyncssh.ChannelOpenError:
    return asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, reason)


class Dialler:
    def __init__(self, reception: Reception) -> None:
        self._reception = reception
        key = tickets.instance_key(reception.setup.machine_key, reception.machine.instance)
        self._host_key = asyncssh.import_private_key(key.private)
        self.statuses = Statuses()
        self.statuses.announce(reception.briefing.replica or replicas.Status())
        self._endpoints: dict[str, list[Endpoint]] = {}  # by address
        self._resolving: set[str] = set()
        self._dialling: set[Endpoint] = set()

    def reach(self, addresses: Sequence[str]) -> None:
        """Looks each name up anew. A tunnel to a gateway that is no longer named may stay."""
        self._endpoints = {address: self._endpoints.get(address, []) for address in addresses}
        for address in set(addresses) - self._resolving:
            self._resolving.add(address)
            self._reception.spawn(self._resolve(address))

    async def _resolve(self, address: str) -> None:
        host, port = tunnels.split_address(address)
        try:
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            log.warning("cannot look up the gateway %s: %s", address, error)
            return
        finally:
            self._resolving.discard(address)
        self._endpoints[address] = endpoints = [(str(each[4][0]), port) for each in found]
        for endpoint in set(endpoints[:MAX_GATEWAYS]) - self._dialling:
            self._dialling.add(endpoint)
            self._reception.spawn(self._keep_dialling(endpoint))

    async def _keep_dialling(self, endpoint: Endpoint) -> None:
        pause_s = FIRST_PAUSE_S
        try:
            while any(endpoint in endpoints for endpoints in self._endpoints.values()):
                try:
                    connection = await self._dial(endpoint)
                except (OSError, asyncssh.Error) as error:
                    if pause_s < LONGEST_PAUSE_S:
                        log.warning("no tunnel to the gateway at %s:%d: %r", *endpoint, error)
                    pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
                else:
                    tunnels.send_no_decoys(connection)
                    await connection.wait_closed()
                    pause_s = FIRST_PAUSE_S
                await asyncio.sleep(pause_s)
        finally:
            self._dialling.discard(endpoint)

    async def _dial(self, endpoint: Endpoint) -> asyncssh.SSHServerConnection:
        reception = self._reception
        line = await asyncio.to_thread(socket.create_connection, endpoint, CONNECT_LIMIT_S)
        try:
            line.sendall("agent {} {}\n".format(*reception.machine).encode())
        except OSError:
            line.close()
            raise
        return await asyncssh.run_server(
            line,
            server_factory=lambda: _Rules(reception, self._host_key, self.statuses),
            server_host_keys=[self._host_key],
            **tunnels.SSH_OPTIONS,
        )
