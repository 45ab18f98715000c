"""Decides when an attempt has stalled: `policy.stall_after` has passed with no sign of life.

Most ranks of a healthy gang are silent. So each node says in its report when it has been quiet for
that long, and the gang has stalled only when all of them say so.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from workers.agent.diagnosis import PART_LIMIT_S, TOOL_LIMIT_S, Diagnosis
from workers.agent.job import Job
from workers.agent.log_writer import LogWriter
from workers.agent.reporting import Reporter
from workers.checkpoints.tree import walk
from workers.storage import protocol
from workers.storage.bucket import BucketError
from workers.storage.protocol import Assignment, Report, Stall

MAX_TICK_S = 1
PEERS_LIMIT_S = PART_LIMIT_S + 2 * TOOL_LIMIT_S  # the longest that a peer's look can take
EXAMINATION_LIMIT_S = 2 * PEERS_LIMIT_S + PART_LIMIT_S + 10


class StallWatch:
    """Counts from its start. `signs` gives something that changes whenever the job shows life."""

    def __init__(
        self,
        job: Job,
        assignment: Assignment,
        reporter: Reporter,
        signs: Callable[[], object],
        on_stall: Callable[[], None],
    ) -> None:
        self._job = job
        self._limit_s = job.task.stall_after_s or math.inf
        self._attempt = assignment.number
        self._peers = [member for member in assignment.members if member != job.boot.instance]
        self._reporter = reporter
        self._signs = signs
        self._on_stall = on_stall
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._peers_due_at = 0.0
        self.has_stalled = False
        if job.task.stall_after_s:
            threading.Thread(target=self._keep_watching, name="stalls", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()

    @property
    def verdict(self) -> str:
        where = " on any node" if self._peers else ""
        return f"stalled: no output, checkpoint or progress{where} for {_span(self._limit_s)}"

    def examine(self, log: LogWriter) -> None:
        """Logs what the job was doing, and leaves it fit only for the kill. Ends at `close`."""
        job, reporter = self._job, self._reporter
        log.remark(f"the command {self.verdict} (policy.stall_after)")
        variables = job.workspace.machine_variables()
        diagnosis = Diagnosis(job.pids(), log, variables, reporter.presentable, self._closed)
        diagnosis.look()
        diagnosis.freeze()
        self._await_frozen_peers()
        with self._lock:
            if self._closed.is_set():
                return
            job.command = None  # a file that lies still from now on may be one that a kill tore
        diagnosis.ask()

    def _await_frozen_peers(self) -> None:
        """A rank whose peer dies gets an error, and leaves the place where it was stuck."""
        self._say("frozen")
        give_up_at = time.monotonic() + PEERS_LIMIT_S
        for peer in self._peers:
            while not ((report := self._hear(peer)) and (report.stall == "frozen" or report.exit)):
                if time.monotonic() > give_up_at or self._closed.wait(
                    self._job.task.waiting_poll_s
                ):
                    return

    def _keep_watching(self) -> None:
        workspace = self._job.workspace
        folders = self._job.checkpoint_dir.folder, workspace.outputs
        seen, alive_at, is_quiet = self._signs(), time.monotonic(), False
        scan_due_at = 0.0
        while not self._closed.wait(min(MAX_TICK_S, self._limit_s / 10)):
            if (signs := self._signs()) != seen:
                seen, alive_at = signs, time.monotonic()
            now = time.monotonic()
            if now - alive_at >= self._limit_s and (not is_quiet or now >= scan_due_at):
                # A long save prints nothing, and is no checkpoint until it has been uploaded.
                alive_at = max(alive_at, now - _since_last_write_s(folders))
                scan_due_at = now + max(self._limit_s / 10, 20 * (time.monotonic() - now))
            is_quiet = now - alive_at >= self._limit_s
            # Where the command has ended there is nothing to freeze, and no peer need wait.
            self._say(("quiet" if self._job.command else "frozen") if is_quiet else None)
            if is_quiet and self._are_peers_quiet():
                self.has_stalled = True
                self._on_stall()
                return

    def _say(self, stall: Stall | None) -> None:
        with self._lock:
            if self._peers and not self._closed.is_set():
                self._reporter.update(stall=stall)

    def _are_peers_quiet(self) -> bool:
        if self._peers and time.monotonic() < self._peers_due_at:
            return False
        self._peers_due_at = time.monotonic() + self._job.task.running_poll_s
        for peer in self._peers:
            report = self._hear(peer)
            has_left = report and report.exit and time.time() - report.exit.at >= self._limit_s
            if not (has_left or (report and report.stall)):
                # It is likely to be the one that prints, so next time one read will do.
                self._peers = [peer, *(other for other in self._peers if other != peer)]
                return False
        return True

    def _hear(self, peer: str) -> Report | None:
        """None when nothing is known, which is no reason to kill a job."""
        with suppress(BucketError, protocol.BadRecord):
            data = self._job.bucket.get(protocol.heartbeat_key(peer), protocol.MAX_REPORT_BYTES)
            report = protocol.decode(data or b"", Report)
            return report if report.attempt == self._attempt else None
        return None


def _span(duration_s: float) -> str:
    for unit, size_s in (("h", 3600), ("m", 60)):
        if duration_s % size_s == 0:
            return f"{duration_s / size_s:g}{unit}"
    return f"{duration_s:g}s"


def _since_last_write_s(folders: Iterable[Path]) -> float:
    newest = -math.inf
    for folder in folders:
        with suppress(OSError):
            for _, found in walk(folder):
                # A time in the future would count as a write for as long as it stayed there.
                if (written_at := found.mtime_ns / 1e9) <= time.time():
                    newest = max(newest, written_at)
    return time.time() - newest
