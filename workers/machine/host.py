"""The operating system under the agent."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from workers.storage.protocol import Boot

# Where the boot script has the agent work. What precedes it is "/", or a simulated machine's root.
WORK_FOLDER = "var/lib/spot-supervisor/work"
COMMAND_LIMIT_S = 120
INSTALL_LIMIT_S = 900
UPGRADE_POLL_S = 1
PACKAGE_LOCK_WAIT_S = 600  # an image's own upgrades may hold the lock for the first minutes


class Unfit(Exception):
    """This machine cannot run the job, though another might."""


class Host:
    """A machine that is ours to change."""

    is_shared = False  # with other people, or with other agents

    def __init__(self, root: Path, variables: dict[str, str]) -> None:
        self.root = root
        self.variables = variables

    @classmethod
    def find(cls, cloud: str, work: Path, variables: dict[str, str]) -> "Host | None":
        """None on the user's own computer, and for an agent that no boot script started."""
        if cloud == "local" or not str(work).endswith(f"/{WORK_FOLDER}"):
            return None
        return cls(Path(str(work).removesuffix(WORK_FOLDER)), variables)

    def which(self, program: str) -> str | None:
        return shutil.which(program, path=self.variables.get("PATH", os.defpath))

    def run(self, *argv: str | Path, limit_s: float = COMMAND_LIMIT_S) -> str:
        """Returns the program's output. Raises Unfit with its last words."""
        name = f"`{Path(argv[0]).name}`"
        try:
            result = subprocess.run(
                argv,
                env=self.variables | {"DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C"},
                cwd=self.root,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=limit_s,
            )
        except subprocess.TimeoutExpired as error:
            raise Unfit(f"{name} took more than {limit_s:g} s") from error
        except OSError as error:
            raise Unfit(f"cannot run {name}: {error.strerror}") from error
        if result.returncode:
            said = result.stderr.strip() or result.stdout.strip()
            last_line = said.rpartition("\n")[2] or f"exit code {result.returncode}"
            raise Unfit(f"{name} failed: {last_line}")
        return result.stdout

    def succeeds(self, *argv: str | Path) -> bool:
        with suppress(Unfit):
            self.run(*argv)
            return True
        return False

    def write(self, path: str, text: str) -> None:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def boot_id(self) -> str:
        with suppress(OSError):
            return (self.root / "proc/sys/kernel/random/boot_id").read_text().strip()
        return ""

    def is_rebooting(self) -> bool:
        with suppress(Unfit):
            jobs = self.run("systemctl", "list-jobs", "--no-legend", limit_s=2).split()
            return "reboot.target" in jobs or "kexec.target" in jobs
        return False

    def await_upgrades(self) -> None:
        """The boot script turns them off, but one may have started before it ran."""
        give_up_at = time.monotonic() + PACKAGE_LOCK_WAIT_S
        query = ("systemctl", "list-units", "--no-legend", "--state=activating", "apt-daily*")
        with suppress(Unfit):
            while self.run(*query).strip() and time.monotonic() < give_up_at:
                time.sleep(UPGRADE_POLL_S)

    def install(self, *packages: str) -> None:
        if self.which("apt-get"):
            self.succeeds("apt-get", "-q", "update")  # one broken source must not stop the rest
            wait = f"DPkg::Lock::Timeout={PACKAGE_LOCK_WAIT_S}"
            self.run("apt-get", "-qy", "-o", wait, "install", *packages, limit_s=INSTALL_LIMIT_S)
        elif self.which("dnf"):
            self.run("dnf", "-qy", "install", *packages, limit_s=INSTALL_LIMIT_S)
        else:
            raise Unfit("the image has neither apt-get nor dnf")


class BorrowedHost(Host):
    """Where the agent was started as a command. It may run programs, and change nothing."""

    def __init__(self, work: Path, variables: dict[str, str], *, is_shared: bool) -> None:
        super().__init__(work, variables)
        self.is_shared = is_shared

    def install(self, *packages: str) -> None:
        raise Unfit(f"it lacks {', '.join(packages)}")


def host_of(boot: Boot, work: Path, variables: dict[str, str]) -> Host | None:
    if boot.starts_as_command:
        return BorrowedHost(work, variables, is_shared=boot.shares_host)
    return Host.find(boot.cloud, work, variables)
