"""One attempt on this machine: restore, run, stop when asked, store, and say how it ended."""

import errno
import math
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from workers.agent.command import Command, describe_failure, with_tail
from workers.agent.job import Job
from workers.agent.log_writer import LogWriter
from workers.agent.metrics import DRAIN_LIMIT_S, MetricsWriter
from workers.agent.reporting import Reporter
from workers.agent.stalls import EXAMINATION_LIMIT_S, StallWatch
from workers.agent.stopping import StopRequest, has_handler
from workers.agent.watch import SHORTEST_NOTICE_S, Check, Watch
from workers.checkpoints.checkpointer import Abandoned, RestoreFailed
from workers.storage.bucket import BucketError
from workers.storage.logs import attempt_stream
from workers.storage.protocol import Assignment, Exit

REPORT_FIRST_LIMIT_S = 1  # how long a slow bucket may keep the trainer from hearing of a notice
# Of the time from a notice to the machine's end, the shares kept for the upload and the report.
UPLOAD_SHARE, UPLOAD_LIMIT_S = 0.25, 30
REPORT_SHARE, REPORT_LIMIT_S = 0.1, 4
# A shutdown may reach the trainer before the agent. This is how long an exit waits for that news.
SETTLE_S = 0.5
SETTLE_AFTER_SIGNAL_S = 3
LOG_LIMIT_S = 30  # how long an exit other than success waits for its log
FINISH_SAVE_LIMIT_S = 10
STOPPING_TICK_S = 0.05
CONTAINER_START_LIMIT_S = 3
# Another machine may do better.
MACHINE_FAULTS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EIO,
    errno.EROFS,
    errno.ENOMEM,
    errno.EFBIG,
    errno.EMFILE,
    errno.ENFILE,
    errno.EAGAIN,
    errno.EADDRINUSE,
)
FENCED = "a later attempt has started"

ExitKind = Literal["succeeded", "crashed", "interrupted", "restore_failed"]


class _Halt(Exception):
    """Ends the attempt at once, as an interruption."""


def was_disturbed(code: int, watch: Watch, check: Check) -> bool:
    """Whether a script that has just ended may have been ended by the machine's going."""
    by_signal = code - 128 in (signal.SIGTERM, signal.SIGKILL, signal.SIGHUP)
    settle_s = SETTLE_AFTER_SIGNAL_S if by_signal else SETTLE_S
    if watch.until(lambda: watch.deadline is not None, check, settle_s):
        return True
    if Path("/run/systemd/system").is_dir():
        with suppress(OSError, subprocess.TimeoutExpired):
            state = subprocess.run(
                ["systemctl", "is-system-running"], capture_output=True, timeout=5
            )
            return state.stdout.strip() == b"stopping"
    return False


