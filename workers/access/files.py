"""SFTP, on the files as the job sees them: relative to its workdir, and in its container."""

import errno
import os
from collections.abc import AsyncIterator
from typing import Any

import asyncssh

from workers.access import containers
from workers.agent.venue import Venue

MAX_LINKS = 40


class Files(asyncssh.SFTPServer):
    """A container needs no SFTP server of its own: its files are reached through /proc."""

    def __init__(self, channel: "asyncssh.SSHServerChannel[bytes]", cwd: str, root: str) -> None:
        super().__init__(channel)
        self._cwd = os.fsencode(cwd)
        self._root = os.fsencode(root)

    def map_path(self, path: bytes) -> bytes:
        folder, name = os.path.split(path)
        if name in (b"", b".", b".."):
            return self._root + self.realpath(path)
        return self._root + os.path.join(self.realpath(folder), name)

    def realpath(self, path: bytes) -> bytes:
        """Link by link, since the kernel would take an absolute one out of the container."""
        resolved, links = b"/", 0
        left = os.path.join(self._cwd, path).split(b"/")[::-1]
        while left:
            step = os.path.normpath(os.path.join(resolved, left.pop()))
            if not os.path.islink(self._root + step):
                resolved = step
                continue
            if (links := links + 1) > MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            left += os.path.join(resolved, os.readlink(self._root + step)).split(b"/")[::-1]
            resolved = b"/"
        return resolved

    def exit(self) -> None:
        """With no status, scp reports a failure."""
        self.channel.exit(0)

    # These follow a link at the end of the path too.

    def open(self, path: bytes, pflags: int, attrs: asyncssh.SFTPAttrs) -> Any:
        return super().open(self.realpath(path), pflags, attrs)

    def stat(self, path: bytes) -> Any:
        return super().stat(self.realpath(path))

    def setstat(self, path: bytes, attrs: asyncssh.SFTPAttrs) -> Any:
        return super().setstat(self.realpath(path), attrs)

    def scandir(self, path: bytes) -> AsyncIterator[Any]:
        return super().scandir(self.realpath(path))


async def open_files(venue: Venue, channel: "asyncssh.SSHServerChannel[bytes]") -> Files:
    root = f"/proc/{await containers.running_pid(venue)}/root" if venue.container else ""
    return Files(channel, venue.cwd, root)
