"""The dashboard's files, and the routes that keep its requests small."""

import itertools
import re
import time
from pathlib import Path

import httpx
import pytest

from supervisor.api import dashboard
from supervisor.core.admission.groups import Group
from supervisor.core.conditions import SEVERITY
from supervisor.core.machines.pools import PoolStats, Refusal
from supervisor.daemon.fleet.pool_stats import SNAPSHOT_KEY, Snapshot
from tests.support import staged_fleet
from tests.support.deployment import POOL_A, POOL_B, Deployment
from tests.support.waiting import free_port, wait_for
from workers.storage import protocol

STATIC = Path(dashboard.__file__).with_name("static")
ADDRESS = f"127.0.0.1:{free_port()}"


def failed_together(count):
    group = Group(id="gfailed", name="doomed", size=count)
    for n in range(count):
        stints = [staged_fleet.Stint(staged_fleet.L4, 1, "crashed")]
        yield staged_fleet.paged(staged_fleet.member(group, n, stints))


def refusal(ago_s):
    """Of the kind that keeps jobs away for an hour."""
    at, why = time.time() - ago_s, Refusal("unsupported")
    return PoolStats(refusals_in_a_row=1, refusal=why, refused_at=at, cooldown_until=at + 3600)


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    deployment = Deployment(folder, listen=ADDRESS, token="secret", timing={"heartbeat": "10m"})
    records = itertools.chain(staged_fleet.working_day(), failed_together(15))
    staged_fleet.store(deployment, records, retired_cost=500)
    pools = Snapshot(pool_stats={f"{POOL_A} spot": refusal(60), f"{POOL_B} spot": refusal(7200)})
    (deployment.bucket / SNAPSHOT_KEY).write_bytes(protocol.encode(pools))
    with deployment:
        wait_for(lambda: sum(a["job_count"] for a in deployment.get("/v1/alerts")) == 16, "alerts")
        yield deployment


def test_the_files_need_no_token_and_the_data_does(staged):
    files = [f"/static/{p.relative_to(STATIC)}" for p in STATIC.rglob("*") if p.is_file()]
    with httpx.Client(base_url=f"http://{ADDRESS}") as stranger:
        for path in ("/", *files):
            reply = stranger.get(path).raise_for_status()
            policy = reply.headers["content-security-policy"]
            assert policy.startswith("default-src 'none'; script-src 'self';")
            assert "unsafe" not in policy
        for path in ("/v1/fleet", "/v1/groups", "/v1/alerts/digest", "/metrics"):
            assert stranger.get(path).status_code == 401
        for path in ("/static/missing.js", "/static/views", "/static/%2e%2e/app.py", "/static/%00"):
            assert stranger.get(path).status_code == 404, path


def test_every_kind_of_alert_has_a_title():
    kinds = re.findall(r'^  (\w+): "', (STATIC / "alert_titles.js").read_text(), re.M)

    assert sorted(kinds) == sorted(SEVERITY)


def test_the_digest_puts_what_is_still_going_wrong_first_and_says_what_is_at_stake(staged):
    digest = staged.get("/v1/alerts/digest", limit=1)

    [first] = digest["items"]
    job = staged.status("whisper-finetune")
    assert (digest["count"], first["alert"]["kind"]) == (2, "no_capacity")
    assert (first["stake"]["cost"], first["stake"]["hourly_cost"]) == (job["cost"], 0)
    assert first["stake"]["least_slack_s"] >= job["slack_s"] > 0


def test_the_digest_names_few_jobs_but_counts_and_finds_them_all(staged):
    jobs = staged.get("/v1/jobs", search="doomed-")["items"]

    for job in jobs:
        [own] = staged.get("/v1/alerts/digest", job=job["id"])["items"]
        assert (own["alert"]["jobs"], own["other_job_count"]) == ([job["id"]], 14)
    [found] = staged.get("/v1/alerts/digest", job="gfailed")["items"]
    assert (len(found["alert"]["jobs"]), found["alert"]["job_count"]) == (10, 15)
    assert found["stake"]["cost"] == pytest.approx(sum(job["cost"] for job in jobs))
    assert staged.get("/v1/alerts/digest", job="k7d2mq4x")["count"] == 0


