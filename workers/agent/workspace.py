"""The folders and variables that a job sees."""

import os
import pwd
import secrets
import shutil
import stat
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from workers.storage.protocol import Assignment, Boot, Task

# Below the ephemeral range of Linux and macOS, where an outgoing connection could hold the port.
MASTER_PORTS = range(20000, 32000)
# A socket's path may have 103 bytes, and Python's multiprocessing adds 32 to TMPDIR.
MAX_TMPDIR_BYTES = 64
SHORT_LINKS = Path("/tmp")
SHORT_LINK_PREFIX = "spot-tmpdir-"
_AGENT_VARIABLES = ("SPOT_JOB_KEY", "SPOT_METADATA_URL")


class Workspace:
    def __init__(self, root: Path, boot: Boot | None = None) -> None:
        self.root = root
        self._is_command = bool(boot and boot.starts_as_command)
        # A local machine is the user's computer.
        self._is_shared = bool(boot and (boot.shares_host or boot.cloud == "local"))
        self._own_folder = root.parent if self._is_command else root  # with the job's home
        self._tmp_handle: int | None = None
        self.report_file = root / "report.json"
        self.scratch = root / "scratch"
        self.downloads = root / "downloads"
        # All that the job may touch is under one folder: a container gets it as one mount, within
        # which a rename is still a rename.
        self.shared = root / "job"
        self.workdir = self.shared / "workdir"
        self.checkpoints = self.shared / "checkpoints"
        self.outputs = self.shared / "outputs"
        self.tmp = self.shared / "tmp"
        # The job's own Python, first on its PATH. Absent where the image's own serves.
        self.python_env = self.shared / "python"
        self.notice_file = self.shared / "notice"
        self.progress_file = self.shared / "progress"
        self.metrics_file = self.shared / "metrics.jsonl"
        self.tmp_link: Path | None = None
        self.container_links: dict[Path, Path] = {}  # made inside it, with their targets
        self.container_folders: dict[Path, Path] = {}  # its paths, and the folders that hold them
        self._progress: float | None = None
        for folder in (self.scratch, self.downloads, self.workdir, self.checkpoints, self.outputs):
            folder.mkdir(parents=True, exist_ok=True)

    def is_ours(self, path: Path) -> bool:
        """Whether it ends with the machine, so that what is there may be replaced."""
        return not self._is_shared or path.resolve().is_relative_to(self._own_folder)

    def reset_for_attempt(self) -> None:
        self._progress = None
        recreate(self.tmp)
        for path in (self.notice_file, self.progress_file, self.metrics_file):
            with suppress(OSError):
                path.unlink()
        with suppress(OSError):
            self.metrics_file.touch()
        if len(bytes(self.tmp)) <= MAX_TMPDIR_BYTES:
            return
        if self._is_command and (handles := Path(f"/proc/{os.getpid()}/fd")).is_dir():
            # A short path for which nothing is made outside our own folder.
            self._tmp_handle = os.open(self.tmp, os.O_RDONLY)
            self.tmp_link = handles / str(self._tmp_handle)
        else:
            self.tmp_link = _short_link_to(self.tmp)
            self.container_links[self.tmp_link] = self.tmp

    def clean_after_attempt(self) -> None:
        if self._tmp_handle is not None:
            os.close(self._tmp_handle)
        elif self.tmp_link:
            self.tmp_link.unlink(missing_ok=True)
        self.tmp_link = self._tmp_handle = None
        self.container_links = {}

    def progress(self) -> float | None:
        """The last figure that made sense, for the job may be half-way through writing one."""
        with suppress(OSError, ValueError, IndexError):
            if stat.S_ISREG((found := self.progress_file.stat()).st_mode):
                with self.progress_file.open("rb") as file:
                    file.seek(max(0, found.st_size - 256))  # the last line, if the job appends
                    text = file.read(256).decode("utf-8-sig", "replace").strip().splitlines()[-1]
                value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
                if 0 <= value <= 1.001:
                    self._progress = min(value, 1)
        return self._progress

    def attempt_defaults(self, assignment: Assignment) -> dict[str, str]:
        """Variables that the job's own `envs` may replace."""
        return {
            "TMPDIR": str(self.tmp_link or self.tmp),
            # The agent alone decides when a save has taken too long.
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(int(max(600, assignment.stop_grace_s))),
        }

    def attempt_variables(
        self,
        job: str,
        assignment: Assignment,
        rank: int,
        checkpoint_dir: Path,
        resume_from: Path | None,
    ) -> dict[str, str]:
        port = MASTER_PORTS[(zlib.crc32(job.encode()) + assignment.number) % len(MASTER_PORTS)]
        return {
            "CHECKPOINT_DIR": str(checkpoint_dir),
            "OUTPUT_DIR": str(self.outputs),
            "RESUME_FROM": str(resume_from or ""),
            "SPOT_NOTICE_FILE": str(self.notice_file),
            "SPOT_PROGRESS_FILE": str(self.progress_file),
            "SPOT_METRICS_FILE": str(self.metrics_file),
            "SPOT_CHECKPOINT_INTERVAL": str(max(1, round(assignment.checkpoint_interval_s))),
            "SPOT_ATTEMPT": str(assignment.number),
            "SPOT_NODE_IPS": "\n".join(assignment.addresses),
            "NUM_NODES": str(len(assignment.members)),
            "NODE_RANK": str(rank),
            "MASTER_ADDR": assignment.addresses[0],
            "MASTER_PORT": str(port),
        }

    def machine_variables(self) -> dict[str, str]:
        """The agent's environment, less what is there only for the agent."""
        variables = {
            name: value
            for name, value in os.environ.items()
            if name not in _AGENT_VARIABLES and _is_text(name + value)
        }
        for name in ("PATH", "PYTHONPATH", "VIRTUAL_ENV"):
            folders = variables.pop(name, "").split(os.pathsep)
            if kept := [folder for folder in folders if folder and not self._is_the_agents(folder)]:
                variables[name] = os.pathsep.join(kept)
        with suppress(KeyError):  # systemd sets neither for a system service
            account = pwd.getpwuid(os.getuid())
            variables = {"HOME": account.pw_dir, "USER": account.pw_name, **variables}
        return {"PATH": os.defpath, **variables}

    def _is_the_agents(self, path: str) -> bool:
        folder = Path(os.path.realpath(path))
        return folder.is_relative_to(self.root) or folder == Path(__file__).resolve().parents[2]


