"""Each recipe in examples/, under the real agent, with the test playing the controller."""

import pytest

from tests.support.agents import Rig
from tests.support.recipes import (
    EXAMPLES,
    assert_same_weights,
    recipe,
    stored_weights,
    uninterrupted_weights,
)
from workers.storage.metrics import read_history

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]

STEPS = 700


@pytest.mark.parametrize("name", ["pytorch", "huggingface", "lightning", "torchrun"])
def test_a_run_evicted_with_and_without_notice_ends_with_the_same_weights(tmp_path, name):
    def start(pause_s):
        envs = {"STEPS": str(STEPS), "STEP_PAUSE_S": str(pause_s)}
        files = {"train.py": (EXAMPLES / name / "train.py").read_text()}
        rig.submit(recipe(name)["run"], files=files, envs=envs)
        machine = rig.boot()
        rig.assign(machine)
        return machine

    with Rig(tmp_path) as rig:
        noticed = start(pause_s=0.06)
        periodic = noticed.wait_report(lambda report: report.commit).commit
        noticed.evict()
        assert noticed.wait_exit().kind == "interrupted"
        last = noticed.report().commit
        assert last.sequence > periodic.sequence
        noticed.kill()

        killed = start(pause_s=0.06)
        report = killed.wait_report(lambda report: report.commit)
        killed.kill()
        assert report.restored == last

        survivor = start(pause_s=0)
        assert survivor.wait_exit().kind == "succeeded", rig.logs()
        assert survivor.report().restored.attempt == 2
        for machine in rig.machines:
            assert not any(report.troubles for report in machine.inbox())
        if name == "huggingface":
            segments = read_history(rig.bucket, rig.job).curves["loss", "step"]
            assert (segments[0].points[0][0], segments[-1].points[-1][0]) == (10, STEPS)
            assert survivor.report().metrics["loss"] < segments[0].points[0][1]
        weights = stored_weights(rig.bucket, rig.job, 3)

    assert_same_weights(weights, uninterrupted_weights(name, tmp_path / "plain", STEPS))


def test_trainer_on_two_nodes_restores_every_ranks_rng_state_on_both(tmp_path):
    envs = {"STEPS": str(STEPS), "STEP_PAUSE_S": "0.06", "ACCELERATE_USE_CPU": "true"}
    files = {"train.py": (EXAMPLES / "huggingface/train.py").read_text()}
    with Rig(tmp_path) as rig:
        rig.submit(recipe("torchrun")["run"], files=files, envs=envs)
        killed = [rig.boot(), rig.boot()]
        rig.assign(*killed)
        killed[0].wait_report(lambda report: report.commit)
        for machine in killed:
            machine.kill()

        rig.submit('ls "$RESUME_FROM"')
        rig.assign(rig.boot(), rig.boot())

        for name in ("rng_state_0.pth", "rng_state_1.pth", "model.safetensors"):
            rig.wait_log(name, attempt=2, count=2)
