"""Takes a fresh machine as far as the end of the job's `setup`."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from workers.agent.attempt import LOG_LIMIT_S, SETTLE_S, STOPPING_TICK_S, was_disturbed
from workers.agent.caching import Cache
from workers.agent.command import Command, describe_failure
from workers.agent.fetching import (
    Destination,
    SetupFailed,
    fetch_archive,
    fetch_archived_mount,
    mount_path,
    place_mount,
)
from workers.agent.job import Job
from workers.agent.runners import RegistryError
from workers.agent.sources import JobMount
from workers.agent.watch import Check, Watch
from workers.agent.workspace import recreate
from workers.checkpoints.parallel import for_each
from workers.storage.bucket import BucketError
from workers.storage.checkpoints.errors import Abandoned
from workers.storage.logs import setup_stream
from workers.storage.protocol import Mount, Startup

PREPARE_LIMIT_S = 6 * 3600  # a hung setup must not keep a machine for ever


class Spoiled(Exception):
    """`setup` failed on the cache, and again on what that left behind: it needs a new machine."""


class Preparation:
    """`run` raises SetupFailed, Spoiled, and whatever `check` raises."""

    def __init__(self, job: Job, watch: Watch, check: Check) -> None:
        self._job = job
        self._watch = watch
        self._check_outside = check
        self._give_up_at = time.monotonic() + PREPARE_LIMIT_S
        self._is_over = threading.Event()
        self._staging = job.workspace.scratch / "mounts"
        self._job_mounts: dict[Mount, JobMount] = {}
        self._took_s: dict[str, float] = {}
        self._cache = Cache(job, job.task.cache) if job.task.cache else None

    def run(self) -> Startup:
        cache, began_at = self._cache, time.time()
        # `setup` has no use for the checkpoint, so that goes on arriving while it runs.
        checkpoint = self._start("checkpoint", self._fetch_checkpoint)
        try:
            failure = self._set_up(cache)
            if cache and cache.is_placed:
                if problem := failure or self._watch.call(cache.find_gap, self._check):
                    failure = self._start_over(cache, problem)
            elif cache and failure:
                self._watch.call(cache.trust, self._check)
            if failure:
                raise SetupFailed(failure)
            self._await([checkpoint])
        finally:
            self._is_over.set()
        took_s = {name: round(duration_s, 3) for name, duration_s in self._took_s.items()}
        return Startup(
            began_at=began_at,
            fetch_s=took_s.pop("fetch"),
            setup_s=took_s.pop("setup"),
            fetches_s=took_s,
            cache_bytes=cache.restored_bytes if cache else 0,
        )

    def keep_cache(self) -> None:
        """Once the machine has proved fit and `setup` has no reboot ahead: a cache is for good."""
        if self._cache:
            # At a notice the network is the last checkpoint's.
            keep = partial(self._cache.keep, lambda: self._watch.deadline is not None)
            self._watch.call(keep, self._check_outside)

    def _check(self) -> None:
        self._check_outside()
        if time.monotonic() > self._give_up_at:
            raise SetupFailed(f"setting up took more than {PREPARE_LIMIT_S // 3600} hours")

    def _set_up(self, cache: Cache | None) -> str | None:
        """From an empty workdir. Returns how `setup` failed, if it did."""
        with self._timing("fetch"):
            self._await(list(self._start_fetches(cache)))
            self._watch.call(partial(self._assemble, cache), self._check)
        with self._timing("setup"):
            return self._run_setup(script) if (script := self._job.task.setup) else None

    def _start_over(self, cache: Cache, problem: str) -> str | None:
        reason = f"with it {problem}".partition("\n")[0]
        self._watch.call(partial(cache.give_up, reason), self._check)
        failure = self._set_up(None)
        # Outside the workdir the first try's files remain, and a second `git clone` fails on them.
        if failure and self._watch.call(cache.suspect, self._check):
            raise Spoiled("`setup` failed on the cache; a new machine will set up without it")
        return failure

    def _start_fetches(self, cache: Cache | None) -> Iterator[Future[None]]:
        job, task = self._job, self._job.task
        code = self._start("code", partial(self._watch.persist, self._fetch_code, self._sleep))
        yield code
        image = partial(self._try_a_few_times, job.runner.fetch, RegistryError)
        yield self._start("image", image) if task.container else self._watch.beside(image)
        self._await([self._watch.beside(self._find_job_mounts)])  # the cache's key needs them
        if task.mounts:
            yield self._start("mounts", self._fetch_mounts)
        if cache:
            yield self._start("cache", partial(self._fetch_cache, cache, code))

    def _assemble(self, cache: Cache | None) -> None:
        """The code, then each mount, then the cache: a later one is laid over the earlier."""
        for mount in self._job.task.mounts:
            if staged := self._staged(mount):
                place_mount(staged, mount, self._destination(mount))
        if cache:
            cache.place()
        self._job.runner.prepare()
        recreate(self._staging)
        recreate(self._job.workspace.downloads)

    def _start(self, name: str, work: Callable[[], None]) -> Future[None]:
        return self._watch.beside(self._timing(name)(work))

    def _await(self, futures: Collection[Future[None]]) -> None:
        """Raises the first failure at once."""

        def are_done() -> bool:
            done = [future for future in futures if future.done()]
            for future in done:
                future.result()
            return len(done) == len(futures)

        self._watch.until(are_done, self._check)

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        started_at = time.monotonic()
        yield
        self._took_s[name] = self._took_s.get(name, 0) + time.monotonic() - started_at

    def _fetch_code(self) -> None:
        job, workspace = self._job, self._job.workspace
        recreate(workspace.workdir)  # an agent that restarted may have left half a setup here
        if job.task.workdir_archive:
            archive = job.task.workdir_archive
            fetch_archive(job.bucket, archive, workspace.workdir, workspace.downloads)

    def _fetch_checkpoint(self) -> None:
        with suppress(BucketError, OSError):  # it is asked for again after `setup`
            self._job.checkpointer.prefetch(self._watch.control.rewind)

    def _fetch_cache(self, cache: Cache, code: Future[None]) -> None:
        if self._job.task.array_index is not None:
            code.result()  # which members share a cache depends on what their scripts read
        mounted = [mount.fingerprint for mount in self._job_mounts.values()]
        try:
            self._try_a_few_times(partial(cache.fetch, self._is_over.is_set, mounted), BucketError)
        except SetupFailed as error:
            cache.give_up(str(error))

    def _find_job_mounts(self) -> None:
        for mount in self._job.task.mounts:
            if mount.job:
                find = partial(JobMount, self._job.bucket, mount.job, mount.part)
                self._job_mounts[mount] = self._watch.persist(find, self._sleep)

    def _fetch_mounts(self) -> None:
        recreate(self._staging)
        for_each(self._job.task.mounts, self._fetch_mount, self._is_over.is_set)

    def _fetch_mount(self, mount: Mount) -> None:
        bucket, workspace = self._job.bucket, self._job.workspace
        staged = self._staged(mount)
        to = Destination(staged, may_replace=True) if staged else self._destination(mount)
        if mount.archive:
            fetch = partial(fetch_archived_mount, bucket, mount.archive, to, workspace.downloads)
            self._watch.persist(fetch, self._sleep)
        elif mount.url:
            self._job.sources.fetch_url(mount.url, to, "file_mounts", self._is_over.is_set)
        elif mount.job:
            fetch = partial(
                self._job_mounts[mount].fetch, to, workspace.downloads, self._is_over.is_set
            )
            self._watch.persist(fetch, self._sleep)

    def _staged(self, mount: Mount) -> Path | None:
        """Where a mount waits for its turn, if it lies over the code or over another mount."""
        mounts, workdir = self._job.task.mounts, self._job.workspace.workdir
        path = mount_path(mount, workdir)
        others = [workdir, *(mount_path(other, workdir) for other in mounts if other != mount)]
        if any(path.is_relative_to(other) or other.is_relative_to(path) for other in others):
            return self._staging / str(mounts.index(mount))
        return None

    def _destination(self, mount: Mount) -> Destination:
        workspace = self._job.workspace
        path = mount_path(mount, workspace.workdir)
        return Destination(path, may_replace=workspace.is_ours(path))

    def _try_a_few_times(self, work: Callable[[], None], failure: type[Exception]) -> None:
        self._job.sources.try_a_few_times(work, failure, self._is_over.is_set)

    def _sleep(self, duration_s: float) -> None:
        if self._is_over.wait(duration_s):
            raise Abandoned

    def _run_setup(self, script: str) -> str | None:
        """How it failed, if it did."""
        job = self._job
        log = job.open_log(setup_stream(job.boot.instance))
        command = Command(job.setup_launch(script), log, self._watch.ring)
        try:
            self._watch.until(lambda: command.code is not None, self._check)
            if command.code and was_disturbed(command.code, self._watch, self._check):
                self._watch.pause(PREPARE_LIMIT_S, self._check)  # the check is about to end this
        except BaseException:
            command.kill()
            log.close()
            log.stored.wait(1)
            raise
        # What a successful setup leaves running, such as a FUSE mount or a server, stays.
        if command.code:
            command.kill()
        command.drain(SETTLE_S)
        log.close()
        self._watch.until(log.stored.is_set, self._check, LOG_LIMIT_S, STOPPING_TICK_S)
        if not command.code:
            return None
        return describe_failure("setup", command.code, log.tail(), log.exception())
