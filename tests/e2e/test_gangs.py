"""Several real agents as one job."""

import re

import pytest

from tests.support.deployment import COUNTER, POOL_A, Deployment

pytestmark = pytest.mark.system


def starts(deployment, job, attempt):
    return re.findall(rf"attempt {attempt} starts at step (\d+)", deployment.logs(job))


def test_one_evicted_node_of_four_is_replaced_and_all_resume_from_its_save(tmp_path):
    with Deployment(tmp_path) as deployment:
        job = deployment.submit_counter(num_nodes=4)
        deployment.wait_checkpoint(job)

        deployment.evict(job, node=2)
        deployment.wait_checkpoint(job, attempt=2)
        deployment.finish()
        status = deployment.wait_ended(job)

        assert [(a["pool"], a["nodes"]) for a in status["attempts"]] == [(POOL_A, 4)] * 2
        assert len(deployment.local_machines(gone=True)) == 5
        saved = status["attempts"][1]["resumed_from"].removeprefix("step-")
        assert f"attempt 1 saved step {saved} on request" in deployment.logs(job)
        assert starts(deployment, job, 2) == [saved] * 4


def test_a_gang_restarts_from_one_checkpoint_when_a_rank_hangs_on_a_dead_peer(tmp_path):
    # In its first attempt, rank 0 saves once and then waits for ever, deaf to signals.
    hang = """
    if [ "$SPOT_ATTEMPT$NODE_RANK" = 10 ]; then
      mkdir "$CHECKPOINT_DIR/step-7"; echo 7 > "$CHECKPOINT_DIR/step-7/step"
      touch "$CHECKPOINT_DIR/step-7/_SUCCESS"; trap '' TERM; sleep 1000
    fi
    """
    with Deployment(tmp_path) as deployment:
        job = deployment.submit(
            run=hang + COUNTER, envs={"FINISH": str(tmp_path / "finish")}, num_nodes=2
        )
        deployment.wait_checkpoint(job)

        deployment.evict(job, notice_s=0, node=1)
        deployment.wait_checkpoint(job, attempt=2)
        deployment.finish()
        status = deployment.wait_ended(job)

        assert [attempt["end"] for attempt in status["attempts"]] == ["lost", "succeeded"]
        assert starts(deployment, job, 2) == ["7", "7"]
