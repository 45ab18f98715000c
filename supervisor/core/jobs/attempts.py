"""An attempt's life: assigned to ready instances, perhaps asked to stop, ended with a verdict."""

from typing import Literal

from msgspec.structs import replace

from supervisor.core import speed, work
from supervisor.core.machines import (
    drought,
    endings,
)
from supervisor.core.state import HISTORY_KEPT, Attempt, End, Exit, Instance, Job, Stop
from supervisor.core.step import Step

REPORT_MARGIN_S = 60  # after its grace, for a member to store what it has and say so
SUCCEEDED = "the command exited 0 and its result is stored"
MAX_FREE_RESTARTS = 10
MAX_MACHINE_FAULTS = 5
LOADING_S = 120  # a crash within this time of the start may be the checkpoint's fault
_FINAL_STOPS: tuple[End, ...] = ("cancelled", "budget", "timed_out", "released")


def start(step: Step, members: list[Instance]) -> None:
    job = step.job
    job.attempt_count += 1
    job.attempt = Attempt(
        number=job.attempt_count,
        version=job.version,
        members=tuple(member.id for member in members),
        addresses=tuple(member.address for member in members),
        pool=members[0].offer.pool,
        market=members[0].market,
        hardware=members[0].offer.hardware,
        assigned_at=step.now,
    )
    for member in members:
        member.apply("assign")
        member.has_run = True
    job.drought.refused_since = job.drought.partial_since = None
    job.drought.refusals, job.drought.reservation = {}, None
    nodes = f"{len(members)} nodes in " if job.spec.max_nodes > 1 else ""
    step.log("attempt", f"attempt {job.attempt_count} starts on {nodes}{job.attempt.pool}")


def stop(step: Step, attempt: Attempt, when: Stop, cause: End, grace_s: float) -> None:
    """A later request can only hasten an earlier one."""
    asked_at = attempt.stop_asked_at
    if attempt.stop == "now" and asked_at is not None:
        if when == "now":
            attempt.stop_grace_s = min(attempt.stop_grace_s, step.now + grace_s - asked_at)
            if cause in _FINAL_STOPS:
                attempt.stop_cause = cause
        return
    attempt.stop, attempt.stop_cause = when, cause
    attempt.stop_grace_s = grace_s
    attempt.stop_asked_at = step.now if asked_at is None or when == "now" else asked_at
    if when == "now":
        attempt.told_at = None


def is_last_try(job: Job) -> bool:
    """A gang's crash may turn out to be a peer's death, so its nodes always wait to be told."""
    spec = job.spec
    return spec.max_nodes == 1 and not spec.retry_exit_codes and job.failures >= spec.max_failures


def after_early_crash(job: Job) -> Literal["retry", "resume"] | None:
    """How the next attempt follows one that may have crashed on the checkpoint that it loaded."""
    last = job.past_attempts[-1] if job.past_attempts else None
    if not last or last.end != "crashed" or last.resumed_from is None:
        return None
    if job.rewind and last.number < job.rewind.first_attempt:
        return None  # the user has chosen the checkpoint
    ran_s = (last.ended_at or 0) - (last.running_at or 0)
    codes = {ending.code for ending in last.exits.values()}
    if ran_s > LOADING_S or not codes.isdisjoint(job.spec.retry_exit_codes):
        return None
    return "retry" if job.failures else "resume"


def withdraw_stop(attempt: Attempt) -> None:
    attempt.stop = attempt.stop_cause = attempt.stop_asked_at = None
    attempt.stop_withdrawn = True


def advance(step: Step, attempt: Attempt) -> None:
    members = [step.job.instance(name) for name in attempt.members if name not in attempt.exits]
    working = [member for member in members if member]
    _stop_if_disturbed(step, attempt, working)
    if attempt.running_at is None and _has_had(step, attempt, step.view.timing.boot_limit_s):
        # Nodes wait for each other to restore. The stop shows which of them still answer.
        stop(step, attempt, "now", "interrupted", 0)
    stopping = working and attempt.stop == "now"
    if stopping and _has_had(step, attempt, _time_to_stop_s(step.job, attempt)):
        for member in working:
            endings.write_off(step, member, step.now)
            endings.release(step, member, "it does not answer")
        working = []
    if not working:
        _end(step, attempt)


