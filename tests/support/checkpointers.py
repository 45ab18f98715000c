"""Keepers on machines that are only folders, and a bucket that fails or stalls on request."""

import io
import os
import random
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

from tests.support.waiting import wait_for
from workers.checkpoints.checkpointer import Checkpointer, Folders
from workers.checkpoints.intervals import Intervals
from workers.storage.bucket import Bucket, BucketError
from workers.storage.checkpoints import catalog
from workers.storage.checkpoints.records import Layout
from workers.storage.checkpoints.retention import prune

JOB = "job-1"
KEYS = Layout(JOB)
MIB = 1 << 20
QUICK = {
    "poll_s": 0.02,
    "hurried_poll_s": 0.02,
    "quiet_s": 0.1,
    "patience_s": 1,
    "outputs_every_s": 0.1,
    "failing_after_s": 0.1,
    "first_retry_s": 0.02,
    "max_retry_s": 0.1,
    "beat_s": 0.2,
    "peer_silence_s": 60,
    "linger_s": 0.2,
}


class Gate:
    """Holds every request that reaches it until it is opened."""

    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self):
        self.reached.set()
        assert self.opened.wait(120)

    def wait_until_reached(self):
        assert self.reached.wait(90)


def refuse():
    raise BucketError("403 Forbidden")


class WatchedBucket(Bucket):
    """Counts checkpoint data, and calls `before[verb, prefix]` ahead of matching requests."""

    def __init__(self, url):
        super().__init__(url)
        self.before = {}
        self.sent = []
        self.fetched = []

    def _intercept(self, verb, key):
        for (hooked_verb, prefix), hook in list(self.before.items()):
            if verb == hooked_verb and key.startswith(prefix):
                hook()

    def put(self, key, data):
        self._intercept("write", key)
        super().put(key, data)
        if key.startswith(KEYS.blobs):
            self.sent.append(len(data))

    def create(self, key, data):
        self._intercept("write", key)
        return super().create(key, data)

    def get(self, key, max_bytes):
        self._intercept("get", key)
        return super().get(key, max_bytes)

    def stream_range(self, key, start, end):
        self._intercept("fetch", key)
        self.fetched.append(end - start)
        return super().stream_range(key, start, end)

    def list(self, prefix):
        self._intercept("list", prefix)
        return super().list(prefix)


class Machine:
    """A checkpointer, its folders and all that it has told its listener."""

    def __init__(self, folder, bucket, format="auto", job=JOB, start=None, seed=None, **timing):
        self.name = folder.name
        self.bucket = bucket
        self.checkpoints = folder / "checkpoints"
        self.outputs = folder / "outputs"
        self.scratch = folder / "scratch"
        self.commits, self.notes, self.troubles = [], [], {}
        self.living = [os.getpid()]
        self.fraction_done = None
        self.workdir = folder / "workdir"
        folders = Folders(self.checkpoints, self.outputs, self.scratch, self.workdir, seed)
        self.checkpointer = Checkpointer(
            bucket, job, self.name, format, folders, self, Intervals(**QUICK | timing), start
        )

    def committed(self, commit):
        self.commits.append(commit)

    def note(self, kind, message):
        self.notes.append((kind, message))

    def trouble(self, trouble, detail):
        self.troubles[trouble] = detail

    def progress(self):
        return self.fraction_done

    def pids(self):
        return self.living

    def begin(self, attempt, after_early_crash=None, rewind=None, expected=None):
        return self.checkpointer.begin(attempt, 0, 1, expected, after_early_crash, rewind)

    def finish(self, clean=True):
        self.living = []
        self.checkpointer.finish(clean, time.time() + 90)

    def save(self, name, files=None, marker="_SUCCESS"):
        write(self.checkpoints / name, {"weights": name} if files is None else files)
        if marker:
            (self.checkpoints / name / marker).touch()

    def commit(self, name, files=None):
        count = len(self.commits)
        self.save(name, files)
        return self.await_commit(name, after=count)

    def await_commit(self, name, after=0):
        return wait_for(
            lambda: next((c for c in self.commits[after:] if c.name == name), None),
            lambda: f"{name} to be committed: {self.commits} {self.notes} {self.troubles}",
        )

    def await_trouble(self, trouble):
        return wait_for(lambda: self.troubles.get(trouble), trouble)

    def staged(self):
        return list(self.scratch.glob("*/stage-*"))


class World:
    """One job's bucket and the machines that it passes through."""

    def __init__(self, folder):
        self.folder = folder
        self.bucket = Bucket(str(folder / "bucket"))
        self.machines = []

    def machine(self, format="auto", **timing):
        folder = self.folder / f"machine-{len(self.machines)}"
        self.machines.append(Machine(folder, WatchedBucket(self.bucket.url), format, **timing))
        return self.machines[-1]

    def running(self, attempt=1, format="auto", rewind=None, **timing):
        machine = self.machine(format, **timing)
        machine.restored = machine.begin(attempt, rewind=rewind)
        return machine

    def gang(self, attempt, machines, rewind=None):
        def begin(rank):
            machines[rank].living = [os.getpid()]
            machines[rank].restored = machines[rank].checkpointer.begin(
                attempt, rank, len(machines), rewind=rewind
            )

        together(begin, range(len(machines)))
        return machines

    def names(self):
        return [commit.name for commit in catalog.list_commits(self.bucket, JOB)]

    def prune(self, keep, live=(), now=0, grace_s=0, floor=None):
        return prune(
            self.bucket, JOB, keep, {machine.name for machine in live}, now, grace_s, floor
        )

    def export(self, what, result_attempt=None):
        data = b"".join(catalog.export(self.bucket, JOB, what, result_attempt).tar)
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            return {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}

    def blobs(self):
        return [self.folder / "bucket" / entry.key for entry in self.bucket.list(KEYS.blobs)]

    def blob_holding(self, content):
        (path,) = [path for path in self.blobs() if content in path.read_bytes()]
        return path

    def close(self):
        for machine in self.machines:
            machine.checkpointer.abandon()


def together(action, subjects):
    with ThreadPoolExecutor(len(subjects)) as pool:
        return list(pool.map(action, subjects))


def in_background(action, *arguments):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(action, *arguments)
    pool.shutdown(wait=False)
    return future


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def noise(seed, size_bytes=1000):
    return random.Random(seed).randbytes(size_bytes)


def as_zip(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("content"), content)
    return buffer.getvalue()
