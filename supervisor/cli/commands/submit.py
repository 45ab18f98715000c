"""`submit`: from a job file on this disk to a job that the daemon has recorded."""

from pathlib import Path
from typing import Any

import click

from supervisor.cli import output, wording
from supervisor.cli.connecting import connect
from supervisor.cli.errors import Failure
from supervisor.cli.options import file_argument, json_option, submit_options
from supervisor.client import OutcomeUnknown, Plan, Submission, Submitted

_POOLS_SHOWN = 20


@click.command()
@file_argument
@submit_options
@click.option("--dry-run", is_flag=True, help="Show the ranked pools and the launch request.")
@json_option
def submit(file: Path, dry_run: bool, as_json: bool, **choices: Any) -> None:
    """Submit a job, and print its id."""
    from supervisor.cli import interrupts

    with (
        output.Stages() as bars,
        connect().prepare(file, progress=bars.advance, **choices) as submission,
    ):
        if dry_run:
            bars.clear()
            _show_plan(submission.plan(), as_json)
            return
        submission.upload()
    with interrupts.held_back():
        submitted = record(submission)
        if as_json:
            output.print_json(submitted)
        else:
            output.write(submitted.id + "\n")


def record(submission: Submission) -> Submitted:
    from shlex import quote

    may_exist = (
        "The job may have been recorded. Give the same command with "
        f"`--key={quote(submission.key)}`, which cannot make a second one."
    )
    try:
        submitted = submission.send()
    except OutcomeUnknown as error:
        raise Failure(f"{error}\n{may_exist}") from error
    except KeyboardInterrupt:
        output.note(may_exist)
        raise
    if submitted.repeated and submission.has_own_key:
        output.note(f"This key already has a job, {submitted.id}, so no other was submitted.")
    for warning in submitted.warnings:
        output.note(f"Warning: {warning}")
    return submitted


def _show_plan(plan: Plan, as_json: bool) -> None:
    if as_json:
        output.print_json(plan)
        return
    output.table(
        ["POOL", "MARKET", ">PRICE/H", ">EXPECTED/H", "PRICED", ""],
        [
            [
                pool.pool,
                pool.market,
                wording.dollars(pool.price),
                wording.dollars(pool.expected_cost),
                wording.ago(pool.priced_at),
                "refused or evicted lately" if pool.demoted else "",
            ]
            for pool in plan.pools[:_POOLS_SHOWN]
        ],
    )
    if len(plan.pools) > _POOLS_SHOWN:
        output.show(f"and {len(plan.pools) - _POOLS_SHOWN} more, which --json lists")
    output.show(
        "EXPECTED is the cost of an hour of useful work on one node, evictions included.",
        "",
        f"The launch request for {plan.pools[0].pool}:",
    )
    output.print_json(plan.request)
    for warning in plan.warnings:
        output.note(f"Warning: {warning}")
    output.note(f"A dry run of {wording.count(plan.job_count, 'job')}: nothing was submitted.")
