"""Runs Slurm's commands: never through a shell, never for long, and with none of our secrets."""

import os
import subprocess

from providers.base import Misconfigured, OutcomeUnknown
from providers.slurm.errors import classify

LIMIT_S = 60
# sbatch hands its whole environment to the job, and SBATCH_* or SQUEUE_* would change the command.
_PASSED_ON = (
    "HOME", "KRB5CCNAME", "LANG", "LD_LIBRARY_PATH", "LOGNAME", "SLURM_CONF", "SLURM_CONF_SERVER",
    "USER",
)  # fmt: skip


class Commands:
    def __init__(self, folder: str | None) -> None:
        path = os.pathsep.join(filter(None, (folder, os.environ.get("PATH") or os.defpath)))
        self._folder = folder or ""
        self._env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        self._env |= {"PATH": path, "SLURM_TIME_FORMAT": "%s"}

    def run(self, command: str, *arguments: str, script: str = "", secret: str = "") -> str:
        """Returns its output. `secret` is kept out of any error."""
        try:
            result = subprocess.run(
                [os.path.join(self._folder, command), *arguments],
                env=self._env,
                cwd="/",
                input=script.encode(),
                capture_output=True,
                timeout=LIMIT_S,
            )
        except subprocess.TimeoutExpired:
            raise OutcomeUnknown(f"{command}: no answer in {LIMIT_S} s") from None
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise Misconfigured(
                f"cannot run {command}: {error.strerror}; run the daemon on a host from which you"
                " submit jobs, or set providers.slurm.bin"
            ) from None
        except OSError as error:
            raise OutcomeUnknown(f"cannot run {command}: {error.strerror}") from None
        if result.returncode < 0:
            raise OutcomeUnknown(f"{command} was killed by signal {-result.returncode}")
        if result.returncode:
            said = result.stderr.decode(errors="replace")
            raise classify(command, said.replace(secret, "***") if secret else said)
        return result.stdout.decode(errors="replace")
