"""The entry that `ssh-config` prints, and the ProxyCommand in it."""

import fcntl
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from supervisor.cli import output
from supervisor.cli.commands.visit import openssh
from supervisor.cli.commands.visit.doorway import open_doorway
from supervisor.cli.connecting import connect
from supervisor.cli.errors import BadInput
from supervisor.home import state_folder

# An editor does not start ssh from the shell that has these.
REMEMBERED = ("SPOT_URL", "SPOT_TOKEN", "SPOT_GATEWAY")
MAX_KNOWN_HOSTS = 1000


def text(folder: Path, domain: str) -> str:
    if re.search(r'["\\\0-\x1f]|\$\{', f"{folder}{sys.executable}"):
        raise BadInput(f"ssh cannot be told of the path {str(folder)!r}; set SPOT_HOME to another")
    program = [sys.executable, "-P", "-m", "supervisor.cli", "ssh-config", "--domain", domain]
    proxy = shlex.join(["env", f"SPOT_HOME={state_folder()}", *program]).replace("%", "%%")
    place = str(folder).replace("%", "%%")
    options = openssh.OPTIONS | {
        "IdentityFile": f'"{place}/key"',
        "UserKnownHostsFile": f'"{place}/known_hosts"',
        "ProxyCommand": f"{proxy} --connect '%n'",
    }
    return f"Host *.{domain}\n" + "".join(f"  {name} {value}\n" for name, value in options.items())


def prepare(folder: Path) -> None:
    """The key opens nothing by itself: each connection needs a ticket for it."""
    with _locked(folder):
        if not (folder / "key").exists():
            openssh.make_key(folder / "key")
        variables = {name: os.environ[name] for name in REMEMBERED if os.environ.get(name)}
        _replace(folder / "variables.json", json.dumps(variables))
    if "SPOT_TOKEN" in variables:
        output.note(f"# SPOT_URL and SPOT_TOKEN are kept for ssh in {folder / 'variables.json'}")


def carry(folder: Path, host: str, domain: str) -> None:
    try:
        variables = json.loads((folder / "variables.json").read_text())
        public_key = openssh.public_half(folder / "key")
    except (FileNotFoundError, ValueError):
        raise BadInput(f"{folder} is incomplete; run `supervisorctl ssh-config` again") from None
    for name in REMEMBERED:
        os.environ[name] = variables.get(name, "")
    named = re.fullmatch(r"(?:node([0-9]{1,5})\.)?(.+)", host.removesuffix(f".{domain}"))
    if not named:
        raise BadInput(f"name a job, as in JOB.{domain}")
    client = connect()
    purpose = {"kind": "ssh", "node": int(named[1] or 0)}
    doorway = open_doorway(client, client.find(named[2]).id, public_key, purpose)
    # ssh reads the file only after the server has spoken, which is after this.
    _pin(folder, host.lower(), doorway.host_key)
    if doorway.carry(0, 1):
        # ssh has the terminal in raw mode, and kills this process when it leaves.
        line = output.as_text(doorway.why_cut_off(client))
        print(f"\r\nspot-supervisor: {line}\r", file=sys.stderr, flush=True)


def _pin(folder: Path, host: str, key: str) -> None:
    """The daemon says which key the machine has, so a new machine raises no alarm."""
    path = folder / "known_hosts"
    with _locked(folder):
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        others = [line for line in lines if not line.startswith(f"{host} ")]
        _replace(path, "".join([*others[-MAX_KNOWN_HOSTS:], f"{host} {key}\n"]))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.touch(mode=0o600)
    draft.write_text(text)
    draft.replace(path)
