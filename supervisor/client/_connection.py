"""Requests to the daemon, and which of them are repeated."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from supervisor.client._errors import (
    ApiError,
    Conflict,
    Denied,
    InvalidInput,
    NoReply,
    NotFound,
    OutcomeUnknown,
    SupervisorError,
    Unreachable,
)
from supervisor.client._record import Json
from supervisor.client._transport import Body, Reply, Transport

T = TypeVar("T")

PAGE_SIZE = 1000
_RETRY_S = 0.5
_SHORTEST_TIMEOUT_S = 5
_BY_STATUS = {401: Denied, 403: Denied, 404: NotFound, 409: Conflict}


class Connection(NamedTuple):
    """Any request that is turned away with a Retry-After is repeated, for `patience_s`.

    One that `persists` also rides out an outage, once it has seen the daemon, by repeating
    whatever is safe to repeat.
    """

    transport: Transport
    timeout_s: float
    patience_s: float
    on_outage: Callable[[SupervisorError], object] | None
    persists: bool = False
    deadline: float = math.inf  # by time.monotonic; no wait goes much beyond it

    def get(self, path: str, **query: Any) -> Any:
        return self.send("GET", path, **query)

    def send(
        self,
        method: str,
        path: str,
        body: Json | Body | None = None,
        *,
        once: bool = False,
        **query: Any,
    ) -> Any:
        """`once` is for a request that does harm if it is carried out twice."""
        return self._repeat(partial(self._exchange, method, _target(path, query), body), once)

    def send_keyed(self, path: str, body: Json, key: str) -> Any:
        """The daemon acts on a key once, so the request is repeated until there is an answer."""
        doubts: list[SupervisorError] = []

        def exchange() -> Any:
            try:
                return self._exchange("POST", path, body | {"key": key})
            except (NoReply, ApiError) as error:
                if not _is_refusal(error):
                    doubts.append(error)
                raise

        try:
            return self._replace(persists=True)._repeat(exchange, once=False)
        except (Unreachable, NoReply, ApiError) as error:
            # Being turned away unread says nothing about the tries before.
            unread = _is_throttled(error) or isinstance(error, Denied)
            if not doubts or (_is_refusal(error) and not unread):
                raise
            raise OutcomeUnknown(str(doubts[-1]), key) from error

    def pages(self, path: str, cursor: str = "", **query: Any) -> Iterator[Json]:
        while True:
            page = self.get(path, cursor=cursor, **query)
            yield page
            if not page["more"]:
                return
            cursor = page["cursor"]

    def first_pages(self, path: str, limit: int | None, **query: Any) -> tuple[list[Json], Json]:
        """Up to `limit` items, and the last page that was read."""
        if limit is not None and limit < 1:
            raise InvalidInput("the limit should be 1 or more, or None for all")
        items: list[Json] = []
        for page in self.pages(path, limit=min(limit or PAGE_SIZE, PAGE_SIZE), **query):
            items += page["items"]
            if limit and len(items) >= limit:
                break
        return items[:limit], page

    @contextmanager
    def download(self, path: str, **query: Any) -> Iterator[Reply]:
        with ExitStack() as stack:

            def begin() -> Reply:
                opened = self.transport.open("GET", _target(path, query), None, self._timeout_s())
                return self._accepted(stack.enter_context(opened))

            yield self._repeat(begin, once=False)

    def _repeat(self, attempt: Callable[[], T], once: bool) -> T:
        give_up_at, told = None, False
        while True:
            try:
                return attempt()
            except (ApiError, Unreachable, NoReply) as error:
                now, pause_s = time.monotonic(), self._pause_s(error, once)
                give_up_at = give_up_at or min(now + self.patience_s, self.deadline)
                if pause_s is None or now + pause_s > give_up_at:
                    raise
                if self.on_outage and not told and not _is_throttled(error):
                    self.on_outage(error)
                    told = True
                time.sleep(pause_s)

    def _pause_s(self, error: SupervisorError, once: bool) -> float | None:
        """How long until the next try, if there should be one."""
        if isinstance(error, ApiError):
            if error.status == 429:
                return error.retry_after_s or _RETRY_S
            if once or error.status not in (502, 503, 504):
                return None
            return error.retry_after_s or (_RETRY_S if self.persists else None)
        if isinstance(error, Unreachable):
            return _RETRY_S if self.persists and self.transport.was_reached else None
        return _RETRY_S if self.persists and not once else None

    def _timeout_s(self) -> float:
        return min(self.timeout_s, max(self.deadline - time.monotonic(), _SHORTEST_TIMEOUT_S))

    def _exchange(self, method: str, target: str, body: Json | Body | None) -> Any:
        if isinstance(body, dict):
            encoded = json.dumps(body).encode()
            body = Body("application/json", len(encoded), lambda: [encoded])
        with self.transport.open(method, target, body, self._timeout_s(), small=True) as reply:
            data = self._accepted(reply).read(None)
        try:
            return json.loads(data) if data else None
        except ValueError:
            raise SupervisorError(
                f"{self.transport.place} is not a daemon's address; check SPOT_URL"
            ) from None

    def _accepted(self, reply: Reply) -> Reply:
        if reply.status < 300:
            return reply
        try:
            message = str(json.loads(reply.read(None))["error"])
        except (ValueError, KeyError, TypeError):
            check = "SPOT_URL and the daemon's log" if self.transport.url else "the daemon's log"
            message = (
                f"{self.transport.place} answered {reply.status} {reply.reason}; check {check}"
            )
        after = reply.headers.get("retry-after", "")
        pause_s = max(int(after), 0.1) if after.isdecimal() else None
        raise _BY_STATUS.get(reply.status, ApiError)(message, reply.status, pause_s)


def new_key() -> str:
    return os.urandom(16).hex()


def segment(name: str) -> str:
    """A caller's text as one part of a path."""
    if name in ("", ".", "..") or "/" in name:
        raise InvalidInput(f"{name!r} is not a name or an id")
    return quote(name, safe="", errors="replace")


def _target(path: str, query: Json) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path


def _is_refusal(error: SupervisorError) -> bool:
    return isinstance(error, ApiError) and error.status < 500


def _is_throttled(error: SupervisorError) -> bool:
    return isinstance(error, ApiError) and error.status == 429
