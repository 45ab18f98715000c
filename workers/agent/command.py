"""One run of a user's script, with every process that it starts."""

import json
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from io import BufferedReader
from typing import cast

import msgspec
import psutil

from workers.agent import nursery
from workers.agent.log_writer import TAIL_CHARACTERS, LogWriter
from workers.agent.nursery import Launch

# Without these, `python train.py | tee log` and `python train.py; echo done` turn a crash into
# success.
BASH = ["bash", "-e", "-o", "pipefail", "-c"]
DRAIN_LIMIT_S = 10
EXCEPTION_CHARACTERS = 300
_STOPS_THERE = "failed, and a script stops there without set +e"
_USUAL_CAUSES = {
    signal.SIGKILL: ", which often means that memory ran out",
    signal.SIGPIPE: ": the end of a pipeline stopped reading; `set +o pipefail` allows that",
}


def for_bash(script: str) -> str:
    """Softens -e. What is added shares the script's first line, so line numbers hold."""
    on_error = []
    if re.search(r"\btrap\b", script):
        # The save signal cuts these short, and the script has yet to act on what its trap has set.
        on_error.append(
            'case $BASH_COMMAND in wait | "wait "* | "sleep "*) [ $? -le 128 ] || set +e; esac'
        )
    if (lines := script.rstrip().count("\n") + 1) > 1:
        # Commands such as `((n++))` and `grep` fail without a word.
        message = f"line $LINENO {_STOPS_THERE}: $BASH_COMMAND"
        on_error.append(f'[[ $- != *e* ]] || ((LINENO >= {lines})) || echo "{message}" >&2')
    return f"trap {shlex.quote('; '.join(on_error))} ERR; {script}" if on_error else script


def describe_failure(what: str, code: int, tail: str, exception: str | None = None) -> str:
    """The first line says how it ended, and the last is the program's own: a page shows both."""
    head = f"{what} {_describe_exit(code)}"
    before, _, last = tail.rpartition("\n")
    if found := re.fullmatch(rf"line (\d+) {re.escape(_STOPS_THERE)}: (.*)", last):
        head, tail = f"{head} at line {found[1]} ({found[2][:100]})", before
    if exception and exception[:EXCEPTION_CHARACTERS] not in with_tail(head, tail):
        head = f"{head}\n{exception[:EXCEPTION_CHARACTERS]}"
    return with_tail(head, tail)


def with_tail(head: str, tail: str) -> str:
    return f"{head}\n{tail[len(head) + 1 - TAIL_CHARACTERS :]}".strip()


def _describe_exit(code: int) -> str:
    with suppress(ValueError):
        number = signal.Signals(code - 128)
        return f"exited with code {code} ({number.name}{_USUAL_CAUSES.get(number, '')})"
    return f"exited with code {code}"


class Command:
    """Starts at once. `code` is as a shell gives it: 128 plus the number of a fatal signal."""

    def __init__(self, launch: Launch, output: LogWriter, on_exit: Callable[[], None]) -> None:
        self.code: int | None = None
        self.root: psutil.Process | None = None
        self._tag = launch.tag
        self._nursery = subprocess.Popen(
            [sys.executable, "-m", nursery.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._nursery.stdin
        assert self._nursery.stdout
        self._lifeline = self._nursery.stdin
        self._news = self._nursery.stdout
        self._relay = threading.Thread(target=self._relay_output, args=(output,), daemon=True)
        self._relay.start()
        with suppress(BrokenPipeError):
            # The standard encoder, because a file's name in a variable need not be valid text.
            self._lifeline.write(json.dumps(msgspec.structs.asdict(launch)).encode() + b"\n")
            self._lifeline.flush()
        pid = self._news.readline()
        with suppress(ValueError, psutil.Error):
            self.root = psutil.Process(int(pid))
        lost_code = 128 + signal.SIGKILL if pid else nursery.CANNOT_START
        threading.Thread(target=self._await_exit, args=(lost_code, on_exit), daemon=True).start()

    def pids(self) -> list[int]:
        """Empty once the script has ended, whatever it left behind."""
        with suppress(psutil.Error):
            if self.code is None:
                return [p.pid for p in psutil.Process(self._nursery.pid).children(recursive=True)]
        return []

    def is_over(self) -> bool:
        """Whether all that it left in the background has ended too."""
        return self._nursery.poll() is not None

    def drain(self, timeout_s: float) -> None:
        """Give something like a `tee` in the background time to pass on the last lines."""
        self._relay.join(timeout_s)

    def kill(self) -> None:
        """Returns once nothing is left, and all output has been read."""
        with suppress(BrokenPipeError):
            self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):
            self._nursery.wait(2 * nursery.KILL_LIMIT_S)
        nursery.kill_all(self._tag)
        self.drain(DRAIN_LIMIT_S)

    def _await_exit(self, lost_code: int, on_exit: Callable[[], None]) -> None:
        with self._news:
            self.code = int(self._news.readline() or lost_code)
        on_exit()
        self._nursery.wait()
        on_exit()

    def _relay_output(self, output: LogWriter) -> None:
        with cast(BufferedReader, self._nursery.stderr) as pipe:
            while data := pipe.read1(65536):
                output.write(data)
