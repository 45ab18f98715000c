"""`alerts`, `alerts ack` and `alerts test`."""

from collections.abc import Iterator

import click

from supervisor.cli import output, wording
from supervisor.cli.connecting import connect
from supervisor.cli.errors import Failure
from supervisor.cli.options import json_option
from supervisor.cli.output import Cell, Styled
from supervisor.client import Alert

_JOBS_SHOWN = 5


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def alerts(context: click.Context, as_json: bool) -> None:
    """Show the open alerts, and the last few resolved."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"as_json": as_json}}
        return
    found = connect().alerts()
    if as_json:
        output.print_json(found)
        return
    firing = [alert for alert in found if alert.status == "firing"]
    for alert in sorted(firing, key=lambda alert: alert.acknowledged is not None):
        style = "bold" if alert.acknowledged else "bold red"
        headline = Styled(f"{alert.kind} ({alert.severity}): {alert.summary}", style)
        output.show(headline, output.Table(["", ""], list(_particulars(alert))), "")
    if not firing:
        output.show("No alert is open.")
    if resolved := [alert for alert in found if alert.status != "firing"]:
        output.table(["RESOLVED", "KIND", ">JOBS", "PAGE", "SUMMARY"], map(_row, resolved))


def _row(alert: Alert) -> list[Cell]:
    when, delivery = wording.ago(alert.resolved_at or alert.since), alert.delivery.replace("_", " ")
    return [when, alert.kind, str(alert.job_count), delivery, alert.summary]


def _particulars(alert: Alert) -> Iterator[tuple[Cell, Cell]]:
    yield "Id", alert.id
    yield "Since", wording.when(alert.since)
    if given := alert.acknowledged:
        yield "Acknowledged", f"by {given.by}, {wording.when(given.at)}"
    yield from _jobs(alert)
    for pool, answer in alert.answers.items():
        yield "Tried", f"{pool}: {answer}"
    if alert.checkpoint_at:
        yield "Checkpoint", wording.ago(alert.checkpoint_at)
    for delivery in alert.deliveries:
        state = "waiting" if delivery.firing == "pending" else delivery.firing
        error = f" ({delivery.error})" if delivery.error else ""
        yield "Page", f"{delivery.target}: {state}{error}"
    if not alert.deliveries:
        yield "Page", "no target takes it"
    for number, step in enumerate(alert.steps):
        yield "" if number else "Next", step.text
        if step.command:
            yield "", Styled(f"  {step.command}", "cyan")


def _jobs(alert: Alert) -> Iterator[tuple[Cell, Cell]]:
    """Under their causes, if they have several."""
    sets = [(cause.summary, cause.jobs, cause.job_count) for cause in alert.causes]
    for cause, jobs, count in sets if len(sets) > 1 else [("", alert.jobs, alert.job_count)]:
        if cause:
            yield "Cause", cause
        shown = jobs[:_JOBS_SHOWN]
        for job in shown:
            name = wording.named(alert.job_names.get(job, ""), alert.job_values.get(job, {}))
            yield "Job", f"{job}  {name}"
        if count > len(shown):
            yield "", f"and {count - len(shown):,} more"


@alerts.command("ack")
@click.argument("alert", metavar="ID")
@json_option
def acknowledge(alert: str, as_json: bool) -> None:
    """Say that you have seen an alert, which stops its reminders."""
    found = connect().acknowledge(alert)
    if as_json:
        output.print_json(found)
    elif given := found.acknowledged:
        output.show(f"{found.kind} was acknowledged by {given.by} at {wording.clock(given.at)}.")


@alerts.command("test")
@json_option
def send_test(as_json: bool) -> None:
    """Send a test alert to every target."""
    trials = connect().test_alerts()
    if as_json:
        output.print_json(trials)
    elif trials:
        rows: list[list[Cell]] = [
            [trial.target, wording.coloured("ok" if trial.ok else "failed"), trial.detail]
            for trial in trials
        ]
        output.table(["TARGET", "RESULT", "DETAIL"], rows)
    if not trials:
        raise Failure("nobody would be paged; add a target under `alerts` in the configuration")
    if failed := [trial.target for trial in trials if not trial.ok]:
        raise Failure(f"not delivered to {', '.join(failed)}; check `alerts` in the configuration")
