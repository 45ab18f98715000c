"""Whole jobs on loopback Vast.ai, with their bucket in MinIO, which enforces sessions' policies."""

import json
import re
import shlex
import time
from contextlib import contextmanager

import httpx
import pytest
from cryptography.fernet import InvalidToken
from msgspec.structs import replace

from providers.base import Misconfigured
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.fleet.sessions import Sessions
from supervisor.files.config import UntrustedHostsSection
from tests.support import bucket_servers
from tests.support.clouds.vast import Harness
from tests.support.deployment import COUNTER, Deployment
from tests.support.minio_server import PASSWORD, ROLE, Minio
from tests.support.waiting import free_port, wait_for
from workers.storage import protocol, sealing
from workers.storage.bucket import Bucket, BucketError
from workers.storage.renewals import Renewal, renewal_key

ON_VAST = {"infra": "vast", "accelerators": "RTX4090"}
SECRETS_KEY = "the secrets key of this test"
TOKEN = "the-token-of-this-deployment"
HUSH = "a-secret-of-the-jobs"


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as minio:
        yield minio


@contextmanager
def on_vast(folder, minio, bucket, gateway=False, **words):
    with (
        Harness(folder / "vast", run_guests=True) as cloud,
        Deployment(
            folder / "daemon",
            bucket=bucket.url,
            bucket_options=minio.options,
            secrets_key=SECRETS_KEY,
            token=TOKEN,
            package_index="https://user:an-index-password@127.0.0.1/simple",
            untrusted_hosts={
                "role_arn": ROLE,
                "renew_every": "3s",
                "package_index": "https://127.0.0.1/public",
                **words,
            },
            providers={"vast": cloud.config()},
            timing={"cloud_poll": "0.5s"},
            **({"gateway": {"address": f"127.0.0.1:{free_port()}"}} if gateway else {}),
        ) as deployment,
    ):
        try:
            yield deployment, cloud
        except BaseException:
            print(*(guest.console()[-3000:] for guest in cloud.guests.values()), minio.refused)
            raise


def sessions_in(url, options):
    return Sessions(BucketAccess(url, options, {}, UntrustedHostsSection(role_arn=ROLE)))


def given_to(cloud, instance):
    """The key and the bucket that a machine's boot script holds."""
    script = cloud.boot_script(instance)
    key, text = (
        shlex.split(re.search(f"^{n}=(.*)$", script, re.M)[1])[0] for n in ("job_key", "boot")
    )
    boot = protocol.decode(text.encode(), protocol.Boot)
    options = boot.bucket_options | sealing.unseal(boot.sealed_bucket_options, key)
    return key, Bucket(boot.bucket_url, options)


def is_forbidden(call, *arguments):
    try:
        call(*arguments)
    except BucketError as error:
        return "AccessDenied" in str(error)
    return False


def renewal_of(bucket, instance):
    data = bucket.get(renewal_key(instance.rpartition("-")[0], instance), 1 << 20)
    return data and protocol.decode(data, Renewal)


@pytest.mark.system
def test_a_machines_credentials_reach_its_own_job_and_what_it_mounts_and_nothing_else(minio):
    everything, data = minio.new_bucket("guarded", "spot"), minio.new_bucket("data")
    task = protocol.Task(
        job="g1-1",
        run="",
        workdir_archive="a" * 64,
        cache=protocol.Caching(owner="g1"),
        mounts=(protocol.Mount(path="a", job="j2"), protocol.Mount(path="b", url="s3://data/set")),
    )
    own = ["checkpoints/blobs/1", "logs/v1/1", "metrics/1", "visits/g1-1-1/runs/1/output/0"]
    writable = [f"jobs/g1-1/{name}" for name in own]
    writable += ["heartbeats/g1-1-1.json", "heartbeats/g1-1-1.claim"]
    own = ["task.json", "task-2.json", "control.json", "launches/g1-1-2.json", "cache/key/claim"]
    own += ["renewals/g1-1-1.json", "visits/g1-1-1/orders/1", "visits/g1-1-2/runs/1/input/0"]
    readable = [f"jobs/g1-1/{name}" for name in own]
    readable += ["agents/0.zip", protocol.archive_key("a" * 64), "jobs/g1/cache/key/claim"]
    readable += ["jobs/j2/checkpoints/blobs/1"]
    hidden = ["jobs/g1-10/checkpoints/blobs/1", "jobs/g1-2/task.json", "jobs/j2/task.json"]
    hidden += ["inbox/g1-1-10.7.json", "heartbeats/g1-1-2.json", protocol.archive_key("b" * 64)]
    hidden += ["inbox/g1-1-1.7.json", "heartbeats/g1-1-1.other"]
    hidden += ["records/g1-1/1.json", "deployment.json"]
    for key in (*writable, *readable, *hidden):
        everything.put(key, b"as it was")
    for key in ("set/1", "set-2/1"):
        data.put(key, b"rows")

    session = sessions_in(everything.url, minio.options).open(task, "g1-1-1")
    options = minio.public | session.credentials
    machine, mounted = Bucket(everything.url, options), Bucket(data.url, options)

    assert session.expires_at == pytest.approx(time.time() + 3600, abs=120)
    for key in (*writable, *readable):
        assert machine.get(key, 100) == b"as it was"
    for key in writable:
        machine.put(key, b"new")
        machine.delete([key])
    assert [key for key in hidden if not is_forbidden(machine.get, key, 100)] == []
    assert [key for key in readable + hidden if not is_forbidden(machine.put, key, b"new")] == []
    assert [key for key in readable + hidden if not is_forbidden(machine.delete, [key])] == []
    assert is_forbidden(machine.delete, readable + hidden)
    assert is_forbidden(machine.copy, hidden[0], writable[0])
    for prefix in ("", "jobs/", "jobs/g1-10/", "inbox/", "heartbeats/", "records/"):
        assert is_forbidden(machine.list, prefix), prefix
    assert [entry.key for entry in everything.list("")] == sorted(readable + hidden)
    assert [mounted.get(entry.key, 100) for entry in mounted.list("set/")] == [b"rows"]
    assert is_forbidden(mounted.get, "set-2/1", 100)
    assert is_forbidden(mounted.put, "set/1", b"new")


