"""What to do about each kind of alert, in short. docs/alerts.md has it at length."""

from typing import NamedTuple

from supervisor.alerts.records import Alert


class Step(NamedTuple):
    text: str
    command: str | None = None


# In a command, {job} is the first of the alert's jobs, and {all} is its group if it is about one.
_STEPS: dict[str, tuple[Step, ...]] = {
    "no_capacity": (
        Step("Stored work is safe, and launches are retried. Read the answers.", "status {all}"),
        Step("A quota or configuration error will not pass by itself.", "doctor"),
        Step(
            "For a true shortage, wait, or let it fall back to on-demand.",
            "update {all} --on-demand-after 10m",
        ),
    ),
    "job_failed": (
        Step("Read its log.", "logs {job} --tail 100"),
        Step("If the cause has passed, {resume}.", "resume {all}"),
        Step("If the code is at fault, mend it and resume with the job file.", "resume {all} FILE"),
    ),
    "checkpoint_stale": (
        Step("Look for a hung trainer, and check that it saves in $CHECKPOINT_DIR.", "logs {job}"),
        Step("A drill asks it to save, and moves it to a new machine.", "evict {job}"),
    ),
    "uploads_failing": (
        Step("Read the bucket's error, and check the workers' access.", "events {job}"),
        Step("Do not evict the job: its progress is only on the machine."),
    ),
    "step_went_backwards": (
        Step("Compare the steps. It has probably started from scratch.", "checkpoints {job}"),
        Step("Stop it, and make its command load $RESUME_FROM.", "cancel {job}"),
        Step("Then go back to the good checkpoint.", "resume {job} FILE --at NAME"),
    ),
    "restore_failed": (
        Step("Look for deleted objects, missing permission or a small disk.", "events {job}"),
        Step("Mend the cause, then resume it.", "resume {all}"),
    ),
    "deadline_at_risk": (
        Step("The job carries on. See what holds it back.", "status {job}"),
        Step("Give it more time, or cancel it.", "update {all} --deadline DURATION"),
    ),
    "budget_exhausted": (
        Step("See where the money went.", "cost {all}"),
        Step("To go on, raise the budget and {resume}.", "resume {all} --budget DOLLARS"),
    ),
    "terminate_failing": (
        Step("Find the machine. It is safe to delete in the cloud's console.", "instances"),
        Step("Check the controller's permissions, and look for deletion protection.", "doctor"),
    ),
    "unknown_instance": (
        Step("Find the machine. It is left running.", "instances"),
        Step("Unless another deployment has the same name, delete it in the cloud's console."),
    ),
    "bucket_unreachable": (
        Step("Check credentials, policy, disk space and the provider's status.", "doctor"),
        Step("Avoid restarting the daemon, which cannot start without its bucket."),
    ),
    "cloud_unreachable": (
        Step("Check credentials, the network and the provider's status.", "doctor"),
    ),
    "decision_failing": (
        Step("This is a bug in the daemon. See what the job is running.", "status {all}"),
        Step("Report the traceback, which is in the daemon's log under the job's id."),
    ),
    "unreadable_record": (
        Step("See what could not be read. Its machines run on.", "status {job}"),
        Step("Upgrade every daemon, or restore the damaged record."),
    ),
    "old_daemon": (Step("Find the daemon from before the upgrade, and stop it."),),
    "replicas_short": (
        Step("See whether replicas are refused machines, or are failing.", "status {all}"),
        Step("If they fail, read what the server printed.", "logs {all} --tail 100"),
        Step("Mend the server, or give it more pools to choose from.", "update {all} FILE"),
    ),
    "update_failed": (
        Step("The old version serves on. Read what the new one printed.", "logs {all} --tail 100"),
        Step("Mend it, and update again.", "update {all} FILE"),
    ),
    "unrecognised_checkpoints": (
        Step("See what the save lacks.", "events {job}"),
        Step("A _SUCCESS file, written last, marks a folder as whole."),
    ),
    "checkpoint_too_slow": (
        Step("See the sizes.", "checkpoints {job}"),
        Step("Save more often, save less, or keep the bucket in the machines' region."),
    ),
    "price_high": (
        Step("The job moves at a checkpoint if it can. See the prices.", "pools"),
        Step("If no cheaper pool fits, give it more to choose from, or a higher limit."),
    ),
    "budget_warning": (
        Step("Compare its cost with its progress. It saves and stops at the limit.", "cost {all}"),
        Step("If it will not finish, raise the budget.", "update {all} --budget DOLLARS"),
    ),
}
_OF_THE_WHOLE_GROUP = ("budget_exhausted", "replicas_short", "update_failed")


def steps(alert: Alert, about: str = "") -> list[Step]:
    """`about` is the job or group that the reader is looking at."""
    job = next(iter(alert.jobs), "JOB")
    words = {
        "job": job,
        "all": about or (alert.job_count > 1 and alert.subject) or job,
        "resume": _resuming(alert),
    }
    if alert.kind in _OF_THE_WHOLE_GROUP and alert.subject:
        words["all"] = alert.subject
    return [
        Step(text.format(**words), command and f"supervisorctl {command.format(**words)}")
        for text, command in _STEPS.get(alert.kind, ())
    ]


def _resuming(alert: Alert) -> str:
    if alert.checkpoint_at is None:
        return "run it again; with no checkpoint, it starts over"
    if alert.job_count > 1:
        return "resume them, each from its last checkpoint if it has one"
    return "resume from the last checkpoint"
