"""Brings the checkpoint that an attempt is to resume from onto this machine."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from workers.checkpoints import older_saves
from workers.checkpoints.download import apply_metadata, download, places
from workers.checkpoints.formats import WHOLE_TREE
from workers.checkpoints.staging import Folders
from workers.checkpoints.starting_point import StartingPoint, lay_out
from workers.checkpoints.tree import empty, has_room, remove, scan
from workers.storage.checkpoints.errors import Damaged, RestoreFailed
from workers.storage.checkpoints.records import (
    BRANCHED,
    CHECKPOINT,
    NO_CHECKPOINT,
    OUTPUT,
    Item,
    Manifest,
    Pin,
    Serial,
)
from workers.storage.checkpoints.store import CheckpointStore, TooNew
from workers.storage.protocol import CheckpointFormat, Rewind

_LISTINGS = 10


class Fetched(NamedTuple):
    """A verified checkpoint, waiting in the scratch folder."""

    serial: Serial
    manifest: Manifest
    items: dict[str, Item]
    folder: Path
    given: frozenset[str] = frozenset()  # the paths of a starting point, which has no items
    is_chosen: bool = False  # by the user, so whatever came after it is unwanted


class Restorer:
    """Call it from one thread at a time."""

    def __init__(
        self,
        store: CheckpointStore,
        instance: str,
        folders: Folders,
        format: CheckpointFormat = "auto",
        start: StartingPoint | None = None,
    ) -> None:
        self._store = store
        self._format = format
        self._start = start
        self._start_failure: RestoreFailed | None = None
        self._pin_key = store.keys.pin(instance)
        self._folders = folders
        self._fetched: Fetched | None = None
        self._not_worth_prefetching: tuple[Serial | None, Rewind | None] | None = None
        self.left_behind: Mapping[str, Item] = {}  # what an earlier attempt stored from here

    def prefetch(self, stopped: Callable[[], bool], rewind: Rewind | None) -> None:
        newest = max(self._store.numbered(self._store.keys.commits), default=None)
        if (newest, rewind) != self._not_worth_prefetching:
            with suppress(RestoreFailed, OSError):  # reported when an attempt begins
                self.fetch(None, lambda *_: None, stopped, rewind=rewind)
            self._not_worth_prefetching = newest, rewind

    def fetch(
        self,
        ceiling: Serial | None,
        note: Callable[[str, str], None],
        stopped: Callable[[], bool],
        expected: Serial = NO_CHECKPOINT,
        instead: Serial | None = None,
        rewind: Rewind | None = None,
    ) -> Fetched | None:
        """The newest that verifies, up to `ceiling`. Only when there never was one, the starting
        point or None.

        `instead` is taken for the newest, if it is still there.
        """
        if ceiling == NO_CHECKPOINT:
            return self._fetch_start(stopped)
        faults: dict[Serial, str] = {}
        for _ in range(_LISTINGS):
            serials, missing = self._candidates(expected, instead, rewind)
            faults |= {lost: f"{self._store.keys.commit(lost)} is missing" for lost in missing}
            if not serials and not faults:
                return self._fetch_start(stopped)
            for serial in reversed(serials):
                if serial in faults or (ceiling and serial > ceiling):
                    continue
                if fetched := self._try(serial, faults, stopped):
                    if faults:
                        name = fetched.manifest.commit.name
                        note("checkpoint_corrupt", f"Fell back to {name}: {_summary(faults)}")
                    is_chosen = serial == BRANCHED or bool(rewind and serial == rewind.to)
                    return _as_chosen(fetched) if is_chosen else fetched
                if serial not in faults:
                    break  # pruned since the listing, so there is a newer one
            else:
                break
        if rewind and faults.keys() == {rewind.to}:
            raise RestoreFailed(
                f"--at chose {Serial(*rewind.to)}, but {_summary(faults)}; resume at another"
            )
        raise RestoreFailed(f"no stored checkpoint verifies: {_summary(faults)}")

    def install(self, fetched: Fetched | None) -> list[str]:
        """Leave both folders holding this checkpoint, and the seed unless it includes that.

        Returns the later saves that were removed, or the trainer would take the highest step.
        """
        self._clear_folders()
        self._fetched = self._not_worth_prefetching = None
        if fetched:
            for root in (CHECKPOINT, OUTPUT):
                for child in (fetched.folder / root).iterdir():
                    shutil.move(child, self._folders.locate(root))
            apply_metadata(fetched.items, self._folders.locate)
        has_seed = fetched and fetched.serial != NO_CHECKPOINT and self._format in WHOLE_TREE
        if self._folders.seed and not has_seed:
            _lay_under(self._folders.seed, self._folders.checkpoint)
        for leftover in self._folders.scratch.iterdir():
            shutil.rmtree(leftover, ignore_errors=True)  # an abandoned upload may be clearing up
        if not (fetched and fetched.is_chosen and fetched.manifest.commit.step is not None):
            return []
        later = older_saves.later_than(fetched.manifest.path, scan(self._folders.checkpoint))
        for path in later:
            remove(self._folders.checkpoint / path)
        return later

    def _candidates(
        self, expected: Serial, instead: Serial | None, rewind: Rewind | None
    ) -> tuple[list[Serial], list[Serial]]:
        """Those that may be restored, oldest first, and those that should be there and are not."""
        serials, superseded, _ = self._store.history()
        missing = []
        if rewind:
            serials = _after_rewind(rewind, serials, superseded)
            missing = [] if serials else [Serial(*rewind.to)]
            expected = NO_CHECKPOINT if _is_abandoned(expected, rewind) else expected
        # Only a newer commit prunes one, so something else has deleted it.
        if expected > max([NO_CHECKPOINT, *serials]) and expected not in superseded:
            missing.append(expected)
        if instead and instead in (*serials, *superseded):
            serials = [*(serial for serial in serials if serial < instead), instead]
        return serials, missing

    def _fetch_start(self, stopped: Callable[[], bool]) -> Fetched | None:
        if self._start is None:
            return None
        if self._start_failure:  # it has had its retries
            raise self._start_failure
        if not self._fetched or self._fetched.serial != NO_CHECKPOINT:
            try:
                with self._new_folder() as folder:
                    manifest = lay_out(self._start, folder, self._format, stopped)
            except RestoreFailed as error:
                self._start_failure = error
                raise
            given = frozenset(scan(folder))
            self._fetched = Fetched(NO_CHECKPOINT, manifest, {}, folder, given, is_chosen=True)
        return self._fetched

    def _try(
        self, serial: Serial, faults: dict[Serial, str], stopped: Callable[[], bool]
    ) -> Fetched | None:
        name = self._store.keys.commit(serial)
        try:
            if manifest := self._store.manifest(serial):
                name = manifest.commit.name
                self._store.write(self._pin_key, Pin(parts=manifest.parts))
                return self._download(serial, manifest, stopped)
        except TooNew as error:
            raise RestoreFailed(str(error)) from error
        except Damaged as error:
            if self._store.bucket.stat(self._store.keys.commit(serial)):
                faults[serial] = f"{name} is damaged ({error})"
        return None

    def _download(self, serial: Serial, manifest: Manifest, stopped: Callable[[], bool]) -> Fetched:
        if self._fetched and self._fetched.manifest == manifest:
            return self._fetched
        items = self._store.contents(manifest)
        self._make_room(sum(item.size_bytes for item in items.values()))
        before = self._fetched
        nearby = places(self.left_behind, self._folders.locate)
        twins = {}
        if before:
            nearby |= places(before.items, before.folder.joinpath)
            twins = {item.chunks: before.folder / path for path, item in before.items.items()}
        with self._new_folder() as folder:
            download(self._store, items, folder, nearby, twins, stopped)
        if before:
            remove(before.folder)
        self._fetched = Fetched(serial, manifest, items, folder)
        return self._fetched

    @contextmanager
    def _new_folder(self) -> Iterator[Path]:
        """It stays only if it is filled."""
        folder = Path(tempfile.mkdtemp(prefix="fetch-", dir=self._folders.scratch))
        try:
            for root in (CHECKPOINT, OUTPUT):
                (folder / root).mkdir()
            yield folder
        except BaseException:
            remove(folder)
            raise

    def _make_room(self, size_bytes: int) -> None:
        """Older copies only save time, so they go when the disk cannot hold both."""
        if self.left_behind and not has_room(self._folders.scratch, size_bytes):
            self._clear_folders()
        if self._fetched and not has_room(self._folders.scratch, size_bytes):
            remove(self._fetched.folder)
            self._fetched = None

    def _clear_folders(self) -> None:
        self.left_behind = {}
        empty(self._folders.checkpoint)
        empty(self._folders.output)


def _is_abandoned(serial: Serial, rewind: Rewind) -> bool:
    return serial.attempt < rewind.first_attempt and serial > rewind.to


def _after_rewind(rewind: Rewind, current: list[Serial], superseded: list[Serial]) -> list[Serial]:
    """The chosen one and what was stored since. Nothing older may stand in for it."""
    chosen = [serial for serial in current + superseded if serial == rewind.to]
    return chosen + [serial for serial in current if serial.attempt >= rewind.first_attempt]


def _as_chosen(fetched: Fetched) -> Fetched:
    """Going back was deliberate, so steps count from here."""
    manifest = replace(fetched.manifest, peak_step=fetched.manifest.commit.step)
    return fetched._replace(manifest=manifest, is_chosen=True)


def _lay_under(seed: Path, folder: Path) -> None:
    for path, found in scan(seed).items():
        if found.kind == "folder" and not os.path.lexists(folder / path):
            (folder / path).mkdir()
        elif not os.path.lexists(folder / path):
            shutil.copy2(seed / path, folder / path, follow_symlinks=False)


def _summary(faults: dict[Serial, str]) -> str:
    return "; ".join(list(faults.values())[:3]) or "the nodes cannot all read the same one"