@pytest.mark.system
def test_a_store_that_ignores_the_policy_gives_no_credentials(tmp_path):
    with bucket_servers.moto(tmp_path) as server:
        sessions = sessions_in(*server)
        with pytest.raises(Misconfigured, match="ignores a session's policy"):
            sessions.open(protocol.Task(job="j1", run=""), "j1-1")
        assert Bucket(*server).list("") == []


@pytest.mark.system
def test_a_job_outlives_two_renewals_and_saves_before_its_credentials_lapse(tmp_path, minio):
    bucket = minio.new_bucket("renewing", "spot")
    minio.new_bucket("rows").put("set/a", b"mounted")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/count.sh").write_text(COUNTER)
    minio.refused.clear()
    minio.writers.clear()
    with on_vast(tmp_path, minio, bucket, allow_secrets=True) as (deployment, cloud):
        job = deployment.submit(
            {"TOKEN": HUSH},
            secrets=["TOKEN"],
            workdir=str(tmp_path / "code"),
            file_mounts={"rows": "s3://rows/set"},
            setup="true",
            run='echo "$TOKEN $(cat rows/a)" > "$OUTPUT_DIR/seen"; . ./count.sh',
            envs={"FINISH": str(deployment.folder / "finish"), "SAVE_EVERY": "20"},
            resources=ON_VAST,
        )
        deployment.wait_checkpoint(job)
        first = f"{job}-1"
        key, as_booted = given_to(cloud, first)
        assert is_forbidden(as_booted.put, protocol.task_key(job), b"{}")
        assert is_forbidden(as_booted.get, protocol.task_key("j0"), 100)
        minio.refused = [each for each in minio.refused if "task.json" not in each]

        for _ in range(2):
            used = set(minio.writers)
            wait_for(lambda used=used: len(minio.writers) > len(used) + 1, "newer credentials")
            minio.expired |= used
            last = deployment.status(job)["checkpoint"]
            deployment.wait_until(job, lambda s, last=last: s["checkpoint"] != last, "a later save")
        with pytest.raises(BucketError, match="ExpiredToken"):
            as_booted.get(protocol.control_key(job), 1 << 20)
        assert len(deployment.status(job)["attempts"]) == 1
        assert deployment.ctl("exec", job, "--", "echo", "visited").stdout == "visited\n"

        # The controller is away, and the last credentials that it gave are near their end.
        deployment.stop()
        ending = replace(renewal_of(bucket, first), expires_at=time.time() + 200)
        bucket.put(renewal_key(job, first), protocol.encode(ending))
        heartbeat = protocol.heartbeat_key(first)
        wait_for(lambda: json.loads(bucket.get(heartbeat, 1 << 20))["exit"], "it to save and stop")
        deployment.start()
        deployment.wait_running(job, attempt=2)
        second, last = renewal_of(bucket, f"{job}-2"), renewal_of(bucket, first)
        wait_for(lambda: renewal_of(bucket, f"{job}-2") != second, "the second's next renewal")
        assert renewal_of(bucket, first) in (last, None)
        task = protocol.decode(bucket.get(protocol.task_key(job), 1 << 20), protocol.Task)
        deployment.finish()
        deployment.wait_ended(job)

        logs = deployment.logs(job)
        [saved] = re.findall(r"attempt 1 saved step (\d+) on request", logs)
        assert f"attempt 2 starts at step {saved}\n" in logs
        assert deployment.events(job, "credentials_lapsing")
        assert deployment.outputs(job)["seen"] == f"{HUSH} mounted\n"
        assert cloud.leftovers() == []
        assert [each for each in minio.refused if "/jobs/doctor" not in each] == []
        for sealed in (second.sealed_credentials, second.sealed_secrets, task.sealed_secrets):
            with pytest.raises(InvalidToken):
                sealing.unseal(sealed, key)
        for secret in (PASSWORD, "an-index-password", sealing.derive_job_key(SECRETS_KEY, job)):
            assert secret not in cloud.boot_script(first)


