"""An attempt whose command is a server: it serves on under notice, and drains before it stops."""

import math
import time

from workers.agent.attempt import STOPPING_TICK_S, Attempt
from workers.agent.command import Command, with_tail
from workers.agent.log_writer import LogWriter
from workers.agent.replica import Replica

# Of a notice, the shares kept for the last requests, and after them for the log and the report.
DRAIN_SHARE, DRAIN_LIMIT_S = 0.1, 5
END_SHARE, END_LIMIT_S = 0.2, 5
GRACE_DRAIN_SHARE = 0.75  # of `stop_grace_s`; the rest is the server's, to exit in
BUSY_EXIT_LIMIT_S = 2


class ReplicaAttempt(Attempt):
    _kill_by = math.inf

    def _supervise(self, command: Command, log: LogWriter) -> tuple[str | None, bool]:
        replica = self._job.replica
        assert replica
        with replica.probing():
            self._watch.until(
                lambda: command.code is not None or self._must_drain(replica) or replica.failure(),
                self._check,
            )
            if command.code is None and self._must_drain(replica):
                self._drain(replica, command)
                return self._reason_to_stop(), self._stop(command)
            failure = replica.failure()
        self._code, self._exited_at = command.code, time.time()
        if command.code is None:
            self._failure = with_tail(self._reporter.presentable(failure or ""), log.tail())
            return self._reason_to_stop(), False
        cause = self._cause_of_exit(command, command.code) or self._reason_to_stop()
        if command.code == 0:
            problem = "the server exited with code 0; `run` must keep it in the foreground"
            self._failure = with_tail(problem, log.tail())
        return cause, False

    def _must_drain(self, replica: Replica) -> bool:
        if not self._reason_to_stop():
            return False
        if self._watch.eviction_deadline is None or self._assignment.stop or self.ran_out_of_budget:
            return True
        replica.hear_notice()
        return time.time() >= self._kill_at() - min(DRAIN_LIMIT_S, self._window_s * DRAIN_SHARE)

    def _drain(self, replica: Replica, command: Command) -> None:
        self._kill_by = time.time() + self._assignment.stop_grace_s
        replica.drain()
        self._watch.until(
            lambda: replica.is_drained() or command.code is not None or self._is_time_to_kill(),
            self._check,
            self._assignment.stop_grace_s * GRACE_DRAIN_SHARE,
            STOPPING_TICK_S,
        )
        if left := replica.requests():
            message = f"{left} request(s) were still in flight when the server had to stop"
            self._reporter.note("drain_cut_short", message)
            # A signalled server may hold its connections open and idle, as llama.cpp's does. Their
            # requests go elsewhere only when it is dead.
            self._kill_by = min(self._kill_by, time.time() + BUSY_EXIT_LIMIT_S)

    def _reason_to_stop(self) -> str | None:
        """A server has no checkpoint to wait for."""
        reason = super()._reason_to_stop()
        return reason or ("the controller stopped it" if self._assignment.stop else None)

    def _kill_at(self) -> float:
        return min(self._kill_by, self._must_end_by - min(END_LIMIT_S, self._window_s * END_SHARE))

    def _is_time_to_kill(self) -> bool:
        return time.time() >= self._kill_at()
