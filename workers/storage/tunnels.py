"""What the two ends of a tunnel share.

Whoever connects to a gateway speaks HTTP, or first sends one line. After `agent JOB INSTANCE`, the
agent is an SSH server and the gateway its client: that is the tunnel. After `visit TICKET` the
gateway answers `no REASON`, `absent` if the machine does not dial in, or `ok`. It then carries the
visitor's own SSH connection through the tunnel, and cannot read it. After a daemon's `reread PROOF`
it reads the users again, and answers `ok` or `no`.
"""

import asyncio
from contextlib import suppress
from typing import Any, Protocol

CHUNK_BYTES = 256 * 1024
LOOPBACK = "127.0.0.1"
USER = "spot"

# For asyncssh, which would otherwise read ~/.ssh and negotiate a cipher that is slow in Python.
SSH_OPTIONS: dict[str, Any] = {
    "config": None,
    "gss_host": None,
    "x509_trusted_certs": None,
    "compression_algs": None,
    "encryption_algs": ["aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes256-ctr"],
    "login_timeout": 30,
    "keepalive_interval": 10,
    "keepalive_count_max": 3,
}
_IGNORE = 2  # SSH's message number


def send_no_decoys(connection: Any) -> None:
    """asyncssh sends an empty packet before each real one, which protects only CBC ciphers.

    We allow none of those, and for a stream of tokens the empty packets are half of the work.
    There is no option for it. If a release renames the method, tunnels are only slower.
    """
    if send := getattr(connection, "_send_packet", None):

        def send_real(kind: int, *rest: Any) -> None:
            if kind != _IGNORE:
                send(kind, *rest)

        connection._send_packet = send_real


class Reader(Protocol):
    async def read(self, n: int, /) -> bytes: ...


class Writer(Protocol):
    def write(self, data: bytes, /) -> None: ...
    async def drain(self) -> None: ...
    def close(self) -> None: ...


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


async def splice(one: tuple[Reader, Writer], other: tuple[Reader, Writer]) -> None:
    """Copies both ways until either side ends, which suits SSH: it never closes only half."""

    async def copy(reader: Reader, writer: Writer) -> None:
        with suppress(Exception):  # however a connection is lost, the other one closes
            while data := await reader.read(CHUNK_BYTES):
                writer.write(data)
                await writer.drain()

    copies = [asyncio.create_task(copy(a[0], b[1])) for a, b in ((one, other), (other, one))]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in copies:
            task.cancel()
        one[1].close()
        other[1].close()
