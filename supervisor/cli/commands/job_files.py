"""Commands on job files. None needs a daemon."""

from pathlib import Path

import click

from supervisor.cli import output, wording
from supervisor.cli.options import env_option, file_argument, json_option


@click.command()
@file_argument
@env_option
@json_option
def validate(file: Path, envs: dict[str, str], as_json: bool) -> None:
    """Check a job file.

    With --json, print the job with its defaults filled in.
    """
    from supervisor.files.job import check_job

    job, unset = check_job(file, envs)
    if unset:
        output.note(f"Note: `submit` will need --env NAME=VALUE for {', '.join(unset)}")
    if as_json:
        output.print_json(job.model_dump(mode="json") | {"envs": job.envs | dict.fromkeys(unset)})
    else:
        output.show(f"{file} is valid: {wording.count(job.member_count(), 'job')} named {job.name}")


@click.command()
def schema() -> None:
    """Print the job file's JSON Schema, for editors."""
    from supervisor.files.schema import job_schema

    output.print_json(job_schema())


@click.command()
@file_argument
@env_option
@json_option
def convert(file: Path, envs: dict[str, str], as_json: bool) -> None:
    """Turn a SkyPilot task into a job file.

    The job file goes to stdout. Notes on what changed or has no counterpart go to stderr.
    Give --env for the variables in the task's workdir and file_mounts, which are filled in now.
    """
    from supervisor.files import skypilot

    conversion = skypilot.convert(file, envs)
    if as_json:
        output.print_json(conversion._asdict())
        return
    click.echo(conversion.text.encode(), nl=False)  # a job file is UTF-8 in any locale
    for note in conversion.notes:
        output.note(f"Note: {note}")
