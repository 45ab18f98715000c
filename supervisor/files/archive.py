"""Packs what a job uploads. The same files give the same bytes, so the same SHA-256."""

import gzip
import hashlib
import heapq
import os
import stat
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from supervisor.files.errors import FileError, shown
from supervisor.files.gitignore import Rules, is_ignored, rules_above, rules_in
from supervisor.home import state_folder

MAX_ARCHIVE_BYTES = 1024**3
MAX_CHECKPOINT_BYTES = 20 * 1024**3
MAX_ENTRIES = 100_000

# 2000-01-01. Not 0, because zip, and so building a wheel, refuses times before 1980.
_FIXED_MTIME = 946_684_800

_SHRINK = (
    "Put data in a bucket and name it under 'file_mounts'; list what the workdir does not need in "
    ".gitignore."
)

Progress = Callable[[int, int], None]  # bytes packed, bytes in all


class _Kind(NamedTuple):
    max_bytes: int
    compression: int
    to_shrink: str
    to_leave_out: str


_WORKDIR = _Kind(MAX_ARCHIVE_BYTES, 3, _SHRINK, "list it in .gitignore")
_MOUNT = _Kind(MAX_ARCHIVE_BYTES, 3, _SHRINK, "move it out of the mount")
# Weights hardly compress, and trying would take most of the time.
_CHECKPOINT = _Kind(
    MAX_CHECKPOINT_BYTES,
    0,
    "Give --from only the save that you need, or copy it to a bucket and give its URL.",
    "move it out of the checkpoint",
)


class _Entry(NamedTuple):
    path: Path
    mode: int
    size_bytes: int


def pack_workdir(
    folder: Path | str, dest_file: Path | str, progress: Progress | None = None
) -> str:
    """Write the folder's contents, less what git ignores, as a tar.gz; return its SHA-256."""
    root = Path(os.path.realpath(folder))
    if not os.path.isdir(root):
        raise FileError(f"the workdir {root} is missing or not a folder; check 'workdir'")
    return _pack(root, Path(dest_file), progress, _WORKDIR)


def pack_mount(path: Path | str, dest_file: Path | str) -> str:
    """Write a file or a whole folder under the one name `content`; return the SHA-256."""
    root = Path(os.path.realpath(path))
    if not os.path.isdir(root) and not os.path.isfile(root):
        raise FileError(f"{root} is missing or not a file or folder; check 'file_mounts'")
    return _pack(root, Path(dest_file), None, _MOUNT)


def pack_checkpoint(
    path: Path | str, dest_file: Path | str, progress: Progress | None = None
) -> str:
    """As `pack_mount`, for `submit --from`."""
    root = Path(os.path.realpath(path))
    if not os.path.isdir(root) and not os.path.isfile(root):
        raise FileError(f"{root} is missing or not a file or folder; check --from")
    return _pack(root, Path(dest_file), progress, _CHECKPOINT)


def _pack(root: Path, dest: Path, progress: Progress | None, kind: _Kind) -> str:
    remedy = kind.to_leave_out
    try:
        entries = _select(root, {dest.resolve(), state_folder().resolve()}, kind)
        try:
            _write(root, entries, dest, kind, progress)
            if dest.stat().st_size > kind.max_bytes:
                raise _too_large(root, entries, kind)
        except BaseException:
            dest.unlink(missing_ok=True)
            raise
        with dest.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except _LinkOutside as link:
        raise FileError(
            f"{shown(link, 300)} links to a place outside {root}, which the machine will not "
            f"have; {remedy}, or name its target under 'file_mounts'"
        ) from None
    except OSError as error:
        if isinstance(error, PermissionError) and error.filename != str(dest):
            raise FileError(
                f"cannot read {shown(error.filename, 300)}; change its permissions, or {remedy}"
            ) from None
        raise FileError(
            f"cannot pack {root}: {error}; check that the disk has room and that nothing is "
            "changing these files"
        ) from None


class _LinkOutside(Exception):
    pass


