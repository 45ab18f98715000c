"""The one function that decides for a service: `decide`.

It is to a service what `grants.decide` is to a sweep, and its rulings are stored and told by the
same rules. A grant posts a member as a replica. A recall ends the posting, or says that its ending
has been counted, and frees the member for another. `hedging.plan` says where replicas go.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from typing import NamedTuple

from msgspec.structs import replace

from supervisor.core.admission import hedging, rollout, scaling, service_money
from supervisor.core.admission.grants import Admission, Ruling
from supervisor.core.admission.groups import Group, member_id, shared_budget
from supervisor.core.admission.members import Member, members_of
from supervisor.core.admission.replicas import Place, Plan, Replica, Target
from supervisor.core.admission.service_state import Service, Terms
from supervisor.core.jobs.budget import WARN_AT
from supervisor.core.limits import UNLIMITED, Limits, Room
from supervisor.core.machines.pools import PoolOffer, PoolStats, backoff_s
from supervisor.core.observations import Grant, Recall, Revoke
from supervisor.core.replica_state import Posting, ReplicaRun, ServiceStatus
from supervisor.core.spec import Spec, Timeouts
from supervisor.core.state import Job

MEMBERS_A_REPLICA = 4  # itself, a request for spot, on-demand cover, and one that is leaving
SPARE_MEMBERS = 4
LONGEST_PAUSE = 10  # times `retry_max`, before a replica that failed is replaced
SOUND_AFTER_S = 600  # a replica that served for this long before it failed is in no crash loop
FORGET_FAILURES_S = 3 * 3600
STEADY_S = 60  # ready for this long, so that a crash loop does not put off the page
MAX_TROUBLE = 300


class Version(NamedTuple):
    terms: Terms
    offers: Sequence[PoolOffer]  # that fit its resources


class Surroundings(NamedTuple):
    """All that `decide` looks at, besides the admission and the members."""

    versions: Mapping[int, Version]  # `Service.version`, and that of its update
    pool_stats: Mapping[str, PoolStats] = {}
    timing: Timeouts = Timeouts()
    limits: Limits | None = None
    in_flight: float | None = None  # requests, on all replicas together


class Decision(NamedTuple):
    """The next revision, if there are rulings or the service differs from the stored one."""

    service: Service
    rulings: dict[str, Ruling]
    wake_at: float | None = None


def decide(admission: Admission, jobs: list[Job], around: Surroundings, now: float) -> Decision:
    """A ruling for a member that is not among `jobs` asks for that member to be recorded."""
    service, members = admission.service or Service(), members_of(admission, jobs)
    live = [job for job in jobs if job.outcome is None]
    revoking = any(isinstance(m.ruling, Revoke) and not m.is_told for m in members)
    is_held = not service.has_served and any(job.awaits_parents for job in live)
    if revoking or is_held or not live:
        return Decision(service, {})
    step = _Step(admission, replace(service, is_stopped=False), members, around, now)
    step.count_endings()
    step.set_aims()
    step.place()
    if (budget := shared_budget(jobs)) is not None and not step.pay(budget):
        revocation = Revoke(number=step.number, for_budget=True)
        return Decision(service.stopped(), {member.id: revocation for member in members})
    return Decision(step.service, step.rulings, min(step.wake_at, default=None))


def status(admission: Admission, terms: Terms) -> ServiceStatus:
    """`terms` are the newest version's."""
    service = admission.service or Service()
    return ServiceStatus(
        number=admission.revision,
        wanted=service.wanted or terms.least,
        least=terms.least,
        most=terms.most,
        page_after_s=terms.page_after_s,
        version=service.version,
        next_version=service.update.version if service.update else None,
        update_waiting_since=service.update.waiting_since if service.update else None,
        has_served=service.has_served,
        short_since=service.short_since,
        trouble=service.trouble if service.short_since is not None else "",
        update_failure=service.update_failure,
        update_failed_at=service.update_failed_at,
    )


def new_member(group: Group, id: str, sibling: Job, budget: float | None) -> Job:
    """It stands by. Its postings bring all else that differs among versions."""
    index = int(id.rpartition("m")[2])
    spec = Spec(
        group=group.id,
        group_index=index,
        priority=sibling.spec.priority,
        page_after_s=sibling.spec.page_after_s,
        checkpoint_page_after_s=None,
    )
    return Job(
        id=id,
        name=f"{group.name}-{index}",
        owner=sibling.owner,
        spec=spec,
        submitted_at=sibling.submitted_at,
        phase_since=sibling.submitted_at,
        admitted=False,
        replica=ReplicaRun(),
        group_budget=budget,
    )


