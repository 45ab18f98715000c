"""Real daemons and a real Redis are killed, stalled and emptied under running jobs."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.sentinel import SentinelGroup
from tests.support.stand_in_cloud import StandInCloud
from tests.support.stand_ins import all_jobs, job_counts, stand_in_daemon
from tests.support.waiting import wait_for
from tests.support.webhook_receiver import WebhookReceiver

pytestmark = pytest.mark.system

NOTICE_S = 120


@pytest.fixture
def cloud(tmp_path):
    with StandInCloud(tmp_path, tmp_path / "bucket") as cloud:
        yield cloud
        assert cloud.overlaps == []


def wait_for_counts(daemon, **expected):
    wait_for(lambda: job_counts(daemon) == expected, lambda: f"{expected}: {job_counts(daemon)}")


def start_jobs(daemon, count):
    jobs = [daemon.submit(run="true") for _ in range(count)]
    wait_for_counts(daemon, running=count)
    return jobs


def evict(cloud, jobs):
    working = cloud.working()
    cloud.evict([working[job].instance for job in jobs], NOTICE_S)


def assert_all_finish_once(daemon, cloud, jobs, machines_each):
    wait_for(
        lambda: all(len(cloud.runs[job]) == machines_each for job in jobs),
        lambda: f"attempt {machines_each} of every job: {dict(cloud.runs)}",
    )
    cloud.finishing.update(jobs)
    wait_for_counts(daemon, succeeded=len(jobs))
    wait_for(lambda: not cloud.agents, "every machine to be gone")
    assert cloud.successes == dict.fromkeys(jobs, 1)
    assert {job: len(cloud.launches[job]) for job in jobs} == dict.fromkeys(jobs, machines_each)


def test_two_hundred_jobs_in_mixed_states_all_continue_after_a_kill_and_none_runs_twice(
    tmp_path, cloud
):
    with stand_in_daemon(tmp_path / "daemon", cloud, workers=16) as daemon:
        group = daemon.submit(run="true", array=120)
        settled = [f"{group}m{index}" for index in range(120)]
        noticed, ending = settled[:40], settled[40:80]
        wait_for_counts(daemon, running=120)

        cloud.call_s, cloud.boots = 2, False
        group = daemon.submit(run="true", array=80)
        newcomers = [f"{group}m{index}" for index in range(80)]
        evict(cloud, noticed)
        wait_for(lambda: cloud.calls["launch"] > 120, "a launch whose reply is on its way")
        daemon.kill()
        assert cloud.calls["launch"] < 240, "some should be waiting for their launch"
        cloud.call_s, cloud.boots = 0, True
        cloud.finishing.update(ending)
        wait_for(lambda: len(cloud.successes) == 40, "jobs to end while the daemon is down")
        daemon.start()

        wait_for_counts(daemon, running=160, succeeded=40)
        wait_for(lambda: all(len(cloud.runs[job]) == 2 for job in noticed), "the replacements")
        jobs = settled + newcomers
        cloud.finishing.update(jobs)
        wait_for_counts(daemon, succeeded=200)
        wait_for(lambda: not cloud.agents, "every machine to be gone")

    assert cloud.successes == dict.fromkeys(jobs, 1)
    machines = {job: 2 if job in noticed else 1 for job in jobs}
    assert {job: len(cloud.launches[job]) for job in jobs} == machines
    assert {job: len(cloud.runs[job]) for job in jobs} == machines


def test_status_reads_that_fail_again_and_again_relaunch_nothing(tmp_path, cloud):
    """Nine polls in a row are 90 s at a cloud's usual pace."""
    timing = {"cloud_poll": "0.05s"}

    def wait_for_polls(count):
        enough = cloud.calls["machines"] + count
        wait_for(lambda: cloud.calls["machines"] >= enough, "the daemon to keep asking")

    with stand_in_daemon(tmp_path / "daemon", cloud, timing=timing) as daemon:
        jobs = start_jobs(daemon, 3)
        for _ in range(3):
            cloud.failing.add("machines")
            wait_for_polls(9)
            cloud.failing.clear()
            wait_for_polls(2)
        assert_all_finish_once(daemon, cloud, jobs, machines_each=1)


def test_damaged_pool_measurements_do_not_hold_up_a_rebuild(tmp_path, cloud):
    (tmp_path / "bucket").mkdir(exist_ok=True)
    (tmp_path / "bucket/pools.json").write_text('{"standings": ')
    with stand_in_daemon(tmp_path / "daemon", cloud) as daemon:
        assert_all_finish_once(daemon, cloud, start_jobs(daemon, 1), machines_each=1)
        assert "measurements start afresh" in daemon.log()


