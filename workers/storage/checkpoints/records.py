"""The stored form of checkpoints. docs/checkpoints.md describes the layout."""

import os
import re
from collections.abc import Iterable, Sequence
from posixpath import basename
from typing import Annotated, Literal, NamedTuple
from urllib.parse import quote, unquote_to_bytes

from blake3 import blake3
from msgspec import Meta, Struct

from workers.storage import protocol
from workers.storage.checkpoints.errors import Damaged
from workers.storage.protocol import Commit, Record

PACK_BYTES = 8 << 20
MAX_PART_BYTES = 512 << 20

# The two folders that an item's path can start with.
CHECKPOINT = "checkpoint"
OUTPUT = "output"

Kind = Literal["file", "folder", "link"]
BlobName = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}/[0-9]{1,12}\Z")]  # upload/number


class Serial(NamedTuple):
    """Orders checkpoints: any of a later attempt outranks all of an earlier one."""

    attempt: int
    sequence: int

    def __str__(self) -> str:
        """The checkpoint's id, which unlike its name is never used twice in a job."""
        return f"{self.attempt}-{self.sequence}"


NO_CHECKPOINT = Serial(0, 0)
BRANCHED = Serial(0, 1)  # a copy of another job's checkpoint, from before the first attempt


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """A run of a file's bytes, and where in the bucket it lies."""

    digest: bytes
    size_bytes: Annotated[int, Meta(gt=0, le=PACK_BYTES)]
    pack: BlobName
    offset: Annotated[int, Meta(ge=0, lt=PACK_BYTES)]


