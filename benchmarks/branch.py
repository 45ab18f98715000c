"""The peak memory of `supervisorctl` and the daemon while a large checkpoint is branched.

    python -m benchmarks.branch [--gib 3] [--bucket folder s3] [--path-gib 3]

A job saves the checkpoint, `submit --from` branches it, the parent is removed, and the child checks
what it restored. Then the same from a local path. Exits 1 if either process passes 200 MB.
Needs Linux, `weed` on PATH for s3, and disk for five times the size in the temp folder.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import yaml

from tests.support.bucket_servers import seaweedfs
from tests.support.deployment import SUPERVISORCTL, Deployment

TARGET_MB = 200
LIMIT_S = 1800
SAVE = """
mkdir step-1 && cd step-1
head -c {size_bytes} /dev/urandom > weights && cksum weights > sum && touch _SUCCESS
"""
CHECK = 'cd "$RESUME_FROM" && cksum weights | cmp - sum && wc -c < weights'
# A process starts with the peak of the one that forked it, so a small one stands in between.
PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def daemon_peak_mb(deployment):
    """Since it started."""
    lines = Path(f"/proc/{deployment.process.pid}/status").read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)["VmHWM"].split()[0]) * 1024 / 1e6


def start_from(deployment, source, size_bytes, then=lambda: None):
    """Seconds to submit, and the peaks in MB of the client, and of the daemon before and after."""
    file = deployment.folder / "child.yaml"
    file.write_text(yaml.safe_dump({"name": "child", "run": CHECK}))
    command = [sys.executable, "-S", "-c", PEAK_OF, SUPERVISORCTL, "submit", file, "--from", source]
    before_mb, began = daemon_peak_mb(deployment), time.monotonic()
    said = subprocess.run(
        command, env=deployment.env, stdout=subprocess.PIPE, text=True, check=True
    )
    took_s = time.monotonic() - began
    child, client_kib = said.stdout.split()
    then()
    deployment.wait_ended(child, timeout_s=LIMIT_S)
    assert int(deployment.logs(child)) == size_bytes
    return took_s, int(client_kib) * 1024 / 1e6, before_mb, daemon_peak_mb(deployment)


def from_job(deployment, size_bytes):
    parent = deployment.submit(run='cd "$CHECKPOINT_DIR"' + SAVE.format(size_bytes=size_bytes))
    deployment.wait_ended(parent, timeout_s=LIMIT_S)
    return start_from(deployment, parent, size_bytes, lambda: deployment.ctl("rm", parent, "--yes"))


def from_path(deployment, size_bytes):
    script = SAVE.format(size_bytes=size_bytes)
    subprocess.run(script, shell=True, cwd=deployment.folder, check=True)
    return start_from(deployment, deployment.folder / "step-1", size_bytes)


def measure(kind, source, size_gib):
    with tempfile.TemporaryDirectory() as temp, ExitStack() as stack:
        folder, config = Path(temp), {}
        if kind == "s3":
            config["bucket"], config["bucket_options"] = stack.enter_context(seaweedfs(folder))
        deployment = stack.enter_context(Deployment(folder, **config))
        return source(deployment, int(size_gib * 2**30))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=3)
    parser.add_argument("--path-gib", type=float, default=3)
    parser.add_argument("--bucket", nargs="+", choices=["folder", "s3"], default=["folder", "s3"])
    options = parser.parse_args()
    print("| From | Bucket | GiB | Submit, s | Client's peak, MB | Daemon's before | After |")
    print("|---|---|---|---|---|---|---|")
    peaks_mb = []
    for name, source, size_gib in (
        ("job", from_job, options.gib),
        ("path", from_path, options.path_gib),
    ):
        for kind in options.bucket if size_gib else ():
            took_s, *figures = measure(kind, source, size_gib)
            peaks_mb += figures
            cells = [name, kind, f"{size_gib:g}", f"{took_s:.1f}", *(f"{mb:.0f}" for mb in figures)]
            print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(max(peaks_mb) >= TARGET_MB)


if __name__ == "__main__":
    main()
