"""Who may ask a cloud whose quota has been refusing launches.

The cloud keeps the quota, so all that is decided here is the order.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from supervisor.core.machines.pools import SCOPES, UNKNOWN, PoolStats, scope_key
from supervisor.core.state import Instance, Job

MOST_AT_ONCE = 200
HOPELESS_AFTER = 3  # refusals in a row with no machine of ours in the way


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
            if not job.has_started:  # such a job needs no permit
                turn = found.get(job.id, Turn())
                helps = others and job.quota_waits[key].able
                found[job.id] = Turn((*turn.quotas, key), turn.why or (why if helps else ""))
    return found


def _first(key: str, waiting: list[Job], others: list[Instance], stats: PoolStats) -> Iterator[Job]:
    # One at a time keeps the order exactly, but a quota that was raised would take hours to fill.
    launched = sum((i.launched_at or 0) > (stats.refused_at or 0) for i in others)
    places = min(max(launched // 2, 1), MOST_AT_ONCE)
    # The first may be larger than the whole quota, and must not stop the smaller ones for good.
    hopeless = not others and stats.refusals_in_a_row >= HOPELESS_AFTER
    ahead: Job | None = None
    for job in waiting:
        wait = job.quota_waits[key]
        is_equal = ahead is None or _class(job) == _class(ahead)
        if places > 0 and is_equal:
            yield job
            if wait.able:
                places, ahead = places - 1, job
        elif not hopeless:
            return
        elif ahead and wait.size < ahead.quota_waits[key].size:
            yield job
            ahead = job if wait.able else ahead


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