def _time_to_stop_s(job: Job, attempt: Attempt) -> float:
    """A move is our own choice, so it waits for a slow upload, and for one ahead of it."""
    upload_s = max(job.measures.upload_s, default=0) if attempt.stop_cause == "moved" else 0
    return attempt.stop_grace_s + 2 * upload_s + REPORT_MARGIN_S


def _stop_if_disturbed(step: Step, attempt: Attempt, working: list[Instance]) -> None:
    """One node's trouble stops every rank: with time to save only while all are still there."""
    deadlines = [member.dies_at for member in working if member.dies_at is not None]
    if deadlines and not step.job.replica:  # which has nothing to save, and serves on
        stop(step, attempt, "now", "evicted", max(min(deadlines) - step.now, 0))
    for ending in sorted(attempt.exits.values(), key=lambda ending: ending.at):
        if ending.kind == "interrupted":
            # It stopped as asked; its peers may still be storing their parts of that save.
            if attempt.stop != "now":
                cause = attempt.stop_cause or "interrupted"
                stop(step, attempt, "now", cause, step.view.timing.stop_grace_s)
        elif ending.kind != "succeeded":
            stop(step, attempt, "now", ending.kind, 0)


def _has_had(step: Step, attempt: Attempt, time_s: float) -> bool:
    """Time to obey counts from when the order was published, however long ago it was decided."""
    job = step.job
    current = (job.orders.attempt, job.orders.stop) == (attempt.number, attempt.stop)
    if attempt.told_at is None and current and job.published_revision == job.orders_revision:
        attempt.told_at = step.now
    if attempt.told_at is None:
        return False
    step.wake_when_overdue(attempt.told_at + time_s)
    return step.overdue(attempt.told_at + time_s)


def _verdict(step: Step, attempt: Attempt) -> End:
    kinds = {ending.kind for ending in attempt.exits.values()}
    if kinds == {"succeeded"}:
        return "succeeded"
    if attempt.stop_cause in _FINAL_STOPS:
        return attempt.stop_cause
    job = step.job
    evicted = {i.id for i in job.instances if i.evicted} | {
        b.instance for b in job.bills if b.evicted
    }
    warned = any(
        name in evicted and ending.kind != "lost" for name, ending in attempt.exits.items()
    )
    alone = len(attempt.members) == 1
    if (warned or attempt.stop_cause == "evicted") and not (alone and kinds == {"crashed"}):
        return "evicted"
    # A rank crashes when a peer stops or dies, so a crash counts only if nothing else explains it.
    if "lost" in kinds:
        return "lost"
    if "restore_failed" in kinds:
        return "restore_failed"
    explained = any(ending.unprompted for ending in attempt.exits.values())
    explained |= attempt.stop_withdrawn and "interrupted" in kinds
    if "crashed" in kinds and (alone or (attempt.stop_cause == "crashed" and not explained)):
        return "crashed"
    return "moved" if attempt.stop_cause == "moved" else "interrupted"


def _end(step: Step, attempt: Attempt) -> None:
    job = step.job
    end = attempt.end = _verdict(step, attempt)
    last_exit_at = max((ending.at for ending in attempt.exits.values()), default=step.now)
    ended_at = attempt.ended_at = min(max(last_exit_at, attempt.assigned_at), step.now)
    _account(step, attempt, ended_at)
    step.log("attempt_ended", f"attempt {attempt.number} ended: {end}")

    exits = sorted(attempt.exits.values(), key=lambda ending: ending.at)
    culprit = next((ending for ending in exits if ending.kind == end), None)
    fault = next((ending.machine_fault for ending in exits if ending.machine_fault), None)
    if attempt.running_at is not None and not fault:
        job.streaks.machine_faults = 0
    if end == "succeeded":
        step.end_job("succeeded", SUCCEEDED)
    elif end == "crashed" and culprit:
        _count_crash(step, culprit)
    elif end == "restore_failed" and culprit and job.outcome is None:
        step.end_job(
            "failed", f"no checkpoint could be restored: {culprit.detail}", "restore_failed"
        )
    elif end == "interrupted" and fault:
        _count_machine_fault(step, fault)
    elif end in ("evicted", "lost", "interrupted"):
        saved = job.checkpoint and job.checkpoint.attempt == attempt.number
        if not (saved or job.replica) and ended_at - attempt.assigned_at < drought.EARLY_DEATH_S:
            drought.count_early_death(step, 1)
    job.paces, job.attempt = speed.paces(job), None
    _remember(job, attempt)
    _end_if_going_nowhere(step, attempt, culprit)


