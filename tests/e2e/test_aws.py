"""The daemon on loopback EC2 and S3, through boto3, with instances that run their user data."""

import re
import time

import pytest

from providers.base import INSTANCE_TAG, Pool
from tests.support.clouds.aws import WORKER_ACCESS_KEY
from tests.support.clouds.aws_api import NO_KEY
from tests.support.clouds.on_aws import on_aws
from tests.support.clouds.reserving import reserve
from tests.support.launching import launch
from tests.support.waiting import wait_for
from tests.support.webhook_receiver import WebhookReceiver
from workers.storage.protocol import Report, encode

RESOURCES = {"accelerators": "A100:8"}
JOB = {"run": "true", "resources": RESOURCES}


def machines_of(cloud, job):
    names = [instance.tags[INSTANCE_TAG] for instance in cloud.api.instances]
    return [name for name in names if name.startswith(job)]


def as_pool(ranked):
    _, zone, instance_type = ranked["pool"].split("/")
    return Pool("aws", "us-east-1", zone, instance_type)


@pytest.mark.system
def test_a_job_is_refused_evicted_killed_and_starved_on_aws_and_finishes(tmp_path):
    with WebhookReceiver() as pager:
        alerts = [{"type": "webhook", "url": pager.url}]
        with on_aws(tmp_path, alerts=alerts) as (deployment, cloud, s3):
            empty = as_pool(deployment.call("POST", "/v1/plans", {"job": JOB})["pools"][0])
            cloud.set_capacity(empty, 0)
            job = deployment.submit_counter(resources=RESOURCES, policy={"page_after": "1s"})
            status = deployment.wait_checkpoint(job)
            assert status["attempts"][0]["pool"] != empty.id
            assert "InsufficientInstanceCapacity" in deployment.events(job, "refused")[0]["message"]

            [first] = machines_of(cloud, job)
            cloud.give_notice(first)
            deployment.wait_logged(job, "attempt 2 starts")
            cloud.kill(first)

            cloud.set_capacity(None, 0)
            cloud.kill(machines_of(cloud, job)[1])
            wait_for(lambda: pager.alerts("alert.firing", "no_capacity"), "the page")
            cloud.set_capacity(empty, 1)
            deployment.wait_running(job, attempt=3)
            wait_for(lambda: pager.alerts("alert.resolved", "no_capacity"), "the resolve")
            deployment.finish()
            status = deployment.wait_ended(job)

            assert [attempt["end"] for attempt in status["attempts"]] == [
                "evicted",
                "lost",
                "succeeded",
            ]
            logs = deployment.logs(job)
            saved = re.search(r"attempt 1 saved step (\d+) on request", logs)[1]
            assert f"attempt 2 starts at step {saved}\n" in logs
            assert cloud.leftovers() == []
            writers = {c.access_key for c in s3.calls if c.method == "PUT" and "inbox/" in c.key}
            assert writers == {WORKER_ACCESS_KEY}


@pytest.mark.system
def test_a_machine_made_just_before_the_daemon_died_is_adopted(tmp_path):
    with on_aws(tmp_path, run_guests=False) as (deployment, cloud, _):
        launch(cloud.provider("other"), cloud.pool, "theirs-1")
        cloud.set_fault("lost_reply")
        job = deployment.submit(**JOB)
        wait_for(lambda: machines_of(cloud, job), "the cloud to make the machine")

        deployment.kill()
        cloud.set_fault(None)
        deployment.start()
        deployment.wait_until(job, lambda status: status["state"] == "starting", "it was adopted")

        assert machines_of(cloud, job) == [f"{job}-1"]
        deployment.call("POST", f"/v1/jobs/{job}/cancel")
        deployment.wait_ended(job, "cancelled")
        assert cloud.leftovers() == cloud.instance("theirs-1").resources() != []


