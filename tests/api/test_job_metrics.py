"""Curves across attempts, and the latest values of running jobs."""

import threading

import pytest

from supervisor.api import job_metrics
from supervisor.core.spec import Spec
from supervisor.core.state import Attempt, Job
from supervisor.files.config import Config
from tests.support.deployment import Deployment
from tests.support.waiting import wait_for
from workers.storage import metrics, protocol
from workers.storage.bucket import Bucket, BucketError
from workers.storage.metrics import Curve, Curves, curves_key, read_history


class Watched(Bucket):
    reads = 0
    is_down = False

    def get(self, key, max_bytes):
        self.reads += 1
        if self.is_down:
            raise BucketError("down")
        return super().get(key, max_bytes)


class Parts:
    def __init__(self, bucket):
        self.bucket, self.config, self.now = bucket, Config(), 1000.0

    def clock(self):
        return self.now


@pytest.fixture
def bucket(tmp_path):
    return Watched(str(tmp_path))


@pytest.fixture
def parts(bucket, monkeypatch):
    monkeypatch.setattr(job_metrics, "WAIT_S", 4)  # a busy computer is not a slow bucket
    return Parts(bucket)


def store(bucket, attempt, xs, axis="step", resumed_from=None, name="loss"):
    curve = Curve(name=name, axis=axis, points=[(x, attempt) for x in xs])
    record = Curves(resumed_from=resumed_from, curves=(curve,))
    bucket.put(curves_key("job", attempt, 0), protocol.encode(record))


def segments(bucket, **options):
    (found,) = read_history(bucket, "job", **options).curves.values()
    return [(s.attempt, s.redone, [x for x, _ in s.points]) for s in found]


def test_steps_that_a_later_attempt_went_back_before_are_redone(bucket):
    store(bucket, 1, [10, 20, 30, 40])
    store(bucket, 2, [40, 50])
    store(bucket, 10, [30])  # resumed at an earlier checkpoint
    assert segments(bucket) == [
        (1, False, [10, 20]),
        (1, True, [30, 40]),
        (2, True, [40, 50]),
        (10, False, [30]),
    ]


def test_with_no_steps_what_followed_the_resumed_checkpoint_is_redone(bucket):
    store(bucket, 1, [1, 2], "time")
    store(bucket, 2, [3, 4, 5], "time")  # started from nothing
    store(bucket, 3, [6], "time", resumed_from=(2, 4))
    store(bucket, 4, [7], "time", resumed_from=(2, 4))
    store(bucket, 5, [8], "time", resumed_from=(4, 7.5))
    assert segments(bucket) == [
        (1, True, [1, 2]),
        (2, False, [3, 4]),
        (2, True, [5]),
        (3, True, [6]),
        (4, False, [7]),
        (5, False, [8]),
    ]


def test_a_reply_is_bounded_and_bad_objects_hide_nothing(bucket, monkeypatch):
    for attempt in range(1, 6):
        store(bucket, attempt, range(1000 * attempt, 1000 * attempt + 1000))
    bucket.put(curves_key("job", 6, 0), b"{")
    bucket.put(f"{metrics.metrics_prefix('job')}other", b"")
    store(bucket, 7, [1], name="\x1b[2J")
    store(bucket, 8, [1], name="rate")
    assert {name for name, _ in read_history(bucket, "job").curves} == {"loss", "rate"}
    monkeypatch.setattr(metrics, "READ_OBJECTS", 6)
    found = segments(bucket, names=["loss"], points=100)
    assert [(attempt, xs[0], xs[-1]) for attempt, _, xs in found] == [
        (attempt, 1000 * attempt, 1000 * attempt + 999) for attempt in (3, 4, 5)
    ]
    assert sum(len(xs) for *_, xs in found) <= 110
    assert read_history(bucket, "job").left_out_attempts == 2


def running(name, nodes=1, **recorded):
    members = tuple(f"{name}-{number}" for number in range(nodes))
    attempt = Attempt(
        number=2, members=members, addresses=(), pool="", market="spot", assigned_at=0
    )
    return Job(id=name, name=name, spec=Spec(), submitted_at=0, attempt=attempt, metrics=recorded)


def beat(bucket, instance, attempt=2, **values):
    report = protocol.Report(
        job="", instance=instance, sequence=1, sent_at=0, attempt=attempt, metrics=values
    )
    bucket.put(protocol.heartbeat_key(instance), protocol.encode(report))


