"""Finds the job's container, and gives a command there the job's environment."""

import asyncio
import os
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from workers.agent.nursery import TAG_VARIABLE
from workers.agent.venue import Venue

START_LIMIT_S = 10  # it is down for a moment between attempts
ENGINE_LIMIT_S = 30


class NotRunning(OSError):
    def __init__(self) -> None:
        super().__init__("the job's container is not running yet; try again once `setup` runs")


async def pid_of(venue: Venue) -> int:
    """Of its first process, or 0."""
    with suppress(OSError, ValueError, subprocess.TimeoutExpired):
        done = await asyncio.to_thread(
            subprocess.run,
            [venue.engine, "inspect", "--format", "{{.State.Pid}}", venue.container],
            env=venue.env,
            capture_output=True,
            timeout=ENGINE_LIMIT_S,
        )
        return int(done.stdout)
    return 0


async def running_pid(venue: Venue) -> int:
    give_up_at = time.monotonic() + START_LIMIT_S
    while not (pid := await pid_of(venue)):
        if time.monotonic() > give_up_at:
            raise NotRunning
        await asyncio.sleep(0.2)
    return pid


@contextmanager
def entering(
    venue: Venue, folder: Path, arguments: list[str], tag: str, term: str | None
) -> Iterator[list[str]]:
    """The engine's command line that runs the container's shell with `arguments`.

    The variables go in a file, which keeps secrets off it and out of the engine's records.
    """
    folder.mkdir(mode=0o700, exist_ok=True)
    lines = [
        venue.preamble,
        "shell=$(command -v bash) || shell=sh",
        f'exec "$shell" {shlex.join(arguments)}\n',
    ]
    options = ["--interactive", f"--workdir={venue.cwd}", f"--env={TAG_VARIABLE}={tag}"]
    if term is not None:
        options += ["--tty", f"--env=TERM={term}"]
    with NamedTemporaryFile(dir=folder, buffering=0) as script:
        script.write(os.fsencode("\n".join(lines)))
        yield [venue.engine, "exec", *options, venue.container, "sh", script.name]
