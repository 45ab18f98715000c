"""A model agent's checkpoints: a few bytes each, in the real layout, chosen by the real code."""

from workers.checkpoints.restore import Fetched, Restorer
from workers.storage import protocol
from workers.storage.checkpoints import records
from workers.storage.checkpoints.store import CheckpointStore

SAVE = "save"
FROZEN = f"{records.CHECKPOINT}/{SAVE}/frozen"  # never changes, so later checkpoints reuse its data
STATE = f"{records.CHECKPOINT}/{SAVE}/state"
FOLDER = records.Item(
    quoted_path=f"{records.CHECKPOINT}/{SAVE}", kind="folder", mode=0o700, mtime_ns=0
)


class MemoryRestorer(Restorer):
    """Verifies every byte, and keeps none on a disk."""

    def _download(self, serial, manifest, stopped):
        items = self._store.contents(manifest)
        for path in (FROZEN, STATE):
            for pieces in self._store.chunks(items[path].chunks):
                b"".join(pieces)
        return Fetched(serial, manifest, items, None)


def restore(bucket, job, instance, rewind=None):
    """Raises RestoreFailed."""
    restorer = MemoryRestorer(CheckpointStore(bucket, job), instance, None)
    return restorer.fetch(None, lambda *_: None, lambda: False, rewind=rewind)


class Uploader:
    """Pins, then uploads, then commits, then moves its pin on, as the real one does."""

    def __init__(self, store, instance, upload, restored):
        self._store, self._instance, self._upload = store, instance, upload
        self._parts = restored.manifest.parts if restored else ()
        self._frozen = restored.items[FROZEN] if restored else None
        self._count = 0

    def store(self, done_s):
        self._count += 1
        upload = f"{self._upload:08x}{self._count:08x}"
        self._store.write(
            self._store.keys.pin(self._instance), records.Pin(parts=self._parts, upload=upload)
        )
        frozen = self._frozen or self._file(FROZEN, f"{upload}/0", b"weights")
        state = self._file(STATE, f"{upload}/1", str(done_s).encode())
        data = protocol.encode(records.Part(items=(FOLDER, frozen, state)))
        self._store.bucket.put(f"{self._store.keys.blobs}{upload}/2", data)
        return records.PartRef(blob=f"{upload}/2", digest=records.digest_of(data)), frozen

    def commit(self, stored, commit):
        part, self._frozen = stored
        self._parts = (part,)
        manifest = records.Manifest(commit=commit, quoted_path=SAVE, format="marker", parts=(part,))
        key = self._store.keys.commit(records.Serial(commit.attempt, commit.sequence))
        self._store.bucket.create(key, protocol.encode(manifest))

    def _file(self, path, blob, data):
        self._store.bucket.put(self._store.keys.blobs + blob, data)
        chunk = records.Chunk(records.digest_of(data), len(data), blob, 0)
        return records.Item(quoted_path=path, kind="file", mode=0o600, mtime_ns=0, chunks=(chunk,))
