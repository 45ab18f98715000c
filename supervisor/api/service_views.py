"""What the API shows of a service, beyond what it shows of any group."""

from collections import Counter
from typing import Any

from supervisor.api import schemas
from supervisor.core.admission.members import is_ready, status_of
from supervisor.core.replica_state import ServiceStatus
from supervisor.core.state import Job, State


def of_service(jobs: list[Job], endpoint: str) -> dict[str, Any]:
    """Fields of a `JobView`."""
    ready, status = sum(map(is_ready, jobs)), status_of(jobs)
    fields: dict[str, Any] = {"endpoint": endpoint, "replicas_ready": ready, "progress": None}
    fields["after"] = list(jobs[0].spec.after)
    if status:
        fields["version"] = status.version
        fields["service"] = schemas.ServiceView(
            wanted=status.wanted,
            min=status.least,
            max=status.most,
            version=status.version,
            updating_to=status.next_version,
            update_failure=status.update_failure or None,
            short_since=status.short_since,
        )
    if live := [job for job in jobs if job.outcome is None]:
        reason = live[0].reason if live[0].awaits_parents else _reason(live, status)
        return fields | {"state": _state(live, status), "reason": reason, "gist": reason}
    last = max(jobs, key=lambda job: job.ended_at or 0)
    return fields | {"state": last.state, "reason": last.reason, "gist": last.reason}


def replica_state(member: Job) -> schemas.ReplicaState:
    if member.outcome or not member.admitted:
        return "stopping" if member.instances else "standing_by"
    if is_ready(member):
        return "ready" if any(machine.usable for machine in member.instances) else "under_notice"
    if member.state == "running":
        return "unready"
    return "asking" if member.state == "pending" else "starting"


def _state(jobs: list[Job], status: ServiceStatus | None) -> State:
    if any(map(is_ready, jobs)):
        return "running"
    if status and status.has_served:
        return "recovering"
    return "starting" if any(job.state != "pending" for job in jobs) else "pending"


def _reason(jobs: list[Job], status: ServiceStatus | None) -> str:
    if status is None:
        return "choosing where its replicas go"
    counts = Counter(_doing(job) for job in jobs if job.admitted and not is_ready(job))
    parts = [f"{sum(map(is_ready, jobs))} ready of {status.wanted} wanted"]
    parts += [f"{count} {doing}" for doing, count in sorted(counts.items())]
    if status.next_version:
        parts.append(f"updating to version {status.next_version}")
    if status.trouble:
        parts.append(f"the last to fail was {status.trouble}")
    return "; ".join(filter(None, [*parts, status.update_failure]))


def _doing(job: Job) -> str:
    if job.is_held:
        return "held by the limits or a quota"
    if job.state == "pending":
        return f"asking for {job.spec.market}"
    return "failing the probe" if job.state == "running" else "starting"
