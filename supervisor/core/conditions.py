"""What the core has to tell a person. It raises each condition for as long as it holds."""

from typing import Literal

from msgspec import Struct

Severity = Literal["critical", "warning"]

Kind = Literal[
    "no_capacity",
    "job_failed",
    "checkpoint_stale",
    "uploads_failing",
    "step_went_backwards",
    "restore_failed",
    "deadline_at_risk",
    "budget_exhausted",
    "terminate_failing",
    "unknown_instance",
    "bucket_unreachable",
    "cloud_unreachable",
    "decision_failing",
    "unreadable_record",
    "old_daemon",
    "replicas_short",
    "update_failed",
    "unrecognised_checkpoints",
    "checkpoint_too_slow",
    "price_high",
    "budget_warning",
]

STOPPED: tuple[Kind, ...] = ("job_failed", "restore_failed", "budget_exhausted")

Finding = tuple[Kind, str, str]  # kind, summary, the command that helps

SEVERITY: dict[Kind, Severity] = {
    "no_capacity": "critical",
    "job_failed": "critical",
    "checkpoint_stale": "critical",
    "uploads_failing": "critical",
    "step_went_backwards": "critical",
    "restore_failed": "critical",
    "deadline_at_risk": "critical",
    "budget_exhausted": "critical",
    "terminate_failing": "critical",
    "unknown_instance": "critical",
    "bucket_unreachable": "critical",
    "cloud_unreachable": "critical",
    "decision_failing": "critical",
    "unreadable_record": "critical",
    "old_daemon": "critical",
    "replicas_short": "critical",
    "update_failed": "warning",
    "unrecognised_checkpoints": "warning",
    "checkpoint_too_slow": "warning",
    "price_high": "warning",
    "budget_warning": "warning",
}


class Condition(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Conditions with the same key are one incident, however many jobs they cover."""

    kind: Kind
    key: str
    subject: str  # a job's id, or "" for the deployment's own
    name: str = ""  # the job's name
    values: dict[str, str] = {}  # a member's, of the swept variables; added for the pager
    since: float
    summary: str
    answers: dict[str, str] = {}  # pool -> its last answer
    checkpoint_at: float | None = None
    help: str = ""  # the command that helps
