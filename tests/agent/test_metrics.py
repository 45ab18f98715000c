"""$SPOT_METRICS_FILE: what is read from it, how small it is kept, and what is stored."""

import json
import math
import os
import subprocess
import sys

import pytest

from tests.support.waiting import wait_for
from workers.agent import appended_lines
from workers.agent.appended_lines import AppendedLines
from workers.agent.masking import Masker
from workers.agent.metrics import MAX_LINE_NAMES, GrowingCurve, Metrics, MetricsWriter
from workers.storage import metrics as stored
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError
from workers.storage.metrics import Curve, Curves, curves_key, read_history

SECRET = "hf_very_secret"


def read(*lines):
    skipped = []
    metrics = Metrics(Masker([SECRET]).mask, skipped.append)
    metrics.add(lines, 1000)
    return metrics, skipped


def wide(prefix, count):
    return json.dumps({f"{prefix}{number}": number for number in range(count)}).encode()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b'{"loss": 0.5, "step": 3}', {"loss": 0.5, "step": 3}),
        (b'\xef\xbb\xbf {"loss": 5e-1}\r', {"loss": 0.5}),
        ('{"perte/é 損失": 1}'.encode(), {"perte/é 損失": 1}),
        (b'{"loss": 1, "ok": true, "at": "3", "more": {"a": 1}, "b": [1], "c": null}', {"loss": 1}),
        (b'{"a": NaN, "b": -Infinity, "c": 1e999}', {"a": None, "b": None, "c": None}),
        (b'{"a": -nan, "b":inf , "c": 2}', {"a": None, "b": None, "c": 2}),
        (b'{"a": ' + b"9" * 5000 + b"}", {"a": None}),
        (b'{"step": NaN, "a": 1}', {"a": 1}),
        (b" \r", {}),
    ],
    ids=range(9),
)
def test_the_numbers_of_a_line_are_taken(line, expected):
    metrics, skipped = read(line)
    assert (metrics.latest, skipped) == (expected, [])


@pytest.mark.parametrize(
    "junk",
    [
        b'{"loss": 9',
        b'{"loss": 9}{"loss": 8}',
        b"loss=9",
        b"[9]",
        b"9",
        b'{"loss": true}',
        b'{"loss": "9"}',
        b"\xff\xfe\x80",
        b'{"loss":' * 5000,
        b'{"": 9}',
        b'{"\\u001b[2J": 9}',
        b'{"a\\nb": 9}',
        b'{"\\u202eloss": 9}',
        b'{"\\ud800": 9}',
        b'{"%s": 9}' % (b"x" * 65),
        b'{"key %s": 9}' % SECRET.encode(),
    ],
    ids=range(16),
)
def test_junk_is_skipped_with_a_reason_and_costs_no_other_line(junk):
    metrics, skipped = read(b'{"loss": 1}', junk, b'{"rate": 2}')
    assert metrics.latest == {"loss": 1, "rate": 2}
    assert len(skipped) == 1


def test_a_line_of_thousands_of_names_leaves_room_for_the_loss():
    metrics, _ = read(wide("w", 3000), wide("w", 3000), b'{"loss": 1}')
    assert len(metrics.latest) == MAX_LINE_NAMES + 1
    assert metrics.latest["loss"] == 1


def test_the_most_that_a_job_can_write_fits_a_report_and_a_stored_record():
    lines = [wide('"' * 61 + letter, 60) for letter in "abc"]
    metrics, skipped = read(b'{"step": 1}', *lines)
    assert len(metrics.latest) == stored.MAX_NAMES
    assert "100 names" in skipped[0]
    longest = -1.2345678901234567e-300
    latest = dict.fromkeys(metrics.latest, longest)
    report = protocol.Report(job="j", instance="i", sequence=1, sent_at=0, metrics=latest)
    assert len(protocol.encode(report)) < protocol.MAX_REPORT_BYTES / 3
    points = [(longest, longest)] * stored.MAX_STORED_POINTS
    curves = tuple(Curve(name=name, axis="step", points=points) for name in latest)
    assert len(protocol.encode(Curves(curves=curves))) < stored.MAX_CURVES_BYTES


