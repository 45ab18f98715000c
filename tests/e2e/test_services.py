"""A service with a real daemon, real agents and a real gateway, on the local provider."""

import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.deployment import SUPERVISORCTL, Deployment, local_pools
from tests.support.waiting import free_port, wait_for

TOKEN = "the-token-of-this-deployment"
SERVER = """
import http.server, os, time

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if os.path.exists("unhealthy") else 200)
        self.end_headers()

    def do_POST(self):
        body = (os.environ["SAYS"] + os.environ.get("WORD", "")).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        # A reply that has begun cannot be sent elsewhere, so only draining saves it.
        self.wfile.write(body[:1])
        time.sleep(0.3)
        self.wfile.write(body[1:])

    def log_message(self, *_):
        pass

print("serving", os.environ["SAYS"], flush=True)
port = int(os.environ["SPOT_PORT"])
http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


def job(says="one", run='exec python3 -c "$SERVER"', policy=None, **service):
    service = {"ready": "/health", "availability": "1%", "wait": "2m", **service}
    envs = {"SERVER": SERVER, "SAYS": says}
    return {"name": "chat", "run": run, "envs": envs, "service": service, "policy": policy or {}}


def ask(endpoint):
    reply = httpx.post(endpoint, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=150)
    return reply.text if reply.is_success else reply.status_code


@contextmanager
def steady_load(endpoint, clients=4):
    """Counts each answer, and each error by its type."""
    answers, lock, stop = Counter(), threading.Lock(), threading.Event()

    def keep_asking():
        while not stop.is_set():
            try:
                answer = ask(endpoint)
            except httpx.HTTPError as error:
                answer = repr(error)
            with lock:
                answers[answer] += 1

    with ThreadPoolExecutor(clients) as pool:
        tasks = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
    for task in tasks:
        task.result()


def wait_settled(deployment, service, ready, version=1):
    def is_settled(status):
        counts = status["replicas_ready"], status["machine_count"], status["version"]
        return counts == (ready, ready, version)

    return deployment.wait_until(service, is_settled, f"{ready} of version {version}", 240)


def machines(deployment):
    return {machine.instance for machine in deployment.local_machines()}


@pytest.mark.system
def test_no_request_fails_through_a_rolling_update_and_a_killed_daemon(tmp_path):
    gateway = {"address": f"127.0.0.1:{free_port()}", "separate": True}
    with Deployment(tmp_path, gateway=gateway, token=TOKEN) as deployment:
        apart = subprocess.Popen([SUPERVISORCTL, "gateway"], env=deployment.env)
        try:
            service = deployment.submit(**job(replicas=2))
            endpoint = wait_settled(deployment, service, 2)["endpoint"]
            with steady_load(endpoint) as answers:
                deployment.call(
                    "POST", f"/v1/jobs/{service}/update", {"job": job("two", replicas=2)}
                )
                wait_for(lambda: answers["two"], "the first new replica", 120)
                assert deployment.status(service)["service"]["updating_to"] == 2
                deployment.kill()
                before = answers.total()
                wait_for(lambda: answers.total() > before + 40, "requests with no daemon")
                deployment.start()
                wait_settled(deployment, service, 2, version=2)
                assert [ask(endpoint) for _ in range(4)] == ["two"] * 4
            print(answers)
            assert set(answers) == {"one", "two"}
            assert len(machines(deployment)) == 2
        finally:
            apart.terminate()
            apart.wait()


@pytest.mark.system
def test_a_service_from_submit_to_rm(tmp_path):
    with Deployment(tmp_path, token=TOKEN, providers=local_pools(4, 4)) as deployment:
        file = job(unhealthy_after="1s") | {"secrets": ["WORD"]}
        service = deployment.submit({"WORD": "!"}, **file)
        endpoint = deployment.ctl_json("status", "chat")["endpoint"]
        assert ask(endpoint) == "one!", "the first request waits for the first replica"
        wait_settled(deployment, service, 1)
        assert f"Endpoint   {endpoint}" in deployment.ctl("status", "chat").stdout
        metrics = deployment.api.get("/metrics").text
        assert 'spot_service_replicas_ready{deployment="default",market="spot"} 1.0' in metrics

        def replace_by(deed):
            before = machines(deployment)
            deed()
            wait_for(lambda: machines(deployment).isdisjoint(before), "the old machine to go", 120)
            wait_settled(deployment, service, 1)

        with steady_load(endpoint, clients=2) as answers:
            replace_by(lambda: deployment.ctl("evict", "chat", "--notice", "5m"))
        assert set(answers) == {"one!"}
        replace_by(lambda: deployment.ctl("exec", "chat", "--", "touch", "unhealthy"))
        wait_for(lambda: deployment.ctl("logs", "chat").stdout == "serving one\n" * 3, "each log")

        before, broken = machines(deployment), job("two", run="echo no model; exit 3")
        deployment.call("POST", f"/v1/jobs/{service}/update", {"job": broken})
        deployment.wait_until(service, lambda s: s["alerts"] == ["update_failed"], "its page", 240)
        wait_settled(deployment, service, 1)
        assert (machines(deployment), ask(endpoint)) == (before, "one!")

        deployment.ctl("cancel", "chat")
        assert not machines(deployment)
        assert ask(endpoint) == 410
        deployment.ctl("resume", "chat", "--env", "SAYS=three")
        wait_settled(deployment, service, 1, version=3)
        assert ask(endpoint) == "three!"
        deployment.ctl("cancel", "chat")
        deployment.ctl("rm", "chat", "--yes")
        left = ("services/*", "service-versions/*/*", f"admissions/{service}/*", "jobs/*/task*")
        wait_for(lambda: not any(any(deployment.bucket.glob(p)) for p in left), "its data to go")


@pytest.mark.slow
def test_load_adds_a_replica_and_its_end_takes_it_away(tmp_path):
    with Deployment(tmp_path, token=TOKEN, timing={"return_after": "1s"}) as deployment:
        service = deployment.submit(**job(replicas={"min": 1, "max": 2, "in_flight": 1}))
        with steady_load(wait_settled(deployment, service, 1)["endpoint"]) as answers:
            wait_settled(deployment, service, 2)
        wait_settled(deployment, service, 1)
        assert set(answers) == {"one"}
