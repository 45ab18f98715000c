"""What the tests on real clusters share: a guard, and a trainer with a known result."""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

from tests.support import chain_trainer

TRAINER = f"""cat >train.py <<'PROGRAM'
{Path(chain_trainer.__file__).read_text()}PROGRAM
python3 train.py
"""
_RIG_INTERFACES = ("lo", "kube", "slurm", "veth")


def require_private_network():
    """A rig adds interfaces and opens well-known ports in the caller's network namespace."""
    names = [name for _, name in socket.if_nameindex()]
    is_private = all(name.startswith(_RIG_INTERFACES) for name in names)
    assert os.geteuid() == 0, "a real cluster needs root"
    assert is_private, f"this network namespace has {names}; use `make test-clusters`"


def uninterrupted(nodes=1):
    """The outputs of a run that nothing disturbs."""
    weights = ""
    for step in range(chain_trainer.STEPS):
        shares = [chain_trainer.contribution(weights, step, rank) for rank in range(nodes)]
        weights = chain_trainer.combine(shares)
    return {"weights": weights}


def submit_trainer(deployment, attempts=2, save_s=0, **job):
    envs = {"LAST_ATTEMPT": str(attempts), "SAVE_S": str(save_s)}
    return deployment.submit(run=TRAINER, envs=envs, **job)


def wait_training(deployment, job, attempt=1, timeout_s=400):
    def has_stepped(_):
        return f"attempt {attempt} is training" in deployment.logs(job)

    return deployment.wait_until(job, has_stepped, f"attempt {attempt} took a step", timeout_s)


def assert_resumed_exactly(deployment, job, nodes=1):
    """Each attempt began where the one before it saved, and the result is the right one."""
    logs = deployment.logs(job)
    saved = re.findall(r"saved step (\d+) on request", logs)
    assert saved, logs
    assert re.findall(r"starts at step (\d+)", logs) == ["0", *saved], logs
    assert deployment.outputs(job) == uninterrupted(nodes)


def endings(status):
    return [attempt["end"] for attempt in status["attempts"]]


def wait_queued(deployment, job, reason):
    """Until `status` gives the scheduler's own words."""

    def says_why(status):
        return status["reason"].startswith("queued in") and reason in status["reason"]

    return deployment.wait_until(job, says_why, f"it was queued for {reason}", 200)


def trial(deployment):
    """The checks of `doctor --launch` by name, run as the daemon's user."""
    command = [*deployment.command[:-1], "doctor", "--launch", "--yes", "--json"]
    done = subprocess.run(command, env=deployment.env, capture_output=True, text=True, timeout=500)
    print(done.stdout, done.stderr)
    return {check["name"]: check for check in json.loads(done.stdout)}


def assert_trial_passes(deployment, provider):
    checks = trial(deployment)
    assert f"{provider} resume" in checks
    assert [name for name, check in checks.items() if not check["ok"]] == []
