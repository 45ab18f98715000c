"""A member of a service: it finds one machine among the pools of its posting, and serves there.

It never moves or replaces that machine. Whatever would end another job, or send it elsewhere, ends
only the posting, and the service's admission decides what follows.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from supervisor.core.conditions import Finding
from supervisor.core.jobs import attempts, capacity, steering
from supervisor.core.observations import Grant, Recall, Reported, Revoke
from supervisor.core.replica_state import Posting, ReplicaRun, ServiceStatus
from supervisor.core.state import Drought, Instance, Streaks
from supervisor.core.step import Step

UPDATE_PAGES_FOR_S = 86400


def follow(step: Step, replica: ReplicaRun, ruling: Grant | Recall | Revoke) -> None:
    job = step.job
    if isinstance(ruling, Recall):
        step.end_posting("released", ruling.why)
    elif isinstance(ruling, Revoke):
        _end_service(step, ruling)
    elif posting := ruling.posting:
        job.spec = replace(
            job.spec,
            market=ruling.market,
            budget=ruling.budget,
            max_failures=posting.max_failures,
            retry_exit_codes=posting.retry_exit_codes,
        )
        job.budget_low = ruling.budget_low
        if replica.posting and replica.posting.number == posting.number:
            job.replica = replace(replica, posting=posting)  # if it has ended, it stays so
        else:
            job.replica, job.admitted, job.version = (
                ReplicaRun(posting=posting),
                True,
                posting.version,
            )
            job.failures, job.streaks, job.drought = 0, Streaks(), Drought()


def _end_service(step: Step, revocation: Revoke) -> None:
    if revocation.for_budget:
        step.end_for_good(
            "failed", "stopped to stay within its service's budget", "budget_exhausted"
        )
    else:
        steering.cancel(step)


def on_status(step: Step, status: ServiceStatus) -> None:
    job, before = step.job, step.job.service
    if before and status.number <= before.number:
        return
    job.service = status
    if before is None:
        return
    if status.wanted != before.wanted:
        step.log("scaled", f"the service goes from {before.wanted} to {status.wanted} replica(s)")
    if status.next_version not in (None, before.next_version):
        step.log("updating", f"the service begins to roll over to version {status.next_version}")
    if status.update_failure not in ("", before.update_failure):
        step.log("update_failed", status.update_failure)
    if status.version != before.version:
        step.log("updated", f"the service runs version {status.version}")


def on_report(step: Step, instance: Instance, report: Reported) -> None:
    replica, attempt = step.job.replica, step.job.attempt
    if not (replica and attempt and attempt.number == report.attempt):
        return
    serving_at = None if report.exit else report.serving_at
    if replica.ending or (serving_at is None) == (replica.serving_at is None):
        return
    serving_at = serving_at and min(serving_at, step.now)
    first_at = replica.first_served_at or serving_at
    step.job.replica = replace(replica, serving_at=serving_at, first_served_at=first_at)
    if serving_at is not None:
        step.log("serving", "the replica is ready for requests", instance)
    elif instance.usable and not report.exit:
        step.log("unready", "the replica has stopped passing its probe", instance)


def arrange(step: Step, replica: ReplicaRun) -> None:
    job = step.job
    if replica.posting is None or replica.ending or job.attempt:
        return
    machine = job.instance(replica.instance)
    if replica.instance and not (machine and machine.usable):
        if not job.streaks.boot_failures:
            _end_with_machine(step, replica.instance)
            return
        machine = None  # it never ran, which counts as a refusal by its pool
    machine = machine or _find_machine(step, replica.posting)
    if job.replica and job.replica.is_posted:
        job.replica = replace(replica, instance=machine.id if machine else "")
    if machine and machine.state == "ready":
        attempts.start(step, [machine])


def _find_machine(step: Step, posting: Posting) -> Instance | None:
    job = step.job
    # The answer to a probe for an earlier posting can come late.
    fit = [i for i in job.instances if (i.version, i.market) == (posting.version, job.spec.market)]
    machine = next((i for i in fit if i.usable and i.exists), None)
    unwanted = [i for i in job.instances if i not in ([machine] if machine else fit)]
    steering.release_idle(step, unwanted, "the replica does not need it")
    if machine:
        job.streaks.boot_failures, job.drought.refused_since = 0, None
    else:
        capacity.arrange(step)
    return machine


def _end_with_machine(step: Step, instance: str) -> None:
    job = step.job
    last = job.past_attempts[-1] if job.past_attempts else None
    last = last if last and instance in last.members else None
    evicted = {i.id for i in job.instances if i.evicted}
    evicted |= {bill.instance for bill in job.bills if bill.evicted}
    if instance in evicted or (last and last.end == "evicted"):
        step.end_posting("evicted", "its machine was evicted")
    elif job.streaks.setup_failures:
        errors = [event.message for event in step.events if event.kind == "setup_failed"]
        step.end_posting("failed", ": ".join(["setup failed", *errors[-1:]]))
    else:
        faults = [ending.machine_fault for ending in last.exits.values()] if last else []
        step.end_posting("failed", next(filter(None, faults), "its machine went away"))


def wind_down(step: Step, replica: ReplicaRun) -> None:
    """A replica whose posting has ended finishes the requests that it has, and then goes."""
    job = step.job
    if job.outcome:
        step.end_posting("released", "the service has ended")
    elif not replica.is_posted:
        if job.attempt:
            attempts.stop(step, job.attempt, "now", "released", step.view.timing.stop_grace_s)
            attempts.advance(step, job.attempt)
        steering.release_idle(step, job.instances, "the replica has ended")


def check_serving(step: Step, replica: ReplicaRun) -> None:
    """A machine that dies sends no last report."""
    job = step.job
    machine = job.instance(replica.instance)
    is_up = machine is not None and (machine.usable or machine.state == "leaving")
    if replica.serving_at is not None and not (is_up and job.attempt and not job.attempt.stop):
        job.replica = replace(replica, serving_at=None)


def findings(step: Step, status: ServiceStatus) -> Iterator[Finding]:
    command = f"status {step.job.spec.group}"
    if status.short_since is not None:
        step.wake_at(page_at := status.short_since + status.page_after_s)
        if step.reached(page_at):
            summary = f"fewer replicas are ready than the {status.wanted} wanted"
            yield "replicas_short", "; ".join(filter(None, [summary, status.trouble])), command
    if status.update_waiting_since is not None:
        step.wake_at(warn_at := status.update_waiting_since + status.page_after_s)
        if step.reached(warn_at):
            summary = f"the update to version {status.next_version} gets no machine, and waits"
            yield "update_failed", summary, command
    if status.update_failure:
        step.wake_at(lapses_at := status.update_failed_at + UPDATE_PAGES_FOR_S)
        if not step.reached(lapses_at):
            yield "update_failed", status.update_failure, command
