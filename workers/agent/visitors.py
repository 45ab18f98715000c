"""Runs `workers.access` while the control object asks that the machine be reachable, or it serves.

That is a process of its own, so SSH costs the agent no memory and a fault there cannot reach the
job. Until the first visit, there is not even a thread.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from workers.agent import nursery, venue
from workers.agent.job import Job
from workers.agent.replica import Replica
from workers.agent.venue import Briefing, Setup, Traffic
from workers.agent.watch import Watch
from workers.storage.replicas import Status

TICK_S = 0.1
RESTART_PAUSE_S = 2
FAREWELL_LIMIT_S = 2
CONTAINER_STOP_LIMIT_S = 10

log = logging.getLogger(__name__)


class Visitors:
    def __init__(
        self, job: Job, machine_key: str, bucket_options: dict[str, str], watch: Watch
    ) -> None:
        self._job = job
        self._watch = watch
        self._setup = Setup(
            boot=job.boot,
            machine_key=machine_key,
            bucket_options=bucket_options,
            own_folder=str(job.workspace.root / "visits"),
            shared_folder=str(job.workspace.shared / "visits"),
            is_replica=job.replica is not None,
        )
        self._container = _IdleContainer(job)
        self._news = threading.Event()
        self._thread = threading.Thread(target=self._attend, name="visitors", daemon=True)
        self._process: subprocess.Popen[bytes] | None = None
        self._leaving: str | None = None
        watch.on_control = self._hear_news
        if job.replica:
            job.replica.on_status = self._hear_news
        self._hear_news()

    @contextmanager
    def between_attempts(self) -> Iterator[None]:
        """Within it, the job's container is free to be started for visitors."""
        self._container.allow(True)
        try:
            yield
        finally:
            self._container.allow(False)

    def close(self, reason: str) -> None:
        """Tells visitors why, and ends their processes."""
        self._leaving = reason
        self._news.set()
        if process := self._process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(FAREWELL_LIMIT_S)

    def _until(self) -> float:
        return self._watch.control.visits.get(self._job.boot.instance, 0)

    def _status(self) -> Status | None:
        return self._job.replica.status if self._job.replica else None

    def _is_wanted(self) -> bool:
        return self._leaving is None and (time.time() < self._until() or self._status() is not None)

    def _hear_news(self) -> None:
        self._news.set()
        if self._is_wanted():
            with suppress(RuntimeError):  # it has been started
                self._thread.start()

    def _attend(self) -> None:
        while True:
            self._news.clear()
            if not self._is_wanted():
                self._news.wait()
                continue
            try:
                self._receive()
            except Exception as error:  # there is a training run to protect
                log.warning("cannot receive visitors: %r", error)
                time.sleep(RESTART_PAUSE_S)

    def _receive(self) -> None:
        process = self._process = subprocess.Popen(
            [sys.executable, "-m", "workers.access"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if self._job.replica else None,
            start_new_session=True,
        )
        if self._job.replica and process.stdout:
            # A copy, since `process` closes its own while this may be reading.
            parts = os.dup(process.stdout.fileno()), self._job.replica
            threading.Thread(target=_hear_traffic, args=parts, name="traffic", daemon=True).start()
        told = None
        try:
            with suppress(BrokenPipeError), process:
                _tell(process, self._setup)
                while process.poll() is None:
                    is_last = self._leaving is not None
                    if (briefing := self._briefing()) != told:
                        _tell(process, told := briefing)
                    if is_last:
                        break
                    if briefing.until and not briefing.closed:
                        self._container.start()
                    self._news.wait(TICK_S)
                    self._news.clear()
        finally:
            self._container.stop()
        if process.returncode:
            if told:
                nursery.kill_all(told.venue.tag)
            raise ChildProcessError(f"its process exited with code {process.returncode}")

    def _briefing(self) -> Briefing:
        watch, closed = self._watch, self._leaving
        if watch.eviction_deadline is not None:
            closed = "the machine is being evicted"
        elif watch.shutdown_deadline is not None:
            closed = "the machine is shutting down"
        return Briefing(
            until=self._until(), venue=self._job.venue(), closed=closed, replica=self._status()
        )


def _hear_traffic(descriptor: int, replica: Replica) -> None:
    try:
        with open(descriptor, "rb") as lines:
            for line in lines:
                with suppress(ValueError):  # it was killed in the middle of a line
                    replica.hear_loads(venue.decode(line, Traffic).loads)
    finally:
        replica.hear_loads(())


def _tell(process: "subprocess.Popen[bytes]", message: Setup | Briefing) -> None:
    assert process.stdin
    process.stdin.write(venue.encode(message))
    process.stdin.flush()


class _IdleContainer:
    """A container stops with its attempt, and a stopped one cannot be entered."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._lock = threading.RLock()
        self._is_allowed = False
        self._running: tuple[subprocess.Popen[bytes], nursery.Launch] | None = None

    def allow(self, is_allowed: bool) -> None:
        with self._lock:
            self._is_allowed = is_allowed
            self.stop()

    def start(self) -> None:
        with self._lock:
            if self._running or not self._is_allowed or not self._job.task.container:
                return
            launch = self._job.runner.launch("idle", "kill -STOP $$", {})
            client = subprocess.Popen(
                launch.argv, env=launch.env, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
            )
            self._running = client, launch
            assert client.stdin
            with client.stdin:
                client.stdin.write(launch.input.encode())

    def stop(self) -> None:
        with self._lock:
            if not self._running:
                return
            (client, launch), self._running = self._running, None
            give_up_at = time.monotonic() + CONTAINER_STOP_LIMIT_S
            # More than once, because a container that is still starting cannot be killed.
            while client.poll() is None and (left_s := give_up_at - time.monotonic()) > 0:
                with suppress(OSError, subprocess.TimeoutExpired):
                    subprocess.run(
                        launch.kill_argv, env=launch.env, capture_output=True, timeout=left_s
                    )
                    client.wait(0.5)
