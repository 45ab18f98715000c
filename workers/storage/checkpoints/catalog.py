"""The controller's view of what a job has stored."""

from collections.abc import Iterator
from contextlib import suppress
from posixpath import basename
from typing import Literal, NamedTuple

from workers.storage.bucket import Bucket
from workers.storage.checkpoints.errors import Damaged, NothingStored
from workers.storage.checkpoints.export import Items, as_tar, inside, lay_out, verify
from workers.storage.checkpoints.records import (
    CHECKPOINT,
    NO_CHECKPOINT,
    OUTPUT,
    Manifest,
    Result,
    merge,
    readable,
)
from workers.storage.checkpoints.store import CheckpointStore
from workers.storage.protocol import Commit

__all__ = [
    "Damaged",
    "Export",
    "NothingStored",
    "export",
    "find_commit",
    "list_commits",
    "newest_items",
]

What = Literal["checkpoint", "output"]
_NAMED = 3
_LISTED = 10


class Export(NamedTuple):
    tar: Iterator[bytes]  # raises Damaged rather than yield a wrong byte
    commit: Commit | None  # the checkpoint that it was taken from, if any
    warnings: list[str]


def list_commits(bucket: Bucket, job: str) -> list[Commit]:
    """The checkpoints that a restore would consider, oldest first."""
    store = CheckpointStore(bucket, job)
    current, _, skipped = store.history()
    return [manifest.commit for manifest in store.saves(sorted(current + skipped)).values()]


def find_commit(bucket: Bucket, job: str, at: str | None) -> Commit:
    """The one with that id, or the newest of that name, or the newest. Raises NothingStored."""
    return _find(CheckpointStore(bucket, job), job, at).commit


def _find(store: CheckpointStore, job: str, at: str | None) -> Manifest:
    """It never takes another in place of a damaged one."""
    current, superseded, skipped = store.history()
    # An id also finds one that a rewind has abandoned, so that a mistake can be taken back.
    by_id = [serial for serial in current + superseded if str(serial) == at]
    for serial in current[-1:] if at is None else by_id:
        try:
            if manifest := store.manifest(serial):
                return manifest
        except Damaged as error:
            raise NothingStored(
                f"checkpoint {serial} of {job} is damaged ({error}); choose another with --at"
            ) from error
    saves = list(store.saves(sorted(current + skipped)).values())[::-1]
    if not saves:
        raise NothingStored(f"{job} has stored no checkpoint")
    name = at and at.rstrip("/")
    named = [save for save in saves if name in (None, save.commit.name)]
    if named := named or [save for save in saves if basename(save.commit.name) == name]:
        return named[0]
    listed = ", ".join(f"{save.commit.name} ({save.serial})" for save in saves[:_LISTED])
    more = f" and {len(saves) - _LISTED} older" if len(saves) > _LISTED else ""
    raise NothingStored(
        f"{job} has no checkpoint {str(at)[:200]!r}. It has {listed}{more}. Older ones are "
        "pruned; `checkpoint.keep` in the job file says how many stay"
    )


def export(
    bucket: Bucket, job: str, what: What, result_attempt: int | None, at: str | None = None
) -> Export:
    """The newest checkpoint that verifies, or OUTPUT_DIR. Raises NothingStored.

    Outputs are the result of `result_attempt`, or else the newest that were stored. With `at`,
    either is what that checkpoint holds, and nothing that was written after it.
    """
    store = CheckpointStore(bucket, job)
    warnings: list[str] = []
    manifest: Manifest | None
    try:
        if at is not None:
            manifest = _find(store, job, at)
            items = store.contents(manifest)
            items = lay_out(manifest, items, {}) if what == "checkpoint" else inside(items, OUTPUT)
            verify(store, items)
        elif what == "checkpoint":
            items, manifest = _checkpoint(store, warnings)
        else:
            items, manifest = _outputs(store, result_attempt, warnings)
    except Damaged as error:
        raise NothingStored(f"what {job} stored is damaged: {error}") from error
    elsewhere = _beside_the_last_save(store) if what == "output" and at is None else None
    if not items:
        raise _nothing(job, what, elsewhere)
    warnings += [elsewhere] if elsewhere else []
    return Export(as_tar(store, items), manifest.commit if manifest else None, warnings)


