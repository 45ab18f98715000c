"""A service on the real core: its admission, its members, and machines that play themselves."""

from itertools import count

import msgspec
from msgspec.structs import replace

from supervisor.core import observations as seen
from supervisor.core.admission import grants, services
from supervisor.core.admission.grants import Admission
from supervisor.core.admission.groups import Group, member_id, shared_budget
from supervisor.core.admission.members import is_ready, members_of, status_of
from supervisor.core.admission.service_state import Service, Terms
from supervisor.core.jobs.lifecycle import decide
from supervisor.core.machines import billing
from supervisor.core.machines.pools import UNKNOWN, View, learn
from supervisor.core.spec import Spec, Timeouts
from supervisor.core.state import Exit, Job
from tests.support.core_world import START, offer

BOOT_S, LOAD_S, DRAIN_S, CRASH_S = 60, 20, 5, 10
GROUP = Group(id="g", name="chat", size=1, is_service=True)


def stored(value, kind):
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)


class ServiceWorld:
    """It decides only when something happens or asked to be woken, so a forgotten timer shows."""

    def __init__(self, replicas=2, zones="abc", budget=None, **terms):
        self.offers = [offer(zone) for zone in zones]
        self.versions, self.bad_versions = {}, set()
        self.empty, self.pool_stats, self.timing = set(), {}, Timeouts()
        self.in_flight, self.now = None, START
        self.queueing = set()  # zones whose spot requests wait for ever
        self.deaf = set()  # members that are not told their rulings
        self.events, self.ready_counts = [], []
        self._add_version(**{"least": replicas, "most": replicas, **terms})
        self.admission = Admission(group=GROUP)
        whole = Job(id="g", name="chat", spec=Spec(), submitted_at=START)
        self.jobs = {"gm0": services.new_member(GROUP, member_id("g", 0), whole, budget)}
        self._wake_at, self._plays, self._reports = {}, [], {}
        self._sequence, self._obeyed = count(1), set()
        self.admit()

    def _add_version(self, offers=None, **terms):
        number = len(self.versions) + 1
        self.versions[number] = services.Version(
            Terms(**{"code_version": number, **terms}), offers or self.offers
        )
        return number

    def update(self, is_bad=False, **changes):
        terms = msgspec.structs.asdict(self.versions[self.service.version].terms)
        del terms["code_version"]
        number = self._add_version(**terms | changes)
        self.bad_versions |= {number} if is_bad else set()
        self._store(self.service.updated(number, None), {})
        self.admit()

    def cancel(self):
        self._store(self.service.stopped(), grants.revoke_all(self.admission, self.members))
        self._tell_rulings()

    def _store(self, service, rulings):
        self.admission = stored(replace(self.admission, service=service).then(rulings), Admission)

    def admit(self):
        for _ in range(20):
            around = services.Surroundings(
                self.versions, self.pool_stats, self.timing, in_flight=self.in_flight
            )
            decision = services.decide(self.admission, self.members, around, self.now)
            is_news = decision.rulings or decision.service != self.admission.service
            if is_news:
                self._store(decision.service, decision.rulings)
            if not self._tell_rulings() and not is_news:
                self._wake_at["g"] = decision.wake_at
                terms = self.versions[self.service.newest_version].terms
                self.tell("gm0", services.status(self.admission, terms))
                self.ready_counts.append(len(self.ready))
                return
        raise AssertionError(f"the admission does not come to rest: {decision}")

    def _tell_rulings(self):
        members = members_of(self.admission, self.members)
        untold = [m for m in members if not m.is_told and m.id not in self.deaf]
        for member in untold:
            budget = shared_budget(self.members)
            new = services.new_member(GROUP, member.id, self.members[0], budget)
            self.jobs.setdefault(member.id, new)
            self.tell(member.id, member.ruling, member.ruling)
        return untold

    def tell(self, id, *observations):
        while True:
            job = self.jobs[id]
            offers = self.versions[job.version].offers
            for observation in observations:
                if posting := getattr(observation, "posting", None):
                    offers = self.versions[posting.version].offers
            view = View(
                offers=offers, pool_stats=self.pool_stats, timing=self.timing, heard_until=self.now
            )
            decision = decide(job, observations, view, self.now)
            job = self.jobs[id] = stored(decision.job, Job)
            self._wake_at[id] = decision.wake_at
            self.events += decision.events
            for event in decision.pool_events:
                learned = learn(self.pool_stats.get(event.key, UNKNOWN), event, self.timing)
                self.pool_stats = {**self.pool_stats, event.key: learned}
            observations = [self._perform(job, effect) for effect in decision.effects]
            observations += [self._launch(decision.probe)] if decision.probe else []
            if not observations:
                return

    def _perform(self, job, effect):
        if effect.kind == "publish":
            self._obey(job)
            return seen.Published(revision=job.orders_revision)
        if effect.kind == "terminate":
            return seen.Gone(instance=effect.instance)
        return self._launch(job.instance(effect.instance))

    def _launch(self, instance):
        if instance.market == "spot" and instance.offer.zone in self.empty:
            return seen.LaunchRefused(instance=instance.id, cause="capacity")
        facts = {"instance": instance.id, "offer": instance.offer, "market": instance.market}
        if instance.market == "spot" and instance.offer.zone in self.queueing:
            return seen.Queued(**facts, at=self.now)
        self._later(BOOT_S, instance.id, ready_at=self.now + BOOT_S)
        return seen.Launched(**facts, at=self.now)

    def _obey(self, job):
        attempt = job.attempt
        if attempt is None or (order := (job.id, attempt.number, attempt.stop)) in self._obeyed:
            return
        self._obeyed.add(order)
        [machine] = attempt.members
        if attempt.stop:
            self._later(DRAIN_S, machine, exit=Exit(kind="interrupted", at=self.now + DRAIN_S))
            return
        fresh = {"exit": None, "serving_at": None}
        self._later(0, machine, attempt=attempt.number, started_at=self.now, **fresh)
        if attempt.version in self.bad_versions:
            self._later(CRASH_S, machine, exit=self._crash(self.now + CRASH_S))
        else:
            self._later(LOAD_S, machine, serving_at=self.now + LOAD_S)

    def _crash(self, at):
        return Exit(kind="crashed", at=at, code=1, detail="the command exited 1\nits last words")

    def _later(self, delay_s, machine, **changes):
        self._plays.append((self.now + delay_s, machine, changes))

    def _report(self, machine, **changes):
        last = self._reports.get(machine) or seen.Reported(instance=machine, sequence=0)
        report = self._reports[machine] = replace(last, sequence=next(self._sequence), **changes)
        self.tell(machine.rpartition("-")[0], report)

    def wait(self, seconds):
        until = self.now + seconds
        while True:
            times = [*filter(None, self._wake_at.values()), *(play[0] for play in self._plays)]
            if (moment := min(times, default=until + 1)) > until:
                break
            self.now = moment
            due = [play for play in self._plays if play[0] <= moment]
            self._plays = [play for play in self._plays if play[0] > moment]
            for _, machine, changes in due:
                self._report(machine, **changes)
            for id in [id for id in self.jobs if (self._wake_at.get(id) or until + 1) <= moment]:
                self.tell(id)
            self.admit()
        self.now = until

    def settle(self):
        """Until the first replicas are ready. `ready_counts` then starts afresh."""
        self.wait(BOOT_S + LOAD_S + 60)
        assert len(self.ready) >= self.service.wanted
        self.ready_counts.clear()
        return self

    def notice(self, job, notice_s=120):
        machine = job.replica.instance
        notice = seen.Noticed(instance=machine, kind="eviction", deadline=self.now + notice_s)
        self._report(machine, notice=notice)
        self.admit()

    def kill(self, job):
        self.tell(job.id, seen.Gone(instance=job.replica.instance, evicted=True))
        self.admit()

    def crash(self, job):
        self._report(job.replica.instance, exit=self._crash(self.now))
        self.admit()

    def load(self, in_flight):
        self.in_flight = in_flight
        self.admit()

    @property
    def service(self):
        return self.admission.service or Service()

    @property
    def status(self):
        return status_of(self.members)

    @property
    def members(self):
        return list(self.jobs.values())

    @property
    def ready(self):
        return [job for job in self.members if is_ready(job)]

    @property
    def machines(self):
        return [instance for job in self.members for instance in job.instances]

    @property
    def markets(self):
        return sorted(instance.market for instance in self.machines)

    @property
    def launches(self):
        return [event.at for event in self.events if event.kind == "launched"]

    @property
    def spent(self):
        return sum(billing.spent(job, self.now) for job in self.members)

    @property
    def pages(self):
        return {condition.kind: condition for job in self.members for condition in job.conditions}
