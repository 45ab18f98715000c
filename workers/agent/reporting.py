"""Keeps the controller told, without ever making the rest of the agent wait for the bucket."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from workers.agent.masking import Masker
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError
from workers.storage.protocol import Boot, Note, Report, Task, Trouble

KEPT_NOTES = 16
MESSAGE_CHARACTERS = 400  # with the above, keeps a report within MAX_REPORT_BYTES
RETRY_S = 0.5

log = logging.getLogger(__name__)


class Reporter:
    """Owns the instance's Report. The copy on disk is what a restarted agent remembers."""

    def __init__(self, bucket: Bucket, boot: Boot, path: Path) -> None:
        self._bucket = bucket
        self._path = path
        self._uses_inbox = not boot.is_untrusted  # or else the controller polls the heartbeat
        self._changed = threading.Condition()
        self._heartbeat_s = Task(job=boot.job, run="").heartbeat_s
        self._masker = Masker([])
        self._read_progress: Callable[[], float | None] = lambda: None
        self._read_metrics: Callable[[], dict[str, float | None]] = dict
        self._read_in_flight: Callable[[], float | None] = lambda: None
        self._beat_due_at = 0.0
        self._heartbeat: Report | None = None  # the newest that the bucket took
        self._for_inbox: Report | None = None  # the newest that may go there
        self._delivered = 0  # the sequence of the newest in the inbox
        self._closed = False
        self.stored_at = time.monotonic()  # when the bucket last took a report
        self.is_restart = path.exists()
        self.report = self._recall(boot)
        self._remember()
        threading.Thread(target=self._keep_beating, name="heartbeats", daemon=True).start()
        if self._uses_inbox:
            threading.Thread(target=self._keep_delivering, name="reports", daemon=True).start()

    def configure(
        self, heartbeat_s: float, masker: Masker, read_progress: Callable[[], float | None]
    ) -> None:
        with self._changed:
            self._heartbeat_s = heartbeat_s
            self._masker = masker
            self._read_progress = read_progress
            self._beat_due_at = min(self._beat_due_at, time.monotonic() + heartbeat_s)
            self._changed.notify_all()

    def follow_metrics(self, read: Callable[[], dict[str, float | None]]) -> None:
        self._read_metrics = read

    def follow_requests(self, read: Callable[[], float | None]) -> None:
        self._read_in_flight = read

    def update(self, **fields: Any) -> None:
        with self._changed:
            report = replace(self.report, **fields)
            if report != self.report:
                brings_notice = report.notice != self.report.notice
                self.report = replace(report, sequence=report.sequence + 1)
                self._remember()
                if brings_notice and not self._has_unstored_ending():
                    self._for_inbox = self.report
                self._changed.notify_all()

    def note(self, kind: str, message: str) -> None:
        message = self.presentable(message)
        log.info("%s: %s", kind, message)
        with self._changed:
            notes = self.report.notes
            note = Note(number=notes[-1].number + 1 if notes else 1, kind=kind, message=message)
            self.update(notes=(*notes, note)[-KEPT_NOTES:])

    def trouble(self, kind: Trouble, detail: str | None) -> None:
        with self._changed:
            troubles = {key: text for key, text in self.report.troubles.items() if key != kind}
            if detail is not None:
                troubles[kind] = self.presentable(detail)
            self.update(troubles=troubles)

    def presentable(self, message: str, limit: int = MESSAGE_CHARACTERS) -> str:
        """Masked, short, and encodable even if it quotes a file's name that is not."""
        return self._masker.mask(message)[:limit].encode(errors="replace").decode()

    def flush(self, timeout_s: float) -> bool:
        """Whether all that has been said so far reached the bucket in time."""
        with self._changed:
            sequence = self.report.sequence
            for_inbox = sequence if self._uses_inbox else 0
            return self._changed.wait_for(
                lambda: _sequence(self._heartbeat) >= sequence and self._delivered >= for_inbox,
                timeout_s,
            )

    def close(self) -> None:
        """Start no more writes."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _recall(self, boot: Boot) -> Report:
        known = [Report(job=boot.job, instance=boot.instance, sequence=0, sent_at=0)]
        if self.is_restart:
            with suppress(protocol.BadRecord):
                known.append(protocol.decode(self._path.read_bytes(), Report))
            # The bucket is ahead of the disk if the job filled the disk.
            with suppress(BucketError, protocol.BadRecord):
                key = protocol.heartbeat_key(boot.instance)
                stored = self._bucket.get(key, protocol.MAX_REPORT_BYTES)
                known.append(protocol.decode(stored or b"", Report))
        last = max(known, key=lambda report: report.sequence)
        # Nothing is left that would ever clear an earlier run's troubles.
        return replace(last, sequence=last.sequence + 1, troubles={}, serving_at=None)

    def _remember(self) -> None:
        draft = self._path.with_suffix(".new")
        try:
            draft.write_bytes(protocol.encode(self.report))
            draft.replace(self._path)
        except OSError as error:
            log.warning("cannot keep the report on disk: %s", error)

    def _has_unstored_ending(self) -> bool:
        """The heartbeat is all that the controller reads of a machine that is gone.

        So a report waits for it before going to the inbox, or the controller might act on the
        machine's end and hear of its result afterwards. Only a notice is too urgent to wait, and
        it may go ahead unless it would take an ending with it.
        """
        return any(
            (ending := getattr(self.report, name))
            and ending != getattr(self._heartbeat, name, None)
            for name in ("exit", "setup_error", "leaving")
        )

    def _keep_beating(self) -> None:
        while not self._closed:
            with self._changed:
                wait_s = self._beat_due_at - time.monotonic()
                if wait_s > 0 and _sequence(self._heartbeat) == self.report.sequence:
                    self._changed.wait(wait_s)
                    continue
                self._beat_due_at = time.monotonic() + self._heartbeat_s
                report = self.report
            if self._store(protocol.heartbeat_key(report.instance), report):
                with self._changed:
                    self.stored_at = time.monotonic()
                    self._heartbeat = report
                    self._for_inbox = max(report, self._for_inbox, key=_sequence)
                    self._changed.notify_all()

    def _keep_delivering(self) -> None:
        while not self._closed:
            with self._changed:
                report = self._for_inbox
                if report is None or report.sequence == self._delivered:
                    self._changed.wait()
                    continue
            if self._store(protocol.inbox_key(report.instance, report.sequence), report):
                with self._changed:
                    self._delivered = report.sequence
                    self._changed.notify_all()

    def _store(self, key: str, report: Report) -> bool:
        stamped = replace(
            report,
            sent_at=time.time(),
            progress=self._read_progress(),
            metrics=self._read_metrics(),
            in_flight=self._read_in_flight(),
        )
        try:
            self._bucket.put(key, protocol.encode(stamped))
        except BucketError as error:
            log.warning("the report is not stored yet: %s", error)
            time.sleep(RETRY_S)
            return False
        return True


def _sequence(report: Report | None) -> int:
    return report.sequence if report else 0
