"""The `default` policy: the daemon's own decisions, for the service and for each of its members.

All that is simulated is the cloud and the agents. Decisions and launches take no time.
"""

import math

from msgspec.structs import replace

from supervisor.core import observations as seen
from supervisor.core.admission import services
from supervisor.core.admission.grants import Admission
from supervisor.core.admission.groups import Group, member_id
from supervisor.core.admission.service_state import Terms
from supervisor.core.jobs import lifecycle
from supervisor.core.machines.pools import UNKNOWN, PoolOffer, PoolStats, View, learn
from supervisor.core.spec import Spec, Timeouts
from supervisor.core.state import Exit, Instance, Job
from supervisor.sim.cloud import PROBE_GAP_S
from supervisor.sim.replay import without_numbers
from supervisor.sim.serving.cloud import Cloud
from supervisor.sim.serving.world import Run, World
from supervisor.sim.world import MINIMUM_BILLED_S

GROUP = Group(id="service", name="service", size=1, is_service=True)
MAX_TURNS = 200  # at one moment


def default(world: World, start_s: float) -> Run:
    return Replay(world, start_s).run()


class Replay:
    """One service, from its submission, in a deployment that knows nothing of any pool."""

    def __init__(self, world: World, start_s: float) -> None:
        self.cloud, self.now = Cloud(world, start_s), start_s
        self.admission = Admission(group=GROUP)
        self.jobs: dict[str, Job] = {}
        self._whole = Job(id=GROUP.id, name=GROUP.name, spec=Spec(), submitted_at=start_s)
        self._offers = [_offer(world, zone) for zone in range(len(world.traces))]
        target = world.target
        terms = Terms(
            least=target.replicas,
            most=target.replicas,
            on_demand_base=target.on_demand_base,
            availability=target.availability,
        )
        self._versions = {1: services.Version(terms, self._offers)}
        self._timing = Timeouts(
            retry_max_s=PROBE_GAP_S,
            boot_limit_s=Timeouts().boot_limit_s + world.boot_s,
            ready_limit_s=Timeouts().ready_limit_s + world.boot_s,
        )
        self._pool_stats: dict[str, PoolStats] = {}
        self._news: dict[str, list[seen.Observation]] = {}
        self._due_at: dict[str, float] = {}
        self._admit_at = start_s
        self._reports: dict[str, seen.Reported] = {}  # each machine's latest
        self._add_member(member_id(GROUP.id, 0))

    def run(self) -> Run:
        while self.now < self.cloud.end_s:
            self._settle()
            self.now = min(self.cloud.next_event_at(), self._admit_at, *self._due_at.values())
        return self.cloud.result()

    def _settle(self) -> None:
        """Decide and act until nothing more happens at this moment."""
        for _ in range(MAX_TURNS):
            self._hear_cloud()
            if due := [job for job, due_at in self._due_at.items() if due_at <= self.now]:
                for job in due:
                    self._reconcile(job)
            elif self._admit_at <= self.now:
                self._admit()
            else:
                return
        raise RuntimeError(f"the simulated service never settles at {self.now:.0f} s")

    def _add_member(self, name: str) -> None:
        self.jobs[name] = services.new_member(GROUP, name, self._whole, None)
        self._due_at[name] = self.now

    def _tell(self, job: str, observation: seen.Observation) -> None:
        self._news.setdefault(job, []).append(observation)
        self._due_at[job] = self.now

    def _admit(self) -> None:
        around = services.Surroundings(self._versions, self._pool_stats, self._timing)
        decision = services.decide(self.admission, list(self.jobs.values()), around, self.now)
        self.admission = replace(self.admission.then(decision.rulings), service=decision.service)
        self._admit_at = math.inf if decision.wake_at is None else decision.wake_at
        for name, ruling in decision.rulings.items():
            if name not in self.jobs:
                self._add_member(name)
            self._tell(name, ruling)

    def _reconcile(self, name: str) -> None:
        view = View(
            offers=self._offers,
            pool_stats=self._pool_stats,
            timing=self._timing,
            heard_until=self.now,
        )
        before = self.jobs[name]
        decision = lifecycle.decide(before, self._news.pop(name, []), view, self.now)
        job = self.jobs[name] = decision.job
        self._due_at[name] = math.inf if decision.wake_at is None else decision.wake_at
        if without_numbers(before) != without_numbers(job):
            self._admit_at = self.now
        for event in decision.pool_events:
            stats = self._pool_stats.get(event.key, UNKNOWN)
            self._pool_stats[event.key] = learn(stats, event, self._timing)
        for kind, instance in decision.effects:
            if kind == "publish":
                self._obey(job)
            elif kind == "terminate":
                self._end(instance, evicted=None)
            elif wanted := job.instance(instance):
                self._launch(name, wanted)
        if decision.probe:
            self._launch(name, decision.probe)

    def _launch(self, job: str, instance: Instance) -> None:
        name, offer, market = instance.id, instance.offer, instance.market
        if self.cloud.launch(name, int(offer.zone), market, self.now):
            self._reports[name] = seen.Reported(instance=name, sequence=0)
            self._tell(job, seen.Launched(instance=name, offer=offer, market=market, at=self.now))
        else:
            refusal = seen.LaunchRefused(instance=name, cause="capacity", retry_after_s=PROBE_GAP_S)
            self._tell(job, refusal)

    def _end(self, instance: str, evicted: bool | None) -> None:
        self.cloud.end(instance, self.now)
        self._reports.pop(instance, None)
        self._tell(_job_of(instance), seen.Gone(instance=instance, evicted=evicted, at=self.now))

    def _report(self, instance: str, **changes: object) -> None:
        if report := self._reports.get(instance):
            self._reports[instance] = replace(report, sequence=report.sequence + 1, **changes)
            self._tell(_job_of(instance), self._reports[instance])

    def _hear_cloud(self) -> None:
        for news, machine in self.cloud.advance(self.now):
            if news == "evicted":
                self._end(machine.id, evicted=True)
            elif news == "ready":
                self._report(machine.id, ready_at=self.now)
            else:
                notice = seen.Noticed(
                    instance=machine.id, kind="eviction", deadline=machine.dies_at
                )
                self._report(machine.id, notice=notice)

    def _obey(self, job: Job) -> None:
        """The boot time covers the server's start, so it is ready as soon as it is told to run."""
        orders, now = job.orders, self.now
        job.published_revision = job.orders_revision
        for instance in orders.members:
            report = self._reports.get(instance)
            if report and orders.attempt > report.attempt:
                self._report(instance, attempt=orders.attempt, started_at=now, serving_at=now)
            if report and orders.stop and not report.exit:
                stopped = Exit(kind="interrupted", at=now, asked_at=now)
                self._report(instance, exit=stopped, serving_at=None)


def _offer(world: World, zone: int) -> PoolOffer:
    trace, pool = world.traces[zone], world.pools[zone]
    return PoolOffer(
        pool=f"trace/{zone}/{trace.name}",
        provider="trace",
        region=trace.region,
        zone=str(zone),
        instance_type="node",
        spot_price=pool.spot_price,
        on_demand_price=pool.on_demand_price,
        notice_s=world.notice_s,
        boot_s=world.boot_s,
        minimum_billed_s=MINIMUM_BILLED_S,
    )


def _job_of(instance: str) -> str:
    return instance.rpartition("-")[0]
