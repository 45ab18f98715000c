"""Keeps calls within Vast.ai's rate limits, which differ for each kind of call."""

import threading
import time
from collections import deque

from providers.base import Throttled

LONGEST_WAIT_S = 15
_SLACK = 1.05  # Vast.ai counts a call when it arrives


class Pace:
    """At most `calls` in any `period_s`."""

    def __init__(self, what: str, calls: int, period_s: float) -> None:
        self._what = what
        self._period_s = period_s * _SLACK
        self._turns: deque[float] = deque(maxlen=calls)
        self._lock = threading.Lock()

    def wait(self) -> None:
        """Raises Throttled at once if the turn is far off, and then takes none."""
        with self._lock:
            now = turn_at = time.monotonic()
            if len(self._turns) == self._turns.maxlen:
                turn_at = max(now, self._turns[0] + self._period_s)
            if turn_at - now > LONGEST_WAIT_S:
                message = f"too many {self._what} are waiting for Vast.ai's rate limit"
                raise Throttled(message, turn_at - now)
            self._turns.append(turn_at)
        time.sleep(turn_at - now)
