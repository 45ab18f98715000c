"""Tokens at the endpoint, and their revocation, with a real daemon and a gateway in or apart."""

import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from tests.support.deployment import SUPERVISORCTL, Deployment
from tests.support.serving import SERVER
from tests.support.visitors import Terminal
from tests.support.waiting import free_port, wait_for

pytestmark = pytest.mark.system


def status_with(token, url):
    return httpx.get(url, headers={"Authorization": f"Bearer {token}"}, timeout=150).status_code


@pytest.mark.parametrize("is_apart", [False, True], ids=["in the daemon", "apart"])
def test_tokens_work_and_end_at_once(tmp_path, is_apart):
    api, address = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    settings = {"gateway": {"address": address, "separate": True}} if is_apart else {}
    with Deployment(tmp_path, listen=api, **settings) as deployment, ExitStack() as stack:
        ada = deployment.call("POST", "/v1/users", {"name": "ada"})
        assert [address in warning for warning in ada["warnings"]] == [True] * is_apart
        if is_apart:
            gateway = subprocess.Popen([SUPERVISORCTL, "gateway"], env=deployment.env)
            stack.enter_context(gateway)
            stack.callback(gateway.terminate)
        as_ada = deployment.env | {"SPOT_URL": f"http://{api}", "SPOT_TOKEN": ada["token"]}
        (tmp_path / "chat.yaml").write_text(
            f"name: chat\nrun: exec {sys.executable} {SERVER}\n"
            "service: {ready: /health, availability: 1%, wait: 2m}\n"
        )
        deployment.ctl("submit", tmp_path / "chat.yaml", env=as_ada)
        status = wait_for(
            lambda: (status := deployment.status("chat"))["replicas_ready"] and status, "a replica"
        )
        url = status["endpoint"]

        own = deployment.ctl("tokens", "add", "chat", "website", env=as_ada).stdout.strip()
        daemons = (deployment.home / "api.token").read_text()
        assert [status_with(each, url) for each in (own, ada["token"], daemons)] == [200] * 3
        assert status_with(own, f"http://{api}/v1/jobs") == 401
        [listed] = deployment.ctl_json("tokens", "ls", "chat")
        assert (listed["name"], listed["created_by"]) == ("website", "ada")
        assert [user["name"] for user in deployment.get("/v1/users")] == ["ada"]

        with Terminal([SUPERVISORCTL, "ssh", "chat"], as_ada) as shell:
            shell.await_shell()
            assert deployment.call("DELETE", "/v1/users/ada")["warnings"] == []
            assert status_with(ada["token"], url) == 401
            shell.expect("this token of ada's was revoked")
            assert shell.process.wait(90) == 255

        deployment.kill()
        if is_apart:
            assert status_with(own, url) == 200
        deployment.start()
        assert deployment.status("chat")["endpoint"] == url
        assert status_with(own, url) == 200
        assert deployment.ctl_json("tokens", "rm", "chat", "website")["warnings"] == []
        assert status_with(own, url) == 401
