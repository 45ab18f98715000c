"""Carries one request to a replica and its reply back, and to another if the first one dies."""

import asyncio
import socket
import struct
import time
from contextlib import suppress

from aiohttp import HttpVersion11, web

from supervisor.gateway import headers
from supervisor.gateway.directory import Directory
from supervisor.gateway.exchange import CutOff, Exchange
from supervisor.gateway.generations import Generation
from supervisor.gateway.metrics import Metrics
from supervisor.gateway.replicas import Replica
from supervisor.gateway.tunnels import Unreachable
from workers.storage.services import Routing

MAX_TRIES = 3  # in a row that bring nothing: a request may itself be what kills the servers
STILL_LIMIT_S = 900  # in which the replica sends nothing, or the client takes nothing


class Refusal(Exception):
    """The gateway's own answer. `code` is also the outcome in its metrics."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def has_ended(service: str) -> Refusal:
    return Refusal(410, "ended", f"the service {service} has ended")


class Relay:
    def __init__(
        self,
        request: web.BaseRequest,
        *,
        service: str,
        target: str,
        token: str,
        routing: Routing,
        directory: Directory,
        metrics: Metrics,
    ) -> None:
        self.outcome = "answered"
        self._request = request
        self._service = service
        self._target = target
        self._routing = routing
        self._directory = directory
        self._metrics = metrics
        self._prefix = f"/services/{service}"
        peer = (request.remote or "").removeprefix("::ffff:")
        self._headers = headers.for_replica(request.headers.items(), token, peer, self._prefix)
        self._generation: Generation | None = None
        self._response: web.StreamResponse | None = None  # once the client has had its head
        self._tried: set[Replica] = set()
        self._tries = 0
        self._began_at = self._moved_at = time.monotonic()

    async def run(self, body: bytes) -> web.StreamResponse:
        """Raises Refusal, if the client has been sent nothing."""
        if self._routing.api == "openai":
            path = self._target.partition("?")[0]
            self._generation = Generation.of(self._request.method, path, body)
        if self._generation:
            self._headers = headers.without(self._headers, "accept-encoding")
        try:
            await self._while_moving(body)
        except Refusal as refusal:
            if self._response is None:
                raise
            self.outcome = "cut_off"
            if self._generation and refusal.code != "timed_out":
                await self._response.write(self._generation.fail(str(refusal)))
            else:
                self._cut_off(at_once=refusal.code == "timed_out")
        assert self._response is not None
        return self._response

    async def _while_moving(self, body: bytes) -> None:
        """One timer for the request, since one for each chunk would cost as much as the chunk."""
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if (left_s := self._moved_at + STILL_LIMIT_S - time.monotonic()) > 0:
                timer = loop.call_later(left_s, look)
            else:
                limit.reschedule(loop.time())

        timer = loop.call_later(STILL_LIMIT_S, look)
        try:
            async with limit:
                await self._try_replicas(body)
        except TimeoutError:
            problem = f"the replica sent nothing for {STILL_LIMIT_S:g} s"
            raise Refusal(504, "timed_out", problem) from None
        finally:
            timer.cancel()

    async def _try_replicas(self, body: bytes) -> None:
        give_up_at = time.monotonic() + self._routing.wait_s
        while True:
            replica = await self._pick(give_up_at)
            try:
                with replica.working():
                    return await self._ask(replica, body)
            except Unreachable:
                replica.is_avoided = True
            except CutOff as error:
                self._allow_another(replica, f"the replica {error}")
                give_up_at = time.monotonic() + self._routing.wait_s

    async def _pick(self, give_up_at: float) -> Replica:
        service = self._directory.services[self._service]
        while True:
            self._routing = self._directory.known_routing(self._service) or self._routing
            if replica := service.pick(self._routing.replicas, self._tried):
                return replica
            if self._routing.ended:
                raise has_ended(self._service)
            service.waiting += 1
            try:
                async with asyncio.timeout(give_up_at - time.monotonic()):
                    await service.changed.wait()
            except TimeoutError:
                problem = f"no replica was ready within {self._routing.wait_s:g} s"
                raise Refusal(503, "no_replica", problem) from None
            finally:
                service.waiting -= 1
                self._moved_at = time.monotonic()

    def _allow_another(self, replica: Replica, problem: str) -> None:
        self._tried.add(replica)
        self._tries += 1
        if self._response is not None and not self._generation:
            raise Refusal(502, "replica_failed", problem)
        if not self._routing.retry:
            raise Refusal(502, "replica_failed", f"{problem}, and `service.retry` is off")
        if self._tries >= MAX_TRIES:
            raise Refusal(502, "replica_failed", f"{problem}, at the last of {MAX_TRIES} tries")
        self._metrics.count_retry(self._service, is_continuation=self._response is not None)

    async def _ask(self, replica: Replica, body: bytes) -> None:
        """Raises Unreachable if the replica never saw the request, and CutOff if it may have."""
        method, port, generation = self._request.method, replica.status.port, self._generation
        body = generation.body if generation else body
        exchange = Exchange(replica.tunnel, port, is_head=method == "HEAD")
        try:
            head = headers.request_head(method, self._target, self._headers, port, len(body))
            await exchange.send(head, body)
            data = await exchange.read()  # the head alone proves nothing: engines send it at once
            reply = headers.for_client(exchange.headers, port, self._prefix)
            if generation and _is_event_stream(exchange):
                await self._pass_events(exchange, data, reply, generation)
            elif self._response is None:
                self._generation = None
                await self._pass_bytes(exchange, data, reply)
            elif exchange.status in (502, 503):
                raise CutOff(f"answered {exchange.status}")
            else:
                problem = f"the next replica answered {exchange.status}"
                raise Refusal(502, "replica_failed", problem)
        finally:
            exchange.close()

    async def _pass_bytes(self, exchange: Exchange, data: bytes, reply: headers.Headers) -> None:
        response = await self._begin(exchange.status, reply)
        while data and not exchange.is_finished:
            await response.write(data)
            self._moved_at = time.monotonic()
            data = await exchange.read()
        await response.write_eof(data)

    async def _pass_events(
        self, exchange: Exchange, data: bytes, reply: headers.Headers, generation: Generation
    ) -> None:
        async def deliver(events: bytes) -> None:
            if self._response is None:
                await self._begin(exchange.status, headers.without(reply, "content-length"))
            assert self._response is not None
            await self._response.write(events)

        tokens, problem = generation.tokens, "ended its stream early"
        try:
            while data:
                if events := generation.feed(data):
                    await deliver(events)
                self._moved_at = time.monotonic()
                data = b"" if generation.done else await exchange.read()
        except CutOff as error:
            problem = str(error)
        if not generation.done and (events := generation.ended()):
            await deliver(events)
        if not generation.done:
            if generation.tokens > tokens:
                self._tries = 0
            raise CutOff(problem)
        await deliver(b"")
        if generation.failure:
            self.outcome = "cut_off"

    async def _begin(self, status: int, reply: headers.Headers) -> web.StreamResponse:
        self._metrics.time_first_byte(self._service, time.monotonic() - self._began_at)
        response = self._response = web.StreamResponse(status=status, headers=reply)
        if self._request.version < HttpVersion11:
            response.force_close()
        await response.prepare(self._request)
        return response

    def _cut_off(self, *, at_once: bool) -> None:
        """The client must not take it for whole. In HTTP/1.0 only a reset can tell it so."""
        if (transport := self._request.transport) is None:
            return
        if at_once or self._request.version < HttpVersion11:
            with suppress(OSError):
                line = transport.get_extra_info("socket")
                line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            transport.abort()
        else:
            transport.close()


def _is_event_stream(exchange: Exchange) -> bool:
    return exchange.status == 200 and any(
        name.lower() == "content-type" and value.lower().startswith("text/event-stream")
        for name, value in exchange.headers
    )
