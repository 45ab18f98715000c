"""Answers agents, visitors and HTTP on one port, as `workers.storage.tunnels` describes."""

import asyncio
import hmac
import re
import socket
import time
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import structlog

from supervisor.gateway.directory import Directory, Sources
from supervisor.gateway.replicas import Replica, service_of
from supervisor.gateway.tunnels import Tunnels, Unreachable
from workers.storage import tickets
from workers.storage.sealing import derive
from workers.storage.tickets import Machine, Ticket
from workers.storage.tunnels import splice

if TYPE_CHECKING:
    from supervisor.gateway.endpoint import Endpoint
    from supervisor.gateway.ssh import SshTunnel

MAX_GREETING_BYTES = 1024
GREETING_LIMIT_S = 10
DIAL_IN_LIMIT_S = 20  # an agent reads its orders every few seconds
MAX_STRANGERS = 2048  # who have yet to prove themselves
MAX_VISITS = 2048
BACKLOG = 2048
_AGENT = re.compile(r"agent ([a-z0-9-]{1,64}) ([a-z0-9-]{1,64})")

log = structlog.get_logger()


def open_listener(host: str, port: int) -> socket.socket:
    """An empty host means every address. Raises OSError."""
    if not host and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=BACKLOG, dualstack_ipv6=True
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=BACKLOG)


def reread_greeting(secrets_key: str) -> str:
    """It carries no news, so all that an eavesdropper can do with it is to cause a read."""
    return f"reread {derive(secrets_key, 'gateway-reread')}"


