import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.waiting import wait_for
from workers.agent import log_writer
from workers.agent.command import describe_failure
from workers.agent.log_writer import LogWriter
from workers.agent.masking import Masker
from workers.storage import logs
from workers.storage.bucket import Bucket, BucketError
from workers.storage.logs import attempt_stream, read_logs, setup_stream


@pytest.fixture
def bucket(tmp_path):
    return Bucket(str(tmp_path))


@pytest.fixture
def small_segments(monkeypatch):
    limits = {"SEGMENT_BYTES": 100, "HEAD_SEGMENTS": 2, "TAIL_SEGMENTS": 5, "UNSENT_SEGMENTS": 6}
    for name, value in limits.items():
        monkeypatch.setattr(log_writer, name, value)
    monkeypatch.setattr(logs, "SEGMENT_BYTES", limits["SEGMENT_BYTES"])


def store(bucket, stream, *chunks, secrets=()):
    writer = LogWriter(bucket, "job", stream, secrets, interval_s=0.01)
    for chunk in chunks:
        writer.write(chunk)
    return finish(writer)


def finish(writer):
    writer.close()
    assert writer.stored.wait(60)
    return writer


def read(bucket, cursor=""):
    text, more = "", True
    while more:
        page = read_logs(bucket, "job", None, cursor)
        text += "".join(part.text for part in page.parts)
        cursor, more = page.cursor, page.more
    return text, cursor


def test_setup_and_attempts_come_in_order_and_one_attempt_can_be_picked(bucket, monkeypatch):
    streams = [
        (100, setup_stream("i-a")),
        (200, attempt_stream(9, 0, 1)),
        (300, setup_stream("i-b")),
        (401, attempt_stream(10, 0, 2)),
        (150, attempt_stream(10, 1, 2)),  # its machine's clock is behind
    ]
    for now, stream in streams:
        with monkeypatch.context() as patch:
            patch.setattr(log_writer.time, "time", lambda now=now: now)
            store(bucket, stream, b"text")
    assert [part.source for part in read_logs(bucket, "job", None, "").parts] == [
        "setup on i-a",
        "attempt 9",
        "setup on i-b",
        "attempt 10 node 0",
        "attempt 10 node 1",
    ]
    assert [part.source for part in read_logs(bucket, "job", 9, "").parts] == ["attempt 9"]


@pytest.mark.usefixtures("small_segments")
def test_a_follower_gets_each_character_once_however_it_was_cut(bucket):
    writer = LogWriter(bucket, "job", "attempt.1", [], interval_s=0.01)
    written, seen, cursor = "", "", ""

    def caught_up():
        nonlocal seen, cursor
        text, cursor = read(bucket, cursor)
        seen += text
        return seen == written

    for step in range(12):
        line = f"step {step} █████▌ 損失 🔥\n"
        written += line
        for byte in line.encode():
            writer.write(bytes([byte]))
        wait_for(caught_up, lambda seen=seen: seen)
        assert re.fullmatch(r"[\w-]+", cursor)
    finish(writer)
    assert len(bucket.list("jobs/")) == len(written.encode()) // 100 + 1


@pytest.mark.usefixtures("small_segments")
def test_a_long_log_keeps_both_ends_and_says_how_much_lay_between(bucket):
    writer = LogWriter(bucket, "job", "attempt.1", [], interval_s=0.01)
    for number in range(20):
        writer.write(b"%099d\n" % number)
        wait_for(lambda number=number: read(bucket)[0].endswith(f"{number:099d}\n"), "a line")
    finish(writer)
    text, _ = read(bucket)
    assert [int(line) for line in text.split("\n") if line.isdigit()] == [0, 1, 15, 16, 17, 18, 19]
    assert "1,300 bytes of output were dropped" in text
    assert len(bucket.list("jobs/")) == 7


@pytest.mark.usefixtures("small_segments")
def test_a_bucket_that_hangs_and_fails_neither_blocks_the_job_nor_fills_memory(bucket):
    class Stuck:
        released = threading.Event()
        failed = False

        def put(self, key, data):
            self.released.wait(60)
            if not self.failed:
                self.failed = True
                raise BucketError("refused")
            bucket.put(key, data)

    writer = LogWriter(Stuck(), "job", "attempt.1", [], interval_s=0.01)
    for number in range(1000):
        writer.write(b"%099d\n" % number)
    Stuck.released.set()
    finish(writer)
    kept = [int(line) for line in read(bucket)[0].split("\n") if line.isdigit()]
    assert kept == [0, 1, 996, 997, 998, 999]


@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize(
    ("size_bytes", "expected"), [(0, []), (150, [4, 5]), (400, [2, 3, 4, 5]), (9999, range(6))]
)
def test_a_reader_can_start_near_the_end(bucket, size_bytes, expected):
    for attempt, numbers in ((1, range(3)), (2, range(3, 6))):
        store(bucket, f"attempt.{attempt}", *(b"%099d\n" % number for number in numbers))
    text, _ = read(bucket, logs.tail_cursor(bucket, "job", None, size_bytes))
    assert [int(line) for line in text.split()] == list(expected)


