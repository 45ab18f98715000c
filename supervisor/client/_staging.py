"""Puts what a job stored into a user's folder: all of it or none, and nothing outside it."""

import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, Self

from supervisor.client._errors import PullFailed

_CHUNK_BYTES = 1 << 20


class Staging:
    """Files gather in a hidden folder inside `folder`, from where a rename puts each in place."""

    def __init__(self, folder: Path) -> None:
        self.file_count = 0
        self.size_bytes = 0
        self.links_left_out: list[str] = []
        self._folder = folder

    def __enter__(self) -> Self:
        self._made = [path for path in (self._folder, *self._folder.parents) if not path.exists()]
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._root = Path(tempfile.mkdtemp(prefix=".pull-", dir=self._folder)).resolve()
        except OSError as error:
            raise PullFailed(
                f"cannot write to {self._folder}: {error.strerror}; choose another"
            ) from error
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        for made in self._made:
            with suppress(OSError):  # it is empty only after a failure
                made.rmdir()

    def unpack(
        self,
        read: Callable[[int], bytes],
        under: str,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Reads a tar into the subfolder `under`."""
        top = self._root / under
        source: Any = SimpleNamespace(read=read)
        links = {}
        try:
            with tarfile.open(fileobj=source, mode="r|", bufsize=_CHUNK_BYTES) as archive:
                for entry in archive:
                    path = _inside(top, entry.name)
                    (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                    if entry.issym():
                        links[path] = entry.linkname
                    elif entry.isfile():
                        self._write(archive, entry, path, advance)
        except tarfile.TarError as error:
            raise PullFailed(f"the download is damaged ({error}); try again") from error
        while read(_CHUNK_BYTES):  # only the reply's end shows that the daemon sent it all
            pass
        self._link(top, links)

    def _write(
        self,
        archive: tarfile.TarFile,
        entry: tarfile.TarInfo,
        path: Path,
        advance: Callable[[int], None],
    ) -> None:
        content = archive.extractfile(entry)
        # Exclusive, so that two names which this file system takes for one cannot lose a file.
        with path.open("xb") as file:
            while content and (chunk := content.read(_CHUNK_BYTES)):
                self.size_bytes += file.write(chunk)
                advance(self.size_bytes)
        path.chmod(entry.mode & 0o755 | 0o600)
        os.utime(path, (entry.mtime, entry.mtime))
        self.file_count += 1

    def _link(self, top: Path, links: dict[Path, str]) -> None:
        """Last, when every folder is made, so that nothing is ever written through a link."""
        for path, target in links.items():
            path.symlink_to(target)
        for path in [p for p in links if not Path(os.path.realpath(p)).is_relative_to(top)]:
            path.unlink()
            self.links_left_out.append(str(path.relative_to(self._root)))

    def commit(self) -> None:
        """A first Ctrl-C takes effect once every file is in place, and a second at once."""
        moves = list(_moves(self._root, self._folder))
        try:
            for staged, final in moves:
                staged.replace(final)
        except KeyboardInterrupt:
            for staged, final in moves:
                if os.path.lexists(staged):
                    staged.replace(final)
            raise


def _inside(top: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise PullFailed(
            f"the download names {name!r}, which is outside the folder; nothing was pulled"
        )
    return top / path


def _moves(source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """Raises PullFailed for what stands in the way, so list them all before making any."""
    if not os.access(target, os.W_OK | os.X_OK):
        raise PullFailed(f"cannot write to {target}; nothing was changed, so choose another folder")
    for staged in source.iterdir():
        final = target / staged.name
        if _is_folder(staged) and _is_folder(final):
            yield from _moves(staged, final)
        elif os.path.lexists(final) and (_is_folder(staged) or _is_folder(final)):
            kind = "a folder" if _is_folder(staged) else "a file"
            raise PullFailed(
                f"{final} is in the way of {kind} of that name; nothing was changed, so move it or "
                "choose another folder"
            )
        else:
            yield staged, final


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
