"""Delivers each notice at least once, from the bucket, whichever daemon leads.

A notice is an object that is created under its id before it is sent, so an ending is recorded once
however many daemons see it. A second object marks it as done with, which a listing shows.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import structlog
from msgspec.structs import replace

from supervisor.alerts.incidents import GIVE_UP_AFTER_S
from supervisor.alerts.notices import Notice
from supervisor.alerts.outbox import Outbox
from supervisor.alerts.target import DeliveryError, DeliveryRejected, Target
from workers.storage import protocol
from workers.storage.bucket import Bucket, TooLarge

PREFIX = "notices/"
DONE = ".done"
NEWS_FOR_S = 86400  # an older ending is not announced, so a notice need not be remembered for ever
KEEP_S = GIVE_UP_AFTER_S + NEWS_FOR_S
LIST_EVERY_S = 30
MAX_NOTICE_BYTES = 1024 * 1024
MAX_WAITING = 10_000  # in memory; more wait in the bucket
MESSAGES_A_CALL = 20  # then the target's pages have their turn
STORED_A_TICK = 200

log = structlog.get_logger()


class _Stored(protocol.Record, frozen=True, kw_only=True):
    notice: Notice
    told: frozenset[str] = frozenset()  # the targets that took it, or refused it for good


def record(bucket: Bucket, notice: Notice) -> bool:
    """Any daemon may. False if it is recorded already."""
    return bucket.create(PREFIX + notice.id, protocol.encode(_Stored(notice=notice)))


class Notifier:
    """`sync` belongs to one thread of the leader, and `deliver` to one thread a target."""

    def __init__(
        self, bucket: Bucket, targets: Sequence[Target], deployment: str, clock: Callable[[], float]
    ) -> None:
        self._bucket = bucket
        self._deployment = deployment
        self._clock = clock
        # Its own, so that a receiver that chokes on notices does not delay pages.
        self._backoffs = {t.name: Outbox(t, deployment) for t in targets if t.takes_notices}
        self._recorded: set[str] = set()
        self._listed_at: float | None = None
        self._is_in_use = False  # the bucket holds notices
        self._term, self._synced_in = 1, 1

        self._lock = threading.Lock()  # guards what follows; never held across I/O
        self._waiting: dict[str, _Stored] = {}
        self._unsaved: set[str] = set()
        self._tries: dict[tuple[str, str], int] = {}

    def step_down(self) -> None:
        """Send nothing more until `sync` has read what other leaders have sent."""
        self._term += 1

    def sync(self, endings: Mapping[str, Callable[[], Notice]], expected: bool) -> None:
        """Give the recent endings by notice id, and whether any job at all asks for notices."""
        self._save()
        if (term := self._term) != self._synced_in:
            with self._lock:
                self._waiting = {id: self._waiting[id] for id in self._unsaved}
                self._tries = {}
            self._listed_at, self._synced_in = None, term
        news = [id for id in endings if id not in self._recorded]
        due = self._listed_at is None or abs(self._clock() - self._listed_at) >= LIST_EVERY_S
        # Before any news, since a resume may have recorded an earlier ending of the same job.
        if news or (due and (expected or self._is_in_use)):
            self._load()
        for id in [id for id in news if id not in self._recorded][:STORED_A_TICK]:
            if record(self._bucket, notice := endings[id]()):
                self._recorded.add(id)
                self._take(_Stored(notice=notice))

    def deliver(self, pages: Outbox) -> None:
        """Call after the target's pages. Notices use only the turns that those leave free."""
        name = pages.target.name
        if (backoff := self._backoffs.get(name)) is None:
            return
        with self._lock:
            owed = [each.notice for each in self._waiting.values() if name not in each.told]
            owed.sort(key=lambda notice: notice.ended_at)
            # One of each job's at a time, in order. Among jobs, fewest tries first.
            firsts = list({notice.job: notice for notice in reversed(owed)}.values())
            firsts.sort(key=lambda n: (self._tries.get((n.id, name), 0), n.ended_at))
        for notice in firsts[:MESSAGES_A_CALL]:
            resting = self._clock() < max(pages.resting_until, backoff.resting_until)
            if resting or self._term != self._synced_in:
                return
            self._send(notice, pages, backoff)

    def _send(self, notice: Notice, pages: Outbox, backoff: Outbox) -> None:
        name = pages.target.name
        try:
            pages.target.notify(notice, self._deployment, self._clock())
        except DeliveryError as error:
            log.warning("notice not delivered", target=name, job=notice.job, error=str(error))
            if not isinstance(error, DeliveryRejected):
                backoff.failed(error.retry_after_s, self._clock())
                with self._lock:
                    self._tries[notice.id, name] = self._tries.get((notice.id, name), 0) + 1
                return
        for outbox in (pages, backoff):
            outbox.answered(None, self._clock())
        with self._lock:
            if stored := self._waiting.get(notice.id):
                self._waiting[notice.id] = replace(stored, told=stored.told | {name})
                self._unsaved.add(notice.id)

    def _take(self, stored: _Stored) -> None:
        with self._lock:
            if len(self._waiting) < MAX_WAITING:
                self._waiting[stored.notice.id] = stored
                if self._is_done(stored):
                    self._unsaved.add(stored.notice.id)

    def _is_done(self, stored: _Stored) -> bool:
        too_late = self._clock() - stored.notice.ended_at > GIVE_UP_AFTER_S
        return too_late or stored.told >= self._backoffs.keys()

    def _save(self) -> None:
        with self._lock:
            changed = [self._waiting[id] for id in sorted(self._unsaved)[:STORED_A_TICK]]
        for stored in changed:
            id, done = stored.notice.id, self._is_done(stored)
            if done:
                self._bucket.put(PREFIX + id + DONE, b"")
            else:
                self._bucket.put(PREFIX + id, protocol.encode(stored))
            with self._lock:
                if done or self._waiting[id] is stored:
                    self._unsaved.discard(id)
                if done:
                    del self._waiting[id]
                    for name in self._backoffs:
                        self._tries.pop((id, name), None)

    def _load(self) -> None:
        now = self._clock()
        written_at = {e.key.removeprefix(PREFIX): e.modified_at for e in self._bucket.list(PREFIX)}
        recorded = {name.removesuffix(DONE) for name in written_at}
        for id in sorted(recorded - self._waiting.keys()):
            if id + DONE not in written_at and len(self._waiting) < MAX_WAITING:
                with suppress(protocol.BadRecord, TooLarge):
                    data = self._bucket.get(PREFIX + id, MAX_NOTICE_BYTES) or b""
                    if (stored := protocol.decode(data, _Stored)).notice.id == id:
                        self._take(stored)
        with self._lock:
            self._unsaved |= {id for id, each in self._waiting.items() if self._is_done(each)}
        if old := [PREFIX + name for name, at in written_at.items() if now - at > KEEP_S]:
            self._bucket.delete(old)
        self._recorded, self._listed_at, self._is_in_use = recorded, now, bool(recorded)