def test_junk_an_unknown_id_and_one_event_twice_give_one_replacement(tmp_path):
    with on_aws(tmp_path, run_guests=False) as (deployment, cloud, s3):
        job = deployment.submit(**JOB)
        deployment.wait_until(job, lambda status: status["state"] == "starting", "it launched")
        cloud_id = cloud.instance(f"{job}-1").id

        bucket = s3.bucket()
        bucket.put(f"inbox/{job}-1.1.json", b"\xff not json")
        stranger = Report(job="jnobody", instance="jnobody-1", sequence=1, sent_at=1)
        bucket.put("inbox/jnobody-1.1.json", encode(stranger))
        cloud.api.enqueue("us-east-1", "not json")
        cloud.send_event("i-0000000000000dead")
        for _ in range(2):
            cloud.send_event(cloud_id)
        wait_for(lambda: len(deployment.events(job, "launched")) == 2, "the replacement")
        assert deployment.call("POST", "/v1/events", {"instance": f"{job}-1"}) == {"job": job}
        assert deployment.call("POST", "/v1/events", {"instance": "i-other"}) == {"job": None}

        wait_for(lambda: not bucket.list("inbox/"), "the inbox to be cleared")
        assert bucket.get(f"junk/{job}-1.1.json", 100) == b"\xff not json"
        deployment.call("POST", f"/v1/jobs/{job}/cancel")
        assert len(deployment.events(job, "notice")) == 1
        assert machines_of(cloud, job) == [f"{job}-1", f"{job}-2"]


def test_an_unknown_machine_with_our_tag_pages_and_is_left_running(tmp_path):
    with on_aws(tmp_path, run_guests=False) as (deployment, cloud, _):
        machine = launch(cloud.provider("test"), cloud.pool, "forgotten-1")
        [alert] = wait_for(lambda: deployment.get("/v1/alerts"), "the page")
        assert (alert["kind"], machine.cloud_id in alert["summary"]) == ("unknown_instance", True)
        assert [instance["id"] for instance in deployment.get("/v1/instances")] == ["forgotten-1"]


@pytest.mark.system
def test_rebalance_advice_hands_over_without_losing_a_step(tmp_path):
    with on_aws(tmp_path) as (deployment, cloud, _):
        job = deployment.submit_counter(resources=RESOURCES)
        deployment.wait_checkpoint(job)

        cloud.advise_rebalance(f"{job}-1")
        first, second = deployment.wait_running(job, attempt=2)["attempts"]
        deployment.finish()
        deployment.wait_ended(job)

        assert (first["end"], first["pool"] != second["pool"]) == ("moved", True)
        assert deployment.events(job, "ready")[1]["at"] <= deployment.events(job, "moving")[0]["at"]
        logs = deployment.logs(job)
        saved = re.search(r"attempt 1 saved step (\d+) on request", logs)[1]
        assert f"attempt 2 starts at step {saved}\n" in logs
        assert cloud.leftovers() == []


@pytest.mark.system
def test_fifty_jobs_make_few_calls_to_empty_pools_and_one_incident(tmp_path):
    with WebhookReceiver() as pager:
        settings = {
            "alerts": [{"type": "webhook", "url": pager.url}],
            "timing": {"retry_max": "4s"},
        }
        with on_aws(tmp_path, run_guests=False, **settings) as (deployment, cloud, _):
            cloud.set_capacity(None, 0)
            pools = deployment.call("POST", "/v1/plans", {"job": JOB})["pools"]
            began = time.monotonic()
            # Until a pool has refused someone, any number of jobs may ask it at once.
            first = deployment.submit(**JOB)
            wait_for(lambda: len(deployment.events(first, "refused")) >= len(pools), "refusals")
            group = deployment.submit(**JOB, array=50, policy={"page_after": "1s"})
            wait_for(
                lambda: [alert["job_count"] for alert in deployment.get("/v1/alerts")] == [50],
                "one alert to cover all the jobs",
            )
            deployment.ctl("cancel", first)
            asked = sum(call.action == "RunInstances" for call in cloud.api.calls)
            # A pool rests for a second or more after each refusal.
            assert asked <= len(pools) * (4 + time.monotonic() - began)

            cloud.set_capacity(as_pool(pools[-1]), 50)
            deployment.wait_until(group, lambda s: s["members"] == {"starting": 50}, "all launched")
            assert {i["pool"] for i in deployment.get("/v1/instances")} == {pools[-1]["pool"]}
            assert len(pager.alerts("alert.firing")) == 1


