"""Finds out who is calling, and refuses before any work is done: no token, too many, too large.

What a caller may do is in `access`.
"""

import hmac
import time
from collections import Counter, defaultdict
from functools import partial

from anyio import CapacityLimiter, to_thread
from redis import RedisError
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from supervisor.api.caller import ADMIN, Caller
from supervisor.daemon.state.mirror import Rebuilding
from supervisor.daemon.state.roster import User
from supervisor.daemon.state.users import TOKEN_PREFIX, Users
from supervisor.files.archive import MAX_CHECKPOINT_BYTES
from workers.storage.bucket import BucketError
from workers.storage.protocol import BadRecord

MAX_BODY_BYTES = 4 * 1024 * 1024
BURST_S = 2
# A user's requests that have no answer yet. Well under what `threads` lets wait for all together.
MAX_UNANSWERED = 64
LOOK_UP_THREADS = 8
# These tell nothing of any job. The dashboard's files are among them; its data is not.
OPEN_PATHS = ("/healthz", "/readyz", "/")
OPEN_PREFIX = "/static/"
_STRANGERS = ""  # share one allowance, as if this were their name


def is_open(path: str) -> bool:
    return path in OPEN_PATHS or path.startswith(OPEN_PREFIX)


class _Refusal(Exception):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        self.reply = JSONResponse({"error": message}, status, headers)


class _Allowance:
    def __init__(self, per_second: float) -> None:
        self._gap_s = 1 / per_second if per_second else 0
        self._next_at = 0.0

    def take(self) -> bool:
        now = time.monotonic()
        if self._next_at > now:
            return False
        self._next_at = max(self._next_at, now - BURST_S) + self._gap_s
        return True


class Gate:
    def __init__(
        self, app: ASGIApp, token: str | None, users: Users, requests_per_second: float
    ) -> None:
        self._app = app
        self._token = token.encode() if token else None
        self._users = users
        # By name, so that nobody can use up another's share.
        self._allowances = defaultdict[str, _Allowance](partial(_Allowance, requests_per_second))
        self._unanswered = Counter[str]()
        # Apart from the routes' threads, so that a Redis that hangs does not hold up the admin.
        self._look_ups = CapacityLimiter(LOOK_UP_THREADS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The API is HTTP alone, so no other kind of request gets by, with a token or without."""
        if scope["type"] == "http":
            try:
                await self._serve(scope, receive, send)
            except _Refusal as refusal:
                await refusal.reply(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": WS_1008_POLICY_VIOLATION})
        elif scope["type"] == "lifespan":  # the server's own, not a request
            await self._app(scope, receive, send)
        else:
            raise ValueError(f"the API does not serve {scope['type']!r} connections")

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        scheme, _, token = headers.get("authorization", "").partition(" ")
        token = token if scheme.lower() == "bearer" else ""
        # Only the state folder's owner can reach the Unix socket, which has no port.
        if scope["server"][1] is None or self._is_the_daemons(token):
            scope.setdefault("state", {})["caller"] = ADMIN
            self._admit(ADMIN.name, path, headers)
        elif is_open(path):
            self._admit(self._claimant(token) or _STRANGERS, path, headers)
        elif token.startswith(TOKEN_PREFIX):
            return await self._serve_user(token, scope, receive, send)
        else:
            raise _unknown("authorization" in headers)
        return await self._app(scope, receive, send)

    async def _serve_user(self, token: str, scope: Scope, receive: Receive, send: Send) -> None:
        if (known := self._users.last_known(token)) and known.removed_at is not None:
            raise _revoked(known)
        name = known.name if known else _STRANGERS
        self._admit(name, scope["path"], Headers(scope=scope))
        if self._unanswered[name] >= MAX_UNANSWERED:
            problem = f"{MAX_UNANSWERED} of your requests are still waiting; try again"
            raise _Refusal(429, problem, {"Retry-After": "1"})
        answered = False

        def note_answer() -> None:
            nonlocal answered
            self._unanswered[name] -= not answered
            answered = True

        async def answer(message: Message) -> None:
            note_answer()  # at its start, since a download or a shell may last for hours
            await send(message)

        self._unanswered[name] += 1
        try:
            scope.setdefault("state", {})["caller"] = await self._look_up(token)
            await self._app(scope, receive, answer)
        finally:
            note_answer()

    def _is_the_daemons(self, token: str) -> bool:
        return self._token is not None and hmac.compare_digest(token.encode(), self._token)

    def _claimant(self, token: str) -> str | None:
        known = self._users.last_known(token) if token else None
        return known.name if known and known.removed_at is None else None

    async def _look_up(self, token: str) -> Caller:
        try:
            user = await to_thread.run_sync(self._users.holder, token, limiter=self._look_ups)
        except (RedisError, Rebuilding, BucketError, BadRecord) as error:
            # Whoever sent this is not known yet, so the cause is given by its kind alone.
            cause = "the bucket" if isinstance(error, BucketError | BadRecord) else "Redis"
            problem = (
                f"users' tokens cannot be checked until {cause} is back; running jobs carry on, "
                "and the daemon's own token and socket still work"
            )
            soon = {"Retry-After": "1"} if isinstance(error, Rebuilding) else None
            raise _Refusal(503, problem, soon) from error
        if user is None:
            raise _unknown(has_token=True)
        if user.removed_at is not None:
            raise _revoked(user)
        if user.service is not None:
            problem = "this token opens only a service's endpoint; the API needs one of `users add`"
            raise _Refusal(401, problem, {"WWW-Authenticate": "Bearer"})
        return Caller(user.name, user.admin)

    def _admit(self, name: str, path: str, headers: Headers) -> None:
        if path != "/healthz" and not self._allowances[name].take():
            raise _Refusal(429, "over api_requests_per_second; slow down", {"Retry-After": "1"})
        # The server holds a body to its stated length, so the limit needs no counting.
        if "transfer-encoding" in headers:
            raise _Refusal(411, "a request with a body needs a Content-Length")
        limit = MAX_CHECKPOINT_BYTES if path.startswith("/v1/archives/") else MAX_BODY_BYTES
        if int(headers.get("content-length", 0)) > limit:
            raise _Refusal(413, f"the request is over the limit of {limit >> 20} MiB")


def _unknown(has_token: bool) -> _Refusal:
    cause = "the token is wrong" if has_token else "this needs a token"
    remedy = "set SPOT_TOKEN to yours from `users add`, or to the daemon's `token` or api.token"
    return _Refusal(401, f"{cause}; {remedy}", {"WWW-Authenticate": "Bearer"})


def _revoked(user: User) -> _Refusal:
    problem = f"this token of {user.name}'s was revoked; an admin gives out new ones: `users add`"
    return _Refusal(401, problem, {"WWW-Authenticate": "Bearer"})
