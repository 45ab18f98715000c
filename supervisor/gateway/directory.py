"""The tokens and the services, as last read. A request waits for a read only if there was none."""

import asyncio
import hashlib
import hmac
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import structlog

from supervisor.gateway.replicas import Service
from workers.storage.services import Routing

READ_EVERY_S = 2
READ_THREADS = 8

T = TypeVar("T")

log = structlog.get_logger()


class Holder(Protocol):
    """Of a token."""

    @property
    def name(self) -> str: ...
    @property
    def removed_at(self) -> float | None: ...
    @property
    def service(self) -> str | None: ...  # the only thing that the token opens


class Sources(NamedTuple):
    """Each is called in a thread, and may raise."""

    holders: Callable[[], Mapping[str, Holder]] = dict  # by the SHA-256 of the token
    own_token: Callable[[], str | None] = lambda: None  # the daemon's
    routing: Callable[[str], Routing | None] = lambda service: None


class Unknown(Exception):
    """It has never been read, and cannot be now."""


class Directory:
    def __init__(self, sources: Sources) -> None:
        self.services = defaultdict[str, Service](Service)
        self.on_tokens: Callable[[], None] = lambda: None
        self._sources = sources
        self._threads = ThreadPoolExecutor(READ_THREADS, "directory")
        self._holders: Mapping[str, Holder] | None = None
        self._own_token: str | None = None
        self._routings: dict[str, Routing] = {}
        self._look_ups: dict[str, asyncio.Task[Routing | None]] = {}
        self._reading_tokens = asyncio.Lock()
        self._has_tried_tokens = asyncio.Event()
        self._failing: set[str] = set()

    async def keep_current(self) -> None:
        while True:
            names = self._routings.keys() | self.services.keys()
            await asyncio.gather(self.read_tokens(), *map(self._refresh, names))
            await asyncio.sleep(READ_EVERY_S)

    async def read_tokens(self) -> bool:
        """Whether it worked."""
        async with self._reading_tokens:
            try:
                self._own_token = await self._read("the daemon's token", self._sources.own_token)
                self._holders = await self._read("the users", self._sources.holders)
            except Unknown:
                return False
            finally:
                self._has_tried_tokens.set()
        self.on_tokens()
        return True

    async def admits(self, token: str, service: str | None) -> bool:
        """With no service, whether it is one of the API's. Raises Unknown."""
        await self._has_tried_tokens.wait()
        given = token.encode(errors="replace")
        if self._own_token and hmac.compare_digest(given, self._own_token.encode()):
            return True
        if self._holders is None:
            raise Unknown
        holder = self._holders.get(hashlib.sha256(given).hexdigest())
        return bool(holder and holder.removed_at is None and holder.service in (None, service))

    def was_removed(self, user: str, since: float) -> bool:
        """A name can be given out again, and the earlier removal does not count against that."""
        return any(
            holder.name == user and (holder.removed_at or -1) >= since
            for holder in (self._holders or {}).values()
        )

    async def routing(self, service: str) -> Routing | None:
        """Raises Unknown."""
        routing = self._routings.get(service) or await asyncio.shield(self.look_up(service))
        if routing is None and service in self._failing:
            raise Unknown
        return routing

    def known_routing(self, service: str) -> Routing | None:
        return self._routings.get(service)

    def look_up(self, service: str) -> asyncio.Task[Routing | None]:
        """All who ask meanwhile share one read."""
        if service not in self._look_ups:
            task = self._look_ups[service] = asyncio.create_task(self._read_routing(service))
            task.add_done_callback(lambda _: self._look_ups.pop(service))
        return self._look_ups[service]

    async def _refresh(self, name: str) -> None:
        """An idle service is forgotten, but not while its record could not be read again."""
        await self.look_up(name)
        service = self.services.get(name)
        if not (name in self._failing or (service and (service.replicas or service.waiting))):
            self._routings.pop(name, None)
            self.services.pop(name, None)

    async def _read_routing(self, service: str) -> Routing | None:
        with suppress(Unknown):
            found = await self._read(service, partial(self._sources.routing, service))
            known = self._routings.get(service)
            if found and (known is None or found.revision >= known.revision):
                self._routings[service] = found
                if found.ended and service in self.services:
                    self.services[service].announce()  # to the requests that wait
        return self._routings.get(service)

    async def _read(self, what: str, read: Callable[[], T]) -> T:
        try:
            found = await asyncio.get_running_loop().run_in_executor(self._threads, read)
        except Exception as error:
            if what not in self._failing:
                log.warning(f"the gateway cannot read {what}, and goes by its copy", why=str(error))
            self._failing.add(what)
            raise Unknown from error
        self._failing.discard(what)
        return found
