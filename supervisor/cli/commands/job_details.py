"""One job or one group, as `status JOB` shows it."""

from collections.abc import Iterator

from supervisor import reasons
from supervisor.cli import wording
from supervisor.cli.commands import job_lists
from supervisor.cli.output import Block, Cell, Styled, Table
from supervisor.client import Attempt, Client, Conflict, Job, NotFound, Startup
from supervisor.times import span

# On a terminal. A pipe gets everything.
_ATTEMPTS_SHOWN = 15
_STARTUPS_SHOWN = 3

_STARTUP_STEPS = ("waiting", "boot", "fetch", "setup", "handover", "idle")


def details(client: Client, job: Job, brief: bool) -> list[Block]:
    blocks: list[Block] = [Table(["", ""], [*_facts(job), *_parents(client, job)])]
    if last_output := reasons.lines(job.reason)[1:]:
        blocks += ["", Table(["LAST OUTPUT"], [[line] for line in last_output])]
    if job.members and (members := job_lists.members(client, job, brief)):
        blocks += ["", *members]
    if job.refusals:
        blocks += ["", Table(["TRIED", "ANSWER"], list(job.refusals.items()))]
    if attempts := job.attempts[-_ATTEMPTS_SHOWN if brief else 0 :]:
        version = [">VERSION"] * (job.version > 1)
        columns = ["ATTEMPT", "POOL", "MARKET", ">LASTED", "FROM", *version, "END"]
        blocks += ["", Table(columns, [_attempt(each, bool(version)) for each in attempts])]
    if started := [_startup(each.number, each.startup) for each in attempts if each.startup]:
        steps = [f">{step.upper()}" for step in _STARTUP_STEPS]
        rows = started[-_STARTUPS_SHOWN if brief else 0 :]
        blocks += ["", Table(["START OF", *steps, "FETCHED SIDE BY SIDE"], rows)]
    return blocks


def _facts(job: Job) -> Iterator[tuple[Cell, Cell]]:
    facts: dict[str, Cell | None] = {
        "Service"
        if job.endpoint
        else "Group"
        if job.members
        else "Job": f"{job.id}  {wording.named(job.name, job.values)}",
        "Member of": job.group,
        "State": wording.coloured(job.state),
        "Reason": wording.reason(reasons.lines(job.reason)[0]),
        "Endpoint": None if job.ended else job.endpoint,
        "Replicas": _replicas(job),
        "Alerts": Styled(", ".join(job.alerts), "bold red") if job.alerts else None,
        "Owner": job.owner,
        "Labels": wording.pairs(job.labels),
        "Priority": str(job.priority) if job.priority else None,
        "Version": f"{job.version}, of its code and settings" if job.version > 1 else None,
        "Submitted": wording.when(job.submitted_at),
        "Ended": f"after {wording.between(job.submitted_at, job.ended_at)}" if job.ended else None,
        "Progress": _progress(job),
        "Metrics": wording.metrics(job.metrics),
        "Ranked by": _ranking(job),
        "Deadline": _deadline(job),
        "Checkpoint": _checkpoint(job),
        "Machines": _machines(job),
        "Cost": wording.dollars(job.cost) + _budget(job),
        "Data": "removed" if job.removed else None,
    }
    return ((Styled(label, "bold"), value) for label, value in facts.items() if value)


def _parents(client: Client, job: Job) -> Iterator[tuple[Cell, Cell]]:
    for number, parent in enumerate(job.after):
        try:
            found = client.status(parent)
            about = f"{wording.named(found.name, found.values)}, {found.state}"
        except (NotFound, Conflict):
            about = "not on record, or not readable"
        yield Styled("" if number else "After", "bold"), f"{parent}  {about}"


def _replicas(job: Job) -> str | None:
    if not (service := job.service) or service.min == service.max:
        return None
    return f"from {service.min} to {service.max}, by the load"


def _progress(job: Job) -> Cell | None:
    share = None if job.progress is None else f"{job.progress:.0%}"
    if not job.outran_estimate:
        return share
    outran = "it has outrun its estimate (policy.work), and its finish is unknown"
    return Styled(f"{share}; {outran}" if share else outran, "yellow")


def _ranking(job: Job) -> str | None:
    if not (job.rank_by and job.members):
        return None
    return f"{job.rank_by.metric}, {'lowest' if job.rank_by.goal == 'min' else 'highest'} first"


def _checkpoint(job: Job) -> str | None:
    if not (newest := job.checkpoint):
        return None
    return f"{newest.name}, {wording.size(newest.size_bytes)}, {wording.ago(newest.committed_at)}"


def _budget(job: Job) -> str:
    if not job.budget:
        return ""
    if job.group is None:
        return f" of a budget of {wording.dollars(job.budget)}"
    return (
        f"; its group has spent {wording.dollars(job.budget_spent)} of a budget of "
        f"{wording.dollars(job.budget)}"
    )


def _machines(job: Job) -> str:
    if not job.machine_count:
        return "none"
    price = f"at {wording.dollars(job.hourly_cost)} an hour"
    if job.machines_kept_until:
        until = wording.clock(job.machines_kept_until)
        return f"{job.machine_count}, {price}, kept for `ssh` until {until} or a `cancel`"
    if job.shutting_down == job.machine_count:
        return f"{job.machine_count} shutting down" + f", {price}" * bool(job.hourly_cost)
    if not job.hourly_cost and job.state != "running":
        return f"{job.machine_count} asked for"
    going = f", of which {job.shutting_down} shutting down" if job.shutting_down else ""
    return f"{job.machine_count}, {price}{going}"


def _deadline(job: Job) -> Cell | None:
    if job.deadline is None:
        return None
    due = wording.clock(job.deadline)
    if job.slack_s is not None and job.slack_s < 0:
        return Styled(f"{due}, {span(-job.slack_s)} behind", "bold red")
    if job.slack_s is None or job.outran_estimate:
        return due
    return f"{due}, {span(job.slack_s)} to spare"


def _startup(number: int, times: Startup) -> list[Cell]:
    slowest_first = sorted(times.fetches_s.items(), key=lambda fetch: -fetch[1])
    fetches = {name: f"{name} {span(took_s)}" for name, took_s in slowest_first}
    if "cache" in fetches:
        fetches["cache"] += f" ({wording.size(times.cache_bytes) if times.cache_bytes else 'none'})"
    return [
        f"attempt {number}",
        *(span(getattr(times, f"{step}_s")) for step in _STARTUP_STEPS),
        ", ".join(fetches.values()) or wording.NOTHING,
    ]


def _attempt(attempt: Attempt, with_version: bool) -> list[Cell]:
    nodes = f" x{attempt.nodes}" if attempt.nodes > 1 else ""
    return [
        str(attempt.number),
        attempt.pool + nodes,
        attempt.market,
        wording.between(attempt.started_at, attempt.ended_at),
        attempt.resumed_from or ("the start" if attempt.running_at else wording.NOTHING),
        *[str(attempt.version)] * with_version,
        wording.coloured(attempt.end or wording.NOTHING),
    ]
