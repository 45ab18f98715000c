"""The terms of a service's simulation, the record of one run, and what runs come to."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from supervisor.core.admission.replicas import Target
from supervisor.core.spec import Market
from supervisor.files.durations import format_duration
from supervisor.files.errors import FileError
from supervisor.sim.traces import Trace
from supervisor.sim.world import MINIMUM_BILLED_S, Pool


class World(Struct, frozen=True, kw_only=True):
    """A service, the zones it may run in, and what everything costs. On-demand never runs out."""

    target: Target
    traces: Sequence[Trace]
    pools: Sequence[Pool]  # one for each trace
    duration_s: float
    boot_s: float  # from launch to ready
    notice_s: float

    @property
    def warm_up_s(self) -> float:
        """The start of a run, which is left out of its figures."""
        return 2 * self.boot_s


class Lease(Struct):
    """One instance. Times count from the trace's beginning."""

    trace: int
    market: Market
    launched_s: float
    ready_s: float | None
    ended_s: float


class Run(Struct, frozen=True):
    start_s: float
    availability: float
    cost_vs_on_demand: float
    instances: list[Lease]


class Summary(Struct, frozen=True, kw_only=True):
    """Means are over the runs."""

    policy: str
    runs: int
    availability: float
    lowest_availability: float
    cost_vs_on_demand: float
    none_ready_fraction: float  # of the time
    mean_instances: float


def starts(world: World, count: int) -> list[float]:
    """Evenly spaced from 0 to the last whose run fits the shortest trace."""
    shortest = min(world.traces, key=lambda trace: trace.length_s)
    if shortest.length_s < world.duration_s:
        raise FileError(
            f"the trace {shortest.name} covers {format_duration(shortest.length_s)}, less than "
            f"the {format_duration(world.duration_s)} of a run; lower --duration"
        )
    last_s = shortest.length_s - world.duration_s
    return [last_s * index / max(count - 1, 1) for index in range(count)]


def measure(world: World, start_s: float, leases: list[Lease]) -> Run:
    since, until = start_s + world.warm_up_s, start_s + world.duration_s
    cost = 0.0
    for lease in leases:
        billed_until = min(max(lease.ended_s, lease.launched_s + MINIMUM_BILLED_S), until)
        billed_s = max(billed_until - max(lease.launched_s, since), 0)
        cost += billed_s * world.pools[lease.trace].price(lease.market)
    wanted = world.target.replicas
    on_demand = wanted * min(pool.on_demand_price for pool in world.pools) * (until - since)
    return Run(start_s, 1 - _share_below(world, start_s, leases, wanted), cost / on_demand, leases)


def summarise(world: World, policy: str, runs: Sequence[Run]) -> Summary:
    return Summary(
        policy=policy,
        runs=len(runs),
        availability=fmean(run.availability for run in runs),
        lowest_availability=min(run.availability for run in runs),
        cost_vs_on_demand=fmean(run.cost_vs_on_demand for run in runs),
        none_ready_fraction=fmean(_share_below(world, r.start_s, r.instances, 1) for r in runs),
        mean_instances=fmean(len(run.instances) for run in runs),
    )


def _share_below(world: World, start_s: float, leases: list[Lease], count: int) -> float:
    """Of the measured time, with fewer than so many ready."""
    since, until = start_s + world.warm_up_s, start_s + world.duration_s
    changes = [(until, 0)]
    for lease in leases:
        if lease.ready_s is not None:
            changes += [(max(lease.ready_s, since), 1), (max(lease.ended_s, since), -1)]
    short_s, ready, last = 0.0, 0, since
    for moment, change in sorted(changes):
        short_s += moment - last if ready < count else 0
        ready, last = ready + change, moment
    return short_s / (until - since)
