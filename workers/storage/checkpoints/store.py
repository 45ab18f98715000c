"""Reads and writes one job's checkpoint records."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from blake3 import blake3

from workers.storage import protocol
from workers.storage.bucket import Bucket, TooLarge
from workers.storage.checkpoints.errors import Damaged
from workers.storage.checkpoints.records import (
    CHECKPOINT,
    MAX_PART_BYTES,
    NO_CHECKPOINT,
    Chunk,
    Copy,
    Item,
    Layout,
    Manifest,
    Part,
    PartRef,
    Serial,
    Start,
    digest_of,
    merge,
    newest_of_each,
)
from workers.storage.protocol import R, Record

_NUMBERED = re.compile(r"(\d+)(?:-(\d+))?\.json")


class TooNew(Damaged):
    """Written by a newer release. It may be perfectly good, so nothing may supersede it."""


class History(NamedTuple):
    """A job's checkpoints, oldest first."""

    current: list[Serial]  # those that count
    superseded: list[Serial]  # a later attempt has built on an older one
    skipped: list[Serial]  # those of the superseded that are kept, as they may yet be good


class PackStore:
    """Verified reads of the packs and parts under one prefix."""

    def __init__(self, bucket: Bucket, blobs: str) -> None:
        self.bucket = bucket
        self.blobs = blobs

    def read(self, key: str, kind: type[R]) -> R | None:
        data = self._get(key, protocol.MAX_RECORD_BYTES)
        return None if data is None else _decode(key, data, kind)

    def write(self, key: str, record: Record) -> None:
        self.bucket.put(key, protocol.encode(record))

    def read_blob(self, ref: PartRef, kind: type[R]) -> R:
        key = self.blobs + ref.blob
        data = self._get(key, MAX_PART_BYTES)
        if data is None:
            raise Damaged(f"{key} is missing")
        if digest_of(data) != ref.digest:
            raise Damaged(f"{key} does not match its checksum")
        return _decode(key, data, kind)

    def chunks(self, chunks: Sequence[Chunk]) -> Iterator[Iterator[memoryview]]:
        """Each chunk's bytes as they arrive, from one request. They lie in this order in one pack.

        Read each chunk to its end before the next: that is where it raises Damaged.
        """
        key = self.blobs + chunks[0].pack
        position = chunks[0].offset
        blocks = self.bucket.stream_range(key, position, chunks[-1].offset + chunks[-1].size_bytes)
        block = memoryview(b"")

        def pieces(chunk: Chunk) -> Iterator[memoryview]:
            nonlocal block, position
            hasher, end = blake3(), chunk.offset + chunk.size_bytes
            while position < end:
                block = block or memoryview(next(blocks, b""))
                if not block:
                    raise Damaged(f"{key} is missing or cut short")
                piece = block[max(chunk.offset - position, 0) : end - position]
                block, position = block[end - position :], min(position + len(block), end)
                hasher.update(piece)
                yield piece
            if hasher.digest() != chunk.digest:
                raise Damaged(f"{key} does not match its checksum")

        yield from map(pieces, chunks)
        next(blocks, None)  # a connection is reused only if its reply was read to the end

    def _get(self, key: str, max_bytes: int) -> bytes | None:
        try:
            return self.bucket.get(key, max_bytes)
        except TooLarge as error:
            raise Damaged(str(error)) from error


class CheckpointStore(PackStore):
    def __init__(self, bucket: Bucket, job: str) -> None:
        self.keys = Layout(job)
        super().__init__(bucket, self.keys.blobs)

    def numbered(self, prefix: str) -> dict[Serial, str]:
        """The keys under a prefix, in order of the attempt and number in their names."""
        found = {}
        for entry in self.bucket.list(prefix):
            if name := _NUMBERED.fullmatch(entry.key.removeprefix(prefix)):
                found[Serial(int(name[1]), int(name[2] or 0))] = entry.key
        return dict(sorted(found.items()))

    def starts(self, after: int = 0) -> dict[int, Start]:
        """By attempt. One that is damaged says nothing."""
        found = {}
        for (attempt, _), key in self.numbered(self.keys.starts).items():
            with suppress(Damaged):
                if attempt > after and (start := self.read(key, Start)):
                    found[attempt] = start
        return found

    def history(self) -> History:
        serials = list(self.numbered(self.keys.commits))
        superseded: set[Serial] = set()
        skipped: set[Serial] = set()
        starts = self.starts(after=serials[0].attempt) if serials else {}
        for attempt, start in starts.items():
            earlier = [serial for serial in serials if serial.attempt < attempt]
            superseded.discard(start.base)
            skipped.discard(start.base)
            # A late commit may have had the base pruned just before the start was recorded.
            # That commit is then all there is, until the new attempt stores one.
            if start.base in (NO_CHECKPOINT, *serials) or earlier != serials:
                superseded.update(serial for serial in earlier if serial > start.base)
                skipped.update(superseded & {start.skipped or NO_CHECKPOINT})
        current = [serial for serial in serials if serial not in superseded]
        return History(current, sorted(superseded), sorted(skipped))

    def saves(self, serials: Iterable[Serial]) -> dict[Serial, Manifest]:
        """Those that can be read, in order, without the ones that a later one amends."""
        manifests: list[Manifest] = []
        for serial in serials:
            with suppress(Damaged):
                manifests += filter(None, [self.manifest(serial)])
        return {manifest.serial: manifest for manifest in newest_of_each(manifests)}

    def copies(self) -> dict[Serial, Copy]:
        """By attempt and rank. One that is damaged says nothing."""
        found = {}
        for place, key in self.numbered(self.keys.copies).items():
            with suppress(Damaged):
                if copy := self.read(key, Copy):
                    found[place] = copy
        return found

    def has_started_after(self, attempt: int) -> bool:
        return any(start.attempt > attempt for start in self.numbered(self.keys.starts))

    def manifest(self, serial: Serial) -> Manifest | None:
        return self.read(self.keys.commit(serial), Manifest)

    def part(self, ref: PartRef) -> Part:
        return self.read_blob(ref, Part)

    def contents(self, manifest: Manifest) -> dict[str, Item]:
        items = merge([self.part(ref) for ref in manifest.parts])
        if manifest.resumable and f"{CHECKPOINT}/{manifest.path}" not in items:
            raise Damaged(f"its parts do not hold {manifest.commit.name}")
        return items


def _decode(key: str, data: bytes, kind: type[R]) -> R:
    try:
        return protocol.decode(data, kind)
    except protocol.BadRecord as error:
        with suppress(ValueError, RecursionError):
            if msgspec.json.decode(data, type=Record).format_version > protocol.FORMAT_VERSION:
                raise TooNew(f"{key} needs a newer spot-supervisor") from error
        raise Damaged(f"{key}: {error}") from error
