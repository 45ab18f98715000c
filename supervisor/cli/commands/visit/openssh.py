"""Runs the system's `ssh`, which starts far sooner than a Python client and knows terminals."""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from supervisor.cli import interrupts, output
from supervisor.cli.commands.visit.doorway import Doorway, open_doorway
from supervisor.cli.errors import Failure
from supervisor.client import Client, Json

CUT_SHORT = 255
READER_GONE = 128 + signal.SIGPIPE
OPTIONS = {
    "User": "spot",
    "IdentitiesOnly": "yes",
    "IdentityAgent": "none",
    "StrictHostKeyChecking": "yes",
    "GlobalKnownHostsFile": os.devnull,
    "CheckHostIP": "no",
    "UpdateHostKeys": "no",
}
_START_LIMIT_S = 60
_READER_GRACE_S = 1


class NoOpenSsh(Failure):
    def __init__(self) -> None:
        super().__init__("this needs OpenSSH's `ssh` and `ssh-keygen` on PATH; install its client")


def demand_programs() -> None:
    if not all(map(shutil.which, ("ssh", "ssh-keygen"))):
        raise NoOpenSsh


def make_key(path: Path) -> None:
    demand_programs()
    command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", str(path)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"ssh-keygen failed: {done.stderr.strip()}")


def public_half(key: Path) -> str:
    return key.with_suffix(".pub").read_text().strip()


def visit(
    client: Client,
    job: str,
    purpose: Json,
    arguments: list[str],
    on_line: Callable[[], None] | None = None,
) -> int:
    """`arguments` follow the host's name. With `on_line`, the first line of output calls that."""
    with ExitStack() as cleanup:
        cleanup.enter_context(
            interrupts.handled(lambda n, _: sys.exit(128 + n), signal.SIGTERM, signal.SIGHUP)
        )
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="spot-ssh-")))
        make_key(folder / "key")
        doorway = open_doorway(client, job, public_half(folder / "key"), purpose)
        cleanup.enter_context(doorway.line)
        (folder / "known_hosts").write_text(f"{doorway.instance} {doorway.host_key}\n")
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        was_cut_off = threading.Event()
        threading.Thread(target=_carry, args=(listener, doorway, was_cut_off), daemon=True).start()
        options = OPTIONS | {
            # Relative, because ssh would read spaces and % in the folder's name.
            "IdentityFile": "./key",
            "UserKnownHostsFile": "./known_hosts",
            "HostKeyAlias": doorway.instance,
            "Port": str(listener.getsockname()[1]),
            "BatchMode": "yes",
            "LogLevel": "ERROR",
            "ExitOnForwardFailure": "yes",
        }
        command = ["ssh", "-F", os.devnull, *(f"-o{k}={v}" for k, v in options.items())]
        code = _run([*command, "127.0.0.1", *arguments], folder, on_line)
    if code == CUT_SHORT and was_cut_off.is_set():
        output.note(f"spot-supervisor: {doorway.why_cut_off(client)}")
    return code


def _carry(listener: socket.socket, doorway: Doorway, was_cut_off: threading.Event) -> None:
    """The port takes one connection, which gets nowhere without the key."""
    with suppress(OSError):
        with listener:
            listener.settimeout(_START_LIMIT_S)
            near, _ = listener.accept()
        with near:
            near.setblocking(True)
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if doorway.carry(near.fileno(), near.fileno()):
                was_cut_off.set()
            near.shutdown(socket.SHUT_RDWR)


def _run(command: list[str], folder: Path, on_line: Callable[[], None] | None) -> int:
    stdin, stdout = (subprocess.DEVNULL, subprocess.PIPE) if on_line else (None, None)
    reader_gone = threading.Event()
    with subprocess.Popen(command, cwd=folder, stdin=stdin, stdout=stdout) as ssh:
        try:
            if on_line and ssh.stdout and ssh.stdout.readline():
                on_line()
            if not on_line:
                threading.Thread(target=_watch_reader, args=(ssh, reader_gone), daemon=True).start()
            code = ssh.wait()
        finally:
            ssh.terminate()  # not a kill, after which the terminal would stay raw
    return READER_GONE if reader_gone.is_set() else 128 - code if code < 0 else code


def _watch_reader(ssh: "subprocess.Popen[bytes]", reader_gone: threading.Event) -> None:
    """In `exec JOB -- tail -f log | head`, ssh would go on discarding the output for ever."""
    watch = select.poll()
    watch.register(1, 0)
    if any(events & (select.POLLERR | select.POLLHUP) for _, events in watch.poll()):
        try:
            ssh.wait(_READER_GRACE_S)
        except subprocess.TimeoutExpired:
            reader_gone.set()
            ssh.terminate()
