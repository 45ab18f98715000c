"""Several jobs on the real core, under one admission, with machines that the test plays."""

import math
from collections import Counter
from itertools import count

from supervisor.core import observations as seen
from supervisor.core.admission import parents, permits
from supervisor.core.admission.grants import Admission
from supervisor.core.jobs.lifecycle import decide
from supervisor.core.machines.pools import UNKNOWN, View, learn
from supervisor.core.spec import Spec, Timeouts
from supervisor.core.state import Checkpoint, Exit, Job
from supervisor.files.limits import Limits
from tests.support.core_world import START, offer


class SharedFleet:
    """Launches are answered at once. So are terminations, unless `slow_to_go` is set.

    `machines` is the cloud's own account, against which every launch is checked.
    """

    def __init__(self, offers=None, quota=math.inf, **limits):
        self.offers = offers or [offer("a", 1.0)]
        self.quota, self.empty, self.slow_to_go = quota, set(), False
        self.set_limits(**limits)
        self.now, self.timing, self.pool_stats = START, Timeouts(), {}
        self.admission = Admission(group=permits.DEPLOYMENT)
        self.jobs, self.machines, self.started = {}, {}, []
        self.writes = Counter()
        self._offers_of, self._wake_at, self._sequence = {}, {}, count(1)

    def set_limits(self, **limits):
        self.settings = limits
        self.limits = Limits.model_validate(limits).for_core()

    def submit(self, name, owner="ann", nodes=1, offers=None, **spec):
        self.now += 0.001
        spec = Spec(**{"min_nodes": nodes, "max_nodes": nodes, **spec})
        at = {"submitted_at": self.now, "phase_since": self.now}
        self.jobs[name] = Job(id=name, name=name, spec=spec, owner=owner, **at)
        self._offers_of[name] = offers
        self.tell(name)

    def tell(self, name, *news):
        for _ in range(50):
            view = View(
                offers=self._offers_of[name] or self.offers,
                pool_stats=self.pool_stats,
                timing=self.timing,
                heard_until=self.now,
                limits=self.limits,
            )
            decision = decide(self.jobs[name], news, view, self.now)
            self.writes[name] += decision.job != self.jobs[name]
            job = self.jobs[name] = decision.job
            self._wake_at[name] = decision.wake_at or math.inf
            for event in decision.pool_events:
                stats = learn(self.pool_stats.get(event.key, UNKNOWN), event, self.timing)
                self.pool_stats = {**self.pool_stats, event.key: stats}
            news = [self._answer(job, effect) for effect in decision.effects]
            if decision.probe:
                news.append(self._launch(job, decision.probe))
            if not news:
                return
        raise AssertionError(f"{name} does not come to rest")

    def _answer(self, job, effect):
        if effect.kind == "publish":
            return seen.Published(revision=job.orders_revision)
        if effect.kind == "launch":
            return self._launch(job, job.instance(effect.instance))
        if self.slow_to_go:
            return seen.Terminating(instance=effect.instance)
        self.machines.pop(effect.instance, None)
        return seen.Gone(instance=effect.instance)

    def _launch(self, job, instance):
        if len(self.machines) >= self.quota:
            return seen.LaunchRefused(instance=instance.id, cause="quota", scope="provider")
        if instance.market == "spot" and instance.offer.zone in self.empty:
            return seen.LaunchRefused(instance=instance.id, cause="capacity")
        self.machines[instance.id] = job, instance
        self._check_limits(job.owner, instance)
        if job.id not in self.started:
            self.started.append(job.id)
        where = {"offer": instance.offer, "market": instance.market}
        return seen.Launched(instance=instance.id, at=self.now, **where)

    def _check_limits(self, owner, new):
        sizes = {
            "machines": lambda i: 1,
            "gpus": lambda i: i.offer.gpus,
            "hourly_cost": lambda i: i.price,
        }
        for scope, limit in self.settings.items():
            theirs = [i for j, i in self.machines.values() if scope == "total" or j.owner == owner]
            for name, most in limit.items():
                used = sum(map(sizes[name], theirs))
                assert used <= most + 1e-6 or not sizes[name](new), f"{scope}.{name}: {used}"

    def rule(self, jobs=None):
        """A leader decides on these records, which may be old, and stores the result."""
        jobs = self.jobs if jobs is None else jobs
        known = {name: parents.Parent(name, [job]) for name, job in jobs.items()}
        held = parents.holds(jobs.values(), known)
        fleet = permits.Fleet(list(jobs.values()), self.limits, self.pool_stats, held)
        if rulings := permits.decide(self.admission, fleet, self.now):
            spent = permits.spent(self.admission, jobs)
            kept = {job: r for job, r in self.admission.rulings.items() if job not in spent}
            before = Admission(
                group=permits.DEPLOYMENT, revision=self.admission.revision, rulings=kept
            )
            self.admission = before.then(rulings)
        return permits.untold(self.admission, self.jobs)

    def lead(self):
        """Until nothing is left to decide, with every machine booted and every attempt running."""
        for _ in range(50):
            untold = self.rule()
            for name, permit in untold.items():
                self.tell(name, permit)
            if not untold and not self.boot():
                return
        raise AssertionError(f"the admission does not come to rest: {untold}")

    def wait(self, seconds):
        """A job decides only when it asked to be woken, so a forgotten timer fails the test."""
        until = self.now + seconds
        self.lead()
        while (name := min(self._wake_at, key=self._wake_at.get)) and self._wake_at[name] <= until:
            self.now = max(self.now, self._wake_at[name])
            self.tell(name)
            self.lead()
        self.now = until

    def boot(self):
        before = dict(self.jobs)
        for name, job in before.items():
            for instance in job.instances:
                if instance.state == "booting":
                    self.report(name, instance.id, ready_at=self.now)
            attempt = self.jobs[name].attempt
            if attempt and attempt.running_at is None and attempt.stop != "now":
                self.report_all(name, started_at=self.now)
        return self.jobs != before

    def report(self, name, instance, **fields):
        self.tell(name, seen.Reported(instance=instance, sequence=next(self._sequence), **fields))

    def report_all(self, name, **fields):
        attempt = self.jobs[name].attempt
        for member in attempt.members:
            self.report(name, member, attempt=attempt.number, **fields)

    def exit(self, name, kind="succeeded"):
        self.report_all(name, exit=Exit(kind=kind, at=self.now))

    def commit(self, name):
        times = {"saved_at": self.now, "committed_at": self.now}
        number = self.jobs[name].attempt.number
        sequence = next(self._sequence)
        saved = Checkpoint(attempt=number, sequence=sequence, name="step", size_bytes=1, **times)
        self.report_all(name, commit=saved)

    def notice(self, name):
        instance = self.jobs[name].attempt.members[0]
        self.tell(name, seen.Noticed(instance=instance, kind="eviction", deadline=self.now + 120))
        return instance

    def vanish(self, instance):
        job, _ = self.machines.pop(instance)
        self.tell(job.id, seen.Gone(instance=instance, evicted=True))

    def drain(self, pause_s=0):
        """Each job succeeds as soon as it runs. Returns all jobs in the order of their start."""
        self.wait(pause_s)
        while self.running:
            self.exit(self.running[0])
            self.wait(pause_s)
        return self.started

    @property
    def running(self):
        return [name for name in self.started if self.jobs[name].state == "running"]

    def reason(self, name):
        return self.jobs[name].reason

    def pages(self, name):
        return [condition.kind for condition in self.jobs[name].conditions]
