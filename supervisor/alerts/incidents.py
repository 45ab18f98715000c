"""How an alert changes. Pure functions; the pager supplies the time and does the storing."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from itertools import islice
from typing import get_args

from msgspec.structs import replace

from supervisor.alerts.records import Alert, Cause, Delivery, Outcome
from supervisor.alerts.wording import LISTED_JOBS, one_line
from supervisor.core.conditions import SEVERITY, STOPPED, Condition
from supervisor.reasons import gist

MAX_ANSWERS = 100
MAX_CAUSES = 10
MAX_RECOVERED_JOBS = 10_000
HISTORY_ALERTS = 200
HISTORY_JOBS = 100
MAX_UNDELIVERED_ALERTS = 10_000
GIVE_UP_AFTER_S = 3 * 86400  # counted from the resolve: an open alert is tried for ever

_PROGRESS = get_args(Outcome)  # least to most


def opened(condition: Condition, deployment: str, now: float, serial: int) -> Alert:
    digest = hashlib.sha256(repr((deployment, condition.key, now, serial)).encode()).hexdigest()
    return Alert(
        id=digest[:20],
        key=condition.key,
        kind=condition.kind,
        severity=SEVERITY[condition.kind],
        summary="",
        since=condition.since,
        opened_at=now,
    )


def described(alert: Alert, conditions: Sequence[Condition]) -> Alert:
    """The alert as its conditions stand now. The longest-standing one speaks for the rest."""
    ordered = sorted(conditions, key=lambda condition: (condition.since, condition.subject))
    first = ordered[0]
    jobs = {c.subject: one_line(c.name, 100) for c in ordered if c.subject}
    left = (item for item in (alert.jobs | alert.recovered_jobs).items() if item[0] not in jobs)
    answers: dict[str, str] = {}
    for condition in ordered:
        answers.update(condition.answers)
    causes = _causes(ordered) if alert.kind in STOPPED else []
    summary = causes[0].summary if causes else one_line(gist(first.summary), 1000)
    if others := len(causes[1:]):
        summary += f" (and {others} other {'cause' if others == 1 else 'causes'})"
    named = {*islice(jobs, LISTED_JOBS), *(j for cause in causes[:MAX_CAUSES] for j in cause.jobs)}
    values = {c.subject: c.values for c in ordered if c.values and c.subject in named}
    # Those that have left are named again in the resolve.
    values |= islice(
        (item for item in alert.job_values.items() if item[0] not in jobs), LISTED_JOBS
    )
    return replace(
        alert,
        summary=summary,
        causes=tuple(causes[:MAX_CAUSES]),
        job_values=values,
        since=min(alert.since, first.since),
        jobs=jobs,
        recovered_jobs=dict(islice(left, MAX_RECOVERED_JOBS)),
        job_count=len(jobs),
        answers={pool: one_line(answers[pool], 300) for pool in sorted(answers)[:MAX_ANSWERS]},
        checkpoint_at=min(
            (c.checkpoint_at for c in ordered if c.checkpoint_at is not None), default=None
        ),
        help=one_line(first.help, 300),
    )


def _causes(conditions: Sequence[Condition]) -> list[Cause]:
    """Exceptions that differ only in their numbers, such as a shard's or a size, are one cause."""
    alike = defaultdict(list)
    for condition in conditions:
        ending, _, why = (summary := gist(condition.summary)).partition(": ")
        alike[ending, re.sub(r"\d+", "0", why)].append((condition.subject, summary))
    return [
        Cause(
            summary=one_line(jobs[0][1], 1000),
            job_count=len(jobs),
            jobs=tuple(job for job, _ in jobs[:LISTED_JOBS]),
        )
        for jobs in sorted(alike.values(), key=len, reverse=True)
    ]


def resolved(alert: Alert, now: float) -> Alert:
    jobs = alert.recovered_jobs | alert.jobs
    return replace(
        alert,
        resolved_at=max(now, alert.opened_at),  # it may have opened by another daemon's clock
        jobs=jobs,
        recovered_jobs={},
        job_count=len(jobs),
    )


def with_delivery(alert: Alert, target: str, delivery: Delivery) -> Alert:
    return replace(alert, deliveries=alert.deliveries | {target: delivery})


def routed(alert: Alert, routes: Mapping[str, Sequence[str]]) -> Alert:
    """Fit the alert to the configured targets, given as name -> severities."""
    for target in alert.deliveries:
        if target not in routes and alert.owes(target):
            alert = _abandoned(alert, target, "this target is no longer configured")
    if alert.resolved_at is None:
        for target, severities in routes.items():
            delivery = alert.deliveries.get(target)
            # A refused page gets another try, as the configuration may have been mended.
            if alert.severity in severities and (delivery is None or delivery.firing == "failed"):
                alert = with_delivery(alert, target, Delivery())
    return alert


