"""`after`: whether the jobs and groups that a job waits for have succeeded."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from supervisor.core.state import Job

NAMED = 3  # parents, in a reason


class Parent(NamedTuple):
    """A job, or a group with those of its members that can be read."""

    name: str
    jobs: list[Job]
    size: int = 1


def to_check(job: Job) -> bool:
    """A parent that is resumed holds back only the jobs that have not launched yet."""
    return bool(job.spec.after) and job.outcome is None and (job.awaits_parents or not job.begun)


def holds(jobs: Iterable[Job], parents: Mapping[str, Parent]) -> dict[str, str]:
    """Why each of the jobs must wait, for those that must. A reason changes rarely, since each
    change is a write for every member of a waiting group."""
    troubles = {name: _trouble(name, parent) for name, parent in parents.items()}
    reasons: dict[tuple[str, ...], str] = {}
    held = {}
    for job in filter(to_check, jobs):
        after = job.spec.after
        if after not in reasons:
            reasons[after] = _reason([troubles[name] for name in after])
        if reasons[after]:
            held[job.id] = reasons[after]
    return held


def _trouble(parent_id: str, parent: Parent) -> tuple[bool, str] | None:
    """Whether it will end by itself, and the words for it. None once the parent has succeeded."""
    outcomes = Counter(job.outcome for job in parent.jobs)
    if outcomes["succeeded"] == parent.size:
        return None
    if not parent.jobs:
        return False, f"{parent_id}, whose record is missing or cannot be read"
    named = f"{parent.name} ({parent_id})"
    which = "which" if parent.jobs[0].id == parent_id else "a member of which"
    if any(job.removed and job.outcome != "succeeded" for job in parent.jobs):
        return False, f"{named}, {which} was removed without succeeding: cancel or update this job"
    if outcomes["failed"] or outcomes["cancelled"]:
        ended = "failed" if outcomes["failed"] else "was cancelled"
        return False, f"{named}, {which} {ended}: `supervisorctl resume {parent_id}`"
    return True, f"{named} to succeed"


def _reason(troubles: list[tuple[bool, str] | None]) -> str:
    words = [text for _, text in sorted(filter(None, troubles))]
    if len(words) > NAMED:
        words[NAMED:] = ["others"]
    return f"waiting for {'; and for '.join(words)}" if words else ""
