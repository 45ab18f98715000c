"""An alert, and the ledger that keeps all of them in the bucket.

The ledger is one object, so a thousand alerts at once cost one write, and a reader one read.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from supervisor.core.conditions import Severity
from workers.storage import protocol
from workers.storage.bucket import Bucket

PREFIX = "alerts/"
LEDGER_KEY = f"{PREFIX}ledger.json"
MAX_LEDGER_BYTES = 128 * 1024 * 1024

Status = Literal["firing", "resolved"]
Stage = Status | Literal["acknowledged"]  # what a message tells of
Outcome = Literal["pending", "failed", "sent"]


class Delivery(Struct, frozen=True, kw_only=True):
    """What has become of an alert's messages to one target."""

    firing: Outcome = "pending"
    resolved: Outcome = "pending"
    acknowledged: Outcome = "pending"  # owed only to a target that has the notion
    tries: int = 0  # failed tries of the message that is next
    error: str = ""


class Acknowledgement(Struct, frozen=True, kw_only=True):
    by: str
    at: float


class Cause(Struct, frozen=True, kw_only=True):
    """Why some of an alert's jobs have stopped."""

    summary: str
    job_count: int
    jobs: tuple[str, ...]  # the first few


class Alert(Struct, frozen=True, kw_only=True):
    """One incident. A key that comes back after it resolved is another alert."""

    id: str
    key: str
    kind: str
    severity: Severity
    summary: str
    since: float
    opened_at: float
    resolved_at: float | None = None
    jobs: dict[str, str] = {}  # id -> name; once resolved, every job that it ever covered
    recovered_jobs: dict[str, str] = {}  # left it while it stayed open
    job_count: int = 0  # history keeps the count, but only the first of the jobs
    answers: dict[str, str] = {}
    checkpoint_at: float | None = None  # the oldest of the jobs' last checkpoints
    help: str = ""
    deliveries: dict[str, Delivery] = {}  # by target name
    job_values: dict[str, dict[str, str]] = {}  # of the first members of sweeps, by id
    causes: tuple[Cause, ...] = ()  # the commonest first
    acknowledged: Acknowledgement | None = None

    @property
    def subject(self) -> str:
        """A job's or a group's id, or a place. Empty for an alert that all jobs share."""
        return self.key.partition("/")[2]

    @property
    def status(self) -> Status:
        return "firing" if self.resolved_at is None else "resolved"

    def owes(self, target: str) -> Status | None:
        """The next message that this target is waiting for."""
        delivery = self.deliveries.get(target)
        if delivery is None:
            return None
        if delivery.firing == "pending":
            return "firing"
        if delivery.resolved == "pending" and self.resolved_at is not None:
            return "resolved"
        return None


class Ledger(protocol.Record, frozen=True, kw_only=True):
    alerts: tuple[Alert, ...] = ()  # in the order they opened


def write_alerts(bucket: Bucket, alerts: Iterable[Alert]) -> None:
    bucket.put(LEDGER_KEY, protocol.encode(Ledger(alerts=tuple(alerts))))


def find_alert(bucket: Bucket, id: str) -> Alert | None:
    return next((alert for alert in read_alerts(bucket) if alert.id == id), None)


def read_alerts(bucket: Bucket) -> list[Alert]:
    """Open alerts, then recent history, each newest first. Raises BucketError or BadRecord."""
    data = bucket.get(LEDGER_KEY, MAX_LEDGER_BYTES)
    alerts = () if data is None else protocol.decode(data, Ledger).alerts
    return sorted(
        alerts, key=lambda a: (a.resolved_at is not None, -(a.resolved_at or a.opened_at))
    )
