"""The gateway's HTTP side: who gets in, and the limits. `relay` carries what is admitted."""

import asyncio
import logging
import re
import socket
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST

from supervisor.gateway.directory import Directory, Unknown
from supervisor.gateway.metrics import Metrics
from supervisor.gateway.relay import Refusal, Relay, has_ended
from workers.storage.services import Routing

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20  # all bodies together; each is kept, in case it must be sent again
MAX_HEADERS = 64
MAX_LINE_BYTES = 8190
MAX_REQUESTS = 4096
MAX_WAITING = 1024  # for one service's replicas
MAX_STRANGERS = 2048  # connections that have yet to show a token
BODY_LIMIT_S = 120
IDLE_LIMIT_S = 75  # longer than the clients' and the proxies' own, so that they close first
_TARGET = re.compile(r"/services/([a-z0-9-]{1,64})(?:/|(?=\?)|$)(.*)", re.DOTALL)

T = TypeVar("T")

_server_log = logging.getLogger(__name__)
# A malformed request gets its 400. Logging it would let anyone fill the log, and may show a token.
_server_log.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
)


class Endpoint:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._metrics = Metrics(directory)
        self._strangers: dict[web.RequestHandler, None] = {}  # oldest first
        self._requests = self._held_bytes = 0
        self._server = web.Server(
            self._answer,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=_server_log,
            keepalive_timeout=IDLE_LIMIT_S,
            max_headers=MAX_HEADERS,
            max_line_size=MAX_LINE_BYTES,
            max_field_size=MAX_LINE_BYTES,
        )

    async def take(self, line: socket.socket) -> None:
        """Serves the connection from now on."""

        def connection() -> web.RequestHandler:
            # The oldest makes way, or idle connections could keep everyone else out.
            if len(self._strangers) >= MAX_STRANGERS:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                oldest.force_close()
            handler = self._server()
            self._strangers[handler] = None
            return handler

        await asyncio.get_running_loop().connect_accepted_socket(connection, line)

    async def finish(self, limit_s: float) -> None:
        """Closes each connection when its request has been answered, or at the limit."""
        self._server.pre_shutdown()
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                while self._requests:
                    await asyncio.sleep(0.05)
        for connection in self._server.connections:
            connection.force_close()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        service, outcome = "", "client_left"
        try:
            if request.raw_path == "/healthz":
                outcome = ""
                return web.Response(text="ok\n")
            if request.raw_path == "/metrics":
                await self._demand_token(request, None)
                outcome, kind = "", {"Content-Type": CONTENT_TYPE_LATEST}
                return web.Response(body=self._metrics.render(), headers=kind)
            if (found := _TARGET.fullmatch(request.raw_path)) is None:
                problem = "a service is at /services/ID/; `supervisorctl status JOB` shows the URL"
                raise Refusal(404, "not_found", problem)
            token = await self._demand_token(request, found[1])
            routing = await self._routing(found[1])
            service = found[1]
            self._demand_room(request, service)
            relay = Relay(
                request,
                service=service,
                target=f"/{found[2]}",
                token=token,
                routing=routing,
                directory=self._directory,
                metrics=self._metrics,
            )
            response = await self._carry(request, relay)
            outcome = relay.outcome
            return response
        except Refusal as refusal:
            outcome = refusal.code
            return _error(refusal)
        except ConnectionError:
            return web.Response()  # for nobody
        finally:
            if outcome:
                self._metrics.count_request(service, outcome)

    async def _demand_token(self, request: web.BaseRequest, service: str | None) -> str:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            problem = "this needs a bearer token: the API's, or one from `supervisorctl tokens add`"
            raise Refusal(401, "unauthorized", problem)
        if not await _known(self._directory.admits(token, service), "the users"):
            raise Refusal(401, "unauthorized", "the token is wrong, revoked or for another service")
        self._strangers.pop(request.protocol, None)
        return token

    async def _routing(self, service: str) -> Routing:
        routing = await _known(self._directory.routing(service), "the service's record")
        if routing is None:
            raise Refusal(404, "not_found", f"no service has the id {service}")
        if routing.ended:
            raise has_ended(service)
        return routing

    def _demand_room(self, request: web.BaseRequest, service: str) -> None:
        if request.headers.get("Upgrade", "").lower() == "websocket":
            raise Refusal(501, "unsupported", "the endpoint does not carry WebSockets")
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _too_large()
        if self._requests >= MAX_REQUESTS:
            raise Refusal(503, "overloaded", f"the gateway carries {MAX_REQUESTS} requests already")
        if self._directory.services[service].waiting >= MAX_WAITING:
            raise Refusal(503, "overloaded", f"{MAX_WAITING} requests wait for a replica already")

    async def _carry(self, request: web.BaseRequest, relay: Relay) -> web.StreamResponse:
        pieces: list[bytes] = []
        self._requests += 1
        try:
            if request.body_exists:
                await self._read_body(request, pieces)
                pieces = [b"".join(pieces)]
            return await relay.run(pieces[0] if pieces else b"")
        finally:
            self._requests -= 1
            self._held_bytes -= sum(map(len, pieces))

    async def _read_body(self, request: web.BaseRequest, pieces: list[bytes]) -> None:
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        size_bytes = 0
        try:
            async with asyncio.timeout(BODY_LIMIT_S):
                while piece := await request.content.readany():
                    pieces.append(piece)
                    size_bytes += len(piece)
                    self._held_bytes += len(piece)
                    if size_bytes > MAX_BODY_BYTES:
                        raise _too_large()
                    if self._held_bytes > MAX_HELD_BYTES:
                        problem = (
                            f"the gateway holds {MAX_HELD_BYTES >> 20} MiB of requests already"
                        )
                        raise Refusal(503, "overloaded", problem)
        except TimeoutError:
            raise Refusal(408, "bad_request", f"the body took over {BODY_LIMIT_S} s") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise Refusal(400, "bad_request", "the body's chunks are malformed") from None


async def _known(reading: Awaitable[T], what: str) -> T:
    try:
        return await reading
    except Unknown:
        problem = f"the gateway cannot read {what} in the bucket; its log says why"
        raise Refusal(503, "no_bucket", problem) from None


def _too_large() -> Refusal:
    return Refusal(413, "too_large", f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def _error(refusal: Refusal) -> web.Response:
    """In the shape that OpenAI's clients show to their users."""
    hints = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
    error = {"message": str(refusal), "type": "gateway_error", "code": refusal.code}
    return web.json_response(
        {"error": error}, status=refusal.status, headers=hints.get(refusal.status)
    )
