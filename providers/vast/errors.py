"""Sorts Vast.ai's refusals by what the controller does next."""

import json
import time
from contextlib import suppress

from providers.base import (
    Misconfigured,
    NoCapacity,
    OutcomeUnknown,
    ProviderError,
    QuotaExceeded,
    Throttled,
)

_QUOTED_CHARACTERS = 300
_DAY_S = 86400


class NoSuchInstance(ProviderError):
    """It has been destroyed already."""


def words_of(body: str) -> str:
    """A code may be in `error` or in `msg`, and a body may be plain text."""
    with suppress(ValueError, AttributeError):
        reply = json.loads(body)
        body = ": ".join(str(reply[name]) for name in ("error", "msg") if reply.get(name)) or body
    return " ".join(body.split())[:_QUOTED_CHARACTERS]


def refusal(status: int, body: str, retry_after: str = "") -> ProviderError:
    words = words_of(body)
    message = f"Vast.ai answered {status}: {words}"
    if status == 429:
        if "search_quota_exceeded" in words:
            until_midnight_s = _DAY_S - time.time() % _DAY_S
            return Throttled(f"{message}; the quota is renewed at midnight UTC", until_midnight_s)
        return Throttled(message, float(retry_after) if retry_after.isdecimal() else None)
    if status >= 500 or status == 408:
        return OutcomeUnknown(message)
    if "no_such_ask" in words:
        return NoCapacity(f"the offer has been taken or withdrawn ({words})")
    if "insufficient_credit" in words:
        return QuotaExceeded(f"{message}; add credit to the account", "provider")
    if status in (401, 403):
        return Misconfigured(f"{message}; check providers.vast.api_key and its permissions")
    if status == 404 and ("not_found" in words or "no_such_instance" in words):
        return NoSuchInstance(message)
    return Misconfigured(message) if status >= 400 else OutcomeUnknown(message)
