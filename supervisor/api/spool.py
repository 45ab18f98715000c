"""Holds each upload on disk until its SHA-256 is known, within bounds for all of them together.

Bytes count as they arrive, not as they are announced, so a slow upload keeps no other out.
"""

import hashlib
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio
from fastapi import HTTPException
from starlette.requests import ClientDisconnect

from supervisor.daemon.errors import RequestError
from supervisor.files.archive import MAX_CHECKPOINT_BYTES

MAX_BYTES = 2 * MAX_CHECKPOINT_BYTES
SPARE_BYTES = 256 << 20  # Redis and the state folder may be on the same disk
SILENCE_S = 120


class Spool:
    def __init__(self) -> None:
        self._held_bytes = 0

    @asynccontextmanager
    async def receive(
        self, chunks: AsyncIterator[bytes], size_bytes: int, sha256: str
    ) -> AsyncIterator[Path]:
        digest, written_bytes = hashlib.sha256(), 0
        with _blaming_the_disk(size_bytes):
            self._demand_room(size_bytes, size_bytes)
            folder = tempfile.TemporaryDirectory(prefix="spot-upload-")
        path = Path(folder.name, sha256)
        try:
            with _blaming_the_disk(size_bytes), path.open("wb") as file:
                while chunk := await _next(chunks):
                    self._demand_room(size_bytes, size_bytes - written_bytes)
                    written_bytes += len(chunk)
                    self._held_bytes += len(chunk)
                    digest.update(chunk)
                    file.write(chunk)
            if digest.hexdigest() != sha256:
                raise RequestError(
                    "the upload does not have the SHA-256 that names it; send it again"
                )
            yield path
        finally:
            self._held_bytes -= written_bytes
            folder.cleanup()

    def _demand_room(self, size_bytes: int, left_bytes: int) -> None:
        spare_bytes = min(SPARE_BYTES, size_bytes)  # so that a small disk still takes a workdir
        free_bytes = shutil.disk_usage(tempfile.gettempdir()).free - spare_bytes
        if size_bytes > free_bytes + self._held_bytes:
            raise _no_room(size_bytes, f"with {spare_bytes >> 20} MiB to spare")
        if left_bytes > min(free_bytes, MAX_BYTES - self._held_bytes):
            problem = "other uploads have taken the daemon's room for this one; try again"
            raise HTTPException(429, problem, {"Retry-After": "5"})


async def _next(chunks: AsyncIterator[bytes]) -> bytes:
    """A sender that vanishes without closing its connection would hold its room for ever."""
    with anyio.move_on_after(SILENCE_S):
        try:
            return await anext(chunks, b"")
        except ClientDisconnect:
            raise RequestError("the upload was cut short; send it again") from None
    raise HTTPException(408, f"none of the upload arrived for {SILENCE_S} s; send it again")


@contextmanager
def _blaming_the_disk(size_bytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _no_room(size_bytes, error.strerror) from error


def _no_room(size_bytes: int, cause: str | None) -> RequestError:
    return RequestError(
        f"the daemon has no room in {tempfile.gettempdir()} for an upload of "
        f"{size_bytes >> 20:,} MiB ({cause}); free some, or start it with TMPDIR on a larger disk"
    )
