"""The guest side of a cloud. Each module here has a subclass of Cloud named `Adapter`."""

import os
from abc import ABC, abstractmethod
from importlib import import_module

from workers.storage.protocol import Boot, Notice


class Cloud(ABC):
    """No adapter knows a metadata address: the provider that launched the machine passes it in."""

    poll_s: float = 1

    def __init__(self, metadata_url: str, settings: dict[str, str]) -> None:
        self.metadata_url = metadata_url
        self.settings = settings

    @abstractmethod
    def notice(self) -> Notice | None:
        """The most urgent notice that stands. May block; raises OSError or ValueError."""

    @abstractmethod
    def address(self) -> str:
        """The machine's private address. Raises as `notice` does."""

    @abstractmethod
    def remove_machine(self) -> None:
        """Start removing this machine for good, so that it stops costing. Raises OSError."""

    def registry_login(self, registry: str) -> tuple[str, str] | None:
        """A user and a short-lived password, as the machine's own identity.

        None for a registry that is not this cloud's. Raises as `notice` does.
        """
        return None


def open_cloud(name: str, metadata_url: str, settings: dict[str, str]) -> Cloud:
    adapter: type[Cloud] = import_module(f"workers.clouds.{name}").Adapter
    return adapter(metadata_url, settings)


def own_cloud(boot: Boot) -> Cloud:
    metadata_url = boot.metadata_url or os.environ.get("SPOT_METADATA_URL", "")
    return open_cloud(boot.cloud, metadata_url, boot.cloud_settings)
