"""Which jobs may go to a host that can read its machines, what it may write, and what is heard."""

import json
from unittest.mock import Mock

import pytest

from providers.base import Misconfigured, Traits
from supervisor.daemon.deployment import bucket_access
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.fleet.session_policy import session_policy
from supervisor.daemon.fleet.untrusted import UntrustedHosts
from supervisor.files.config import Config, UntrustedHostsSection
from tests.support import stepped_daemon
from tests.support.stepped_daemon import START, SteppedDaemon
from workers.storage import protocol
from workers.storage.bucket import BucketError
from workers.storage.protocol import Caching, Commit, Mount, Task

ROLE = {"role_arn": "arn:aws:iam::123456789012:role/hosts"}
S3 = {"bucket": "s3://training/spot", "bucket_options": {"region": "us-east-1"}}
LASTING = {"worker_bucket_options": {"vast": {"access_key_id": "a", "secret_access_key": "b"}}}
INDEX = {"package_index": "https://user:password@example.com/simple"}


def objection(tmp_path, settings, words, has_secrets=False):
    config = Config.model_validate(S3 | settings | {"untrusted_hosts": words})
    provider = Mock(traits=Traits(is_untrusted=True), reaches_bucket=lambda url: False)
    provider.name = "vast"
    hosts = UntrustedHosts(bucket_access(config, tmp_path))
    return hosts.objection(provider, has_secrets)


@pytest.mark.parametrize(
    ("settings", "has_secrets", "word"),
    [
        ({}, True, {"allow_secrets": True}),
        (LASTING, False, {"allow_broad_access": True}),
        (LASTING | {"bucket": "gs://training"}, False, {"allow_broad_access": True}),
        (INDEX, False, {"package_index": "https://example.com/public"}),
    ],
)
def test_anything_more_needs_the_operators_word(tmp_path, settings, has_secrets, word):
    [key] = word
    assert f"untrusted_hosts.{key}" in objection(tmp_path, settings, ROLE, has_secrets)
    assert objection(tmp_path, settings, ROLE | word, has_secrets) is None


@pytest.mark.parametrize(
    ("settings", "words", "reason"),
    [
        ({}, {}, "set untrusted_hosts.role_arn"),
        ({"bucket": "az://training"}, ROLE, "only an s3:// bucket"),
        ({"bucket": "/var/bucket"}, ROLE | {"allow_broad_access": True}, "on this disk"),
    ],
)
def test_a_bucket_that_cannot_be_scoped_is_refused(tmp_path, settings, words, reason):
    assert reason in objection(tmp_path, settings, words)


@pytest.mark.parametrize(
    "words", [{"credential_life": "5m"}, {"credential_life": "13h"}, {"renew_every": "40m"}]
)
def test_times_that_could_not_work_are_refused(words):
    with pytest.raises(ValueError, match="should be"):
        Config.model_validate({"untrusted_hosts": words})


def member(*mounts):
    cache = Caching(owner="g0123456789ab")
    return Task(
        job=f"{cache.owner}-9999", run="", workdir_archive="a" * 64, cache=cache, mounts=mounts
    )


def test_a_member_of_a_sweep_fits_with_a_stacks_bucket_and_three_mounts():
    task = member(
        Mount(path="a", url="s3://our-datasets/imagenet/"),
        Mount(path="b", archive="b" * 64),
        Mount(path="c", job="j0123456789ab"),
    )
    policy = session_policy("s3://spot-supervisor-bucket-1a2b3c4d5e6f", task, f"{task.job}-100")
    assert len(policy) <= 2048


def test_too_many_mounts_are_refused_and_never_widened():
    task = member(*(Mount(path=str(n), url=f"s3://data/set-{n}") for n in range(30)))
    with pytest.raises(Misconfigured, match="under fewer folders"):
        session_policy("s3://training", task, f"{task.job}-1")


@pytest.mark.parametrize("url", ["s3://training", "s3://training/spot/", "s3://training/spot/jobs"])
def test_a_mount_of_every_jobs_data_is_refused(url):
    with pytest.raises(Misconfigured, match="every job's data"):
        session_policy("s3://training/spot", member(Mount(path="all", url=url)), "m-1")


