"""Several jobs, as `status` shows them: a row each, or totals by owner or label."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from supervisor.cli import wording
from supervisor.cli.output import Block, Cell, Styled, Table
from supervisor.client import Client, Job, Json

# On a terminal. A pipe and --json get everything.
_UNFINISHED_SHOWN = 40
_ENDED_SHOWN = 10
_RANKED_SHOWN = _UNFINISHED_SHOWN + _ENDED_SHOWN
_WIDEST_PAIRS = 40

_METRICS_LISTED = 3
_MORE = Styled("There are more: add `| less` for all.", "dim")


def fetch(client: Client, brief: bool, **which: Any) -> list[Job]:
    """If `brief`, one more than is shown, to know whether there are more."""
    if not brief:
        return client.jobs(**which)
    unfinished = client.jobs(state=wording.UNFINISHED, limit=_UNFINISHED_SHOWN + 1, **which)
    return unfinished + client.jobs(state=wording.ENDED, limit=_ENDED_SHOWN + 1, **which)


def listing(jobs: list[Job], brief: bool, *, of_one_group: bool = False) -> list[Block]:
    shown = jobs
    if brief:
        shown = [job for job in jobs if not job.ended][:_UNFINISHED_SHOWN]
        shown += [job for job in jobs if job.ended][:_ENDED_SHOWN]
    return [_table(shown, brief, of_one_group), *[_MORE] * (len(shown) < len(jobs))]


def members(client: Client, group: Job, brief: bool) -> list[Block]:
    if not group.rank_by:
        jobs = fetch(client, brief, group=group.id)
        return listing(jobs, brief, of_one_group=True) if jobs else []
    jobs = client.jobs(group=group.id, ranked=True, limit=_RANKED_SHOWN + 1 if brief else None)
    shown = jobs[:_RANKED_SHOWN] if brief else jobs
    more = [_MORE] * (len(shown) < len(jobs))
    return [_table(shown, brief, of_one_group=True), *more] if jobs else []


def _table(jobs: list[Job], brief: bool, of_one_group: bool) -> Table:
    """A column that would be empty is left out."""

    def pairs(text: str) -> str:
        return f"{text[: _WIDEST_PAIRS - 3]}..." if brief and len(text) > _WIDEST_PAIRS else text

    columns: dict[str, Callable[[Job], Cell]] = {
        "ID": lambda job: job.id,
        "NAME": lambda job: job.name,
        "STATE": lambda job: wording.coloured(job.state),
        ">AGE": lambda job: wording.between(job.submitted_at, None),
        ">COST": lambda job: wording.dollars(job.cost),
    }
    if not of_one_group and any(job.owner != "admin" for job in jobs):
        columns["OWNER"] = lambda job: job.owner
    if not of_one_group and any(job.labels for job in jobs):
        columns["LABELS"] = lambda job: pairs(wording.pairs(job.labels)) or wording.NOTHING
    if any(job.values for job in jobs):  # never cut, since they are what tells members apart
        columns["VALUES"] = lambda job: wording.pairs(job.values) or wording.NOTHING
    if any(job.metrics for job in jobs):
        columns["METRICS"] = lambda job: pairs(_first_metrics(job)) or wording.NOTHING
    columns["REASON"] = _reason
    return Table(list(columns), [[cell(job) for cell in columns.values()] for job in jobs])


def _first_metrics(job: Job) -> str:
    ranking = job.rank_by and job.rank_by.metric
    names = sorted(job.metrics, key=lambda name: name != ranking)[:_METRICS_LISTED]
    return wording.metrics({name: job.metrics[name] for name in names})


def _reason(job: Job) -> str:
    reason = wording.reason(job.reason)
    if not (job.ended and job.machine_count):
        return reason
    fate = "kept" if job.machines_kept_until else "shutting down"
    return f"{reason}; {wording.count(job.machine_count, 'machine')} {fate}"


def by_state(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {state}" for state, number in counts.items()) or "no jobs"


class Totals(NamedTuple):
    by: str  # "owner" or "label:KEY"
    rows: list[Json]

    @classmethod
    def of(cls, jobs: list[Job], by: str) -> Self:
        shares: dict[str | None, list[Job]] = {}
        for job in jobs:
            name = job.owner if by == "owner" else job.labels.get(by.removeprefix("label:"))
            shares.setdefault(name, []).append(job)
        rows = [
            {
                "name": name,
                "jobs": dict(sorted(Counter(job.state for job in share).items())),
                "machine_count": sum(job.machine_count for job in share),
                "hourly_cost": sum(job.hourly_cost for job in share),
            }
            for name, share in sorted(shares.items(), key=lambda p: (p[0] is None, p[0]))
        ]
        return cls(by, rows)

    def table(self) -> Table:
        rows = [
            [
                wording.NOTHING if row["name"] is None else row["name"],
                f"{row['machine_count']:,}",
                wording.dollars(row["hourly_cost"]),
                by_state(row["jobs"]),
            ]
            for row in self.rows
        ]
        return Table([wording.heading(self.by), ">MACHINES", ">COST/H", "JOBS"], rows)
