"""The job's cache on this machine. Whatever goes wrong with it costs only time."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from workers.agent.fetching import mount_path
from workers.agent.job import Job
from workers.cache import restoring, storing
from workers.cache.folders import Folder, Placement, locate
from workers.cache.key import cache_key
from workers.cache.snapshot import Snapshot
from workers.cache.store import CacheStore
from workers.checkpoints.tree import remove
from workers.storage.bucket import BucketError
from workers.storage.checkpoints.errors import Abandoned, Damaged
from workers.storage.protocol import Caching

LEASE_IN_HEARTBEATS = 6

log = logging.getLogger(__name__)


class Cache:
    """Make it before any mount is fetched. Then `fetch`, `place`, run `setup`, and `keep`."""

    def __init__(self, job: Job, caching: Caching) -> None:
        self._job = job
        self._caching = caching
        workspace = job.workspace
        self._mounts = [mount_path(mount, workspace.workdir) for mount in job.task.mounts]
        self._folders = dict(self._locate_all())
        self._scratch = workspace.scratch / "cache"
        self._placement = Placement(self._scratch / "displaced")
        shared, home = workspace.shared, os.path.expanduser("~").rstrip("/")
        # On a machine with local NVMe, ~/.cache is a link, which Poetry's environments resolve.
        resolved = os.path.realpath(shared), os.path.realpath(f"{home}/.cache")
        self._anchors = tuple(filter(None, (str(shared), *resolved, home)))
        self._store: CacheStore | None = None
        self._generation = 0  # that it found, and replaces if it cannot use it
        self._fetched: restoring.Fetched | None = None
        self._is_avoided = False
        self._may_write = not job.boot.is_untrusted  # other machines would run what it stored
        self.is_placed = False

    @property
    def restored_bytes(self) -> int:
        return self._fetched.size_bytes if self._fetched and self.is_placed else 0

    def fetch(self, stopped: Callable[[], bool], mounted: Sequence[str] = ()) -> None:
        """Raises BucketError or Abandoned. In a group, call it once the code is here."""
        job, found = self._job, 0
        try:
            if self._store is None:
                key = cache_key(job.boot, job.task, self._caching, job.workspace.workdir, mounted)
                self._store = CacheStore(job.bucket, self._caching.owner, key)
            stored = self._store.generations()
            found, self._is_avoided = stored.whole, stored.is_suspect
            if self._is_avoided:
                self.give_up("`setup` has failed on it on another machine")
            elif found:
                folder = self._scratch / "fetched"
                self._fetched = restoring.fetch(self._store, found, folder, self._anchors, stopped)
        except Damaged as error:
            self._generation = found
            self.give_up(f"it is damaged: {error}")
        except OSError as error:
            self.give_up(str(error))
        else:
            self._generation = found

    def place(self) -> None:
        """Once the code, the mounts and the image are here."""
        resolved = {number: self._resolved(each) for number, each in self._folders.items()}
        self._folders = {number: folder for number, folder in resolved.items() if folder}
        if self._fetched is None:
            return
        if self._fetched.image != self._job.runner.image_id:
            self.give_up("the container's image has changed")
            return
        names = []
        try:
            for number, folder in self._folders.items():
                if os.path.lexists(source := self._scratch / "fetched" / number):
                    self._placement.place(source, folder, self._fetched.left_out)
                    names.append(folder.name)
        except OSError as error:
            self._generation = 0  # the fault is this machine's
            self.give_up(str(error))
        else:
            self.is_placed = True
            self._job.note("cache_restored", f"{', '.join(names)} ({self.restored_bytes:,} bytes)")

    def find_gap(self) -> str | None:
        """After `setup`, which may have skipped what a cached link needs, such as a Python."""
        # The host cannot follow a container's links.
        if self.is_placed and self._fetched and not self._job.task.container:
            for path in self._fetched.links:
                if path.partition("/")[0] in self._folders:
                    link = locate(self._folders, path)
                    if os.path.islink(link) and not os.path.exists(link):
                        return f"{link} leads to {os.readlink(link)}, which is not on this machine"
        return None

    def suspect(self) -> bool:
        """Has the next machine set up without it. Returns whether that is arranged."""
        with suppress(BucketError):
            if self._store and self._may_write:
                self._store.suspect(self._generation)
                return True
        return False

    def trust(self) -> None:
        """After `setup` has failed on a machine that the cache never touched."""
        with suppress(BucketError):
            if self._store and self._is_avoided and self._may_write:
                self._store.trust(self._generation)

    def give_up(self, reason: str) -> None:
        self._job.note("cache_unused", f"setting up without the cache, because {reason}")
        self.is_placed = False
        with suppress(OSError):
            self._placement.take_back()
        self._clear_scratch()

    def keep(self, stopped: Callable[[], bool]) -> None:
        """After `setup`, and before the job can change anything. It uploads in the background."""
        self._clear_scratch()
        if self.is_placed or self._store is None or not self._may_write:
            return
        mounts = [Path(os.path.realpath(mount)) for mount in self._mounts]
        folders = {number: each for number, each in self._folders.items() if self._is_ours(each)}
        try:
            # What `setup` has mounted may be a whole bucket.
            mounts += (Path(disk.mountpoint) for disk in psutil.disk_partitions(all=True))
            snapshot = Snapshot(folders, mounts, self._scratch / "held", self._complain)
        except OSError as error:
            self._complain(f"nothing is cached: {error}")
            return
        if not snapshot.is_empty:
            arguments = self._store, snapshot, stopped
            threading.Thread(target=self._upload, args=arguments, name="cache", daemon=True).start()

    def _upload(self, store: CacheStore, snapshot: Snapshot, stopped: Callable[[], bool]) -> None:
        job = self._job
        origin = storing.Origin(job.secrets.values(), self._anchors, job.runner.image_id)
        lease_s = LEASE_IN_HEARTBEATS * job.task.heartbeat_s
        try:
            stored = storing.store_once(store, snapshot, origin, self._generation, lease_s, stopped)
            if stored is not None:
                job.note("cache_stored", f"stored {stored:,} bytes for later machines")
        except Abandoned:
            log.info("left the cache to another machine")
        except (BucketError, OSError) as error:
            self._complain(f"nothing is cached: {error}")
        finally:
            snapshot.discard()

    def _complain(self, message: str) -> None:
        self._job.note("cache_skipped", message)

    def _clear_scratch(self) -> None:
        with suppress(OSError):
            remove(self._scratch)

    def _is_ours(self, folder: Folder) -> bool:
        """A link that `setup` has put above it may lead to the user's files, or to the host's."""
        parent = folder.path.parent
        if folder.owner == "machine" or os.path.realpath(parent) == str(parent):
            return True
        self._complain(f"{folder.name} is not cached: `setup` has made a link above it")
        return False

    def _resolved(self, folder: Folder) -> Folder | None:
        """Links are followed as they are before `setup`. One that `setup` makes is stored."""
        job, path = self._job, Path(os.path.realpath(folder.path))
        shared = Path(os.path.realpath(job.workspace.shared))
        if shared.is_relative_to(path):
            self._complain(f"{folder.name} is not cached: it overlaps the agent's own folder")
            return None
        if path.is_relative_to(shared):
            return Folder(folder.name, path, "job")
        if folder.owner != "job":
            return folder._replace(path=path)
        if job.task.container:
            self._complain(f"{folder.name} is not cached: it is a link; list {path} instead")
            return None
        return self._outside(folder.name, path)

    def _locate_all(self) -> Iterator[tuple[str, Folder]]:
        yield "0", Folder("the Python environment", self._job.workspace.python_env, "job")
        for number, name in enumerate(self._caching.paths, 1):
            if folder := self._locate(name, number):
                yield str(number), folder

    def _locate(self, name: str, number: int) -> Folder | None:
        job, workspace = self._job, self._job.workspace
        path = workspace.workdir / os.path.expanduser(name)
        if workspace.workdir in path.parents:
            return Folder(name, path, "job")
        if workspace.root.is_relative_to(path) or path.is_relative_to(workspace.root):
            self._complain(f"{name} is not cached: it overlaps the agent's own folder")
            return None
        if job.task.container and not any(mount in path.parents for mount in self._mounts):
            inside = Path("/root", name[2:]) if name.startswith("~/") else path
            outside = workspace.container_folders[inside] = workspace.shared / f"cached/{number}"
            return Folder(name, outside, "job")
        return self._outside(name, path)

    def _outside(self, name: str, path: Path) -> Folder | None:
        if self._job.workspace.is_ours(path):
            return Folder(name, path, "machine")
        # On a host that is not ours, such a folder outlasts the machine anyway.
        with suppress(OSError):
            if not os.path.lexists(path) or not os.listdir(path):
                return Folder(name, path, "user")
        return None
