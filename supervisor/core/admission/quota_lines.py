"""Who may ask a cloud whose quota has been refusing launches.

The cloud keeps the quota, so all that is decided here is the order.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from supervisor.core.machines.pools import SCOPES, UNKNOWN, PoolStats, scope_key
from supervisor.core.state import Instance, Job

MOST_AT_ONCE = 200


class Turn(NamedTuple):
    quotas: tuple[str, ...] = ()
    why: str = ""  # set while other jobs use the quota, so that waiting will help


def turns(
    line: list[Job], everyone: list[Job], pool_stats: Mapping[str, PoolStats]
) -> Mapping[str, Turn]:
    """`line` is the jobs that may run, in order."""
    lines = defaultdict(list)
    for job in line:
        for key in job.quota_waits:
            lines[key].append(job)
    machines = _machines_by_scope(everyone) if lines else {}
    found: dict[str, Turn] = {}
    for key, waiting in sorted(lines.items()):
        waiting_ids = {job.id for job in waiting}
        others = [instance for job, instance in machines.get(key, []) if job not in waiting_ids]
        why = f"held by the cloud's quota for {key}, which other jobs are using; it is next"
        for job in _first(key, waiting, others, pool_stats.get(key, UNKNOWN)):
            turn, wait = found.get(job.id, Turn()), job.quota_waits[key]
            helps = others and wait.able and not wait.too_large
            found[job.id] = Turn((*turn.quotas, key), turn.why or (why if helps else ""))
    return found


def _first(key: str, waiting: list[Job], others: list[Instance], stats: PoolStats) -> Iterator[Job]:
    # One at a time keeps the order exactly, but a quota that was raised would take hours to fill.
    launched = sum((i.launched_at or 0) > (stats.refused_at or 0) for i in others)
    places = min(max(launched // 2, 1), MOST_AT_ONCE)
    ahead: Job | None = None
    too_large = math.inf
    for job in waiting:
        wait = job.quota_waits[key]
        if not places or (ahead and _class(job) != _class(ahead)):
            return
        if wait.size < too_large:
            yield job
            if wait.too_large:
                too_large = wait.size
            elif wait.able:
                places, ahead = places - 1, job


def _class(job: Job) -> tuple[bool, int]:
    """Jobs that ask at once race each other, which only equals may."""
    return job.has_started, job.spec.priority


def _machines_by_scope(jobs: list[Job]) -> dict[str, list[tuple[str, Instance]]]:
    found = defaultdict(list)
    for job in jobs:
        for instance in job.instances:
            for scope in SCOPES if instance.exists else ():
                found[scope_key(instance.offer, instance.market, scope)].append((job.id, instance))
    return found
