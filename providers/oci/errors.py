"""Sorts OCI's refusals and broken calls by what the caller does next."""

import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException
from urllib.error import HTTPError, URLError

import msgspec

from providers.base import (
    Misconfigured,
    NoCapacity,
    OutcomeUnknown,
    ProviderError,
    QuotaExceeded,
    Throttled,
    Unsupported,
)

_MAX_ERROR_BYTES = 1 << 16
_NEVER_SENT = (ConnectionRefusedError, socket.gaierror, ssl.SSLCertVerificationError)
# Limits that every shape draws on. The message names the limit.
_SHARED_LIMIT = re.compile(r"storage|volume|vnic|public-?ip|daily resource", re.IGNORECASE)
_NOT_SOLD = re.compile(r"\bshape\b|preemptible", re.IGNORECASE)


class NotFound(Misconfigured):
    """OCI answers alike for what is missing and for what the caller may not see."""


class Conflict(OutcomeUnknown):
    """The resource is busy, or a retry token is taken."""


class _Refusal(msgspec.Struct):
    code: str
    message: str = ""


@contextmanager
def translated(what: str) -> Iterator[None]:
    try:
        yield
    except HTTPError as error:
        raise _sorted(error, what) from error
    except (OSError, HTTPException) as error:
        if isinstance(error, URLError) and isinstance(error.reason, _NEVER_SENT):
            raise Throttled(f"{what}: OCI is unreachable: {error.reason}") from error
        raise OutcomeUnknown(f"{what}: no whole reply: {error!r}") from error
    except msgspec.DecodeError as error:
        raise OutcomeUnknown(f"{what}: an unexpected reply: {error}") from error


def _read(error: HTTPError) -> _Refusal:
    try:
        with error:
            return msgspec.json.decode(error.read(_MAX_ERROR_BYTES), type=_Refusal)
    except (OSError, HTTPException, msgspec.DecodeError):
        return _Refusal(f"HTTP {error.code}", error.reason)


def _sorted(error: HTTPError, what: str) -> ProviderError:
    refusal = _read(error)
    message = f"{what}: {refusal.code}: {refusal.message[:500]}"
    # Its status is 500, and its code that of any other server error.
    if "out of host capacity" in refusal.message.lower():
        return NoCapacity(message)
    if refusal.code in ("LimitExceeded", "QuotaExceeded"):
        is_shared = _SHARED_LIMIT.search(refusal.message)
        return QuotaExceeded(message, "region" if is_shared else "family")
    match error.code:
        case HTTPStatus.TOO_MANY_REQUESTS:
            wait = error.headers.get("retry-after", "")
            return Throttled(message, float(wait) if wait.isdecimal() else None)
        case HTTPStatus.BAD_REQUEST if _is_not_sold(refusal):
            return Unsupported(message)
        case HTTPStatus.UNAUTHORIZED:
            return Misconfigured(
                f"{message} (check the API key, that the tenancy subscribes to the region, and "
                "that this host's clock is right within five minutes)"
            )
        case HTTPStatus.NOT_FOUND:
            return NotFound(message)
        case HTTPStatus.CONFLICT:
            return Conflict(message)
    if error.code == HTTPStatus.REQUEST_TIMEOUT or error.code >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return OutcomeUnknown(message)
    return Misconfigured(message)


def _is_not_sold(refusal: _Refusal) -> bool:
    """A shape that does not suit an image is one job's trouble, and must not rest the pool."""
    about_shape = refusal.code == "InvalidParameter" and _NOT_SOLD.search(refusal.message)
    return bool(about_shape) and "image" not in refusal.message.lower()
