"""Every token that was ever given out, and its signed form.

A roster only grows: a removal marks a token's entry, and the mark is never dropped. So any two
rosters merge, in any order, and an old copy that someone puts back undoes nothing.
"""

import hashlib
import hmac
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from workers.storage import protocol
from workers.storage.versions import decode_whole

MAX_TOKENS = 10_000
MAX_ROSTER_BYTES = 16 * 1024 * 1024


class User(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One token's holder. A name that is added again is another entry."""

    name: str
    admin: bool
    token_sha256: str  # a token is 256 random bits, so a slow hash would add nothing
    created_at: float
    created_by: str
    removed_at: float | None = None
    service: str | None = None  # the token opens only its endpoint, and `name` is SERVICE/NAME


Roster = dict[str, User]  # by token_sha256


class _Stored(protocol.Record, frozen=True, kw_only=True):
    users: tuple[User, ...]


class Forged(Exception):
    """It was not signed by this deployment, or has been changed since."""


def token_sha256(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def merged(roster: Roster, others: Iterable[User]) -> Roster:
    """The same object if they add nothing to it."""
    news: Roster = {}
    for user in others:
        known = news.get(user.token_sha256) or roster.get(user.token_sha256)
        if known is None or _removal(user) < _removal(known):
            news[user.token_sha256] = user
    return roster | news if news else roster


def _removal(user: User) -> float:
    return float("inf") if user.removed_at is None else user.removed_at


class Signer:
    """Signs a roster whole, so that no entry can be dropped, swapped or brought from elsewhere."""

    def __init__(self, secrets_key: str, deployment: str) -> None:
        self._key = hmac.digest(secrets_key.encode(), f"users/{deployment}".encode(), "sha256")
        # Copies are stored under this, so a daemon with the wrong key overwrites none of them.
        self.key_id = self._signature(b"key id")[:16].decode()

    def sign(self, roster: Roster) -> bytes:
        """The signature on a line, and then JSON. Equal rosters give equal bytes."""
        body = msgspec.json.encode(_Stored(users=tuple(roster[key] for key in sorted(roster))))
        return self._signature(body) + b"\n" + body

    def verify(self, signed: bytes) -> tuple[User, ...]:
        """Raises Forged, or NewerRecord."""
        signature, _, body = signed.partition(b"\n")
        if not hmac.compare_digest(signature, self._signature(body)):
            raise Forged
        return decode_whole(body, _Stored).users

    def _signature(self, body: bytes) -> bytes:
        return hmac.digest(self._key, body, "sha256").hex().encode()