class Attempt:
    def __init__(self, job: Job, assignment: Assignment, watch: Watch, reporter: Reporter) -> None:
        self._job = job
        self._watch = watch
        self._reporter = reporter
        self._assignment = assignment
        self._rank = assignment.members.index(job.boot.instance)
        self._taken_at = time.time()
        self._log: LogWriter | None = None
        self._metrics: MetricsWriter | None = None
        self._stalls: StallWatch | None = None
        self._failure: str | None = None  # a crash that the exit code does not tell of
        self._code: int | None = None
        self._asked_at: float | None = None
        self._exited_at = self._taken_at
        self._commits_before_stop: int | None = None
        self._must_end_by = math.inf
        self._window_s = math.inf  # from hearing of that time to that time
        self._hurried_to: float | None = None
        self._uploads_worked_at = time.monotonic()
        self._was_overtaken = False
        self.ran_out_of_budget = False
        self.machine_fault: str | None = None

    def run(self) -> Exit:
        try:
            kind, detail = self._run()
        except (_Halt, Abandoned) as halt:
            # The checkpointer may come across a later attempt before the control object names it.
            self._was_overtaken = isinstance(halt, Abandoned)
            kind, detail = "interrupted", FENCED if self._was_overtaken else str(halt)
            self._job.checkpointer.abandon()
            self._watch.afterwards(self._job.checkpointer.abandon)  # in case it was still restoring
            if self._log and self._is_fenced():
                self._log.abandon()
            elif self._log:
                self._log.close()
                self._log.stored.wait(REPORT_FIRST_LIMIT_S)
        finally:
            if self._stalls:
                self._stalls.close()
            if self._metrics:
                self._metrics.abandon()
            self._job.workspace.clean_after_attempt()
        # A gang's earliest crash is taken for the cause, and the other ranks report after rank 0.
        at = self._exited_at if kind == "crashed" else time.time()
        return Exit(kind=kind, at=at, code=self._code, detail=detail, asked_at=self._asked_at)

    def _run(self) -> tuple[ExitKind, str]:
        try:
            command, log = self._start()
        except (RestoreFailed, OSError) as error:
            self._job.checkpointer.abandon()
            detail = self._reporter.presentable(str(error))
            if isinstance(error, OSError) and error.errno in MACHINE_FAULTS:
                self.machine_fault = detail
                return "interrupted", detail
            return "restore_failed", detail
        try:
            cause, clean = self._supervise(command, log)
        except _Halt:
            if self._is_fenced():
                log.abandon()
            self._job.checkpointer.abandon()
            raise
        finally:
            self._job.command = None
            command.kill()
        log.close()
        if self._metrics:
            self._metrics.close(min(DRAIN_LIMIT_S, self._window_s * REPORT_SHARE))
        self._uploads_worked_at = time.monotonic()
        if cause is None and self._code == 0 and not self._failure:
            self._store_result(log)
            return "succeeded", ""
        self._store_what_is_left(clean, log)
        if cause is not None:
            return "interrupted", cause
        if self._failure:
            return "crashed", self._failure
        code = self._code or 0
        return "crashed", describe_failure("the command", code, log.tail(), log.exception())

    def _start(self) -> tuple[Command, LogWriter]:
        job, assignment = self._job, self._assignment
        nodes = len(assignment.members)
        self._check_may_start()
        known = assignment.checkpoint, assignment.after_early_crash, assignment.rewind
        begin = partial(job.checkpointer.begin, assignment.number, self._rank, nodes, *known)
        restored = self._watch.retry(begin, self._check_may_start)
        self._check_may_start()
        job.workspace.reset_for_attempt()
        job.checkpoint_dir.link()
        launch = job.attempt_launch(assignment, self._rank, restored.path if restored else None)
        commit = restored.commit if restored else None
        log = self._log = job.open_log(attempt_stream(assignment.number, self._rank, nodes))
        self._metrics = job.open_metrics(assignment, self._rank, commit)
        command = job.command = Command(launch, log, self._watch.ring)
        self._reporter.update(restored=commit, started_at=time.time())
        return command, log

    def _supervise(self, command: Command, log: LogWriter) -> tuple[str | None, bool]:
        """Returns what interrupted the command, if anything, and whether it ended in good order."""
        job, metrics = self._job, self._metrics

        def signs_of_life() -> object:
            lines = metrics and metrics.lines
            return log.written_bytes, job.commits, job.progress(), lines, command.code

        stalls = self._stalls = StallWatch(
            job, self._assignment, self._reporter, signs_of_life, self._watch.ring
        )
        self._watch.until(
            lambda: command.code is not None or self._reason_to_stop() or stalls.has_stalled,
            self._check,
        )
        if command.code is None and not self._reason_to_stop() and stalls.has_stalled:
            return self._end_stall(stalls, log), False
        if command.code is None:
            cause = self._reason_to_stop() or "it was asked to stop"
            return cause, self._stop(command)
        self._code, self._exited_at = command.code, time.time()
        return self._cause_of_exit(command, command.code), command.code == 0

    def _end_stall(self, stalls: StallWatch, log: LogWriter) -> str | None:
        """Returns what made it an interruption after all, if anything.

        Not an order to stop: a gang gets one as soon as its first node has reported the stall.
        """
        self._exited_at = time.time()
        self._failure = with_tail(f"the command {stalls.verdict}", log.tail())
        examined = self._watch.beside(partial(stalls.examine, log))

        def is_going() -> bool:
            return self._watch.deadline is not None or self.ran_out_of_budget

        self._watch.until(lambda: examined.done() or is_going(), self._check, EXAMINATION_LIMIT_S)
        stalls.close()
        if examined.done() and (error := examined.exception()):
            log.remark(f"cannot say more about the stall: {error!r}")
        return self._reason_to_stop() if is_going() else None

    def _cause_of_exit(self, command: Command, code: int) -> str | None:
        """What, unknown to us until now, may have made the command end."""
        watch = self._watch
        if was_disturbed(code, watch, self._check):
            # The shell may have died of the shutdown while the trainer below it is still saving.
            watch.until(
                lambda: command.is_over() or self._is_time_to_kill(), self._check, SHORTEST_NOTICE_S
            )
            return self._reason_to_stop() or "the machine is shutting down"
        in_gang = len(self._assignment.members) > 1
        if in_gang and code == 0:
            # Trainers pass a stop from rank to rank, faster than the controller can.
            watch.expect_orders(soon=True)
            watch.until(self._reason_to_stop, self._check, 2 * self._job.task.running_poll_s)
            watch.expect_orders(soon=False)
        command.drain(SETTLE_S)
        if code == 0 and not command.is_over():
            message = "the script ended and left processes running, which were killed"
            self._reporter.note("processes_killed", f"{message}; end it with `wait` to keep them")
        return self._reason_to_stop() if code or in_gang else None

    def _stop(self, command: Command) -> bool:
        """Returns whether the trainer ended in good order."""
        job = self._job
        self._reporter.flush(min(REPORT_FIRST_LIMIT_S, self._window_s * REPORT_SHARE))
        job.checkpointer.hurry(self._deadline())
        self._let_save_finish(command)
        self._asked_at = time.time()
        request = self._ask_to_save(command)

        def has_ended() -> bool:
            if request and not request.is_saving():
                job.command = None  # a file that lies still now may be one that a kill tore
            return (request is None or request.advance()) and command.code is not None

        self._watch.until(
            lambda: has_ended() or self._is_time_to_kill(), self._check, tick_s=STOPPING_TICK_S
        )
        ended = has_ended()
        self._code = request.code if request and request.code is not None else command.code
        if ended:
            command.drain(min(SETTLE_S, self._window_s * REPORT_SHARE))
        else:
            waited_s = time.time() - self._asked_at
            message = f"the command was killed: it had not ended {waited_s:.0f} s after being asked"
            self._reporter.note("save_cut_short", message)
        if not ended or self._code is None:
            return False
        return request.was_orderly(self._code) if request else self._code == 0

    def _let_save_finish(self, command: Command) -> None:
        """A trainer with no handler dies of the signal, and a save that is under way with it."""
        job, since = self._job, time.monotonic()
        if job.save_signal and not any(has_handler(pid, job.save_signal) for pid in job.pids()):
            limit_s = min(FINISH_SAVE_LIMIT_S, self._window_s * UPLOAD_SHARE)
            if self._assignment.stop:
                limit_s = min(limit_s, self._assignment.stop_grace_s * UPLOAD_SHARE)
            self._watch.until(
                lambda: command.code is not None or job.checkpointer.was_idle_since(since),
                self._check,
                limit_s,
                STOPPING_TICK_S,
            )

    def _ask_to_save(self, command: Command) -> StopRequest | None:
        job = self._job
        self._watch.until(  # a container may be starting still
            lambda: job.runner.root(command) or command.code is not None or self._is_time_to_kill(),
            self._check,
            CONTAINER_START_LIMIT_S,
        )
        root = job.runner.root(command)
        request = StopRequest(root, job.save_signal, job.checkpoint_dir.folder) if root else None
        with suppress(OSError):  # a full disk must not hold back the signal
            job.workspace.notice_file.touch()
        if request:
            request.send()
        elif command.code is None and job.save_signal:
            message = "the container's processes cannot be seen from outside it"
            self._reporter.note(
                "not_signalled", f"{message}; only SPOT_NOTICE_FILE asks for a save"
            )
        return request

    def _store_result(self, log: LogWriter) -> None:
        checkpointer = self._job.checkpointer
        self._watch.retry(lambda: checkpointer.finish(True, self._deadline()), self._check_storing)
        # A rank waits there for the first, which may have been interrupted since.
        if len(self._assignment.members) > 1 and self._assignment.stop == "now":
            raise _Halt("the controller stopped it")
        self._watch.retry(checkpointer.store_result, self._check_storing)
        limit_s = self._job.task.offline_limit_s
        if not self._watch.until(log.stored.is_set, self._check_storing, limit_s, STOPPING_TICK_S):
            raise _Halt(f"the log could not be stored in {limit_s:g} s")
        self._await_metrics()

    def _store_what_is_left(self, clean: bool, log: LogWriter) -> None:
        checkpointer = self._job.checkpointer
        has_checkpoint = False
        try:
            self._watch.call(
                lambda: checkpointer.finish(clean, self._deadline()), self._check_storing
            )
            has_checkpoint = True
            self._watch.call(checkpointer.store_copy, self._check_storing)
        except (_Halt, BucketError) as error:
            self._check()
            checkpointer.abandon()
            if has_checkpoint:
                what = "what the job wrote after its last checkpoint was not copied"
                self._reporter.note("files_not_stored", f"{what}: {error}")
            else:
                self._reporter.note("checkpoint_not_stored", str(error))
        with suppress(_Halt):
            self._watch.until(log.stored.is_set, self._check_storing, LOG_LIMIT_S, STOPPING_TICK_S)
            if log.stored.is_set():
                self._await_metrics()

    def _await_metrics(self) -> None:
        """They are worth a short wait, but their loss never costs a result."""
        if metrics := self._metrics:
            with suppress(_Halt):
                stored = metrics.stored.is_set
                self._watch.until(stored, self._check_storing, LOG_LIMIT_S, STOPPING_TICK_S)

    def _check_storing(self) -> None:
        self._check()
        # A little after the checkpointer's own deadline, so that it can name the cause.
        if time.time() > self._must_end_by - self._report_reserve_s() * 0.75:
            raise _Halt("time ran out before everything was stored")
        # Only failure is bounded: a large upload, or a wait for the gang's first node, may be long.
        if "uploads_failing" not in self._reporter.report.troubles:
            self._uploads_worked_at = time.monotonic()
        limit_s = self._job.task.offline_limit_s
        if time.monotonic() - self._uploads_worked_at > limit_s:
            raise _Halt(f"uploads have failed for {limit_s:g} s")

    def _check_may_start(self) -> None:
        self._check()
        if reason := self._reason_to_stop():
            raise _Halt(reason)
        if self._assignment.stop:  # with nothing running, there is no checkpoint to wait for
            raise _Halt("it was stopped before it started")

    def _check(self) -> None:
        """Takes in the news, and halts the attempt if nothing of it is wanted any more."""
        if self._is_fenced():
            raise _Halt(FENCED)
        if reason := self._watch.reason_to_drop_everything():
            raise _Halt(reason)
        self._catch_up()
        if (deadline := self._deadline()) != self._hurried_to:
            self._hurried_to = deadline
            self._job.checkpointer.hurry(deadline)

    def _catch_up(self) -> None:
        control, now = self._watch.control, time.time()
        if control.attempt and control.attempt.number == self._assignment.number:
            self._assignment = control.attempt
        if self._assignment.stop and self._commits_before_stop is None:
            self._commits_before_stop = self._job.commits
        end_by = self._watch.deadline or math.inf
        if control.stop_by is not None:
            # A small budget is not spent wholly on the time allowed for saving.
            lead_s = min(self._assignment.stop_grace_s, (control.stop_by - self._taken_at) / 2)
            if now >= control.stop_by - lead_s:
                self.ran_out_of_budget = True
                end_by = min(end_by, control.stop_by)
        if end_by < self._must_end_by:
            self._must_end_by, self._window_s = end_by, max(0, end_by - now)

    def _is_fenced(self) -> bool:
        newest = self._watch.control.attempt
        return self._was_overtaken or bool(newest and newest.number > self._assignment.number)

    def _reason_to_stop(self) -> str | None:
        self._catch_up()
        if self._watch.eviction_deadline is not None:
            return "the machine is being evicted"
        if self._watch.shutdown_deadline is not None:
            return "the machine is shutting down"
        if self.ran_out_of_budget:
            return "the budget ran out"
        stop = self._assignment.stop
        if stop == "now" or (stop and self._job.commits != self._commits_before_stop):
            return "the controller stopped it"
        return None

    def _is_time_to_kill(self) -> bool:
        kill_at = self._must_end_by - min(UPLOAD_LIMIT_S, self._window_s * UPLOAD_SHARE)
        if self._asked_at is not None and self._assignment.stop:
            kill_at = min(kill_at, self._asked_at + self._assignment.stop_grace_s)
        return time.time() >= kill_at

    def _report_reserve_s(self) -> float:
        return min(REPORT_LIMIT_S, self._window_s * REPORT_SHARE)

    def _deadline(self) -> float | None:
        """For the last upload."""
        if self._must_end_by == math.inf:
            return None
        return self._must_end_by - self._report_reserve_s()

    @property
    def was_last_try(self) -> bool:
        return self._assignment.last_try
