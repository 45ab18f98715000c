"""`exec` with no gateway: the daemon passes the command and its streams through the bucket."""

import base64
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from supervisor.cli import interrupts, output
from supervisor.cli.commands.visit.doorway import write_all
from supervisor.cli.commands.visit.openssh import CUT_SHORT, READER_GONE
from supervisor.cli.errors import Failure
from supervisor.client import (
    ApiError,
    Client,
    Conflict,
    Json,
    NoReply,
    SupervisorError,
    Unreachable,
)

PIECE_BYTES = 512 * 1024
WINDOW = 8
PULSE_EVERY_S = 10
START_LIMIT_S = 70  # an order expires before that
SILENCE_LIMIT_S = 120  # the machine sends a piece at least every half minute
OUTAGE_LIMIT_S = 45
SHORTEST_POLL_S, LONGEST_POLL_S = 0.05, 0.5


def run(client: Client, job: str, node: int, command: list[str]) -> int:
    started = client.request("POST", f"/v1/jobs/{job}/commands", {"command": command, "node": node})
    path = f"/v1/jobs/{job}/commands/{started['run']}"
    streams = _Streams(client, path)
    try:
        with interrupts.handled(lambda n, _: sys.exit(128 + n), signal.SIGTERM, signal.SIGHUP):
            return streams.relay()
    except BrokenPipeError:
        return READER_GONE
    except Conflict as error:
        output.note(f"spot-supervisor: {error}")
        return CUT_SHORT
    finally:
        streams.is_over = True
        with suppress(SupervisorError):  # without a pulse the command ends by itself
            client.request("DELETE", path)


class _Streams:
    def __init__(self, client: Client, path: str) -> None:
        self._client = client
        self._path = path
        self._read = self._taken = 0
        self._pulse_due = threading.Event()
        self._failure: SupervisorError | None = None
        self.is_over = False

    def relay(self) -> int:
        for work in (self._feed, self._pulse):
            threading.Thread(target=self._in_background, args=[work], daemon=True).start()
        while True:
            piece = self._next_piece()
            self._read, self._taken = self._read + 1, piece["taken"]
            if piece["code"] is None and self._read % (WINDOW // 2) == 0:
                self._pulse_due.set()
            for descriptor, stream in ((1, "stdout"), (2, "stderr")):
                write_all(descriptor, base64.b64decode(piece[stream]))
            if piece["code"] is not None:
                return int(piece["code"])

    def _next_piece(self) -> Json:
        give_up_at = time.monotonic() + (SILENCE_LIMIT_S if self._read else START_LIMIT_S)
        pause_s = SHORTEST_POLL_S
        while (piece := self._call("POST", f"output/{self._read}")) is None:
            if self._failure:
                raise self._failure
            if time.monotonic() > give_up_at:
                raise Failure(
                    "the machine has stopped answering; `supervisorctl events` may say why"
                    if self._read
                    else "the machine did not take the command; check that it reaches the bucket. "
                    "A machine that an earlier release launched takes no visitors"
                )
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.1, LONGEST_POLL_S)
        return dict(piece)

    def _in_background(self, work: Callable[[], None]) -> None:
        try:
            work()
        except SupervisorError as error:
            self._failure = error

    def _feed(self) -> None:
        number, data = 0, None
        while data != b"":
            data = _read_input()
            while number >= self._taken + WINDOW:
                time.sleep(SHORTEST_POLL_S)
            self._call("PUT", f"input/{number}", {"data": base64.b64encode(data).decode()})
            number += 1

    def _pulse(self) -> None:
        while True:
            self._pulse_due.wait(PULSE_EVERY_S)
            self._pulse_due.clear()
            self._call("PUT", "pulse", {"read": self._read})

    def _call(self, method: str, part: str, body: Json | None = None) -> Any:
        """Each is safe to repeat, so a daemon's restart does not end the command."""
        give_up_at = time.monotonic() + OUTAGE_LIMIT_S
        while not self.is_over:
            try:
                return self._client.request(method, f"{self._path}/{part}", body)
            except (Unreachable, NoReply, ApiError) as error:
                is_final = isinstance(error, ApiError) and error.status not in (503, 504)
                if is_final or time.monotonic() > give_up_at:
                    raise
                time.sleep(LONGEST_POLL_S)
        return None


def _read_input() -> bytes:
    """All that is ready, up to a piece: a pipe gives little at a time, and each piece is slow."""
    data = b""
    with suppress(OSError):
        while len(data) < PIECE_BYTES and select.select([0], [], [], 0.01 if data else None)[0]:
            if not (more := os.read(0, PIECE_BYTES - len(data))):
                break
            data += more
    return data
