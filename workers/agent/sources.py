"""Fetches what a job names outside its own code: its mounts, and what it starts from."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from workers.agent.fetching import (
    BucketMount,
    Destination,
    SetupFailed,
    blaming,
    fetch_archived_mount,
    move_over,
)
from workers.checkpoints.download import apply_metadata, download
from workers.checkpoints.starting_point import StartingPoint
from workers.storage.bucket import Bucket, BucketError
from workers.storage.checkpoints import catalog
from workers.storage.checkpoints.errors import Abandoned, Damaged, NothingStored, RestoreFailed
from workers.storage.checkpoints.export import Items
from workers.storage.checkpoints.records import digest_of
from workers.storage.checkpoints.store import CheckpointStore
from workers.storage.protocol import Mount, Task, task_key

# Between tries of a mount's source or a registry: a little over three minutes in all, by default.
RETRY_PAUSES_IN_HEARTBEATS = (0.2, 1, 3, 6, 10)
_PAUSE_TICK_S = 0.05

Stopped = Callable[[], bool]


class Sources:
    def __init__(
        self,
        task: Task,
        bucket: Bucket,
        bucket_options: dict[str, str],
        note: Callable[[str, str], None],
    ) -> None:
        self._task = task
        self._bucket = bucket
        self._bucket_options = bucket_options
        self._note = note

    def starting_point(self) -> StartingPoint | None:
        mount = self._task.start_from
        return StartingPoint(mount.path, partial(self._fetch_start, mount)) if mount else None

    def fetch_url(self, url: str, to: Destination, named_by: str, stopped: Stopped) -> None:
        same_cloud = url.partition("://")[0] == self._bucket.url.partition("://")[0]
        source = BucketMount(url, to, self._bucket_options if same_cloud else {}, named_by)
        self.try_a_few_times(source.fetch, BucketError, stopped)

    def try_a_few_times(
        self, work: Callable[[], None], failure: type[Exception], stopped: Stopped
    ) -> None:
        """A source that keeps failing while our own bucket answers is the job's to put right."""
        pauses = list(RETRY_PAUSES_IN_HEARTBEATS)
        while True:
            try:
                return work()
            except failure as error:
                self._note("setup_retry", str(error))
                try:
                    self._bucket.stat(task_key(self._task.job))
                except BucketError:
                    pauses = list(RETRY_PAUSES_IN_HEARTBEATS)
                if not pauses:
                    raise SetupFailed(str(error)) from error
            until = time.monotonic() + pauses.pop(0) * self._task.heartbeat_s
            while not stopped() and time.monotonic() < until:
                time.sleep(_PAUSE_TICK_S)
            if stopped():
                raise Abandoned

    def _fetch_start(self, mount: Mount, path: Path, stopped: Stopped) -> None:
        to = Destination(path, may_replace=True)
        try:
            if mount.archive:
                fetch = partial(fetch_archived_mount, self._bucket, mount.archive, to, path.parent)
                self.try_a_few_times(fetch, BucketError, stopped)
            elif mount.url:
                self.fetch_url(mount.url, to, "--from", stopped)
        except SetupFailed as error:
            raise RestoreFailed(f"cannot start from {mount.path}: {error}") from error


class JobMount:
    """What another job has stored, laid out as `pull` gives it. Raises SetupFailed, BucketError."""

    def __init__(self, bucket: Bucket, job: str, part: catalog.What) -> None:
        self._url = f"job://{job}/{part}"
        self._store = CheckpointStore(bucket, job)
        try:
            self._items: Items = catalog.newest_items(bucket, job, part)
        except NothingStored as error:
            raise SetupFailed(f"cannot mount {self._url}: {error}") from error

    @property
    def fingerprint(self) -> str:
        """Of its content, which changes when that job is resumed."""
        content = [
            (item.quoted_path, item.kind, item.quoted_target, [c.digest for c in item.chunks])
            for item in self._items.values()
        ]
        return digest_of(msgspec.json.encode(content)).hex()

    def fetch(self, to: Destination, scratch: Path, stopped: Stopped) -> None:
        # A folder that was stored as read-only could not be moved into place.
        items = {
            path: replace(item, mode=item.mode | 0o700) if item.kind == "folder" else item
            for path, item in self._items.items()
        }
        with (
            blaming(f"copy {self._url} to {to.path}"),
            tempfile.TemporaryDirectory(dir=scratch) as temp,
        ):
            folder = Path(temp, "content")
            try:
                download(self._store, items, folder, {}, {}, stopped)
            except Damaged as error:
                raise SetupFailed(f"cannot mount {self._url}: it is damaged: {error}") from error
            apply_metadata(items, folder.joinpath)
            move_over(folder, to.path, to.may_replace)