def test_a_star_in_a_mount_is_no_wildcard():
    policy = session_policy("s3://training", member(Mount(path="a", url="s3://*/j?bs/")), "m-1")
    assert "arn:aws:s3:::${*}/j${?}bs/*" in json.loads(policy)["Statement"][0]["Resource"]


def test_outside_its_jobs_folder_a_machine_chooses_no_keys_name():
    policy = json.loads(session_policy("s3://b", Task(job="j1", run=""), "j1-1"))
    [writing] = [each for each in policy["Statement"] if "s3:PutObject" in each["Action"]]
    keys = [arn.removeprefix("arn:aws:s3:::b/") for arn in writing["Resource"]]
    shared = [key for key in keys if not key.startswith("jobs/j1/")]
    assert shared == ["heartbeats/j1-1.json", "heartbeats/j1-1.claim"]


@pytest.fixture
def daemon(monkeypatch):
    """Its job runs on an untrusted host, which writes nothing but its heartbeat."""
    monkeypatch.setattr(stepped_daemon, "NAME", "vast")  # `infra` takes only a real one
    monkeypatch.setattr(stepped_daemon.Cloud, "name", "vast")
    broad = UntrustedHostsSection(allow_broad_access=True)
    access = BucketAccess("s3://bucket", worker_options={"vast": {}}, untrusted_hosts=broad)
    daemon = SteppedDaemon(access=access)
    daemon.cloud.traits = Traits(is_untrusted=True)
    daemon.cloud.room["zone0"] = 1
    daemon.submit(resources={"infra": "vast"})
    daemon.run(10, until=lambda: daemon.cloud.vms)
    beat(daemon, sequence=1, ready_at=daemon.now)
    return daemon


def beat(daemon, **fields):
    name = f"{daemon.job_id}-1"
    report = protocol.Report(job=daemon.job_id, instance=name, sent_at=daemon.now, **fields)
    daemon.bucket.put(protocol.heartbeat_key(name), protocol.encode(report))
    daemon.run(5)


def commit(**fields):
    plain = {"attempt": 1, "sequence": 1, "name": "a", "size_bytes": 1}
    return Commit(**plain | {"saved_at": START, "committed_at": START} | fields)


def test_a_host_is_heard_through_its_heartbeat_alone(daemon):
    assert daemon.job.attempt.number == 1
    beat(daemon, sequence=2, attempt=1, started_at=daemon.now, commit=commit(), metrics={"a": 1e30})
    assert (daemon.job.checkpoint.name, daemon.job.metrics) == ("a", {"a": 1e30})


@pytest.mark.parametrize(
    "fields",
    [{"size_bytes": 10**400}, {"saved_at": -1.7e308, "committed_at": 1.7e308}, {"saved_at": 1e12}],
    ids=["size", "overflow", "date"],
)
def test_a_report_with_a_number_out_of_range_is_not_believed_and_blocks_nothing(daemon, fields):
    beat(daemon, sequence=2, attempt=1, started_at=daemon.now, commit=commit(**fields))
    assert daemon.job.checkpoint is None
    beat(daemon, sequence=3, attempt=1, started_at=daemon.now, commit=commit())
    assert daemon.job.checkpoint.size_bytes == 1


@pytest.mark.parametrize("fate", ["vanishes", "falls silent"])
def test_a_heartbeat_that_cannot_be_read_hides_no_other_machines_end(daemon, monkeypatch, fate):
    """S3 refuses to serve an object that its writer has archived, or encrypted with its own key."""
    spoiled, get = protocol.heartbeat_key(f"{daemon.job_id}-1"), daemon.bucket.get

    def refusing(key, max_bytes):
        if key == spoiled:
            raise BucketError("403 InvalidObjectState")
        return get(key, max_bytes)

    monkeypatch.setattr(daemon.bucket, "get", refusing)
    daemon.cloud.room["zone0"] = 1
    daemon.submit(resources={"infra": "vast"})
    daemon.run(10, until=lambda: len(daemon.cloud.vms) == 2)
    beat(daemon, sequence=1, ready_at=daemon.now)
    beat(daemon, sequence=2, attempt=1, started_at=daemon.now)
    if fate == "vanishes":
        daemon.cloud.vms.clear()
    daemon.run(60 if fate == "vanishes" else 1200, lambda: not daemon.job.attempt, tick_s=20)
    assert [attempt.end for attempt in daemon.job.attempts] == ["lost"]
