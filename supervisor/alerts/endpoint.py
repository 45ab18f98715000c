"""One secret URL, and HTTP failures put in words that do not give it away."""

import re
import socket
import ssl
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import exceptions

from supervisor.alerts.target import DeliveryError, DeliveryRejected

TIMEOUT_S = 10
MAX_REPLY_BYTES = 4 * 1024 * 1024

# 401, 403 and 404 are retried: a gateway in mid-deployment answers so, and a person can mend them.
_PERMANENT = {400, 410, 413, 422}
_HINTS = {
    400: "the message or its key was not accepted",
    401: "check the credentials",
    403: "check the credentials",
    404: "check the URL",
    410: "the URL has been withdrawn",
    429: "too many messages",
}


class Endpoint:
    """A user and password in the URL become basic authentication. Honours HTTPS_PROXY."""

    def __init__(self, url: str) -> None:
        self._parts = urlsplit(url)
        self._headers = urllib3.make_headers(
            user_agent="spot-supervisor", basic_auth=_credentials(url), basic_auth_encoding="utf-8"
        )
        direct = proxy_bypass(self._parts.hostname or "")
        proxy = None if direct else getproxies().get(self._parts.scheme)
        self._proxy = proxy if not proxy or "://" in proxy else f"http://{proxy}"

    def request(
        self,
        method: str,
        path: str = "",
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
        read: bool = False,
    ) -> bytes:
        """Raises DeliveryError unless the answer is a 2xx, whose body it returns if told to `read`.

        `path` and `query` are added to the URL's own.
        """
        url = self._parts._replace(
            netloc=self._parts.netloc.rpartition("@")[2],
            path=self._parts.path.rstrip("/") + path if path else self._parts.path,
            query="&".join(filter(None, (self._parts.query, urlencode(query or {})))),
        ).geturl()
        try:
            with (
                self._connections() as connections,
                connections.request(
                    method,
                    url,
                    body=body,
                    headers={
                        "content-type": "application/json",
                        **self._headers,
                        **(headers or {}),
                    },
                    timeout=TIMEOUT_S,
                    retries=False,
                    redirect=False,
                    preload_content=False,
                ) as reply,
            ):
                if not 200 <= reply.status < 300:
                    raise _rejection(reply)
                return reply.read(MAX_REPLY_BYTES) if read else b""
        except (exceptions.HTTPError, OSError, ValueError) as error:
            raise DeliveryError(_explain(error)) from None

    def connect(self) -> str:
        """Open a connection and send nothing on it."""
        parts = urlsplit(self._proxy) if self._proxy else self._parts
        secure = parts.scheme == "https"
        try:
            address = (parts.hostname, parts.port or (443 if secure else 80))
            with socket.create_connection(address, TIMEOUT_S) as connection:
                if secure:
                    context = ssl.create_default_context()
                    context.wrap_socket(connection, server_hostname=parts.hostname).close()
        except (OSError, ValueError) as error:
            raise DeliveryError(_explain(error)) from None
        return f"the {'proxy' if self._proxy else 'host'} takes connections; nothing was sent"

    def _connections(self) -> urllib3.PoolManager:
        if not self._proxy:
            return urllib3.PoolManager()
        headers = urllib3.make_headers(proxy_basic_auth=_credentials(self._proxy))
        return urllib3.ProxyManager(self._proxy, proxy_headers=headers)


def _credentials(url: str) -> str | None:
    parts = urlsplit(url)
    return unquote(f"{parts.username}:{parts.password or ''}") if parts.username else None


def _rejection(reply: urllib3.BaseHTTPResponse) -> DeliveryError:
    # Error pages often quote the URL, so only a bare code such as Slack's is passed on.
    code = re.fullmatch(rb"[a-z]+(_[a-z]+)+", reply.read(64))
    hint = "redirects are not followed" if reply.status < 400 else _HINTS.get(reply.status)
    if code:
        hint = code[0].decode()
    text = f"HTTP {reply.status}: {hint}" if hint else f"HTTP {reply.status}"
    if reply.status in _PERMANENT:
        return DeliveryRejected(text)
    return DeliveryError(text, _retry_after_s(reply.headers.get("retry-after", "")))


def _retry_after_s(value: str) -> float:
    try:
        if value.strip().isdecimal():
            return float(value)
        return parsedate_to_datetime(value).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0


def _explain(error: BaseException) -> str:
    match error:
        case exceptions.ProxyError():
            return "cannot get through the proxy"
        case exceptions.NameResolutionError() | socket.gaierror():
            return "the host name does not resolve"
        case exceptions.NewConnectionError() | ConnectionRefusedError():
            return "cannot connect"
        case exceptions.TimeoutError() | TimeoutError():
            return f"no answer within {TIMEOUT_S} s"
        case exceptions.SSLError() | ssl.SSLError():
            return "TLS failed; for a private authority, set SSL_CERT_FILE"
        case _:
            return f"the connection failed ({type(error).__name__})"