def tidied(alerts: Mapping[str, Alert], now: float) -> dict[str, Alert]:
    """Give up on messages that are too old or too many, and bound the history."""
    kept = []
    undelivered = 0
    for alert in reversed(list(alerts.values())):
        if alert.resolved_at is not None:
            waiting = [target for target in alert.deliveries if alert.owes(target)]
            recent = now - alert.resolved_at < GIVE_UP_AFTER_S
            if waiting and recent and undelivered < MAX_UNDELIVERED_ALERTS:
                undelivered += 1
            else:
                alert = _archived(alert, waiting)
        kept.append(alert)
    past = [a for a in kept if a.resolved_at is not None and not any(map(a.owes, a.deliveries))]
    past.sort(key=lambda alert: alert.resolved_at or 0, reverse=True)
    forgotten = {alert.id for alert in past[HISTORY_ALERTS:]}
    return {alert.id: alert for alert in reversed(kept) if alert.id not in forgotten}


def is_live(alert: Alert) -> bool:
    return alert.resolved_at is None or any(map(alert.owes, alert.deliveries))


def handed_over(
    unsaved: Iterable[Alert], stored: Collection[Alert], maybe_sent: Container[str] = ()
) -> list[Alert]:
    """Those that a target has heard of, each as a new incident that still has to be resolved.

    The next leader may have resolved the same one already, before our own message arrived, or
    after it. So ours is resolved too, and a cause that still stands opens a new alert.
    """
    return [
        replace(
            alert,
            id=hashlib.sha256(alert.id.encode()).hexdigest()[:20],
            resolved_at=alert.resolved_at or _closed_at(alert, stored),
            deliveries={name: Delivery(firing=d.firing) for name, d in alert.deliveries.items()},
        )
        for alert in unsaved
        if alert.id in maybe_sent or any(d.firing == "sent" for d in alert.deliveries.values())
    ]


def _closed_at(alert: Alert, stored: Iterable[Alert]) -> float | None:
    """A target knows an incident by its key, so another leader's twin of it closes it too."""
    twins = (
        other
        for other in stored
        if other.id == alert.id or (other.key == alert.key and not _ended_before(other, alert))
    )
    return max(filter(None, (twin.resolved_at for twin in twins)), default=None)


def merged(stored: Iterable[Alert], unsaved: Iterable[Alert]) -> dict[str, Alert]:
    """Join the ledger with what this daemon did while it could not read or write it."""
    alerts = {alert.id: alert for alert in stored}
    open_ids = {alert.key: alert.id for alert in alerts.values() if alert.resolved_at is None}
    for alert in unsaved:
        twin = alerts.get(alert.id) or alerts.get(open_ids.get(alert.key, ""))
        if twin is None or (twin.id != alert.id and _ended_before(alert, twin)):
            alerts[alert.id] = alert
            continue
        if twin.id != alert.id and alert.resolved_at is None and alert.opened_at < twin.opened_at:
            continue  # ours may have been resolved since, so its page does not stand for this one
        alerts[twin.id] = _joined(twin, alert)
        if alert.resolved_at is not None and open_ids.get(alert.key) == twin.id:
            del open_ids[alert.key]
    return alerts | {alert.id: alert for alert in paged_again(alerts.values())}


def paged_again(alerts: Collection[Alert]) -> list[Alert]:
    """Open alerts that an older one's resolve will close at a target, each owing its page anew."""
    past = (alert for alert in alerts if alert.resolved_at is not None)
    owed = {(a.key, target) for a in past for target in a.deliveries if a.owes(target)}
    changed = []
    for alert in alerts:
        anew = {
            target: Delivery()
            for target in alert.deliveries
            if alert.resolved_at is None and (alert.key, target) in owed and not alert.owes(target)
        }
        if anew:
            changed.append(replace(alert, deliveries=alert.deliveries | anew))
    return changed


def _ended_before(alert: Alert, other: Alert) -> bool:
    return alert.resolved_at is not None and alert.resolved_at < other.opened_at


def _joined(stored: Alert, ours: Alert) -> Alert:
    """Two views of one incident. What either has resolved or sent stays so."""
    deliveries = dict(stored.deliveries)
    for target, delivery in ours.deliveries.items():
        known = deliveries.get(target, delivery)
        deliveries[target] = replace(
            delivery,
            firing=max(known.firing, delivery.firing, key=_PROGRESS.index),
            resolved=max(known.resolved, delivery.resolved, key=_PROGRESS.index),
            acknowledged=max(known.acknowledged, delivery.acknowledged, key=_PROGRESS.index),
        )
    newest = ours if stored.resolved_at is None else stored
    given = filter(None, (stored.acknowledged, ours.acknowledged))
    return replace(
        newest,
        id=stored.id,
        opened_at=stored.opened_at,
        deliveries=deliveries,
        acknowledged=max(given, key=lambda each: each.at, default=None),
    )


def _archived(alert: Alert, waiting: Iterable[str]) -> Alert:
    for target in waiting:
        last_error = alert.deliveries[target].error or "the target took too few messages"
        alert = _abandoned(alert, target, f"gave up: {last_error}")
    if len(alert.jobs) > HISTORY_JOBS:
        alert = replace(alert, jobs=dict(islice(alert.jobs.items(), HISTORY_JOBS)))
    return alert


def _abandoned(alert: Alert, target: str, reason: str) -> Alert:
    firing: Outcome = "sent" if alert.deliveries[target].firing == "sent" else "failed"
    return with_delivery(alert, target, Delivery(firing=firing, resolved="failed", error=reason))
