"""Delivers the save signal to the trainer, wherever it sits in the tree of a user's script.

Signalling the whole group kills data loaders and `tee`, and with them the save. Signalling only
the top leaves it to each layer: a shell dies and tells nobody, torchrun signals each worker's whole
group, and accelerate kills its child after five seconds. So we look through the layers and signal
the trainers themselves. Shells are paused meanwhile, so that none starts the script's next command,
and they get the signal last. With no signal, a shell that watches the notice file is the trainer.
"""

import os
import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from workers.agent.nursery import is_alive, is_visitor
from workers.checkpoints.processes import being_written

SHELLS = frozenset({"ash", "bash", "dash", "fish", "ksh", "sh", "zsh"})
# Programs whose children do the work.
LAUNCHERS = frozenset({
    "accelerate", "accelerate-launch", "accelerate.commands.launch", "composer", "conda",
    "deepspeed", "deepspeed.launcher.launch", "dumb-init", "flock", "hatch", "horovodrun",
    "hydra_pmi_proxy", "just", "make", "mamba", "micromamba", "mpiexec", "mpiexec.hydra", "mpirun",
    "pdm", "pipenv", "pixi", "poetry", "prterun", "runuser", "setsid", "su", "sudo", "time",
    "timeout", "tini", "torch.distributed.launch", "torch.distributed.run", "torchrun", "uv", "uvx",
    "xargs", "xvfb-run",
})  # fmt: skip
# Programs that have nothing to save, and may be part of someone else's save.
UTILITIES = frozenset({
    "awk", "basename", "cat", "cp", "cut", "date", "dd", "dirname", "gawk", "grep", "gzip", "head",
    "ln", "ls", "mawk", "mkdir", "mv", "rm", "sed", "seq", "sleep", "sort", "sync", "tail", "tar",
    "tee", "touch", "tr", "ts", "wc", "yes",
})  # fmt: skip
# A launcher ends soon after its workers, and its exit code tells how they ended.
LAUNCHER_EXIT_LIMIT_S = 5
SCRIPT_LIMIT_BYTES = 2**20


class StopRequest:
    """Building one pauses the shells. Call `send`, then `advance` until it returns True."""

    def __init__(
        self, root: psutil.Process, save_signal: signal.Signals | None, saves_in: Path
    ) -> None:
        self._signal = save_signal
        self._shells: list[psutil.Process] = []
        self._launchers: list[psutil.Process] = []
        self._ending_launchers: list[psutil.Process] = []  # those that wait on no paused shell
        self._trainers: list[psutil.Process] = []
        self._utilities: list[psutil.Process] = []
        self._trainers_ended_at: float | None = None
        self._released = False
        self.code: int | None = None  # the trainer's own, where a paused shell kept it for us
        self._survey(root)
        self._spare_readers_of_output()
        handlers = list(filter(self._handles, self._trainers))
        # A monitor or a server dies of the signal, and that says nothing of the trainer's save.
        self._savers = [
            process
            for process in self._trainers
            if not handlers or process in handlers or being_written([process.pid], saves_in)
        ]
        self._was_handled = bool(handlers) and self._savers == handlers

    def send(self) -> None:
        _signal_all(self._trainers, self._signal)

    def is_saving(self) -> bool:
        return any(map(is_alive, self._trainers))

    def advance(self) -> bool:
        """Whether the trainers, and the shells with their traps, have all ended."""
        if self.is_saving():
            return False
        self._trainers_ended_at = self._trainers_ended_at or time.monotonic()
        if not self._released:
            waited_s = time.monotonic() - self._trainers_ended_at
            if waited_s < LAUNCHER_EXIT_LIMIT_S and any(map(is_alive, self._ending_launchers)):
                return False
            self._release()
        return not any(map(is_alive, self._shells))

    def was_orderly(self, code: int) -> bool:
        """Whether a trainer that ended with `code` chose its moment, and so tore no file."""
        return code == 0 or (self._was_handled and code - 128 == self._signal)

    def _release(self) -> None:
        self._released = True
        codes = [_unreaped_exit_code(process) for process in self._launchers + self._savers]
        self.code = max((code for code in codes if code is not None), default=None)
        last_signal = self._signal
        if self._trainers and last_signal in (None, signal.SIGINT):
            last_signal = signal.SIGTERM  # a shell shrugs off a SIGINT that its child survived
        # A shell runs its trap only once its command has ended.
        sleeps = [process for process in self._utilities if _is_long_sleep(process)]
        _signal_all(self._shells + self._launchers + sleeps, last_signal)
        _signal_all(self._shells, signal.SIGCONT)

    def _survey(self, process: psutil.Process) -> None:
        if not is_alive(process) or is_helper(process):
            return
        program = program_of(process)
        if program in SHELLS and self._signal is None and _names_notice_file(process):
            self._trainers.append(process)
            return
        if program in SHELLS:
            _signal_all([process], signal.SIGSTOP)  # first, or it could start one we do not see
        children = _children(process)
        if program in SHELLS:
            self._shells.append(process)
        elif program in UTILITIES:
            self._utilities.append(process)
            return
        elif children and (program in LAUNCHERS or self._only_launches(process)):
            self._launchers.append(process)
        else:
            self._trainers.append(process)
            return
        shells_before = len(self._shells)
        for child in children:
            self._survey(child)
        if program not in SHELLS and len(self._shells) == shells_before:
            self._ending_launchers.append(process)

    def _only_launches(self, process: psutil.Process) -> bool:
        """A script of the user's own that leaves the signal to Python processes below it."""
        return not self._handles(process) and any(
            self._handles(below) and _is_python(below) and not is_helper(below)
            for below in _children(process, recursive=True)
        )

    def _spare_readers_of_output(self) -> None:
        """In `train | filter`, a dead or paused filter would break the save."""
        pipes = {_pipe(process, 1) for process in self._trainers} - {None}
        others = {*self._trainers, *self._launchers, *self._shells, *self._utilities}
        while readers := {process for process in others if _pipe(process, 0) in pipes}:
            others -= readers
            pipes |= {_pipe(process, 1) for process in readers} - {None}
        _signal_all([shell for shell in self._shells if shell not in others], signal.SIGCONT)
        self._shells = [process for process in self._shells if process in others]
        self._launchers = [process for process in self._launchers if process in others]
        self._trainers = [p for p in self._trainers if p in others or self._handles(p)]

    def _handles(self, process: psutil.Process) -> bool:
        return has_handler(process.pid, self._signal)