def job_variables(boot: Boot, task: Task) -> dict[str, str]:
    """Those that `setup` sees too."""
    variables = {"SPOT_JOB_ID": boot.job, "SPOT_NUM_GPUS": str(boot.gpus)}
    if task.array_index is not None:
        variables["SPOT_ARRAY_INDEX"] = str(task.array_index)
    if task.array_size is not None:
        variables["SPOT_ARRAY_SIZE"] = str(task.array_size)
    return variables


def recreate(folder: Path) -> None:
    """What cannot be removed stays: a container may have left files that belong to root."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)


def _is_text(value: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in value)


def _short_link_to(target: Path) -> Path:
    # Under the daemon's systemd unit /tmp is read-only, and $TMPDIR names another short folder.
    folder = SHORT_LINKS if os.access(SHORT_LINKS, os.W_OK) else Path(tempfile.gettempdir())
    _remove_dangling_links(folder)
    link = folder / f"{SHORT_LINK_PREFIX}{secrets.token_hex(6)}"
    link.symlink_to(target)
    return link


def _remove_dangling_links(folder: Path) -> None:
    """A local instance that is killed leaves its link behind."""
    for link in folder.glob(f"{SHORT_LINK_PREFIX}*"):
        with suppress(OSError):
            if link.is_symlink() and not link.exists():
                link.unlink()
