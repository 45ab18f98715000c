"""Many runs of a policy, and what they come to."""

from collections.abc import Callable, Sequence
from statistics import fmean

from msgspec import Struct

from supervisor.core.spec import MARKETS, Market
from supervisor.files.durations import format_duration
from supervisor.files.errors import FileError
from supervisor.sim.baselines import greedy, uniform_progress
from supervisor.sim.omniscient import omniscient
from supervisor.sim.replay import default
from supervisor.sim.world import Run, World

POLICIES: dict[str, Callable[[World, float], Run]] = {
    "default": default,
    "greedy": greedy,
    "uniform-progress": uniform_progress,
    "omniscient": omniscient,
}


class Summary(Struct, frozen=True, kw_only=True):
    """Means are over the runs. Hours of work are at speed 1, on the job's full number of nodes."""

    policy: str
    runs: int
    missed_deadlines: int
    unfinished: int  # the budget or the trace ran out; their costs so far are in the means
    mean_cost: float
    max_cost: float
    on_demand_cost: float  # of the work alone, where that is lowest
    saving_fraction: float  # on the work that was done
    mean_duration_s: float
    mean_spot_work_s: float
    mean_flex_work_s: float
    mean_on_demand_work_s: float
    mean_instances: float


def starts(world: World, count: int, room_s: float | None = None) -> list[float]:
    """Evenly spaced from 0 to the last whose deadline fits the shortest trace.

    The last has `room_s` left if that is given, and twice the work if there is no deadline.
    """
    shortest = min(world.traces, key=lambda trace: trace.length_s)
    what, needed_s = (
        ("deadline", world.deadline_s) if world.deadline_s else ("work", world.slowest_s)
    )
    if shortest.length_s < needed_s:
        raise FileError(
            f"the trace {shortest.name} covers {format_duration(shortest.length_s)}, less than the "
            f"{what} of {format_duration(needed_s)}; use a longer trace"
        )
    last_s = max(shortest.length_s - (room_s or world.deadline_s or 2 * needed_s), 0)
    return [last_s * index / max(count - 1, 1) for index in range(count)]


def is_late(world: World, run: Run) -> bool:
    if world.deadline_s is None:
        return False
    return bool(run.unfinished) or run.finish_s - run.start_s > world.deadline_s + 1e-3


def summarise(world: World, policy: str, runs: Sequence[Run]) -> Summary:
    pools = world.pools or [world.pool(0)]
    lowest = min(pool.on_demand_price / pool.speed for pool in pools)
    on_demand_cost = world.work_s / 3600 * lowest * world.nodes
    mean_cost = fmean(run.cost for run in runs)
    worth = on_demand_cost * fmean(_share_done(world, run) for run in runs)
    durations_s = [run.finish_s - run.start_s for run in runs]
    return Summary(
        policy=policy,
        runs=len(runs),
        missed_deadlines=sum(is_late(world, run) for run in runs),
        unfinished=sum(run.unfinished is not None for run in runs),
        mean_cost=mean_cost,
        max_cost=max(run.cost for run in runs),
        on_demand_cost=on_demand_cost,
        saving_fraction=1 - mean_cost / worth if worth else 0.0,
        mean_duration_s=fmean(durations_s),
        mean_spot_work_s=fmean(_work_s(world, run, "spot") for run in runs) / world.nodes,
        mean_flex_work_s=fmean(_work_s(world, run, "flex") for run in runs) / world.nodes,
        mean_on_demand_work_s=fmean(_work_s(world, run, "on-demand") for run in runs) / world.nodes,
        mean_instances=fmean(len(run.instances) for run in runs),
    )


def _share_done(world: World, run: Run) -> float:
    if not run.unfinished:
        return 1
    done_s = sum(_work_s(world, run, market) for market in MARKETS)
    return done_s / world.nodes / world.work_s


def _work_s(world: World, run: Run, market: Market) -> float:
    leases = [lease for lease in run.instances if lease.market == market]
    return sum(
        (until - since) * world.pool(lease.trace).speed
        for lease in leases
        for since, until in lease.work
    )
