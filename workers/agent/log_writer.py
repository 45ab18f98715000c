"""Stores a script's output in the bucket, in the form that `workers.storage.logs` describes."""

import codecs
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Iterable

from workers.agent.masking import Masker
from workers.storage.bucket import Bucket, BucketError
from workers.storage.logs import SEGMENT_BYTES, logs_prefix

HEAD_SEGMENTS = 8  # a stream keeps its first 2 MiB
TAIL_SEGMENTS = 120  # and its last 30 MiB
UNSENT_SEGMENTS = 32  # held in memory while the bucket is slow or away
TAIL_LINES = 20
TAIL_CHARACTERS = 2000
RECENT_CHARACTERS = 32_000  # searched for an exception that later output has pushed out of the tail
RECENT_LINES = 200
REMARK_PREFIX = "spot-supervisor: "

_COLOUR = re.compile("\x1b\\[[0-9;?]*[A-Za-z]")
_TRACEBACK = "Traceback (most recent call last):"

log = logging.getLogger(__name__)


class LogWriter:
    """Masks one stream and stores it in the background. `write` never waits for the bucket."""

    def __init__(
        self, bucket: Bucket, job: str, stream: str, secrets: Iterable[str], interval_s: float
    ) -> None:
        self._bucket = bucket
        self._folder = f"{logs_prefix(job)}{int(time.time() * 1000)}.{stream}/"
        self._interval_s = interval_s
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._masker = Masker(secrets)
        self._lock = threading.Lock()
        self._offset = 0
        self._segment = bytearray()
        self._unsent: dict[int, bytearray] = {}  # by offset, oldest first
        self._stored_tail: deque[int] = deque()
        self._recent = ""
        self.written_bytes = 0
        self._closed = False
        self._due = threading.Event()
        self.stored = threading.Event()  # set once it is closed and nothing is left to send
        threading.Thread(target=self._keep_storing, name="log", daemon=True).start()

    def write(self, data: bytes) -> None:
        with self._lock:
            self.written_bytes += len(data)
            if not self._closed:
                self._append(self._masker.feed(self._decoder.decode(data)))

    def remark(self, text: str) -> None:
        """Words of our own, which start on a new line."""
        with self._lock:
            if not self._closed:
                start = "\n" if self._recent[-1:] not in ("", "\n") else ""
                self._append(self._masker.mask(f"{start}{REMARK_PREFIX}{text}\n"))

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._append(self._masker.feed(self._decoder.decode(b"", final=True)))
                self._append(self._masker.finish())
                self._closed = True
        self._due.set()

    def abandon(self) -> None:
        """Store nothing more."""
        with self._lock:
            self._closed = True
            self._unsent.clear()
        self._due.set()

    def tail(self) -> str:
        """The last few lines, with each progress bar as it was last drawn."""
        return "\n".join(_as_drawn(self._recent[-TAIL_CHARACTERS:])[-TAIL_LINES:])

    def exception(self) -> str | None:
        """The line that ends the last Python traceback, if that was recent."""
        found = None
        prefixes: set[str] = set()  # such as "[rank1]: ", of the tracebacks that are under way
        lines = _as_drawn(_COLOUR.sub("", self._recent))
        for from_end, line in zip(range(len(lines), 0, -1), lines, strict=True):
            if line.endswith(_TRACEBACK):
                prefixes.add(line.removesuffix(_TRACEBACK))
            elif matches := [prefix for prefix in prefixes if line.startswith(prefix)]:
                prefix = max(matches, key=len)
                if not line[len(prefix) :][:1].isspace() and line != prefix.rstrip():
                    prefixes.remove(prefix)
                    # torchrun's own, which follows a rank's and says less.
                    if "ChildFailedError" not in line and from_end <= RECENT_LINES:
                        found = line
        return found

    def _append(self, text: str) -> None:
        self._recent = (self._recent + text)[-RECENT_CHARACTERS:]
        data = text.encode()
        while data:
            room = SEGMENT_BYTES - len(self._segment)
            while room < len(data) and data[room] & 0xC0 == 0x80:
                room -= 1  # a segment ends between characters
            self._segment += data[:room]
            self._unsent[self._offset] = self._segment
            if data := data[room:]:
                self._offset += len(self._segment)
                self._segment = bytearray()
                self._due.set()
        while len(self._unsent) > UNSENT_SEGMENTS:
            del self._unsent[next(offset for offset in self._unsent if not _in_head(offset))]

    def _keep_storing(self) -> None:
        while True:
            self._due.wait(self._interval_s)
            self._due.clear()
            last_round = self._closed
            try:
                self._store_unsent()
            except BucketError as error:
                log.warning("the log is not stored yet: %s", error)
                time.sleep(min(self._interval_s, 1))
                self._due.set()
                continue
            if last_round and not self._unsent:
                self.stored.set()
                return

    def _store_unsent(self) -> None:
        with self._lock:
            offsets = list(self._unsent)
        for offset in offsets:
            with self._lock:
                data = bytes(self._unsent.get(offset, b""))
            if not data:
                continue
            self._bucket.put(self._key(offset), data)
            self._prune(offset)
            with self._lock:
                if len(self._unsent.get(offset, b"")) == len(data):
                    del self._unsent[offset]
                elif offset != self._offset:
                    # It filled up meanwhile. A follower that saw its successor before the rest
                    # of it would take that for a gap.
                    self._due.set()
                    return

    def _prune(self, stored_offset: int) -> None:
        if not _in_head(stored_offset) and stored_offset not in self._stored_tail:
            self._stored_tail.append(stored_offset)
        while len(self._stored_tail) > TAIL_SEGMENTS:
            oldest = self._stored_tail.popleft()
            try:
                self._bucket.delete([self._key(oldest)])
            except BucketError as error:  # a long log is no reason to hold up the job's result
                log.warning("an old part of the log stays: %s", error)

    def _key(self, offset: int) -> str:
        return f"{self._folder}{offset:015d}.log"


def _as_drawn(text: str) -> list[str]:
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return [line for line in lines if line]


def _in_head(offset: int) -> bool:
    # Segments may end a few bytes short, so their offsets are not exact multiples.
    return round(offset / SEGMENT_BYTES) < HEAD_SEGMENTS
