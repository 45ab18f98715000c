"""`run`: submit and follow. However it ends, it says whether a machine is still billing."""

import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from supervisor.cli import interrupts, output, wording
from supervisor.cli.commands.outcomes import conclude, outcome
from supervisor.cli.commands.submit import record
from supervisor.cli.connecting import connect
from supervisor.cli.errors import Failure
from supervisor.cli.options import file_argument, json_option, submit_options
from supervisor.client import Client, Job, SupervisorError

# Long enough for a save and a cloud's slowest delete: the daemon may stop when this does.
MACHINES_GO_S = 600
_WORTH_TELLING = ("notice", "rebalance", "drill", "lost", "moving", "retrying", "setup_failed")


@click.command()
@file_argument
@submit_options
@json_option
def run(file: Path, as_json: bool, **choices: Any) -> None:
    """Submit a job, follow it, and exit with its outcome.

    Starts a daemon for the duration if none is running. Ctrl-C cancels the job and waits until
    its machines are gone. With --json, stdout has the final status in place of the job's output.
    With a --key that already has a job, it follows that one.
    """
    from supervisor.cli.commands.temporary_daemon import daemon_in

    client = connect()
    with interrupts.handled(signal.default_int_handler, signal.SIGTERM), ExitStack() as daemon:
        with (
            output.Stages() as bars,
            client.patient().prepare(file, progress=bars.advance, **choices) as submission,
        ):
            bars.clear()
            if client.url is None and daemon.enter_context(daemon_in(client.home, _warn_of_jobs)):
                output.note(
                    "No daemon was running, so this command has started one. Afterwards, "
                    "`status`, `logs` and `pull` need `supervisorctl serve`."
                )
            submission.upload()
        job = ""
        try:
            with interrupts.held_back():
                job = record(submission).id
            output.note(f"Submitted {job}. Ctrl-C cancels it.")
            final = _follow(client.patient(), job, with_logs=not as_json)
        except KeyboardInterrupt:
            if job:
                _cancel(client, job)
            raise
        except (SupervisorError, OSError):
            if job:
                _warn_of_billing(job)
            raise
        if as_json:
            output.print_json(final)
    conclude(final)


def _follow(client: Client, job: str, with_logs: bool) -> Job:
    from supervisor.cli.commands.log_printer import LogPrinter

    events, logs, printer, told = client.event_feed(job), client.log_feed(job), LogPrinter(), ""
    for latest in client.watch(job, machines_go_s=MACHINES_GO_S):
        news = []
        if not latest.members:
            news = [event.message for event in events.news() if event.kind in _WORTH_TELLING]
            for part in logs.news() if with_logs else ():
                printer.print(part)
        doing = latest.reason
        if latest.ended:
            going = latest.machine_count and not latest.machines_kept_until
            doing = f"{latest.state}; removing its machines" if going else told
        if doing != told:
            news.append(told := doing)
        for line in news:
            if sys.stdout.isatty():  # a pipe gets the job's lines unbroken
                printer.end_line()
            output.note(f"[{latest.name}] {wording.reason(line)}")
    printer.end_line()
    return latest


def _cancel(client: Client, job: str) -> None:
    try:
        with interrupts.held_back():
            client.cancel(job)
        output.note(f"Cancelling {job}, and waiting for its machines to go. Ctrl-C again leaves.")
        final = client.wait(job, machines_go_s=MACHINES_GO_S)
    except (KeyboardInterrupt, SupervisorError) as error:
        if isinstance(error, SupervisorError):
            Failure(str(error)).show()
        _warn_of_billing(job)
        return
    output.note(outcome(final))
    if final.state == "cancelled":
        output.note(f"With a daemon running, `supervisorctl resume {job}` continues it.")


def _warn_of_billing(job: str) -> None:
    output.note(
        f"{job} may still have a machine that is billing. With a daemon running (`supervisorctl "
        f"serve`), `supervisorctl cancel {job}` ends it and says when none is left."
    )


def _warn_of_jobs() -> None:
    try:
        states = Client(timeout_s=10, patience_s=0).fleet().jobs
    except SupervisorError:
        return
    if unfinished := sum(states.get(state, 0) for state in wording.UNFINISHED):
        output.note(
            f"Warning: this command's daemon stops with {wording.count(unfinished, 'job')} "
            "unfinished. Their machines go on; run `supervisorctl serve` to look after them."
        )