def test_a_page_is_bounded(bucket):
    store(bucket, "attempt.1", b"x" * 3_000_000)
    page = read_logs(bucket, "job", None, "")
    assert page.more
    assert len(page.parts[0].text) <= logs.PAGE_BYTES + logs.SEGMENT_BYTES
    assert read(bucket)[0] == "x" * 3_000_000


@pytest.mark.parametrize("cursor", ["x", "é", "eJwDAAAAAAE", logs._encode_cursor({"a": -1})])
def test_a_bad_cursor_is_refused(bucket, cursor):
    with pytest.raises(ValueError, match="not a log cursor"):
        read_logs(bucket, "job", None, cursor)


def test_the_tail_shows_a_progress_bar_once_and_bytes_that_are_not_text_do_no_harm(bucket):
    writer = store(bucket, "attempt.1", b"\r10%\r50%\r90%\r\nbad \xff byte\n\n")
    assert writer.tail() == "90%\nbad \ufffd byte"


def test_a_secret_is_masked_when_cut_in_two_prefixed_by_line_or_left_unfinished(bucket):
    key = "-----BEGIN-----\nfirst-line-of-key\nsecond-line-of-key\n"
    chunks = [b"token hf_ab", b"cdefghijk\n", b"[rank0] second-line-of-key\n", b"hf_abcdefgh"]
    store(bucket, "attempt.1", *chunks, secrets=["hf_abcdefghijk", key, ""])
    assert read(bucket)[0] == "token ***\n[rank0] ***\n***"


@given(st.lists(st.text("ab.", min_size=1, max_size=5), max_size=3), st.lists(st.text("ab.c")))
def test_masking_does_not_depend_on_where_the_text_was_cut(secrets, pieces):
    masker = Masker(secrets)
    masked = "".join(map(masker.feed, pieces)) + masker.finish()
    assert masked == masker.mask("".join(pieces))
    assert not [secret for secret in secrets if secret in masked]


def test_the_cap_holds_when_output_comes_faster_than_the_bucket_takes_it(bucket, small_segments):
    put, floods = bucket.put, iter(range(60))

    def put_while_more_comes(key, data):
        put(key, data)
        if next(floods, None) is not None:
            writer.write(b"x" * 1000)
        else:
            writer.close()

    bucket.put = put_while_more_comes
    writer = LogWriter(bucket, "job", "attempt.1", (), interval_s=0.01)
    writer.write(b"x" * 1000)

    assert writer.stored.wait(90)
    assert sum(entry.size_bytes for entry in bucket.list("jobs")) <= (2 + 5) * 100


@pytest.mark.usefixtures("small_segments")
def test_a_reader_can_start_at_exactly_any_of_the_last_lines(bucket):
    streams = [
        "a\n\n" + "é" * 130 + "\nunfinished",
        "\n",
        "x" * 99 + "\n" + "y" * 100 + "\nz\r\n\n",
    ]
    for number, text in enumerate(streams, 1):
        store(bucket, f"attempt.{number}", text.encode())
    lines = [line for text in streams for line in text.splitlines(keepends=True)]
    for count in range(len(lines) + 2):
        text, _ = read(bucket, logs.last_lines_cursor(bucket, "job", None, count))
        assert text == "".join(lines[max(0, len(lines) - count) :])


def traceback(exception, prefix=""):
    lines = [
        "Traceback (most recent call last):",
        '  File "train.py", line 3',
        "    1 / 0",
        exception,
    ]
    return [f"{prefix}{line}\n".encode() for line in lines]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (traceback("KeyError: 1") + traceback("ValueError: 2"), "ValueError: 2"),
        (
            traceback("KeyError: 1", "[rank1]: ") + traceback("torch.errors.ChildFailedError: "),
            "[rank1]: KeyError: 1",
        ),
        (
            [*traceback("", "[rank0]: ")[:2], b"step 4\n", b"[rank0]: KeyError: 1\n"],
            "[rank0]: KeyError: 1",
        ),
        (traceback("\x1b[35mKeyError\x1b[0m: 1"), "KeyError: 1"),
        ([*traceback("KeyError: long ago"), b"step\n" * 200], None),
    ],
)
def test_a_crash_names_its_exception_whatever_is_printed_after_it(bucket, output, expected):
    log = store(bucket, "attempt.1", *output, (b"wandb: " + b"-" * 150 + b"\n") * 40)
    detail = describe_failure("the command", 1, log.tail(), log.exception())
    assert len(detail) <= log_writer.TAIL_CHARACTERS
    assert [line for line in detail.splitlines()[1:] if "--" not in line] == (
        [expected] if expected else []
    )