def test_heartbeats_of_the_present_attempt_are_laid_over_the_record(parts, bucket):
    ended = Job(id="ended", name="ended", spec=Spec(), submitted_at=0, metrics={"loss": 1})
    jobs = [running("gang", 3, loss=9, score=5), running("late", loss=8), running("mute"), ended]
    beat(bucket, "gang-0", loss=None, **{"\x1b[2J": 1})
    beat(bucket, "gang-2", loss=3, rate=4)
    beat(bucket, "late-0", attempt=1, loss=99)
    assert job_metrics.latest(parts, jobs) == {
        "gang": {"loss": None, "score": 5, "rate": 4},
        "late": {"loss": 8},
        "mute": {},
        "ended": {"loss": 1},
    }


def test_lists_share_reads_and_an_outage_leaves_the_last_values(parts, bucket):
    def loss():
        return job_metrics.latest(parts, [running("job")])["job"]["loss"]

    beat(bucket, "job-0", loss=2)
    assert (loss(), loss(), bucket.reads) == (2, 2, 1)
    beat(bucket, "job-0", loss=1)
    parts.now += 10
    assert (loss(), bucket.reads) == (1, 2)
    parts.now, bucket.is_down = parts.now + 10, True
    assert (loss(), bucket.reads) == (1, 3)


def test_a_long_list_is_read_in_turns(parts, bucket, monkeypatch):
    monkeypatch.setattr(job_metrics, "READS_AT_ONCE", 2)
    jobs = [running(name) for name in "abcde"]
    for job in jobs:
        beat(bucket, f"{job.id}-0", loss=1)
    for known in (2, 4, 5):
        parts.now += 10
        assert sum(map(bool, job_metrics.latest(parts, jobs).values())) == known


def test_a_bucket_that_hangs_holds_up_no_list(parts, bucket, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(job_metrics, "WAIT_S", 0.01)
    monkeypatch.setattr(bucket, "get", lambda *_: released.wait(60) and None)
    assert job_metrics.latest(parts, [running("job", loss=1)]) == {"job": {"loss": 1}}
    released.set()


STORY = r"""
log() { echo "{\"step\": $1, \"loss\": $2}" >> "$SPOT_METRICS_FILE"; }
if [ -z "$RESUME_FROM" ]; then
  log 1 4; log 2 3; echo '{"score": 7}' >> "$SPOT_METRICS_FILE"
  mkdir "$CHECKPOINT_DIR/step-2"; echo 2 > "$CHECKPOINT_DIR/step-2/state"
  touch "$CHECKPOINT_DIR/step-2/_SUCCESS"
  log 3 2.5
  until [ -e "$GO" ]; do echo training; sleep 0.1; done
  log 4 NaN
  echo hanging; sleep 1000
fi
log 3 2; log 4 1
"""


@pytest.mark.system
def test_a_job_diverges_stalls_is_kept_and_is_resumed(tmp_path):
    policy = {"stall_after": "3s", "keep_failed": "1h", "max_failures": 0}
    with Deployment(tmp_path) as deployment:
        job = deployment.submit(run=STORY, envs={"GO": str(tmp_path / "go")}, policy=policy)
        live = {"step": 3, "loss": 2.5, "score": 7}
        deployment.wait_until(job, lambda status: status["metrics"] == live, "live values")
        (tmp_path / "go").touch()
        status = deployment.wait_until(job, lambda status: status["state"] == "failed", "it failed")
        assert "stalled" in status["reason"]
        assert status["metrics"] == {"step": 4, "loss": None, "score": 7}
        assert status["machine_count"] == len(deployment.local_machines()) == 1

        deployment.call("POST", f"/v1/jobs/{job}/resume", {})
        wait_for(lambda: deployment.status(job)["state"] == "succeeded", "its success")
        deployment.wait_ended(job)
        found = deployment.get(f"/v1/jobs/{job}/metrics", name="loss")
        assert found["latest"] == {"step": 4, "loss": 1, "score": 7}
        (curve,) = found["curves"]
        assert curve["segments"] == [
            {"attempt": 1, "redone": False, "points": [[1, 4], [2, 3]]},
            {"attempt": 1, "redone": True, "points": [[3, 2.5], [4, None]]},
            {"attempt": 2, "redone": False, "points": [[3, 2], [4, 1]]},
        ]
        deployment.call("DELETE", f"/v1/jobs/{job}")
        assert not list(deployment.bucket.glob(f"{metrics.metrics_prefix(job)}*"))