def newest_items(bucket: Bucket, job: str, what: What) -> Items:
    """As `export` lays them out, for a reader that verifies as it goes. Raises NothingStored."""
    store = CheckpointStore(bucket, job)
    try:
        if what == "checkpoint":
            manifest = _newest(store)
            later = inside(_copy(store, manifest), CHECKPOINT)
            items = lay_out(manifest, store.contents(manifest) if manifest else {}, later)
        else:
            winner = max((at.attempt for at in store.numbered(store.keys.results)), default=None)
            items, _ = _outputs(store, winner, [])
    except Damaged as error:
        raise NothingStored(f"what {job} stored is damaged: {error}") from error
    if not items:
        raise _nothing(job, what, _beside_the_last_save(store) if what == "output" else None)
    return items


def _nothing(job: str, what: What, hint: str | None) -> NothingStored:
    kind = "checkpoint" if what == "checkpoint" else "outputs"
    return NothingStored("; ".join(filter(None, [f"{job} has stored no {kind}", hint])))


def _checkpoint(store: CheckpointStore, warnings: list[str]) -> tuple[Items, Manifest | None]:
    items, manifest = _newest_that_verifies(store, CHECKPOINT, warnings)
    try:
        later = inside(_copy(store, manifest), CHECKPOINT)
        verify(store, later)
    except Damaged as error:
        later = {}
        warnings.append(f"what was written after the checkpoint is damaged ({error})")
    if later and not manifest:
        warnings.append("there is no checkpoint; this is what CHECKPOINT_DIR held at the end")
    return lay_out(manifest, items, later), manifest


def _outputs(
    store: CheckpointStore, result_attempt: int | None, warnings: list[str]
) -> tuple[Items, Manifest | None]:
    keys = store.numbered(store.keys.results)
    results = [store.read(key, Result) for at, key in keys.items() if at.attempt == result_attempt]
    if parts := [store.part(result.part) for result in results if result]:
        return inside(merge(parts), OUTPUT), None
    try:
        newest = _newest(store)
        if copied := inside(_copy(store, newest, fill_in=True), OUTPUT):
            verify(store, copied)
            return copied, None
    except Damaged as error:
        if store.copies():
            warnings.append(f"the newest copy of the outputs is damaged ({error})")
    items, manifest = _newest_that_verifies(store, OUTPUT, warnings)
    return inside(items, OUTPUT), manifest


def _newest(store: CheckpointStore) -> Manifest | None:
    current = store.history().current
    return store.manifest(current[-1]) if current else None


def _copy(store: CheckpointStore, manifest: Manifest | None, fill_in: bool = False) -> Items:
    """What the nodes have copied since that checkpoint.

    A node that had nothing new made no copy. With `fill_in`, the checkpoint stands in for it.
    """
    serial = manifest.serial if manifest else NO_CHECKPOINT
    copies = store.copies()
    attempt = max((place.attempt for place in copies), default=0)
    newer = [c for place, c in copies.items() if place.attempt == attempt and c.after >= serial]
    items = merge([store.part(copy.part) for copy in newer])
    if manifest and fill_in and newer and len(newer) < newer[0].nodes:
        return store.contents(manifest) | items
    return items


def _newest_that_verifies(
    store: CheckpointStore, root: str, warnings: list[str]
) -> tuple[Items, Manifest | None]:
    current, _, skipped = store.history()
    faults: dict[str, Damaged] = {}
    for serial in reversed(current):
        name = f"checkpoint {serial}"
        try:
            if manifest := store.manifest(serial):
                name = f"{manifest.commit.name} ({serial})"
                items = store.contents(manifest)
                # A stream cannot be taken back, so the choice is made on a first reading.
                verify(store, inside(items, root))
                reasons = [f"{newer} is damaged: {error}" for newer, error in faults.items()]
                reasons += [f"the job crashed on {s} and skipped it" for s in skipped if s > serial]
                warnings += [f"this is from {name}, because {why}" for why in reasons[:_NAMED]]
                return items, manifest
        except Damaged as error:
            faults[name] = error
    if faults:
        raise next(iter(faults.values()))
    return {}, None


def _beside_the_last_save(store: CheckpointStore) -> str | None:
    """A final model is often saved beside the checkpoints, where plain `pull` does not look."""
    with suppress(Damaged):
        manifest = _newest(store)
        files = inside(_copy(store, manifest), CHECKPOINT)
        items = inside(store.contents(manifest), CHECKPOINT) if manifest else {}
        if manifest and (saved := inside(items, manifest.path)):
            saved_at_ns = max(item.mtime_ns for item in saved.values())
            files |= {p: i for p, i in items.items() if "/" not in p and i.mtime_ns >= saved_at_ns}
        largest = sorted((p for p in files if files[p].chunks), key=lambda p: -files[p].size_bytes)
        if largest:
            return (
                f"after its last save the job wrote {readable(', '.join(largest[:_NAMED]))} in "
                "CHECKPOINT_DIR, which `pull --checkpoint` has"
            )
    return None
