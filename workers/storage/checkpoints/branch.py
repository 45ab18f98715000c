"""Gives a new job a copy of another's checkpoint, without the data leaving the bucket."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError
from workers.storage.checkpoints.errors import Damaged, NothingStored
from workers.storage.checkpoints.records import (
    BRANCHED,
    OUTPUT,
    Manifest,
    Part,
    PartRef,
    Pin,
    Serial,
    digest_of,
)
from workers.storage.checkpoints.store import CheckpointStore
from workers.storage.protocol import Commit

Map = Callable[[Callable[[str], bool], list[str]], Iterable[bool]]


def branch(bucket: Bucket, parent: str, child: str, commit: Commit, map: Map = map) -> Commit:
    """Returns the child's first checkpoint, which needs nothing of the parent's.

    Raises NothingStored, and leaves nothing, if that checkpoint is gone or damaged. After a
    BucketError, a repeat copies only what is missing. After success, it returns the same.
    """
    source, target = CheckpointStore(bucket, parent), CheckpointStore(bucket, child)
    if done := target.manifest(BRANCHED):
        return done.commit
    serial, pin_key = Serial(commit.attempt, commit.sequence), source.keys.branch_pin(child)
    try:
        manifest = source.manifest(serial)
        if manifest is None:
            raise Damaged("it has been pruned or removed")
        source.write(pin_key, Pin(parts=manifest.parts))
        part = _without_outputs(source, manifest)
        _copy_packs(source, target, part, map)
    except Damaged as error:
        if done := target.manifest(BRANCHED):  # by a repeat that ran beside this call
            return done.commit
        bucket.delete([entry.key for entry in bucket.list(target.blobs)])
        raise NothingStored(
            f"cannot copy {commit.name} ({serial}) of {parent}: {error}. Choose another with "
            "--at; `checkpoint.keep` in the job file says how many stay"
        ) from error
    finally:
        with suppress(BucketError):  # it runs out by itself
            bucket.delete([pin_key])
    first = _as_first(manifest, _store_part(target, part))
    bucket.create(target.keys.commit(BRANCHED), protocol.encode(first))
    return (target.manifest(BRANCHED) or first).commit


def _without_outputs(source: CheckpointStore, manifest: Manifest) -> Part:
    """One part for all nodes, as the child may have another number of them."""
    return Part(
        items=tuple(
            replace(item, inherited=False)
            for path, item in source.contents(manifest).items()
            if manifest.format == "outputs" or not path.startswith(f"{OUTPUT}/")
        )
    )


def _copy_packs(source: CheckpointStore, target: CheckpointStore, part: Part, map: Map) -> None:
    """Each keeps its name, which is random. The restore verifies their bytes."""
    bucket = source.bucket
    needed_bytes: dict[str, int] = {}
    for chunk in (chunk for item in part.items for chunk in item.chunks):
        end = chunk.offset + chunk.size_bytes
        needed_bytes[chunk.pack] = max(end, needed_bytes.get(chunk.pack, 0))

    def lacking() -> list[str]:
        sizes = {entry.key: entry.size_bytes for entry in bucket.list(target.blobs)}
        return [
            pack for pack, end in needed_bytes.items() if sizes.get(target.blobs + pack, 0) < end
        ]

    list(map(lambda pack: bucket.copy(source.blobs + pack, target.blobs + pack), lacking()))
    if packs := lacking():
        raise Damaged(f"{source.blobs}{packs[0]} is missing or cut short")


def _store_part(target: CheckpointStore, part: Part) -> PartRef:
    data = protocol.encode(part)
    digest = digest_of(data)
    ref = PartRef(blob=f"{digest.hex()[:16]}/0", digest=digest)  # a repeat gives the same name
    target.bucket.put(target.blobs + ref.blob, data)
    return ref


def _as_first(manifest: Manifest, part: PartRef) -> Manifest:
    attempt, sequence = BRANCHED
    commit = replace(manifest.commit, attempt=attempt, sequence=sequence, progress=None)
    return replace(manifest, commit=commit, parts=(part,), amends=None, peak_step=commit.step)