class Item(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A file, folder or link. Names are percent-encoded, as they need not be valid text."""

    quoted_path: str
    kind: Kind
    mode: Annotated[int, Meta(ge=0, le=0o777)]
    mtime_ns: int
    chunks: tuple[Chunk, ...] = ()
    quoted_target: str = ""
    inherited: bool = False  # as it was restored, so another node's changed copy outranks it

    @property
    def path(self) -> str:
        return unquoted(self.quoted_path)

    @property
    def target(self) -> str:
        return unquoted(self.quoted_target)

    @property
    def size_bytes(self) -> int:
        return sum(chunk.size_bytes for chunk in self.chunks)


class Part(Record, frozen=True, kw_only=True):
    """One node's share of a checkpoint and its outputs."""

    items: tuple[Item, ...]


class PartRef(Struct, frozen=True, kw_only=True):
    blob: BlobName
    digest: bytes


class Manifest(Record, frozen=True, kw_only=True):
    """Written last: a checkpoint exists once this does."""

    commit: Commit
    quoted_path: str  # what the trainer resumes from, if it is `resumable`
    format: protocol.CheckpointFormat
    parts: tuple[PartRef, ...]  # by rank
    best: str | None = None  # the name of the checkpoint that the trainer calls best
    peak_step: int | None = None  # the highest step that its series has reached
    resumable: bool = True  # False needs format version 2
    proven: bool | None = None  # shown to be whole; None where only its format says
    amends: Serial | None = None  # the first commit of the same save, with less beside it
    siblings: tuple[str, ...] = ()  # the files that were saved together, quoted

    @property
    def path(self) -> str:
        return unquoted(self.quoted_path)

    @property
    def serial(self) -> Serial:
        return Serial(self.commit.attempt, self.commit.sequence)

    @property
    def origin(self) -> Serial:
        return self.amends or self.serial

    @property
    def is_proven(self) -> bool:
        return self.format != "file" if self.proven is None else self.proven

    @property
    def went_backwards(self) -> bool:
        step = self.commit.step
        return step is not None and self.peak_step is not None and step < self.peak_step


class Result(Record, frozen=True, kw_only=True):
    """One node's OUTPUT_DIR at success."""

    part: PartRef


class Start(Record, frozen=True, kw_only=True):
    """What an attempt resumed from. It supersedes all that earlier attempts wrote after that."""

    base: Serial
    origin: Serial | None = None  # what the base amends
    skipped: Serial | None = None  # a newer one, on which the trainer crashed; it is kept


class Copy(Record, frozen=True, kw_only=True):
    """One node's OUTPUT_DIR, and what no checkpoint holds of its CHECKPOINT_DIR. Never restored."""

    part: PartRef
    after: Serial  # the newest checkpoint of the attempt at the time, or sequence 0
    nodes: int = 1


class Pin(Record, frozen=True, kw_only=True):
    """Data that an instance or a branch is reading or writing, and that must not be collected."""

    parts: tuple[PartRef, ...] = ()
    upload: str | None = None


class Layout:
    """A job's keys."""

    def __init__(self, job: str) -> None:
        root = f"{protocol.job_prefix(job)}checkpoints/"
        self.commits = f"{root}commits/"
        self.starts = f"{root}starts/"
        self.results = f"{root}results/"
        self.copies = f"{root}copies/"
        self.pins = f"{root}pins/"
        self.branch_pins = f"{self.pins}branches/"
        self.gangs = f"{root}gangs/"
        self.blobs = f"{root}blobs/"
        self.garbage = f"{root}garbage.json"

    def commit(self, serial: Serial) -> str:
        return f"{self.commits}{serial.attempt:06}-{serial.sequence:06}.json"

    def start(self, attempt: int) -> str:
        return f"{self.starts}{attempt:06}.json"

    def result(self, attempt: int, rank: int) -> str:
        return f"{self.results}{attempt:06}-{rank:06}.json"

    def copy(self, attempt: int, rank: int) -> str:
        return f"{self.copies}{attempt:06}-{rank:06}.json"

    def pin(self, instance: str) -> str:
        return f"{self.pins}{instance}.json"

    def branch_pin(self, child: str) -> str:
        return f"{self.branch_pins}{child}.json"

    def node(self, attempt: int, rank: int) -> str:
        return f"{self.gangs}{attempt:06}-{rank:06}.json"


def digest_of(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def quoted(name: str) -> str:
    return quote(os.fsencode(name))


def readable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def unquoted(name: str) -> str:
    return os.fsdecode(unquote_to_bytes(name))


def series_of(path: str) -> str:
    """Steps compare only within a series: `epoch-3` may well follow `step-900`."""
    # Lightning's last.ckpt and the like take their step from the files beside them.
    return ".ckpt" if path.endswith(".ckpt") else re.sub(r"\d+", "#", basename(path))


def newest_of_each(manifests: Iterable[Manifest]) -> list[Manifest]:
    """An amended checkpoint gives its place to the amendment. Both lists are oldest first."""
    return sorted({m.origin: m for m in manifests}.values(), key=lambda m: m.serial)


def merge(parts: Sequence[Part]) -> dict[str, Item]:
    """The union of the nodes' parts by path, checked to stay inside its two folders."""
    copies: dict[str, list[tuple[int, Item]]] = {}
    for rank, part in enumerate(parts):
        for item in part.items:
            copies.setdefault(item.path, []).append((rank, item))
    merged = {}
    for path, held in sorted(copies.items()):
        if item_to_keep := _choose(path, held, len(parts)):
            merged[path] = item_to_keep
    for path in merged:
        if not path.startswith((f"{CHECKPOINT}/", f"{OUTPUT}/")):
            raise Damaged(f"{path!r} is outside the checkpoint's folder")
        check_path(path, merged)
    return merged


def _choose(path: str, held: list[tuple[int, Item]], nodes: int) -> Item | None:
    is_output = path.startswith(OUTPUT)
    if changed := [item for _, item in held if not item.inherited]:
        # A folder wins, so that nothing is left under a file. On a tie the lowest rank does.
        return max(changed, key=lambda item: (item.kind == "folder", is_output and item.mtime_ns))
    deleted_somewhere = len(held) < nodes if is_output else held[0][0] != 0
    return None if deleted_somewhere else held[0][1]


def check_path(path: str, items: dict[str, Item]) -> None:
    """Raises Damaged unless the item stays inside the folder in which the items are laid out."""
    if {"", ".", ".."} & set(path.split("/")):
        raise Damaged(f"{path!r} is outside its folder")
    if "\0" in path + items[path].target:
        raise Damaged(f"{path!r} is not a valid name")
    above = path
    while above := above.rpartition("/")[0]:
        if above in items and items[above].kind != "folder":
            raise Damaged(f"{path!r} is inside {above!r}, which is not a folder")
