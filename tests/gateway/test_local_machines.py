"""A daemon with no `gateway` setting, whose local machines need none."""

import os
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from tests.support.deployment import SUPERVISORCTL, Deployment
from tests.support.visitors import Terminal
from tests.support.waiting import free_port, wait_for

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    address = f"127.0.0.1:{free_port()}"
    with Deployment(tmp_path_factory.mktemp("local"), listen=address) as deployment:
        deployment.url = f"http://{address}"
        yield deployment


def test_an_eviction_closes_a_shell_with_a_line_and_a_forward_follows_the_job(deployment):
    port, local = free_port(), free_port()
    server = f'echo $SPOT_ATTEMPT > index.html; exec "{sys.executable}" -m http.server {port}'
    job = deployment.submit(run=server)

    def served():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{local}").text

    deployment.wait_running(job)
    command = [SUPERVISORCTL, "forward", job, str(port), "--local", str(local)]
    with Terminal(command, deployment.env) as forward:
        for attempt, notice_s, line in (
            (1, 60, "the machine is being evicted, so this visit has ended"),
            (2, 0, "the machine was evicted or removed, so this visit has ended"),
        ):
            wait_for(lambda n=attempt: served() == f"{n}\n", lambda: forward.shown)
            with Terminal([SUPERVISORCTL, "ssh", job], deployment.env) as shell:
                shell.await_shell()
                deployment.evict(job, notice_s)
                shell.expect(line)
                assert shell.process.wait(90) == 255
        deployment.ctl("cancel", job)
        forward.expect(f"{job} has ended")
        assert forward.process.wait(90) == 0


def test_only_the_owner_or_an_admin_enters_the_nodes_of_a_failed_gang(deployment, tmp_path):
    def as_user(name):
        token = deployment.call("POST", "/v1/users", {"name": name})["token"]
        remote = {"SPOT_URL": deployment.url, "SPOT_TOKEN": token, "SPOT_HOME": str(tmp_path)}
        return deployment.env | remote

    ada, bob = as_user("ada"), as_user("bob")
    (tmp_path / "job.yaml").write_text(
        "name: gang\nnum_nodes: 2\npolicy: {max_failures: 0, keep_failed: 1h}\nrun: |\n"
        f"  echo core-$NODE_RANK > core; touch {tmp_path}/up-$NODE_RANK\n"
        f"  until [ -e {tmp_path}/up-$((1 - NODE_RANK)) ]; do sleep 0.1; done; exit 3\n"
    )
    deployment.ctl("submit", tmp_path / "job.yaml", env=ada)
    deployment.wait_until("gang", lambda status: status["state"] == "failed", "it failed")
    look = "--", "sh", "-c", "echo $NODE_RANK $(cat core)"

    assert deployment.ctl("exec", "gang", "--node", 1, *look, env=ada).stdout == "1 core-1\n"
    assert deployment.ctl("exec", "gang", *look).stdout == "0 core-0\n"
    (tmp_path / "entry").write_text(deployment.ctl("ssh-config", env=ada).stdout)
    stock = ["ssh", "-F", tmp_path / "entry", "node1.gang.spot", "cat core"]
    assert subprocess.check_output(stock, env=os.environ, timeout=120) == b"core-1\n"
    for env in (bob, bob | {"PATH": str(tmp_path)}):  # with no ssh, it tries the bucket
        assert (
            "belongs to ada" in deployment.ctl("exec", "gang", *look, env=env, check=False).stderr
        )
    assert "has 2 node(s)" in deployment.ctl("ssh", "gang", "--node", 2, check=False).stderr
    assert [event["message"] for event in deployment.events("gang", "visit")] == [
        "ada ran 'sh' on node 1",
        "admin ran 'sh' on node 0",
        "ada connected over SSH on node 1",
    ]

    deployment.ctl("cancel", "gang")
    deployment.wait_ended("gang", "failed")
    assert "has no machine" in deployment.ctl("exec", "gang", "--", "true", check=False).stderr
