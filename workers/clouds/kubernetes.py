"""A pod from the inside. It has no way into the API server, and needs none."""

import os

from workers.clouds.base import Cloud
from workers.storage.protocol import Notice


class Adapter(Cloud):
    poll_s = 3600

    def notice(self) -> Notice | None:
        """The kubelet gives notice by SIGTERM, which the agent hears itself."""
        return None

    def address(self) -> str:
        if not (address := os.environ.get("SPOT_POD_IP")):
            raise ValueError("the pod was not told its address")
        return address

    def remove_machine(self) -> None:
        """The pod gives up its node when the agent exits, and the controller deletes its record."""
