"""One HTTP request to one replica, on a channel of its own.

A channel is never used twice. So a failure to open one means that nothing was sent, closing one
cancels its request, and no idle connection holds a thread of the server's.
"""

import asyncio
from contextlib import suppress

import httptools

from supervisor.gateway.headers import request_head
from supervisor.gateway.tunnels import Channel, Tunnel, Unreachable

MAX_HEAD_BYTES = 64 * 1024
BUFFER_BYTES = 64 * 1024  # with more unread, the replica is held back
DYING_LIMIT_S = 2  # by which a dying server's port may outlast its connections


class CutOff(Exception):
    """The reply ended before it was whole. The message says how."""


class Exchange:
    """The methods without docstrings are called by the channel and by the parser."""

    def __init__(self, tunnel: Tunnel, port: int, *, is_head: bool) -> None:
        self.status = 0  # once the head has come
        self.headers: list[tuple[str, str]] = []
        self._tunnel = tunnel
        self._port = port
        self._is_head = is_head
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._channel: Channel | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._head_bytes = 0
        self._unread = b""
        self._is_paused = self._is_whole = self._is_framed = self._is_closed = False
        self._ended_in_order = False
        self._problem = "closed the connection"

    async def send(self, head: bytes, body: bytes) -> None:
        """Raises Unreachable, and then nothing was sent."""
        self._channel = channel = await self._tunnel.connect(self._port, self)
        with suppress(OSError):  # it has closed already, which `read` will say
            channel.write(head + body)

    async def read(self) -> bytes:
        """All of the body that has come since the last call; empty at its end. Raises CutOff."""
        while not (self._unread or self._is_whole or self._is_closed):
            self._waiter = self._loop.create_future()
            await self._waiter
        if data := self._unread:
            self._unread = b""
            if self._is_paused and self._channel:
                self._is_paused = False
                self._channel.resume_reading()
            return data
        if not (self._is_whole or await self._ended_by_closing()):
            raise CutOff(self._problem)
        return b""

    @property
    def is_finished(self) -> bool:
        """Whether the whole reply has been read."""
        return self._is_whole and not self._unread

    def close(self) -> None:
        """Cancels the request, if it is still under way."""
        self._parser = None  # which refers to this
        if channel := self._channel:
            self._channel = None
            channel.abort()

    async def _ended_by_closing(self) -> bool:
        """A reply with no length ends as a server's death does, but that closes its port too."""
        if not (self.status and self._ended_in_order) or self._is_framed or self._parser is None:
            return False
        trial = Exchange(self._tunnel, self._port, is_head=False)
        try:
            self._is_whole = await trial._finds_server_alive()
        finally:
            trial.close()
        return self._is_whole

    async def _finds_server_alive(self) -> bool:
        """An open port is no proof, since a dying process closes its sockets one by one.

        A live server answers a harmless request, if only with an error. A dying port resets it.
        """
        try:
            await self.send(request_head("OPTIONS", "*", [], self._port, 0), b"")
            async with asyncio.timeout(DYING_LIMIT_S):
                while not (self.status or self._is_closed):
                    self._waiter = self._loop.create_future()
                    await self._waiter
        except TimeoutError:
            return True  # it is busy
        except Unreachable:
            return False
        return bool(self.status or self._head_bytes or self._ended_in_order)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _reject(self, problem: str) -> None:
        self._problem, self._is_closed = problem, True
        self.close()

    def receive(self, data: bytes) -> None:
        if self._parser is None or self._is_whole:
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._reject(f"did not answer in HTTP ({error})")
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._reject(f"sent over {MAX_HEAD_BYTES >> 10} KiB of headers")
        elif len(self._unread) > BUFFER_BYTES and self._channel and not self._is_paused:
            self._is_paused = True
            self._channel.pause_reading()
        self._wake()

    def end(self, *, is_orderly: bool) -> None:
        self._is_closed = True
        self._ended_in_order |= is_orderly
        self._wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # or it is a trailer
            self.headers.append((name.decode(), value.decode(errors="replace")))

    def on_headers_complete(self) -> None:
        assert self._parser
        if self.status:
            return
        if (status := self._parser.get_status_code()) < 200:
            self.headers.clear()
            return
        self.status, self._is_whole = status, self._is_head
        self._is_framed = any(
            name.lower() in ("content-length", "transfer-encoding") for name, _ in self.headers
        )

    def on_body(self, data: bytes) -> None:
        if not self._is_whole:
            self._unread += data

    def on_message_complete(self) -> None:
        self._is_whole = bool(self.status)
