"""How long a whole `supervisorctl exec JOB -- true` takes, with the default timing.

    python -m benchmarks.visit [--jobs 5] [--repeats 5]

A machine's first visit includes the wait for its agent to read the order and dial. CPU time is the
command's with its children, and then that of the daemon and the machine, their idle work included.
"""

import argparse
import random
import resource
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.deployment import Deployment

COPY_BYTES = 256 << 20


def machines_processes(deployment: Deployment) -> list[psutil.Process]:
    return [
        each
        for each in psutil.process_iter(["environ"])
        if str(deployment.home) in (each.info["environ"] or {}).get("SIMULATED_MACHINE_DISK", "")
    ]


def far_cpu_s(deployment: Deployment) -> float:
    total_s = 0.0
    for process in [psutil.Process(deployment.process.pid), *machines_processes(deployment)]:
        with suppress(psutil.Error):
            total_s += sum(process.cpu_times()[:4])
    return total_s


def timed(deployment: Deployment, *words: str, **options: object) -> tuple[float, float, float]:
    far_s, near_s = far_cpu_s(deployment), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    began = time.perf_counter()
    deployment.ctl(*words, **{"stdin": subprocess.DEVNULL, **options})
    wall_s = time.perf_counter() - began
    near_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - near_s
    return wall_s, near_s, far_cpu_s(deployment) - far_s


def resident_mb(deployment: Deployment, module: str) -> float:
    found = [each for each in machines_processes(deployment) if module in each.cmdline()]
    return sum(each.memory_info().rss for each in found) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    rows, pauses = defaultdict(list), random.Random(0)
    defaults = {"workers": 32, "timing": {"heartbeat": "10s", "retry_max": "30s"}}
    with (
        tempfile.TemporaryDirectory() as folder,
        Deployment(Path(folder), **defaults) as deployment,
    ):
        no_ssh = deployment.env | {"PATH": folder}
        for _ in range(options.jobs):
            job = deployment.submit(run="sleep 10000")
            deployment.wait_running(job)
            time.sleep(1 + 2 * pauses.random())  # to any point between the agent's polls
            before_mb = resident_mb(deployment, "workers.agent")
            rows["gateway, a machine's first"].append(timed(deployment, "exec", job, "--", "true"))
            for _ in range(options.repeats):
                rows["gateway, later"].append(timed(deployment, "exec", job, "--", "true"))
                rows["`status JOB`, to compare"].append(timed(deployment, "status", job))
            rows["bucket on disk, later"].append(
                timed(deployment, "exec", job, "--", "true", env=no_ssh)
            )
            copy = "exec", job, "--", "head", "-c", str(COPY_BYTES), "/dev/zero"
            rows[f"gateway, {COPY_BYTES >> 20} MiB of output"].append(
                timed(deployment, *copy, capture_output=False, stdout=subprocess.DEVNULL)
            )
            memory = (
                f"agent {before_mb:.0f} MB before, {resident_mb(deployment, 'workers.agent'):.0f} "
                f"after; the visitors' process {resident_mb(deployment, 'workers.access'):.0f}"
            )
            deployment.ctl("cancel", job)
    for name, samples in rows.items():
        wall_s, near_s, far_s = map(statistics.median, zip(*samples, strict=True))
        print(
            f"{name}: median {wall_s:.2f} s, worst {max(samples)[0]:.2f} s; "
            f"CPU {near_s:.2f} s here and {far_s:.2f} s there"
        )
    print(memory)


if __name__ == "__main__":
    main()
