"""How the agent gets onto a machine: a bundle in the bucket, and a script that fetches it."""

import io
import re
import shlex
import zipfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from workers.storage import protocol

DEPENDENCIES = ("asyncssh", "blake3", "cryptography", "msgspec", "obstore", "psutil", "tenacity")
_PACKAGE = Path(__file__).parents[1]


@cache
def bundle() -> bytes:
    """The `workers` package as a zip file. The same source always gives the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(_PACKAGE.rglob("*.py")):
            # An entry made from a name alone has a fixed date and no permissions.
            entry = zipfile.ZipInfo(f"workers/{path.relative_to(_PACKAGE).as_posix()}")
            archive.writestr(entry, path.read_bytes())
    return buffer.getvalue()


def bundle_key(sha256: str) -> str:
    return f"agents/{sha256}.zip"


@cache
def requirements() -> tuple[str, ...]:
    """Pinned to the controller's own versions, so both ends run the same code."""
    return tuple(f"{name}=={version(name)}" for name in DEPENDENCIES)


def boot_script(
    boot: protocol.Boot,
    bundle_sha256: str,
    key_placeholder: str,
    package_index: str | None,
    scratch: str = "",
) -> str:
    """A bash script that holds `key_placeholder` where the job's key belongs.

    A cloud whose machines cost while they are off may give a shell line that deletes the machine,
    as the setting `remove_command`. It serves when the agent's own code never arrived.
    `scratch` is where a start as a command makes its folder.
    """
    settings = dict(boot.cloud_settings)
    remove_command = settings.pop("remove_command", "false")
    values = {
        "job_key": [key_placeholder],
        "boot": [protocol.encode(replace(boot, cloud_settings=settings)).decode()],
        "bundle_key": [bundle_key(bundle_sha256)],
        "bundle_sha256": [bundle_sha256],
        "package_index": [package_index or ""],
        "remove_command": [remove_command],
        "requirements": list(requirements()),
        "fetch_program": [_source("boot_fetch.py")],
        "scratch": [scratch],
        "shares_host": ["yes" if boot.shares_host else ""],
    }
    ending = "boot_command.sh" if boot.starts_as_command else "boot_machine.sh"
    script = f"{_source('boot.sh')}\n{_source(ending)}"
    # Clouds limit its size, so the comments stay behind.
    script = re.sub(r"^ *# .*\n", "", script, flags=re.MULTILINE)
    return re.sub(r"{{(\w+)}}", lambda slot: shlex.join(values[slot[1]]), script)


@cache
def _source(name: str) -> str:
    """Read once, so that an upgrade on disk cannot mix two releases in one script."""
    return (_PACKAGE / name).read_text()
