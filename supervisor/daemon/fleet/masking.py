"""Keeps secrets out of what a cloud's errors carry to records, events, logs and alerts.

A cloud may quote the request that it refuses: escaped, encoded, wrapped or cut short.
"""

import base64
import html
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from msgspec.structs import replace

from providers.base import Check, Machine, Needs, Offer, Provider, ProviderError
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.files.config import Config

MASK = "***"
PIECE = 8  # characters of a password or key that are masked even with the rest cut off
SHORTEST_VALUE = 6  # a shorter option is a switch such as "true"

# What gives away secrets without our knowing them: any job's key, sealed values, encoded scripts.
_SHAPES = re.compile(r"[\w-]{43}(?:=|%3D)|gAAAAA[\w-]{20,}|[A-Za-z0-9+/]{100,}", re.ASCII)


class AdapterError(Exception):
    """Stands for any exception of an adapter's that its contract does not name."""


class Masker:
    def __init__(self, package_index: str | None = None, values: Iterable[str] = ()) -> None:
        whole = [
            value for value in (package_index, *values) if value and len(value) >= SHORTEST_VALUE
        ]
        passwords = _twice_encoded(_credentials(package_index or ""))
        # Only a password goes piece by piece: parts of a URL or a key file are ordinary words.
        self._pieces = _pieces(passwords)
        self._whole = _twice_encoded(whole) | passwords

    def mask(self, text: str, job_key: str = "") -> str:
        hidden = bytearray(len(text))
        spans = [match.span() for match in _SHAPES.finditer(text)]
        for form in (form for form in self._whole if form in text):
            spans += [match.span() for match in re.finditer(re.escape(form), text)]
        pieces = self._pieces | _pieces(_encodings(job_key))
        spans += [(at, at + PIECE) for at in range(len(text)) if text[at : at + PIECE] in pieces]
        for start, end in spans:
            hidden[start:end] = b"\1" * (end - start)
        shown = (text[slice(*run.span())] if run[1] else MASK for run in _RUNS.finditer(hidden))
        return "".join(shown)


_RUNS = re.compile(b"(\0+)|\1+")


def masker_for(config: Config, access: BucketAccess, *more_secrets: str) -> Masker:
    package_index = config.package_index.get_secret_value() if config.package_index else None
    return Masker(package_index, [*more_secrets, *access.secret_values()])


def _credentials(url: str) -> list[str]:
    parts = urlsplit(url)
    # A user's name with no password is a token.
    found = [parts.password or parts.username or ""]
    found += [value for _, value in parse_qsl(parts.query) if len(value) >= SHORTEST_VALUE]
    return [*found, *map(unquote, found)]


def _encodings(text: str) -> set[str]:
    data = text.encode(errors="replace")
    forms = {
        text,
        text.replace("'", "'\"'\"'"),  # inside a quoted word of the boot script
        json.dumps(text)[1:-1],
        repr(text)[1:-1],
        repr(text + '"')[1:-2],  # beside a double quote, a single one is escaped
        html.escape(text),
        quote(data, safe=""),
        data.hex(),
    }
    for offset in range(3):
        # Inside longer data, the characters at each end also depend on the bytes around it.
        encoded = base64.b64encode(bytes(offset) + data).decode()
        forms.add(encoded[(4 * offset + 2) // 3 : 4 * (offset + len(data)) // 3])
    return forms - {""}


def _twice_encoded(secrets: Iterable[str]) -> set[str]:
    return {form for secret in secrets for once in _encodings(secret) for form in _encodings(once)}


def _pieces(forms: Iterable[str]) -> set[str]:
    return {form[at : at + PIECE] for form in forms for at in range(len(form) - PIECE + 1)}


def masked(provider: Provider, masker: Masker) -> Provider:
    return cast(Provider, _Masked(provider, masker))


class _Masked:
    def __init__(self, provider: Provider, masker: Masker) -> None:
        self._provider = provider
        self._masker = masker

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._provider, name)
        return self._guard()(found) if callable(found) else found

    def launch(self, pool: Any, request: Any, job_key: str) -> Any:
        with self._guard(job_key):
            machine = self._provider.launch(pool, request, job_key)
        if machine.reason:
            return replace(machine, reason=self._masker.mask(machine.reason, job_key))
        return machine

    def events(self, region: str) -> Iterator[Any]:
        with self._guard():
            yield from self._provider.events(region)

    # These three pass on a cloud's complaints in their results.

    def offers(self, region: str, needs: Needs) -> list[Offer]:
        with self._guard():
            return [
                replace(o, price_error=self._masker.mask(o.price_error)) if o.price_error else o
                for o in self._provider.offers(region, needs)
            ]

    def machines(self, region: str) -> list[Machine]:
        with self._guard():
            return [
                replace(m, reason=self._masker.mask(m.reason)) if m.reason else m
                for m in self._provider.machines(region)
            ]

    def checks(self) -> Iterator[Check]:
        mask = self._masker.mask
        with self._guard():
            for check in self._provider.checks():
                yield replace(check, detail=mask(check.detail), fix=mask(check.fix))

    @contextmanager
    def _guard(self, job_key: str = "") -> Iterator[None]:
        """The SDK's own exception is left out of the chain, which a log would print."""
        try:
            yield
        except ProviderError as error:
            error.args = (self._masker.mask(str(error), job_key),)
            raise error from None
        except Exception as error:
            text = self._masker.mask(f"{type(error).__name__}: {error}", job_key)
            raise AdapterError(text).with_traceback(error.__traceback__) from None
