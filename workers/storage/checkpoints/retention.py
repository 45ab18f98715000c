"""Prunes old checkpoints and collects the data that nothing needs. Only the controller does."""

import logging
from collections.abc import Iterable
from contextlib import suppress

from workers.storage import protocol
from workers.storage.bucket import Bucket
from workers.storage.checkpoints.errors import Damaged
from workers.storage.checkpoints.records import (
    MAX_PART_BYTES,
    Copy,
    Manifest,
    PartRef,
    Pin,
    Result,
    Serial,
    newest_of_each,
    series_of,
)
from workers.storage.checkpoints.store import CheckpointStore
from workers.storage.checkpoints.strict_store import StrictStore
from workers.storage.versions import NewerRecord

BRANCH_PIN_S = 6 * 3600  # the daemon that was copying may have died
_SAVES_A_TURN = 4  # a script may follow `step-100` with `epoch-1`, `best` and `last`

log = logging.getLogger(__name__)


class _Garbage(protocol.Record, frozen=True, kw_only=True):
    """When each blob was first found to be unneeded. Its grace runs from then."""

    since: dict[str, float]


def prune(
    bucket: Bucket,
    job: str,
    keep: int,
    live_instances: set[str],
    now: float,
    grace_s: float,
    floor: Serial | None = None,
) -> bool:
    """Keep the `keep` newest checkpoints, the trainer's best, and all from `floor` on. True if a
    later call may find more to collect. Raises BucketError, having deleted nothing that is needed.
    """
    store = StrictStore(bucket, job)
    # An agent pins, then uploads, then commits, then moves its pin on. Reading blobs, pins and
    # commits in this order therefore finds a claim on every listed blob that is in use.
    blobs = {entry.key.removeprefix(store.keys.blobs) for entry in bucket.list(store.keys.blobs)}
    try:
        pins = _live_pins(store, live_instances, now)
        kept = _prune_commits(store, max(keep, 1), floor)
        _prune_attempt_records(store, kept, live_instances)
        results = [store.read(key, Result) for key in store.numbered(store.keys.results).values()]
        roots = {result.part for result in results if result}
        roots.update(copy.part for copy in _prune_copies(store, kept))
        roots.update(*(manifest.parts for manifest in kept))
        spare = blobs - _reachable(store, roots)
    except NewerRecord as error:
        log.warning("the checkpoints of %s are not pruned: %s", job, error)
        return False
    except Damaged:
        return False  # what a damaged record needs is unknown, so all stays until it is pruned
    pinned: set[str] = set()
    for ref in {ref for pin in pins for ref in pin.parts} - roots:
        with suppress(Damaged):  # its reader is finding out the same
            pinned |= _reachable(store, [ref])
    uploads = {pin.upload for pin in pins}
    unneeded = {blob for blob in spare - pinned if blob.partition("/")[0] not in uploads}
    return bool(spare - _collect(store, unneeded, now, grace_s))


def _live_pins(store: CheckpointStore, live_instances: set[str], now: float) -> list[Pin]:
    entries = store.bucket.list(store.keys.pins)
    keys = {entry.key for entry in entries}
    live = set(map(store.keys.pin, live_instances)) | {
        entry.key
        for entry in entries
        if entry.key.startswith(store.keys.branch_pins) and now - entry.modified_at < BRANCH_PIN_S
    }
    store.bucket.delete(keys - live)
    return [pin for key in keys & live if (pin := store.read(key, Pin))]


def _prune_commits(store: CheckpointStore, keep: int, floor: Serial | None) -> list[Manifest]:
    current, superseded, skipped = store.history()
    manifests: dict[Serial, Manifest] = {}
    for serial in current:
        try:
            if manifest := store.manifest(serial):
                manifests[serial] = manifest
        except Damaged:
            continue  # it takes up none of the places
    serials = [manifest.serial for manifest in newest_of_each(manifests.values())]
    kept = {*serials[-keep:], *(s for s in manifests if floor is not None and s >= floor)}
    for serial in superseded:
        # A skipped one takes no other's place, and goes as any checkpoint does.
        is_recent = serial in skipped and sum(newer > serial for newer in serials) < keep
        if (is_recent or serial == floor) and (manifest := store.manifest(serial)):
            manifests[serial] = manifest
            kept.add(serial)
    if serials:
        newest = manifests[serials[-1]]
        kept.update([s for s in serials if manifests[s].commit.name == newest.best][-1:])
        recent = {series_of(manifests[s].path): manifests[s] for s in serials[-_SAVES_A_TURN:]}
        if any(manifest.went_backwards for manifest in recent.values()):
            kept.update(serials)
        # Only a newer commit prunes anything: until then, what looks damaged may be repaired.
        doomed = [s for s in current + superseded if s not in kept and s < serials[-1]]
        store.bucket.delete(map(store.keys.commit, doomed))
    for serial in current + superseded:
        if (not serials or serial > serials[-1]) and (manifest := store.manifest(serial)):
            manifests[serial] = manifest
            kept.add(serial)
    return [manifests[serial] for serial in sorted(kept)]


def _prune_copies(store: CheckpointStore, kept: list[Manifest]) -> list[Copy]:
    """Only the newest attempt's stay, and those only until a later attempt has a checkpoint.

    An attempt's own copy is overwritten by its agent, so deleting it could race with a new one.
    """
    keys = store.numbered(store.keys.copies)
    newest = max([0, *(at.attempt for at in keys), *(m.commit.attempt for m in kept)])
    store.bucket.delete([key for at, key in keys.items() if at.attempt < newest])
    copies = (store.read(key, Copy) for at, key in keys.items() if at.attempt == newest)
    return [copy for copy in copies if copy]


def _prune_attempt_records(
    store: CheckpointStore, kept: list[Manifest], live_instances: set[str]
) -> None:
    starts = store.numbered(store.keys.starts)
    newest = max((start.attempt for start in starts), default=0)
    oldest_needed = min([newest, *(manifest.commit.attempt for manifest in kept)]) if kept else 0
    nodes = store.numbered(store.keys.gangs)
    store.bucket.delete(
        [key for start, key in starts.items() if start.attempt < oldest_needed]
        + [key for node, key in nodes.items() if node.attempt < newest or not live_instances]
    )


def _reachable(store: CheckpointStore, refs: Iterable[PartRef]) -> set[str]:
    blobs = set()
    for ref in refs:
        blobs.add(ref.blob)
        blobs.update(chunk.pack for item in store.part(ref).items for chunk in item.chunks)
    return blobs


def _collect(store: CheckpointStore, unneeded: set[str], now: float, grace_s: float) -> set[str]:
    """Delete the blobs whose grace is over, and return them."""
    bucket, key = store.bucket, store.keys.garbage
    before: dict[str, float] = {}
    data = bucket.get(key, MAX_PART_BYTES)
    with suppress(protocol.BadRecord):  # the grace starts again
        before = protocol.decode(data, _Garbage).since if data else {}
    since = {blob: before.get(blob, now) for blob in unneeded}
    due = {blob for blob, at in since.items() if now - at >= grace_s}
    bucket.delete(store.keys.blobs + blob for blob in sorted(due))
    waiting = {blob: at for blob, at in since.items() if blob not in due}
    if waiting and waiting != before:
        store.write(key, _Garbage(since=waiting))
    elif not waiting and data is not None:
        bucket.delete([key])
    return due
