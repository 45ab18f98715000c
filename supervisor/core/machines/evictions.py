"""The cloud takes a machine back, or a drill pretends that it does."""

from supervisor.core.machines import advice, drought, placement
from supervisor.core.machines.pools import PoolEvent, scope_key
from supervisor.core.observations import Drill, Noticed
from supervisor.core.state import Instance
from supervisor.core.step import Step


def on_notice(step: Step, instance: Instance, notice: Noticed) -> None:
    if notice.kind == "rebalance":
        if instance.usable and not instance.advised:
            instance.advised = True
            advice.note(step, instance)
            step.log("rebalance", "the cloud advises moving before an eviction", instance)
        return
    if instance.evicted or not instance.apply("notice"):
        return
    deadline = step.now + instance.offer.notice_s if notice.deadline is None else notice.deadline
    instance.dies_at = deadline
    left_s = max(deadline - step.now, 0)
    if notice.planned:
        instance.evicted = True
        step.log("notice", f"time limit in {instance.offer.pool}: {left_s:.0f}s left", instance)
        return
    count(step, instance, min(deadline, step.now + instance.offer.notice_s))
    if not instance.has_run and not instance.drill:
        # The pool is evicting even new machines, so a replacement there would not last.
        drought.avoid(step, scope_key(instance.offer, instance.market), left_s)
    what = "eviction drill" if instance.drill else "eviction notice"
    step.log("notice", f"{what} in {instance.offer.pool}: {left_s:.0f}s left", instance)


def on_drill(step: Step, instance: Instance, drill: Drill) -> None:
    if not (instance.usable and instance.exists):
        return
    instance.drill = True
    if drill.notice_s:
        deadline = step.now + drill.notice_s
        on_notice(step, instance, Noticed(instance=instance.id, kind="eviction", deadline=deadline))
    else:
        instance.apply("kill")
        instance.call_at = 0
        count(step, instance, step.now)
        step.log("drill", "killing the machine without warning", instance)


def count(step: Step, instance: Instance, at: float) -> None:
    instance.evicted = True
    if instance.drill:
        # It steers this job as an eviction would, and says nothing of the pool to any other.
        placement.shun(step, instance.offer, placement.DEMOTED_S)
        return
    key = scope_key(instance.offer, instance.market)
    lived_s = at - (at if instance.launched_at is None else instance.launched_at)
    step.pool_events.append(PoolEvent(key, "evicted", step.now, lived_s))
