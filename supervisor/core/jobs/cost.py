"""What a job really cost, against what on-demand would have, and where its time went."""

from collections.abc import Iterable

from msgspec import Struct

from supervisor.core.machines import (
    billing,
)
from supervisor.core.machines.pools import PoolStats
from supervisor.core.state import Job


class CostReport(Struct, frozen=True, kw_only=True):
    """Dollars, machine-hours, and seconds of the job's own time."""

    cost: float = 0  # machines, by each cloud's billing rules
    on_demand_cost: float = 0  # of the same useful work, never interrupted
    egress_estimate: float = 0  # of moving checkpoints; not part of `cost`
    disk_estimate: float = 0  # of the machines' disks; not part of `cost` either
    billed_hours: float = 0
    waiting_s: float = 0
    booting_s: float = 0
    restoring_s: float = 0
    useful_s: float = 0
    lost_s: float = 0
    checkpointing_s: float = 0  # saving on request

    @property
    def saving(self) -> float:
        """Negative when on-demand would have been cheaper."""
        return self.on_demand_cost - self.cost

    @property
    def saving_fraction(self) -> float | None:
        return self.saving / self.on_demand_cost if self.on_demand_cost else None

    @property
    def break_even_hours(self) -> float | None:
        """The billed hours at which the prices paid would have saved nothing."""
        return self.billed_hours * self.on_demand_cost / self.cost if self.cost else None


def job_cost(job: Job, now: float) -> CostReport:
    """Work that is not yet in a checkpoint counts as useful until it is lost."""
    phases = dict(job.phase_totals_s)
    phases[job.phase] = phases.get(job.phase, 0) + max(now - job.phase_since, 0)
    running_s = phases.get("running", 0)
    lost_s = min(job.lost_s, running_s)
    checkpointing_s = min(job.checkpointing_s, lost_s)
    alive_s = sum(max(now - i.launched_at, 0) for i in job.instances if i.launched_at is not None)
    return CostReport(
        cost=billing.spent(job, now),
        on_demand_cost=(running_s - lost_s) / 3600 * _on_demand_hourly(job, now),
        egress_estimate=job.egress_cost,
        disk_estimate=job.disk_cost + sum(billing.disk_cost_until(i, now) for i in job.instances),
        billed_hours=(job.billed_s + alive_s) / 3600,
        waiting_s=phases.get("waiting", 0),
        booting_s=phases.get("booting", 0),
        restoring_s=phases.get("restoring", 0),
        useful_s=running_s - lost_s,
        lost_s=lost_s - checkpointing_s,
        checkpointing_s=checkpointing_s,
    )


def _on_demand_hourly(job: Job, now: float) -> float:
    """For the machines that did the useful work. A pool sold only as spot saves nothing."""
    prices = {
        bill.pool: bill.on_demand_price
        or bill.cost * 3600 / max(bill.ended_at - bill.launched_at, 1)
        for bill in job.bills
    } | {i.offer.pool: i.offer.on_demand_price or i.price for i in job.instances}
    kept_s = weighted = 0.0
    for attempt in job.attempts:
        until = now if attempt is job.attempt else attempt.kept_until
        if attempt.running_at is not None and until is not None and attempt.pool in prices:
            seconds = max(until - attempt.running_at, 0)
            kept_s += seconds
            weighted += seconds * len(attempt.members) * prices[attempt.pool]
    return weighted / kept_s if kept_s else 0


def total(reports: Iterable[CostReport]) -> CostReport:
    """The report of a group, or of the whole fleet."""
    parts = list(reports)
    names = CostReport.__struct_fields__
    return CostReport(**{name: sum(getattr(part, name) for part in parts) for name in names})


def eviction_rate_per_hour(stats: PoolStats) -> float | None:
    """Evictions for each machine-hour of the instances that have ended. None with no such hours."""
    return stats.evictions / stats.lived_s * 3600 if stats.lived_s else None
