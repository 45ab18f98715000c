"""Who is on the machine. A visit is one SSH connection or one order; its processes end with it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from workers.agent import nursery
from workers.agent.venue import Briefing, Setup
from workers.storage.tickets import Machine

MAX_VISITS = 64


class Reception:
    def __init__(self, setup: Setup, briefing: Briefing) -> None:
        self.setup = setup
        self.briefing = briefing
        self.machine = Machine(setup.boot.job, setup.boot.instance)
        self.visits = 0
        self.closed = asyncio.Event()
        self.reason = ""
        self._tasks: set[asyncio.Task[None]] = set()
        if briefing.closed:
            self.close(briefing.closed)

    @property
    def is_full(self) -> bool:
        return self.visits >= MAX_VISITS

    def close(self, reason: str) -> None:
        """To visitors. Tunnels stay, for whatever else uses them."""
        self.reason = self.reason or reason
        self.closed.set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop alone would not keep it
        task.add_done_callback(self._tasks.discard)
        return task

    @asynccontextmanager
    async def visit(self) -> AsyncIterator[str]:
        """Gives the tag of the visit's processes."""
        tag = f"{self.briefing.venue.tag}{secrets.token_hex(6)}/"
        self.visits += 1
        try:
            yield tag
        finally:
            try:
                await asyncio.to_thread(nursery.kill_all, tag)
            finally:
                self.visits -= 1


async def first_of(*work: Coroutine[Any, Any, object]) -> None:
    """Until one returns or raises. The others are cancelled, and have tidied up by then."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
