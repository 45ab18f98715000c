"""A job's output, on its way to a terminal or a pipe."""

import re
import sys

from supervisor.cli import output, wording
from supervisor.client import LogPart

_COLOUR_OR_CONTROL = re.compile(
    "(\x1b\\[[0-9;]*m|\x1b\\[[012]?K)|[\0-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)


class LogPrinter:
    """The job's own output goes to stdout, and a heading for each source to stderr."""

    def __init__(self) -> None:
        self._source: str | None = None
        self._mid_line = False

    def print(self, part: LogPart) -> None:
        if part.source != self._source:
            self.end_line()
            self._source = part.source
            values = part.member and wording.pairs(part.member.values)
            output.note(f"--- {part.source}" + (f" ({values})" if values else ""))
        self._mid_line = not part.text.endswith("\n")
        output.write(_for_a_terminal(part.text) if sys.stdout.isatty() else part.text)

    def end_line(self) -> None:
        if self._mid_line:
            output.write("\n")
            self._mid_line = False


def _for_a_terminal(text: str) -> str:
    """Keeps colours and what progress bars need. Other controls are shown, not obeyed."""
    in_colour = output.wants_colour()
    shown = _COLOUR_OR_CONTROL.sub(
        lambda found: (found[1] if in_colour else "") if found[1] else output.as_text(found[0]),
        text,
    )
    return shown + "\x1b[0m" if "\x1b" in shown else shown
