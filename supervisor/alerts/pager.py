"""Level-triggered paging: the leader says what stands, and the pager works out what to send.

It starts no thread and reads no clock of its own. `reload` and `sync` belong to one thread of the
leader, and `deliver` to one thread a target.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from pathlib import Path

import structlog
from msgspec.structs import replace

from supervisor.alerts import acknowledgements, incidents
from supervisor.alerts.outbox import Outbox
from supervisor.alerts.records import (
    LEDGER_KEY,
    MAX_LEDGER_BYTES,
    PREFIX,
    Alert,
    Ledger,
    Outcome,
    Stage,
    write_alerts,
)
from supervisor.alerts.spool import Spool, Spooled
from supervisor.alerts.target import DeliveryError, DeliveryRejected, Target
from supervisor.alerts.wording import Message
from supervisor.core.conditions import Condition
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError
from workers.storage.versions import NewerRecord, decode_whole

RECORD_WAIT_S = 10  # a message waits this long for the bucket, then goes from memory
DETAIL_DELAY_S = 5  # changes that page nobody share a write
BUCKET_RETRY_S = 2
TIDY_EVERY_S = 3600
REREAD_EVERY_S = 60
MAX_MESSAGES_A_CALL = 500
MAX_ACKNOWLEDGEMENT_TRIES = 5  # each failure holds up the target's pages too
STRAY_ACKNOWLEDGEMENT_S = 86400  # until then, its alert may be one that another leader opened

log = structlog.get_logger()


class Pager:
    def __init__(
        self,
        bucket: Bucket,
        targets: Sequence[Target],
        deployment: str,
        clock: Callable[[], float],
        spool: Path | None = None,
    ) -> None:
        self.target_names = [target.name for target in targets]
        self._bucket = bucket
        self._deployment = deployment
        self._clock = clock
        self.outboxes = {target.name: Outbox(target, deployment) for target in targets}
        self._routes = {target.name: target.severities for target in targets}

        self._spool = Spool(spool)
        spooled = self._spool.read()

        self._bucket_lock = threading.Lock()  # keeps writes in order; taken before _lock
        self._lock = threading.Lock()  # guards what follows; never held across I/O
        self._alerts = {alert.id: alert for alert in spooled.alerts}
        self._conditions: dict[str, list[Condition]] | None = None  # as of the last sync
        self._serial = 0
        self._loaded = False
        self._deposed = False
        self._handed_over = False  # the live alerts were seen in the ledger after stepping down
        self._unsaved = set(spooled.unsaved)
        self._maybe_sent = set(spooled.unsaved)  # whatever their deliveries say
        self._held_until: dict[str, float] = {}  # opened or resolved, and not yet in the bucket
        self._save_at = math.inf
        self._tidy_at = self._reread_at = 0.0
        self._stored: tuple[Alert, ...] = ()  # the ledger, as last read or written
        self._bucket_retry_at = 0.0
        self._has_acknowledgements = False

    def reload(self) -> None:
        """Take over from the last leader. If the bucket is down, `sync` keeps trying."""
        with self._bucket_lock:
            kept = self._to_spool().alerts
            with self._lock:
                self._alerts = {alert.id: alert for alert in kept}
                self._conditions = None
                self._loaded = self._deposed = self._handed_over = False
            self._use_bucket(self._load)

    def step_down(self) -> None:
        """Send and write nothing more until `reload`: the ledger is another leader's now."""
        self._deposed = True

    def hand_over(self) -> None:
        """After `step_down`: record what was sent and the ledger lacks, for the next leader."""
        with self._bucket_lock:
            if not self._deposed or not (kept := self._to_spool()).alerts:
                return
            stored = self._read()
            known = kept.unsaved | {alert.id for alert in stored}
            lost = [alert for alert in kept.alerts if alert.id not in known]
            unsaved = [alert for alert in kept.alerts if alert.id in kept.unsaved]
            if news := lost + incidents.handed_over(unsaved, stored, self._maybe_sent):
                write_alerts(self._bucket, incidents.merged(stored, news).values())
            with self._lock:
                self._unsaved -= kept.unsaved
                self._handed_over = True
            self._spool.write(self._to_spool)

    def sync(self, conditions: Sequence[Condition], unreadable: Set[str] = frozenset()) -> None:
        """Give every standing condition: one that is left out resolves.

        Nothing is known of the `unreadable` jobs' conditions, so their alerts stay as they are.
        """
        if self._clock() >= max(self._reread_at if self._loaded else 0, self._bucket_retry_at):
            with self._bucket_lock:
                self._use_bucket(self._load)
        now = self._clock()
        by_key: defaultdict[str, list[Condition]] = defaultdict(list)
        for condition in conditions:
            by_key[condition.key].append(condition)
        with self._lock:
            if by_key != self._conditions:
                self._follow(dict(by_key), unreadable, now)
            if now >= self._tidy_at:
                self._tidy(now)
        with self._bucket_lock:
            self._save_if_due()
        self._spool.write(self._to_spool)

    def collect_acknowledgements(self) -> None:
        """Take in those that any daemon has stored. Raises BucketError."""
        with self._lock:
            alerts, unsaved = dict(self._alerts), set(self._unsaved)
        standing = any(alert.resolved_at is None for alert in alerts.values())
        if self._deposed or not self._loaded or not (standing or self._has_acknowledgements):
            return
        stored = acknowledgements.listed(self._bucket)
        self._has_acknowledgements = bool(stored)
        news, now = acknowledgements.news(self._bucket, stored, alerts), self._clock()
        with self._lock:
            for id in news.keys() & self._alerts.keys():
                log.info("alert acknowledged", key=alerts[id].key, by=news[id].by)
                self._keep(replace(self._alerts[id], acknowledged=news[id]), now)
        over = {id for id, alert in alerts.items() if alert.resolved_at} - unsaved - news.keys()
        stray_ms = (now - STRAY_ACKNOWLEDGEMENT_S) * 1000
        if spent := [
            key
            for id, at_ms, key in stored
            if id in over or (id not in alerts and at_ms < stray_ms)
        ]:
            self._bucket.delete(spent)

    def deliver(self, target_name: str) -> None:
        """Send what is due for one target, stopping at its first failure."""
        outbox = self.outboxes[target_name]
        allowance = MAX_MESSAGES_A_CALL
        while allowance and (due := self._due(outbox)[:allowance]):
            # A target that has heard of an alert is owed its resolve, whenever this daemon ends.
            self._spool.write(self._to_spool)
            for alert, status in due:
                if self._deposed or self._clock() < outbox.resting_until:
                    break
                self._send(outbox, alert, status)
                allowance -= 1
        # Saving now narrows the time in which a crash repeats a message. Waiting for a bucket that
        # is busy or failing would hold up the next page, so that is left to `sync`.
        if sent := allowance < MAX_MESSAGES_A_CALL:
            self._spool.write(self._to_spool)
        if sent and not self._bucket_retry_at and self._bucket_lock.acquire(blocking=False):
            try:
                self._save_if_due()
            finally:
                self._bucket_lock.release()

    def _to_spool(self) -> Spooled:
        with self._lock:
            unsaved = frozenset(self._unsaved)
            kept = (
                alert
                for alert in self._alerts.values()
                if alert.id in unsaved or (not self._handed_over and incidents.is_live(alert))
            )
            return Spooled(alerts=tuple(kept), unsaved=unsaved)

    def _follow(self, by_key: dict[str, list[Condition]], unreadable: Set[str], now: float) -> None:
        standing = {a.key: a for a in self._alerts.values() if a.resolved_at is None}
        for key, alert in standing.items():
            if key not in by_key and unreadable.isdisjoint(alert.jobs | alert.recovered_jobs):
                self._announce(incidents.resolved(alert, now), now)
        for key, conditions in by_key.items():
            if key not in standing:
                self._serial += 1
                alert = incidents.opened(conditions[0], self._deployment, now, self._serial)
                self._announce(incidents.described(alert, conditions), now)
            elif self._conditions is None or conditions != self._conditions.get(key):
                alert = incidents.described(standing[key], conditions)
                same_jobs = alert.jobs == standing[key].jobs
                self._keep(alert, now + DETAIL_DELAY_S if same_jobs else now)
        self._conditions = by_key

    def _announce(self, alert: Alert, now: float) -> None:
        log.info(f"alert {alert.status}", key=alert.key, kind=alert.kind, summary=alert.summary)
        self._keep(incidents.routed(alert, self._routes), now)
        self._held_until.setdefault(alert.id, now + RECORD_WAIT_S)

    def _keep(self, alert: Alert, save_at: float) -> None:
        if alert != self._alerts.get(alert.id):
            self._alerts[alert.id] = alert
            self._unsaved.add(alert.id)
            self._save_at = min(self._save_at, save_at)

    def _tidy(self, now: float) -> None:
        alerts = incidents.tidied(self._alerts, now)
        for alert in alerts.values():
            self._keep(alert, now)
        self._alerts = alerts
        self._unsaved.intersection_update(alerts)
        self._tidy_at = now + TIDY_EVERY_S

    def _due(self, outbox: Outbox) -> list[tuple[Alert, Stage]]:
        now = self._clock()
        if self._deposed or now < outbox.resting_until:
            return []
        with self._lock:
            for alert in incidents.paged_again(self._alerts.values()):
                self._keep(alert, now)
            alerts = list(self._alerts.values())
            self._held_until = {id: at for id, at in self._held_until.items() if now < at}
            held = set(self._held_until)
        return outbox.due(alerts, held, now)

    def _send(self, outbox: Outbox, alert: Alert, status: Stage) -> None:
        name = outbox.target.name
        message = Message(
            status=status, alert=alert, deployment=self._deployment, now=self._clock()
        )
        outcome: Outcome = "sent"
        problem = ""
        with self._lock:
            # A send that fails, or is still under way at a hand-over, may have been heard.
            self._maybe_sent = (self._maybe_sent | {alert.id}) & self._unsaved
        try:
            outbox.target.send(message)
        except DeliveryRejected as error:
            outcome, problem = "failed", str(error)
        except DeliveryError as error:
            outcome, problem = "pending", str(error)
            outbox.failed(error.retry_after_s, self._clock())
        if outcome != "pending":
            outbox.answered(alert, self._clock())
        if problem:
            log.warning("alert not delivered", target=name, key=alert.key, error=problem)
        self._note(alert.id, outbox, status, outcome, problem)

    def _note(self, id: str, outbox: Outbox, status: Stage, outcome: Outcome, problem: str) -> None:
        target, now = outbox.target.name, self._clock()
        with self._lock:
            alert = self._alerts.get(id)
            if alert is None or outbox.owed(alert) != status:
                return  # a repeat, or a reload came between
            delivery = alert.deliveries[target]
            spent = status == "acknowledged" and delivery.tries + 1 >= MAX_ACKNOWLEDGEMENT_TRIES
            outcome = "failed" if spent and outcome == "pending" else outcome
            tries = delivery.tries + 1 if outcome == "pending" else 0
            delivery = replace(delivery, tries=tries, error=problem, **{status: outcome})
            save_at = now + DETAIL_DELAY_S if outcome == "pending" else now
            self._keep(incidents.with_delivery(alert, target, delivery), save_at)

    def _save_if_due(self) -> None:
        due = self._clock() >= max(self._save_at, self._bucket_retry_at)
        if due and self._loaded and not self._deposed:
            self._use_bucket(self._save)

    def _use_bucket(self, step: Callable[[], None]) -> None:
        began = self._clock()
        try:
            step()
        except (BucketError, NewerRecord) as error:
            if not self._bucket_retry_at:
                log.warning("alerts are kept here until their ledger can be used", error=str(error))
            now = self._clock()
            # A slow failure earns a longer rest, so a hanging bucket leaves time to follow alerts.
            self._bucket_retry_at = now + BUCKET_RETRY_S + (now - began)
        else:
            self._bucket_retry_at = 0

    def _read(self) -> tuple[Alert, ...]:
        data = self._bucket.get(LEDGER_KEY, MAX_LEDGER_BYTES)
        try:
            return () if data is None else decode_whole(data, Ledger).alerts
        except NewerRecord:
            raise
        except protocol.BadRecord as error:
            copy = f"{PREFIX}unreadable-{self._clock():.0f}.json"
            self._bucket.put(copy, data or b"")
            log.error("standing alerts will page again", error=str(error), ledger_kept_as=copy)
            self._save_at = self._clock()
            return ()

    def _load(self) -> None:
        """Also while leading: an earlier leader may hand over, or its last write land late."""
        stored, now = self._read(), self._clock()
        self._reread_at = now + REREAD_EVERY_S
        if self._loaded and stored == self._stored:
            return
        with self._lock:
            ours, self._alerts = self._alerts, {alert.id: alert for alert in stored}
            news = [
                alert
                for alert in ours.values()
                if alert.id in self._unsaved or alert.id in self._alerts or incidents.is_live(alert)
            ]
            closed = self._unsaved & {alert.id for alert in stored if alert.resolved_at}
            overtaken = [a for a in news if a.id in closed and not a.resolved_at]
            news += incidents.handed_over(overtaken, stored)
            self._unsaved.clear()
            for alert in incidents.merged(stored, news).values():
                self._keep(incidents.routed(alert, self._routes), now)
            self._conditions = None
            self._stored, self._loaded = stored, True

    def _save(self) -> None:
        self._load()
        with self._lock:
            self._tidy(self._clock())
            written = dict(self._alerts)
        write_alerts(self._bucket, written.values())
        self._stored = tuple(written.values())
        with self._lock:
            # Whatever changed during the write is still to be saved.
            self._unsaved = {id for id in self._unsaved if self._alerts[id] != written.get(id)}
            self._held_until = {
                id: at for id, at in self._held_until.items() if id in self._unsaved
            }
            if not self._unsaved:
                self._save_at = math.inf
