"""The main job, on the real daemon with real agents."""

import re

import pytest

from tests.support.deployment import POOL_A, POOL_B, Deployment, local_pools
from tests.support.waiting import wait_for
from tests.support.webhook_receiver import WebhookReceiver


def test_a_notice_starts_the_save_and_the_replacement_together(tmp_path):
    """The trainer exits 0 half-way and saves only when asked; the job goes on from that save."""
    with Deployment(tmp_path) as deployment:
        job = deployment.submit_counter(envs={"SAVE_EVERY": "1000000"})
        deployment.wait_logged(job, "starts at step 0")

        deployment.set_capacity(POOL_A, 0)
        deployment.wait_running(job, attempt=2)
        deployment.finish()
        status = deployment.wait_ended(job)

        assert [(a["pool"], a["end"]) for a in status["attempts"]] == [
            (POOL_A, "evicted"),
            (POOL_B, "succeeded"),
        ]
        logs = deployment.logs(job)
        saved = re.search(r"attempt 1 saved step (\d+) on request", logs)[1]
        assert f"attempt 2 starts at step {saved}\n" in logs
        notice, request = (
            deployment.events(job, "notice")[0],
            deployment.events(job, "requested")[1],
        )
        assert request["at"] == notice["at"]
        assert deployment.get("/v1/instances") == []


def test_a_death_without_notice_resumes_from_the_last_periodic_checkpoint(tmp_path):
    with Deployment(tmp_path) as deployment:
        job = deployment.submit_counter()
        committed = deployment.wait_checkpoint(job)["checkpoint"]["name"]

        [machine] = deployment.local_machines()
        deployment.local().terminate(machine.pool, machine.instance, abrupt=True)
        deployment.wait_running(job, attempt=2)
        deployment.finish()
        status = deployment.wait_ended(job)

        assert [attempt["end"] for attempt in status["attempts"]] == ["lost", "succeeded"]
        resumed = re.search(r"attempt 2 starts at step (\d+)", deployment.logs(job))[1]
        assert int(resumed) >= int(committed.removeprefix("step-"))


@pytest.mark.system
def test_a_drill_moves_the_job_off_the_cheapest_pool_though_it_has_room(tmp_path):
    with Deployment(tmp_path) as deployment:
        job = deployment.submit_counter()
        deployment.wait_checkpoint(job)

        deployment.evict(job)
        status = deployment.wait_running(job, attempt=2)

        assert [attempt["pool"] for attempt in status["attempts"]] == [POOL_A, POOL_B]
        assert [pool["evictions"] for pool in deployment.get("/v1/pools")] == [0, 0]


@pytest.mark.system
def test_one_drought_is_one_page_and_one_resolve_across_a_restart(tmp_path):
    with WebhookReceiver() as pager:
        alerts = [{"type": "webhook", "url": pager.url}]
        with Deployment(tmp_path, providers=local_pools(0, 0), alerts=alerts) as deployment:
            pager.fail()
            jobs = [deployment.submit(run="true", policy={"page_after": "1s"}) for _ in range(3)]
            wait_for(
                lambda: [alert["job_count"] for alert in deployment.get("/v1/alerts")] == [3],
                "one alert to cover all the jobs",
            )
            wait_for(lambda: pager.requests, "a failed delivery")
            assert "no capacity" in deployment.status(jobs[0])["reason"]

            deployment.kill()
            pager.recover()
            deployment.start()
            wait_for(lambda: pager.alerts("alert.firing"), "the page")
            deployment.set_capacity(POOL_B, 3)
            for job in jobs:
                deployment.wait_ended(job)
            wait_for(lambda: pager.alerts("alert.resolved"), "the resolve")

    assert [message["type"] for message in pager.messages] == ["alert.firing", "alert.resolved"]
    [page] = pager.alerts("alert.firing", "no_capacity")
    assert sorted(page["jobs"]) == sorted(jobs)