def _remember(job: Job, attempt: Attempt) -> None:
    """The record is written whole at each change, so its size must not grow with the gang's."""
    older = job.past_attempts[-max(HISTORY_KEPT // job.spec.max_nodes, 20) + 1 :]
    if older:
        older = (*older[:-1], replace(older[-1], exits={}, addresses=()))
    job.past_attempts = (*older, attempt)


def accept_late_success(step: Step, number: int, member: str, success: Exit) -> None:
    """A machine that was given up on had finished after all, and nothing has started since."""
    job = step.job
    last = job.past_attempts[-1] if job.past_attempts else None
    if job.outcome or not last or last.number != number or last.end == "succeeded":
        return
    if last.version < job.version or (job.rewind and number < job.rewind.first_attempt):
        return  # the user has since asked for something else
    last = replace(last, exits={**last.exits, member: success})
    if all(ending.kind == "succeeded" for ending in last.exits.values()):
        if last.kept_until is not None and last.ended_at is not None:
            job.lost_s -= max(last.ended_at - last.kept_until, 0)
        last.end, last.kept_until = "succeeded", last.ended_at
        step.end_job("succeeded", SUCCEEDED)
    job.past_attempts = (*job.past_attempts[:-1], last)


def _account(step: Step, attempt: Attempt, ended_at: float) -> None:
    job = step.job
    if attempt.kept_until is None:
        return
    if attempt.end == "succeeded" or job.replica:
        attempt.kept_until = ended_at
        return
    job.lost_s += max(ended_at - attempt.kept_until, 0)
    asked = [ending.asked_at for ending in attempt.exits.values() if ending.asked_at is not None]
    newest = job.checkpoint
    if asked and newest and newest.attempt == attempt.number and newest.saved_at >= min(asked):
        step.measure("save_s", newest.saved_at - min(asked))
        # Only now is it known that the time spent on that save was no work.
        attempt.checkpointing_s = newest.saved_at - min(asked)
        job.lost_s += attempt.checkpointing_s
        job.checkpointing_s += attempt.checkpointing_s
        work.build_on(job, newest)


def _count_crash(step: Step, crash: Exit) -> None:
    job = step.job
    # A crash of old code says nothing of the version that is waiting to replace it.
    if crash.code not in job.spec.retry_exit_codes and not job.is_updating:
        job.failures += 1
    reason = crash.detail or "the command crashed"
    if job.failures <= job.spec.max_failures:
        step.log("retrying", reason)
    elif job.outcome is None:
        step.end_job("failed", reason)
        if job.spec.keep_failed_s:
            job.machines_kept_until = step.now + job.spec.keep_failed_s


def _count_machine_fault(step: Step, fault: str) -> None:
    """The machine is replaced. When every one has the same fault, the cause is in the job."""
    count = step.job.streaks.machine_faults = step.job.streaks.machine_faults + 1
    if count >= MAX_MACHINE_FAULTS:
        step.end_job(
            "failed",
            f"{count} attempts in a row could not start on their machines: {fault}; "
            "if their disks are too small, raise resources.disk_size",
        )


def _end_if_going_nowhere(step: Step, attempt: Attempt, culprit: Exit | None) -> None:
    """Restarts that no allowance counts would otherwise go on, and be billed, for ever."""
    job = step.job
    if job.checkpoint and job.checkpoint.attempt == attempt.number:
        job.streaks.free_restarts = 0
        return
    retried = attempt.end == "crashed" and culprit and culprit.code in job.spec.retry_exit_codes
    if retried or attempt.end == "interrupted":
        job.streaks.free_restarts += 1
    if job.streaks.free_restarts >= MAX_FREE_RESTARTS:
        step.end_job(
            "failed", f"{job.streaks.free_restarts} restarts in a row made no new checkpoint"
        )
