"""The duties that one daemon does for all. Two leaders at once would be wasteful, not harmful."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from supervisor.alerts.notifier import Notifier
from supervisor.alerts.pager import Pager
from supervisor.alerts.records import read_alerts
from supervisor.alerts.target import Target
from supervisor.daemon.context import Context
from supervisor.daemon.operations.submission import finish_abandoned
from supervisor.daemon.own_conditions import OwnConditions
from supervisor.daemon.sources import bucket_health, other_releases
from supervisor.daemon.sources.cloud_events import CloudEvents
from supervisor.daemon.sources.endings import RecentEndings
from supervisor.daemon.sources.heartbeats import HeartbeatSource
from supervisor.daemon.sources.inbox import InboxSource
from supervisor.daemon.sources.job_conditions import JobConditions
from supervisor.daemon.sources.listing import ListingSource
from supervisor.daemon.state.rebuild import (
    AUDIT_EVERY_S,
    rebuild_if_needed,
    restore_mended,
    restore_missing,
)
from supervisor.daemon.state.records import REVISIONS_STAY_S
from supervisor.daemon.upkeep import archives, renewals
from supervisor.daemon.upkeep.admissions import fold_admissions
from supervisor.daemon.upkeep.janitor import Janitor
from supervisor.daemon.upkeep.retirement import retire_old_jobs
from workers.storage.bucket import Bucket, BucketError
from workers.storage.protocol import BadRecord

LEADER_LEASE = "leader"
RETENTION_EVERY_S = 3600
INBOX_EVERY_S = 0.5
INBOX_ON_DISK_EVERY_S = 0.1  # where a listing is free


class Duty(NamedTuple):
    name: str
    interval_s: float
    tick: Callable[[], None]


class Leader:
    def __init__(
        self,
        context: Context,
        targets: Sequence[Target],
        alarm_bucket: Bucket,
        spool: Path | None = None,
    ) -> None:
        """`alarm_bucket` fails where `context.bucket` would hang, so that a hang can be paged."""
        self._context = context
        self._alarm_bucket = alarm_bucket
        self._conditions = OwnConditions(context.clock)
        self._pager = Pager(alarm_bucket, targets, context.config.name, context.clock, spool)
        self._notifier = Notifier(alarm_bucket, targets, context.config.name, context.clock)
        self._of_jobs, self._endings = JobConditions(), RecentEndings()
        self._listings = [
            ListingSource(context, self._conditions, provider, region)
            for provider, region in context.clouds.regions()
        ]
        # A term may end while a duty waits for the bucket, so what is done is noted by term.
        self._term, self._briefed_in, self._inherited_in = 1, 0, 0
        self._unreadable_since = context.clock()
        self.health = bucket_health.BucketHealth(alarm_bucket, self._conditions, context.clock)

    def step_down(self) -> None:
        """Should it lead again, it reads what others have paged before sending anything."""
        self._pager.step_down()
        self._notifier.step_down()
        self._term += 1

    def probe_bucket(self) -> None:
        """Every daemon does this, whether or not it leads."""
        self.health.tick()
        self._pager.hand_over()

    def duties(self, cloud_events: bool = True) -> list[Duty]:
        context = self._context
        heartbeats, events = HeartbeatSource(context, self.health), CloudEvents(context)
        old_daemons = other_releases.OldDaemons(context.bucket, self._conditions)
        renewer = renewals.Renewals(context)
        keep_s = context.config.timing.keep_history.total_seconds()
        inbox_s = INBOX_EVERY_S if context.access.cloud else INBOX_ON_DISK_EVERY_S
        return [
            Duty("rebuild", 0.2, partial(rebuild_if_needed, context)),
            Duty("audit", AUDIT_EVERY_S, self._audit),
            Duty("inbox", inbox_s, InboxSource(context).tick),
            Duty("heartbeats", heartbeats.interval_s, heartbeats.tick),
            Duty("groups", 0.5, context.admitter.tick),
            Duty("submits", 5, partial(finish_abandoned, context)),
            Duty(
                "folding",
                REVISIONS_STAY_S,
                partial(fold_admissions, context.admissions, context.mirror),
            ),
            Duty("janitor", 1, Janitor(context).tick),
            Duty("retention", min(keep_s / 2, RETENTION_EVERY_S), self._let_go),
            Duty("old daemons", other_releases.LOOK_EVERY_S, old_daemons.tick),
            Duty("pager", 0.25, self._page),
            Duty("acknowledgements", 2, self._pager.collect_acknowledgements),
            Duty("notices", 0.5, self._notice_endings),
            *([Duty("renewals", renewals.LOOK_EVERY_S, renewer.tick)] if renewer.providers else []),
            *(Duty(f"listing {s.place}", s.interval_s, s.tick) for s in self._listings),
            *(
                Duty(f"events {name}/{region}", 0.1, partial(events.poll, name, region))
                for name, provider in context.clouds.providers.items()
                for region in provider.event_regions()
                if cloud_events
            ),
            *(
                Duty(f"alerts to {name}", 0.25, partial(self._deliver, name))
                for name in self._pager.target_names
            ),
        ]

    def _audit(self) -> None:
        if self._context.store.epoch() is not None:
            restore_missing(self._context)
            restore_mended(self._context)

    def _let_go(self) -> None:
        archives.collect(self._context)
        retire_old_jobs(self._context)

    def _page(self) -> None:
        term = self._term
        if self._briefed_in != term:
            self._pager.reload()
            self._briefed_in = term
        if self._inherited_in != term:
            places = {bucket_health.PLACE, other_releases.PLACE, *(s.place for s in self._listings)}
            # Paging goes on from memory: that the bucket is down is itself worth a page.
            with suppress(BucketError, BadRecord):
                self._conditions.inherit(read_alerts(self._alarm_bucket), places)
                self._inherited_in = term
        records, unreadable = self._context.mirror.snapshot()
        if not unreadable:
            self._unreadable_since = self._context.clock()
        of_jobs = self._of_jobs.standing(records, self._context.clock())
        of_jobs += [
            other_releases.unsupervised(job, self._unreadable_since) for job in unreadable.values()
        ]
        of_jobs += self._context.admitter.conditions.values()
        self._pager.sync(of_jobs + self._conditions.all(), unreadable.keys())

    def _notice_endings(self) -> None:
        endings = self._endings.of(self._context.mirror.current(), self._context.clock())
        self._notifier.sync(endings, self._endings.expected)

    def _deliver(self, target: str) -> None:
        if self._briefed_in == self._term:
            self._pager.deliver(target)
            self._notifier.deliver(self._pager.outboxes[target])