def _select(root: Path, skipped: set[Path], kind: _Kind) -> list[_Entry]:
    """Sizes everything up before a byte is read, so that too much is refused at once."""
    found, is_workdir = root.stat(), kind is _WORKDIR
    if stat.S_ISREG(found.st_mode):
        entries = [_Entry(root, found.st_mode, found.st_size)]
    else:
        entries = [] if is_workdir else [_Entry(root, found.st_mode, 0)]
        for entry in _walk(root, rules_above(root) if is_workdir else None, skipped):
            entries.append(entry)
            if len(entries) > MAX_ENTRIES:
                raise _too_many(root, entries, kind)
    if sum(entry.size_bytes for entry in entries) > kind.max_bytes:
        raise _too_large(root, entries, kind)
    return sorted(entries, key=lambda entry: entry.path.parts)


def _walk(root: Path, inherited: Rules | None, skipped: set[Path]) -> Iterator[_Entry]:
    pending = [(root, inherited)]
    while pending:
        folder, rules = pending.pop()
        if rules is not None:
            rules += rules_in(folder)
        with os.scandir(folder) as children:
            for child in children:
                path = Path(child.path)
                is_folder = child.is_dir(follow_symlinks=False)
                if path in skipped or (
                    rules is not None
                    and (child.name == ".git" or is_ignored(rules, child.path, is_folder=is_folder))
                ):
                    continue
                found = child.stat(follow_symlinks=False)
                if is_folder:
                    pending.append((path, rules))
                if stat.S_ISREG(found.st_mode):
                    yield _Entry(path, found.st_mode, found.st_size)
                elif is_folder or child.is_symlink():  # a socket or pipe has nothing to copy
                    yield _Entry(path, found.st_mode, 0)


def _write(
    root: Path, entries: list[_Entry], dest: Path, kind: _Kind, progress: Progress | None
) -> None:
    top = Path() if kind is _WORKDIR else Path("content")
    headers = [_header(root, entry, top) for entry in entries]
    total_bytes = sum(entry.size_bytes for entry in entries)
    done_bytes = 0
    with (
        dest.open("wb") as raw,
        gzip.GzipFile("", "wb", compresslevel=kind.compression, fileobj=raw, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as archive,
    ):
        for entry, header in zip(entries, headers, strict=True):
            if not header.isfile():
                archive.addfile(header)
                continue
            with entry.path.open("rb") as file:
                archive.addfile(header, file)
                if file.read(1):
                    raise OSError(f"{entry.path} grew while it was being read")
            done_bytes += entry.size_bytes
            if progress:
                progress(done_bytes, total_bytes)


def _header(root: Path, entry: _Entry, top: Path) -> tarfile.TarInfo:
    header = tarfile.TarInfo(str(top / entry.path.relative_to(root)))
    header.mode = entry.mode & 0o777
    header.mtime = _FIXED_MTIME
    header.size = entry.size_bytes
    if stat.S_ISDIR(entry.mode):
        header.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(entry.mode):
        target = Path(os.path.realpath(entry.path))
        if not target.is_relative_to(root):
            raise _LinkOutside(entry.path)
        header.type = tarfile.SYMTYPE
        header.linkname = os.path.relpath(target, entry.path.parent)
    return header


def _too_large(root: Path, entries: list[_Entry], kind: _Kind) -> FileError:
    biggest = "".join(
        f"\n  {_size(entry.size_bytes):>12}  {shown(entry.path.relative_to(root.parent), 200)}"
        for entry in heapq.nlargest(5, entries, key=lambda entry: entry.size_bytes)
    )
    return FileError(
        f"{root} holds {_size(sum(entry.size_bytes for entry in entries))}, over the limit of "
        f"{_size(kind.max_bytes)}. {kind.to_shrink} The biggest files:{biggest}"
    )


def _too_many(root: Path, entries: list[_Entry], kind: _Kind) -> FileError:
    [(fullest, _)] = Counter(
        entry.path.parts[: len(root.parts) + 1] for entry in entries
    ).most_common(1)
    return FileError(
        f"{root} holds more than the limit of {MAX_ENTRIES:,} files and folders, many of them in "
        f"{shown(fullest[-1])}. {kind.to_shrink}"
    )


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 1024**2:,.1f} MiB"
