"""The agent's side of checkpointing: restore before an attempt, store while it runs."""

import threading
from pathlib import Path
from typing import Literal, NamedTuple

from workers.checkpoints import fallback
from workers.checkpoints.follower import Follower
from workers.checkpoints.gang import CANNOT_RESTORE, Gang
from workers.checkpoints.intervals import Intervals
from workers.checkpoints.leader import Leader
from workers.checkpoints.outputs import OutputWatcher
from workers.checkpoints.restore import Fetched, Restorer
from workers.checkpoints.session import Context, Listener, Session
from workers.checkpoints.staging import Folders
from workers.checkpoints.starting_point import StartingPoint
from workers.checkpoints.tree import empty
from workers.checkpoints.upload import Uploader
from workers.checkpoints.watcher import Watcher, some_of
from workers.storage import protocol
from workers.storage.bucket import Bucket
from workers.storage.checkpoints.errors import Abandoned, RestoreFailed
from workers.storage.checkpoints.records import NO_CHECKPOINT, Serial, Start
from workers.storage.checkpoints.store import CheckpointStore

__all__ = ["Abandoned", "Checkpointer", "Folders", "Listener", "RestoreFailed", "Restored"]


class Restored(NamedTuple):
    path: Path | None  # None if nothing in it looks like something to resume from
    commit: protocol.Commit


