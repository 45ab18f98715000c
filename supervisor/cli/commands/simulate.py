"""`simulate`: what a job would cost to finish on time, before anything is launched."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli import output, wording
from supervisor.cli.errors import BadInput, Failure
from supervisor.cli.options import DURATION, file_argument, json_option

if TYPE_CHECKING:
    from supervisor.files.job import JobFile
    from supervisor.sim.study import Summary
    from supervisor.sim.traces import Trace
    from supervisor.sim.world import World

POLICIES = ("default", "greedy", "uniform-progress", "omniscient")
MAX_CHECKPOINTS = 100_000
DRAWN_ROOM = 10  # times a run without evictions: what a drawn trace leaves for each run
POOL_TERMS = ("spot_price", "flex_price", "on_demand_price", "accelerator", "speed")
FLEX_SHARE = 0.55  # of the on-demand price, as for an A100 on Google Cloud

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _finite(_ctx: click.Context, _param: click.Parameter, value: Any) -> Any:
    values = value if isinstance(value, tuple) else [value or 0]
    if any(map(math.isnan, values)):
        raise click.BadParameter("should be a number")
    return value


def _number(flag: str, text: str, least: float, most: float, multiple: bool = True) -> Decorator:
    kind = click.FloatRange(least, most)
    return click.option(
        flag, type=kind, multiple=multiple, callback=_finite, metavar="N", help=text
    )


def _duration(flag: str, default: str, text: str) -> Decorator:
    name = flag.removeprefix("--").replace("-", "_") + "_s"
    return click.option(flag, name, type=DURATION, default=default, show_default=True, help=text)


@click.command()
@file_argument
@click.option(
    "--trace",
    "paths",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="A zone's spot availability. Repeat it for more zones.",
)
@_number("--eviction-rate", "Instead of traces: evictions an hour, for each node.", 0, 60, False)
@click.option("--history", metavar="POOL", help="Instead of traces: what the daemon measured here.")
@_duration("--drought", "15m", "The mean time without spot after an eviction, where not measured.")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    type=click.Choice((*POLICIES, "spothedge")),
    help="Repeatable. Default: all that apply in a table, and `default` with --json.",
)
@click.option("--starts", type=click.IntRange(1, 10_000), default=20, help="Runs. Default: 20.")
@_number("--spot-price", "Dollars an hour for a node. Default: 0.918, or the pool's.", 0, 1e6)
@_number("--flex-price", "Default: the pool's, or 55% of on-demand.", 0, 1e6)
@_number("--on-demand-price", "Default: 3.06, or the pool's.", 1e-6, 1e6)
@click.option(
    "--accelerator",
    multiple=True,
    metavar="NAME",
    help="What the trace offers. The job expects its resources.speed there.",
)
@_number("--speed", "How fast the job truly runs there. Default: as it expects, or 1.", 0.01, 100)
@click.option(
    "--progress", "reports_progress", is_flag=True, help="The job writes $SPOT_PROGRESS_FILE."
)
@_duration("--boot", "9m", "From launch to ready.")
@_duration("--restore", "1m", "At the start of every attempt.")
@_duration("--save", "1m", "A save on request, during which work pauses.")
@_duration("--checkpoint-every", "18m", "Of work, in the background. 0 loses none.")
@_duration("--notice", "2m", "Before an eviction.")
@_duration("--flex-wait", "30m", "How long a flex request is queued.")
@_duration("--flex-run", "7d", "The longest that a flex machine runs.")
@_duration("--changeover", "18m", "What the baselines pay at every launch.")
@_duration("--duration", "24h", "Of each run of a service.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.svg",
    help="Draw the first policy's first run.",
)
@json_option
def simulate(
    file: Path,
    paths: tuple[Path, ...],
    eviction_rate: float | None,
    history: str | None,
    drought_s: float,
    policies: tuple[str, ...],
    starts: int,
    plot: Path | None,
    as_json: bool,
    duration_s: float,
    **terms: Any,
) -> None:
    """Estimate a job's cost on spot, before launching it.

    Replays FILE's policy.work, deadline, limits and nodes against --trace, --eviction-rate or
    --history. Only --history needs a daemon. Give a price, --accelerator or --speed once for all
    traces, or once for each in their order. For a service it gives availability and cost.
    """
    from msgspec import structs, to_builtins

    from supervisor.files.job import load_job
    from supervisor.sim import study, traces
    from supervisor.sim.plot import timeline

    job = load_job(file)
    if job.service:
        from supervisor.cli.commands.simulate_service import simulate_service

        simulate_service(job, job.service)
        return
    source = click.get_current_context().get_parameter_source("duration_s")
    if "spothedge" in policies or source != click.core.ParameterSource.DEFAULT:
        raise BadInput(f"--duration and --policy spothedge are for a service, and {file} is a job")
    if [bool(paths), eviction_rate is not None, history is not None].count(True) != 1:
        raise BadInput("give one of --trace FILE, --eviction-rate N and --history POOL")
    pool = None if history is None else _pool(history)
    given = {name: terms.pop(name) for name in POOL_TERMS}
    for price in ("spot_price", "flex_price", "on_demand_price"):
        if not given[price] and pool and pool.get(price):
            given[price] = (pool[price],)
    world = _with_pools(_world(file, job, terms), given, len(paths) or 1)
    policies = _policies(world, tuple(dict.fromkeys(policies)), as_json)
    _check_fits(world, policies)

    # A job's limits can make it late, so a drawn trace goes on past the last deadline.
    steady_s = world.boot_s + world.restore_s + world.slowest_s
    room_s = max(DRAWN_ROOM * steady_s, world.deadline_s or 0)
    length_s = (world.deadline_s or room_s) * (starts - 1) + room_s
    if pool:
        zones = [_history(pool, drought_s, world.nodes, length_s)]
    elif eviction_rate is not None:
        zones = [traces.from_rate(eviction_rate, drought_s, world.nodes, length_s)]
    else:
        zones = [traces.read_trace(path) for path in paths]
    world = structs.replace(world, traces=zones)

    runs = _run(world, policies, study.starts(world, starts, None if paths else room_s))
    summaries = [study.summarise(world, policy, runs[policy]) for policy in policies]
    first = runs[policies[0]]
    if plot:
        plot.write_text(timeline(world, first[0], policies[0]), encoding="utf-8")
    if as_json:
        reply = {"summary": summaries[0], "others": summaries[1:], "runs": first}
        output.print_json(to_builtins(reply))
    else:
        _compare(world, summaries)


def _world(file: Path, job: "JobFile", terms: dict[str, Any]) -> "World":
    from datetime import UTC, datetime

    from supervisor.sim.world import World

    policy, deadline = job.policy, job.policy.deadline
    if policy.work is None:
        raise BadInput(
            f"{file} needs policy.work to be simulated; add it, as in policy: {{work: 48h}}"
        )
    if isinstance(deadline, datetime):
        deadline = deadline - datetime.now(UTC).replace(microsecond=0)
    if policy.market == "on-demand":
        output.note("The job asks for on-demand machines; this is what it would cost on spot.")
    if policy.start_window:
        output.note("policy.start_window is not used; every run starts at once.")
    fallback, flex_after = policy.on_demand_after, policy.flex_after
    return World(
        traces=[],
        work_s=policy.work.total_seconds(),
        deadline_s=None if deadline is None else deadline.total_seconds(),
        market="flex" if policy.market == "flex" else "spot",
        flex_after_s=None if flex_after is None else flex_after.total_seconds(),
        on_demand_after_s=None if fallback is None else fallback.total_seconds(),
        # A group's budget is for all its members, and a run is one of them.
        budget=policy.budget and policy.budget / job.member_count(),
        max_hourly_cost=job.resources.max_hourly_cost,
        speeds=job.resources.speeds(),
        min_nodes=job.num_nodes.min,
        nodes=job.num_nodes.max,
        **terms,
    )


def _with_pools(world: "World", given: dict[str, tuple[Any, ...]], traces: int) -> "World":
    from msgspec.structs import replace

    for name, values in given.items():
        if len(values) not in (0, 1, traces):
            raise BadInput(
                f"--{name.replace('_', '-')} is given {len(values)} times for "
                f"{wording.count(traces, 'trace')}; give it once, or once for each --trace"
            )
    if world.speeds and not given["accelerator"] and not given["speed"]:
        output.note("resources.speed is not used; say what each trace offers with --accelerator.")
    pools = []
    speeds: dict[str, float] = {}
    for index in range(traces):
        terms = {name: values[index % len(values)] for name, values in given.items() if values}
        if "accelerator" in terms:
            hardware, stated = _accelerator(world, terms["accelerator"])
        else:
            stated = terms.get("speed", 1)
            hardware = "" if stated == 1 else f"speed-{stated!r}:1"
        speeds |= {hardware: stated} if hardware else {}
        terms = {"speed": stated, **terms, "accelerator": hardware}
        pool = replace(world.pool(index), **terms)
        usual = FLEX_SHARE * pool.on_demand_price
        flex_price = terms.get("flex_price", usual) if world.uses_flex else None
        pools.append(replace(pool, flex_price=flex_price))
    if given["flex_price"] and not world.uses_flex:
        output.note("--flex-price is not used; set policy.market: flex, or policy.flex_after.")
    prices = {name: getattr(pools[0], name) for name in POOL_TERMS if name.endswith("_price")}
    world = replace(world, **prices)
    if set(pools) == {world.pool(0)}:
        return replace(world, speeds={})
    return replace(world, speeds=speeds, pools=tuple(pools))


def _accelerator(world: "World", typed: str) -> tuple[str, float]:
    """Its name with a count, and the speed that the job's file gives it."""
    from supervisor.core import speed
    from supervisor.core.spec import Spec

    match = re.fullmatch(r"([a-z0-9][a-z0-9._-]*)(?::([1-9][0-9]{0,3}))?", typed.lower())
    if not match:
        raise BadInput("--accelerator should be a name such as H100, or H100:8")
    counted = [name for name in world.speeds if name.startswith(f"{match[1]}:")]
    if not match[2] and len(counted) > 1:
        raise BadInput(f"the job has {' and '.join(counted)}; give --accelerator with its count")
    hardware = counted[0] if counted and not match[2] else f"{match[1]}:{match[2] or 1}"
    if world.speeds and hardware not in world.speeds and match[1] not in world.speeds:
        output.note(f"resources.speed does not name {typed}, so the job expects speed 1 there.")
    return hardware, speed.stated(Spec(speeds=world.speeds), hardware)


