"""A duration in a provider's settings, written as everywhere else: `90s`, `1h30m`."""

from datetime import timedelta
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainSerializer

from providers.duration_syntax import format_duration, parse_duration


def read_duration(value: Any) -> timedelta:
    if isinstance(value, timedelta):
        value = write_duration(value)
    if not isinstance(value, str | int | float):
        raise ValueError("should be a duration, such as 90s, 1h30m or 2 days")
    return parse_duration(str(value))


def write_duration(value: timedelta) -> str:
    return format_duration(value.total_seconds())


def above_zero(value: timedelta) -> timedelta:
    if not value:
        raise ValueError("should be longer than 0s")
    return value


Duration = Annotated[
    timedelta, BeforeValidator(read_duration), PlainSerializer(write_duration, when_used="json")
]
PositiveDuration = Annotated[Duration, AfterValidator(above_zero)]
