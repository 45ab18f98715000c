"""`instances` and `pools`."""

import click

from supervisor.cli import output, wording
from supervisor.cli.connecting import connect
from supervisor.cli.options import json_option
from supervisor.cli.output import Cell, Styled
from supervisor.client import Pool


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
        notes = ["NOTE"] * any(machine.queued for machine in machines)
        output.table(
            ["ID", "JOB", "POOL", "MARKET", ">AGE", *values, *notes],
            [
                [m.id, m.job, m.pool, m.market, wording.between(m.launched_at, None)]
                + [wording.pairs(m.values)] * len(values)
                + [f"queued: {m.reason or 'no reason given'}" if m.queued else ""] * len(notes)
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
        has_flex = any(pool.flex_price is not None for pool in found)
        prices = [">SPOT/H", *[">FLEX/H"] * has_flex, ">ON-DEMAND/H"]
        columns = ["POOL", *prices, ">IN USE", ">EVICTIONS", "NOTE"]
        output.table(columns, (_pool(pool, has_flex) for pool in found))


def _pool(pool: Pool, has_flex: bool) -> list[Cell]:
    rate, capacity = pool.evictions_per_hour, pool.capacity
    return [
        pool.pool,
        wording.dollars(pool.spot_price),
        *[wording.dollars(pool.flex_price)] * has_flex,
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
