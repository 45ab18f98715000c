"""An alert as people and programs read it. Escaping is left to each target."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Literal

from msgspec import Struct

from supervisor.alerts import runbook
from supervisor.alerts.records import Alert, Stage
from supervisor.times import in_utc, rfc3339, span

LISTED_JOBS = 10
LISTED_POOLS = 10
LISTED_CAUSES = 5


class Message(Struct, frozen=True, kw_only=True):
    """One of an alert's messages, as it is about to be sent."""

    status: Stage
    alert: Alert
    deployment: str
    now: float

    @property
    def id(self) -> str:
        """The same on every retry, by any daemon."""
        return f"msg_{self.alert.id}_{self.status}"

    @property
    def happened_at(self) -> float:
        resolved_at = self.alert.resolved_at
        return resolved_at if self.status == "resolved" and resolved_at else self.alert.opened_at

    def ago(self, moment: float) -> str:
        return f"{span(self.now - moment, with_seconds=False)} ago"


def one_line(text: str, limit: int) -> str:
    """Job text loses its line breaks and control codes, so it cannot pose as a line of ours."""
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text).strip()


def named(name: str, values: Mapping[str, str]) -> str:
    """A member of a sweep is known by its values: `sweep-3 LR=3e-4 SEED=2`."""
    return one_line(" ".join([name, *(f"{key}={value}" for key, value in values.items())]), 200)


def headline(message: Message) -> str:
    alert = message.alert
    label = "resolved" if message.status == "resolved" else alert.severity
    count = f" ({alert.job_count} jobs)" if alert.job_count > 1 else ""
    return f"[{message.deployment}] {label.upper()} {alert.kind}{count}: {alert.summary}"


def facts(message: Message) -> dict[str, str]:
    """What the person on call needs, by label, bounded whatever the number of jobs."""
    alert = message.alert
    jobs = (f"{_name(alert, job)} ({job})" if name else job for job, name in alert.jobs.items())
    found = {"Jobs": _listed(jobs, alert.job_count, LISTED_JOBS, ", ")}
    began = in_utc(alert.since).strftime("%Y-%m-%d %H:%M UTC")
    if message.status == "resolved":
        lasted = span(message.happened_at - alert.since, with_seconds=False)
        found["Lasted"] = f"{lasted}, from {began}"
    else:
        found["Since"] = f"{began} ({message.ago(alert.since)})"
        if alert.checkpoint_at is not None:
            oldest = " (the oldest among these jobs)" if alert.job_count > 1 else ""
            found["Last checkpoint"] = message.ago(alert.checkpoint_at) + oldest
        elif alert.jobs:
            found["Last checkpoint"] = "none"
        found["Next step"] = alert.help
        if len(alert.causes) > 1:
            causes = (
                f"{_listed((_name(alert, job) for job in c.jobs), c.job_count, 1, ' ')}: "
                f"{one_line(c.summary, 250)}"
                for c in alert.causes
            )
            found["Causes"] = _listed(causes, len(alert.causes), LISTED_CAUSES, "\n  ")
        answers = (f"{pool}: {one_line(text, 150)}" for pool, text in alert.answers.items())
        found["Pools tried"] = _listed(answers, len(alert.answers), LISTED_POOLS, "\n  ")
    return {label: text for label, text in found.items() if text}


def body(message: Message) -> str:
    return "\n".join(
        f"{label}:\n  {text}" if "\n" in text else f"{label}: {text}"
        for label, text in facts(message).items()
    )


def as_json(alert: Alert) -> dict[str, Any]:
    """The fields that webhooks and the API share."""
    given = alert.acknowledged
    return {
        "id": alert.id,
        "key": alert.key,
        "kind": alert.kind,
        "severity": alert.severity,
        "summary": alert.summary,
        "jobs": list(alert.jobs),
        "job_names": alert.jobs,
        "job_count": alert.job_count,
        "since": rfc3339(alert.since),
        "opened_at": rfc3339(alert.opened_at),
        "resolved_at": None if alert.resolved_at is None else rfc3339(alert.resolved_at),
        "answers": alert.answers,
        "checkpoint_at": None if alert.checkpoint_at is None else rfc3339(alert.checkpoint_at),
        "help": alert.help,
        "job_values": dict(alert.job_values),
        "causes": [
            {"summary": cause.summary, "job_count": cause.job_count, "jobs": list(cause.jobs)}
            for cause in alert.causes
        ],
        "acknowledged": given and {"by": given.by, "at": rfc3339(given.at)},
    }


def view(alert: Alert, about: str = "", jobs_listed: int | None = None) -> dict[str, Any]:
    """An alert as the API shows it. `about` is the job or group that the reader is looking at."""
    deliveries = [
        {
            "target": target,
            "firing": delivery.firing,
            "resolved": None if alert.resolved_at is None else delivery.resolved,
            "tries": delivery.tries,
            "error": delivery.error,
        }
        for target, delivery in alert.deliveries.items()
    ]
    jobs = list(islice(alert.jobs, jobs_listed))
    of_causes = [job for cause in alert.causes for job in cause.jobs if job in alert.jobs]
    return as_json(alert) | {
        "jobs": jobs,
        "job_names": {job: alert.jobs[job] for job in jobs + of_causes},
        "status": alert.status,
        "delivery": _delivery(alert),
        "deliveries": deliveries,
        "steps": [step._asdict() for step in runbook.steps(alert, about)],
    }


def _delivery(alert: Alert) -> Literal["sent", "waiting", "failed", "no_target"]:
    """The worst of its messages: a message that is not yet tried, or is queued, is not sent."""
    outcomes = {delivery.firing for delivery in alert.deliveries.values()}
    if alert.resolved_at is not None:
        outcomes |= {delivery.resolved for delivery in alert.deliveries.values()}
    if "failed" in outcomes:
        return "failed"
    return "waiting" if "pending" in outcomes else "sent" if outcomes else "no_target"


def _name(alert: Alert, job: str) -> str:
    return named(alert.jobs.get(job, job), alert.job_values.get(job, {}))


def _listed(items: Iterable[str], count: int, limit: int, separator: str) -> str:
    more = [f"and {count - limit} more"] if count > limit else []
    return separator.join([*islice(items, limit), *more])