def _policies(world: "World", asked: tuple[str, ...], as_json: bool) -> tuple[str, ...]:
    baselines_apply = world.deadline_s is not None and not world.pools
    if not baselines_apply and set(asked) - {"default"}:
        raise BadInput(
            "the baselines need policy.deadline, and one price and speed 1 in every trace; "
            "leave them out with --policy default"
        )
    return asked or (POLICIES if baselines_apply and not as_json else POLICIES[:1])


def _check_fits(world: "World", policies: tuple[str, ...]) -> None:
    from supervisor.core.jobs import deadline
    from supervisor.core.machines.placement import affordable_nodes
    from supervisor.sim.replay import spec_of
    from supervisor.sim.trainer import LOSSLESS_REPORT_S

    spec, pools = spec_of(world, 0), world.pools or [world.pool(0)]
    prices = [pool.price(market) for pool in pools for market in spec.markets]
    if "default" in policies and affordable_nodes(spec, min(prices)) < world.min_nodes:
        raise BadInput(
            f"no trace fits the job: the cheapest costs ${min(prices) * world.min_nodes:.2f} "
            f"an hour; raise resources.max_hourly_cost, or lower --{world.market}-price"
        )
    least_run_s = max(4 * (world.boot_s + world.restore_s + world.save_s), 600)
    if world.uses_flex and world.flex_run_s < least_run_s:
        raise BadInput(
            "--flex-run leaves too little time for work beside --boot, --restore and --save; "
            f"give at least {math.ceil(least_run_s / 60)}m"
        )
    launch_s = world.boot_s + world.restore_s if "default" in policies else 0
    error, warnings = deadline.check(spec, 0, launch_s, max(pool.speed for pool in pools))
    if error:
        raise BadInput(error)
    for warning in warnings:
        output.note(f"Warning: {warning}")
    if policies != ("default",) and world.work_s + world.changeover_s > world.allowed_s:
        raise BadInput(
            "the deadline has no room for the changeover that the baselines pay; "
            "lower --changeover, or leave them out with --policy default"
        )
    if world.work_s / (world.checkpoint_every_s or LOSSLESS_REPORT_S) > MAX_CHECKPOINTS:
        raise BadInput(
            f"a run would make over {MAX_CHECKPOINTS:,} checkpoints; raise --checkpoint-every"
        )


