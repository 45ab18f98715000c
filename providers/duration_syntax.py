"""Durations as people write them. Every command imports this, so it stays light."""

import re
from datetime import timedelta

MAX_DURATION = timedelta(days=3650)

_UNIT_MS = {
    spelling: milliseconds
    for milliseconds, spellings in {
        1: "ms msec msecs millisecond milliseconds",
        1000: "s sec secs second seconds",
        60_000: "m min mins minute minutes",
        3_600_000: "h hr hrs hour hours",
        86_400_000: "d day days",
        604_800_000: "w wk wks week weeks",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER})\s*([A-Za-z]+)(?:,?\s*(?:and\s+)?(?=[0-9.]))?")


def parse_duration(text: str) -> timedelta:
    """Read `90s`, `1h30m` or `2 days`, to the millisecond. Raises ValueError."""
    text = text.strip()
    shown = repr(text if len(text) <= 60 else f"{text[:60]}...")
    if len(text) <= 100 and re.fullmatch(_NUMBER, text):
        if float(text) == 0:
            return timedelta(0)
        raise ValueError(f"{text} has no unit; write {text}s, {text}m or {text}h")
    if not 0 < len(text) <= 100 or _PART.sub("", text):
        raise ValueError(f"{shown} is not a duration; write it like 90s, 1h30m or 2 days")
    amounts: dict[int, float] = {}
    for number, unit in _PART.findall(text):
        # A capital M means months in several other tools.
        if unit == "M" or unit.lower() not in _UNIT_MS:
            raise ValueError(f"{shown} has the unclear unit {unit!r}; use s, m, h, d or w")
        if _UNIT_MS[unit.lower()] in amounts:
            raise ValueError(f"{shown} gives one unit twice; write it like 1h30m")
        amounts[_UNIT_MS[unit.lower()]] = float(number)
    total_ms = round(sum(unit_ms * amount for unit_ms, amount in amounts.items()))
    if total_ms > MAX_DURATION.total_seconds() * 1000:
        raise ValueError(f"{shown} is longer than the limit of {MAX_DURATION.days} days")
    return timedelta(milliseconds=total_ms)


def format_duration(seconds: float) -> str:
    """The one spelling that we print: `0s`, `0.25s`, `1h30m`, `2d12h`."""
    total_ms = round(seconds * 1000)
    rest_ms = abs(total_ms)
    text = ""
    for unit in "dhm":
        count, rest_ms = divmod(rest_ms, _UNIT_MS[unit])
        if count:
            text += f"{count}{unit}"
    if rest_ms or not text:
        text += f"{rest_ms / 1000:g}s"
    return f"-{text}" if total_ms < 0 else text
