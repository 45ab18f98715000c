"""Stores a snapshot, building on the chunks of the checkpoint before it."""

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from workers.checkpoints.packing import Chunks, Packer, Span
from workers.checkpoints.staging import Folders, Snapshot, Source
from workers.checkpoints.tree import Stat, is_under, stat_of
from workers.storage.bucket import BucketError
from workers.storage.checkpoints.errors import Abandoned, Spoiled
from workers.storage.checkpoints.records import (
    OUTPUT,
    Chunk,
    Item,
    Part,
    PartRef,
    Pin,
    quoted,
    readable,
)
from workers.storage.checkpoints.store import CheckpointStore

_LIVE_TRIES = 3
_MOST_WASTE = 1.5  # the packs that a checkpoint needs, against the bytes that it needs of them


class _Stored(NamedTuple):
    """A checkpoint or a copy, and how the files looked from which it was read."""

    parts: tuple[PartRef, ...] = ()
    items: Mapping[str, Item] = {}
    tree: Mapping[str, Stat] = {}


class Uploader:
    """One instance's uploads in one attempt. Call `store` from one thread at a time."""

    def __init__(
        self,
        store: CheckpointStore,
        instance: str,
        folders: Folders,
        parts: Sequence[PartRef],
        items: Mapping[str, Item],
        given: Container[str] = (),
    ) -> None:
        """`parts` are pinned already, and `items` are what was just restored from them.

        `given` are paths that every node starts with too, but that no checkpoint holds yet.
        """
        self._store = store
        self._pin_key = store.keys.pin(instance)
        self._folders = folders
        tree = folders.scan()
        restored = {path: at for path, at in tree.items() if path in items}
        self._inherited = restored | {path: at for path, at in tree.items() if path in given}
        self._packer = Packer(store)
        self._started_at = 0.0
        self._pack_bytes: dict[str, int] = {}
        self._damaged: set[str] = set()
        self._build_on(_Stored(tuple(parts), items, restored), _Stored())
        self.confirm_outputs()

    @property
    def items(self) -> Mapping[str, Item]:
        """Of the newest checkpoint."""
        return self._checkpoint.items

    def store(
        self,
        snapshot: Snapshot,
        stopped: Callable[[], bool],
        hurried: bool = False,
        is_copy: bool = False,
    ) -> tuple[PartRef, Part]:
        """After a BucketError, calling it again sends only what is still missing."""
        self._packer.done_bytes, self._started_at = 0, time.monotonic()
        if stopped():
            raise Abandoned  # before it can overwrite the pin of a later attempt
        self._pin(check_packs=not hurried)
        try:
            chunks = self._send_snapshot(snapshot, stopped)
            if not hurried and not is_copy:
                self._repack(snapshot, chunks, stopped)
        except Spoiled:
            self._build_on(self._checkpoint, self._copy)  # lets go of what was sent
            raise
        items = self._carried(snapshot) | {
            path: self._item(path, found, chunks.get(path, ()))
            for path, found in snapshot.tree.items()
        }
        part = Part(items=tuple(items.values()))
        ref = self._packer.send_record(part)
        if self._store.bucket.stat(self._pin_key) is None:
            raise BucketError("this instance was taken for dead, so its upload may be incomplete")
        tree = {path: at for path, at in snapshot.tree.items() if path not in snapshot.volatile}
        stored = _Stored((ref,), items, tree)
        self._build_on(*((self._checkpoint, stored) if is_copy else (stored, _Stored())))
        return ref, part

    def pace(self) -> tuple[int, float]:
        """The bytes that the current upload has dealt with, and how long that took."""
        return self._packer.done_bytes, time.monotonic() - self._started_at

    def have_outputs_changed(self) -> bool:
        """Since they were last stored, with a checkpoint or as a copy."""
        return self._folders.scan_outputs() != self._outputs

    def confirm_outputs(self) -> None:
        """What `store` last sent is now named by a record."""
        tree = (self._copy if self._copy.parts else self._checkpoint).tree
        self._outputs = {path: found for path, found in tree.items() if path.startswith(OUTPUT)}

    def distrust(self, pack: str) -> None:
        """No later upload relies on it."""
        self._damaged.add(pack)

    def _build_on(self, checkpoint: _Stored, copy: _Stored) -> None:
        self._checkpoint, self._copy = checkpoint, copy
        items = (*copy.items.values(), *checkpoint.items.values())
        self._packer.build_on(chunk for item in items for chunk in item.chunks)
        self._before = {**checkpoint.items, **copy.items}
        earlier = {path: at for path, at in checkpoint.tree.items() if path not in copy.items}
        self.stored = earlier | dict(copy.tree)

    def _pin(self, check_packs: bool) -> None:
        bucket, keys = self._store.bucket, self._store.keys
        # The controller drops the pin of an instance that it takes for dead, and then its data.
        if self._packer.known and bucket.stat(self._pin_key) is None:
            self._build_on(_Stored(), _Stored())
        parts = self._checkpoint.parts + self._copy.parts
        self._store.write(self._pin_key, Pin(parts=parts, upload=self._packer.upload))
        self._packer.forget(self._damaged)
        if self._packer.known and check_packs:
            # Otherwise one pack lost, to a lifecycle rule say, would break every later checkpoint.
            listed = bucket.list(keys.blobs)
            self._pack_bytes = {e.key.removeprefix(keys.blobs): e.size_bytes for e in listed}
            self._packer.known = {
                digest: chunk
                for digest, chunk in self._packer.known.items()
                if self._pack_bytes.get(chunk.pack, 0) >= chunk.offset + chunk.size_bytes
            }

    def _send_snapshot(self, snapshot: Snapshot, stopped: Callable[[], bool]) -> dict[str, Chunks]:
        chunks, unread = {}, {}
        for path, source in snapshot.sources.items():
            before = self._before.get(path)
            same = self.stored.get(path) == snapshot.tree[path] and path not in snapshot.volatile
            if (
                before
                and same
                and all(chunk.digest in self._packer.known for chunk in before.chunks)
            ):
                chunks[path] = tuple(self._packer.known[chunk.digest] for chunk in before.chunks)
            else:
                unread[path] = source
        chunks |= self._packer.send(unread, stopped)
        changed = [path for path, (at, expected) in unread.items() if stat_of(at) != expected]
        if torn := [path for path in changed if path not in snapshot.live]:
            raise Spoiled(f"{readable(torn[0].partition('/')[2])} changed during the upload")
        for path in changed:
            self._settle(snapshot, path, chunks, stopped)
        return chunks

    def _settle(
        self, snapshot: Snapshot, path: str, chunks: dict[str, Chunks], stopped: Callable[[], bool]
    ) -> None:
        """A live file that changed as it was read is read again, unless it only grows."""
        source = snapshot.sources[path]
        for _ in range(_LIVE_TRIES):
            now = stat_of(source.path)
            if now is None or now.kind != "file":
                del snapshot.tree[path], snapshot.sources[path], chunks[path]
                return
            has_grown = path in snapshot.growing and now.size_bytes > source.expected.size_bytes
            if now == source.expected or has_grown:
                return
            source = snapshot.sources[path] = Source(source.path, now)
            snapshot.tree[path] = now
            chunks |= self._packer.send({path: source}, stopped)

    def _carried(self, snapshot: Snapshot) -> dict[str, Item]:
        return {
            path: item
            for path, item in (self.items.items() if snapshot.carried else ())
            if is_under(path, snapshot.carried)
        }

    def _repack(
        self, snapshot: Snapshot, chunks: dict[str, Chunks], stopped: Callable[[], bool]
    ) -> None:
        """Sends again the few chunks that alone keep a whole pack from being collected."""
        sparse = _sparse_packs(itertools.chain(*chunks.values()), self._pack_bytes)
        spans = {}
        for path, own in chunks.items() if sparse else ():
            starts = itertools.accumulate((chunk.size_bytes for chunk in own), initial=0)
            for chunk, start in zip(own, starts, strict=False):
                if chunk.pack in sparse:
                    spans[chunk.digest] = Span(path, start, chunk.size_bytes)
        self._packer.forget(sparse)
        self._packer.send_spans(spans.values(), snapshot.sources, stopped)
        # A chunk whose file has changed since is not found again, and stays where it is.
        for path, own in chunks.items() if sparse else ():
            chunks[path] = tuple(self._packer.known.get(chunk.digest, chunk) for chunk in own)

    def _item(self, path: str, found: Stat, chunks: Chunks) -> Item:
        target = found.target
        root = self._folders.locate(path.partition("/")[0])
        if target.startswith(f"{root}/"):  # the folder may be elsewhere on the next machine
            target = os.path.relpath(target, self._folders.locate(path).parent)
        return Item(
            quoted_path=quoted(path),
            kind=found.kind,
            mode=found.mode,
            mtime_ns=found.mtime_ns,
            chunks=chunks,
            quoted_target=quoted(target),
            inherited=self._inherited.get(path) == found,
        )


def _sparse_packs(chunks: Iterable[Chunk], pack_bytes: Mapping[str, int]) -> set[str]:
    """The emptiest packs, as many as have to go for the rest to be worth their size."""
    needed: Counter[str] = Counter()
    for chunk in set(chunks):
        needed[chunk.pack] += chunk.size_bytes
    waste = {pack: max(pack_bytes.get(pack, 0) - used, 0) for pack, used in needed.items()}
    excess_bytes = sum(waste.values()) - (_MOST_WASTE - 1) * needed.total()
    sparse = set()
    for pack in sorted(waste, key=lambda pack: waste[pack] / needed[pack], reverse=True):
        if excess_bytes <= 0:
            break
        sparse.add(pack)
        excess_bytes -= waste[pack]
    return sparse
