"""`exec`, `ssh` and `forward`."""

import shlex
import socket
import sys
import time

import click

from supervisor.cli import output
from supervisor.cli.connecting import connect
from supervisor.cli.errors import BadInput, Failure
from supervisor.cli.options import job_argument
from supervisor.client import ApiError, Client, Conflict, NoReply, SupervisorError, Unreachable

MAX_COMMAND_BYTES = 30_000  # quoted; SSH need carry no larger a request
HOLD_SUBSYSTEM = "hold@spot-supervisor"
RECONNECT_PAUSE_S = 2
RECONNECT_TRIES = 10
_PORT = click.IntRange(1, 65535)

node_option = click.option(
    "--node", type=click.IntRange(0, 100_000), default=0, metavar="N", help="Its rank. Default: 0."
)


@click.command("exec")
@job_argument
@node_option
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
def exec(job: str, node: int, command: tuple[str, ...]) -> None:
    """Run a command on a job's machine.

    It runs in the job's folder, environment and container, and its words arrive as they are: for
    a pipeline, use `sh -c`. The exit code is the command's, or 255 if it was cut short.
    """
    from supervisor.cli.commands.visit import openssh
    from supervisor.cli.commands.visit.doorway import NoGateway, NoRoute

    line = shlex.join(command)
    try:
        if len(line.encode()) > MAX_COMMAND_BYTES:
            raise BadInput(f"the command is over {MAX_COMMAND_BYTES:,} bytes; send it as input")
    except UnicodeEncodeError:
        raise BadInput("the command is not valid UTF-8; send it as input to `sh`") from None
    client = connect()
    job = client.find(job).id
    purpose = {"kind": "exec", "node": node, "program": command[0][:1000]}
    try:
        code = openssh.visit(client, job, purpose, ["-T", "--", line])
    except (NoGateway, NoRoute, openssh.NoOpenSsh) as error:
        from supervisor.cli.commands.visit import by_bucket

        if isinstance(error, NoRoute):
            output.note(f"Going through the bucket: {error.message.splitlines()[0]}")
        code = by_bucket.run(client, job, node, list(command))
    sys.exit(code)


@click.command()
@job_argument
@node_option
def ssh(job: str, node: int) -> None:
    """Open a shell on a job's machine.

    It starts in the job's folder, environment and container. What it starts ends with it.
    """
    from supervisor.cli.commands.visit import openssh

    client = connect()
    sys.exit(openssh.visit(client, client.find(job).id, {"kind": "ssh", "node": node}, []))


@click.command()
@job_argument
@click.argument("port", type=_PORT)
@click.option("--local", type=_PORT, metavar="PORT", help="The port here. Default: the same.")
@node_option
def forward(job: str, port: int, local: int | None, node: int) -> None:
    """Reach a port of a job's machine from here, until Ctrl-C.

    It follows the job to its next machine, and ends when the job has none left.
    """
    from supervisor.cli.commands.visit import openssh

    local = local or port
    try:
        socket.create_server(("127.0.0.1", local)).close()
    except OSError as error:
        raise Failure(f"cannot listen on port {local} ({error.strerror}); try --local") from error
    client = connect()
    job = client.find(job).id
    purpose = {"kind": "forward", "node": node, "port": port}
    arguments = ["-T", f"-L127.0.0.1:{local}:localhost:{port}", "-s", HOLD_SUBSYSTEM]
    has_connected, tries_left = False, 1  # few, since each is an event in the job's history

    def announce() -> None:
        nonlocal has_connected, tries_left
        has_connected, tries_left = True, RECONNECT_TRIES
        output.note(f"Forwarding 127.0.0.1:{local} to port {port} of {job}. Ctrl-C ends it.")

    while True:
        try:
            code = openssh.visit(client, job, purpose, arguments, announce)
            if not (tries_left := tries_left - 1):
                sys.exit(code)
        except Failure:
            if not (tries_left := tries_left - 1):
                raise
        except SupervisorError as error:
            if not (has_connected and _may_pass(error)):
                raise
        time.sleep(RECONNECT_PAUSE_S)
        if _has_no_more_machines(client, job):
            output.note(f"{job} has ended.")
            return


def _may_pass(error: SupervisorError) -> bool:
    """The job is between machines, or the daemon is restarting."""
    is_busy = isinstance(error, ApiError) and error.status >= 500
    return is_busy or isinstance(error, Conflict | NoReply | Unreachable)


def _has_no_more_machines(client: Client, job: str) -> bool:
    try:
        status = client.request("GET", f"/v1/jobs/{job}")
    except SupervisorError:  # the next try shows whether it lasts
        return False
    return status["state"] in ("succeeded", "failed", "cancelled") and not status["machine_count"]
