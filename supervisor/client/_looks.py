"""Finding a job, and looking at it again until it is over."""

import time
from collections.abc import Iterator
from typing import Any

from supervisor.client._connection import Connection
from supervisor.client._errors import InvalidInput
from supervisor.client._job_records import Job

MACHINES_GO_S = 15
POLL_S = 1
_QUICK_POLL_S = 0.1


def find(connection: Connection, job: str, *, latest: bool) -> Job:
    from unicodedata import normalize

    if not isinstance(job, str):
        raise InvalidInput(f"name a job by its id or its name, not by a {type(job).__name__}")
    name = normalize("NFC", job)
    return Job(connection.get("/v1/find", job=name, latest="true" if latest else None))


def listed(connection: Connection, limit: int | None = None, **query: Any) -> list[Job]:
    return [Job(job) for job in connection.first_pages("/v1/jobs", limit, **query)[0]]


def until_over(
    connection: Connection, job: Job, machines_go_s: float = MACHINES_GO_S
) -> Iterator[Job]:
    """The job, again and again, until it has ended and its machines have had time to go."""
    pause_s, ended_at = _QUICK_POLL_S, None
    while True:
        yield job
        now = time.monotonic()
        ended_at = (ended_at or now) if job.ended else None
        going = job.shutting_down if job.machines_kept_until else job.machine_count
        if ended_at and (not going or now >= ended_at + machines_go_s):
            return
        if now >= connection.deadline:
            return
        time.sleep(min(pause_s, connection.deadline - now))
        before, job = job, Job(connection.get(f"/v1/jobs/{job.id}"))
        pause_s = min(pause_s * 1.2, POLL_S) if job.state == before.state else _QUICK_POLL_S


def settled(connection: Connection, job: Job, machines_go_s: float = MACHINES_GO_S) -> Job:
    for latest in until_over(connection, job, machines_go_s):
        job = latest
    return job


def for_ever() -> Iterator[None]:
    while True:
        yield
        time.sleep(POLL_S)


def while_it_can_print(connection: Connection, job: Job, attempt: int | None) -> Iterator[Job]:
    for latest in until_over(connection, job):
        yield latest
        if attempt and any(each.number > attempt for each in latest.attempts):
            return
