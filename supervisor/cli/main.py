"""The entry point. A command's module is loaded when it runs, so that every command starts fast."""

import atexit
import gc
import io
import os
import sys
from importlib import import_module
from typing import Any

# These imports make many objects that last, and searching them for garbage is 5% of `status`.
gc.disable()
try:
    import click

    from supervisor.cli.errors import INTERRUPTED, BadInput, Failure
    from supervisor.client import InvalidInput, SupervisorError
    from supervisor.files.errors import FileError
finally:
    gc.freeze()
    gc.enable()

# Heading in --help -> command -> the module that has a function of that name.
_SECTIONS = {
    "Start": {"demo": "demo.command", "serve": "serve", "submit": "submit", "run": "run"},
    "Watch": {"status": "status", "events": "follow", "logs": "follow", "wait": "follow"},
    "Steer": dict.fromkeys(["cancel", "resume", "update", "evict", "rm"], "steer"),
    "Enter": {
        "exec": "visit.commands",
        "ssh": "visit.commands",
        "ssh-config": "visit.config",
        "forward": "visit.commands",
    },
    "Results": {"checkpoints": "pull", "pull": "pull", "cost": "cost"},
    "Fleet": {
        "instances": "fleet",
        "pools": "fleet",
        "alerts": "alerts",
        "users": "users",
        "tokens": "tokens",
        "gateway": "gateway",
        "doctor": "doctor",
    },
    "Prepare": {
        "validate": "job_files",
        "convert": "job_files",
        "simulate": "simulate",
        "schema": "job_files",
        "completion": "completion",
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        # Or the interpreter ends by searching every module for garbage, a seventh of `status`.
        atexit.register(gc.freeze)
        return super().main(*args, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _MODULES else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not args[0].startswith("-") and not ctx.resilient_parsing:
            from difflib import get_close_matches

            hint = "".join(f" Did you mean {c}?" for c in get_close_matches(args[0], _MODULES, 1))
            ctx.fail(f"No such command {args[0]!r}.{hint}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULES))
        for heading, names in _SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(width), _load(name).get_short_help_str(64)) for name in names]
                )

    def invoke(self, ctx: click.Context) -> Any:
        for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
            if getattr(sys, name) is None:  # closed, as by `>&-`
                setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except (FileError, InvalidInput) as error:
            raise BadInput(str(error)) from error
        except SupervisorError as error:
            raise Failure(str(error)) from error
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:
            raise  # click leaves quietly
        except OSError as error:
            raise Failure(f"{error}; check the path, its permissions and the disk") from error


def _load(name: str) -> click.Command:
    command: click.Command = getattr(
        import_module(f"supervisor.cli.commands.{_MODULES[name]}"), name.replace("-", "_")
    )
    return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="spot-supervisor", message="spot-supervisor %(version)s")
def main() -> None:
    """Run training jobs on spot machines, without losing work or leaking machines.

    JOB is an id or a name. SPOT_HOME is the state folder; SPOT_URL and SPOT_TOKEN reach a remote
    daemon.
    """
