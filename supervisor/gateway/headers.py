"""What changes in a request on its way to a replica, and in the reply on its way back."""

import re
from collections.abc import Iterable

from workers.storage.tunnels import LOOPBACK

Headers = list[tuple[str, str]]

DISTINCT_TOKEN_LENGTH = 16  # a shorter one may be part of a header by chance

_HOP_BY_HOP = frozenset({
    "connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection",
    "te", "trailer", "transfer-encoding", "upgrade",
})  # fmt: skip
_NOT_FOR_REPLICAS = frozenset({
    "authorization", "content-length", "expect", "host", "x-forwarded-for", "x-forwarded-prefix",
})  # fmt: skip


def end_to_end(headers: Iterable[tuple[str, str]]) -> Headers:
    """Without those that concern one connection, which include any that `Connection` names."""
    headers = list(headers)
    named = {
        word.strip().lower()
        for name, value in headers
        if name.lower() == "connection"
        for word in value.split(",")
    }
    dropped = _HOP_BY_HOP | named
    return [(name, value) for name, value in headers if name.lower() not in dropped]


def without(headers: Headers, unwanted: str) -> Headers:
    return [(name, value) for name, value in headers if name.lower() != unwanted]


def for_replica(headers: Iterable[tuple[str, str]], token: str, peer: str, prefix: str) -> Headers:
    given = end_to_end(headers)
    kept = [(n, v) for n, v in given if n.lower() not in _NOT_FOR_REPLICAS and not _has(v, token)]
    by_name = {name.lower(): value for name, value in given}
    proxies = [value for name, value in given if name.lower() == "x-forwarded-for"]
    kept += [("X-Forwarded-For", ", ".join([*proxies, peer])), ("X-Forwarded-Prefix", prefix)]
    if "host" in by_name and "x-forwarded-host" not in by_name:
        kept.append(("X-Forwarded-Host", by_name["host"]))
    return kept


def _has(value: str, token: str) -> bool:
    """Clients and proxies repeat it, as in `api-key`, a cookie or `X-Forwarded-Authorization`."""
    return token in value if len(token) >= DISTINCT_TOKEN_LENGTH else token == value


def request_head(method: str, target: str, headers: Headers, port: int, body_bytes: int) -> bytes:
    """The host is the replica's own, because servers on loopback often refuse any other."""
    lines = [f"{method} {target} HTTP/1.1", f"Host: {LOOPBACK}:{port}", "Connection: close"]
    if body_bytes or method in ("POST", "PUT", "PATCH"):
        lines.append(f"Content-Length: {body_bytes}")
    lines += [f"{name}: {value}" for name, value in headers]
    return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape")


def for_client(headers: Headers, port: int, prefix: str) -> Headers:
    return [
        (name, _relocated(value, port, prefix) if name.lower() == "location" else value)
        for name, value in end_to_end(headers)
    ]


def _relocated(location: str, port: int, prefix: str) -> str:
    """A redirect within the replica becomes one within the endpoint."""
    origin = rf"https?://(?:{re.escape(LOOPBACK)}|localhost):{port}(?=[/?#]|$)"
    own = re.fullmatch(rf"(?:{origin}|(?=/)(?!//))/?(.*)", location)
    if own is None:
        return location
    path = f"/{own[1]}"
    return path if re.match(rf"{re.escape(prefix)}([/?#]|$)", path) else prefix + path
