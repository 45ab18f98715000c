"""The daemon's dealings with gateways: its own, on a thread, and those that run apart."""

import asyncio
import socket
import threading
from contextlib import suppress
from pathlib import Path

from supervisor.files.config import GatewaySection
from supervisor.gateway.directory import Sources
from supervisor.gateway.server import Gateway, open_listener, reread_greeting
from workers.storage.tunnels import LOOPBACK, split_address

TELL_LIMIT_S = 3


class EmbeddedGateway:
    """It ends with the process."""

    def __init__(self, secrets_key: str, settings: GatewaySection) -> None:
        self._secrets_key = secrets_key
        self._settings = settings
        self._sources = Sources()
        self._port_file: Path | None = None
        self._own: tuple[str, int] | None = None  # where this process reaches the one in it
        self._lock = threading.Lock()

    def open(self, sources: Sources, port_file: Path) -> None:
        """Raises OSError. With no address configured, it listens only if it has before."""
        self._sources, self._port_file = sources, port_file
        if self._settings.address and not self._settings.separate:
            self._listen(self._settings.listen_address())
        elif port_file.exists():
            self.addresses(is_local=True)

    def addresses(self, *, is_local: bool) -> tuple[str, ...]:
        """Where a machine should dial. Local ones need no setting: the first use opens a port."""
        if self._settings.address or not is_local or self._port_file is None:
            return self._settings.address
        with self._lock:
            host, port = self._own or self._listen_as_before(self._port_file)
        return (f"{host}:{port}",)

    def endpoint(self, service: str) -> str:
        """The service's URL."""
        addresses = self.addresses(is_local=True) or (LOOPBACK,)
        return f"{self._settings.url or f'http://{addresses[0]}'}/services/{service}/"

    def tell_of_tokens(self) -> list[str]:
        """Has every gateway read them again now. Returns the addresses that did not confirm it."""
        greeting, own = reread_greeting(self._secrets_key), self._own
        addresses = self._settings.address

        async def tell_all() -> list[bool]:
            places = [*map(split_address, addresses), *([own] if own else [])]
            return await asyncio.gather(*(_tell(place, greeting) for place in places))

        # Not `asyncio.run`, which would wait for a look-up of a name past the limit.
        loop = asyncio.new_event_loop()
        try:
            answers = loop.run_until_complete(tell_all())
        finally:
            loop.close()
        if own and len(addresses) == 1 and answers[-1]:
            return []  # a host often cannot reach its own public address
        return [
            address for address, is_told in zip(addresses, answers, strict=False) if not is_told
        ]

    def _listen_as_before(self, port_file: Path) -> tuple[str, int]:
        """On the same port if it is free, so that a restart changes no service's URL."""
        with suppress(OSError, ValueError, OverflowError):
            return self._listen((LOOPBACK, int(port_file.read_text())))
        address = self._listen((LOOPBACK, 0))
        with suppress(OSError):  # a full disk
            port_file.write_text(f"{address[1]}\n")
        return address

    def _listen(self, address: tuple[str, int]) -> tuple[str, int]:
        import uvloop  # only a daemon with a gateway needs it

        listener = open_listener(*address)
        serving = Gateway(self._secrets_key, self._sources).serve(listener)
        threading.Thread(target=uvloop.run, args=[serving], name="gateway", daemon=True).start()
        self._own = address[0] or LOOPBACK, int(listener.getsockname()[1])
        return self._own


async def _tell(address: tuple[str, int], greeting: str) -> bool:
    """At every IP address of the name, as agents dial them all."""

    async def tell_one(host: str) -> bool:
        with suppress(OSError, ValueError):
            reader, writer = await asyncio.open_connection(host, address[1])
            try:
                writer.write(f"{greeting}\n".encode())
                return await reader.readline() == b"ok\n"
            finally:
                writer.close()
        return False

    with suppress(OSError, UnicodeError):
        async with asyncio.timeout(TELL_LIMIT_S):
            found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
            return any(await asyncio.gather(*(tell_one(str(each[4][0])) for each in found)))
    return False
