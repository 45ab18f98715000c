"""Alerts: whole, or in a digest that is small at any size of fleet."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query
from msgspec.structs import replace
from redis import RedisError

from supervisor.alerts import acknowledgements, wording
from supervisor.alerts.records import Acknowledgement, Alert, Status, find_alert, read_alerts
from supervisor.alerts.targets import send_test
from supervisor.api.alert_views import AlertDigest, Briefing, TrialView
from supervisor.api.common import Limit, TheCaller, TheContext, TheDaemon, TheIndex
from supervisor.core.conditions import STOPPED
from supervisor.daemon.context import Context
from supervisor.daemon.errors import NotFound, WrongState
from supervisor.daemon.state.mirror import Rebuilding
from supervisor.daemon.state.records import JobRecord
from workers.storage.bucket import Bucket

router = APIRouter(prefix="/v1", tags=["fleet"])


@router.get("/alerts")
def list_alerts(context: TheContext) -> list[dict[str, Any]]:
    """Those that are open, and the last few that were resolved."""
    return [wording.view(alert) for alert in _read(context.bucket)]


@router.post("/alerts/test")
def test_alerts(daemon: TheDaemon) -> list[TrialView]:
    """Send a test alert to every target."""
    trials = send_test(daemon.targets, daemon.context.config.name)
    return [TrialView(**trial._asdict()) for trial in trials]


@router.post("/alerts/{id}/ack")
def acknowledge_alert(
    context: TheContext, index: TheIndex, caller: TheCaller, id: str
) -> dict[str, Any]:
    """Say that someone is on it. Repeats do no harm."""
    alert = find_alert(context.bucket, id)
    if alert is None:
        raise NotFound(f"no alert has the id {id[:40]!r}; `supervisorctl alerts` lists them")
    if alert.resolved_at is not None:
        raise WrongState(f"this {alert.kind} alert has already resolved; there is nothing to do")
    [alert] = acknowledgements.applied(context.bucket, [alert])
    briefing = Briefing(_records(context), index, caller, "", now := context.clock())
    # The first stands, unless more members have failed since.
    if alert.acknowledged is None or (alert.kind in STOPPED and not briefing.is_cleared(alert)):
        given = Acknowledgement(by=caller.name, at=now)
        acknowledgements.store(context.bucket, id, given)
        alert = replace(alert, acknowledged=given)
    return wording.view(alert)


@router.get("/alerts/digest")
def digest_alerts(
    context: TheContext,
    index: TheIndex,
    caller: TheCaller,
    status: Status = "firing",
    job: Annotated[str, Query(description="A job's or a group's id: only its part.")] = "",
    id: Annotated[str, Query(description="Only this alert.")] = "",
    cleared: Annotated[bool, Query(description="Also acknowledged ones of stopped jobs.")] = False,
    limit: Limit = 100,
    jobs_listed: Limit = wording.LISTED_JOBS,
) -> AlertDigest:
    """The most urgent first. Each alert names only its first jobs."""
    briefing = Briefing(_records(context), index, caller, job, context.clock())
    alerts = [
        alert
        for alert in _read(context.bucket)
        if (alert.id == id if id else alert.status == status) and briefing.concerns(alert)
    ]
    hidden = {alert.id for alert in alerts if briefing.is_cleared(alert)}
    if not (cleared or id):
        alerts = [alert for alert in alerts if alert.id not in hidden]
    if status == "firing":
        alerts.sort(key=_urgency)
    return AlertDigest(
        items=[briefing.brief(alert, jobs_listed) for alert in alerts[:limit]],
        count=len(alerts),
        critical=sum(alert.severity == "critical" for alert in alerts),
        cleared=len(hidden),
    )


def _records(context: Context) -> dict[str, JobRecord]:
    """Alerts live in the bucket, and matter most when the rest is down."""
    with suppress(RedisError, Rebuilding):
        return context.mirror.current()
    return {}


def _read(bucket: Bucket) -> list[Alert]:
    return acknowledgements.applied(bucket, read_alerts(bucket))


def _urgency(alert: Alert) -> tuple[bool, bool, bool]:
    """A job that has already stopped gets no worse, and stays listed for a day."""
    return alert.acknowledged is not None, alert.severity != "critical", alert.kind in STOPPED
