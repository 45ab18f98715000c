"""`instances`, `pools` and `alerts`."""

from collections.abc import Iterator

import click

from supervisor.cli import output, wording
from supervisor.cli.connecting import connect
from supervisor.cli.errors import Failure
from supervisor.cli.options import json_option
from supervisor.cli.output import Cell, Styled
from supervisor.client import Alert, Pool

_JOBS_SHOWN = 5


@click.command()
@json_option
def instances(as_json: bool) -> None:
    """List the live machines, as the providers report them."""
    machines = connect().instances()
    if as_json:
        output.print_json(machines)
    elif not machines:
        output.show("No machines are running.")
    else:
        values = ["VALUES"] * any(machine.values for machine in machines)
        output.table(
            ["ID", "JOB", "POOL", "MARKET", ">AGE", *values],
            [
                [m.id, m.job, m.pool, m.market, wording.between(m.launched_at, None)]
                + [wording.pairs(m.values)] * len(values)
                for m in machines
            ],
        )


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def pools(context: click.Context, as_json: bool) -> None:
    """List pools, with prices and measured eviction rates.

    These are the local pools, those that fit an unfinished job, and those ever used.
    """
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"as_json": as_json}}
        return
    found = connect().pools()
    if as_json:
        output.print_json(found)
    elif not found:
        output.show("No pools yet. `supervisorctl submit --dry-run` shows those that fit a job.")
    else:
        columns = ["POOL", ">SPOT/H", ">ON-DEMAND/H", ">IN USE", ">EVICTIONS", "NOTE"]
        output.table(columns, map(_pool, found))


def _pool(pool: Pool) -> list[Cell]:
    rate, capacity = pool.evictions_per_hour, pool.capacity
    return [
        pool.pool,
        wording.dollars(pool.spot_price),
        wording.dollars(pool.on_demand_price),
        str(pool.instances) + ("" if capacity is None else f" of {capacity}"),
        str(pool.evictions) + ("" if rate is None else f" ({rate:,.2f}/h)"),
        _note(pool),
    ]


def _note(pool: Pool) -> Cell:
    """A flag is about now. A refusal may be long past, so it comes with its age."""
    flag = pool.flag and pool.flag.replace("_", " ")
    refusal = (
        f"refused {wording.ago(pool.refused_at)}: {pool.last_refusal}" if pool.refused_at else ""
    )
    text = "; ".join(filter(None, [pool.accelerators, flag, refusal]))
    return Styled(text, "yellow" if flag else "")


@pools.command("set")
@click.argument("pool")
@click.option(
    "--capacity",
    type=click.IntRange(0, 1_000_000),
    required=True,
    metavar="N",
    help="How many spot machines it holds.",
)
@json_option
def set_capacity(pool: str, capacity: int, as_json: bool) -> None:
    """Change a local pool's spot capacity, and evict the excess."""
    connect().set_capacity(pool, capacity)
    if as_json:
        output.print_json({"pool": pool, "capacity": capacity})
    else:
        output.show(f"{pool} now has room for {wording.count(capacity, 'spot machine')}.")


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
    for alert in firing:
        headline = Styled(f"{alert.kind} ({alert.severity}): {alert.summary}", "bold red")
        output.show(headline, output.Table(["", ""], list(_particulars(alert))), "")
    if not firing:
        output.show("No alert is open.")
    if resolved := [alert for alert in found if alert.status != "firing"]:
        rows = [
            [wording.ago(a.resolved_at or a.since), a.kind, str(a.job_count), a.summary]
            for a in resolved
        ]
        output.table(["RESOLVED", "KIND", ">JOBS", "SUMMARY"], rows)


def _particulars(alert: Alert) -> Iterator[tuple[Cell, Cell]]:
    yield "Since", wording.when(alert.since)
    shown = alert.jobs[:_JOBS_SHOWN]
    for job in shown:
        yield "Job", f"{job}  {alert.job_names.get(job, '')}"
    if alert.job_count > len(shown):
        yield "", f"and {alert.job_count - len(shown):,} more"
    for pool, answer in alert.answers.items():
        yield "Tried", f"{pool}: {answer}"
    if alert.checkpoint_at:
        yield "Checkpoint", wording.ago(alert.checkpoint_at)
    for delivery in alert.deliveries:
        error = f" ({delivery.error})" if delivery.error else ""
        yield "Page", f"{delivery.target}: {delivery.firing}{error}"
    if alert.help:
        yield "Next", alert.help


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
