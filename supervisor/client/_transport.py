"""One HTTP exchange. The standard library only: any other client would double the start time."""

import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from supervisor.client._errors import InvalidInput, NoReply, Unreachable
from supervisor.home import API_SOCKET, socket_path, state_folder

CONNECT_TIMEOUT_S = 10
_ENDED_EARLY = "it ended early"


class Body(NamedTuple):
    content_type: str
    size_bytes: int
    chunks: Callable[[], Iterable[bytes]]  # called again for each try


class Reply(NamedTuple):
    status: int
    reason: str
    headers: dict[str, str]  # by their names in lower case
    read: Callable[[int | None], bytes]  # raises NoReply rather than end early


class Transport:
    def __init__(self, url: str | None, token: str | None, home: Path | None) -> None:
        if url is None and home is None:
            url = os.environ.get("SPOT_URL", "").strip() or None
        self.url = None if url is None else _parse_url(url)
        self.home = home or state_folder()
        self.place = self.url.geturl() if self.url else "the daemon"
        self.was_reached = False
        self._credentials = _credentials(token) if self.url else {}

    @contextmanager
    def open(
        self, method: str, target: str, body: Body | None, timeout_s: float, *, small: bool = False
    ) -> Iterator[Reply]:
        """`small` says that the reply will be read whole."""
        if small and method == "GET" and not body and not self.url:
            yield self._get_locally(target, timeout_s)
            return
        import http.client

        def read(size: int | None) -> bytes:
            try:
                data = reply.read(size)
            except (OSError, http.client.HTTPException) as error:
                early = isinstance(error, http.client.IncompleteRead)
                raise self._cut_off(_ENDED_EARLY if early else error) from error
            if not data and reply.length:
                raise self._cut_off(_ENDED_EARLY)
            return data

        headers = dict(self._credentials)
        if body:
            headers |= {"Content-Type": body.content_type, "Content-Length": str(body.size_bytes)}
        if self.url:
            secure = self.url.scheme == "https"
            kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            connection = kind(self.url.netloc, timeout=min(timeout_s, CONNECT_TIMEOUT_S))
            target = self.url.path.rstrip("/") + target
            with self._connecting():
                connection.connect()
            connection.sock.settimeout(timeout_s)
        else:
            connection = http.client.HTTPConnection("localhost")
            connection.sock = self._unix_socket(timeout_s)
        with closing(connection):
            try:
                connection.request(method, target, body.chunks() if body else None, headers)
                reply = connection.getresponse()
            except (OSError, http.client.HTTPException) as error:
                raise self._cut_off(error) from error
            with reply:
                named = {name.lower(): value for name, value in reply.getheaders()}
                yield Reply(reply.status, reply.reason, named, read)

    def _get_locally(self, target: str, timeout_s: float) -> Reply:
        """Without http.client, whose import of ssl and email would be a fifth of `status`.

        Only our own daemon is behind the socket, and to HTTP/1.0 it sends no chunks and hangs up.
        """
        with self._unix_socket(timeout_s) as channel, channel.makefile("rb") as stream:
            try:
                channel.sendall(f"GET {target} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
                head, whole, data = stream.read().partition(b"\r\n\r\n")
            except OSError as error:
                raise self._cut_off(error) from error
        text = head.decode("latin-1")
        status = re.match(r"HTTP/1\.[01] (\d{3}) ?([^\r]*)", text)
        headers = {name.lower(): value for name, value in re.findall(r"\n(.+?): ([^\r]*)", text)}
        size = str(len(data))
        if not (status and whole) or headers.get("content-length", size) != size:
            raise self._cut_off(_ENDED_EARLY)
        return Reply(int(status[1]), status[2], headers, lambda _: data)

    def _unix_socket(self, timeout_s: float) -> socket.socket:
        with self._connecting():
            channel = socket.socket(socket.AF_UNIX)
            try:
                channel.settimeout(timeout_s)
                channel.connect(str(socket_path(self.home, API_SOCKET)))
            except OSError:
                channel.close()
                raise
        return channel

    @contextmanager
    def _connecting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unreachable(self._why_unreachable(error)) from error
        self.was_reached = True

    def _why_unreachable(self, error: OSError) -> str:
        if self.url:
            return f"cannot reach {self.place} ({error}); check SPOT_URL and that a daemon runs"
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return (
                f"no daemon is running in {self.home}; start one with `supervisorctl serve`, or "
                "set SPOT_HOME or SPOT_URL to reach another"
            )
        return f"cannot reach the daemon in {self.home} ({error}); check SPOT_HOME and its owner"

    def _cut_off(self, cause: object) -> NoReply:
        return NoReply(f"no full answer from {self.place} ({cause}); see the daemon's log")


def _parse_url(typed: str) -> SplitResult:
    host = r"\[[0-9a-f]*:[0-9a-f:.]+\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?"
    try:
        if re.fullmatch(rf"https?://({host})(:\d+)?(/[\w./~%-]*)?", typed, re.ASCII | re.I):
            url = urlsplit(typed)
            _ = url.port
            return url
    except ValueError:
        pass
    # Not quoted, since it may hold a password.
    raise InvalidInput("SPOT_URL should look like http://HOST:8470; put the token in SPOT_TOKEN")


def _credentials(token: str | None) -> dict[str, str]:
    token = (os.environ.get("SPOT_TOKEN", "") if token is None else token).strip()
    if not re.fullmatch("[!-~]*", token):
        raise InvalidInput("SPOT_TOKEN should be ASCII without spaces; copy the token again")
    return {"Authorization": f"Bearer {token}"} if token else {}
