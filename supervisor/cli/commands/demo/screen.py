"""How the demo looks: a line for each thing that happens, over a live bar on a terminal."""

import re
import sys
import time
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from supervisor.cli import output
from supervisor.cli.commands.demo.train import EPOCHS, SAVE_EVERY
from supervisor.client import Event, Job, Json, LogPart

_EVENT_STYLES = {
    "notice": "bold yellow",
    "drill": "bold yellow",
    "lost": "bold yellow",
    "refused": "yellow",
    "attempt_ended": "yellow",
    "launched": "",
    "running": "cyan",
    "checkpoint": "dim",
    "succeeded": "green",
    "failed": "bold red",
}


class Screen:
    def __init__(self) -> None:
        self.epoch = 0
        self._began = time.monotonic()
        self._refusals_told: set[str] = set()
        self._unended: dict[str, str] = {}
        self._bar = Progress(
            BarColumn(24),
            TextColumn("{task.description}", markup=False),
            console=output.console(),
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("starting a daemon", total=EPOCHS)
        self._is_live = output.is_terminal(sys.stdout)

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def say(self, text: str, style: str = "") -> None:
        self._show(output.Styled(text, style))

    def _show(self, block: output.Block) -> None:
        if self._is_live:
            self._bar.console.print(Text.from_ansi(output.render([block]).removesuffix("\n")))
        else:
            output.show(block)

    def chapter(self, title: str, summary: str) -> None:
        self.say("")
        self.say(title, "bold magenta")
        self.say(summary)

    def update(self, job: Job, events: list[Event], logs: list[LogPart]) -> None:
        # A trainer's lines come after the news of its start, and before that of what it saved.
        for event in events:
            if event.kind in ("checkpoint", "attempt_ended", "succeeded"):
                self._training(logs)
                logs = []
            self._event(event)
        self._training(logs)
        doing = f"epoch {self.epoch}/{EPOCHS}  {job.reason.partition(' since ')[0]}"
        self._bar.update(self._task, completed=self.epoch, description=output.as_text(doing))

    def page(self, page: Json) -> None:
        firing = page["type"] == "alert.firing"
        text = f"{'PAGE' if firing else 'RESOLVED'}: {page['data']['summary']}"
        self._line("webhook", text, "bold red" if firing else "bold green")

    def _event(self, event: Event) -> None:
        kind, message = event.kind, event.message
        if kind in _EVENT_STYLES and message not in self._refusals_told:
            self._line("daemon", message, _EVENT_STYLES[kind])
        if kind == "refused":
            self._refusals_told.add(message)

    def _training(self, logs: list[LogPart]) -> None:
        lines = []
        for part in logs:  # which may end in the middle of a line
            text = self._unended.get(part.source, "") + part.text
            *whole, self._unended[part.source] = text.split("\n")
            lines += whole
        for line in lines:
            if found := re.match(r"epoch (\d+) ", line):
                self.epoch = int(found[1])
            if not found or self.epoch % SAVE_EVERY == 0:
                self._line("trainer", line, "")

    def _line(self, who: str, text: str, style: str) -> None:
        lead = output.Styled(f"{time.monotonic() - self._began:4.0f}s  {who:7}", "dim")
        self._show(output.Table(["", ""], [[lead, output.Styled(text, style)]]))
