"""A visitor enters the job's container, under a real podman."""

import subprocess

import pytest

from tests.agent.test_containers import podman  # noqa: F401
from tests.support.agents import Rig
from tests.support.visitors import PINNED, RunningGateway, Terminal
from tests.support.waiting import wait_for

pytestmark = pytest.mark.system

SETUP = "mkdir -p /opt/real; echo from-setup > /opt/real/file; ln -s /opt/real /opt/link"
RUN = 'echo "training $SPOT_ATTEMPT"; until [ -e crash-$SPOT_ATTEMPT ]; do sleep 0.1; done; exit 3'
ORPHAN = 'trap "touch signalled" TERM; touch listening; while :; do sleep 0.1; done'
LOOK = 'echo "$FROM_IMAGE $TOKEN $SPOT_ATTEMPT $PWD $(cat /opt/link/file)"; echo oops >&2; exit 4'


def test_a_visitor_enters_the_container_while_it_runs_and_after_a_crash(podman, tmp_path):  # noqa: F811
    with Rig(tmp_path) as rig, RunningGateway(tmp_path) as gateway:
        image = podman.build("localhost/job:1")
        rig.submit(RUN, setup=SETUP, container=image, secrets={"TOKEN": "hush-hush"})
        machine = rig.boot(env=podman.env, **PINNED)
        rig.assign(machine)
        rig.wait_log("training 1")
        gateway.invite(rig, machine)
        options = gateway.ssh_options(rig, machine)

        def look(attempt):
            done = gateway.ssh(rig, machine, LOOK)
            seen = f"yes hush-hush {attempt} {machine.workdir} from-setup\n"
            assert (done.stdout, done.stderr, done.returncode) == (seen, "oops\n", 4)

        look(1)
        batch = f"get /opt/link/file {tmp_path}/got\nput {tmp_path}/got /opt/link/copy\n"
        subprocess.run(["sftp", *options, "-b-", "machine"], input=batch.encode(), check=True)
        left = "cat /opt/real/copy; setsid sleep 7105 >/dev/null 2>&1 & sleep 0.2"
        assert gateway.ssh(rig, machine, left).stdout == "from-setup\n"
        tables = "busybox ps -o args | busybox grep -c '[s]leep 7105'"
        wait_for(lambda: gateway.ssh(rig, machine, tables).stdout == "0\n", "it to be killed")

        with Terminal(["ssh", *options, "machine"]) as terminal:
            terminal.await_shell()
            terminal.resize(132, 43)
            terminal.type("until busybox stty size | busybox grep 132; do sleep 0.1; done\n")
            terminal.expect("43 132")
            terminal.type("touch crash-1\n")
            terminal.expect("the job's container has stopped")
        assert machine.wait_exit().code == 3
        look(1)

        rig.assign(machine)
        rig.wait_log("training 2")
        look(2)
        assert not list((machine.root / "job/visits").iterdir()), "its variables were left on disk"

        # An orphan is adopted by the container's first process, and is still no part of the job.
        with Terminal(["ssh", *options, "machine"]) as terminal:
            terminal.type(f"(setsid trainer -c '{ORPHAN}' &)\n")
            wait_for((machine.workdir / "listening").exists, lambda: terminal.shown)
            rig.stop(stop_grace_s=3600)
            assert machine.wait_exit().kind == "interrupted"
        assert not (machine.workdir / "signalled").exists()
