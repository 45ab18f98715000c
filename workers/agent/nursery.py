"""The parent of one command. It adopts every orphan, so that none can slip out of sight.

The agent writes a Launch to its standard input, and reads back two lines: the command's process
id, then its exit code. Standard error carries the command's output. When standard input closes,
because the agent wants it or has died, everything below is killed.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import msgspec
import psutil

from workers.agent.venue import VISIT_LABEL

# Marks the job's processes where adoption cannot: on macOS, and after the nursery itself is killed.
TAG_VARIABLE = "SPOT_PROCESS_TAG"
KILL_LIMIT_S = 30  # a process stuck in a driver may never die
CANNOT_START = 127
_PR_SET_CHILD_SUBREAPER = 36


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    argv: list[str]
    env: dict[str, str]
    cwd: str
    tag: str
    input: str = ""
    kill_argv: list[str] = []  # ends what is not our descendant: a container


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def has_tag(process: psutil.Process, tag: str) -> bool:
    try:
        return process.environ().get(TAG_VARIABLE, "").startswith(tag)
    except (psutil.Error, OSError):
        return False


def is_visitor(process: psutil.Process) -> bool:
    """A container's first process adopts what a visitor leaves running, which is not the job's."""
    try:
        return f"/{VISIT_LABEL}/" in process.environ().get(TAG_VARIABLE, "")
    except (psutil.Error, OSError):
        return False


def kill_all(tag: str, ancestor: psutil.Process | None = None) -> None:
    """Kill what carries the tag or descends from `ancestor`, until nothing does."""
    give_up_at = time.monotonic() + KILL_LIMIT_S
    while time.monotonic() < give_up_at:
        found = ancestor.children(recursive=True) if ancestor else []
        for pid in psutil.pids():
            with suppress(psutil.Error):
                if has_tag(process := psutil.Process(pid), tag):
                    found.append(process)
        if not (living := [process for process in found if is_alive(process)]):
            return
        for process in living:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _tell(number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(1, b"%d\n" % number)


def _feed(command: "subprocess.Popen[bytes]", text: str) -> None:
    assert command.stdin
    with suppress(BrokenPipeError), command.stdin:
        command.stdin.write(text.encode(errors="surrogateescape"))


def _kill_on_hangup(launch: Launch) -> None:
    while os.read(0, 1):
        pass
    if launch.kill_argv:
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(launch.kill_argv, capture_output=True, timeout=KILL_LIMIT_S)
    kill_all(launch.tag, psutil.Process())


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A handler, because the command would inherit an ignored signal.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    launch = Launch(**json.loads(sys.stdin.buffer.readline()))
    try:
        command = subprocess.Popen(
            launch.argv,
            env={**launch.env, TAG_VARIABLE: launch.tag},
            cwd=launch.cwd,
            stdin=subprocess.PIPE if launch.input else subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        print(f"cannot start the command: {error}", file=sys.stderr, flush=True)
        return
    _tell(command.pid)
    threading.Thread(target=_kill_on_hangup, args=(launch,), daemon=True).start()
    if launch.input:
        _feed(command, launch.input)
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == command.pid:
                code = os.waitstatus_to_exitcode(status)
                _tell(128 - code if code < 0 else code)


if __name__ == "__main__":
    main()
