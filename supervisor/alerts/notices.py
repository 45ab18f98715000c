"""A notice tells that a job or a group has ended. It is information, and never a page."""

import hashlib
from typing import Any, Literal

from msgspec import Struct

from supervisor.alerts.wording import named, one_line
from supervisor.times import rfc3339, span


class Notice(Struct, frozen=True, kw_only=True):
    job: str  # or group
    name: str
    owner: str
    state: Literal["succeeded", "failed"]
    reason: str
    cost: float
    submitted_at: float
    ended_at: float
    labels: dict[str, str] = {}
    metrics: dict[str, float | None] = {}  # None is not a number
    members: dict[str, int] | None = None  # a group's, by state

    @property
    def id(self) -> str:
        return notice_id(self.job, self.ended_at)

    @property
    def message_id(self) -> str:
        return f"msg_{self.id}_{self.state}"


def notice_id(job: str, ended_at: float) -> str:
    """The same for every daemon, and another after a resume."""
    return hashlib.sha256(f"{job}/{ended_at:.6f}".encode()).hexdigest()[:20]


def as_json(notice: Notice) -> dict[str, Any]:
    return {
        "id": notice.job,
        "name": notice.name,
        "owner": notice.owner,
        "state": notice.state,
        "reason": notice.reason,
        "cost": notice.cost,
        "labels": notice.labels,
        "metrics": notice.metrics,
        "members": notice.members,
        "submitted_at": rfc3339(notice.submitted_at),
        "ended_at": rfc3339(notice.ended_at),
    }


def text(notice: Notice, deployment: str) -> str:
    took = span(notice.ended_at - notice.submitted_at, with_seconds=False)
    lines = [
        f"[{deployment}] {one_line(notice.name, 100)} ({notice.job}) {notice.state} after {took}, "
        f"for ${notice.cost:,.2f}",
        f"Owner: {one_line(notice.owner, 100)}",
    ]
    if notice.members or notice.state == "failed":
        lines.append(f"{'Members' if notice.members else 'Reason'}: {notice.reason}")
    if notice.metrics:
        latest = {name: "nan" if v is None else f"{v:.6g}" for name, v in notice.metrics.items()}
        lines.append(named("Metrics:", latest))
    command = "status" if notice.members else "logs" if notice.state == "failed" else "pull"
    return "\n".join([*lines, f"Next step: supervisorctl {command} {notice.job}"])
