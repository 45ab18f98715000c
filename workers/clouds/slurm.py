"""A Slurm job from the inside. The batch script notes in a folder which signals have come.

Those are heard at once. Slurm itself is asked seldom, since one controller serves every job.
"""

import ipaddress
import math
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from workers.clouds.base import Cloud
from workers.storage.protocol import Notice

ASK_EVERY_S = 120  # an administrator can change the time limit
ASK_UNGUARDED_EVERY_S = 10  # with no step left to hear a preemption
ASK_LIMIT_S = 5


class Adapter(Cloud):
    poll_s = 0.25

    def __init__(self, metadata_url: str, settings: dict[str, str]) -> None:
        super().__init__(metadata_url, settings)
        self._folder = Path(os.environ["SPOT_SLURM_FOLDER"])
        job = self._folder / "job"
        self._job_id, self._node, self._path, _ = os.fsdecode(job.read_bytes()).split("\0")
        self._ends_at = job.stat().st_mtime + float(settings["limit_s"])  # until Slurm says
        self._is_preempted: bool | None = None  # None while Slurm does not answer
        self._asked_at = -math.inf

    def notice(self) -> Notice | None:
        now, stop_s = time.time(), float(self.settings["stop_s"])
        if ending_at := self._noted_at("ending"):
            return Notice(kind="eviction", seen_at=now, deadline=ending_at + stop_s)

        step_ended_at = self._noted_at("step-ended")
        pause_s = ASK_UNGUARDED_EVERY_S if step_ended_at else ASK_EVERY_S
        if now - self._asked_at > pause_s or self._asked_at < (step_ended_at or -math.inf) <= now:
            self._ask(now)

        if self._is_preempted:
            # However short the grace time, SIGKILL comes no sooner than this.
            deadline = max(self._ends_at, now + stop_s)
            return Notice(kind="eviction", seen_at=now, deadline=deadline)
        if self._is_preempted is None and step_ended_at and self._step_got_sigterm():
            deadline = step_ended_at + float(self.settings["notice_s"])
            return Notice(kind="eviction", seen_at=now, deadline=deadline)
        if now >= self._ends_at - float(self.settings["lead_s"]):
            return Notice(kind="eviction", seen_at=now, deadline=self._ends_at, planned=True)
        return None

    def address(self) -> str:
        """The one by which Slurm reaches the node, since its host name may lead elsewhere."""
        name = socket.gethostname()
        with suppress(OSError, IndexError):
            query = ("--Node", f"--nodes={self._node}", "--Format=NodeAddr:|")
            name = self._fields("sinfo", *query)[0]
        address = socket.getaddrinfo(name, None, socket.AF_INET)[0][4][0]
        # Debian's /etc/hosts sends a host's own name to loopback, and its peers know better.
        return name if ipaddress.ip_address(address).is_loopback else str(address)

    def remove_machine(self) -> None:
        """The job ends with its script."""

    def _ask(self, now: float) -> None:
        self._asked_at = now
        try:
            query = (f"--jobs={self._job_id}", "--Format=EndTime:|,PreemptTime:|")
            ends_at, preempted_at = self._fields("squeue", *query)
        except (OSError, ValueError):
            self._is_preempted = self._is_preempted or None
            return
        self._ends_at = float(ends_at) if ends_at.isdigit() else math.inf
        self._is_preempted = ends_at.isdigit() and preempted_at.isdigit() and int(preempted_at) > 0

    def _fields(self, command: str, *arguments: str) -> list[str]:
        """Those of the first line."""
        try:
            result = subprocess.run(
                [command, "--all", "--noheader", *arguments],
                env=_without_overrides() | {"PATH": self._path, "SLURM_TIME_FORMAT": "%s"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=ASK_LIMIT_S,
                check=True,
            )
        except subprocess.SubprocessError as error:
            raise OSError(str(error)) from error
        return result.stdout.partition("\n")[0].split("|")[:-1]

    def _step_got_sigterm(self) -> bool:
        return int((self._folder / "step-ended").read_text()) == 128 + signal.SIGTERM

    def _noted_at(self, name: str) -> float | None:
        with suppress(FileNotFoundError):
            return (self._folder / name).stat().st_mtime
        return None


def _without_overrides() -> dict[str, str]:
    """A site's profile may set filters and formats for these commands."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("SINFO_", "SQUEUE_"))}
