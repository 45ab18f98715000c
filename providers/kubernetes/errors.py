"""Sorts the API server's refusals by what the caller does next."""

import json
from contextlib import suppress

from providers.base import Misconfigured, OutcomeUnknown, ProviderError, QuotaExceeded, Throttled

_MOST_CHARACTERS = 600


class NotFound(Misconfigured):
    """From a create, it is the namespace that is missing."""


class AlreadyExists(OutcomeUnknown):
    """An earlier call made it."""


def error_for(status: int, body: bytes, retry_after: str | None) -> ProviderError:
    reason, message = "", f"the API server answered {status}"
    with suppress(ValueError, KeyError, TypeError):  # a proxy in front of it sends other bodies
        refusal = json.loads(body)
        message, reason = str(refusal["message"])[:_MOST_CHARACTERS], refusal["reason"]
    if reason == "AlreadyExists":
        return AlreadyExists(message)
    if reason == "NotFound":
        return NotFound(message)
    # The quota's refusals differ from RBAC's only in their words.
    if status == 403 and "exceeded quota" in message:
        return QuotaExceeded(message, "family")
    # A conflict is two requests counting against one quota at once.
    if status in (409, 429) or "status unknown for quota" in message:
        wait_s = float(retry_after) if retry_after and retry_after.isdecimal() else None
        return Throttled(message, wait_s)
    if status == 401:
        return Misconfigured("the cluster refused the daemon's credentials; renew them")
    if status < 500 and status not in (408, 410):
        return Misconfigured(message)
    return OutcomeUnknown(message)
