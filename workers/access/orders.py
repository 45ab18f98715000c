"""Commands that come through the bucket, for a deployment with no gateway."""

import asyncio
import logging
import os
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from workers.access.reception import Reception, first_of
from workers.access.session import Session, Stream
from workers.storage import visits
from workers.storage.bucket import BucketError
from workers.storage.protocol import BadRecord
from workers.storage.visits import PIECE_BYTES, WINDOW, Input, Mailbox, Order, Output, Pulse

POLL_S = 0.2
PULSE_POLL_S = 1
SIGN_OF_LIFE_S = 20
GATHER_S = 0.02  # so that a quick command's output and its end make one piece

T = TypeVar("T")

log = logging.getLogger(__name__)


class Orders:
    def __init__(self, reception: Reception, mailbox: Mailbox) -> None:
        self._reception = reception
        self._mailbox = mailbox
        self._taken = Path(reception.setup.own_folder)
        self._seen: set[str] = set()

    async def look(self) -> None:
        names = await asyncio.to_thread(self._mailbox.names, visits.ORDERS)
        self._seen &= set(names)
        for name in names:
            if name in self._seen or self._reception.is_full:
                continue
            try:
                if order := await asyncio.to_thread(self._take, name):
                    run = _Run(self._reception, self._mailbox, name.removeprefix(visits.ORDERS))
                    self._reception.spawn(run.carry_out(order))
            except (BadRecord, OSError) as error:
                log.warning("refused an order: %s", error)
            self._seen.add(name)

    def _take(self, name: str) -> Order | None:
        """It is noted on disk before it runs, so that no restart or reboot lets it run twice."""
        if (order := self._mailbox.get(name, Order)) is None:
            return None
        if time.time() > order.expires_at:
            raise BadRecord(f"{name} has expired")
        self._taken.mkdir(exist_ok=True)
        try:
            (self._taken / name.removeprefix(visits.ORDERS)).touch(exist_ok=False)
        except FileExistsError:
            raise BadRecord(f"{name} has been run before") from None
        folder = os.open(self._taken, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        return order


class _Run:
    """One order's streams. Its visitor's pulse bounds every wait in it."""

    def __init__(self, reception: Reception, mailbox: Mailbox, run: str) -> None:
        self._reception = reception
        self._mailbox = mailbox
        self._run = run
        self._unsent = {"stdout": bytearray(), "stderr": bytearray()}
        self._code: int | None = None
        self._taken = self._sent = self._read = 0
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()

    async def carry_out(self, order: Order) -> None:
        async with self._reception.visit() as tag:
            try:
                await first_of(
                    self._execute(order, tag), self._send(), self._await_absence(order.expires_at)
                )
            except BadRecord as error:
                log.warning("ended a command: %s", error)

    async def read(self) -> bytes:
        name = visits.input_name(self._run, self._taken)
        while (piece := await _persist(lambda: self._mailbox.get(name, Input))) is None:
            await asyncio.sleep(POLL_S)
        self._taken += 1
        if self._taken % (WINDOW // 2) == 0:
            self._has_news.set()
        return piece.data

    async def write(self, stream: Stream, data: bytes) -> None:
        while sum(map(len, self._unsent.values())) >= PIECE_BYTES:
            self._has_room.clear()
            await self._has_room.wait()
        self._unsent[stream] += data
        self._has_news.set()

    async def _execute(self, order: Order, tag: str) -> None:
        self._has_news.set()  # an empty piece says that it has started
        self._code = await Session(self._reception, tag, self, None).run(shlex.join(order.command))
        self._has_news.set()
        await asyncio.Future()

    async def _send(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), SIGN_OF_LIFE_S)
            await asyncio.sleep(GATHER_S)
            while self._sent - self._read >= WINDOW:
                await asyncio.sleep(GATHER_S)
            self._has_news.clear()
            stdout, stderr = map(bytes, self._unsent.values())
            for data in self._unsent.values():
                data.clear()
            self._has_room.set()
            piece = Output(stdout=stdout, stderr=stderr, taken=self._taken, code=self._code)
            name = visits.output_name(self._run, self._sent)
            await _persist(partial(self._mailbox.put, name, piece))
            self._sent += 1
            if piece.code is not None:
                return

    async def _await_absence(self, until: float) -> None:
        while time.time() < until:
            with suppress(BucketError):
                name = visits.pulse_name(self._run)
                if (pulse := await asyncio.to_thread(self._mailbox.get, name, Pulse)) is None:
                    return
                until, self._read = pulse.until, max(self._read, pulse.read)
            await asyncio.sleep(POLL_S if self._sent - self._read > WINDOW // 2 else PULSE_POLL_S)


async def _persist(call: Callable[[], T]) -> T:
    while True:
        with suppress(BucketError):
            return await asyncio.to_thread(call)
        await asyncio.sleep(PULSE_POLL_S)
