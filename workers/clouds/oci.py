"""OCI from the inside. A machine is not told of its eviction: the controller hears of it."""

import json
import os
import subprocess

from workers.clouds.base import Cloud
from workers.clouds.fetch import fetch
from workers.storage.protocol import Notice

_HEADERS = {"Authorization": "Bearer Oracle"}
_REMOVE_TIMEOUT_S = 180


class Adapter(Cloud):
    """Settings: `remove_script`, the shell with which the boot script also removes the machine."""

    poll_s = 3600

    def notice(self) -> Notice | None:
        return None

    def address(self) -> str:
        try:
            interfaces = json.loads(fetch(f"{self.metadata_url}/opc/v2/vnics/", _HEADERS))
            return str(interfaces[0]["privateIp"])
        except (LookupError, TypeError) as error:
            raise ValueError(f"unexpected list of interfaces: {error!r}") from error

    def remove_machine(self) -> None:
        """Through the API, because a machine that only shuts down is still billed."""
        try:
            subprocess.run(
                ["bash", "-c", self.settings["remove_script"]],
                env=os.environ | {"SPOT_METADATA_URL": self.metadata_url},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_REMOVE_TIMEOUT_S,
                check=True,
            )
        except subprocess.CalledProcessError as error:
            raise OSError(f"cannot terminate this machine: {error.stderr.strip()}") from None
        except subprocess.TimeoutExpired:
            raise OSError("cannot terminate this machine: OCI does not answer") from None
