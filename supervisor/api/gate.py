"""Refuses a request before any work is done for it: no token, too many, or too large."""

import hmac
import time

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Receive, Scope, Send

from supervisor.api.caller import ADMIN
from supervisor.files.archive import MAX_ARCHIVE_BYTES

MAX_BODY_BYTES = 4 * 1024 * 1024
BURST_S = 2
# These tell nothing of any job. The dashboard's files are among them; its data is not.
OPEN_PATHS = ("/healthz", "/readyz", "/")
OPEN_PREFIX = "/static/"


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
    def __init__(self, app: ASGIApp, token: str | None, requests_per_second: float) -> None:
        self._app = app
        self._expected = f"bearer {token}".encode() if token else None
        # Apart, so that strangers cannot use up the operators' share.
        self._allowances = {trusted: _Allowance(requests_per_second) for trusted in (True, False)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The API is HTTP alone, so no other kind of request gets by, with a token or without."""
        if scope["type"] == "http":
            await (self._refusal(scope) or self._app)(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": WS_1008_POLICY_VIOLATION})
        elif scope["type"] == "lifespan":  # the server's own, not a request
            await self._app(scope, receive, send)
        else:
            raise ValueError(f"the API does not serve {scope['type']!r} connections")

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers, path = Headers(scope=scope), scope["path"]
        # Only the state folder's owner can reach the Unix socket, which has no port.
        trusted = scope["server"][1] is None or self._has_token(headers)
        if not trusted and path not in OPEN_PATHS and not path.startswith(OPEN_PREFIX):
            cause = "the token is wrong" if "authorization" in headers else "this needs a token"
            message = f"{cause}; set SPOT_TOKEN to the daemon's `token`, or to its api.token"
            return _refuse(401, message, {"WWW-Authenticate": "Bearer"})
        if trusted:
            scope.setdefault("state", {})["caller"] = ADMIN
        if path != "/healthz" and not self._allowances[trusted].take():
            return _refuse(429, "over api_requests_per_second; slow down", {"Retry-After": "1"})
        # The server holds a body to its stated length, so the limit needs no counting.
        if "transfer-encoding" in headers:
            return _refuse(411, "a request with a body needs a Content-Length")
        limit = MAX_ARCHIVE_BYTES if path.startswith("/v1/archives/") else MAX_BODY_BYTES
        if int(headers.get("content-length", 0)) > limit:
            return _refuse(413, f"the request is over the limit of {limit >> 20} MiB")
        return None

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = f"{scheme.lower()} {token}".encode()
        return self._expected is not None and hmac.compare_digest(given, self._expected)


def _refuse(status: int, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"error": message}, status, headers)