def _pool(name: str) -> dict[str, Any]:
    from supervisor.cli.connecting import connect

    measured = {pool.pool: pool.json for pool in connect().pools() if pool.lived_s}
    if name not in measured:
        step = f"choose from {', '.join(measured)}" if measured else "use --eviction-rate for now"
        raise Failure(f"no spot machine has run to its end in {name}; {step}")
    return dict(measured[name])


def _history(pool: dict[str, Any], drought_s: float, nodes: int, length_s: float) -> "Trace":
    from supervisor.sim.traces import from_history

    hours = pool["lived_s"] / 3600
    output.note(f"{pool['pool']}: {pool['evictions']} evictions in {hours:.3g} machine-hours.")
    droughts_s = pool["droughts_s"] or [drought_s]
    rate = pool["evictions_per_hour"]
    return from_history(pool["pool"], rate, pool["lifetimes_s"], droughts_s, nodes, length_s)


def _run(world: "World", policies: tuple[str, ...], starts_s: list[float]) -> dict[str, list[Any]]:
    from supervisor.sim import study

    runs: dict[str, list[Any]] = {policy: [] for policy in policies}
    with output.progress("Simulating", len(starts_s)) as advance:
        for done, start_s in enumerate(starts_s, 1):
            for policy in policies:
                runs[policy].append(study.POLICIES[policy](world, start_s))
            advance(done)
    return runs


