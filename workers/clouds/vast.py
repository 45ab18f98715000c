"""A Vast.ai container from the inside. It has no metadata service, only a key of its own."""

import os
import socket
from http import HTTPStatus
from urllib.error import HTTPError

from workers.clouds.base import Cloud
from workers.clouds.fetch import API_TIMEOUT_S, fetch
from workers.storage.protocol import Notice


class Adapter(Cloud):
    """`metadata_url` is that of Vast.ai's API."""

    poll_s = 3600

    def notice(self) -> Notice | None:
        """A higher bid stops the container with no warning."""
        return None

    def address(self) -> str:
        return socket.gethostname()

    def remove_machine(self) -> None:
        try:
            rental, key = os.environ["CONTAINER_ID"], os.environ["CONTAINER_API_KEY"]
        except KeyError as error:
            raise OSError(f"Vast.ai did not set {error}") from error
        url = f"{self.metadata_url}/v0/instances/{rental}/"
        try:
            fetch(url, {"Authorization": f"Bearer {key}"}, "DELETE", API_TIMEOUT_S)
        except HTTPError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
