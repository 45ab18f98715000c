"""Records a small deployment as this release stores it, for all later releases to open.

    python -m tests.formats.stored tests/formats/version-N

Run it once for each new format version. Never record an old version again.
"""

import base64
import json
import os
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from supervisor.daemon.state.submits import Submit, Submits
from supervisor.files.job import JobFile
from tests.support.deployment import COUNTER, Deployment, local_pools
from tests.support.redis_server import RedisServer
from tests.support.waiting import wait_for
from workers.storage.bucket import Bucket

SECRET = "not-a-real-token"
SETTINGS = {"secrets_key": "the fixture's own secrets key", "timing": {"keep_history": "3650d"}}
# The paths are relative, so that the jobs can run again wherever the fixture is opened.
RUN = f"""
if [ "$SPOT_ATTEMPT" = "$LAST_ATTEMPT" ]; then touch finish; fi
printf %s "$TOKEN" | rev > "$OUTPUT_DIR/token"; cp notes.txt "$OUTPUT_DIR"
{COUNTER}"""
# One save in several parts: a folder, and a pointer to it.
SAVE_A_TREE = """
cd "$CHECKPOINT_DIR"
if [ "$SPOT_ATTEMPT" -gt 1 ]; then cat "$(cat latest)/weights" > "$OUTPUT_DIR/restored"; exit; fi
echo step-1 > latest; mkdir step-1; echo trained > step-1/weights; touch step-1/_SUCCESS
sleep 1000
"""
# These jobs wait, without paging, until whoever opens the fixture gives the pool room.
PARKED = {"resources": {"infra": "local/d"}, "policy": {"page_after": "3650d"}}
WRITE_INDEX = 'echo $SPOT_ARRAY_INDEX > "$OUTPUT_DIR/i"'


def everything_shown(deployment, job):
    """What a user can see of an ended job."""
    base = f"/v1/jobs/{job}"
    return {
        "status": deployment.status(job),
        "machines": deployment.get(f"{base}/machines"),
        "events": deployment.events(job),
        "checkpoints": deployment.get(f"{base}/checkpoints"),
        "logs": deployment.logs(job),
        "outputs": deployment.outputs(job),
    }


def dump_redis(client):
    """In Redis's own serialisation, which later servers read. Leases are left out."""
    keys = [key for key in sorted(client.keys("spot:*")) if client.ttl(key) < 0]
    return {key.decode(): base64.b64encode(client.dump(key)).decode() for key in keys}


def load_redis(client, dump):
    for key, value in dump.items():
        client.restore(key, 0, base64.b64decode(value))


def _fill(deployment, workdir):
    def submit(name, last_attempt):
        return deployment.submit(
            {"TOKEN": SECRET},
            name=name,
            run=RUN,
            workdir=str(workdir),
            secrets=["TOKEN"],
            envs={"FINISH": "finish", "LAST_ATTEMPT": str(last_attempt)},
            resources={"infra": ["local/a", "local/b"]},
        )

    finished, cancelled = submit("finished", 2), submit("cancelled", 2)
    for job in (finished, cancelled):
        deployment.wait_checkpoint(job)
    deployment.evict(finished)
    deployment.call("POST", f"/v1/jobs/{cancelled}/cancel")
    group = deployment.submit(name="array", run=WRITE_INDEX, array=2)
    # What a job leaves outside any checkpoint is stored as a copy.
    dumper = deployment.submit(
        name="dumper", run='echo dump > "$OUTPUT_DIR/dump"; echo dumped; sleep 1000'
    )
    deployment.wait_logged(dumper, "dumped")
    deployment.call("POST", f"/v1/jobs/{dumper}/cancel")
    deployment.wait_ended(dumper, "cancelled")
    for job, state in ((finished, "succeeded"), (cancelled, "cancelled"), (group, "succeeded")):
        deployment.wait_ended(job, state)
    lists = [f"/v1/jobs/{job}/checkpoints" for job in (finished, cancelled)]
    wait_for(lambda: all(len(deployment.get(path)) <= 3 for path in lists), "pruning")
    deployment.submit(
        name="waiting", run="true", resources={"infra": "local/c"}, policy={"page_after": "1s"}
    )
    return wait_for(lambda: deployment.get("/v1/alerts"), "the page")


