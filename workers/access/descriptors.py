"""Pipes and terminals, read and written without blocking the event loop."""

import asyncio
import fcntl
import os
import struct
import termios
from collections.abc import Callable
from contextlib import suppress

_READ_BYTES = 256 * 1024


class Descriptor:
    def __init__(self, number: int) -> None:
        os.set_blocking(number, False)
        self._number = number

    async def read(self) -> bytes:
        """Empty at the end, which a terminal reports as an error."""
        loop = asyncio.get_running_loop()
        while True:
            # Even if there is data, or a command that never pauses would starve all else.
            await self._until(loop.add_reader, loop.remove_reader)
            try:
                return os.read(self._number, _READ_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                return b""

    async def write(self, data: bytes) -> None:
        loop, left = asyncio.get_running_loop(), memoryview(data)
        while left:
            try:
                left = left[os.write(self._number, left) :]
            except BlockingIOError:
                await self._until(loop.add_writer, loop.remove_writer)

    def resize(self, columns: int, rows: int) -> None:
        with suppress(OSError, struct.error):
            fcntl.ioctl(self._number, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def close(self) -> None:
        number, self._number = self._number, -1
        if number >= 0:
            os.close(number)

    async def _until(self, watch: Callable[..., None], unwatch: Callable[[int], bool]) -> None:
        ready, number = asyncio.Event(), self._number
        watch(number, ready.set)
        try:
            await ready.wait()
        finally:
            unwatch(number)
