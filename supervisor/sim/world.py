"""The terms of a simulation, and the record of one run."""

import math
from typing import Literal

from msgspec import Struct

from supervisor.core.spec import Market
from supervisor.sim.traces import Trace

MINIMUM_BILLED_S = 60


class Pool(Struct, frozen=True, kw_only=True):
    """What is sold where one trace was taken."""

    spot_price: float
    on_demand_price: float
    flex_price: float | None = None
    accelerator: str = ""
    speed: float = 1  # the true one

    def price(self, market: Market) -> float:
        prices = {
            "spot": self.spot_price,
            "flex": self.flex_price,
            "on-demand": self.on_demand_price,
        }
        return math.inf if (price := prices[market]) is None else price


class World(Struct, frozen=True, kw_only=True):
    """A job, the zones it may run in, and what everything costs. On-demand never runs out."""

    traces: list[Trace]
    work_s: float
    deadline_s: float | None  # from the job's start
    market: Market = "spot"
    flex_after_s: float | None = None
    on_demand_after_s: float | None = None
    budget: float | None = None
    max_hourly_cost: float | None = None
    speeds: dict[str, float] = {}  # as the job's file states them
    reports_progress: bool = False
    min_nodes: int = 1
    nodes: int = 1
    spot_price: float = 0.918
    on_demand_price: float = 3.06
    flex_price: float | None = None  # None where it is not sold
    flex_wait_s: float = 1800  # in its queue
    flex_run_s: float = 7 * 86400  # at the longest
    pools: tuple[Pool, ...] = ()  # one for each trace, in place of those prices at speed 1
    advice_after_s: float | None = None  # every spot machine is advised to move at this age
    boot_s: float = 540
    restore_s: float = 60
    save_s: float = 60
    checkpoint_every_s: float = 1080  # 0 loses no work
    notice_s: float = 120
    changeover_s: float = 1080  # what a baseline pays at every launch, instead of all the above

    def pool(self, trace: int) -> Pool:
        if self.pools:
            return self.pools[trace]
        return Pool(
            spot_price=self.spot_price,
            flex_price=self.flex_price,
            on_demand_price=self.on_demand_price,
        )

    @property
    def uses_flex(self) -> bool:
        return self.market == "flex" or self.flex_after_s is not None

    @property
    def allowed_s(self) -> float:
        return math.inf if self.deadline_s is None else self.deadline_s

    @property
    def slowest_s(self) -> float:
        """The time that the work takes in the slowest pool."""
        return self.work_s / min((pool.speed for pool in self.pools), default=1)


class Lease(Struct):
    """One instance. Times count from the trace's beginning."""

    trace: int
    market: Market
    launched_s: float
    ended_s: float
    work: list[tuple[float, float]]  # only what was kept


class Run(Struct, frozen=True, omit_defaults=True):
    start_s: float
    finish_s: float
    cost: float
    instances: list[Lease]
    unfinished: Literal["budget", "trace"] | None = None  # which of these ran out, at `finish_s`


def bill(world: World, start_s: float, finish_s: float, leases: list[Lease]) -> Run:
    cost = sum(
        max(lease.ended_s - lease.launched_s, MINIMUM_BILLED_S)
        * world.pool(lease.trace).price(lease.market)
        / 3600
        for lease in leases
    )
    return Run(start_s, finish_s, cost, leases)
