"""What commands print: styled on a terminal, plain in a pipe. rich is loaded only when used."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TextIO
from unicodedata import category, east_asian_width

if TYPE_CHECKING:
    from rich.console import Console

# Control characters, line breaks, and marks that reverse the text around them.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_STYLE_CODES = {
    "bold": 1,
    "dim": 2,
    "red": 31,
    "green": 32,
    "yellow": 33,
    "magenta": 35,
    "cyan": 36,
}
_GAP = "  "
_NARROWEST_WRAP = 20


class Styled(NamedTuple):
    text: str
    style: str  # such as "bold red"


Cell = str | Styled


class Table(NamedTuple):
    """A column named `>NAME` is aligned right, and the last one wraps. No names, no header."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


Block = Table | Cell


def as_text(text: str) -> str:
    """One line that a terminal shows and does not obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def wants_colour() -> bool:
    return not os.environ.get("NO_COLOR")


def write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


def note(text: str) -> None:
    """For the person. It goes to stderr, which leaves stdout to results."""
    print(as_text(text), file=sys.stderr, flush=True)


def print_json(value: Any, *, one_line: bool = False) -> None:
    """The client's records are printed as the daemon sent them."""
    text = json.dumps(value, indent=None if one_line else 2, default=lambda record: record.json)
    write(text + "\n")


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    show(Table(columns, list(rows)))


def show(*blocks: Block) -> None:
    write(render(blocks))


def render(blocks: Iterable[Block]) -> str:
    """Not with rich, whose import alone would take `status` past its 150 ms."""
    on_terminal = is_terminal(sys.stdout)
    paint = _painted if on_terminal and wants_colour() else _unpainted
    screen_width = os.get_terminal_size(sys.stdout.fileno()).columns if on_terminal else 0
    tables = (b if isinstance(b, Table) else Table([""], [[b]]) for b in blocks)
    return "".join(f"{line}\n" for each in tables for line in _lines(each, paint, screen_width))


def _painted(text: str, style: str) -> str:
    codes = ";".join(str(_STYLE_CODES[word]) for word in style.split())
    return f"\x1b[{codes}m{text}\x1b[0m" if codes and text else text


def _unpainted(text: str, _style: str) -> str:
    return text


def _cleaned(cell: Cell) -> Styled:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Styled(as_text(text), style)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (east_asian_width(c) in "WF") - (category(c) == "Mn") for c in text)


def _lines(table: Table, paint: Callable[[str, str], str], screen_width: int) -> Iterator[str]:
    rows = [[_cleaned(cell) for cell in row] for row in table.rows]
    if any(table.columns):
        rows.insert(0, [Styled(name.lstrip(">"), "bold") for name in table.columns])
    widths = [max(_width(cell.text) for cell in column) for column in zip(*rows, strict=True)]
    indent = sum(width + len(_GAP) for width in widths[:-1])
    room = screen_width - indent
    for *cells, (last, style) in rows:
        pieces = [last]
        if _NARROWEST_WRAP <= room < len(last):
            from textwrap import wrap

            pieces = wrap(last, room, break_long_words=False, break_on_hyphens=False) or [""]
        padded = []
        for cell, width, name in zip(
            [*cells, Styled(pieces[0], style)], widths, table.columns, strict=True
        ):
            text, padding = paint(*cell), " " * (width - _width(cell.text))
            padded.append(padding + text if name.startswith(">") else text + padding)
        yield _GAP.join(padded).rstrip()
        yield from (" " * indent + paint(piece, style) for piece in pieces[1:])


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    colours: Any = "auto" if wants_colour() else None
    return Console(stderr=stderr, color_system=colours, markup=False, emoji=False, highlight=False)


@contextmanager
def progress(
    label: str, total: int | None, *, in_bytes: bool = False
) -> Iterator[Callable[..., None]]:
    """A bar on stderr, if that is a terminal. Call what it gives with `done[, total]`."""
    if not is_terminal(sys.stderr):
        yield lambda *_: None
        return
    from rich import progress as bars

    amount = [bars.DownloadColumn(), bars.TransferSpeedColumn()]
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        *(amount if in_bytes else [bars.MofNCompleteColumn()]),
        bars.TimeRemainingColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(as_text(label), total=total)
        yield lambda done, total=None: bar.update(task, completed=done, total=total)


class Stages:
    """The client's progress, as a bar for the stage that it is in."""

    def __init__(self) -> None:
        self._bar = ExitStack()
        self._stage: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def advance(self, stage: str, done: int, total: int | None) -> None:
        if stage != self._stage:
            self.clear()
            bar = progress(stage.capitalize(), total, in_bytes=stage != "pulling members")
            self._stage, self._advance = stage, self._bar.enter_context(bar)
        self._advance(done, total)

    def clear(self) -> None:
        self._bar.close()
        self._stage = None
