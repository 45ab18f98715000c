"""What `sbatch` is given. Options are arguments, and the script comes on standard input.

So no file is written, no #SBATCH line is needed, and the job's key is on no command line.
"""

import math
import re
import shlex
import sys
from functools import cache
from pathlib import Path

from providers.base import Market
from providers.slurm.settings import Settings, SlurmPool

# The operator's own options come after these, and so replace them.
_DEFAULTS = (
    "--output=/dev/null",
    "--chdir=/",
    "--propagate=NONE",  # a login node's limits on CPU time and memory are not for training
)
_FIXED = ("--nodes=1", "--ntasks=1", "--no-requeue", "--export=ALL", "--ignore-pbs", "--parsable")


def options(settings: Settings, entry: SlurmPool, market: Market) -> list[str]:
    terms, gpus = entry.terms(market), entry.accelerator
    extra = (*settings.sbatch_options, *entry.sbatch_options)
    names_gpus = any(option.startswith("--gpus") for option in extra)  # which excludes --gres=gpu
    values = {
        "partition": terms.partition,
        "qos": terms.qos,
        "account": terms.account or settings.account,
        "gres": entry.gres or (f"gpu:{gpus.count}" if gpus and not names_gpus else None),
        "cpus-per-task": entry.cpus,
        "mem": entry.memory and f"{math.ceil(entry.memory * 1024)}M",
        "time": int(entry.time_limit.total_seconds() // 60),
    }
    asked = (f"--{name}={value}" for name, value in values.items() if value)
    return [*_DEFAULTS, *extra, *asked, *_FIXED]


def variables(settings: Settings, stop_s: int) -> dict[str, str]:
    """All that the batch script takes but the boot script."""
    return {
        "scratch": settings.scratch or "",
        "python": settings.python or sys.executable,
        "prelude": settings.prelude,
        "stop_s": str(stop_s),
    }


def batch_script(values: dict[str, str]) -> str:
    return re.sub(r"{{(\w+)}}", lambda slot: shlex.quote(values[slot[1]]), _template())


@cache
def _template() -> str:
    return Path(__file__).with_name("batch.sh").read_text()
