"""The `default` policy: the daemon's own `decide`, driven by the simulated cloud."""

import math

from msgspec.structs import replace

from supervisor.core import observations as seen
from supervisor.core.jobs.lifecycle import Decision, decide
from supervisor.core.machines.pools import UNKNOWN, PoolEvent, PoolStats, View, learn, scope_key
from supervisor.core.spec import Spec, Timeouts
from supervisor.core.state import Job
from supervisor.sim.cloud import PROBE_GAP_S, Cloud
from supervisor.sim.world import Run, World, bill

MAX_DECISIONS = 5_000_000


def default(world: World, start_s: float) -> Run:
    return Replay(world, spec_of(world, start_s), start_s).run()


def spec_of(world: World, start_s: float) -> Spec:
    return Spec(
        min_nodes=world.min_nodes,
        max_nodes=world.nodes,
        market=world.market,
        flex_after_s=world.flex_after_s,
        on_demand_after_s=world.on_demand_after_s,
        work_s=world.work_s,
        speeds=world.speeds,
        deadline_at=None if world.deadline_s is None else start_s + world.deadline_s,
        budget=world.budget,
        max_hourly_cost=world.max_hourly_cost,
        checkpoint_page_after_s=None,
    )


class Replay:
    """One job, from its submission, in a deployment that knows nothing of any pool."""

    def __init__(self, world: World, spec: Spec, start_s: float, *, skips: bool = True) -> None:
        self.cloud = Cloud(world)
        self.job = Job(id="job", name="job", spec=spec, submitted_at=start_s, phase_since=start_s)
        self.now = start_s
        self.pool_stats: dict[str, PoolStats] = {}
        self._skips = skips
        self._quiet_until = math.inf
        self._keys = [scope_key(offer, "spot") for offer in self.cloud.offers]
        self._timing = Timeouts(
            retry_max_s=PROBE_GAP_S,
            boot_limit_s=max(Timeouts().boot_limit_s, 2 * world.boot_s, 2 * world.restore_s),
            stop_grace_s=max(Timeouts().stop_grace_s, 2 * world.save_s),
        )

    def run(self) -> Run:
        cloud = self.cloud
        dry: set[int] = set()  # zones whose refusals are all that has happened of late
        end_s = min(trace.length_s for trace in cloud.world.traces)
        for _ in range(MAX_DECISIONS):
            before = self.job
            if self.now >= self._quiet_until:
                dry.clear()
            cloud.advance(self.now)
            wake_at = self._settle()
            if self.job.outcome and not self.job.instances:
                return self._result()
            if without_numbers(before) != without_numbers(self.job):
                dry.clear()
            elif self._skips and not self._runs_on_spot():
                dry |= {zone for zone, at in enumerate(cloud.asked_at) if at == self.now}
                wake_at = self._skip_refusals(dry) if dry else wake_at
            self.now = min(wake_at, cloud.next_event_at())
            if self.now > end_s + 1e-3 and not self.job.outcome:
                self.now = end_s
                for name in list(cloud.machines):
                    cloud.end(name, end_s)
                return self._result()
        raise RuntimeError(f"the simulated job makes no progress: {self.job.reason}")

    def _result(self) -> Run:
        cloud, job = self.cloud, self.job
        finished_at = cloud.trainer.finished_at
        run = bill(cloud.world, job.submitted_at, finished_at or self.now, cloud.leases)
        if finished_at is not None:
            return run
        if job.outcome and job.failure != "budget_exhausted":
            raise RuntimeError(f"the simulated job failed: {job.reason}")
        return replace(run, unfinished="budget" if job.outcome else "trace")

    def _runs_on_spot(self) -> bool:
        """Such a job asks for cheaper spot less often than every minute."""
        attempt = self.job.attempt
        return bool(self.cloud.world.pools and attempt and attempt.market == "spot")

    def _decide(self, told: list[seen.Observation], pool_stats: dict[str, PoolStats]) -> Decision:
        view = View(
            offers=self.cloud.offers,
            pool_stats=pool_stats,
            timing=self._timing,
            heard_until=self.now,
        )
        return decide(self.job, told, view, self.now)

    def step(self, told: list[seen.Observation]) -> Decision:
        decision = self._decide(told, self.pool_stats)
        self.job = decision.job
        for pool_event in decision.pool_events:
            self._learn(pool_event)
        return decision

    def _learn(self, pool_event: PoolEvent) -> None:
        self.pool_stats[pool_event.key] = learn(
            self.pool_stats.get(pool_event.key, UNKNOWN), pool_event, self._timing
        )

    def _settle(self) -> float:
        """Decide and act until nothing more happens at this moment. Returns when to wake."""
        cloud = self.cloud
        while True:
            told = cloud.outbox[:]
            cloud.outbox.clear()
            decision = self.step(told)
            for kind, name in decision.effects:
                if kind == "publish":
                    cloud.trainer.obey(self.job.orders, cloud.machines, self.now)
                    self.job.published_revision = self.job.orders_revision
                elif kind == "terminate":
                    cloud.end(name, self.now)
            if wanted := [name for kind, name in decision.effects if kind == "launch"]:
                cloud.launch([i for i in self.job.instances if i.id in wanted], self.now)
            if decision.probe:
                cloud.probe(decision.probe, self.now)
            if not cloud.outbox:
                return math.inf if decision.wake_at is None else decision.wake_at

    def _skip_refusals(self, dry: set[int]) -> float:
        """Book the coming refusals from these zones without a decision for each.

        A refusal that changed nothing will change nothing a minute later, until something else
        happens or one of the core's other timers runs out. Those it names when asked, in a
        decision that is thrown away, what it would do if these zones never opened. The core is
        then shown only what it would have known had it asked every time.
        """
        cloud = self.cloud
        closed = dict(self.pool_stats)
        for zone in dry:
            closed[self._keys[zone]] = replace(closed[self._keys[zone]], cooldown_until=math.inf)
        other_timer = self._decide([], closed).wake_at
        self._quiet_until = math.inf if other_timer is None else other_timer
        until = min(cloud.next_event_at(), self._quiet_until)
        for zone in dry:
            opens_at = self.now
            while opens_at < until and not cloud.has_room(zone, opens_at):
                opens_at = cloud.world.traces[zone].next_change(opens_at)
            until = min(until, opens_at)
        if math.isinf(until):
            return until

        for zone in dry:
            key, stats = self._keys[zone], self.pool_stats[self._keys[zone]]
            count, next_at = 0, stats.cooldown_until
            while next_at < until:
                count, cloud.asked_at[zone], next_at = count + 1, next_at, next_at + PROBE_GAP_S
            if count := count * cloud.asked_for[zone]:
                self.pool_stats[key] = replace(
                    stats,
                    refusals=stats.refusals + count - 1,
                    refusals_in_a_row=stats.refusals_in_a_row + count - 1,
                )
                self._learn(
                    PoolEvent(key, "refused", cloud.asked_at[zone], PROBE_GAP_S, stats.refusal)
                )
        next_probe_at = min(self.pool_stats[self._keys[zone]].cooldown_until for zone in dry)
        return min(next_probe_at, self._quiet_until)


def without_numbers(job: Job) -> Job:
    return replace(job, launch_count=0, drought=replace(job.drought, reservation=None))