def has_handler(pid: int, number: signal.Signals | None) -> bool:
    """Only Linux says."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        caught = int(status.partition(b"\nSigCgt:")[2].partition(b"\n")[0] or b"0", 16)
        return bool(number and caught >> (number - 1) & 1)
    return False


def _signal_all(processes: Iterable[psutil.Process], number: signal.Signals | None) -> None:
    if number is not None:
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)


def _children(process: psutil.Process, recursive: bool = False) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [child for child in process.children(recursive) if not is_visitor(child)]
    return []


def _arguments(process: psutil.Process) -> list[str]:
    with suppress(psutil.Error):
        return process.cmdline() or [process.name()]
    return [""]


def _is_python(process: psutil.Process) -> bool:
    return os.path.basename(_arguments(process)[0]).lower().startswith("python")


def program_of(process: psutil.Process) -> str:
    """The name of the executable or, for Python, of the script or module."""
    arguments = _arguments(process)
    if _is_python(process):
        arguments = [
            argument
            for before, argument in pairwise(arguments)
            if not argument.startswith("-") and before not in ("-W", "-X")
        ]
    return os.path.basename(arguments[0]) if arguments else ""


def is_helper(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        if process.name() == "pt_data_worker":
            return True
    return program_of(process).startswith("from multiprocessing.resource_tracker ")


def _is_long_sleep(process: psutil.Process) -> bool:
    """A short one is left to end by itself: under `set -e` its death would end the script."""
    is_short = re.fullmatch(r"(0?\.\d+|[01](\.0*)?)s?", " ".join(_arguments(process)[1:]))
    return program_of(process) == "sleep" and not is_short


def _names_notice_file(shell: psutil.Process) -> bool:
    """A shell's script is among its arguments, or a file that it holds open."""
    scripts = [os.fsencode(argument) for argument in _arguments(shell)]
    with suppress(psutil.Error):
        for opened in shell.open_files():
            with suppress(OSError), open(opened.path, "rb") as file:
                scripts.append(file.read(SCRIPT_LIMIT_BYTES))
    return any(b"SPOT_NOTICE_FILE" in script for script in scripts)


def _pipe(process: psutil.Process, descriptor: int) -> str | None:
    with suppress(OSError):
        if (target := os.readlink(f"/proc/{process.pid}/fd/{descriptor}")).startswith("pipe:"):
            return target
    return None


def _unreaped_exit_code(process: psutil.Process) -> int | None:
    with suppress(OSError, ValueError, IndexError):
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] == b"Z":
            code = os.waitstatus_to_exitcode(int(fields[49]))  # proc(5) numbers it 52
            return 128 - code if code < 0 else code
    return None
