"""A job's output in the bucket: its layout, and the controller's reader.

Each run of `setup`, and each rank of each attempt, is one stream of UTF-8 text, cut into segments
that are named by their offset. The newest segment is rewritten as it grows, so the number of
objects follows the amount of output and not the job's duration. A gap between offsets is output
that was dropped.
"""

import base64
import re
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msgspec

from workers.storage.bucket import Bucket
from workers.storage.protocol import job_prefix

SEGMENT_BYTES = 256 * 1024
PAGE_BYTES = 1024 * 1024
PAGE_READS = 64
TAIL_READS = 1024
MAX_CURSOR_BYTES = 1024 * 1024

_KEY = re.compile(
    r"(?P<stream>(?P<started>\d+)\."
    r"(?:setup\.(?P<instance>[^/]+)|attempt\.(?P<attempt>\d+)(?:\.(?P<rank>\d+))?))"
    r"/(?P<offset>\d+)\.log"
)


def logs_prefix(job: str) -> str:
    return f"{job_prefix(job)}logs/v1/"


def setup_stream(instance: str) -> str:
    return f"setup.{instance}"


def attempt_stream(attempt: int, rank: int, nodes: int) -> str:
    return f"attempt.{attempt}.{rank}" if nodes > 1 else f"attempt.{attempt}"


class LogPart(msgspec.Struct, frozen=True):
    source: str  # "setup on INSTANCE", "attempt 2" or "attempt 2 node 1"
    text: str


class LogPage(msgspec.Struct, frozen=True):
    parts: list[LogPart]
    cursor: str  # continues after this page, now or once there is more
    more: bool  # whether the bucket already holds more


class _Segment(NamedTuple):
    key: str
    offset: int
    size_bytes: int


class _Stream(NamedTuple):
    name: str
    source: str
    started_ms: int
    attempt: int | None
    rank: int
    segments: list[_Segment]

    @property
    def end(self) -> int:
        return self.segments[-1].offset + self.segments[-1].size_bytes


def read_logs(bucket: Bucket, job: str, attempt: int | None = None, cursor: str = "") -> LogPage:
    """About a megabyte of what follows `cursor`: one attempt's output, or setup's and everyone's.

    Raises ValueError for a cursor that no page gave, and BucketError.
    """
    offsets = _decode_cursor(cursor)
    streams = _list_streams(bucket, job, attempt)
    texts: dict[str, str] = {}
    page_bytes = 0
    more = False
    for reads, (stream, segment) in enumerate(_unread(streams, offsets)):
        if more := page_bytes >= PAGE_BYTES or reads >= PAGE_READS:
            break
        offset = offsets.get(stream.name, 0)
        whole = bucket.get(segment.key, SEGMENT_BYTES) or b""
        if data := whole[max(0, offset - segment.offset) :]:
            text = _gap(segment.offset - offset) + data.decode(errors="replace")
            texts[stream.source] = texts.get(stream.source, "") + text
            offsets[stream.name] = segment.offset + len(whole)
            page_bytes += len(data)
    parts = [LogPart(source, text) for source, text in texts.items()]
    return LogPage(parts, _encode_cursor(offsets), more)


def tail_cursor(bucket: Bucket, job: str, attempt: int | None, size_bytes: int) -> str:
    """A cursor that skips all but the last `size_bytes`, or up to a segment more."""
    offsets = {}
    for stream in reversed(_list_streams(bucket, job, attempt)):
        offsets[stream.name] = stream.end
        for segment in reversed(stream.segments):
            if size_bytes > 0:
                offsets[stream.name] = segment.offset
                size_bytes -= segment.size_bytes
    return _encode_cursor(offsets)


def last_lines_cursor(bucket: Bucket, job: str, attempt: int | None, lines: int) -> str:
    """A cursor that skips all but the last `lines`. A stream's unfinished line counts as one.

    Where they lie over more than TAIL_READS segments, it skips nothing.
    """
    streams = _list_streams(bucket, job, attempt)
    offsets = {stream.name: stream.end for stream in streams}
    backwards = ((s, segment) for s in reversed(streams) for segment in reversed(s.segments))
    for reads, (stream, segment) in enumerate(backwards):
        if not lines:
            break
        if reads >= TAIL_READS:
            return ""
        data = bucket.get(segment.key, SEGMENT_BYTES) or b""
        if segment is stream.segments[-1]:
            data = data[:-1]  # whatever it is, it belongs to the last line
        before, *after = data.rsplit(b"\n", lines)
        lines -= len(after)
        offsets[stream.name] = segment.offset + (0 if lines else len(before) + 1)
        if lines and segment is stream.segments[0]:
            lines -= 1
    return _encode_cursor(offsets)


def _gap(size_bytes: int) -> str:
    if size_bytes <= 0:
        return ""
    return f"\n[{size_bytes:,} bytes of output were dropped here: the log keeps its two ends]\n"


def _unread(streams: list[_Stream], offsets: dict[str, int]) -> Iterator[tuple[_Stream, _Segment]]:
    for stream in streams:
        # A listed size may be stale, so a segment reaches as far as the start of the next.
        ends = [*(segment.offset for segment in stream.segments[1:]), stream.end]
        for segment, end in zip(stream.segments, ends, strict=True):
            if end > offsets.get(stream.name, 0):
                yield stream, segment


def _list_streams(bucket: Bucket, job: str, attempt: int | None) -> list[_Stream]:
    streams: dict[str, _Stream] = {}
    for entry in bucket.list(logs_prefix(job)):
        if key := _KEY.fullmatch(entry.key.removeprefix(logs_prefix(job))):
            if key["stream"] not in streams:
                streams[key["stream"]] = _describe(key)
            segment = _Segment(entry.key, int(key["offset"]), entry.size_bytes)
            streams[key["stream"]].segments.append(segment)
    return _in_order([s for s in streams.values() if attempt is None or s.attempt == attempt])


def _describe(key: re.Match[str]) -> _Stream:
    if key["instance"]:
        source, attempt = f"setup on {key['instance']}", None
    else:
        attempt = int(key["attempt"])
        source = f"attempt {attempt}" + (f" node {key['rank']}" if key["rank"] else "")
    return _Stream(key["stream"], source, int(key["started"]), attempt, int(key["rank"] or 0), [])


def _in_order(streams: list[_Stream]) -> list[_Stream]:
    """Attempts go by number and rank. Machines' clocks only place each setup among them."""
    setups = deque(sorted((s for s in streams if s.attempt is None), key=lambda s: s.started_ms))
    attempts = [s for s in streams if s.attempt is not None]
    ordered = []
    for stream in sorted(attempts, key=lambda s: (s.attempt, s.rank)):
        while setups and setups[0].started_ms <= stream.started_ms:
            ordered.append(setups.popleft())
        ordered.append(stream)
    return [*ordered, *setups]


def _encode_cursor(offsets: dict[str, int]) -> str:
    packed = zlib.compress(msgspec.json.encode(offsets))
    return base64.urlsafe_b64encode(packed).decode().rstrip("=")


def _decode_cursor(cursor: str) -> dict[str, int]:
    if not cursor:
        return {}
    try:
        packed = base64.urlsafe_b64decode(cursor + "==")
        text = zlib.decompressobj().decompress(packed, MAX_CURSOR_BYTES)
        return msgspec.json.decode(text, type=dict[str, Annotated[int, msgspec.Meta(ge=0)]])
    except (ValueError, zlib.error) as error:
        raise ValueError("not a log cursor: pass one from an earlier page, or none") from error
