"""What follows from an agent's report."""

from msgspec.structs import replace

from supervisor.core import work
from supervisor.core.jobs import attempts, replicas
from supervisor.core.machines import (
    evictions,
    launches,
    startup,
)
from supervisor.core.observations import Reported
from supervisor.core.state import Attempt, Checkpoint, Exit, Instance, Startup
from supervisor.core.step import Step

METRICS_KEPT = 100

SHUTDOWN_S = 30  # about what an operating system allows between SIGTERM and power-off


def on_report(step: Step, instance: Instance, report: Reported) -> None:
    if report.sequence <= instance.report_sequence:
        return
    instance.report_sequence = report.sequence
    instance.address = report.address
    alive_at = report.startup.began_at if report.startup else report.ready_at
    launches.presume(step, instance, alive_at or report.sent_at)

    if report.ready_at is not None and instance.ready_at is None:
        _on_ready(step, instance, report.ready_at)
        if report.startup:
            _on_startup(step, instance, report.startup)
    attempt = step.job.attempt
    current = attempt and attempt.number == report.attempt and instance.id in attempt.members
    if attempt and current and report.started_at is not None and attempt.running_at is None:
        _on_running(step, attempt, instance, report.started_at, report.restored)
    if report.notice:
        evictions.on_notice(step, instance, report.notice)
    replicas.on_report(step, instance, report)
    _log_notes(step, instance, report)
    if current and report.metrics:
        # An earlier attempt or another node may have reported what this one does not.
        others = [item for item in step.job.metrics.items() if item[0] not in report.metrics]
        step.job.metrics = dict([*others, *report.metrics.items()][-METRICS_KEPT:])
    if report.commit:
        _on_commit(step, instance, report.commit)
    if (
        attempt
        and current
        and report.exit
        and _is_news(report.exit, attempt.exits.get(instance.id))
    ):
        attempt.exits = {**attempt.exits, instance.id: _exit_of(report, report.exit)}
        if report.shutting_down and report.exit.kind == "interrupted":
            # A quick command has stopped before the shutdown that stopped it is heard of.
            attempts.stop(step, attempt, "now", "evicted", SHUTDOWN_S)
        if report.exit.machine_fault:
            step.log("machine_fault", report.exit.machine_fault, instance)
    elif not attempt and report.exit and report.exit.kind == "succeeded":
        attempts.accept_late_success(step, report.attempt, instance.id, report.exit)
    _on_departure(step, instance, report)


def _is_news(ending: Exit, known: Exit | None) -> bool:
    """A member that was given up may turn out to have succeeded while its peers are still at it."""
    return known is None or (ending.kind == "succeeded" and known.kind in ("evicted", "lost"))


def _log_notes(step: Step, instance: Instance, report: Reported) -> None:
    for number, kind, message in report.notes:
        if number > instance.notes_seen:
            instance.notes_seen = number
            step.log(kind, message, instance)
    for kind, detail in report.troubles.items():
        if kind not in instance.troubles:
            step.log(kind, detail, instance)
    instance.troubles = report.troubles


def _exit_of(report: Reported, ending: Exit) -> Exit:
    # An agent that has restarted knows neither of asking its command to stop nor of a code.
    restarted = report.started_at is not None and ending.code is None and ending.asked_at is None
    going_down = report.leaving is not None or report.rebooting
    unprompted = ending.kind == "interrupted" and (restarted or going_down)
    return replace(ending, unprompted=unprompted)


def _on_ready(step: Step, instance: Instance, at: float) -> None:
    instance.apply("ready")
    instance.ready_at = at
    step.job.streaks.boot_failures = step.job.streaks.setup_failures = 0
    step.measure("boot_s", at - instance.requested_at)
    step.log("ready", f"ready after {max(at - instance.requested_at, 0):.0f}s", instance)


def _on_startup(step: Step, instance: Instance, times: Startup) -> None:
    boot_s = max(times.began_at - (instance.launched_at or instance.requested_at), 0)
    instance.startup = replace(times, boot_s=round(boot_s, 3))
    step.job.egress_cost += instance.offer.download_per_gb * times.cache_bytes / 1e9


def _on_running(
    step: Step, attempt: Attempt, instance: Instance, at: float, restored: Checkpoint | None
) -> None:
    job = step.job
    attempt.running_at = attempt.kept_until = max(at, attempt.assigned_at)
    new = [i for i in job.instances if i.startup and i.id in attempt.members]
    for member in sorted(new, key=lambda member: member.ready_at or 0):
        attempt.startup, member.startup = member.startup, None
    work.build_on(job, restored)
    attempt.work_before_s = job.work_kept_s
    attempt.progress_before = restored.progress if restored else 0
    step.measure("restore_s", at - attempt.assigned_at)
    if restored:
        attempt.resumed_from = restored.name
        job.egress_cost += instance.offer.download_per_gb * restored.size_bytes / 1e9
    origin = f"checkpoint {restored.name}" if restored else "the beginning"
    step.log("running", f"attempt {attempt.number} is running from {origin}", instance)


def _on_commit(step: Step, instance: Instance, commit: Checkpoint) -> None:
    job, newest = step.job, step.job.checkpoint
    if newest and (commit.attempt, commit.sequence) <= (newest.attempt, newest.sequence):
        return
    if job.rewind and commit.attempt < job.rewind.first_attempt:
        return
    step.measure("upload_s", commit.committed_at - commit.saved_at)
    job.checkpoint = commit
    job.drought.early_deaths, job.drought.early_deaths_since = 0, None
    job.egress_cost += instance.offer.upload_per_gb * commit.size_bytes / 1e9
    attempt = job.attempt
    if attempt and attempt.number == commit.attempt:
        # A save on request says nothing of how often the trainer saves by itself.
        if attempt.kept_until is not None and attempt.stop != "now":
            step.measure("checkpoint_gap_s", commit.saved_at - attempt.kept_until)
        attempt.kept_until = commit.saved_at
    # A superseded attempt's late checkpoint is not the one that the running attempt builds on.
    if not attempt or attempt.number == commit.attempt or attempt.running_at is None:
        work.build_on(job, commit)
    size = f"{commit.size_bytes:,} byte{'s' * (commit.size_bytes != 1)}"
    step.log("checkpoint", f"committed {commit.name} ({size})", instance)


def _on_departure(step: Step, instance: Instance, report: Reported) -> None:
    if instance.released:
        return
    if report.setup_error is not None:
        startup.on_setup_error(step, instance, report.setup_error)
    elif report.unfit is not None:
        startup.on_unfit(step, instance, report.unfit)
    elif instance.dies_at is None:
        # An agent removes its machine after these exits, with or without a controller.
        finished = report.exit and report.exit.kind in ("succeeded", "restore_failed")
        if (report.leaving is not None or finished) and instance.apply("leave"):
            instance.dies_at = step.now + SHUTDOWN_S
            if report.shutting_down or not report.exit:
                step.log("leaving", f"the machine is going away: {report.leaving}", instance)
