"""Gives the job a `python` and a `pip` that work.

A distribution's Python may have no pip, and its pip cannot replace the distribution's packages.
"""

import json
import os
import sys
from pathlib import Path

from workers.machine.host import BorrowedHost, Host, Unfit

_DESCRIBE = (
    "import json, site, sys; print(json.dumps("
    "[sys.prefix, sys.base_prefix, '%d.%d' % sys.version_info[:2], site.getsitepackages()]))"
)
_HAS_PIP = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('pip'))"


def provide(host: Host, folder: Path) -> None:
    """Makes an environment in `folder`, unless a working one is there or first on PATH."""
    if _works(host, folder / "bin"):
        return
    python = host.which("python3") or sys.executable
    try:
        prefix, base_prefix, version, site_folders = json.loads(host.run(python, "-c", _DESCRIBE))
    except ValueError as error:
        raise Unfit(f"{python} does not answer as Python does") from error
    may_change = prefix != "/usr" and not host.is_shared and os.access(prefix, os.W_OK)
    if may_change and _is_first(host, Path(python).parent) and not folder.exists():
        return

    # The image's packages stay in sight, and pip installs newer ones in front of them.
    make = (python, "-m", "venv", "--clear", "--system-site-packages", folder)
    try:
        if isinstance(host, BorrowedHost):
            host.run(*make, "--without-pip")  # which needs no package that root would install
        elif not host.succeeds(*make):
            host.install(f"python{version}-venv")  # Debian and Ubuntu ship it separately
            host.run(*make)
    except Unfit as error:
        raise Unfit(f"cannot make a Python environment with pip: {error}") from error
    if prefix != base_prefix:  # a venv made from another sees only their common base
        lines = "".join(f"import site; site.addsitedir({path!r})\n" for path in site_folders)
        (folder / f"lib/python{version}/site-packages/image.pth").write_text(lines)
    if isinstance(host, BorrowedHost):
        _add_pip(host, folder / "bin")


def _add_pip(host: Host, programs: Path) -> None:
    """The image's, or Python's own. With neither, a job that calls no `pip` can still run."""
    if not host.succeeds(programs / "python", "-c", _HAS_PIP):
        host.succeeds(programs / "python", "-m", "ensurepip")
    for name in ("pip", "pip3"):
        (programs / name).write_text('#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n')
        (programs / name).chmod(0o755)


def _is_first(host: Host, programs: Path) -> bool:
    found = (host.which(name) == str(programs / name) for name in ("python", "pip"))
    return all(found) and _works(host, programs)


def _works(host: Host, programs: Path) -> bool:
    return (programs / "pip").exists() and host.succeeds(programs / "python", "-c", _HAS_PIP)
