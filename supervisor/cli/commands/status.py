"""`status`: what jobs are doing, why they wait and what happens next."""

import sys
import time
from collections.abc import Iterator
from typing import Any

import click

from supervisor.cli import output, wording
from supervisor.cli.commands import job_lists
from supervisor.cli.connecting import connect
from supervisor.cli.options import choice_options, json_option, optional_job_argument
from supervisor.cli.output import Block
from supervisor.client import Client, Job

_POLL_S = 1

# What is shown at one moment: a job, a list of jobs, or totals.
Look = Job | list[Job] | job_lists.Totals


@click.command()
@optional_job_argument
@choice_options
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date, until the job ends.")
@json_option
def status(job: str | None, by: str | None, watch: bool, as_json: bool, **whose: Any) -> None:
    """Show all jobs, or one in full."""
    whose = {key: value for key, value in whose.items() if value}
    if job is not None and (whose or by):
        raise click.UsageError("--owner, --label and --by choose among all jobs; leave out JOB")
    client = connect().patient() if watch else connect()
    brief = output.is_terminal(sys.stdout) and not as_json
    looks: Iterator[Look]
    if job is None:
        looks = _lists(client, whose, by, brief)
    else:
        looks = client.watch(job) if watch else iter([client.status(job)])
    if watch and brief:
        _watch_live(client, looks, whose)
    elif watch:
        _print_changes(client, looks, whose, as_json)
    elif as_json:
        output.print_json(_as_json(next(looks)))
    else:
        output.show(*_describe(client, next(looks), whose, brief))


def _lists(client: Client, whose: dict[str, Any], by: str | None, brief: bool) -> Iterator[Look]:
    while True:
        if by:
            yield job_lists.Totals.of(client.jobs(**whose), by)
        else:
            yield job_lists.fetch(client, brief, **whose)
        time.sleep(_POLL_S)


def _as_json(look: Look) -> object:
    return look.rows if isinstance(look, job_lists.Totals) else look


def _watch_live(client: Client, looks: Iterator[Look], whose: dict[str, Any]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(console=output.console(), auto_refresh=False) as live:
        for look in looks:
            text = output.render(_describe(client, look, whose, brief=True))
            live.update(Text.from_ansi(text.rstrip("\n")), refresh=True)


def _print_changes(
    client: Client, looks: Iterator[Look], whose: dict[str, Any], as_json: bool
) -> None:
    printed = None
    for look in looks:
        gist = _gist(look)
        if gist != printed and as_json:
            output.print_json(_as_json(look), one_line=True)
        elif gist != printed:
            output.show(*_describe(client, look, whose, brief=False), "")
        printed = gist


def _gist(look: Look) -> object:
    """What has to change for it to be printed again."""
    if isinstance(look, job_lists.Totals):
        return look.rows
    jobs = look if isinstance(look, list) else [look]
    return [(job.id, job.state, job.reason, job.machine_count) for job in jobs]


def _describe(client: Client, look: Look, whose: dict[str, Any], brief: bool) -> list[Block]:
    if isinstance(look, Job):
        from supervisor.cli.commands.job_details import details

        return details(client, look, brief)
    if not _as_json(look):
        return ["No jobs match." if whose else "No jobs. `supervisorctl submit` adds one."]
    if isinstance(look, job_lists.Totals):
        return [look.table()]
    blocks = job_lists.listing(look, brief)
    if whose:
        fleet = client.fleet(**whose)
        machines = wording.count(sum(fleet.machines.values()), "machine")
        blocks += [
            "",
            f"In all: {job_lists.by_state(fleet.jobs)}; {machines}, at "
            f"{wording.dollars(fleet.hourly_cost)} an hour; {wording.dollars(fleet.total.cost)} "
            "spent, removed jobs included.",
        ]
    return blocks
