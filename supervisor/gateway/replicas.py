"""The replicas that have dialled in, and which of them gets the next request."""

import asyncio
import itertools
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import msgspec
import structlog

from supervisor.gateway.tunnels import Tunnel
from workers.storage.replicas import STATUS_EVERY_S, Load, Status
from workers.storage.tickets import Machine
from workers.storage.tunnels import Reader, Writer

# A machine can vanish without closing its connection. These are missed statuses, one a second.
MISSES_TO_AVOID = 3
MISSES_TO_GIVE_UP = 10
MAX_STATUS_BYTES = 4096

log = structlog.get_logger()
_turns = itertools.count(1)


def service_of(job: str) -> str:
    """A replica's id is its service's, `m` and a number. Its key proves that id."""
    return job.rpartition("m")[0]


class Replica:
    def __init__(self, machine: Machine, tunnel: Tunnel) -> None:
        self.machine = machine
        self.tunnel = tunnel
        self.status = Status()
        self.is_avoided = False  # until its next status: it is silent, or refused a connection
        self.requests = 0
        self.last_turn = 0
        self._counted_at = self._told_at = time.monotonic()
        self._request_seconds = 0.0

    @contextmanager
    def working(self) -> Iterator[None]:
        self.last_turn = next(_turns)
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)

    def hear(self, status: Status) -> Load:
        self.status, self.is_avoided = status, False
        self._count(0)
        mean = self._request_seconds / max(self._counted_at - self._told_at, 1e-6)
        self._request_seconds, self._told_at = 0.0, self._counted_at
        return Load(heard=status, requests=self.requests, mean_requests=mean)

    def _count(self, change: int) -> None:
        now = time.monotonic()
        self._request_seconds += self.requests * (now - self._counted_at)
        self._counted_at = now
        self.requests += change


class Service:
    def __init__(self) -> None:
        self.replicas: dict[Machine, Replica] = {}
        self.waiting = 0
        self.changed = asyncio.Event()

    def pick(self, wanted: int, tried: Collection[Replica] = ()) -> Replica | None:
        """The one with the fewest requests, in turn among equals, and a fresh one if there is."""
        usable = [replica for replica in self.replicas.values() if not replica.is_avoided]
        ready = [replica for replica in usable if replica.status.state == "ready"]
        if len(ready) < max(wanted, 1) or all(replica in tried for replica in ready):
            ready += [replica for replica in usable if replica.status.state == "noticed"]
        return min(
            ready, key=lambda each: (each in tried, each.requests, each.last_turn), default=None
        )

    def announce(self) -> None:
        self.changed.set()
        self.changed.clear()

    async def follow(self, replica: Replica, channel: tuple[Reader, Writer]) -> None:
        """Until the replica hangs up or has been silent for too long."""
        self.replicas[replica.machine] = replica  # in place of an older tunnel's
        try:
            with suppress(ConnectionError):
                await self._listen(replica, *channel)
        except ValueError as error:
            log.warning("a replica talks nonsense", job=replica.machine.job, error=str(error))
        finally:
            if self.replicas.get(replica.machine) is replica:
                del self.replicas[replica.machine]

    async def _listen(self, replica: Replica, reader: Reader, writer: Writer) -> None:
        unread = b""
        while data := await _read_or_give_up(replica, reader):
            *lines, unread = (unread + data).split(b"\n")
            if len(unread) > MAX_STATUS_BYTES:
                raise ValueError(f"a status is over {MAX_STATUS_BYTES} bytes")
            for line in lines:
                status = msgspec.json.decode(line, type=Status)
                if not 0 <= status.port <= 65535:
                    raise ValueError(f"there is no port {status.port}")
                if status != replica.status:
                    log.info(f"replica {status.state}", instance=replica.machine.instance)
                writer.write(msgspec.json.encode(replica.hear(status)) + b"\n")
                if status.state in ("ready", "noticed"):
                    self.announce()
            await writer.drain()


async def _read_or_give_up(replica: Replica, reader: Reader) -> bytes:
    """Counts waits and not time, so that a pause of the gateway's own condemns nobody."""
    reading = asyncio.ensure_future(reader.read(MAX_STATUS_BYTES))
    try:
        for misses in range(1, MISSES_TO_GIVE_UP + 1):
            if (await asyncio.wait([reading], timeout=STATUS_EVERY_S))[0]:
                return b"" if reading.exception() else reading.result()
            replica.is_avoided |= misses >= MISSES_TO_AVOID
    finally:
        reading.cancel()
    log.warning("a replica has gone silent", instance=replica.machine.instance)
    return b""
