"""`simulate` for a service: what its replicas would cost, and how much of the time it has them."""

from collections.abc import Sequence
from typing import Any

import click
from click.core import ParameterSource
from msgspec import to_builtins
from msgspec.structs import replace

from supervisor.cli import output, wording
from supervisor.cli.errors import BadInput
from supervisor.core.admission.replicas import Target
from supervisor.files.job import JobFile
from supervisor.files.service_section import Service
from supervisor.sim import traces
from supervisor.sim import world as jobs_world
from supervisor.sim.serving.policies import POLICIES
from supervisor.sim.serving.world import Run, Summary, World, starts, summarise
from supervisor.sim.traces import Trace
from supervisor.sim.world import Pool

FLAGS = (
    *("file", "paths", "eviction_rate", "drought_s", "policies", "starts", "as_json"),
    *("spot_price", "on_demand_price", "boot_s", "notice_s", "duration_s"),
)
DRAWN_ZONES = 3
DRAWN_ROOM = 10_000  # machines in a drawn zone that has spot
MAX_DAYS = 1000  # in all runs together


def simulate_service(job: JobFile, service: Service) -> None:
    context = click.get_current_context()
    flags = context.params
    for option in context.command.params:
        is_given = context.get_parameter_source(option.name or "") != ParameterSource.DEFAULT
        if is_given and option.name not in FLAGS:
            raise BadInput(f"{option.opts[0]} does not apply to a service; leave it out")
    asked = tuple(dict.fromkeys(flags["policies"]))
    if unfit := [name for name in asked if name not in POLICIES]:
        raise BadInput(f"{unfit[0]} is a policy for jobs; a service has {' and '.join(POLICIES)}")
    policies = asked or tuple(POLICIES)[: 1 if flags["as_json"] else None]

    world = _world(job, service, flags)
    runs: dict[str, list[Run]] = {policy: [] for policy in policies}
    starts_s = starts(world, flags["starts"])
    with output.progress("Simulating", len(starts_s)) as advance:
        for done, start_s in enumerate(starts_s, 1):
            for policy in policies:
                runs[policy].append(POLICIES[policy](world, start_s))
            advance(done)
    summaries = [summarise(world, policy, runs[policy]) for policy in policies]
    if flags["as_json"]:
        reply = {"summary": summaries[0], "others": summaries[1:], "runs": runs[policies[0]]}
        output.print_json(to_builtins(reply))
    else:
        _compare(world, summaries)


def _world(job: JobFile, service: Service, flags: dict[str, Any]) -> World:
    duration_s, replicas = flags["duration_s"], service.replicas.min
    if duration_s <= 2 * flags["boot_s"]:
        raise BadInput("--duration should be over twice --boot, which the figures leave out")
    if duration_s * flags["starts"] > MAX_DAYS * 86400:
        raise BadInput(f"that is over {MAX_DAYS:,} days to replay; lower --duration or --starts")
    if service.replicas.max > replicas:
        output.note(f"There is no load here, so the service stays at its {replicas} replica(s).")
    if job.policy.market == "on-demand":
        output.note("The service asks for on-demand machines; this is what it would cost on spot.")
    if job.policy.budget or job.resources.max_hourly_cost:
        output.note("policy.budget and resources.max_hourly_cost are not used.")
    zones = _zones(flags)
    return World(
        target=Target(
            replicas=replicas,
            on_demand_base=min(service.on_demand_base, replicas),
            availability=service.availability,
        ),
        traces=zones,
        pools=_pools(flags, len(zones)),
        duration_s=duration_s,
        boot_s=flags["boot_s"],
        notice_s=flags["notice_s"],
    )


def _zones(flags: dict[str, Any]) -> list[Trace]:
    rate = flags["eviction_rate"]
    if bool(flags["paths"]) == (rate is not None):
        raise BadInput("give one of --trace FILE and --eviction-rate N")
    if rate is None:
        return [traces.read_trace(path) for path in flags["paths"]]
    length_s = flags["duration_s"] * flags["starts"]
    drawn = (traces.from_rate(rate, flags["drought_s"], 1, length_s, z) for z in range(DRAWN_ZONES))
    return [replace(zone, counts=[count * DRAWN_ROOM for count in zone.counts]) for zone in drawn]


def _pools(flags: dict[str, Any], zones: int) -> list[Pool]:
    usual = jobs_world.World(traces=[], work_s=0, deadline_s=None).pool(0)
    pools = [usual] * zones
    for name in ("spot_price", "on_demand_price"):
        prices = flags[name]
        if len(prices) not in (0, 1, zones):
            raise BadInput(
                f"--{name.replace('_', '-')} is given {len(prices)} times for "
                f"{wording.count(zones, 'zone')}; give it once, or once for each"
            )
        if prices:
            pools = [replace(p, **{name: prices[z % len(prices)]}) for z, p in enumerate(pools)]
    return pools


def _compare(world: World, summaries: Sequence[Summary]) -> None:
    columns = ["POLICY", ">AVAILABILITY", ">WORST RUN", ">NONE READY", ">COST", ">SAVING"]
    wanted = world.target.replicas
    on_demand = wanted * min(pool.on_demand_price for pool in world.pools)
    rows = [
        [
            summary.policy,
            f"{summary.availability:.2%}",
            f"{summary.lowest_availability:.2%}",
            f"{summary.none_ready_fraction:.2%}",
            f"${summary.cost_vs_on_demand * on_demand:,.2f}/h",
            f"{1 - summary.cost_vs_on_demand:.0%}",
        ]
        for summary in summaries
    ]
    output.show(
        output.Table(columns, rows),
        "",
        f"Availability is the share of time with {wording.count(wanted, 'replica')} ready.",
        f"Savings are against ${on_demand:,.2f} an hour: the same on on-demand.",
    )