@pytest.mark.system
def test_a_job_ends_well_despite_a_lost_bid_a_lost_reply_and_machines_that_return(tmp_path, minio):
    with on_vast(tmp_path, minio, minio.new_bucket("troubled"), gateway=True) as (
        deployment,
        cloud,
    ):
        checks = deployment.ctl("doctor").stdout
        assert "vast bucket access" in checks
        for job, secrets, reason in (
            ({"resources": {"accelerators": "RTX4090"}}, {}, "resources.infra must name it"),
            ({"resources": ON_VAST, "secrets": ["TOKEN"]}, {"TOKEN": HUSH}, "allow_secrets"),
            ({"resources": ON_VAST, "file_mounts": {"all": "s3://troubled"}}, {}, "every job's"),
        ):
            body = {"job": {"run": "true", **job}, "secrets": secrets}
            assert reason in deployment.api.post("/v1/jobs", json=body).text

        cloud.api.next_faults = ["failed_operation", "lost_reply"]
        job = deployment.submit_counter(resources=ON_VAST, envs={"SAVE_EVERY": "20"})
        deployment.wait_checkpoint(job)
        lost_bid, unanswered = cloud.api.made
        assert list(cloud.api.rentals.values()) == [unanswered]
        assert lost_bid["request"]["price"] == pytest.approx(0.22, abs=1e-3)

        assert "in-42" in deployment.ctl("ssh", job, input="echo in-$((6 * 7)); exit\n").stdout

        twin = cloud.api.duplicate(unanswered)
        wait_for(lambda: twin["id"] not in cloud.api.rentals, "the duplicate to be destroyed")
        assert len(deployment.status(job)["attempts"]) == 1

        deployment.wait_logged(job, "attempt 1 starts")
        cloud.set_fault("delete_fails")
        cloud.api.outbid(unanswered)
        deployment.wait_checkpoint(job, attempt=2)
        cloud.api.start(unanswered)
        returned = cloud.guests[unanswered["id"]]
        wait_for(lambda: "leaving" in returned.console(), returned.console)
        cloud.set_fault(None)
        wait_for(
            lambda: unanswered["id"] not in cloud.api.rentals, "the outbid one to be destroyed"
        )
        deployment.finish()
        deployment.wait_ended(job)

        starts = re.findall(r"attempt (\d+) starts at step (\d+)", deployment.logs(job))
        assert [(attempt, step != "0") for attempt, step in starts] == [("1", False), ("2", True)]
        assert (len(cloud.api.made), cloud.leftovers()) == (4, [])


@pytest.mark.slow
def test_a_trial_launch_passes_with_a_machines_own_credentials(tmp_path, minio):
    with on_vast(tmp_path, minio, minio.new_bucket("trial")) as (deployment, cloud):
        deployment.stop()
        checks = deployment.ctl_json("doctor", "--launch", "--yes")

        assert (checks[-1]["name"], checks[-1]["ok"]) == ("vast removal", True)
        assert (len(cloud.api.made), cloud.leftovers()) == (2, [])


@pytest.mark.slow
def test_a_service_answers_from_a_host_and_again_after_it_is_outbid(tmp_path, minio):
    minio.refused.clear()
    with on_vast(tmp_path, minio, minio.new_bucket("serving"), gateway=True) as (deployment, cloud):
        job = {
            "run": 'echo "$SPOT_JOB_ID" > index.html; exec python3 -m http.server "$SPOT_PORT"',
            "resources": ON_VAST,
            "service": {"ready": "/", "replicas": 1, "availability": "1%", "wait": "2m"},
        }
        body = {"job": job | {"secrets": ["TOKEN"]}, "secrets": {"TOKEN": HUSH}}
        assert "allow_secrets" in deployment.api.post("/v1/jobs", json=body).text
        service = deployment.submit(**job)

        def ask():
            endpoint = deployment.status(service)["endpoint"]
            return httpx.get(endpoint, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=150)

        deployment.wait_until(service, lambda status: status["replicas_ready"], "one was ready")
        assert ask().text.startswith(service)
        outbid = list(cloud.api.rentals.values())
        for rental in outbid:
            cloud.api.outbid(rental)
        assert ask().text.startswith(service)
        wait_for(lambda: all(r["id"] not in cloud.api.rentals for r in outbid), "its removal")

        deployment.call("POST", f"/v1/jobs/{service}/cancel")
        deployment.wait_ended(service, "cancelled")
        assert cloud.leftovers() == []
        assert [each for each in minio.refused if "/jobs/doctor" not in each] == []