def _compare(world: "World", summaries: list["Summary"]) -> None:
    work = [">WORK ON SPOT", ">ON FLEX"] if world.uses_flex else [">WORK ON SPOT"]
    columns = ["POLICY", ">MEAN COST", ">HIGHEST", ">SAVING", *work, ">TAKES", ">LATE"]
    rows = [
        [
            summary.policy,
            f"${summary.mean_cost:,.2f}",
            f"${summary.max_cost:,.2f}",
            f"{summary.saving_fraction:.0%}",
            f"{summary.mean_spot_work_s / 3600:.1f} h",
            *([f"{summary.mean_flex_work_s / 3600:.1f} h"] if world.uses_flex else []),
            f"{summary.mean_duration_s / 3600:.1f} h",
            "-" if world.deadline_s is None else f"{summary.missed_deadlines} of {summary.runs}",
        ]
        for summary in summaries
    ]
    notes = [
        f"{summary.unfinished} of {summary.runs} runs of {summary.policy} did not finish before "
        "the budget or the trace ran out. Their costs and savings are of part of the work."
        for summary in summaries
        if summary.unfinished
    ]
    limited = (world.budget, world.max_hourly_cost, world.on_demand_after_s) != (None, None, None)
    if limited and any(summary.policy != "default" for summary in summaries):
        notes.append("The baselines ignore budget, max_hourly_cost and on_demand_after.")
    if world.uses_flex and any(summary.policy != "default" for summary in summaries):
        notes.append("The baselines use only spot and on-demand.")
    baseline = f"Savings are against ${summaries[0].on_demand_cost:,.2f}: the work on on-demand."
    output.show(output.Table(columns, rows), "", *notes, baseline)
