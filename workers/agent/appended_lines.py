"""Follows a file that the job appends to, and keeps it small without losing a line.

Truncating would lose what was appended since the last read. So a full file is unlinked, and read
on through our descriptor for the sake of whoever still has it open. Its blocks are then given back
by punching holes, which no append can race with.
"""

import ctypes
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

FULL_BYTES = 1024 * 1024
MAX_LINE_BYTES = 64 * 1024
READ_BYTES = 256 * 1024
MAX_BACKLOG_BYTES = 32 * 1024 * 1024
MAX_OPEN_FILES = 16
_REMEMBERED_BYTES = 4096
_PUNCH_HOLE_KEEP_SIZE = 3


class AppendedLines:
    """`on_skip` is told why something was passed over. Use it from one thread."""

    def __init__(self, path: Path, on_skip: Callable[[str], None]) -> None:
        self._path = path
        self._on_skip = on_skip
        self._files: dict[int, _File] = {}  # by inode, oldest first

    def read(self, backlog_bytes: int = MAX_BACKLOG_BYTES) -> Iterator[tuple[float, list[bytes]]]:
        """Some of the new lines, with when they were written. Nothing once it has caught up."""
        current = self._open_current()
        for file in self._files.values():
            with suppress(OSError):
                if (lines := file.read(backlog_bytes)) is not None:
                    yield file.written_at, lines
                    if file is not current and file.has_more():
                        break  # what it still has came before the next file's lines
        if current and current.offset >= FULL_BYTES:
            with suppress(OSError):
                self._path.unlink()
                self._path.touch()

    def close(self) -> Iterator[tuple[float, list[bytes]]]:
        """The last lines that have no newline."""
        while self._files:
            file = self._files.pop(next(iter(self._files)))
            os.close(file.descriptor)
            yield file.written_at, [file.unfinished or b""]

    def _open_current(self) -> "_File | None":
        try:
            found = self._path.lstat()
            if not stat.S_ISREG(found.st_mode):
                self._on_skip("it is no longer a plain file")
                return None
            if file := self._files.get(found.st_ino):
                return file
            descriptor = os.open(self._path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError:
            return None
        if (inode := os.fstat(descriptor).st_ino) in self._files:
            os.close(descriptor)
            return self._files[inode]
        if len(self._files) >= MAX_OPEN_FILES:
            stalest = min(self._files, key=lambda inode: self._files[inode].written_at)
            os.close(self._files.pop(stalest).descriptor)
        file = self._files[inode] = _File(descriptor, self._on_skip)
        return file


class _File:
    def __init__(self, descriptor: int, on_skip: Callable[[str], None]) -> None:
        self.descriptor = descriptor
        self.offset = 0
        self.written_at = time.time()
        self.unfinished: bytes | None = b""  # None while the rest of a line is passed over
        self._on_skip = on_skip
        self._last_bytes = b""  # before `offset`: if they change, the file was written anew
        self._freed_bytes = 0

    def has_more(self) -> bool:
        return os.fstat(self.descriptor).st_size > self.offset

    def read(self, backlog_bytes: int) -> list[bytes] | None:
        known = len(self._last_bytes)
        if os.pread(self.descriptor, known, self.offset - known) != self._last_bytes:
            self._move_to(0)
        if (size_bytes := os.fstat(self.descriptor).st_size) - self.offset > backlog_bytes:
            self._on_skip("it was written faster than it could be read")
            self._move_to(size_bytes - min(backlog_bytes, READ_BYTES))
        data = os.pread(self.descriptor, READ_BYTES, self.offset)
        self.offset += len(data)
        self._last_bytes = (self._last_bytes + data)[-_REMEMBERED_BYTES:]
        found = os.fstat(self.descriptor)
        if not found.st_nlink:  # a file that the job has moved or linked elsewhere is its own
            self._free_blocks()
        if not data:
            return None
        self.written_at = min(found.st_mtime, time.time())
        return self._split(data)

    def _move_to(self, offset: int) -> None:
        self.offset, self._last_bytes = offset, b""
        self.unfinished = None if offset else b""
        self._freed_bytes = min(self._freed_bytes, offset)

    def _split(self, data: bytes) -> list[bytes]:
        # Zeros are what a writer that does not append leaves behind it after a truncation.
        *lines, rest = ((self.unfinished or b"") + data.replace(b"\0", b"")).split(b"\n")
        if self.unfinished is None and not lines:
            return []
        lines = lines[1:] if self.unfinished is None else lines
        self.unfinished = rest if len(rest) <= MAX_LINE_BYTES else None
        short = [line for line in lines if len(line) <= MAX_LINE_BYTES]
        if self.unfinished is None or len(short) < len(lines):
            self._on_skip(f"a line was longer than {MAX_LINE_BYTES // 1024} KiB")
        return short

    def _free_blocks(self) -> None:
        end = self.offset - len(self._last_bytes)
        if end - self._freed_bytes < READ_BYTES:
            return
        if _punch_hole(self.descriptor, end):
            self._freed_bytes = end
        elif self.offset >= FULL_BYTES and not self.has_more():
            os.ftruncate(self.descriptor, 0)  # loses a line that is appended in this very instant
            self.offset, self._last_bytes, self._freed_bytes = 0, b"", 0


def _punch_hole(descriptor: int, end: int) -> bool:
    """False on macOS, and on a file system that cannot."""
    if sys.platform != "linux":
        return False
    span = ctypes.c_int64(0), ctypes.c_int64(end)
    return not ctypes.CDLL(None).fallocate(descriptor, _PUNCH_HOLE_KEEP_SIZE, *span)
