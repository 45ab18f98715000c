"""Sweeps and arrays on the real daemon."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from supervisor.files.job import load_job
from tests.support.deployment import POOL_A, POOL_B, Deployment
from tests.support.waiting import wait_for

pytestmark = pytest.mark.system

EXAMPLE = Path(__file__).parents[2] / "examples" / "batch-inference" / "job.yaml"


def members(deployment, group):
    return deployment.get("/v1/jobs", group=group, limit=1000)["items"]


def test_members_take_turns_spread_over_pools_and_never_run_twice(tmp_path):
    run = f'echo $X >> {tmp_path}/ran; [ "$X$SPOT_ATTEMPT" != c1 ]'
    with Deployment(tmp_path) as deployment:
        group = deployment.submit(
            name="sweep",
            run=run,
            workdir=str(EXAMPLE.parent),
            sweep={"X": ["a", "b", "c", "d"]},
            max_parallel=3,
            on_demand_members=1,
        )
        assert deployment.wait_ended(group, "failed")["members"] == {"succeeded": 3, "failed": 1}
        first = members(deployment, group)
        assert [m["attempts"][0]["market"] for m in first[:3]] == ["on-demand", "spot", "spot"]
        assert {m["attempts"][0]["pool"] for m in first[1:3]} == {POOL_A, POOL_B}
        last_launch = deployment.events(first[3]["id"], "requested")[0]["at"]
        assert last_launch >= min(member["ended_at"] for member in first[:3])
        assert len(list((deployment.bucket / "archives").iterdir())) == 1

        deployment.call("POST", "/v1/jobs/sweep/resume")
        deployment.wait_ended(group)
        assert sorted((tmp_path / "ran").read_text().split()) == ["a", "b", "c", "c", "d"]


def test_a_group_stops_within_its_shared_budget_and_goes_on_when_it_is_raised(tmp_path):
    """A fifth of the time is kept for stopping, which must be enough for a busy machine too."""
    pools = [{"zone": "a", "instance_type": "dear", "spot_price": 3600}]
    with Deployment(tmp_path, providers={"local": {"pools": pools}}) as deployment:
        group = deployment.submit_counter(array=2, policy={"budget": 100})
        assert 50 < deployment.wait_ended(group, "failed")["cost"] <= 100

        deployment.finish()
        deployment.call("POST", f"/v1/jobs/{group}/resume", {"budget": 1000})
        assert deployment.wait_ended(group)["budget"] == 1000


def test_batch_inference_evicted_mid_shard_gives_each_item_once(tmp_path):
    file = load_job(EXAMPLE, {"SHARDS": "2", "ITEMS": "3000"}).model_dump(mode="json")
    # The first attempt waits half-way, or it might finish before it is evicted.
    stall = (
        "import score, time; quick = score.score; "
        "score.score = lambda item: quick(item) if item < 1500 else time.sleep(1000); score.main()"
    )
    run = f'if [ "$SPOT_ATTEMPT" = 1 ]; then python -c "{stall}"; else {file["run"]}; fi'
    with Deployment(tmp_path) as deployment:
        group = deployment.submit(**file | {"array": 2, "run": run})
        shards = [member["id"] for member in members(deployment, group)]
        for shard, notice_s in zip(shards, (0, 60), strict=True):
            deployment.wait_checkpoint(shard)
            deployment.evict(shard, notice_s)
        deployment.wait_ended(group)

        for shard in shards:
            # A death without notice may take the first attempt's line with it.
            *_, resumed_at = re.findall(r"(\d+) of 1500 items", deployment.logs(shard))
            assert 0 < int(resumed_at) < 1500
        lines = "".join(
            text for s in shards for text in deployment.outputs(s).values()
        ).splitlines()
        assert sorted(json.loads(line)["item"] for line in lines) == list(range(3000))


@pytest.mark.parametrize("mishap", ["cancel", "kill"])
def test_an_array_whose_submit_is_disturbed_half_way_ends_up_whole(tmp_path, mishap):
    size = 2000
    with Deployment(tmp_path) as deployment, ThreadPoolExecutor() as threads:
        job = {"name": "big", "run": "sleep 1000", "array": size, "max_parallel": 1}
        threads.submit(deployment.api.post, "/v1/jobs", json={"job": job})
        wait_for(lambda: deployment.get("/v1/jobs", limit=1)["items"], "the first member")
        if mishap == "kill":
            deployment.kill()
            assert len(list((deployment.bucket / "records").iterdir())) < size
            deployment.start()
            deployment.wait_until("big", lambda group: group["state"] == "running", "it ran")
            assert deployment.status("big")["members"] == {"running": 1, "pending": size - 1}
            return
        assert sum(deployment.call("POST", "/v1/jobs/big/cancel")["members"].values()) < size
        wait_for(lambda: deployment.status("big")["members"] == {"cancelled": size}, "all of it")
        assert deployment.local_machines(gone=True) == []


@pytest.mark.timeout(900)
def test_a_hundred_members_with_fifteen_evictions_give_a_hundred_right_results(tmp_path):
    # Every seventh member waits, saved half-way, to be evicted.
    run = """
    if [ -z "$RESUME_FROM" ]; then
      mkdir "$CHECKPOINT_DIR/half"; echo $((A * B)) > "$CHECKPOINT_DIR/half/product"
      touch "$CHECKPOINT_DIR/half/_SUCCESS"
      if [ $((SPOT_ARRAY_INDEX % 7)) = 0 ]; then sleep 1000; fi
    fi
    echo $(($(cat "$CHECKPOINT_DIR/half/product") + A)) >> "$OUTPUT_DIR/result"
    """
    with Deployment(tmp_path) as deployment:
        values = [str(value) for value in range(10)]
        group = deployment.submit(run=run, sweep={"A": values, "B": values}, max_parallel=6)
        jobs = [member["id"] for member in members(deployment, group)]
        for turn, job in enumerate(jobs[::7]):
            deployment.wait_checkpoint(job)
            deployment.evict(job, notice_s=30 * (turn % 2))
        deployment.wait_ended(group, timeout_s=600)

        assert [deployment.outputs(job) for job in jobs] == [
            {"result": f"{a * b + a}\n"} for a in range(10) for b in range(10)
        ]
        assert sum(len(member["attempts"]) for member in members(deployment, group)) == 115
        assert deployment.local_machines() == []
