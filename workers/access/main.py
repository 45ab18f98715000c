"""Lives while the machine serves, must be reachable or has a visitor, and its input stays open."""

import asyncio
import ctypes.util
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from workers.access.orders import Orders
from workers.access.reception import Reception
from workers.agent import nursery, venue
from workers.agent.venue import Briefing, Setup
from workers.storage import visits
from workers.storage.bucket import Bucket, BucketError
from workers.storage.protocol import BadRecord

if TYPE_CHECKING:
    from workers.access.tunnel import Dialler

LOOK_EVERY_S = 5  # besides at each briefing, which every new visit causes
UNINVITED_LOOK_EVERY_S = 0.5  # for a replica that has yet to be told where to dial
FAREWELL_LIMIT_S = 1.5

log = logging.getLogger(__name__)


class Access:
    def __init__(self, setup: Setup, briefing: Briefing) -> None:
        self._reception = reception = Reception(setup, briefing)
        bucket = Bucket(setup.boot.bucket_url, setup.bucket_options)
        self._mailbox = visits.Mailbox(bucket, reception.machine, setup.machine_key)
        self._orders = Orders(reception, self._mailbox)
        self._dialler: Dialler | None = None
        self._news = asyncio.Event()
        self._is_dismissed = asyncio.Event()

    async def run(self) -> NoReturn:
        reception, loop = self._reception, asyncio.get_running_loop()
        threading.Thread(target=self._read_briefings, args=[loop], daemon=True).start()
        looking = asyncio.create_task(self._keep_looking())
        while not (self._is_dismissed.is_set() or looking.done()) and (
            reception.visits or reception.briefing.replica or time.time() < reception.briefing.until
        ):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_dismissed.wait(), 1)
        if looking.done():
            looking.result()
        reception.close("the machine's agent has stopped")
        give_up_at = time.monotonic() + FAREWELL_LIMIT_S
        while reception.visits and time.monotonic() < give_up_at:
            await asyncio.sleep(0.02)
        nursery.kill_all(reception.briefing.venue.tag)
        os._exit(0)  # a call to the bucket must not hold up the exit

    def _read_briefings(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            for line in sys.stdin.buffer:
                loop.call_soon_threadsafe(self._hear, venue.decode(line, Briefing))
        finally:
            loop.call_soon_threadsafe(self._is_dismissed.set)

    def _hear(self, briefing: Briefing) -> None:
        self._reception.briefing = briefing
        if briefing.closed:
            self._reception.close(briefing.closed)
        if self._dialler and briefing.replica:
            self._dialler.statuses.announce(briefing.replica)
        self._news.set()

    async def _keep_looking(self) -> None:
        while True:
            self._news.clear()
            for look in (self._look_for_gateways, self._look_for_orders):
                try:
                    await look()
                except (BucketError, BadRecord) as error:
                    log.warning("%s", error)
            is_uninvited = self._reception.briefing.replica and not self._dialler
            with suppress(TimeoutError):
                pause_s = UNINVITED_LOOK_EVERY_S if is_uninvited else LOOK_EVERY_S
                await asyncio.wait_for(self._news.wait(), pause_s)

    async def _look_for_orders(self) -> None:
        if time.time() < self._reception.briefing.until:  # or a replica would list them for ever
            await self._orders.look()

    async def _look_for_gateways(self) -> None:
        gateways = await asyncio.to_thread(self._mailbox.get, visits.GATEWAYS, visits.Gateways)
        if gateways and self._reception.setup.boot.gateway_key:
            from workers.access.tunnel import Dialler  # orders alone need no SSH

            self._dialler = self._dialler or Dialler(self._reception)
            self._dialler.reach(gateways.addresses)


def main() -> NoReturn:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s visits: %(message)s")
    logging.getLogger("asyncssh").setLevel(logging.WARNING)
    # asyncssh would run ldconfig, gcc and ld in search of libraries for ciphers that we never use,
    # while the machine's first visitor waits.
    ctypes.util.find_library = lambda name: None
    setup = venue.decode(sys.stdin.buffer.readline(), Setup)
    briefing = venue.decode(sys.stdin.buffer.readline(), Briefing)
    if not setup.is_replica:
        with suppress(OSError):  # when memory runs out, visitors go before the job does
            Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        asyncio.new_event_loop().run_until_complete(Access(setup, briefing).run())
    except BaseException:
        log.exception("failed")
        os._exit(1)