class Checkpointer:
    """One for each instance. Put the three folders on one file system, so that links work.

    `hurry` and `abandon` never block, and may be called from any thread at any time.
    """

    def __init__(
        self,
        bucket: Bucket,
        job: str,
        instance: str,
        format: protocol.CheckpointFormat,
        folders: Folders,
        listener: Listener,
        intervals: Intervals | None = None,
        start: StartingPoint | None = None,
    ) -> None:
        self._store = CheckpointStore(bucket, job)
        self._instance = instance
        self._format = format
        self._folders = folders._replace(scratch=folders.scratch / "checkpoints")
        self._listener = listener
        self._intervals = intervals or Intervals()
        self._restorer = Restorer(self._store, instance, self._folders, format, start)
        self._restoring = threading.Lock()
        self._stop = threading.Event()
        self._session: Session | None = None
        empty(self._folders.scratch)

    def prefetch(self, rewind: protocol.Rewind | None = None) -> None:
        """Fetch what `begin` would restore, while no attempt runs here. Raises BucketError."""
        with self._restoring:
            stop = self._end_session()
            try:
                self._restorer.prefetch(stop.is_set, rewind)
            except Abandoned:
                return

    def begin(
        self,
        attempt: int,
        rank: int,
        nodes: int,
        expected: tuple[int, int] | None = None,
        after_early_crash: Literal["retry", "resume"] | None = None,
        rewind: protocol.Rewind | None = None,
    ) -> Restored | None:
        """Restore, then watch for saves. In a gang it waits until every node has restored.

        `expected` is a checkpoint known to have been committed.
        Raises RestoreFailed, Abandoned, or BucketError, after which it may be called again.
        """
        with self._restoring:
            stop = self._end_session()
            gang = (
                Gang(self._store, attempt, rank, nodes, self._intervals, stop)
                if nodes > 1
                else None
            )
            try:
                choice = fallback.choose(self._store, attempt, after_early_crash, rewind)
                known = Serial(*expected or NO_CHECKPOINT)
                fetched = self._restore(gang, stop, known, choice.instead, rewind)
                if rank == 0:
                    base = fetched.serial if fetched else NO_CHECKPOINT
                    origin = fetched.manifest.amends if fetched else None
                    start = Start(base=base, origin=origin, skipped=choice.skipped)
                    key = self._store.keys.start(attempt)
                    self._store.bucket.create(key, protocol.encode(start))
                self._session = self._new_session(attempt, rank, gang, fetched, stop)
            except BaseException:
                stop.set()
                raise
        if stop.is_set():
            raise Abandoned
        self._session.start()
        if fetched is None:
            return None
        manifest = fetched.manifest
        if rank == 0 and fetched.serial == choice.instead:
            self._listener.note("checkpoint_suspect", choice.message)
        if rank == 0 and not manifest.resumable and manifest.format != "outputs":
            self._listener.note(
                "nothing_to_resume_from",
                f"CHECKPOINT_DIR is restored, but {manifest.commit.name} and the rest look like "
                "notes, so RESUME_FROM is empty. With `checkpoint.format: file` it names any file",
            )
        path = self._folders.checkpoint / manifest.path if manifest.resumable else None
        return Restored(path, manifest.commit)

    def hurry(self, deadline: float | None) -> None:
        """The attempt is being stopped, and the machine may be gone at `deadline` (Unix time)."""
        if session := self._session:
            session.hurry(deadline)

    def was_idle_since(self, moment: float) -> bool:
        """Whether a look after that monotonic time has found no save under way."""
        return self._session is None or self._session.idle_at >= moment

    def finish(self, clean: bool, deadline: float | None) -> None:
        """Store the last save. The processes are dead; `clean` if they neither crashed nor were
        killed. Raises Abandoned, or BucketError at the deadline, and may then be called again.
        """
        if session := self._session:
            session.finish(clean, deadline)

    def abandon(self) -> None:
        """Store nothing more for this attempt. A blocked `begin` or `finish` raises Abandoned."""
        self._stop.set()

    def store_copy(self) -> None:
        """Copy what no checkpoint holds, after `finish`. Raises Abandoned or BucketError."""
        if session := self._session:
            session.store_last_copy()

    def store_result(self) -> None:
        """The same, at success. Raises Abandoned, or BucketError: call it again."""
        if self._session is None:
            raise Abandoned
        self._session.store_result()

    def _end_session(self) -> threading.Event:
        self._stop.set()
        stop = self._stop = threading.Event()
        if self._session:
            self._restorer.left_behind = self._session.context.uploader.items
            self._session.clear_troubles()
            self._session = None
        return stop

    def _restore(
        self,
        gang: Gang | None,
        stop: threading.Event,
        expected: Serial,
        instead: Serial | None,
        rewind: protocol.Rewind | None,
    ) -> Fetched | None:
        def fetch(ceiling: Serial | None) -> Fetched | None:
            note = self._listener.note
            return self._restorer.fetch(ceiling, note, stop.is_set, expected, instead, rewind)

        if gang is None:
            return fetch(None)
        fetched = None
        failure = RestoreFailed("another node could not verify any stored checkpoint")

        def vote(ceiling: Serial | None) -> Serial:
            nonlocal fetched, failure
            try:
                fetched = fetch(ceiling)
            except RestoreFailed as error:
                failure = error
                return CANNOT_RESTORE
            return fetched.serial if fetched else NO_CHECKPOINT

        if gang.agree(vote) == CANNOT_RESTORE:
            raise failure
        return fetched

    def _new_session(
        self,
        attempt: int,
        rank: int,
        gang: Gang | None,
        fetched: Fetched | None,
        stop: threading.Event,
    ) -> Session:
        store, folders, intervals = self._store, self._folders, self._intervals
        # An agent that was restarted within its attempt must not use a sequence again.
        used = [s.sequence for s in store.numbered(store.keys.commits) if s.attempt == attempt]
        # After the last request, so that a retry need not fetch again.
        later = self._restorer.install(fetched)
        manifest, items = (fetched.manifest, fetched.items) if fetched else (None, {})
        if manifest and later and rank == 0:
            self._listener.note(
                "later_saves_removed",
                f"the job starts from {manifest.commit.name}, so it is not given {some_of(later)}",
            )
        parts, given = (fetched.manifest.parts, fetched.given) if fetched else ((), frozenset())
        uploader = Uploader(store, self._instance, folders, parts, items, given)
        pids = self._listener.pids
        own = manifest if rank == 0 else None  # it describes what the first node saved
        watcher = Watcher(
            folders.checkpoint, self._format, own, pids, intervals, alone=gang is None
        )
        outputs = (
            OutputWatcher(folders.output, pids, intervals) if self._format == "outputs" else None
        )
        context = Context(
            store=store,
            folders=folders,
            listener=self._listener,
            intervals=intervals,
            format=self._format,
            attempt=attempt,
            rank=rank,
            nodes=len(gang.others) + 1 if gang else 1,
            uploader=uploader,
            watcher=watcher,
            outputs=outputs,
            stop=stop,
        )
        if gang and rank > 0:
            return Follower(context, gang)
        return Leader(context, gang, manifest, max(used, default=0))
