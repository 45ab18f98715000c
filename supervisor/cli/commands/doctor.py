"""`doctor`: checks that only read, and with --launch a trial job on each provider."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from supervisor.cli import interrupts, output, wording
from supervisor.cli.errors import BadInput, Failure
from supervisor.cli.options import config_option, json_option
from supervisor.home import state_folder

if TYPE_CHECKING:
    from providers.base import Check
    from supervisor.daemon.operations.trial import Trial
    from supervisor.files.config import Config

Report = Callable[["Check"], None]

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_S = 3  # a wrapper such as `uv run` passes on the Ctrl-C that the terminal has already sent


class _Interruption:
    """The first signal stops the trials, and a second Ctrl-C stops their removal."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.at_once = True  # while there is nothing that the first signal must wait for
        self._first_at = 0.0

    def __call__(self, number: int, _: object) -> None:
        if self.stop.is_set():
            # A closing terminal may send SIGHUP more than once.
            if number == signal.SIGINT and time.monotonic() - self._first_at > ECHO_S:
                raise KeyboardInterrupt
            return
        self._first_at = time.monotonic()
        self.stop.set()
        if self.at_once:
            raise KeyboardInterrupt
        with suppress(OSError):
            output.note("Removing what the trial made. Ctrl-C again leaves it.")


@click.command()
@config_option
@click.option("--launch", is_flag=True, help="Also run a tiny job on each provider. Costs money.")
@click.option("-y", "--yes", is_flag=True, help="With --launch, do not ask first.")
@click.option("--infra", metavar="PLACE", help="With --launch, only here: aws or aws/us-east-1.")
@click.option("--gpu", metavar="NAME", help="With --launch, this GPU: H100:8, or none.")
@json_option
def doctor(
    config: Path | None, launch: bool, yes: bool, infra: str | None, gpu: str | None, as_json: bool
) -> None:
    """Check Redis, the bucket, the clouds and the alert targets.

    Needs no daemon, and spends nothing without --launch. With it, states the price, asks, and takes
    one tiny job on each provider through boot, GPU check, checkpoint, eviction, resume and removal.
    """
    import msgspec

    from supervisor.daemon.operations.doctor import examine
    from supervisor.files.config import load_config

    if not launch and (yes or infra or gpu):
        raise BadInput("--yes, --infra and --gpu go with --launch")
    home = state_folder()
    loaded = load_config(config, home)
    places = _places(loaded, infra, gpu) if launch else {}
    checks: list[Check] = []
    printing = threading.Lock()

    def report(check: "Check") -> None:
        with printing:
            checks.append(check)
            if not as_json:  # one by one, since a cloud can take a while
                _print(check)

    for check in examine(loaded, home):
        report(check)
    try:
        if launch:
            _launch(loaded, home, places, gpu, yes, report)
    finally:
        if as_json:
            output.print_json(msgspec.to_builtins(checks))
    if failed := [check.name for check in checks if not check.ok]:
        raise Failure(f"{wording.count(len(failed), 'check')} failed: {', '.join(failed)}")


def _print(check: "Check") -> None:
    verdict = wording.coloured("ok" if check.ok else "failed")
    lead = verdict._replace(text=verdict.text.ljust(6))
    seconds = getattr(check, "seconds", None)
    took = "" if seconds is None else f" ({seconds:.1f}s)"
    fix = [["", f"Fix: {check.fix}"]] if check.fix else []
    output.table(["", ""], [[lead, f"{check.name}{took}: {check.detail}"], *fix])


def _places(config: "Config", infra: str | None, gpu: str | None) -> dict[str, str]:
    """The `infra` of each provider's trial."""
    from pydantic import ValidationError

    from supervisor.files.job import JobFile

    for flag, key, value in (("--infra", "infra", infra), ("--gpu", "accelerators", gpu)):
        try:
            JobFile.model_validate({"run": "true", "resources": {key: value} if value else {}})
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise BadInput(f"{flag}: {cause}") from None
    names = list(config.providers.configured())
    if not infra:
        return {name: name for name in names}
    if (name := infra.partition("/")[0].lower()) not in names:
        raise BadInput(f"--infra: {name} is not configured; name one of {', '.join(names)}")
    return {name: infra}


def _launch(
    config: "Config", home: Path, places: dict[str, str], gpu: str | None, yes: bool, report: Report
) -> None:
    import logging

    import structlog

    from providers.base import Check
    from supervisor.cli.commands.trial_daemon import PREFIX, trial_daemon
    from supervisor.daemon.errors import RequestError, StartupError
    from supervisor.daemon.operations.trial import Trial
    from supervisor.daemon.operations.trial_plan import plan_trial
    from workers.storage.bucket import BucketError

    # The steps say all that the daemon's log would.
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    logging.getLogger().addHandler(logging.NullHandler())

    def fail(name: str, error: Exception, fix: str) -> None:
        report(Check(name=name, ok=False, detail=str(error), fix=fix))

    interruption = _Interruption()
    stop = interruption.stop
    try:
        with interrupts.handled(interruption, *_ENDINGS), trial_daemon(config, home) as parts:
            trials = []
            for provider, infra in places.items():
                try:
                    plan = plan_trial(parts, provider, infra, gpu)
                except RequestError as error:
                    fail(f"{provider} trial", error, "Mend what failed above, or change --gpu.")
                    continue
                output.note(f"The trial on {provider} takes {plan.price}.")
                trials.append(Trial(parts, plan, stop))
            if trials and not yes:
                _confirm()
            interruption.at_once = False
            _run(trials, stop, report)
    except StartupError as error:
        fail("trial", error, "Mend that, and run `doctor --launch` again.")
    except BucketError as error:
        fail("trial's objects", error, f"Delete {PREFIX} from the bucket.")
    if stop.is_set():
        raise KeyboardInterrupt


def _confirm() -> None:
    click.echo("Launch? [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline()
    if not answer:
        click.echo(err=True)
        raise BadInput("there was no answer, so nothing was launched; pass --yes")
    if answer.strip().lower() not in ("y", "yes"):
        raise Failure("nothing was launched")


def _run(trials: "list[Trial]", stop: threading.Event, report: Report) -> None:
    """All at once. Each goes on to its removal, whatever stops it."""

    def report_if_heard(check: "Check") -> None:
        try:
            report(check)
        except OSError:  # the terminal or the pipe has closed
            stop.set()

    threads = [threading.Thread(target=t.run, args=[report_if_heard], daemon=True) for t in trials]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except KeyboardInterrupt:
        for trial in trials:
            if trial.may_have_machines:
                output.note(
                    f"{trial.provider} may still bill for machines whose tags name the job "
                    f"{trial.id}. Those that have booted remove themselves within the hour."
                )
        raise
