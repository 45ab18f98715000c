"""Durations as people write them. Providers' settings have them too, so the syntax lies there."""

from providers.duration_syntax import MAX_DURATION, format_duration, parse_duration

__all__ = ["MAX_DURATION", "format_duration", "parse_duration"]
