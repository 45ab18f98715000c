"""A service's promises, beside those of `tests/faults/checks` that hold for any job."""

import math

from supervisor.core.admission.members import status_of
from supervisor.core.admission.service_state import Service
from supervisor.daemon.state.service_versions import ServiceVersions
from tests.faults.checks import Checks
from tests.faults.checks.outcomes import Outcomes
from tests.faults.checks.pages import Pages, Wrong
from tests.faults.checks.spending import KEPT_BACK
from tests.faults.cloud import ON_DEMAND_PRICE
from tests.faults.serving.server import is_bad
from tests.faults.serving.user import IN_FLIGHT, NO_SPARES
from tests.faults.timeline import Violation
from tests.faults.troubles import CONTROLLER, LAUNCHES, LISTINGS, TERMINATIONS, WORKERS
from tests.faults.user import PAGE_AFTER_S

# To hear of a death, sit out the longest pause after failures, boot, and start the server.
RESTORED_WITHIN_S = 480
HEARD_WITHIN_S = 120  # of a death that only a listing shows
RECALL_S = 10  # from a decision until the agent obeys it
REVISIONS = 1500


class ServiceChecks(Checks):
    def __init__(self, world):
        super().__init__(world)
        self.service = service = Replicas(world, self.records, self._spending)
        self.stopped_serving, self.upset = service.stopped_serving, service.upset
        self._outcomes = ServiceOutcomes(world, self.records, self._spending)
        self._pages = pages = ServicePages(world, self.records)
        self.expecting_pages, self.bucket_is_out = pages.expecting, pages.bucket_is_out

    def has_spent_allowance(self, member):
        start = self._world.cloud.billing.minimum_s * ON_DEMAND_PRICE / 3600
        return self._spending.billed_by_now(member) + start >= member.spec.budget * (1 - KEPT_BACK)


