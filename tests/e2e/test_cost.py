"""Fallback, deadlines and budgets, on the real daemon with real agents."""

from datetime import datetime

import pytest

from tests.support.deployment import POOL_A, Deployment, local_pools
from tests.support.waiting import wait_for
from tests.support.webhook_receiver import WebhookReceiver


def markets(status):
    return [(attempt["market"], attempt["end"]) for attempt in status["attempts"]]


def moment(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.system
def test_a_job_falls_back_to_on_demand_and_returns_to_spot_without_losing_a_step(tmp_path):
    with Deployment(tmp_path, providers=local_pools(0), timing={"return_after": "1s"}) as fleet:
        job = fleet.submit_counter(policy={"on_demand_after": "1s"})
        assert markets(fleet.wait_checkpoint(job)) == [("on-demand", None)]

        fleet.set_capacity(POOL_A, 1)
        fleet.wait_running(job, attempt=2)
        fleet.finish()
        status = fleet.wait_ended(job)

        assert markets(status) == [("on-demand", "moved"), ("spot", "succeeded")]
        kinds = [event["kind"] for event in fleet.events(job)]
        assert kinds[: kinds.index("moving")].count("ready") == 2
        logs = fleet.logs(job)
        saved = logs.partition("attempt 1 saved step ")[2].split()[0]
        assert f"attempt 2 starts at step {saved}\n" in logs


@pytest.mark.system
def test_a_deadline_waits_for_spot_and_then_buys_on_demand_in_time(tmp_path):
    """The job claims more work than it has, so that a loaded machine cannot make it late."""
    with Deployment(tmp_path, providers=local_pools(0)) as fleet:
        job = fleet.submit(run="sleep 1", policy={"work": "5m", "deadline": "470s"})
        status = fleet.wait_ended(job)

        assert markets(status) == [("on-demand", "succeeded")]
        submitted_at = moment(status["submitted_at"])
        launched_at = moment(fleet.events(job, "requested")[-1]["at"])
        assert submitted_at + 5 < launched_at < moment(status["deadline"]) - 300
        assert fleet.get("/v1/alerts") == []


@pytest.mark.system
def test_a_job_evicted_into_a_drought_still_finishes_by_its_deadline(tmp_path):
    run = """
        step=$(cat "$RESUME_FROM/step" 2>/dev/null || echo 0)
        while [ $step -lt 20 ]; do
          sleep 1
          step=$((step + 1))
          mkdir "$CHECKPOINT_DIR/$step"
          echo $step > "$CHECKPOINT_DIR/$step/step"
          : > "$CHECKPOINT_DIR/$step/_SUCCESS"
        done
    """
    with Deployment(tmp_path, providers=local_pools(1, notice="0s")) as fleet:
        job = fleet.submit(run=run, policy={"work": "22s", "deadline": "100s"})
        fleet.wait_checkpoint(job)
        fleet.set_capacity(POOL_A, 0)
        status = fleet.wait_ended(job, timeout_s=200)

        assert markets(status) == [("spot", "lost"), ("on-demand", "succeeded")]
        assert moment(status["ended_at"]) <= moment(status["deadline"])


@pytest.mark.system
def test_an_impossible_deadline_is_refused_and_one_that_the_price_limit_blocks_pages(tmp_path):
    with WebhookReceiver() as pager:
        alerts = [{"type": "webhook", "url": pager.url}]
        with Deployment(tmp_path, providers=local_pools(0), alerts=alerts) as fleet:
            impossible = {"run": "true", "policy": {"work": "2h", "deadline": "1h"}}
            reply = fleet.api.post("/v1/jobs", json={"job": impossible})
            assert reply.is_client_error
            assert "the deadline cannot be met" in reply.text

            policy = {"work": "1h", "deadline": "1h30s"}
            job = fleet.submit(run="true", policy=policy, resources={"max_hourly_cost": 1})
            [page] = wait_for(lambda: pager.alerts("alert.firing", "deadline_at_risk"), "the page")
            assert page["jobs"] == [job]
            assert fleet.local_machines(gone=True) == []


@pytest.mark.system
def test_a_job_saves_and_stops_within_its_budget_and_resumes_with_more(tmp_path):
    a_dollar_a_second = {"zone": "a", "instance_type": "small", "capacity": 1}
    a_dollar_a_second |= {"spot_price": 3600, "on_demand_price": 9000}
    with Deployment(tmp_path, providers={"local": {"pools": [a_dollar_a_second]}}) as fleet:
        job = fleet.submit_counter(policy={"budget": 45}, envs={"SAVE_EVERY": "1000000"})
        status = fleet.wait_ended(job, "failed")

        assert markets(status) == [("spot", "budget")]
        assert 30 < status["cost"] <= 45
        assert status["alerts"] == ["budget_exhausted"]
        saved = status["checkpoint"]["name"].removeprefix("step-")

        fleet.ctl("resume", job, "--budget", 1000)
        fleet.wait_running(job, attempt=2)
        fleet.finish()
        fleet.wait_ended(job)
        assert f"attempt 2 starts at step {saved}\n" in fleet.logs(job)


@pytest.mark.system
def test_simulate_replays_the_evictions_that_the_deployment_measured(tmp_path):
    job_file = tmp_path / "job.yaml"
    job_file.write_text("run: train\npolicy: {work: 2m, deadline: 10m}\n")
    words = ["simulate", job_file, "--history", POOL_A, "--starts", 3, "--drought", "5s"]
    words += ["--boot", "0s", "--restore", "0s", "--checkpoint-every", "0", "--notice", "0"]
    with Deployment(tmp_path, providers=local_pools(1, 1)) as fleet:
        assert "use --eviction-rate" in fleet.ctl(*words, check=False).stderr

        job = fleet.submit_counter()
        fleet.wait_checkpoint(job)
        fleet.set_capacity(POOL_A, 0)
        pool = wait_for(lambda: (p := fleet.get("/v1/pools")[0])["lived_s"] and p, "a lifetime")

        first = fleet.ctl_json(*words)["runs"][0]["instances"][0]
        assert first["ended_s"] - first["launched_s"] == pytest.approx(pool["lived_s"], abs=1)
