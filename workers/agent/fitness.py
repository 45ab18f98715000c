"""What is done to a rented machine at each boot, around the job's `setup`."""

import os
import shutil
from pathlib import Path

from workers.agent.fetching import SetupFailed
from workers.agent.reporting import Reporter
from workers.agent.workspace import Workspace, recreate
from workers.machine import cuda, gpus, nvme
from workers.machine.host import Unfit, host_of
from workers.storage.protocol import Boot, Task

MAX_REBOOTS = 3  # with no checkpoint between them


class Fitness:
    """Changes nothing on a machine that is not ours."""

    def __init__(self, boot: Boot, root: Path) -> None:
        self._boot = boot
        host = host_of(boot, root, dict(os.environ))
        self._host = None if boot.starts_as_command else host
        # A shared host may show its other tenants' GPUs too.
        self._gpu_host = None if boot.shares_host else host
        self._root = root
        self._nvme_problem: str | None = None
        self._gpus_checked = False

    def open_workspace(self) -> Workspace:
        if not self._host:
            return Workspace(self._root, self._boot)
        has_run = nvme.was_considered(self._host)
        try:
            nvme.take_up(self._host, self._boot.disk_gb)
        except (Unfit, OSError) as error:
            self._nvme_problem = str(error)
        workspace = Workspace(self._root, self._boot)
        if has_run:  # if the NVMe has lost the report, this has it read from the bucket
            workspace.report_file.touch()
        return workspace

    def is_rebooting(self) -> bool:
        return self._host is not None and self._host.is_rebooting()

    def note_boot(self, reporter: Reporter, workspace: Workspace) -> None:
        """A reboot ends all that `setup` mounted or started, so the machine is not ready."""
        report, boot_id = reporter.report, self._host.boot_id() if self._host else ""
        if report.boot_id and report.boot_id != boot_id:
            if not report.rebooting:  # what was written last may be torn, and pip would trust it
                shutil.rmtree(workspace.python_env, ignore_errors=True)
                recreate(workspace.scratch)
            how = "has rebooted" if report.rebooting else "was reset without warning"
            reporter.note("rebooted", f"the machine {how}, and is being set up again")
            reporter.update(ready_at=None, reboots=report.reboots + 1, boot_id=boot_id)
        reporter.update(boot_id=boot_id, rebooting=False)
        if (count := reporter.report.reboots) > MAX_REBOOTS:
            raise SetupFailed(
                f"the machine has rebooted {count} times with no checkpoint in between; `setup`"
                " runs again after each boot, so it may reboot only when it has changed something"
            )
        if self._nvme_problem:
            reporter.note("nvme_unused", f"the job uses the slower disk: {self._nvme_problem}")

    def before_setup(self, task: Task) -> None:
        """Raises Unfit."""
        if host := self._host:
            host.await_upgrades()
            if not task.container:
                cuda.demote(host)
            setup_may_install_driver = task.setup and not task.container
            if setup_may_install_driver and not host.which("nvidia-smi"):
                return
        self.check_gpus()

    def check_gpus(self) -> None:
        if self._gpu_host and not self._gpus_checked:
            gpus.check(self._gpu_host, self._boot.accelerator, self._boot.gpus)
            self._gpus_checked = True
