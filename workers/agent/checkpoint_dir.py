"""Where CHECKPOINT_DIR is, for a job that names it with `checkpoint.dir`.

Every attempt begins by emptying that folder, so the agent must be sure that it is the job's own.
"""

import os
import shutil
from pathlib import Path

from workers.agent.fetching import SetupFailed
from workers.agent.workspace import Workspace, recreate
from workers.storage.protocol import Boot, Task

_OWNER = "checkpoints-of"  # beside a folder that a link leads to; holds the job's id


class CheckpointDir:
    def __init__(self, workspace: Workspace, boot: Boot, task: Task) -> None:
        self._workspace = workspace
        self._job = boot.job
        self._setting = setting = task.checkpoint_dir
        self._in_container = task.container is not None
        if setting and task.container and setting.startswith("~/"):
            setting = f"/root/{setting[2:]}"
        named = setting and os.path.normpath(workspace.workdir / os.path.expanduser(setting))
        self.path = Path(named or workspace.checkpoints)  # as the job knows it
        # A container has its own files. The last part may be a link that an attempt has made.
        is_reachable = self.path.is_relative_to(workspace.shared) or (
            workspace.is_ours(self.path.parent) and not task.container
        )
        self.folder = self.path if is_reachable else workspace.checkpoints
        self.seed = workspace.root / "seed" if setting else None

    def set_aside_seed(self) -> None:
        """After `setup`. What the code or `setup` put there is given to each fresh start."""
        if not self.seed:
            return
        if self.seed.exists() and not self.folder.is_relative_to(self._workspace.workdir):
            return  # after a reboot; what is there now, the job's attempts wrote
        recreate(self.seed)
        if self.folder != self.path:
            self._check_may_link()
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            children = list(self.folder.iterdir())
            if children and not self._is_in_workdir():
                raise self._refusal("already holds files, which a restore would delete")
            for child in children:
                shutil.move(child, self.seed)
        except OSError as error:
            raise self._refusal(f"cannot be used: {error.strerror}") from error

    def link(self) -> None:
        """Before each attempt. The link may still lead to the last local machine's disk."""
        if self.folder == self.path:
            return
        if self._in_container:
            self._workspace.container_links[self.path] = self.folder
            return
        self.folder.with_name(_OWNER).write_text(self._job)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.is_symlink():
            self.path.unlink()
        elif self.path.exists():
            self.path.rmdir()
        self.path.symlink_to(self.folder)

    def as_seen(self, path: Path) -> Path:
        return self.path / path.relative_to(self.folder)

    def _is_in_workdir(self) -> bool:
        workdir = self._workspace.workdir
        is_mounted = self.folder.stat().st_dev != workdir.stat().st_dev
        return self.folder.resolve().is_relative_to(workdir.resolve()) and not is_mounted

    def _check_may_link(self) -> None:
        if self._in_container or not self.path.exists():
            return
        if self.path.is_symlink():
            owner = self.path.resolve().with_name(_OWNER)
            if not owner.is_file() or owner.read_text() != self._job:
                raise self._refusal("is a link that belongs to another job, or to you")
        elif not self.path.is_dir() or any(self.path.iterdir()):
            raise self._refusal("already holds files, which a restore would delete")

    def _refusal(self, problem: str) -> SetupFailed:
        return SetupFailed(f"checkpoint.dir {self._setting} {problem}; name another folder")
