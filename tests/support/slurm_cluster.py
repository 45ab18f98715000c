"""A real Slurm of two nodes, with two users who are not root.

It shares the caller's network namespace. Its mounts, users, host name and processes are in
namespaces of its own, so it changes nothing on this computer outside its folder.
"""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from providers.registry import open_provider
from providers.slurm.settings import Settings
from tests.support.clusters import require_private_network
from tests.support.deployment import Deployment
from tests.support.waiting import wait_for

USERS = {"trainer": 64101, "neighbour": 64102}
GRACE_S = 30
PATH = "/usr/local/bin:/usr/bin:/bin"
SLURM_CONF = f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
# Backfill could slip a job onto a node that a preemptor is waiting for.
SchedulerType=sched/builtin
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MessageTimeout=30
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=20
GresTypes=gpu
NodeName=DEFAULT CPUs=1 RealMemory=4096 Gres=gpu:a100:1
NodeName=n1 NodeHostname=localhost NodeAddr=10.71.0.1 Port=17001
NodeName=n2 NodeHostname=localhost NodeAddr=10.71.0.1 Port=17002
PartitionName=spot Nodes=n1,n2 Default=YES PriorityTier=1 GraceTime={GRACE_S} MaxTime=8:00:00
PartitionName=graceless Nodes=n1,n2 PriorityTier=1
PartitionName=high Nodes=n1,n2 PriorityTier=10 PreemptMode=OFF
PartitionName=drained Nodes=n1,n2 State=DRAIN
PartitionName=private Nodes=n1,n2 AllowGroups=neighbour
"""
DAEMONS = """
mkdir -p /run/munge /run/slurm/state /run/slurm/n1 /run/slurm/n2
(umask 077 && head -c 128 /dev/urandom >/run/munge/key)
/usr/sbin/munged -F -f --key-file=/run/munge/key --seed-file=/run/munge/seed &
until [ -S /run/munge/munge.socket.2 ]; do sleep 0.1; done
/usr/sbin/slurmctld -D &
/usr/sbin/slurmd -D -N n1 &
/usr/sbin/slurmd -D -N n2 &
wait
"""


class SlurmCluster:
    """A context manager. Its jobs are `trainer`'s, even when root calls the commands in `bin`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.bin, self.shared, self.home = (self.folder / n for n in ("bin", "shared", "home"))
        self.env = {}
        self._node_tmp = self.folder / "node-tmp"
        self._cleanup = ExitStack()

    def __enter__(self):
        require_private_network()
        if not Path(__file__).stat().st_mode & 0o004:
            pytest.skip("the Slurm rig's users must be able to read this clone's files")
        try:
            self._write_files()
            self._add_interface()
            self._start()
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def __exit__(self, failure, *_):
        self._cleanup.close()
        if failure:
            for log in (self.folder / "slurm.log", *self.shared.glob("*.out")):
                print(f"--- {log}\n{log.read_text(errors='replace')[-6000:]}")

    def config(self, **pool):
        """The `providers.slurm` section. Keyword arguments are keys of its one pool."""
        return {
            "bin": str(self.bin),
            "shared": [str(self.shared)],
            "sbatch_options": [f"--output={self.shared}/%j.out"],
            "pools": [{"partition": "spot", "name": "small", **pool}],
        }

    def provider(self, config=None):
        return open_provider("slurm", Settings(**(config or self.config())), "test")

    def deployment(self, config=None):
        """A daemon that `trainer` runs, with its bucket on the shared file system."""
        folder = self.folder / "deployment"
        deployment = Deployment(
            folder,
            env={"HOME": str(self.home), "USER": "trainer", "PATH": PATH},
            name="test",
            bucket=str(self.shared / "bucket"),
            providers={"slurm": {**(config or self.config()), "bin": None}},
            timing={"cloud_poll": "1s"},
        )
        for path in (folder, *folder.rglob("*")):
            os.chown(path, USERS["trainer"], USERS["trainer"])
        deployment.command = [*self._entering("trainer"), *deployment.command]
        return deployment

    def run(self, *words, user="root", check=True):
        """Returns all that the command printed."""
        command = [*self._entering(user), *map(str, words)]
        done = subprocess.run(
            command, env={"PATH": PATH}, capture_output=True, text=True, timeout=90
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def preempt(self, nodes=2):
        """Another user's job of higher priority takes the nodes, until `make_room`."""
        options = ("--partition=high", f"--nodes={nodes}", "--output=/dev/null", "--chdir=/")
        self.run("sbatch", *options, "--wrap=sleep infinity", user="neighbour")

    def preemptor_runs(self):
        return bool(self.run("squeue", "--noheader", "--user=neighbour", "--states=RUNNING"))

    def make_room(self):
        self.run("scancel", "--user=neighbour")

    def leftovers(self):
        """Our user's jobs, and its processes and files on the nodes and in its home folder."""
        uid = USERS["trainer"]
        found = self.run("squeue", "--noheader", "--user=trainer", "--format=%j").split()
        found += [str(p) for p in self._node_tmp.iterdir() if _owner(p) == uid]
        found += map(str, self.home.iterdir())
        for process in psutil.Process(self._holder.pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.uids().real == uid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(shlex.join(process.cmdline()))
        return found

    def _entering(self, user):
        uid = USERS.get(user, 0)
        namespaces = (f"--target={self._holder.pid}", "--mount", "--uts")
        return ["/usr/bin/nsenter", *namespaces, f"--setuid={uid}", f"--setgid={uid}"]

    def _write_files(self):
        etc = self.folder / "etc"
        for folder in (etc / "slurm", self.bin, self.shared, self.home, self._node_tmp):
            folder.mkdir(parents=True)
        self.folder.chmod(0o755)
        self._node_tmp.chmod(0o1777)
        for folder in (self.shared, self.home):
            os.chown(folder, USERS["trainer"], USERS["trainer"])
        (self.folder / "slurm.log").touch()
        (etc / "slurm/slurm.conf").write_text(SLURM_CONF)
        (etc / "slurm/gres.conf").write_text("Name=gpu Type=a100 File=/dev/null\n")
        # No plugin here uses cgroups, and the one for version 2 would still ask systemd for one.
        (etc / "slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        users = {"root": 0, **USERS}.items()
        (etc / "passwd").write_text(
            "".join(f"{n}:x:{i}:{i}::{self.home}:/bin/sh\n" for n, i in users)
        )
        (etc / "group").write_text("".join(f"{name}:x:{gid}:\n" for name, gid in users))

    def _add_interface(self):
        """With only loopback, Slurm's name look-ups find no address at all."""

        def ip(words):
            subprocess.run(["ip", *words.split()], check=True)

        ip("link add slurm0 type veth peer name slurm1")
        self._cleanup.callback(ip, "link delete slurm0")
        for words in (
            "addr add 10.71.0.1/24 dev slurm0",
            "link set slurm0 up",
            "link set slurm1 up",
        ):
            ip(words)

    def _start(self):
        code = (Path(__file__).parents[2] / name for name in ("providers", "supervisor", "workers"))
        paths = (self.folder, sys.prefix, sys.base_prefix, *code, *sys.path)
        folders = {Path(path).resolve() for path in paths if path and os.path.isdir(path)}
        needed = sorted(folder for folder in folders if not _is_closed(folder))
        # The users must get at Python and our code, which may lie below a folder that is root's.
        closed = {next((p for p in reversed(n.parents) if _is_closed(p)), None) for n in needed}
        login_node = ["hostname localhost", "mount -t tmpfs -o mode=755 tmpfs /run"]
        for name in ("passwd", "group", "slurm"):
            login_node.append(_mount("--bind", self.folder / "etc" / name, f"/etc/{name}"))
        for number, folder in enumerate(sorted(closed - {None})):
            login_node += _covering(folder, Path(f"/run/cover-{number}"), needed)
        nodes = "\n".join([*_covering(Path("/tmp"), self._node_tmp, needed), DAEMONS])
        # When the first process of the inner namespaces is killed, so are all others there.
        inner = ["unshare", "--pid", "--kill-child", "unshare", "--mount-proc", "sh", "-ec", nodes]
        script = "\n".join([*login_node, f"exec {shlex.join(inner)}"])
        with (self.folder / "slurm.log").open("a") as log:
            self._holder = subprocess.Popen(
                # If the tests are killed, so is the cluster.
                ["setpriv", "--pdeathsig=KILL", "unshare", "--mount", "--uts", "sh", "-ec", script],
                env={"PATH": f"{PATH}:/usr/sbin", "SLURM_CONF": "/etc/slurm/slurm.conf"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._cleanup.callback(self._stop)
        for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"):
            entering = shlex.join(self._entering("trainer"))
            (self.bin / name).write_text(
                f'#!/bin/bash\n[ $EUID = 0 ] || exec /usr/bin/{name} "$@"\n'
                f'HOME={shlex.quote(str(self.home))} exec {entering} /usr/bin/{name} "$@"\n'
            )
            (self.bin / name).chmod(0o755)
        wait_for(self._is_ready, "both nodes to be idle")

    def _is_ready(self):
        log = (self.folder / "slurm.log").read_text()
        assert self._holder.poll() is None, "the namespaces have ended"
        assert "fatal:" not in log, "one of Slurm's daemons has ended"
        if "slurmctld version" not in log:
            return False  # the mounts may not be there yet
        states = self.run("sinfo", "-hN", "--partition=spot", "--format=%T", check=False)
        return states.split() == ["idle", "idle"]

    def _stop(self):
        with suppress(psutil.Error):
            for first in psutil.Process(self._holder.pid).children():
                first.kill()
                self._holder.wait(60)
        self._holder.kill()
        self._holder.wait()


def _covering(folder, cover, needed):
    """Commands that put `cover` in the place of `folder`, with only the needed paths of that."""
    commands = [shlex.join(["mkdir", "-p", str(cover)])]
    for path in needed:
        if folder in path.parents:
            target = cover / path.relative_to(folder)
            commands += [shlex.join(["mkdir", "-p", str(target)]), _mount("--bind", path, target)]
    return [*commands, _mount("--rbind", cover, folder)]


def _mount(*words):
    return shlex.join(["mount", "--no-mtab", *map(str, words)])


def _is_closed(folder):
    return not folder.stat().st_mode & 0o001


def _owner(path):
    with suppress(FileNotFoundError):
        return path.lstat().st_uid
    return None
