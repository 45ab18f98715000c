"""`checkpoints` and `pull`."""

from pathlib import Path

import click

from supervisor.cli import output, wording
from supervisor.cli.connecting import connect
from supervisor.cli.options import at_option, job_argument, json_option
from supervisor.client import Client, Pulled

_NAMED_IN_A_WARNING = 5


@click.command()
@job_argument
@json_option
def checkpoints(job: str, as_json: bool) -> None:
    """List a job's checkpoints, oldest first."""
    client = connect()
    found = client.status(job)
    stored = client.checkpoints(found.id)
    if as_json:
        output.print_json(stored)
    elif found.removed:
        output.show(f"The checkpoints of {found.id} were removed.")
    elif not stored:
        output.show("No checkpoints. A job makes them by writing to $CHECKPOINT_DIR.")
    else:
        output.table(
            ["NAME", ">ATTEMPT", ">SIZE", "COMMITTED", "ID"],
            [
                [
                    each.name,
                    str(each.attempt),
                    wording.size(each.size_bytes),
                    wording.when(each.committed_at),
                    each.id,
                ]
                for each in stored
            ],
        )


@click.command()
@job_argument
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--checkpoint", is_flag=True, help="The newest checkpoint, in place of the outputs.")
@at_option
@json_option
def pull(job: str, folder: Path, checkpoint: bool, at: str | None, as_json: bool) -> None:
    """Copy a job's outputs, or a checkpoint, into DIR.

    Files of the same name are replaced, once everything has arrived. Each member of a group gets
    a folder, named by its index. --at implies --checkpoint.
    """
    import signal

    from supervisor.cli import interrupts

    client, checkpoint = connect(), checkpoint or at is not None
    with interrupts.handled(signal.default_int_handler, signal.SIGTERM), output.Stages() as bars:
        pulled = client.pull(job, folder, checkpoint=checkpoint, at=at, progress=bars.advance)

    for warning in pulled.warnings[:_NAMED_IN_A_WARNING]:
        output.note(f"Warning: {warning}")
    for link in pulled.links_left_out:
        output.note(f"Warning: left out {link}, a link that leads outside {folder}")
    if pulled.missing:
        _warn_of_missing(client, pulled, "checkpoint" if checkpoint else "output")
    if not checkpoint and pulled.state != "succeeded":
        output.note(f"Warning: {pulled.id} is {pulled.state}, so its outputs may be partial.")
    if as_json:
        output.print_json(pulled)
    else:
        files, source = wording.count(pulled.file_count, "file"), pulled.checkpoint
        origin = f", from {source.name} ({source.id})" if checkpoint and source else ""
        output.show(f"Pulled {files} ({wording.size(pulled.size_bytes)}) into {folder}{origin}")


def _warn_of_missing(client: Client, pulled: Pulled, what: str) -> None:
    values = {member.id: member.values for member in client.jobs(group=pulled.id)}
    first = pulled.missing[:_NAMED_IN_A_WARNING]
    some = ", ".join(wording.named(member, values.get(member, {})) for member in first)
    output.note(f"Warning: {len(pulled.missing)} of {len(values)} members have no {what}: {some}")
