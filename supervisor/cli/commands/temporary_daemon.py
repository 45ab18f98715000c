"""A daemon that lasts as long as any command that needs it.

Each such command holds a shared lock. The daemon waits for the exclusive one and then stops, so
several commands can share it, and it never outlives them, however they end.
"""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from supervisor.cli.errors import BadInput, Failure
from supervisor.client import Client, Unreachable
from supervisor.home import state_folder

START_PATIENCE_S = 180
STOP_PATIENCE_S = 30
_USERS_LOCK = "users.lock"
_LOG = "daemon.log"


@contextmanager
def daemon_in(home: Path, before_it_stops: Callable[[], None] = lambda: None) -> Iterator[bool]:
    """Starts one unless one is running. Gives whether it did."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home / _USERS_LOCK).open("w") as users:
        fcntl.flock(users, fcntl.LOCK_SH)
        process = None
        try:
            with (home / "start.lock").open("w") as starting:
                fcntl.flock(starting, fcntl.LOCK_EX)
                if not _answers(home):
                    process = _start(home)
                    _wait_until_up(process, home)
            yield process is not None
        finally:
            if _is_temporary(home) and _lock_if_free(users):  # this was its last user
                before_it_stops()
                if process:
                    _stop(process)


def _answers(home: Path) -> bool:
    try:
        Client(home=home, timeout_s=STOP_PATIENCE_S).request("GET", "/healthz")
    except Unreachable:
        return False
    return True


def _start(home: Path) -> subprocess.Popen[bytes]:
    with (home / _LOG).open("w") as log:
        _lock_if_free(log)  # the daemon inherits it, which marks it as temporary
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"SPOT_HOME": str(home)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for the command, which still needs the daemon
        )


def _wait_until_up(process: subprocess.Popen[bytes], home: Path) -> None:
    give_up_at = time.monotonic() + START_PATIENCE_S
    while not _answers(home):
        if process.poll() is not None:
            _, said, why = (home / _LOG).read_text(errors="replace").rpartition("Error: ")
            kind = BadInput if process.returncode == BadInput.exit_code else Failure
            raise kind(f"the daemon did not start: {why.strip() if said else f'see {home / _LOG}'}")
        if time.monotonic() > give_up_at:
            raise Failure(f"the daemon did not start in {START_PATIENCE_S}s; see {home / _LOG}")
        time.sleep(0.05)


def _is_temporary(home: Path) -> bool:
    with suppress(FileNotFoundError), (home / _LOG).open() as log:
        return not _lock_if_free(log)
    return False


def _lock_if_free(file: TextIO) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_PATIENCE_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _stop_when_unused() -> None:
    # Held until this process ends, so that a newcomer waits and then starts its own daemon.
    fcntl.flock(os.open(state_folder() / _USERS_LOCK, os.O_WRONLY), fcntl.LOCK_EX)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    from supervisor.cli.main import main

    threading.Thread(target=_stop_when_unused, daemon=True).start()
    main(["serve"])