class Gateway:
    def __init__(self, secrets_key: str, sources: Sources) -> None:
        self.tunnels = Tunnels()
        self.directory = Directory(sources)
        self.directory.on_tokens = self._end_revoked_visits
        self._secrets_key = secrets_key
        self._ticket_key = tickets.ticket_key(secrets_key).public
        self._strangers: dict[object, asyncio.Task[None]] = {}  # by socket, oldest first
        self._visits: dict[asyncio.Task[object], Ticket] = {}
        self._endpoint: Endpoint | None = None
        self._accepting: asyncio.Task[None] | None = None

    async def serve(self, listener: socket.socket) -> None:
        """Until it is cancelled."""
        listener.setblocking(False)
        try:
            async with asyncio.TaskGroup() as callers:
                self._accepting = callers.create_task(self._accept(listener, callers))
                self._accepting.add_done_callback(lambda _: listener.close())
                await self.directory.keep_current()
        finally:
            if self._endpoint:
                await self._endpoint.finish(0)

    async def wind_down(self, limit_s: float) -> None:
        """Frees the port, and waits for the requests under way."""
        if self._accepting:
            self._accepting.cancel()
        if self._endpoint:
            await self._endpoint.finish(limit_s)

    async def _accept(self, listener: socket.socket, callers: asyncio.TaskGroup) -> None:
        while True:
            try:
                line, peer = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:  # such as too many open files
                log.warning("the gateway cannot accept a connection", error=str(error))
                await asyncio.sleep(1)
                continue
            # The oldest makes way, or idle connections could keep everyone else out.
            if len(self._strangers) >= MAX_STRANGERS:
                self._strangers.pop(next(iter(self._strangers))).cancel()
            self._strangers[line] = callers.create_task(self._answer(line, peer[0]))
            await asyncio.sleep(0)

    async def _answer(self, line: socket.socket, peer: str) -> None:
        try:
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A transport closes the socket that it is given, so each gets a copy.
            if await _is_http(line):
                self._strangers.pop(line, None)  # the endpoint keeps its own
                return await (await self._open_endpoint()).take(line.dup())
            greeting = await _read_greeting(line)
            if agent := _AGENT.fullmatch(greeting):
                await self._hold_tunnel(line, Machine(*agent.groups()), peer)
            elif greeting.startswith("visit "):
                await self._carry_visit(line, greeting.removeprefix("visit "), peer)
            elif hmac.compare_digest(
                greeting.encode(), reread_greeting(self._secrets_key).encode()
            ):
                answer = b"ok\n" if await self.directory.read_tokens() else b"no\n"
                await asyncio.get_running_loop().sock_sendall(line, answer)
        except OSError:
            pass  # it hung up, or said nothing in time
        except Exception:
            log.exception("the gateway failed on a connection", peer=peer)
        finally:
            self._strangers.pop(line, None)
            line.close()

    async def _open_endpoint(self) -> "Endpoint":
        if self._endpoint is None:
            await _load("endpoint")
            from supervisor.gateway.endpoint import Endpoint

            self._endpoint = self._endpoint or Endpoint(self.directory)
        return self._endpoint

    async def _hold_tunnel(self, line: socket.socket, machine: Machine, peer: str) -> None:
        await _load("ssh")
        from supervisor.gateway import ssh

        try:
            tunnel = await ssh.accept(line.dup(), machine, self._secrets_key)
        except Unreachable as error:
            log.warning("refused an agent", peer=peer, instance=machine.instance, why=str(error))
            return
        self._strangers.pop(line, None)
        line.close()
        log.info("tunnel open", job=machine.job, instance=machine.instance, peer=peer)
        try:
            with self.tunnels.holding(machine, tunnel):
                try:
                    await self._follow_replica(machine, tunnel)
                except Unreachable:  # it is no replica
                    await tunnel.connection.wait_closed()
        finally:
            tunnel.connection.abort()
        log.info("tunnel closed", job=machine.job, instance=machine.instance)

    async def _follow_replica(self, machine: Machine, tunnel: "SshTunnel") -> None:
        statuses = await tunnel.open_statuses()
        await self._open_endpoint()
        service = service_of(machine.job)
        self.directory.look_up(service)  # now, for the bucket may be down at the first request
        await self.directory.services[service].follow(Replica(machine, tunnel), statuses)

    def _end_revoked_visits(self) -> None:
        for visit, ticket in self._visits.items():
            if self.directory.was_removed(ticket.user, ticket.issued_at):
                log.info("ending the visit of a removed user", user=ticket.user)
                visit.cancel()

    async def _carry_visit(self, line: socket.socket, text: str, peer: str) -> None:
        loop, visit = asyncio.get_running_loop(), asyncio.current_task()
        assert visit
        try:
            ticket = tickets.check(text, self._ticket_key, time.time())
            if self.directory.was_removed(ticket.user, ticket.issued_at):
                raise tickets.BadTicket(f"{ticket.user} has been removed")
            if len(self._visits) >= MAX_VISITS:
                raise Unreachable(f"the gateway carries {MAX_VISITS} visits; run another")
            self._visits[visit] = ticket
            self._strangers.pop(line, None)
            await _load("ssh")
            async with asyncio.timeout(DIAL_IN_LIMIT_S):
                tunnel = await self.tunnels.wait_for(ticket.machine)
                channel = await tunnel.open_visit(text)
        except TimeoutError:
            await loop.sock_sendall(line, b"absent\n")
        except (tickets.BadTicket, Unreachable) as error:
            log.warning("refused a visitor", peer=peer, why=str(error)[:300])
            await loop.sock_sendall(line, f"no {' '.join(str(error).split())[:300]}\n".encode())
        else:
            log.info("visit", user=ticket.user, instance=ticket.machine.instance, peer=peer)
            with suppress(OSError):  # the splice finds that it has gone, and closes the channel
                await loop.sock_sendall(line, b"ok\n")
            await splice(await asyncio.open_connection(sock=line.dup()), channel)
        finally:
            self._visits.pop(visit, None)


async def _load(module: str) -> None:
    """On first use, because it takes a third of a second; in a thread, for the same reason."""
    await asyncio.to_thread(import_module, f"supervisor.gateway.{module}")


async def _is_http(line: socket.socket) -> bool:
    """A method is in capitals, and no greeting is. The byte is left for whoever reads on."""
    with suppress(BlockingIOError):
        return line.recv(1, socket.MSG_PEEK).isupper()
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(line, is_readable.set)
    try:
        async with asyncio.timeout(GREETING_LIMIT_S):
            await is_readable.wait()
    finally:
        loop.remove_reader(line)
    return line.recv(1, socket.MSG_PEEK).isupper()


async def _read_greeting(line: socket.socket) -> str:
    """Byte by byte, since what follows the line belongs to SSH."""
    loop, greeting = asyncio.get_running_loop(), b""
    async with asyncio.timeout(GREETING_LIMIT_S):
        while len(greeting) < MAX_GREETING_BYTES and (byte := await loop.sock_recv(line, 1)):
            if byte == b"\n":
                return greeting.decode(errors="replace")
            greeting += byte
    return ""
