"""The released daemon and agent, for real, taken over by this release."""

import json
import re
import subprocess

import pytest

from tests.formats.released import Installation
from tests.support.deployment import COUNTER, Deployment, local_pools
from tests.support.waiting import wait_for
from tests.support.webhook_receiver import WebhookReceiver

pytestmark = pytest.mark.system

# In the release the agent is one module, and since then a package.
NAME_THE_AGENT = """
test -f ~/../var/lib/spot-supervisor/code/workers/agent.py && agent=old || agent=new
echo "attempt $SPOT_ATTEMPT has the $agent agent"
printf %s "$TOKEN$RATE" | rev > "$OUTPUT_DIR/given"
"""
SECRET = "not-a-real-token"


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path / "source")


def submit(deployment, zones="ab", secret_values=None, **job):
    return deployment.submit(
        secret_values,
        run=NAME_THE_AGENT + COUNTER,
        envs={"FINISH": str(deployment.folder / "finish")},
        resources={"infra": [f"local/{zone}" for zone in zones]},
        **job,
    )


def newest_record(deployment, job):
    return json.loads(max((deployment.bucket / "records" / job).glob("0*.json")).read_bytes())


def assert_new_agent_went_on_from_old_ones_last_save(deployment, job):
    status, log = deployment.wait_ended(job), deployment.logs(job)
    assert [attempt["end"] for attempt in status["attempts"]] == ["evicted", "succeeded"]
    assert re.findall(r"attempt \d has the (\w+) agent", log) == ["old", "new"]
    saved = int(re.search(r"attempt 1 saved step (\d+) on request", log)[1])
    assert f"attempt 2 starts at step {saved}\n" in log
    assert int(deployment.outputs(job)["steps-0"]) >= saved > 0


def test_running_jobs_and_a_sweep_go_through_the_upgrade_undisturbed(tmp_path, installation):
    deployment = Deployment(tmp_path, providers=local_pools(8, 8, 1, 1))
    with installation.serves(deployment):
        job = submit(deployment, secret_values={"TOKEN": SECRET}, secrets=["TOKEN"])
        unlucky = submit(deployment, zones="cd")
        sweep = submit(
            deployment, sweep={"RATE": [1, 2, 3, 4]}, max_parallel=2, policy={"budget": 50}
        )
        running = [job, unlucky, f"{sweep}m0", f"{sweep}m1"]
        for each in running:
            deployment.wait_checkpoint(each)
        feed = deployment.get("/v1/events")["items"]
        machines = {machine.instance for machine in deployment.local_machines()}
        assert newest_record(deployment, job)["format_version"] == 1

        deployment.stop()
        deployment.local().set_capacity("local/c/small", 0)  # an eviction with no daemon to see it
        installation.upgrade()
        deployment.start()

        kept = deployment.get("/v1/events", limit=1000)["items"][: len(feed)]
        assert [{key: event[key] for key in feed[0]} for event in kept] == feed
        deployment.wait_checkpoint(unlucky, attempt=2)
        for each in set(running) - {unlucky}:
            before = deployment.status(each)["checkpoint"]
            status = deployment.wait_until(
                each, lambda now, before=before: now["checkpoint"] != before, "it saved again"
            )
            assert (status["state"], len(status["attempts"])) == ("running", 1)
        alive = {machine.instance for machine in deployment.local_machines()}
        assert alive - {f"{unlucky}-{n}" for n in range(9)} == machines - {f"{unlucky}-1"}
        assert deployment.status(sweep)["members"] == {"running": 2, "pending": 2}
        assert newest_record(deployment, job)["format_version"] == 2

        for each in (job, f"{sweep}m0"):
            deployment.evict(each)
            deployment.wait_checkpoint(each, attempt=2)
        deployment.finish()

        for each in (job, unlucky, f"{sweep}m0"):
            assert_new_agent_went_on_from_old_ones_last_save(deployment, each)
        assert deployment.outputs(job)["given"].strip()[::-1] == SECRET
        assert deployment.wait_ended(sweep)["members"] == {"succeeded": 4}
        rates = [deployment.outputs(f"{sweep}m{index}")["given"].strip() for index in range(4)]
        assert rates == ["1", "2", "3", "4"]
        assert re.findall(r"has the (\w+) agent", deployment.logs(f"{sweep}m1")) == ["old"]
        assert deployment.get("/v1/alerts") == []
        assert deployment.local_machines() == []
        assert '"level": "error"' not in deployment.log()


def test_a_gang_of_old_and_new_agents_restores_saves_and_finishes(tmp_path, installation):
    """Ranks go by age, so the old agent that survives leads the new one."""
    with installation.serves(Deployment(tmp_path)) as deployment:
        job = submit(deployment, num_nodes=2)
        deployment.wait_checkpoint(job)
        deployment.stop()
        installation.upgrade()
        deployment.start()

        # Twice, so that the old survivor also restores what the mixed gang has stored.
        for attempt, node in ((2, 0), (3, 1)):
            deployment.evict(job, node=node)
            deployment.wait_checkpoint(job, attempt)
        deployment.finish()

        status, log = deployment.wait_ended(job), deployment.logs(job)
        assert [each["end"] for each in status["attempts"]] == ["evicted", "evicted", "succeeded"]
        for attempt in (2, 3):
            assert sorted(re.findall(rf"attempt {attempt} has the (\w+)", log)) == ["new", "old"]
            saved = re.search(rf"attempt {attempt - 1} saved step (\d+) on request", log)[1]
            assert re.findall(rf"attempt {attempt} starts at step (\d+)", log) == [saved] * 2
        assert {"steps-0", "steps-1"} <= deployment.outputs(job).keys()
        assert deployment.get("/v1/alerts") == []