def test_a_quota_error_is_named_and_speaks_for_every_pool_that_shares_the_quota(tmp_path):
    with on_aws(tmp_path, run_guests=False, timing={"retry_max": "30s"}) as (deployment, cloud, _):
        cloud.set_fault("quota")
        job = deployment.submit(**JOB)
        status = deployment.wait_until(job, lambda s: "quota exceeded" in s["reason"], "a refusal")
        assert len(status["refusals"]) > 1
        assert len(deployment.events(job, "refused")) == 1


@pytest.mark.system
def test_why_ec2_ended_a_machine_at_launch_reaches_the_events_though_its_event_comes_first(
    tmp_path,
):
    with on_aws(tmp_path, run_guests=False) as (deployment, cloud, _):
        cloud.set_fault("lagging_list")
        job = deployment.submit(**JOB)
        wait_for(lambda: deployment.events(job, "launched"), "a launch")
        machine = cloud.instance(f"{job}-1")
        cloud.api.end(machine, NO_KEY, "shutting-down")
        cloud.send_event(
            machine.id, "EC2 Instance State-change Notification", state="shutting-down"
        )
        wait_for(lambda: not cloud.api.messages, "the event to be read")
        cloud.set_fault(None)

        [lost] = wait_for(lambda: deployment.events(job, "lost"), "the loss")
        assert f"died without notice: {NO_KEY}: The KMS key" in lost["message"]


@pytest.mark.system
def test_a_machine_that_ec2_is_shutting_down_is_still_listed_and_costs_nothing_more(tmp_path):
    with on_aws(tmp_path, run_guests=False) as (deployment, cloud, _):
        cloud.api.on_terminate = lambda *_: None  # it stays in shutting-down
        job = deployment.submit(**JOB)
        deployment.wait_until(job, lambda s: s["hourly_cost"], "a machine")
        deployment.call("POST", f"/v1/jobs/{job}/cancel")

        status = deployment.wait_until(job, lambda s: not s["hourly_cost"], "the charge to end")
        assert (status["machine_count"], cloud.instance(f"{job}-1").state) == (1, "shutting-down")
        cloud.kill(f"{job}-1")


@pytest.mark.system
def test_a_gang_stays_in_its_reservation_on_its_first_image_and_uses_efa(tmp_path):
    with on_aws(tmp_path, stack="test") as (deployment, cloud, _):
        reserve(cloud, "ours", 2)
        job = deployment.submit(
            run='echo "attempt $SPOT_ATTEMPT uses $FI_PROVIDER"; ((SPOT_ATTEMPT > 1)) || sleep 600',
            num_nodes=2,
            resources={"reservation": "ours"},
        )
        wait_for(lambda: "attempt 1 uses" in deployment.logs(job), "the first attempt's log", 120)
        cloud.api.images = dict.fromkeys(cloud.api.images, "ami-custom")
        deployment.stop()  # the next daemon remembers no image
        deployment.start()
        cloud.kill(machines_of(cloud, job)[1])
        status = deployment.wait_ended(job)

        assert "attempt 2 uses efa" in deployment.logs(job)
        pools = {(attempt["pool"], attempt["market"]) for attempt in status["attempts"]}
        assert pools == {(f"{cloud.pool.id}@ours", "on-demand")}
        [image] = {instance.request["ImageId"] for instance in cloud.api.instances}
        assert (len(cloud.api.instances), image != "ami-custom") == (3, True)
        cost = deployment.get("/v1/cost", job=job)["total"]
        a_disk_an_hour = 100 * 0.08 / 730
        assert cost["storage_estimate"] == pytest.approx(a_disk_an_hour * cost["billed_hours"])
        wait_for(lambda: not cloud.leftovers(), "the placement group to go")
