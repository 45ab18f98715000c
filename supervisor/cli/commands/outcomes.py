"""How commands tell that a job has ended, and whether anything of it still bills."""

import click

from supervisor.cli import output, wording
from supervisor.client import Job
from supervisor.reasons import gist


def outcome(job: Job) -> str:
    why = f" ({gist(job.reason)})" if job.reason and job.reason != job.state else ""
    who = f"{job.id} ({wording.pairs(job.values)})" if job.values else job.id
    return f"{who} {job.state}{why}. It cost {wording.dollars(job.cost)}. {_machines(job)}"


def _machines(job: Job) -> str:
    machines = wording.count(job.machine_count, "machine")
    if not job.machine_count:
        return "No machine is left."
    if job.machines_kept_until:
        return (
            f"{machines} kept, and billing, until {wording.clock(job.machines_kept_until)}: "
            f"`supervisorctl ssh {'MEMBER' if job.members else job.id}` looks inside, and "
            f"`supervisorctl cancel {job.id}` ends that."
        )
    return (
        f"{machines} still shutting down, and billing until then; `supervisorctl instances` lists "
        "what is left."
    )


def conclude(job: Job) -> None:
    """Tell the outcome, and exit with it."""
    output.note(outcome(job))
    if job.state == "failed":
        look = "status" if job.members else "logs"
        output.note(
            f"See `supervisorctl {look} {job.id}`. `supervisorctl resume {job.id}` continues it, "
            "and takes new code if you add its job file."
        )
    if job.state != "succeeded":
        raise click.exceptions.Exit(1)