class _Step:
    def __init__(
        self,
        admission: Admission,
        service: Service,
        members: list[Member],
        around: Surroundings,
        now: float,
    ) -> None:
        self.service, self.number = service, admission.revision + 1
        self.rulings: dict[str, Ruling] = {}
        self.wake_at: list[float] = []
        self._group, self._around, self._now = admission.group, around, now
        self._members = {member.id: member for member in members}
        self._replicas = [replica for member in members if (replica := member.replica())]
        self._versions = {m.id: m.posting.version for m in members if m.posting}
        self._has_run_out = False

    @property
    def _terms(self) -> Terms:
        return self._around.versions[self.service.newest_version].terms

    @property
    def _fleet(self) -> rollout.Fleet:
        newest = self._terms.code_version
        replicas = [replace(r, outdated=self._versions[r.id] != newest) for r in self._replicas]
        in_use = self._around.versions[self.service.version].terms.code_version
        return rollout.Fleet.of(replicas, has_new_code=newest != in_use)

    def _wake(self, *moments: float) -> None:
        self.wake_at += [moment for moment in moments if self._now < moment < math.inf]

    def count_endings(self) -> None:
        longest_s = LONGEST_PAUSE * self._around.timing.retry_max_s
        # One that is further off than any pause was set by a clock that ran ahead.
        pauses = tuple(at for at in self.service.pauses if 0 < at - self._now <= longest_s)
        self.service = replace(self.service, pauses=pauses)
        for member in self._members.values():
            if member.ending and member.is_told:
                self.rulings[member.id] = Recall(number=self.number, why=member.ending.cause)
                self._has_run_out |= member.ending.cause == "budget"
                if member.ending.cause in ("failed", "budget"):
                    self._count_failure(member, member.ending.detail, longest_s)
        self._wake(*self.service.pauses)

    def _count_failure(self, member: Member, detail: str, longest_s: float) -> None:
        service, now, served_at = self.service, self._now, member.run.first_served_at
        was_sound = served_at is not None and now - served_at >= SOUND_AFTER_S
        in_a_row = not was_sound and now - service.failed_at < FORGET_FAILURES_S
        failures = service.failures + 1 if in_a_row else 1
        pause = [now + backoff_s(failures, longest_s, self._group.id)] if failures > 1 else []
        first_line = detail.partition("\n")[0][:MAX_TROUBLE]
        self.service = replace(
            service,
            failures=failures,
            failed_at=now,
            trouble=f"{member.id}: {first_line}",
            pauses=(*service.pauses, *pause),
        )
        if self._versions[member.id] == self._terms.code_version:
            self.service = rollout.count_failure(self.service, now)

    def set_aims(self) -> None:
        """How many replicas are wanted, whether enough are ready, and which are to be replaced."""
        around, now = self._around, self._now
        patience_s = around.timing.return_after_s
        service = scaling.follow_load(self.service, self._terms, around.in_flight, patience_s, now)
        if service.surplus_since is not None:
            self._wake(service.surplus_since + patience_s)

        ready = [self._members[r.id].run for r in self._replicas if r.state == "ready"]
        steady_s = min(STEADY_S, self._terms.page_after_s / 4)
        steady_at = sorted((run.serving_at or now) + steady_s for run in ready)
        short_since = service.short_since
        if len(ready) < service.wanted:
            short_since = now if short_since is None else min(short_since, now)
        elif short_since is not None:
            # With no failure behind it, the shortage is over as soon as enough are ready.
            over_at = steady_at[service.wanted - 1] if service.failed_at >= short_since else now
            self._wake(over_at)
            short_since = None if over_at <= now else short_since
        service = replace(
            service,
            short_since=short_since,
            has_served=service.has_served or bool(ready),
            trouble="" if short_since is None and service.update is None else service.trouble,
        )
        fleet = self._fleet
        self.service = rollout.note_wait(rollout.advance(service, fleet), fleet, now)

    def place(self) -> None:
        service, terms, fleet = self.service, self._terms, self._fleet
        target = Target(
            replicas=service.wanted,
            on_demand_base=min(terms.on_demand_base, service.wanted),
            # Spares would take the room that the limits leave for an update.
            availability=None if service.update and self._around.limits else terms.availability,
        )
        replicas = [replace(r, retiring=r.id in service.retiring) for r in fleet.old + fleet.new]
        wanted: list[tuple[Place, Terms]] = []
        if rollout.is_on_trial(fleet):
            trial = Target(replicas=1, on_demand_base=min(terms.on_demand_base, 1))
            wanted = [(place, terms) for place in self._plan(trial, fleet.new, terms).add]
            replicas, terms = fleet.old, self._around.versions[service.version].terms
        plan = self._plan(target, replicas, terms)
        self.service = replace(service, downtime=plan.downtime)
        wanted += [(place, terms) for place in plan.add]
        self._post(wanted[: max(len(wanted) - len(service.pauses), 0)])

    def _plan(self, target: Target, replicas: list[Replica], terms: Terms) -> Plan:
        """Carries out all of it but the additions, which are to be of this version."""
        offers = list(self._offers_for(terms.code_version).values())
        plan = hedging.plan(
            target, replicas, offers, self._around.pool_stats, self.service.downtime, self._now
        )
        self._wake(plan.wake_at or math.inf)
        for replica in replicas:
            member = self._members[replica.id]
            if not member.is_told:
                continue
            if replica.id in plan.release:
                self.rulings[member.id] = Recall(number=self.number, why=self._why_go(replica))
            elif place := plan.redirect.get(replica.id):
                self._redirect(member, place)
        return plan

    def _post(self, wanted: list[tuple[Place, Terms]]) -> None:
        for id, (place, terms) in zip(self._free_members(), wanted, strict=False):
            posting = Posting(
                number=self.number,
                pools=place.pools,
                version=terms.code_version,
                at=self._now,
                max_failures=terms.max_failures,
                retry_exit_codes=terms.retry_exit_codes,
                is_urgent=self.service.has_served,
            )
            self.rulings[id] = Grant(number=self.number, market=place.market, posting=posting)

    def _why_go(self, replica: Replica) -> str:
        if replica.leaves_at is not None:
            return "it was under notice, and enough others were ready"
        if replica.id in self.service.retiring:
            return f"version {self.service.newest_version} took its place"
        return "the service no longer needed it"

    def _redirect(self, member: Member, place: Place) -> None:
        grant, posting = member.grant, member.posting
        pools = self._pools(place, self._versions[member.id])
        if grant and posting and pools and pools != posting.pools:
            posting = replace(posting, pools=pools)
            self.rulings[member.id] = replace(grant, number=self.number, posting=posting)

    def _pools(self, place: Place, code_version: int) -> tuple[str, ...]:
        """A plan is for one version, and another may need other hardware."""
        offers = self._offers_for(code_version)
        if fitting := tuple(pool for pool in place.pools if pool in offers):
            return fitting
        prices = {pool: offer.price(place.market) for pool, offer in offers.items()}
        sold = [(price, pool) for pool, price in prices.items() if price is not None]
        return tuple(pool for _, pool in sorted(sold))

    def _offers_for(self, code_version: int) -> dict[str, PoolOffer]:
        for number in (self.service.newest_version, self.service.version):
            if (version := self._around.versions[number]).terms.code_version == code_version:
                return {offer.pool: offer for offer in _affordable(version, self._around.limits)}
        return {}

    def _free_members(self) -> Iterator[str]:
        """Those that stand by, and then new ones, up to a limit that stuck machines cannot pass."""
        yield from (member.id for member in self._members.values() if member.is_free)
        live = sum(not (m.job and m.job.outcome) for m in self._members.values())
        most = max(version.terms.most for version in self._around.versions.values())
        ids = (member_id(self._group.id, index) for index in count())
        new = (id for id in ids if id not in self._members)
        yield from islice(new, max(MEMBERS_A_REPLICA * most + SPARE_MEMBERS - live, 0))

    def pay(self, budget: float) -> bool:
        """Gives each replica its allowance, or holds it back. False when the money has run out."""
        staying = (self._members[replica.id] for replica in self._replicas)
        posted = {member.id: member.ruling for member in staying} | self.rulings
        grants = {id: ruling for id, ruling in posted.items() if isinstance(ruling, Grant)}
        entering = [id for id, g in grants.items() if g.posting and g.posting.number == self.number]
        prices = {id: self._price(id, grant) for id, grant in grants.items()}
        deal = service_money.deal(budget, list(self._members.values()), prices, entering, self._now)
        left = budget - deal.spent
        is_low = deal.spent >= WARN_AT * budget
        # While others go on and much is left, one replica's spent allowance is only its own end.
        is_last = is_low or not self._replicas
        is_over = self._has_run_out and is_last and deal.lasts_s <= service_money.LAST_STRETCH_S
        if left <= 0 or is_over:
            return False
        for id, grant in grants.items():
            if id in entering and id not in deal.allowances:
                del self.rulings[id]
            elif id in deal.allowances or (
                grant.budget_low != is_low and self._members[id].is_told
            ):
                allowance = deal.allowances.get(id, grant.budget)
                self.rulings[id] = replace(
                    grant, number=self.number, budget=allowance, budget_low=is_low
                )
        self._wake(self._now + min(max(deal.lasts_s / 20, 1), 3600))
        return True

    def _price(self, id: str, grant: Grant) -> float:
        member = self._members.get(id)
        machine = member.job.instance(member.run.instance) if member and member.job else None
        if machine or grant.posting is None:
            return machine.price if machine else 0
        offer = self._offers_for(grant.posting.version).get(grant.posting.pools[0])
        return (offer.price(grant.market) or 0) if offer else 0


def _affordable(version: Version, limits: Limits | None) -> Iterator[PoolOffer]:
    """Each offer, without the markets that `max_hourly_cost` or the limits rule out."""
    ceiling, most = limits.ceiling if limits else UNLIMITED, version.terms.max_hourly_cost

    def allowed(offer: PoolOffer, price: float | None) -> float | None:
        fits = price is not None and Room(1, offer.gpus, price).within(ceiling)
        return price if fits and (price or 0) <= (most or math.inf) else None

    for offer in version.offers:
        spot, steady = allowed(offer, offer.spot_price), allowed(offer, offer.on_demand_price)
        yield replace(offer, spot_price=spot, on_demand_price=steady)
