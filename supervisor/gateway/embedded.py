"""The gateway inside `serve`, on a thread of its own."""

import asyncio
import threading
from collections.abc import Sequence

from supervisor.gateway.server import Gateway, open_listener
from workers.storage.tunnels import LOOPBACK


class EmbeddedGateway:
    """It ends with the process."""

    def __init__(self, secrets_key: str, addresses: Sequence[str]) -> None:
        self._secrets_key = secrets_key
        self._addresses = tuple(addresses)
        self._on_loopback: tuple[str, ...] = ()
        self._lock = threading.Lock()

    def listen(self, address: tuple[str, int]) -> int:
        """Returns the port. Raises OSError."""
        listener = open_listener(*address)
        serving = Gateway(self._secrets_key).serve(listener)
        threading.Thread(target=asyncio.run, args=[serving], name="gateway", daemon=True).start()
        return int(listener.getsockname()[1])

    def addresses(self, *, is_local: bool) -> tuple[str, ...]:
        """Where a machine should dial. Local ones need no setting: the first visit opens a port."""
        if self._addresses or not is_local:
            return self._addresses
        with self._lock:
            if not self._on_loopback:
                self._on_loopback = (f"{LOOPBACK}:{self.listen((LOOPBACK, 0))}",)
        return self._on_loopback
