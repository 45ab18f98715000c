"""Gets a boot script of several kilobytes past the limits on a container's start command.

The command is a short loader. The script travels compressed, in numbered variables.
"""

import base64
import gzip

from providers.base import Misconfigured

VALUE_CHARACTERS = 256
ENV_CHARACTERS = 32_768
_PREFIX = "SPOT_BOOT_"
_SEPARATORS = len('"": "", ')

# Vast.ai's own images keep their Python in /venv/main.
LOADER = f"""\
[ -d /venv/main/bin ] && PATH=/venv/main/bin:$PATH
n=0 packed=
while eval "part=\\${{{_PREFIX}$n:-}}"; [ -n "$part" ]; do
  packed=$packed$part; unset {_PREFIX}$n; n=$((n + 1))
done
script=$(mktemp) && printf %s "$packed" | base64 -d | gzip -d >"$script" && exec bash "$script"
"""


def variables(script: str) -> dict[str, str]:
    packed = base64.b64encode(gzip.compress(script.encode(), mtime=0)).decode()
    starts = range(0, len(packed), VALUE_CHARACTERS)
    env = {f"{_PREFIX}{n}": packed[at : at + VALUE_CHARACTERS] for n, at in enumerate(starts)}
    size = sum(len(name) + len(value) + _SEPARATORS for name, value in env.items())
    if size > ENV_CHARACTERS:
        raise Misconfigured(
            f"the boot script takes {size:,} characters, and Vast.ai allows {ENV_CHARACTERS:,}; "
            "shorten worker_bucket_options.vast"
        )
    return env
