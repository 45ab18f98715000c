"""Writes to a stalled job's log what its processes and GPUs were doing.

py-spy reads a stack from outside. Where it is missing or may not look, the process writes its own:
a job with `stall_after` runs with Python's faulthandler on, which does that at SIGABRT. The signal
also ends the process, so it comes last, when every other process is frozen and cannot react.
"""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from workers.agent.log_writer import LogWriter
from workers.agent.nursery import is_alive
from workers.agent.stopping import SHELLS, has_handler, is_helper, program_of

FAULTHANDLER = "PYTHONFAULTHANDLER"
MAX_LISTED = 100
MAX_STACKS = 32
MAX_COMMAND_CHARACTERS = 200
MAX_TOOL_CHARACTERS = 16_000
TOOL_LIMIT_S = 10
PART_LIMIT_S = 20  # for all the stacks from outside, and again for those from inside
ABORT_LIMIT_S = 3
RELAY_LIMIT_S = 0.5  # a process whose standard error goes to a file is never heard
_MAX_READ_BYTES = 1024 * 1024
_PYTHON = re.compile(r"python|pypy", re.IGNORECASE)


class Diagnosis:
    """Call `look`, `freeze` and `ask`, in that order. The last two leave the job fit to be killed.

    `presentable` masks a text and then cuts it, since half a secret would not be recognised.
    """

    def __init__(
        self,
        pids: Iterable[int],
        log: LogWriter,
        variables: dict[str, str],
        presentable: Callable[[str, int], str],
        given_up: threading.Event,
    ) -> None:
        self._log = log
        self._variables = variables
        self._presentable = presentable
        self._pids = list(pids)
        self._processes: list[psutil.Process] = []
        self._pythons: list[psutil.Process] = []
        self._unseen: list[psutil.Process] = []
        self._given_up = given_up

    def look(self) -> None:
        """All that can be learned without disturbing the job."""
        self._processes = _shallowest_first(self._pids)
        self._pythons = list(filter(_is_python, self._processes))
        self._list_processes()
        if tool := shutil.which("nvidia-smi", path=self._variables["PATH"]):
            self._say("the GPUs", self._run(tool)[1])
        give_up_at = time.monotonic() + PART_LIMIT_S
        wanted = [process for process in self._pythons if not is_helper(process)]
        wanted += [process for process in self._pythons if process not in wanted]
        stacks: dict[str, int] = {}
        for process in wanted[:MAX_STACKS]:
            in_time = time.monotonic() < give_up_at and not self._given_up.is_set()
            if not (in_time and self._spy_on(process, stacks)):
                self._unseen.append(process)
        if left_out := len(wanted[MAX_STACKS:]):
            self._say(f"the stacks of {left_out} more Python processes are left out")

    def freeze(self) -> None:
        """Not the likes of `tee`, through which a stack may have to pass."""
        for process in self._processes:
            with suppress(psutil.Error):
                if process in self._pythons or program_of(process) in SHELLS:
                    process.suspend()

    def ask(self) -> None:
        """Has each process that py-spy did not read write its own stack, and die."""
        give_up_at = time.monotonic() + PART_LIMIT_S
        # Children first: a parent's death can signal them, frozen or not.
        for process in reversed(self._unseen):
            if self._given_up.is_set() or time.monotonic() > give_up_at:
                return
            if not _has_faulthandler(process):
                self._say(f"no stack of process {process.pid}: install py-spy in `setup` to get it")
                continue
            self._say(f"the stack of process {process.pid}, by Python's faulthandler")
            with suppress(psutil.Error):
                _forbid_core_dump(process)
                written = self._log.written_bytes
                process.send_signal(signal.SIGABRT)
                process.resume()
                self._await_last_words(process, written)

    def _list_processes(self) -> None:
        lines = [f"{'PID':>8} {'PARENT':>8} {'STATE':<10} {'CPU':>5} {'MEMORY':>9}  COMMAND"]
        listed = self._processes[:MAX_LISTED]
        for process in listed:
            with suppress(psutil.Error):
                process.cpu_percent()
        self._given_up.wait(0.25)  # what tells a spinning process from a waiting one
        for process in listed:
            with suppress(psutil.Error):
                # Masked before its lines are joined, for a secret may have several.
                command = self._presentable(" ".join(process.cmdline()), MAX_COMMAND_CHARACTERS)
                lines.append(
                    f"{process.pid:>8} {process.ppid():>8} {process.status():<10}"
                    f" {process.cpu_percent():>4.0f}% {process.memory_info().rss / 1e6:>6.0f} MB "
                    f" {' '.join(command.split())}"
                )
        if more := len(self._processes) - len(listed):
            lines.append(f"and {more} more")
        if listed:
            self._say("the processes", "\n".join(lines))
        else:
            self._say("the job's processes cannot be seen from outside its container")

    def _spy_on(self, process: psutil.Process, stacks: dict[str, int]) -> bool:
        if not (tool := self._find_py_spy(process)):
            return False
        # Pausing a process that is stuck in a driver would hang py-spy as well.
        worked, text = self._run(tool, "dump", "--nonblocking", "--pid", str(process.pid))
        if not (worked and (start := text.find("\nThread ")) >= 0):
            first_line = text.strip().partition("\n")[0]
            self._say(f"py-spy could not read process {process.pid}: {first_line}")
            return False
        threads = text[start + 1 :]
        twin = stacks.setdefault(re.sub(r"(?m)^Thread \w+", "", threads), process.pid)
        if twin == process.pid:
            self._say(f"the stack of process {process.pid}, by py-spy", threads)
        else:
            self._say(f"the stack of process {process.pid} is the same as that of {twin}")
        return True

    def _find_py_spy(self, process: psutil.Process) -> str | None:
        """The job's own, or the machine's. The machine's can also see into a container."""
        folders = []
        with suppress(psutil.Error, IndexError):
            beside_python = Path(process.cwd(), process.cmdline()[0]).parent
            folders += [str(beside_python), process.environ().get("PATH", "")]
        folders += [self._variables["PATH"], os.path.dirname(sys.executable)]
        return shutil.which("py-spy", path=os.pathsep.join(filter(None, folders)))

    def _run(self, *argv: str) -> tuple[bool, str]:
        """Not subprocess.run, which waits for ever for a tool that is stuck in a driver."""
        try:
            with tempfile.TemporaryFile() as output:
                tool = subprocess.Popen(
                    argv,
                    env=self._variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                try:
                    tool.wait(TOOL_LIMIT_S)
                except subprocess.TimeoutExpired:
                    os.killpg(tool.pid, signal.SIGKILL)
                    threading.Thread(target=tool.wait, daemon=True).start()
                    return False, f"{Path(argv[0]).name} did not answer in {TOOL_LIMIT_S} s"
                output.seek(0)
                text = output.read(_MAX_READ_BYTES).decode(errors="replace")
        except OSError as error:
            return False, f"cannot run {argv[0]}: {error.strerror}"
        shown = self._presentable(text, MAX_TOOL_CHARACTERS)
        is_cut = len(shown) == MAX_TOOL_CHARACTERS
        return tool.returncode == 0, shown + ("\n[the rest is left out]" if is_cut else "")

    def _await_last_words(self, process: psutil.Process, before: int) -> None:
        """Until its output has come through, so that stacks are not mixed."""
        give_up_at = time.monotonic() + ABORT_LIMIT_S
        written = before
        while time.monotonic() < give_up_at and not self._given_up.wait(0.1):
            if not is_alive(process):
                if before < written == self._log.written_bytes:
                    return
                give_up_at = min(give_up_at, time.monotonic() + RELAY_LIMIT_S)
            written = self._log.written_bytes

    def _say(self, heading: str, text: str = "") -> None:
        self._log.remark(f"{heading}:\n{text.rstrip()}" if text else heading)


def _shallowest_first(pids: list[int]) -> list[psutil.Process]:
    """So that the ranks come before their data loaders."""
    found, parents = [], {}
    for pid in pids:
        with suppress(psutil.Error):
            if is_alive(process := psutil.Process(pid)):
                parents[pid] = process.ppid()
                found.append(process)

    def depth(process: psutil.Process) -> int:
        pid, count = process.pid, 0
        while pid in parents and count <= len(parents):
            pid, count = parents[pid], count + 1
        return count

    return sorted(found, key=depth)


def _is_python(process: psutil.Process) -> bool:
    """By its executable, since a process may rename itself."""
    with suppress(psutil.Error):
        return bool(_PYTHON.match(os.path.basename(process.exe())))
    return False


def _has_faulthandler(process: psutil.Process) -> bool:
    if sys.platform == "linux":
        return has_handler(process.pid, signal.SIGABRT)
    with suppress(psutil.Error):
        return bool(process.environ().get(FAULTHANDLER))
    return False


def _forbid_core_dump(process: psutil.Process) -> None:
    """A trainer's could fill the disk. Linux takes a limit of 1 to forbid piping one, too."""
    if sys.platform == "linux":
        with suppress(OSError):
            Path(f"/proc/{process.pid}/coredump_filter").write_text("0")
        with suppress(OSError, ValueError):
            resource.prlimit(process.pid, resource.RLIMIT_CORE, (1, 1))
