"""News from untrusted hosts. They may not write to the inbox, so their heartbeats are read."""

from collections.abc import Callable
from typing import Protocol

import structlog

from supervisor.core.observations import Reported
from supervisor.core.state import Instance
from supervisor.daemon.batches import Mapper
from supervisor.daemon.fleet.clouds import Clouds
from supervisor.daemon.reconcile.agent_reports import last_report
from supervisor.daemon.state.mirror import Mirror
from supervisor.daemon.state.store import Envelope, Store
from workers.storage.bucket import Bucket, BucketError

LOOK_EVERY_S = 2  # each look is two billed requests for each machine
REPOST_S = 30

log = structlog.get_logger()


class Parts(Protocol):
    bucket: Bucket
    clock: Callable[[], float]
    clouds: Clouds
    mirror: Mirror
    store: Store
    urgent_map: Mapper


class UntrustedReports:
    """A report is posted again until it is in the job's record."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._looked_at: float | None = None
        self._posted_at: dict[tuple[str, int], float] = {}  # by instance and sequence

    def tick(self) -> None:
        parts, now = self._parts, self._parts.clock()
        names = {name for name, each in parts.clouds.providers.items() if each.traits.is_untrusted}
        if not names or (self._looked_at is not None and 0 <= now - self._looked_at < LOOK_EVERY_S):
            return
        machines = [
            (job, instance)
            for job, record in parts.mirror.current().items()
            for instance in record.job.instances
            if instance.offer.provider in names
        ]
        reports = parts.urgent_map(self._news_of, [instance for _, instance in machines])
        recent = {key: at for key, at in self._posted_at.items() if 0 <= now - at < REPOST_S}
        fresh = {
            (report.instance, report.sequence): (job, Envelope(report))
            for (job, _), report in zip(machines, reports, strict=True)
            if report and (report.instance, report.sequence) not in recent
        }
        parts.store.post(list(fresh.values()), now)
        self._looked_at, self._posted_at = now, recent | dict.fromkeys(fresh, now)

    def _news_of(self, instance: Instance) -> Reported | None:
        try:
            report = last_report(self._parts.bucket, instance.id)
        except BucketError as error:  # what one host has stored must not hold up the others' news
            log.warning("cannot read a heartbeat", instance=instance.id, error=str(error))
            return None
        return report if report and report.sequence > instance.report_sequence else None
