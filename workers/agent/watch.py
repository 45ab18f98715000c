"""Listens to the cloud and the controller, and lets the main thread wait without going deaf.

The main thread makes every decision and does nothing slow itself. Each wait takes a `check`, which
is called whenever there is news and ends the wait by raising.
"""

import logging
import math
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import tenacity

from workers.agent.reporting import Reporter
from workers.clouds.base import Cloud
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError
from workers.storage.protocol import Boot, Control, Notice, Task

SHORTEST_NOTICE_S = 25  # assumed of a shutdown, and of a notice that names no time
TICK_S = 0.25
MAX_RETRY_WAIT_S = 10

T = TypeVar("T")
Check = Callable[[], None]

log = logging.getLogger(__name__)


class Watch:
    def __init__(
        self,
        boot: Boot,
        bucket: Bucket,
        cloud: Cloud,
        reporter: Reporter,
        is_rebooting: Callable[[], bool],
    ) -> None:
        self._boot = boot
        self._bucket = bucket
        self._cloud = cloud
        self._reporter = reporter
        self._is_rebooting = is_rebooting
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a signal handler
        self._notice_lock = threading.Lock()
        self._control_due = threading.Event()
        # One thread, so that work that was given up on cannot overlap the next.
        self._worker = ThreadPoolExecutor(1, "work")
        self.task = Task(job=boot.job, run="")  # its limits apply until the real one is read
        self.control = Control(revision=-1)
        self.shutdown_deadline: float | None = None
        self.on_control: Callable[[], None] = lambda: None
        self._expects_orders = True
        self._retrying_since: dict[int, float] = {}  # by thread

    def start(self) -> None:
        signal.signal(signal.SIGTERM, self._hear_shutdown)
        threading.Thread(target=self._poll_cloud, name="notices", daemon=True).start()
        threading.Thread(target=self._poll_control, name="control", daemon=True).start()

    def expect_orders(self, soon: bool) -> None:
        """Sets how often the control object is read."""
        self._expects_orders = soon
        self._control_due.set()

    @property
    def eviction_deadline(self) -> float | None:
        notice = self._reporter.report.notice
        return _deadline(notice) if notice and notice.kind == "eviction" else None

    @property
    def deadline(self) -> float | None:
        """When the machine will be taken, if we have been told."""
        deadlines = (self.eviction_deadline, self.shutdown_deadline)
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    def reason_to_drop_everything(self) -> str | None:
        if self._boot.instance in self.control.dismissed:
            return "it was dismissed"
        # A bucket may take our reports and still refuse what we are waiting for.
        worked_at = min([self._reporter.stored_at, *self._retrying_since.values()])
        if time.monotonic() - worked_at > self.task.offline_limit_s:
            return f"the bucket has been out of reach for {self.task.offline_limit_s:g} s"
        return None

    def ring(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def until(
        self,
        done: Callable[[], object],
        check: Check,
        timeout_s: float = math.inf,
        tick_s: float = TICK_S,
    ) -> bool:
        give_up_at = time.monotonic() + timeout_s
        while True:
            if self.shutdown_deadline:
                self._report_shutdown()
            if done():
                return True
            check()
            if (left_s := give_up_at - time.monotonic()) <= 0:
                return False
            with suppress(queue.Empty):
                self._bell.get(timeout=min(left_s, tick_s))

    def pause(self, duration_s: float, check: Check) -> None:
        self.until(lambda: False, check, duration_s)

    def call(self, work: Callable[[], T], check: Check) -> T:
        future = self._worker.submit(work)
        future.add_done_callback(lambda _: self.ring())
        try:
            self.until(future.done, check)
        finally:
            future.cancel()
        return future.result()

    def retry(self, work: Callable[[], T], check: Check) -> T:
        """As `call`, and again for as long as the bucket fails and `check` allows."""
        return self.persist(
            lambda: self.call(work, check), lambda wait_s: self.pause(wait_s, check)
        )

    def persist(self, work: Callable[[], T], sleep: Callable[[float], None]) -> T:
        """In any thread: again for as long as the bucket fails and `sleep` does not raise."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(BucketError),
            wait=tenacity.wait_random_exponential(0.2, MAX_RETRY_WAIT_S),
            sleep=sleep,
            before_sleep=self._note_outage,
        )
        try:
            return retrying(work)
        finally:
            self._retrying_since.pop(threading.get_ident(), None)

    def beside(self, work: Callable[[], T]) -> Future[T]:
        """Starts it in a thread of its own. Its end is news."""
        threads = ThreadPoolExecutor(1, "beside")
        future = threads.submit(work)
        future.add_done_callback(lambda _: self.ring())
        threads.shutdown(wait=False)
        return future

    def afterwards(self, work: Callable[[], None]) -> None:
        """Do this once the work that was given up on has returned."""
        self._worker.submit(work)

    def _note_outage(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            self._retrying_since[threading.get_ident()] = time.monotonic()
            self._reporter.note("bucket_retry", f"{state.outcome.exception()}; trying again")

    def _hear_shutdown(self, *_: object) -> None:
        grace_s = self._boot.notice_s or SHORTEST_NOTICE_S
        self.shutdown_deadline = self.shutdown_deadline or time.time() + grace_s
        self.ring()

    def _report_shutdown(self) -> None:
        report = self._reporter.report
        if self.eviction_deadline or report.leaving or report.rebooting:
            return
        if self._boot.starts_as_command:
            deadline = self.shutdown_deadline
            self.hear_notice(Notice(kind="eviction", seen_at=time.time(), deadline=deadline))
        elif self._is_rebooting():
            self._reporter.update(rebooting=True)
        else:
            self._reporter.update(leaving="the machine is shutting down", shutting_down=True)

    def hear_notice(self, notice: Notice) -> None:
        with self._notice_lock:
            known = self._reporter.report.notice
            # A deadline reckoned from the time of asking drifts, so only a real advance is news.
            if known is None or _deadline(notice) < _deadline(known) - 1:
                log.info("notice: %s", notice)
                self._reporter.update(notice=notice)
                self.ring()

    def _poll_cloud(self) -> None:
        complaint = _Complaint("cannot ask the cloud for notices")
        while True:
            end, now = self.control.run_ends.get(self._boot.instance), time.time()
            if end and now >= end.notice_at:
                self.hear_notice(
                    Notice(kind="eviction", seen_at=now, deadline=end.at, planned=True)
                )
            with complaint:
                if notice := self._cloud.notice():
                    self.hear_notice(notice)
            time.sleep(self._cloud.poll_s)

    def _poll_control(self) -> None:
        complaint = _Complaint("cannot read the job's control object")
        while True:
            with complaint:
                self._read_control()
            task = self.task
            self._control_due.wait(
                task.waiting_poll_s if self._expects_orders else task.running_poll_s
            )
            self._control_due.clear()

    def _read_control(self) -> None:
        data = self._bucket.get(protocol.control_key(self._boot.job), protocol.MAX_RECORD_BYTES)
        if data is None:
            return
        control = protocol.decode(data, Control)
        if control.revision < self.control.revision or control == self.control:
            return
        # The drill first, so that an attempt named beside it is never taken up.
        if (dies_at := control.drills.get(self._boot.instance)) is not None:
            self.hear_notice(Notice(kind="eviction", seen_at=time.time(), deadline=dies_at))
        self.control = control
        self.on_control()
        self.ring()


def _deadline(notice: Notice) -> float:
    if notice.kind == "rebalance":
        return math.inf
    return notice.seen_at + SHORTEST_NOTICE_S if notice.deadline is None else notice.deadline


class _Complaint:
    """Swallows whatever a poll raises, since there is a training run to protect. Logs it once."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._failing = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if error and not self._failing:
            log.warning("%s: %r", self._subject, error)
        self._failing = error is not None
        return True
