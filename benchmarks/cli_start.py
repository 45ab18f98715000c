"""How long the everyday commands take, against starting a bare interpreter.

    python -m benchmarks.cli_start [--rounds 30]

Needs Linux. Exits 1 if `status` takes more than 8 bare starts, or --help more than both that and
150 ms.
"""

import argparse
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from tests.support.deployment import SUPERVISORCTL, Deployment, local_pools

JOB_COUNT = 10
LIMIT_STARTS, HELP_LIMIT_S = 8, 0.150
BARE = "python -c pass"
CASES = {
    BARE: ([sys.executable, "-c", "pass"], os.pipe),
    "--help": ([SUPERVISORCTL, "--help"], pty.openpty),
    "status, in a pipe": ([SUPERVISORCTL, "status"], os.pipe),
    "status, on a terminal": ([SUPERVISORCTL, "status"], pty.openpty),
}


def measure(command, open_output, env):
    """Seconds on the clock, and of CPU."""
    ours, theirs = open_output()
    began = time.perf_counter()
    process = subprocess.Popen(command, env=env, stdout=theirs)
    os.close(theirs)
    with suppress(OSError):  # how a terminal ends
        while os.read(ours, 65536):
            pass
    _, process.returncode, usage = os.wait4(process.pid, 0)
    wall_s = time.perf_counter() - began
    os.close(ours)
    assert process.returncode == 0, command
    return wall_s, usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    samples = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        Deployment(Path(folder), providers=local_pools(0), timing={"retry_max": "30s"}) as daemon,
    ):
        daemon.submit(run="true", array=JOB_COUNT)
        # Installed programs have their bytecode cached; the first round writes it.
        env = daemon.env | {"TERM": "xterm", "PYTHONDONTWRITEBYTECODE": ""}
        # Finding the default state folder takes time too, so go through it.
        Path(folder, "spot-supervisor").symlink_to(daemon.home)
        env |= {"SPOT_HOME": "", "XDG_STATE_HOME": folder}
        for _ in range(rounds + 1):
            for name, (command, open_output) in CASES.items():
                samples[name].append(measure(command, open_output, env))

    medians = {
        name: [statistics.median(column) for column in zip(*rows[1:], strict=True)]
        for name, rows in samples.items()
    }
    bare_wall_s, bare_cpu_s = medians[BARE]
    print("| Command | Wall (ms) | Bare starts | CPU (ms) | Bare starts |\n|---|---|---|---|---|")
    for name, (wall_s, cpu_s) in medians.items():
        print(
            f"| {name} | {wall_s * 1000:.0f} | {wall_s / bare_wall_s:.1f} "
            f"| {cpu_s * 1000:.0f} | {cpu_s / bare_cpu_s:.1f} |"
        )
    limit_s = LIMIT_STARTS * bare_wall_s
    help_s = medians.pop("--help")[0]
    return help_s > max(HELP_LIMIT_S, limit_s) or any(s > limit_s for s, _ in medians.values())


if __name__ == "__main__":
    sys.exit(main())
