"""What happens in the demo. Each step waits for what it needs to see, never for a set time."""

import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from supervisor.cli.commands.demo.screen import Screen
from supervisor.cli.commands.demo.stage import PAGE_AFTER_S, POOLS, TRAINER, Stage, set_stage
from supervisor.cli.commands.demo.train import EPOCHS
from supervisor.cli.errors import Failure
from supervisor.client import Attempt, Client

STEP_PATIENCE_S = 300
_POLL_S = 0.2


def tell() -> None:
    with Screen() as screen:
        screen.say(
            "A small neural network trains on make-believe spot machines, which are processes on "
            "this computer. The daemon, the agents and the commands are the real ones."
        )
        with set_stage() as stage:
            story = _Story(stage, screen)
            story.submit()
            story.evict_with_notice()
            story.kill_without_notice()
            story.dry_up()
            story.finish()
            story.compare()
        screen.say("")
        screen.say("The demo has removed its daemon, machines and files. Next, your own job:")
        screen.say("  supervisorctl run job.yaml", "bold")


class _Story:
    def __init__(self, stage: Stage, screen: Screen) -> None:
        self._stage = stage
        self._screen = screen
        self._client = Client(home=stage.home, outage_s=STEP_PATIENCE_S).patient()
        self._pages_shown = 0

    def submit(self) -> None:
        self._screen.chapter("1. Submit", "The job goes to the cheapest pool.")
        self._stage.allow_epochs(28)
        job = self._command("submit", "job.yaml").strip()
        self._events = self._client.event_feed(job)
        self._logs = self._client.log_feed(job)
        self._job = self._client.status(job)
        self._until("training began", lambda: self._screen.epoch >= 22)

    def evict_with_notice(self) -> None:
        self._screen.chapter(
            "2. An eviction, with notice",
            "The pool takes its machine back. The trainer saves while a replacement boots.",
        )
        self._command("pools", "set", self._attempt().pool, "--capacity", "0")
        self._until_resumed()
        self._stage.allow_epochs(58)
        self._until("a later checkpoint", lambda: self._screen.epoch >= 52 and self._saved(50))

    def kill_without_notice(self) -> None:
        self._screen.chapter(
            "3. A kill, without notice",
            "Nothing can be saved. The job goes back to its last periodic checkpoint.",
        )
        self._command("evict", "spirals", "--notice", "0s")
        self._until_resumed()
        self._stage.allow_epochs(88)
        self._until("more training", lambda: self._screen.epoch >= 78)

    def dry_up(self) -> None:
        self._screen.chapter(
            "4. A drought",
            f"No pool has a machine. Someone is paged after {PAGE_AFTER_S}s (by default, 15m).",
        )
        in_use = self._attempt().pool
        for pool in [*(pool for pool in POOLS[1:] if pool != in_use), in_use]:
            self._command("pools", "set", pool, "--capacity", "0")
        self._until("the page", lambda: self._paged("alert.firing"))
        self._screen.chapter("5. Capacity returns", "The job goes on, and the alert resolves.")
        self._command("pools", "set", POOLS[0], "--capacity", "1")
        self._until_resumed()
        self._stage.allow_epochs(EPOCHS - 1)
        self._until("the alert resolved", lambda: self._paged("alert.resolved"))

    def finish(self) -> None:
        self._stage.allow_epochs(EPOCHS)
        self._until(
            "the job's end",
            lambda: self._job.state == "succeeded" and not self._job.machine_count,
        )

    def compare(self) -> None:
        self._screen.chapter("6. The result", "Was anything lost on the way?")
        self._command("status", "spirals")
        self._command("pull", "spirals", "result")
        self._screen.say("Training once more, here and uninterrupted, to compare.")
        ours = _digest(self._stage.folder / "result")
        reference = _digest(_train_uninterrupted(self._stage.folder / "uninterrupted"))
        self._screen.say("")
        self._screen.say(f"  {'interrupted':14} weights  sha256 {ours[:32]}")
        self._screen.say(f"  {'uninterrupted':14} weights  sha256 {reference[:32]}")
        if ours != reference:
            raise Failure("the weights differ from those of an uninterrupted run")
        interruptions = len(self._job.attempts) - 1
        self._screen.say(
            f"After {interruptions} interruptions, the weights are identical, bit for bit.",
            "bold green",
        )

    def _attempt(self) -> Attempt:
        return self._job.attempts[-1]

    def _saved(self, epoch: int) -> bool:
        return self._job.checkpoint is not None and self._job.checkpoint.name == f"epoch-{epoch}"

    def _paged(self, kind: str) -> bool:
        shown = self._stage.pages[: self._pages_shown]
        return any(p["type"] == kind and p["data"]["kind"] == "no_capacity" for p in shown)

    def _until_resumed(self) -> None:
        earlier = self._attempt().number
        self._until(
            "the next attempt",
            lambda: self._attempt().number > earlier and self._attempt().running_at,
        )
        # A run that began again would end with the same weights, and prove nothing.
        if not self._attempt().resumed_from:
            raise Failure("the job began again, when it should have resumed from a checkpoint")

    def _until(self, what: str, holds: Callable[[], object]) -> None:
        give_up_at = time.monotonic() + STEP_PATIENCE_S
        while True:
            self._catch_up()
            if holds():
                return
            state, reason = self._job.state, self._job.reason
            if state in ("failed", "cancelled") or time.monotonic() > give_up_at:
                raise Failure(f"the demo stopped short of {what}: the job is {state} ({reason})")
            time.sleep(_POLL_S)

    def _catch_up(self) -> None:
        self._job = self._client.status(self._job.id)
        self._screen.update(self._job, list(self._events.news()), list(self._logs.news()))
        for page in self._stage.pages[self._pages_shown :]:
            self._screen.page(page)
            self._pages_shown += 1

    def _command(self, *words: str) -> str:
        self._screen.say(f"$ supervisorctl {' '.join(words)}", "bold")
        environment = {name: value for name, value in os.environ.items() if name != "SPOT_URL"}
        done = subprocess.run(
            [sys.executable, "-P", "-m", "supervisor.cli", *words],
            cwd=self._stage.folder,
            # Its scratch files then go with the rest, however it ends.
            env=environment
            | {"SPOT_HOME": str(self._stage.home), "TMPDIR": str(self._stage.folder)},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise Failure(f"`supervisorctl {words[0]}` failed:\n{done.stderr.strip()}")
        for line in done.stdout.splitlines():
            self._screen.say(line and f"  {line}")
        return done.stdout


def _train_uninterrupted(folder: Path) -> Path:
    folder.mkdir()
    places = {"CHECKPOINT_DIR": str(folder), "OUTPUT_DIR": str(folder)}
    unset = {"RESUME_FROM": "", "EPOCH_LIMIT_FILE": ""}
    environment = os.environ | places | unset
    if subprocess.run(
        [sys.executable, "-P", TRAINER], env=environment, capture_output=True
    ).returncode:
        raise Failure("the uninterrupted run failed; run the demo again")
    return folder


def _digest(folder: Path) -> str:
    return hashlib.sha256((folder / "weights.json").read_bytes()).hexdigest()