def stored_by_daemons(bucket):
    """But for probes, the disk's reserve, and what running agents write."""
    agents = re.compile(r"probe|reserve|heartbeats/|inbox/|jobs/\w+/(checkpoints|logs)/")
    files = {str(path.relative_to(bucket)): path for path in bucket.rglob("*")}
    return {k: p.read_bytes() for k, p in files.items() if not agents.match(k) and p.is_file()}


def test_the_released_daemon_does_not_start_after_the_upgrade(tmp_path, installation):
    deployment = Deployment(tmp_path)
    with installation.serves(deployment):
        released = deployment.command, dict(deployment.env)
        deployment.stop()
        del deployment.env["PYTHONPATH"]
        deployment.start()
    before = stored_by_daemons(deployment.bucket)

    done = subprocess.run(released[0], env=released[1], capture_output=True, text=True, timeout=90)

    assert done.returncode == 1
    assert "format version 2 needs a newer spot-supervisor" in done.stderr
    assert stored_by_daemons(deployment.bucket) == before


def sharing(tmp_path, **settings):
    """What daemons in separate state folders need in common."""
    pools = local_pools(8, 8, 0, folder=str(tmp_path / "machines"))
    return {
        "bucket": str(tmp_path / "bucket"),
        "providers": pools,
        "secrets_key": "k" * 32,
    } | settings


def test_the_upgrade_does_not_begin_beside_a_released_daemon_on_another_redis(
    tmp_path, installation
):
    with installation.serves(Deployment(tmp_path / "old", **sharing(tmp_path))) as old:
        before = stored_by_daemons(old.bucket)
        new = Deployment(tmp_path / "new", **sharing(tmp_path))

        done = new.ctl("serve", check=False)

        assert done.returncode == 1
        assert "a daemon of the earlier release still uses" in done.stderr
        assert stored_by_daemons(old.bucket) == before
        old.stop()
        with new:
            assert json.loads((new.bucket / "deployment.json").read_text())["format_version"] == 2


def test_a_released_daemon_left_running_changes_nothing_and_pages(
    tmp_path, installation, redis_server
):
    redis, pager = redis_server.client, WebhookReceiver()
    settings = sharing(
        tmp_path, redis=redis_server.url, alerts=[{"type": "webhook", "url": pager.url}]
    )
    old = installation.serves(Deployment(tmp_path / "old", **settings))
    new = Deployment(tmp_path / "new", **settings)

    def let_the_old_daemon_have_its_chance():
        """Its probes are 10 s apart, and all that it might do comes round sooner."""
        for _ in range(2):
            (old.bucket / "probe").unlink(missing_ok=True)
            wait_for((old.bucket / "probe").exists, "the old daemon's probe")

    def in_redis():
        return {key: redis.dump(key) for key in redis.keys("spot:*-2:*") if redis.ttl(key) < 0}

    def by_agents(folder):
        return set(old.bucket.glob(f"{folder}/**/*.json"))

    with pager, old:
        job = submit(old, checkpoint={"keep": 1})
        waiting = submit(old, zones="c", policy={"page_after": "1s"})
        old.wait_checkpoint(job)
        wait_for(lambda: pager.alerts("alert.firing", "no_capacity"), "the page")

        with new:
            assert old.api.post("/v1/jobs", json={"job": {"run": "true"}}).status_code == 503
            new.evict(job)
            new.wait_checkpoint(job, attempt=2)
            wait_for(lambda: pager.alerts("alert.firing", "old_daemon"), "the old daemon's page")
            wait_for(lambda: new.status(job)["machine_count"] == 1, "the evicted machine to go")
            ledger = new.bucket / "alerts" / "ledger.json"
            wait_for(lambda: b'"firing":"pending"' not in ledger.read_bytes(), "the ledger")
            new.stop()

            # With the new daemon gone, whatever changes is the old one's doing.
            stored, held = stored_by_daemons(old.bucket), in_redis()
            written = by_agents("inbox") | by_agents(f"jobs/{job}/checkpoints/commits")
            machines, pages = old.local_machines(), len(pager.messages)
            for emptied in (False, True):
                if emptied:
                    assert in_redis() == held
                    redis.flushall()
                let_the_old_daemon_have_its_chance()
                cancels = [old.api.post(f"/v1/jobs/{each}/cancel") for each in (job, waiting)]
                assert stored_by_daemons(old.bucket) == stored
                assert all(path.exists() for path in written)
                assert (old.local_machines(), len(pager.messages)) == (machines, pages)
                assert [reply.status_code for reply in cancels] == [503, 503]
                assert not old.is_ready()
                assert old.log().count("this daemon now leads") == 1 + emptied

            old.stop()
            new.start()
            old.finish()
            assert_new_agent_went_on_from_old_ones_last_save(new, job)
            wait_for(lambda: pager.alerts("alert.resolved", "old_daemon"), "the resolve")
            assert pager.alerts("alert.resolved", "no_capacity") == []