class Replicas:
    def __init__(self, world, records, spending):
        self._world, self._records, self._spending = world, records, spending
        self.stored, self._id, self._revision = Service(), None, 0
        self.short_since = {}  # of "base" and of "replicas", truly
        self._losses = []  # of servers that nobody had told to stop: when, and on which machine
        self._upsets = 0

    def admitted(self, revision):
        if revision.revision <= self._revision:
            return
        before, self.stored = self.stored, revision.service
        self._id, self._revision = revision.group.id, revision.revision
        for member, ruling in revision.rulings.items():
            self._world.timeline.say(member, f"ruling: {ruling}")
        if self._revision > REVISIONS:
            raise Violation(f"spinning: the admission of {self._id} keeps changing")
        takes_over = self.stored.version != before.version and self.stored.has_served
        if takes_over and before.has_served and is_bad(self.code()):
            raise Violation(
                f"bad update: version {self.stored.version} took over, and never served"
            )

    def code(self):
        """Of the version that the admission says has taken over."""
        return self._version(self.stored.version).task.envs["CODE"] if self._id else "0"

    def is_live(self):
        jobs = self._jobs()
        return any(job.outcome is None for job in jobs) and not self.stored.is_stopped

    def upset(self):
        self._upsets += 1
        self._world.troubles.note("servers", 30)

    def stopped_serving(self, vm, was_told):
        """A replica is let go only while enough others serve, as far as the daemon can know."""
        world, now = self._world, self._world.timeline.now
        instance = self._records[vm.job].job.instance(vm.instance)
        is_drill_over = instance and instance.dies_at and instance.dies_at <= now
        if not was_told or vm.troubled or vm.evicted or is_drill_over:
            self._losses.append((now, vm.instance))
            return
        if world.operator.has_cancelled or self.may_lack_money() or self._has_unheard_losses():
            return
        # It may have been recalled as a replica that was not ready yet.
        served_at = self._records[vm.job].job.replica.first_served_at or now
        is_new = world.troubles.calm_after({CONTROLLER, WORKERS}, served_at, RECALL_S) > now
        if is_new or world.troubles.spans({"servers"}, now, now):
            return
        least = min(size["replicas"]["min"] for size in world.operator.sizes)
        base = min(size["on_demand_base"] for size in world.operator.sizes)
        counts = self._counts()
        if counts["replicas"] < least or (vm.market == "on-demand" and counts["base"] < base):
            raise Violation(f"let go too soon: {vm.instance} was stopped, which leaves {counts}")

    def look(self):
        """Evictions and droughts are no excuse for a missing base, and brief ones for the rest."""
        world, now = self._world, self._world.timeline.now
        if not (self._id and self.is_live()) or is_bad(self.code()) or self.may_lack_money():
            self.short_since = {}
            return
        terms = [self._version(n).terms for n in (self.stored.version, self.stored.newest_version)]
        due = {
            "base": min(each.on_demand_base for each in terms),
            "replicas": min(each.least for each in terms),
        }
        counts = self._counts()
        self.short_since = {k: self.short_since.get(k, now) for k in due if counts[k] < due[k]}
        vms = world.cloud.vms.values()
        hindered = {CONTROLLER, LAUNCHES, LISTINGS, WORKERS, "servers", *world.cloud.vms}
        hindered |= {TERMINATIONS} if world.limits else set()
        evicted_at = max((vm.ended_at or now for vm in vms if vm.evicted), default=0)
        for what, since in self.short_since.items():
            since = since if what == "base" else max(since, evicted_at)
            if world.troubles.calm_after(hindered, since, RESTORED_WITHIN_S) < now:
                raise Violation(f"{what} not restored: {counts[what]} serve, of {due[what]}")

    def flaw(self):
        """What is wrong with a service that nothing has troubled for a while."""
        world = self._world
        running = [vm for vm in world.cloud.existing() if vm.agent]
        if not self.is_live():
            return running and f"leaked: the service has ended, and has {_names(running)}"
        if self.may_lack_money():
            return None
        terms, counts = self._version(self.stored.version).terms, self._counts()
        wanted = min(max(math.ceil(world.operator.load / IN_FLIGHT), terms.least), terms.most)
        codes = {agent.attempt.code for agent in world.servers()}
        promised = world.operator.promised
        may_have_failed = self.stored.update_failure and (self._upsets or self._has_lost_machines())
        if counts["base"] < terms.on_demand_base:
            return f"base not restored: {counts['base']} serve, of {terms.on_demand_base}"
        if counts["replicas"] < wanted:
            return f"replicas not restored: {counts['replicas']} serve, of {wanted}"
        if self.stored.update or codes != {self.code()}:
            return f"update unfinished: replicas run {sorted(codes)}, and {self.stored.update}"
        may_have_failed = may_have_failed or any(map(is_bad, promised))
        if promised and not codes.issubset(promised) and not may_have_failed:
            return f"update lost: {promised[-1]} was acknowledged, and replicas run {sorted(codes)}"
        is_plain = terms.availability == NO_SPARES
        if len(running) > (wanted if is_plain else 2 * wanted):
            return f"leaked: {wanted} replica(s) are wanted, and there are {_names(running)}"
        if is_plain and counts["base"] > terms.on_demand_base:
            return f"kept on-demand: {counts['base']} serve, and spot is to be had"
        return None

    def demand_whole(self):
        raise Violation(self.flaw())

    def demand_page_for_failed_update(self):
        paged = any(alert.kind == "update_failed" for alert in self._world.on_call.open.values())
        if self.is_live() and self.stored.update_failure and not paged:
            raise Violation("page not sent: update_failed")

    def may_lack_money(self):
        """As for a job: the bill, with one more start of every replica, is most of the budget."""
        world, jobs = self._world, self._jobs()
        if not jobs or (budget := world.operator.first_budget(jobs[0])) is None:
            return False
        machines = max(size["replicas"]["max"] for size in world.operator.sizes) + 1
        starts = machines * world.cloud.billing.minimum_s * ON_DEMAND_PRICE / 3600
        billed = sum(self._spending.billed_by_now(job) for job in jobs)
        return billed + starts >= budget * (1 - KEPT_BACK)

    def _has_lost_machines(self):
        vms = self._world.cloud.vms.values()
        failed_setups = sum(workload.setup_failures for workload in self._world.workloads.values())
        return failed_setups or any(vm.troubled for vm in vms)

    def _has_unheard_losses(self):
        troubles, now = self._world.troubles, self._world.timeline.now
        return any(
            troubles.calm_after({CONTROLLER, LISTINGS, WORKERS, name}, at, HEARD_WITHIN_S) > now
            for at, name in self._losses
        )

    def _counts(self):
        markets = [agent.vm.market for agent in self._world.servers()]
        return {"base": markets.count("on-demand"), "replicas": len(markets)}

    def _jobs(self):
        return [record.job for record in self._records.values()]

    def _version(self, number):
        return ServiceVersions(self._world.bucket).read(self._id, number)


def _names(vms):
    return sorted(vm.instance for vm in vms)


class ServiceOutcomes(Outcomes):
    """A member has no outcome of its own: it ends with its service."""

    def born(self, job):
        self._check_outcome(job)

    def changed(self, before, after):
        if not before.outcome:
            self._check_outcome(after)

    def _check_outcome(self, job):
        world = self._world
        if job.failure == "budget_exhausted":
            justified = world.checks.service.may_lack_money()
        else:
            justified = job.outcome == "cancelled" and world.operator.has_cancelled
        if job.outcome and not justified:
            raise Violation(f"wrong outcome: {job.id} {job.outcome}: {job.reason}")


class ServicePages(Pages):
    def _wrongs(self):
        """A member that finds no machine is no trouble. A service that is short of them is."""
        wrongs = {wrong for wrong in super()._wrongs() if wrong.kind != "no_capacity"}
        live = [record.job for record in self._records.values() if not record.job.outcome]
        since, status = self._world.checks.service.short_since.get("replicas"), status_of(live)
        # A machine that has hung counts as ready until its silence is noticed.
        world, now = self._world, self._world.timeline.now
        may_not_know = world.troubles.spans(world.cloud.vms, now - 2 * PAGE_AFTER_S, now)
        if since and status and not may_not_know:
            bearer = next(job for job in live if job.service is status)
            wrongs.add(Wrong("replicas_short", bearer.spec.group, str(since)))
        return wrongs
