"""The API's values as people read them."""

import re
import time
from collections.abc import Mapping
from datetime import datetime

from supervisor.cli.output import Styled
from supervisor.reasons import gist
from supervisor.times import span

NOTHING = "-"
UNFINISHED = ("pending", "starting", "running", "recovering")
ENDED = ("succeeded", "failed", "cancelled")
_LONGEST_VALUE = 60
_STYLES = {
    word: style
    for style, words in {
        "green": "succeeded ok resolved",
        "cyan": "running starting serving",
        "yellow": "pending recovering evicted lost interrupted notice drill refused retrying",
        "bold red": "failed crashed restore_failed setup_failed timed_out budget firing "
        "replica_failed update_failed",
        "dim": "cancelled",
    }.items()
    for word in words.split()
}


def coloured(word: str) -> Styled:
    """A state, an attempt's end or an event's kind."""
    return Styled(word, _STYLES.get(word, ""))


def dollars(amount: float | None) -> str:
    if amount is None:
        return NOTHING
    digits = 4 if 0 < abs(amount) < 0.1 else 2
    return f"{'-' if amount < 0 else ''}${abs(amount):,.{digits}f}"


def size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.{0 if unit == 'B' else 1}f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"


def between(start: datetime, end: datetime | None) -> str:
    return span((end.timestamp() if end else time.time()) - start.timestamp())


def ago(moment: datetime) -> str:
    return f"{between(moment, None)} ago"


def clock(moment: datetime) -> str:
    """In the local zone."""
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def when(moment: datetime) -> str:
    return f"{clock(moment)}, {ago(moment)}"


def reason(text: str) -> str:
    """On one line, with the daemon's times in the local zone like all others."""
    line = gist(text)
    if " UTC" not in line or "\n" in text:  # after a line break, the words are the job's own
        return line
    return re.sub(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC", _in_local_zone, line)


def _in_local_zone(found: re.Match[str]) -> str:
    try:
        return clock(datetime.fromisoformat(f"{found[1]}Z"))
    except (ValueError, OverflowError):
        return found[0]


def pairs(values: Mapping[str, str]) -> str:
    """As in `LR=3e-4 SEED=2`. A value is quoted where it could be misread."""
    return " ".join(f"{name}={_value(value)}" for name, value in values.items())


def _value(text: str) -> str:
    short = text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
    return short if short.split() == [short] else repr(short)


def named(name: str, values: Mapping[str, str]) -> str:
    """A job's name or id, and after a member's its values."""
    return f"{name} {pairs(values)}" if values else name


def metrics(latest: Mapping[str, float | None]) -> str:
    return " ".join(f"{name}={_number(value)}" for name, value in latest.items())


def _number(value: float | None) -> str:
    if value is None:
        return "NaN"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def heading(by: str) -> str:
    """Of the column that totals are by."""
    return by.removeprefix("label:").upper()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