def test_an_emptied_redis_is_rebuilt_with_jobs_costs_and_alerts_and_nobody_is_paged_again(
    tmp_path, cloud, redis_server
):
    with WebhookReceiver() as pager:
        config = {"redis": redis_server.url, "alerts": [{"type": "webhook", "url": pager.url}]}
        with stand_in_daemon(tmp_path / "daemon", cloud, **config) as daemon:
            ended, running = start_jobs(daemon, 2)
            cloud.finishing.add(ended)
            before = daemon.wait_ended(ended)
            cloud.empty_zones.update("abc")
            starved = daemon.submit(run="true", policy={"page_after": "1s"})
            [page] = wait_for(lambda: pager.alerts("alert.firing"), "the page")

            redis_server.client.flushall()
            wait_for_counts(daemon, succeeded=1, running=1, pending=1)

            assert daemon.status(ended) == before
            assert daemon.get("/v1/fleet")["total"]["cost"] > before["cost"] > 0
            assert [(a["id"], a["status"]) for a in daemon.get("/v1/alerts")] == [
                (page["id"], "firing")
            ]
            cloud.empty_zones.clear()
            wait_for(lambda: pager.alerts("alert.resolved"), "the resolve")
            assert_all_finish_once(daemon, cloud, [ended, running, starved], machines_each=1)
    assert [message["type"] for message in pager.messages] == ["alert.firing", "alert.resolved"]


@pytest.mark.parametrize("victim", ["leader", "follower"])
def test_two_daemons_share_the_work_and_either_may_die(tmp_path, cloud, redis_server, victim):
    with (
        stand_in_daemon(tmp_path / "first", cloud, redis=redis_server.url) as leader,
        stand_in_daemon(tmp_path / "second", cloud, redis=redis_server.url) as follower,
    ):
        cloud.call_s = 0.5
        jobs = start_jobs(follower, 20)
        assert all('"kind": "launched"' in daemon.log() for daemon in (leader, follower))
        assert {job["id"] for job in all_jobs(leader)} == set(jobs)

        dying, survivor = (leader, follower) if victim == "leader" else (follower, leader)
        evict(cloud, jobs)
        wait_for(lambda: cloud.calls["launch"] > 20, "replacements to be under way")
        dying.kill()
        assert_all_finish_once(survivor, cloud, jobs, machines_each=2)


@pytest.mark.parametrize("outage", ["restart", "stall", "older copy"])
def test_evictions_during_a_redis_outage_are_met_when_it_ends(
    tmp_path, cloud, redis_server, outage
):
    with stand_in_daemon(tmp_path / "daemon", cloud, redis=redis_server.url) as daemon:
        if outage == "older copy":
            redis_server.client.config_set("appendonly", "no")
        jobs = start_jobs(daemon, 5)

        if outage == "stall":
            redis_server.process.send_signal(signal.SIGSTOP)
        else:
            redis_server.stop()
        evict(cloud, jobs)
        wait_for(lambda: not daemon.is_ready(), "the daemon to notice")
        if outage == "stall":
            redis_server.process.send_signal(signal.SIGCONT)
        else:
            redis_server.start()

        assert_all_finish_once(daemon, cloud, jobs, machines_each=2)


def test_a_sentinel_failover_loses_no_job_though_the_replica_lacks_it(tmp_path, cloud):
    with (
        SentinelGroup(tmp_path / "redis") as redis,
        stand_in_daemon(tmp_path / "daemon", cloud, redis=redis.url) as daemon,
    ):
        jobs = start_jobs(daemon, 5)
        # As if the last writes had not been replicated.
        redis.replica.client.config_set("replica-read-only", "no")
        for table in ("jobs", "revisions"):
            [key] = redis.replica.client.keys(f"spot:*:{table}")
            wait_for(lambda key=key: redis.replica.client.hdel(key, jobs[-1]), "the replica's copy")

        redis.fail_over()
        evict(cloud, jobs)
        assert_all_finish_once(daemon, cloud, jobs, machines_each=2)


def test_a_private_redis_that_dies_is_started_again_and_never_outlives_its_daemon(tmp_path, cloud):
    def private_redis():
        for child in psutil.Process(daemon.process.pid).children():
            with suppress(psutil.Error):
                if child.name().endswith("-server") and child.status() != psutil.STATUS_ZOMBIE:
                    return child
        return None

    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    with stand_in_daemon(tmp_path / "daemon", cloud) as daemon:
        jobs = start_jobs(daemon, 3)
        os.kill(private_redis().pid, signal.SIGKILL)
        evict(cloud, jobs)
        assert_all_finish_once(daemon, cloud, jobs, machines_each=2)

        second = private_redis()
        daemon.kill()
        wait_for(lambda: has_ended(second), "the private Redis to follow its daemon")
