"""The shell that a machine gets beside its boot script, and the user data that carries it."""

import gzip
import re
import shlex
from base64 import b64encode
from functools import cache
from importlib.resources import files

_BOUNDARY = "=_spot-supervisor_="


def script(name: str, **values: str) -> str:
    return re.sub(r"{{(\w+)}}", lambda slot: shlex.quote(values[slot[1]]), _source(name))


def user_data(*scripts: str) -> str:
    """cloud-init runs the parts in the order of their names. It stays text until it is sent."""
    parts = [
        f"--{_BOUNDARY}\nContent-Type: text/x-shellscript; charset=utf-8\n"
        f'Content-Disposition: attachment; filename="spot-{number}.sh"\n\n{text}\n'
        for number, text in enumerate(scripts)
    ]
    head = f'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="{_BOUNDARY}"\n\n'
    return f"{head}{''.join(parts)}--{_BOUNDARY}--\n"


def packed(text: str) -> str:
    """Compressed, since every listing repeats it. With no date, so that a replay is identical."""
    return b64encode(gzip.compress(text.encode(), mtime=0)).decode()


@cache
def _source(name: str) -> str:
    text = files(__package__).joinpath(name).read_text()
    return re.sub(r"^# .*\n", "", text, flags=re.MULTILINE)
