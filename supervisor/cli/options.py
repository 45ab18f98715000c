"""Arguments that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

F = TypeVar("F", bound=Callable[..., Any])


class _Duration(click.ParamType):  # type: ignore[type-arg]
    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        from supervisor.files.durations import parse_duration

        try:
            return parse_duration(value).total_seconds()
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION = _Duration()  # in seconds


def _variables(_ctx: click.Context, _param: click.Parameter, pairs: list[str]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("write it as NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def _labels(ctx: click.Context, param: click.Parameter, pairs: list[str]) -> dict[str, str]:
    labels = _variables(ctx, param, pairs)
    if len(labels) < len(set(pairs)):
        raise click.BadParameter("a job has one value for each label; give each name once")
    return labels


def _not_empty(_ctx: click.Context, _param: click.Parameter, typed: str | None) -> str | None:
    """An unset shell variable must not pass for an option that was left out."""
    if typed == "":
        raise click.BadParameter("it is empty; give a value, or leave the option out")
    return typed


def _by(_ctx: click.Context, _param: click.Parameter, typed: str | None) -> str | None:
    if typed is None or typed == "owner" or (typed.startswith("label:") and typed != "label:"):
        return typed
    raise click.BadParameter("write owner, or label:KEY as in label:team")


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def add(command: F) -> F:
        for option in reversed(options):
            option(command)
        return command

    return add


def complete_job(
    _ctx: click.Context, _param: click.Parameter, typed: str
) -> list["CompletionItem"]:
    """Offers only names that need no quoting, since shells insert them as they are."""
    import re

    from click.shell_completion import CompletionItem

    from supervisor.client import Client, SupervisorError

    try:
        jobs = Client(timeout_s=1, patience_s=0).jobs(search=typed, limit=100)
    except SupervisorError:
        return []
    words = {word: job.state for job in jobs for word in (job.id, job.name, job.group) if word}
    return [
        CompletionItem(word, help=state)
        for word, state in words.items()
        if word.startswith(typed) and re.fullmatch(r"\w[\w.-]*", word)
    ]


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
follow_option = click.option("-f", "--follow", is_flag=True, help="Keep printing what is new.")
_ENV: dict[str, Any] = {
    "multiple": True,
    "metavar": "K=V",
    "callback": _variables,
    "help": "Set a variable, over the file's. Repeatable.",
}
_LABEL: dict[str, Any] = {"multiple": True, "metavar": "K=V", "callback": _labels}
env_option = click.option("--env", "envs", **_ENV)
at_option = click.option(
    "--at",
    metavar="NAME",
    callback=_not_empty,
    help="A stored checkpoint's id, or the newest of that name.",
)
# These two give their values the names of the client's arguments.
submit_options = _together(
    click.option("--env", **_ENV),
    click.option("--name", metavar="NAME", callback=_not_empty, help="Over the file's."),
    click.option("--label", "labels", **_LABEL, help="Set a label. Repeatable."),
    click.option(
        "--after",
        multiple=True,
        metavar="JOB",
        shell_complete=complete_job,
        help="Start once this has succeeded. Repeatable.",
    ),
    click.option(
        "--from",
        "start_from",
        metavar="SOURCE",
        help="Start from a checkpoint: a job's, a local path's or a bucket URL's.",
    ),
    at_option,
    click.option(
        "--key", metavar="KEY", callback=_not_empty, help="Used again, it gives the first job."
    ),
)
choice_options = _together(
    click.option("--owner", metavar="NAME", callback=_not_empty, help="Only this user's jobs."),
    click.option("--label", "labels", **_LABEL, help="Only jobs with this label. Repeatable."),
    click.option("--by", metavar="WHAT", callback=_by, help="Total by owner, or by label:KEY."),
)
config_option = click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Default: config.yaml in the state folder, if any.",
)
file_argument = click.argument("file", type=click.Path(path_type=Path, readable=False))
job_argument = click.argument("job", shell_complete=complete_job)
optional_job_argument = click.argument("job", required=False, shell_complete=complete_job)