def test_a_long_curve_keeps_its_ends_its_spike_and_where_it_diverged():
    def loss(step):
        return None if step >= 19_001 else 99 if step == 7777 else math.sin(step)

    curve = GrowingCurve((0, loss(0)))
    for step in range(1, 20_000):
        curve.add((step, loss(step)))
    for points, most in ((curve.points(), 1000), (stored.thin(curve.points(), 20), 100)):
        assert most / 3 < len(points) <= most
        assert {(0, 0), (7777, 99), (19_001, None), (19_999, None)} <= set(points)
        assert all(y == loss(x) for x, y in points)
        assert [x for x, _ in points] == sorted({x for x, _ in points})


def test_a_curve_that_is_half_nan_is_bounded_too():
    curve = GrowingCurve((0, 0))
    for step in range(1, 3000):
        curve.add((step, None if step % 3 == 0 else step))
        if step % 166 == 0:
            assert len(curve.points()) <= stored.MAX_STORED_POINTS


class Followed:
    def __init__(self, folder):
        self.path, self.skipped = folder / "metrics", []
        self.file = AppendedLines(self.path, self.skipped.append)

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(data)

    def lines(self):
        found = []
        while batches := list(self.file.read()):
            found += [line for _, lines in batches for line in lines]
        return found


@pytest.fixture
def followed(tmp_path):
    followed = Followed(tmp_path)
    yield followed
    list(followed.file.close())


def test_a_line_waits_for_its_end_and_a_huge_one_is_passed_over(followed):
    followed.append(b"a\nb")
    assert followed.lines() == [b"a"]
    followed.append(b"c\n" + b"x" * 700_000 + b"\nd\n" + b"x" * 70_000 + b"\ne")
    assert followed.lines() == [b"bc", b"d"]
    assert set(followed.skipped) == {"a line was longer than 64 KiB"}
    assert [line for _, lines in followed.file.close() for line in lines] == [b"e"]


def test_a_file_that_is_written_anew_or_replaced_is_read_from_its_start(followed, tmp_path):
    for text in (b"first", b"other", b"a longer one", b"c"):
        followed.path.write_bytes(text + b"\n")
        assert followed.lines() == [text]
    for number in range(2 * appended_lines.MAX_OPEN_FILES):
        (tmp_path / "draft").write_bytes(b"%d\n" % number)
        (tmp_path / "draft").replace(followed.path)
        assert followed.lines() == [b"%d" % number]
    assert len(list(followed.file.close())) == appended_lines.MAX_OPEN_FILES


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_only_a_plain_file_is_read(followed, make):
    make(followed.path)
    assert (followed.lines(), followed.skipped) == ([], ["it is no longer a plain file"])


def test_a_file_that_the_job_has_linked_elsewhere_stays_whole(followed, tmp_path):
    data = (b"x" * 999 + b"\n") * 2000
    followed.append(data)
    (tmp_path / "output").hardlink_to(followed.path)
    assert len(followed.lines()) == 2000
    assert (followed.path.read_bytes(), (tmp_path / "output").read_bytes()) == (b"", data)


def test_a_flood_is_skipped_up_to_its_newest_lines(followed):
    followed.append(b"".join(b"%09d\n" % number for number in range(1000)))
    ((_, lines),) = followed.file.read(backlog_bytes=35)
    assert [int(line) for line in lines] == [997, 998, 999]
    assert followed.skipped == ["it was written faster than it could be read"]


