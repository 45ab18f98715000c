"""What a visitor needs: a terminal, two networks, and a gateway with no daemon behind it."""

import asyncio
import fcntl
import os
import select
import shutil
import socket
import struct
import subprocess
import termios
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import uvloop

from supervisor.cli.commands.visit import openssh
from supervisor.gateway.directory import Sources
from supervisor.gateway.server import Gateway, open_listener
from tests.support.waiting import wait_for
from workers.storage import tickets, visits
from workers.storage.sealing import machine_key
from workers.storage.tickets import Machine

SECRETS_KEY = "secrets-key"  # the Rig's
PINNED = {
    "gateway_key": tickets.gateway_key(SECRETS_KEY).public,
    "ticket_key": tickets.ticket_key(SECRETS_KEY).public,
}


class Terminal:
    """A command on a pseudo-terminal of its own, as a context manager."""

    def __init__(self, command, env=None):
        self._screen, end = os.openpty()
        self.resize(100, 30)
        self.shown = ""
        env = {**(env or os.environ), "TERM": "xterm"}
        self.process = subprocess.Popen(
            command, env=env, stdin=end, stdout=end, stderr=end, preexec_fn=partial(os.login_tty, 0)
        )
        os.close(end)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)

    def resize(self, columns, rows):
        fcntl.ioctl(self._screen, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def has_shown(self, text):
        with suppress(OSError):
            while select.select([self._screen], [], [], 0)[0]:
                self.shown += os.read(self._screen, 65536).decode(errors="replace")
        return text in self.shown

    def expect(self, text):
        wait_for(lambda: self.has_shown(text), lambda: f"{text!r} after {self.shown!r}")

    def await_shell(self):
        """The sum tells the shell's answer from the terminal's echo."""
        self.type("echo shell-$((40 + 2))\n")
        self.expect("shell-42")


class Networks(ExitStack):
    """Two new network namespaces and a cable. `cloud` refuses every connection from `office`."""

    OFFICE, CLOUD = "10.99.0.1", "10.99.0.2"

    def __enter__(self):
        as_user = os.getuid() != 0
        self._options = ["--user", "--preserve-credentials"] if as_user else []
        self.office, _ = self._make([], ["--map-root-user"] if as_user else [])
        self.cloud, pid = self._make(self.office, [])
        self._run(self.office, f"ip link add cable type veth peer name cable netns {pid}")
        for place, address in ((self.office, self.OFFICE), (self.cloud, self.CLOUD)):
            self._run(place, f"ip address add {address}/24 dev cable")
            self._run(place, "ip link set cable up")
            self._run(place, "ip link set lo up")
        self._run(self.cloud, "iptables -A INPUT -i cable -p tcp --syn -j REJECT")
        return self

    def _make(self, within, options):
        """Gives the words that run a command there."""
        command = [*within, "unshare", *options, "--net", "sh", "-c", "echo; read _"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(holder)
        self.callback(holder.kill)
        assert holder.stdout.readline(), "these tests must be able to make network namespaces"
        enter = [shutil.which("nsenter"), f"--target={holder.pid}", *self._options, "--net"]
        return enter, holder.pid

    def _run(self, place, line):
        env = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        subprocess.run([*place, *line.split()], env=env, check=True)


class RunningGateway:
    """The real gateway on loopback, in this process, with the test playing the daemon."""

    def __init__(self, folder, secrets_key=SECRETS_KEY, sources=None, port=0):
        self.folder = Path(folder)
        self.gateway = Gateway(secrets_key, sources or Sources())
        self._listener = open_listener("127.0.0.1", port)
        self.port = self._listener.getsockname()[1]
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._serving = self._loop.create_task(self.gateway.serve(self._listener))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._serving.cancel)
        self._thread.join(60)
        self._listener.close()

    def _serve(self):
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._serving)
        self._loop.run_until_complete(asyncio.sleep(0.05))  # in which connections close
        self._loop.close()

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(90)

    def invite(self, rig, machine):
        gateways = visits.Gateways(addresses=(f"127.0.0.1:{self.port}",))
        mailbox(rig, machine).put(visits.GATEWAYS, gateways)
        announce(rig, machine)

    def tunnel(self, rig, machine):
        wanted = Machine(rig.job, machine.instance)
        return wait_for(lambda: self.gateway.tunnels.get(wanted), machine.agent_output)

    def key(self, name="visitor"):
        if not (path := self.folder / name).exists():
            openssh.make_key(path)
        return path

    def ticket(self, rig, machine, secrets_key=SECRETS_KEY, lasts_s=600):
        ticket = tickets.Ticket(
            machine=Machine(rig.job, machine.instance),
            user="ada",
            visitor_key=openssh.public_half(self.key()),
            expires_at=time.time() + lasts_s,
        )
        return tickets.issue(ticket, tickets.ticket_key(secrets_key))

    def answer_to(self, greeting):
        with socket.create_connection(("127.0.0.1", self.port), 60) as line:
            line.sendall(greeting.encode() + b"\n")
            with suppress(ConnectionResetError), line.makefile("rb") as reply:
                return reply.readline().decode()
        return ""

    def ssh_options(self, rig, machine, key=None):
        """For stock ssh or sftp, to the host `machine`."""
        host_key = tickets.instance_key(own_key(rig, machine), machine.instance).public
        (self.folder / "known_hosts").write_text(f"machine {host_key}\n")
        proxy = (
            f"exec 3<>/dev/tcp/127.0.0.1/{self.port}; echo visit {self.ticket(rig, machine)} >&3;"
            " read <&3; { cat <&3; kill $$; } & exec cat >&3"
        )
        options = openssh.OPTIONS | {
            "IdentityFile": key or self.key(),
            "UserKnownHostsFile": self.folder / "known_hosts",
            "ProxyCommand": f"bash -c '{proxy}' 2>/dev/null",
            "BatchMode": "yes",
        }
        return ["-F", os.devnull, *(f"-o{name}={value}" for name, value in options.items())]

    def ssh(self, rig, machine, *arguments, key=None):
        command = ["ssh", *self.ssh_options(rig, machine, key), "machine", *arguments]
        return subprocess.run(command, input="", capture_output=True, text=True, timeout=120)


def own_key(rig, machine):
    return machine_key(rig.job_key, machine.instance)


def mailbox(rig, machine):
    return visits.Mailbox(rig.bucket, Machine(rig.job, machine.instance), own_key(rig, machine))


def announce(rig, machine, lasts_s=600):
    rig.order(visits=rig.control.visits | {machine.instance: time.time() + lasts_s})
