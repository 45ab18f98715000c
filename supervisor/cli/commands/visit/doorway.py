"""A line through a gateway to a machine's SSH server. No SSH is spoken here: OpenSSH does that."""

import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from supervisor.cli.errors import BadInput, Failure
from supervisor.client import ApiError, Client, Denied, Json, SupervisorError

CONNECT_LIMIT_S = 5
ANSWER_LIMIT_S = 40
LAST_WORD_S = 0.5  # in which a client that has finished hangs up by itself
NEWS_LIMIT_S = 5
_CHUNK_BYTES = 256 * 1024
_NO_GATEWAY = 424


class NoGateway(Failure):
    """None is configured."""


class NoRoute(Failure):
    """No gateway could be reached, or the machine reached none. Nothing was run."""


class Doorway(NamedTuple):
    job: str
    instance: str
    host_key: str
    line: socket.socket

    def carry(self, source: int, sink: int) -> bool:
        """Copies both ways until either ends. Returns whether the far side ended first."""
        has_left = threading.Event()

        def send() -> None:
            _copy(lambda: os.read(source, _CHUNK_BYTES), self.line.sendall)
            has_left.set()
            with suppress(OSError):
                self.line.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=send, daemon=True).start()
        _copy(lambda: self.line.recv(_CHUNK_BYTES), lambda data: write_all(sink, data))
        return not has_left.wait(LAST_WORD_S)

    def why_cut_off(self, client: Client) -> str:
        """A machine that goes without notice cannot say so itself."""
        give_up_at = time.monotonic() + NEWS_LIMIT_S
        try:
            while time.monotonic() < give_up_at:
                machines = client.request("GET", f"/v1/jobs/{self.job}/machines")
                states = [each["state"] for each in machines if each["id"] == self.instance]
                if states not in (["booting"], ["ready"], ["working"]):
                    return "the machine was evicted or removed, so this visit has ended"
                time.sleep(0.25)
        except Denied as error:
            return f"this visit has ended: {error}"
        except SupervisorError:
            pass
        return "the connection to the machine was lost; `supervisorctl events` may say why"


def write_all(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:  # another program has made it non-blocking
            time.sleep(0.01)


def _copy(read: Callable[[], bytes], write: Callable[[bytes], None]) -> None:
    with suppress(OSError):
        while data := read():
            write(data)


def open_doorway(client: Client, job: str, public_key: str, purpose: Json) -> Doorway:
    instead = _chosen_gateway()
    try:
        visit = client.request(
            "POST", f"/v1/jobs/{job}/visits", {"public_key": public_key, **purpose}
        )
    except ApiError as error:
        if error.status == _NO_GATEWAY:
            raise NoGateway(str(error)) from error
        raise
    job = visit["instance"].rpartition("-")[0]  # of a service, the member that was picked
    problems = []
    for address in instead or visit["gateways"]:
        try:
            return Doorway(job, visit["instance"], visit["host_key"], _dial(address, visit))
        except OSError as error:
            problems.append(
                f"cannot reach the gateway at {address} ({error}); check `gateway.address` in the "
                "daemon's configuration, or set SPOT_GATEWAY to a HOST:PORT that leads there"
            )
        except NoRoute as error:
            problems.append(error.message)
    raise NoRoute("\n".join(problems))


def _chosen_gateway() -> list[str]:
    if not (address := os.environ.get("SPOT_GATEWAY", "").strip()):
        return []
    found = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?):(\d{1,5})", address)
    if not (found and address.isascii() and 0 < int(found[3]) < 65536):
        raise BadInput("SPOT_GATEWAY should look like HOST:8471")
    return [address]


def _dial(address: str, visit: Json) -> socket.socket:
    host, _, port = address.rpartition(":")
    line = socket.create_connection((host.strip("[]"), int(port)), CONNECT_LIMIT_S)
    try:
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        line.settimeout(ANSWER_LIMIT_S)
        line.sendall(f"visit {visit['ticket']}\n".encode())
        with line.makefile("rb", buffering=0) as unbuffered:  # what follows belongs to SSH
            answer = unbuffered.readline(1024).decode(errors="replace").strip()
        if answer == "absent":
            raise NoRoute(
                f"{visit['instance']} did not dial the gateway at {address}; check that machines "
                "can reach it. A machine that an earlier release launched takes no visitors"
            )
        if answer.startswith("no "):
            raise Failure(answer.removeprefix("no "))
        if answer != "ok":
            raise ConnectionError("it does not answer as a gateway")
    except BaseException:
        line.close()
        raise
    line.settimeout(None)
    return line
