"""Answers agents and visitors on one port, as `workers.storage.tunnels` describes."""

import asyncio
import re
import socket
import time
from contextlib import suppress
from importlib import import_module

import structlog

from supervisor.gateway.tunnels import Tunnels, Unreachable
from workers.storage import tickets
from workers.storage.tickets import Machine
from workers.storage.tunnels import splice

MAX_GREETING_BYTES = 1024
GREETING_LIMIT_S = 10
DIAL_IN_LIMIT_S = 20  # an agent reads its orders every few seconds
MAX_STRANGERS = 512  # who have yet to prove themselves
MAX_VISITS = 2048
_AGENT = re.compile(r"agent ([a-z0-9-]{1,64}) ([a-z0-9-]{1,64})")

log = structlog.get_logger()


def open_listener(host: str, port: int) -> socket.socket:
    """An empty host means every address. Raises OSError."""
    if not host and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


class Gateway:
    def __init__(self, secrets_key: str) -> None:
        self.tunnels = Tunnels()
        self._secrets_key = secrets_key
        self._ticket_key = tickets.ticket_key(secrets_key).public
        self._strangers: dict[object, asyncio.Task[None]] = {}  # by socket, oldest first
        self._visits = 0

    async def serve(self, listener: socket.socket) -> None:
        """Until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        async with asyncio.TaskGroup() as callers:
            while True:
                try:
                    line, peer = await loop.sock_accept(listener)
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
            greeting = await _read_greeting(line)
            # A transport closes the socket that it is given, so each gets a copy.
            if agent := _AGENT.fullmatch(greeting):
                await self._hold_tunnel(line, Machine(*agent.groups()), peer)
            elif greeting.startswith("visit "):
                await self._carry_visit(line, greeting.removeprefix("visit "), peer)
        except OSError:
            pass  # it hung up, or said nothing in time
        except Exception:
            log.exception("the gateway failed on a connection", peer=peer)
        finally:
            self._strangers.pop(line, None)
            line.close()

    async def _hold_tunnel(self, line: socket.socket, machine: Machine, peer: str) -> None:
        await _load_ssh()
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
                await tunnel.connection.wait_closed()
        finally:
            tunnel.connection.abort()
        log.info("tunnel closed", job=machine.job, instance=machine.instance)

    async def _carry_visit(self, line: socket.socket, text: str, peer: str) -> None:
        loop = asyncio.get_running_loop()
        self._visits += 1
        try:
            ticket = tickets.check(text, self._ticket_key, time.time())
            if self._visits > MAX_VISITS:
                raise Unreachable(f"the gateway carries {MAX_VISITS} visits; run another")
            self._strangers.pop(line, None)
            await _load_ssh()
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
            self._visits -= 1


async def _load_ssh() -> None:
    """On first use, because it takes a third of a second; in a thread, for the same reason."""
    await asyncio.to_thread(import_module, "supervisor.gateway.ssh")


async def _read_greeting(line: socket.socket) -> str:
    """Byte by byte, since what follows the line belongs to SSH."""
    loop, greeting = asyncio.get_running_loop(), b""
    async with asyncio.timeout(GREETING_LIMIT_S):
        while len(greeting) < MAX_GREETING_BYTES and (byte := await loop.sock_recv(line, 1)):
            if byte == b"\n":
                return greeting.decode(errors="replace")
            greeting += byte
    return ""
