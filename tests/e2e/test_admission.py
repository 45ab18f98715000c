"""`after` and the limits, on a real daemon with real agents."""

import math
import random
import socket

import httpx
import pytest

from tests.support.deployment import Deployment
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

USERS = ("ann", "bob", "cy")


@pytest.fixture(scope="module")
def address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, address):
    folder = tmp_path_factory.mktemp("admission")
    with Deployment(folder, listen=address, limits={"total": {"machines": 2}}) as deployment:
        yield deployment


def most_at_once(machines):
    """By the provider's own account."""
    return max(
        sum(m.launched_at <= moment < (m.ended_at or math.inf) for m in machines)
        for moment in (machine.launched_at for machine in machines)
    )


def test_twenty_jobs_of_three_users_share_two_machines_in_order_across_a_kill(deployment, address):
    tokens = {name: deployment.call("POST", "/v1/users", {"name": name})["token"] for name in USERS}

    def submit(number, run, **policy):
        job = {"name": f"job{number}", "run": run, "policy": {"page_after": "1s", **policy}}
        headers = {"Authorization": f"Bearer {tokens[USERS[number % 3]]}"}
        reply = httpx.post(
            f"http://{address}/v1/jobs", json={"job": job}, headers=headers, timeout=90
        )
        return reply.raise_for_status().json()["id"]

    go = deployment.folder / "go"
    wait = f"until [ -e {go} ]; do sleep 0.1; done"
    first = [submit(number, wait, priority=-5, page_after="1h") for number in range(2)]
    for job in first:
        deployment.wait_running(job)
    terms = [(priority, days) for priority in (2, 1, 0) for days in (1, 2, 3, *[math.inf] * 3)]
    random.Random(0).shuffle(terms)
    ranks = {}
    for number, (priority, days) in enumerate(terms, start=2):
        deadline = {"deadline": f"{days}d", "work": "1m"} if days < math.inf else {}
        ranks[submit(number, "true", priority=priority, **deadline)] = -priority, days, number
    expected = sorted(ranks, key=ranks.get)
    for job in expected:
        deployment.wait_until(job, lambda s: "limits.total.machines" in s["reason"], "it was held")

    deployment.evict(first[0], notice_s=0)
    deployment.wait_running(first[0], attempt=2)
    assert {machine.job for machine in deployment.local_machines(gone=True)} == set(first)
    assert deployment.get("/v1/alerts") == []

    go.touch()
    wait_for(lambda: len(deployment.local_machines(gone=True)) >= 9, "six more jobs", 300)
    deployment.kill()
    deployment.start()
    for job in expected:
        deployment.wait_ended(job, timeout_s=300)

    machines = deployment.local_machines(gone=True)
    assert (len(machines), most_at_once(machines)) == (21, 2)
    assert {deployment.status(job)["owner"] for job in expected} == set(USERS)
    asked = sorted(expected, key=lambda job: deployment.events(job, "requested")[0]["at"])
    # Two jobs that get their room in one decision are told side by side.
    assert max(abs(asked.index(job) - place) for place, job in enumerate(expected)) <= 1


def test_a_job_waits_through_its_parents_failure_and_runs_once_that_is_mended(deployment):
    mended = deployment.folder / "mended"
    parent = deployment.submit(name="train", run=f"test -e {mended}")
    child = deployment.submit(name="evaluate", run="true", after=["train"])
    deployment.wait_ended(parent, "failed")
    status = deployment.wait_until(child, lambda s: "which failed" in s["reason"], "it said why")
    assert f"supervisorctl resume {parent}" in status["reason"]
    assert status["state"] == "pending"
    assert child not in {machine.job for machine in deployment.local_machines(gone=True)}

    mended.touch()
    deployment.ctl("resume", "train")
    deployment.wait_ended(child)
    [succeeded] = deployment.events(parent, "succeeded")
    assert succeeded["at"] <= deployment.events(child, "requested")[0]["at"]


def test_a_job_that_can_never_fit_is_refused(deployment):
    reply = deployment.api.post("/v1/jobs", json={"job": {"run": "true", "num_nodes": 3}})
    assert reply.is_client_error
    assert "it needs 3 machines, which is over limits.total.machines (2 machines)" in reply.text
