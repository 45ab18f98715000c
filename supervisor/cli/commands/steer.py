"""`cancel`, `resume`, `update`, `evict` and `rm`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from supervisor.cli import output, wording
from supervisor.cli.commands.outcomes import outcome
from supervisor.cli.connecting import connect
from supervisor.cli.errors import BadInput, Failure
from supervisor.cli.options import DURATION, at_option, env_option, job_argument, json_option
from supervisor.client import Job, OutcomeUnknown, Progress

_MAX_BUDGET = 1e9
_MAX_NOTICE_S = 86400


def _report(job: Job, as_json: bool, sentence: str) -> None:
    for warning in job.warnings:
        output.note(f"Warning: {warning}")
    if as_json:
        output.print_json(job)
    else:
        output.show(sentence)


def _dollars(_ctx: click.Context, _param: click.Parameter, budget: float | None) -> float | None:
    if budget is not None and not 0 < budget <= _MAX_BUDGET:
        raise click.BadParameter("give dollars above 0, as in 500")
    return budget


def _duration(ctx: click.Context, param: click.Parameter, typed: str | None) -> str | None:
    """Checked here, and sent as typed."""
    if typed is not None:
        DURATION.convert(typed, param, ctx)
    return typed


def _deadline(ctx: click.Context, param: click.Parameter, typed: str | None) -> str | None:
    """A date is left to the daemon, which reads it as a job file's."""
    return typed if typed and typed[:4].isdigit() and "-" in typed else _duration(ctx, param, typed)


def _wait(ctx: click.Context, param: click.Parameter, typed: str | None) -> str | None:
    return typed if typed == "never" else _duration(ctx, param, typed)


_optional_file_argument = click.argument(
    "file", required=False, type=click.Path(path_type=Path, readable=False)
)
_budget_option: Callable[[Callable[..., None]], Callable[..., None]] = click.option(
    "--budget",
    type=float,
    metavar="DOLLARS",
    callback=_dollars,
    help="A new budget, for all attempts.",
)


@contextmanager
def _changing() -> Iterator[Progress]:
    try:
        with output.Stages() as bars:
            yield bars.advance
    except OutcomeUnknown as error:
        raise Failure(
            f"{error}\nThe change may have been made: look in `supervisorctl status` first"
        ) from error


@click.command()
@job_argument
@json_option
def cancel(job: str, as_json: bool) -> None:
    """Stop a job and remove its machines.

    Its checkpoints are kept, so `resume` can continue it.
    """
    client = connect()
    found = client.find(job)
    final = client.cancel(found.id)
    if final.machine_count and not as_json:
        output.note(f"{wording.count(final.machine_count, 'machine')} shutting down")
    if final.machine_count or not final.ended:
        final = client.wait(found.id)
    # It may have ended by itself between the look and the cancel.
    cancelled = final.members.get("cancelled") if final.members else final.state == "cancelled"
    already = "It had already ended: " if found.ended or not cancelled else ""
    _report(final, as_json, already + outcome(final))


@click.command()
@job_argument
@_optional_file_argument
@env_option
@at_option
@_budget_option
@json_option
def resume(
    job: str,
    file: Path | None,
    envs: dict[str, str],
    at: str | None,
    budget: float | None,
    as_json: bool,
) -> None:
    """Continue an ended job from its last checkpoint.

    With FILE, it runs that job file's code and settings, under the same id and history. Without,
    it runs the code that it ran before. Of a group, continues the members that did not succeed.
    """
    with _changing() as progress:
        resumed = connect().resume(job, file, env=envs, at=at, budget=budget, progress=progress)
    start = at or (resumed.checkpoint and resumed.checkpoint.name)
    origin = f" from {start}" if start else ""
    version = f", as version {resumed.version}" if (file or envs) and not resumed.members else ""
    who = wording.named(resumed.id, resumed.values)
    _report(resumed, as_json, f"Resumed {who}{origin}{version}: {wording.reason(resumed.reason)}")


@click.command()
@job_argument
@_optional_file_argument
@env_option
@click.option(
    "--deadline", metavar="D", callback=_deadline, help="A duration from now, or a date and time."
)
@click.option("--work", metavar="D", callback=_duration, help="How long the whole job runs.")
@_budget_option
@click.option(
    "--on-demand-after", metavar="D", callback=_wait, help="How long to wait for spot, or never."
)
@click.option("--priority", type=int, metavar="N", help="Higher goes first.")
@json_option
def update(job: str, file: Path | None, envs: dict[str, str], as_json: bool, **policy: Any) -> None:
    """Change a live job's policy, or give it new code.

    With FILE, the job takes that job file's code and settings at its next checkpoint, and a
    service replaces its replicas a few at a time. The other options take effect at once, and are
    checked as at a submit.
    """
    with _changing() as progress:
        updated = connect().update(job, file, env=envs, progress=progress, **policy)
    changes = [_change(updated, key, value) for key, value in policy.items() if value is not None]
    if file and updated.endpoint:
        changes = ["old replicas go as new ones become ready, which `status` shows"]
    elif file and updated.members:
        changes = ["each live member takes the new code at its next checkpoint"]
    elif file:
        start = "its next checkpoint" if updated.state == "running" else "its next attempt"
        changes = [f"it runs version {updated.version} from {start}"]
    who = wording.named(updated.id, updated.values)
    _report(updated, as_json, f"Updated {who}: {', '.join(changes)}.")


def _change(job: Job, key: str, value: Any) -> str:
    if key == "deadline" and job.deadline:
        value = wording.clock(job.deadline)
    return f"{key.replace('_', '-')} {wording.dollars(value) if key == 'budget' else value}"


@click.command()
@job_argument
@click.option(
    "--notice", "notice_s", type=DURATION, help="0s kills without warning. Default: the pool's."
)
@click.option(
    "--node", type=click.IntRange(0, 100_000), default=0, metavar="N", help="Its rank. Default: 0."
)
@json_option
def evict(job: str, notice_s: float | None, node: int, as_json: bool) -> None:
    """A drill: take a job's machine away, as the cloud would."""
    if notice_s is not None and notice_s > _MAX_NOTICE_S:
        raise click.BadParameter("give at most 1d", param_hint="--notice")
    evicted = connect().evict(job, notice_s=notice_s, node=node)
    what = "a ready replica" if evicted.endpoint else f"node {node}"
    how = "without warning" if notice_s == 0 else "with notice"
    who = wording.named(evicted.id, evicted.values)
    _report(evicted, as_json, f"Evicting {what} of {who}, {how}.")


@click.command()
@job_argument
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@json_option
def rm(job: str, yes: bool, as_json: bool) -> None:
    """Delete an ended job's checkpoints, logs and outputs."""
    client = connect()
    found = client.find(job)
    if not found.ended:
        raise Failure(f"{found.id} has not ended; cancel it first")
    if not yes:
        _confirm(found)
    sentence = f"Removed the checkpoints, logs and outputs of {found.id}."
    _report(client.remove(found.id), as_json, sentence)


def _confirm(job: Job) -> None:
    members = f", {wording.count(sum(job.members.values()), 'job')}" if job.members else ""
    what = output.as_text(f"{job.id} ({wording.named(job.name, job.values)}{members})")
    click.echo(f"Delete the checkpoints, logs and outputs of {what}? [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline()
    if not answer:
        click.echo(err=True)
        raise BadInput("there was no answer, so nothing was deleted; pass --yes")
    if answer.strip().lower() not in ("y", "yes"):
        raise Failure("nothing was deleted")
