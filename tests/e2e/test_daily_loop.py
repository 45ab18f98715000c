"""Crash, fix, go on, go back and branch, with a real daemon and real agents."""

import pytest

from tests.support.deployment import COUNTER, Deployment, local_pools

pytestmark = pytest.mark.system


def test_a_job_is_fixed_updated_taken_back_and_branched_under_one_history(tmp_path):
    # One machine in all, so nothing here may depend on room for a second.
    with Deployment(tmp_path, providers=local_pools(1)) as deployment:
        call = deployment.call
        file = {"envs": {"FINISH": str(tmp_path / "finish")}, "checkpoint": {"keep": 1000}}
        typo = COUNTER.replace("  sleep 0.1", '  [ "$step" != 12 ] || exit 127\n  sleep 0.1')
        job = deployment.submit(run=typo, **file)
        assert deployment.wait_ended(job, "failed")["checkpoint"]["name"] == "step-10"

        call("POST", f"/v1/jobs/{job}/resume", {"job": {"run": COUNTER, **file}})
        deployment.wait_checkpoint(job, attempt=2)
        call("POST", f"/v1/jobs/{job}/update", {"job": {"run": f"echo third\n{COUNTER}", **file}})
        deployment.wait_checkpoint(job, attempt=3)
        call("POST", f"/v1/jobs/{job}/cancel")
        deployment.wait_ended(job, "cancelled")

        branch = {"job": {"run": COUNTER, **file}, "start_from": {"job": job, "at": "step-15"}}
        child = call("POST", "/v1/jobs", branch)["id"]
        call("POST", f"/v1/jobs/{child}/cancel")
        deployment.wait_ended(child, "cancelled")

        call("POST", f"/v1/jobs/{job}/resume", {"at": "step-10", "envs": {"SAVE_EVERY": "2"}})
        deployment.wait_checkpoint(job, attempt=4)
        deployment.finish()
        attempts = deployment.wait_ended(job)["attempts"]
        assert [(a["version"], a["end"]) for a in attempts] == [
            (1, "crashed"),
            (2, "moved"),
            (3, "cancelled"),
            (4, "succeeded"),
        ]
        log = deployment.logs(job)
        assert "attempt 2 starts at step 10\n" in log
        assert "third\nattempt 4 starts at step 10\n" in log
        assert not deployment.events(job, "step_went_backwards")

        call("DELETE", f"/v1/jobs/{job}")
        call("POST", f"/v1/jobs/{child}/resume")
        deployment.wait_ended(child)
        assert "starts at step 15\n" in deployment.logs(child)
        assert deployment.local_machines() == []
