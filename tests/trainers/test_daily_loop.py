"""Crash, look, fix, go on, branch and evaluate: examples/lora, by the commands that a user types.

It needs the model that scripts/download_test_model.py fetches.
"""

import json
import re
import shutil

import pytest
import yaml

from tests.support.deployment import Deployment
from tests.support.recipes import EXAMPLES, PATH

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(1800)]

LIMIT_S = 600


def offline_copy(folder):
    """Of the example. A local machine has a home of its own, so it is shown where the model is."""
    from huggingface_hub.constants import HF_HUB_CACHE

    shutil.copytree(EXAMPLES / "lora", folder)
    envs = {"HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    for file in folder.glob("*.yaml"):
        job = yaml.safe_load(file.read_text())
        del job["setup"]
        file.write_text(yaml.safe_dump(job | {"envs": job.get("envs", {}) | envs}))
    return folder


def pulled(deployment, job, at):
    """The adapter's weights and the optimizer's rate in that checkpoint."""
    import torch
    from safetensors.torch import load_file

    folder = deployment.folder / f"{job}-{at}"
    deployment.ctl("pull", job, folder, "--at", at)
    tensors = load_file(folder / "adapter_model.safetensors")
    (rate,) = {group["lr"] for group in torch.load(folder / "optimizer.pt")["param_groups"]}
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]), rate


def starts(deployment, job):
    return [int(step) for step in re.findall(r"starting at step (\d+)", deployment.logs(job))]


def test_a_fine_tune_crashes_is_fixed_and_resumed_then_branched_and_evaluated(tmp_path):
    code = offline_copy(tmp_path / "lora")
    script, job_file = code / "train.py", code / "job.yaml"
    correct = script.read_text()
    script.write_text(correct.replace("model.generate(", "model.genrate("))

    with Deployment(tmp_path, env=PATH) as deployment:
        job = deployment.ctl("submit", job_file).stdout.strip()
        evaluation = deployment.ctl("submit", code / "evaluate.yaml").stdout.strip()
        crashed = deployment.wait_ended(job, "failed", LIMIT_S)
        assert "genrate" in deployment.ctl("logs", "lora", "--tail", "5").stdout
        assert (crashed["metrics"]["step"], crashed["checkpoint"]["name"]) == (25, "checkpoint-20")
        assert not deployment.status(evaluation)["machine_count"]

        script.write_text(correct)
        deployment.ctl("resume", job, job_file)
        faster = ("--name", "lora-fast", "--env", "LR=0.004")
        fixed = deployment.wait_ended(job, timeout_s=LIMIT_S)
        branch = deployment.ctl(
            "submit", job_file, "--from", "lora", "--at", "checkpoint-20", *faster
        ).stdout.strip()
        deployment.wait_ended(evaluation, timeout_s=LIMIT_S)
        fork, _ = pulled(deployment, job, "checkpoint-20")
        slow, slow_rate = pulled(deployment, job, "checkpoint-40")
        assert [attempt["version"] for attempt in fixed["attempts"]] == [1, 2]
        assert starts(deployment, job) == [0, 20]
        assert "step 30: Captain" in deployment.logs(job)

        deployment.ctl("rm", job, "--yes")
        branched = deployment.wait_ended(branch, timeout_s=LIMIT_S)
        fast, fast_rate = pulled(deployment, branch, "checkpoint-40")
        assert starts(deployment, branch) == [20]
        scores = json.loads(deployment.outputs(evaluation)["scores.json"])
        archives = [path.stat().st_size for path in (deployment.bucket / "archives").iterdir()]

    assert (slow_rate, fast_rate, branched["metrics"]["learning_rate"]) == (0.001, 0.004, 0.004)
    # The same batches from the same weights and moments: only the rate can take it further.
    assert (fast - fork).norm() > 2 * (slow - fork).norm()
    assert scores["loss"] < scores["pretrained_loss"] / 2
    # The evaluation was submitted before the adapter existed, and the client has sent only code.
    assert sum(archives) < 20_000 < 4 * len(slow)
