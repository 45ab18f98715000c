"""`events`, `logs` and `wait`."""

from collections.abc import Iterable

import click

from supervisor.cli import output, wording
from supervisor.cli.commands.outcomes import conclude
from supervisor.cli.connecting import connect
from supervisor.cli.options import (
    DURATION,
    follow_option,
    job_argument,
    json_option,
    optional_job_argument,
)
from supervisor.client import Event, Record, WaitTimeout

_KIND_WIDTH = 13


@click.command()
@optional_job_argument
@follow_option
@json_option
def events(job: str | None, follow: bool, as_json: bool) -> None:
    """Show a job's history, or the latest of all jobs.

    With a JOB, --follow ends when the job does.
    """
    found = connect().events(job, follow=follow)
    if as_json:
        _print_json(found, follow)
        return
    rows = (_event_row(event, with_job=job is None or bool(event.member)) for event in found)
    for batch in ([row] for row in rows) if follow else [list(rows)]:
        if batch:
            output.table([""] * len(batch[0]), batch)


def _event_row(event: Event, *, with_job: bool) -> list[output.Cell]:
    kind = wording.coloured(event.kind)
    who = wording.named(event.job, event.member.values if event.member else event.values)
    return [
        output.Styled(wording.clock(event.at), "dim"),
        *([who] if with_job else []),
        kind._replace(text=kind.text.ljust(_KIND_WIDTH)),
        wording.reason(event.message),
    ]


def _print_json(items: Iterable[Record], follow: bool) -> None:
    """A list; or when following, an object a line."""
    if not follow:
        output.print_json(list(items))
        return
    for item in items:
        output.print_json(item, one_line=True)


@click.command()
@job_argument
@follow_option
@click.option("--attempt", type=click.IntRange(1, 10**9), metavar="N", help="Only this attempt.")
@click.option(
    "--tail", type=click.IntRange(0, 10**9), metavar="N", help="Start at the last N lines."
)
@json_option
def logs(job: str, follow: bool, attempt: int | None, tail: int | None, as_json: bool) -> None:
    """Print the output of setup and of every attempt.

    --follow ends when the job does, or the attempt. Of a group, --tail gives each member's last
    lines.
    """
    from supervisor.cli.commands.log_printer import LogPrinter

    client = connect().patient() if follow else connect()
    found = client.status(job)
    parts = client.logs(found.id, attempt=attempt, tail=tail, follow=follow)
    if as_json:
        _print_json(parts, follow)
        return
    printer = LogPrinter()
    for part in parts:
        printer.print(part)
    printer.end_line()
    if found.removed:
        output.note(f"The logs of {found.id} were removed.")
    elif not (follow or found.attempts or found.members):
        why = wording.reason(found.reason)
        output.note(f"{found.id} has had no attempt. It is {found.state}: {why}")


@click.command()
@job_argument
@click.option("--timeout", "timeout_s", type=DURATION, help="Give up after this long, as in 2h.")
@json_option
def wait(job: str, timeout_s: float | None, as_json: bool) -> None:
    """Wait for a job to end. Exits 0 only for success."""
    try:
        final = connect().wait(job, timeout_s=timeout_s)
    except KeyboardInterrupt:
        from shlex import quote

        output.note(
            f"Stopped waiting. The job goes on; `supervisorctl cancel {quote(job)}` ends it."
        )
        raise
    except WaitTimeout as timeout:
        if as_json:
            output.print_json(timeout.job)
        raise
    if as_json:
        output.print_json(final)
    conclude(final)