WRITER = """
import sys
path, name = sys.argv[1:]
kept = open(path, "ab", buffering=0)
for number in range(4000):
    line = b"%s %d %s\\n" % (name.encode(), number, b"x" * 2000)
    if name == "keeps":
        kept.write(line)
    else:
        with open(path, "ab", buffering=0) as file:
            file.write(line)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a line may be lost")
def test_the_file_stays_small_and_racing_writers_lose_no_line(followed):
    followed.path.touch()
    with followed.path.open("rb") as first:
        names = "keeps", "reopens"
        command = [sys.executable, "-S", "-c", WRITER, followed.path]
        assert not followed.lines()
        writers = [subprocess.Popen([*command, name]) for name in names]
        lines = []
        while any(writer.poll() is None for writer in writers):
            lines += followed.lines()
        lines += followed.lines()
        for name in names:
            numbers = [int(line.split()[1]) for line in lines if line.startswith(name.encode())]
            assert sorted(numbers) == list(range(4000))
        assert followed.path.stat().st_size < appended_lines.FULL_BYTES
        assert os.fstat(first.fileno()).st_blocks * 512 < appended_lines.FULL_BYTES / 2


def test_with_no_way_to_punch_holes_an_open_file_is_truncated(followed, monkeypatch):
    monkeypatch.setattr(appended_lines, "_punch_hole", lambda *_: False)
    with followed.path.open("ab", buffering=0) as file:
        for _ in range(4):
            file.write((b"x" * 999 + b"\n") * 1100)
            assert len(followed.lines()) == 1100
            assert os.fstat(file.fileno()).st_size <= 1_100_000


def test_curves_outlast_an_outage_and_junk_is_noted_once(tmp_path):
    class Flaky(Bucket):
        failures = 2

        def put(self, key, data):
            self.failures -= 1
            if self.failures >= 0:
                raise BucketError("down")
            super().put(key, data)

    bucket, path, notes = Flaky(str(tmp_path / "bucket")), tmp_path / "metrics", []
    path.write_text('junk\n{"step": 1, "loss": 3}\nmore junk\n{"heat": 70}\n{"step": 2, "loss": 2}')
    writer = MetricsWriter(
        path, bucket, curves_key("job", 1, 0), None, 0.01, str, lambda *note: notes.append(note)
    )
    writer.close()
    assert writer.stored.wait(60)
    assert writer.latest() == {"step": 2, "loss": 2, "heat": 70}
    assert read_history(bucket, "job").curves == {
        ("loss", "step"): [(1, False, [(1, 3), (2, 2)])],
        ("heat", "time"): [(1, False, [(round(path.stat().st_mtime, 3), 70)])],
    }
    assert notes == [
        ("metrics_skipped", "part of SPOT_METRICS_FILE was skipped: a line was not JSON")
    ]


@pytest.mark.system
def test_a_gang_shows_its_first_and_last_nodes_and_new_values_are_no_urgent_news(rig, tmp_path):
    run = f"""
    line='{{"step": %d, "loss": %d, "of_%d": %d}}\\n'
    say() {{ printf "$line" $1 $NODE_RANK $NODE_RANK $SPOT_ARRAY_SIZE; }}
    for step in 1 2; do
      say $step >> "$SPOT_METRICS_FILE"
      until [ -e {tmp_path}/$step ]; do sleep 0.05; done
    done
    say 3 >> "$SPOT_METRICS_FILE"
    """
    rig.submit(run, array_index=0, array_size=7)
    machines = [rig.boot() for _ in range(3)]
    rig.assign(*machines)
    before = machines[0].wait_report(lambda report: report.metrics and report.started_at)
    (tmp_path / "1").touch()
    after = machines[0].wait_report(lambda report: report.metrics["step"] == 2)
    assert after.sequence == before.sequence
    wait_for(lambda: read_history(rig.bucket, rig.job).curves, "curves while it runs")
    (tmp_path / "2").touch()
    assert {machine.wait_exit().kind for machine in machines} == {"succeeded"}
    assert [machine.report().metrics for machine in machines] == [
        {"step": 3, "loss": 0, "of_0": 7},
        {},
        {"step": 3, "loss": 2, "of_2": 7},
    ]
    curves = read_history(rig.bucket, rig.job).curves
    assert {name for name, _ in curves} == {"loss", "of_0", "of_2"}
    assert curves["loss", "step"] == [(1, False, [(1, 0), (2, 0), (3, 0)])]