def _retire_a_job(deployment):
    job = deployment.submit(name="retired", run='echo kept > "$OUTPUT_DIR/result"')
    deployment.wait_ended(job)

    def is_retired():
        for revision in (deployment.bucket / "records" / job).glob("*"):
            with suppress(FileNotFoundError):
                os.utime(revision, (0, 0))  # a young revision is never deleted
        return not deployment.get("/v1/jobs")["items"]

    wait_for(is_retired, "its retirement")
    return job


def _leave_work_under_way(deployment):
    """A job on a machine, a sweep with a budget, a service, and a cancelled array."""
    running = deployment.submit(name="running", run=SAVE_A_TREE, **PARKED)
    deployment.wait_checkpoint(running)
    sweep = deployment.submit(
        name="sweep",
        run='echo $RATE > "$OUTPUT_DIR/rate"',
        sweep={"RATE": [1, 2]},
        max_parallel=1,
        **PARKED | {"policy": PARKED["policy"] | {"budget": 5}},
    )
    revoked = deployment.submit(name="revoked", run=WRITE_INDEX, array=2, **PARKED)
    service = deployment.submit(
        {"TOKEN": SECRET},
        name="service",
        run='test -n "$TOKEN" && exec python3 -m http.server --bind 127.0.0.1 "$SPOT_PORT"',
        secrets=["TOKEN"],
        service={"ready": "/", "availability": "1%"},
        resources=PARKED["resources"] | {"max_hourly_cost": 2},  # so on-demand does not cover
        policy=PARKED["policy"] | {"budget": 1000},
    )
    for group in (sweep, service, revoked):
        wait_for(lambda group=group: deployment.status(f"{group}m0")["refusals"], "a refusal")
    deployment.call("POST", f"/v1/jobs/{revoked}/cancel")
    deployment.wait_ended(revoked, "cancelled")


def _leave_a_submit_unfinished(bucket):
    file = JobFile.model_validate({"name": "unfinished", "run": WRITE_INDEX, "array": 2, **PARKED})
    request = Submit(
        id="g000000000001",
        at=time.time(),
        file=file.model_dump(mode="json"),
        sealed_secrets=None,
        workdir_archive=None,
        mount_archives={},
    )
    Submits(Bucket(str(bucket))).begin(request)


def record(destination):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        folder = Path(scratch)
        (folder / "code").mkdir()
        (folder / "code" / "notes.txt").write_text("from the workdir\n")
        with RedisServer(folder / "redis") as redis:
            settings = {"redis": redis.url, "providers": local_pools(8, 8, 0, 1), **SETTINGS}
            settings["bucket"] = str(folder / "bucket")
            with Deployment(
                folder / "first", **settings | {"timing": {"keep_history": "1s"}}
            ) as first:
                retired = _retire_a_job(first)
            with Deployment(folder, **settings) as deployment:
                alerts = _fill(deployment, folder / "code")
                _leave_work_under_way(deployment)
                # A new leader stores the pools' measurements, and prunes, at once.
                deployment.stop()
                deployment.start()
                wait_for(lambda: (deployment.bucket / "pools.json").exists(), "the pools' snapshot")
                ended = deployment.get("/v1/jobs", state=["succeeded", "cancelled"])["items"]
                ids = [retired, *(job["id"] for job in ended if job["attempts"])]
                shown = {job: everything_shown(deployment, job) for job in ids}
            _leave_a_submit_unfinished(deployment.bucket)
            destination.mkdir()
            expected = {"jobs": shown, "alert_ids": [alert["id"] for alert in alerts]}
            (destination / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
            dump = json.dumps(dump_redis(redis.client), indent=1)
            (destination / "redis.json").write_text(dump + "\n")
        with tarfile.open(destination / "bucket.tar.gz", "w:gz") as archive:
            for path in sorted(deployment.bucket.iterdir()):
                if path.name not in ("agents", "reserve"):  # each daemon makes its own
                    archive.add(path, path.name)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