def test_a_group_is_listed_once_with_its_members_costs(staged):
    newer, group = staged.get("/v1/groups")["items"]

    members = staged.get("/v1/jobs", group=group["id"])["items"]
    assert newer["name"] == "doomed"
    assert group["members"] == {"succeeded": 5, "cancelled": 1}
    assert group["cost"] == pytest.approx(sum(job["cost"] for job in members))


def test_a_pool_is_flagged_only_while_its_refusal_is_fresh(staged):
    fresh, stale = staged.get("/v1/pools")

    assert (fresh["flag"], fresh["answer"]) == ("refusing", "not offered here")
    assert (stale["flag"], stale["answer"]) == (None, None)
    assert stale["last_refusal"] == "not offered here"


def names(staged, path="/v1/jobs", **params):
    return [item["name"] for item in staged.get(path, **params)["items"]]


def test_lists_and_totals_are_narrowed_alike_by_owner_and_by_every_label(staged):
    assert names(staged, owner="ana") == ["reward-model-v4", "llama-8b-pretrain"]
    assert names(staged, label=["team=llm", "stage=rlhf"]) == ["reward-model-v4"]
    assert names(staged, owner="bo", label="team=llm") == []
    assert names(staged, "/v1/groups", label="team=speech") == ["lr-sweep"]

    jobs = staged.get("/v1/jobs", owner="bo")
    fleet, costs = staged.get("/v1/fleet", owner="bo"), staged.get("/v1/cost", owner="bo")
    assert fleet["jobs"] == jobs["counts"] == {"recovering": 1, "succeeded": 5, "cancelled": 1}
    spent = pytest.approx(sum(job["cost"] for job in jobs["items"]))
    assert (fleet["total"]["cost"], costs["total"]["cost"]) == (spent, spent)
    assert (fleet["omits_retired"], costs["omits_retired"], costs["retired"]) == (True, True, None)


@pytest.mark.parametrize(
    ("by", "dearest_first"),
    [("owner", ["ana", "chen", "bo", "admin"]), ("label:team", ["llm", "", "speech", "search"])],
)
def test_totals_by_owner_or_label_add_up_to_the_whole_and_are_paged(staged, by, dearest_first):
    first = staged.get("/v1/cost", by=by, limit=3)
    rest = staged.get("/v1/cost", by=by, cursor=first["cursor"])

    rows = first["items"] + rest["items"]
    assert ([row["name"] for row in rows], first["more"]) == (dearest_first, True)
    assert sum(row["job_count"] for row in rows) == rest["total"]["job_count"] == 27
    assert (rest["retired"]["cost"], rest["omits_retired"]) == (500, False)
    whole = sum(row["cost"] for row in rows) + 500
    assert whole == pytest.approx(rest["total"]["cost"], rel=1e-3)


def test_a_sweep_is_ranked_by_its_metric_with_the_unmeasured_last(staged):
    first = staged.get("/v1/jobs", group="lr-sweep", ranked=True, limit=4)
    rest = staged.get("/v1/jobs", group="lr-sweep", ranked=True, cursor=first["cursor"])

    rates = [job["values"]["LR"] for job in first["items"] + rest["items"]]
    assert rates == ["1e-4", "3e-4", "3e-5", "1e-5", "1e-3", "3e-3"]
    assert names(staged, search="lr=3E-4") == ["lr-sweep-3"]


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/v1/jobs?label=team", "KEY=VALUE"),
        ("/v1/fleet?label==llm", "KEY=VALUE"),
        ("/v1/cost?by=label:", "`label:KEY`"),
        ("/v1/jobs?ranked=true", "name the group"),
    ],
)
def test_a_filter_that_means_nothing_is_refused_with_advice(staged, path, advice):
    reply = staged.api.get(path)
    assert (reply.status_code, advice in reply.json()["error"]) == (400, True)


@pytest.mark.system
def test_a_remembered_cost_is_dropped_when_the_job_runs_again(tmp_path):
    with Deployment(tmp_path) as deployment:
        job = deployment.submit(run="exit 1")
        for _ in range(2):
            status = deployment.wait_ended(job, "failed")
            assert deployment.get("/v1/fleet")["total"]["cost"] == status["cost"] > 0
            deployment.call("POST", f"/v1/jobs/{job}/resume")
