"""Urgent news from agents: one listing, however many jobs there are."""

import structlog

from supervisor.core.state import split_instance_id
from supervisor.daemon.reconcile.agent_reports import read_report
from supervisor.daemon.sources.untrusted_reports import REPOST_S, Parts, UntrustedReports
from supervisor.daemon.state.mirror import Rebuilding
from supervisor.daemon.state.records import job_of_instance
from supervisor.daemon.state.store import Envelope
from workers.storage import protocol
from workers.storage.bucket import Entry

BATCH = 100
JUNK_PREFIX = "junk/"

log = structlog.get_logger()


class InboxSource:
    """An object stays in the inbox until its report is in the job's record."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._untrusted = UntrustedReports(parts)
        self._epoch: str | None = None
        self._posted_at: dict[str, float] = {}

    def tick(self) -> None:
        parts = self._parts
        epoch = parts.store.epoch()
        if epoch is None:
            raise Rebuilding
        began = parts.clock()
        entries = parts.bucket.list(protocol.INBOX)
        posted_at = self._posted_at if epoch == self._epoch else {}
        self._epoch = epoch
        self._posted_at = {
            entry.key: posted_at[entry.key]
            for entry in entries
            if entry.key in posted_at and began - posted_at[entry.key] < REPOST_S
        }
        fresh = [entry for entry in entries if entry.key not in self._posted_at]
        if fresh and (unreadable := parts.mirror.unreadable()):
            # Their reports may hold more than this release would pass on.
            fresh = [e for e in fresh if job_of_instance(_sender(e)) not in unreadable]
        fresh.sort(key=lambda entry: entry.modified_at)
        for start in range(0, len(fresh), BATCH):
            batch = fresh[start : start + BATCH]
            parts.store.post(
                [found for found in parts.urgent_map(self._read, batch) if found], began
            )
            self._posted_at |= {entry.key: began for entry in batch}
        self._untrusted.tick()
        parts.store.set_heard_until(began, epoch)

    def _read(self, entry: Entry) -> tuple[str, Envelope] | None:
        instance = _sender(entry)
        try:
            report = read_report(self._parts.bucket, entry, instance)
        except protocol.BadRecord as error:
            self._set_aside(entry, str(error))
            return None
        named = split_instance_id(instance)
        return (named[0], Envelope(report, entry.key)) if report and named else None

    def _set_aside(self, entry: Entry, why: str) -> None:
        log.warning("set aside an object in the inbox", key=entry.key, why=why)
        bucket = self._parts.bucket
        if entry.size_bytes <= protocol.MAX_REPORT_BYTES:
            data = bucket.get(entry.key, protocol.MAX_REPORT_BYTES)
            bucket.put(JUNK_PREFIX + entry.key.removeprefix(protocol.INBOX), data or b"")
        bucket.delete([entry.key])


def _sender(entry: Entry) -> str:
    return entry.key.removeprefix(protocol.INBOX).partition(".")[0]
