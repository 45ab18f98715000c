"""Mistakes that someone could make in services, each with the promise that it breaks."""

from msgspec.structs import replace

from supervisor.core.admission import grants, hedging, rollout
from supervisor.core.jobs import replicas
from supervisor.daemon.reconcile.admitter import Admitter
from supervisor.daemon.reconcile.service_turns import ServiceTurns
from tests.faults.serving.user import NO_SPARES
from tests.faults.world import Bias

BUGS = {}
CALM = {"faults": ("junk",)}
DROUGHTS = {"faults": ("drought",), "acts": ("change_load",), "lasting_s": 1500}


def breaks(promise, base=0, **bias):
    def register(plant):
        service = {"replicas": {"min": 2, "max": 2}, "on_demand_base": base}
        job = {"service": service | {"availability": NO_SPARES}}
        BUGS[plant.__name__] = plant, promise, Bias(job=job, **bias)
        return plant

    return register


def _amend_plans(patch, amend):
    original = hedging.plan

    def plan(target, held, *rest):
        return amend(original(target, held, *rest), held)

    patch(hedging, "plan", plan)


@breaks("leaked", **DROUGHTS)
def cover_is_never_released(patch):
    patch(hedging, "_surplus", lambda target, layout, kept, machines: [])


@breaks("kept on-demand", **DROUGHTS)
def nobody_asks_for_spot_once_on_demand_covers(patch):
    def amend(plan, held):
        if sum(replica.has_machine for replica in held) < 2:
            return plan
        asking = [replica.id for replica in held if not replica.has_machine]
        return replace(plan, add=(), release=(*plan.release, *asking))

    _amend_plans(patch, amend)


@breaks("replicas not restored", **DROUGHTS)
def on_demand_never_covers(patch):
    _amend_plans(patch, lambda p, held: replace(p, add=[a for a in p.add if a.market == "spot"]))


@breaks("base not restored", base=1, faults=("shutdown",), acts=("change_load",))
def a_lost_base_replica_is_replaced_with_spot(patch):
    original = hedging.plan

    def plan(target, held, offers, stats, account, now):
        base = min(target.on_demand_base, sum(r.market == "on-demand" for r in held))
        target = replace(target, on_demand_base=base) if account.reached else target
        return original(target, held, offers, stats, account, now)

    patch(hedging, "plan", plan)


@breaks(
    "replicas not restored", faults=("kill", "redis_outage", "shutdown"), acts=("crash_server",)
)
def a_new_leader_plans_nothing_for_a_service_that_it_did_not_start(patch):
    original = ServiceTurns._decide

    def decide(turns, reading, jobs, known):
        began_it = vars(turns).setdefault("began_it", reading.admission.revision == 0)
        return original(turns, reading, jobs, known) if began_it else reading

    patch(ServiceTurns, "_decide", decide)


@breaks("let go too soon", acts=("update_code",), **CALM)
def an_old_replica_goes_before_its_replacement_is_ready(patch):
    _amend_plans(patch, lambda p, held: replace(p, release=[r.id for r in held if r.retiring]))


@breaks("bad update", acts=("update_badly",), **CALM)
def an_update_that_keeps_failing_is_taken_as_done(patch):
    def count_failure(service, now):
        return replace(service, version=service.newest_version, update=None)

    patch(rollout, "count_failure", count_failure)


@breaks("update unfinished", acts=("update_code",), **CALM)
def an_update_stops_after_its_first_replica(patch):
    original = rollout.advance

    def advance(service, fleet):
        has_begun = any(replica.state == "ready" for replica in fleet.new)
        return service if has_begun else original(service, fleet)

    patch(rollout, "advance", advance)


@breaks("no progress", acts=("change_load",), **CALM)
def a_cancel_reaches_only_the_first_member(patch):
    original, cancel = grants.revoke_all, Admitter.cancel

    def revoke_all(admission, members):
        return {job: r for job, r in original(admission, members).items() if job.endswith("m0")}

    patch(grants, "revoke_all", revoke_all)
    patch(Admitter, "cancel", lambda admitter, group, jobs: cancel(admitter, group, jobs[:1]))


@breaks("page not sent", faults=("quota", "shutdown"), acts=("change_load",), lasting_s=3000)
def too_few_replicas_page_nobody(patch):
    patch(replicas, "findings", lambda step, status: ())
