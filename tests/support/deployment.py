"""A real daemon process in a state folder of its own, driven as a user would drive it."""

import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import httpx
import yaml

from providers.base import ProviderError
from providers.registry import open_provider
from supervisor.files.archive import pack_workdir
from supervisor.files.config import load_config
from supervisor.files.job import load_job
from supervisor.home import API_SOCKET, socket_path
from tests.support.waiting import wait_for

SUPERVISORCTL = str(Path(sys.executable).with_name("supervisorctl"))
COUNTER = Path(__file__).with_name("counter.sh").read_text()
ENDED = ("succeeded", "failed", "cancelled")
POOL_A, POOL_B = "local/a/small", "local/b/small"


def local_pools(*capacities, notice="60s", **settings):
    """Pools a, b, ... in rising price."""
    pools = [
        {"zone": zone, "instance_type": "small", "capacity": capacity, "spot_price": price}
        for zone, capacity, price in zip("abcd", capacities, (0.9, 1.0, 1.1, 1.2), strict=False)
    ]
    return {"local": {"notice": notice, "pools": pools, **settings}}


class Deployment:
    """A context manager. Keyword arguments are keys of config.yaml; `timing` is merged."""

    def __init__(self, folder, env=None, **config):
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir(parents=True)
        self.bucket = Path(config.get("bucket", self.home / "bucket"))
        self.env = {**os.environ, "SPOT_HOME": str(self.home), **(env or {})}
        self.command = [SUPERVISORCTL, "serve"]
        self.process = None
        timing = {"heartbeat": "1s", "retry_max": "1s", **config.pop("timing", {})}
        config = {"providers": local_pools(8, 8), "workers": 4, "timing": timing, **config}
        (self.home / "config.yaml").write_text(yaml.safe_dump(config))
        transport = httpx.HTTPTransport(uds=str(socket_path(self.home, API_SOCKET)))
        self.api = httpx.Client(transport=transport, base_url="http://daemon", timeout=90)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, failure, *_):
        self.close()
        if failure:
            print(self.log()[-20_000:])

    def start(self):
        with (self.folder / "daemon.log").open("a") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stdout=log, stderr=log)
        wait_for(self.is_ready, "the daemon to be ready")

    def is_ready(self):
        assert self.process.poll() is None, f"the daemon exited:\n{self.log()}"
        with suppress(httpx.TransportError):
            return self.api.get("/readyz").is_success
        return False

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        """Stops the daemon, and the local machines that would otherwise outlive it."""
        if self.process:
            self.stop()
        self.api.close()
        for machine in self.local_machines():
            with suppress(ProviderError):
                self.local().terminate(machine.pool, machine.instance, abrupt=True)

    def log(self):
        return (self.folder / "daemon.log").read_text()

    def local(self):
        """The local provider itself, to act and look behind the daemon's back."""
        config = load_config(None, self.home)
        settings = config.providers.local
        return settings and open_provider("local", settings, config.name)

    def local_machines(self, gone=False):
        local = self.local()
        found = [m for region in local.regions() for m in local.machines(region)] if local else []
        return [machine for machine in found if gone or machine.state != "gone"]

    def ctl(self, *words, check=True, **options):
        """Runs supervisorctl, and returns the CompletedProcess."""
        options = {"env": self.env, "capture_output": True, "text": True, "timeout": 200, **options}
        done = subprocess.run([SUPERVISORCTL, *map(str, words)], **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def ctl_json(self, *words):
        return json.loads(self.ctl(*words, "--json").stdout)

    def call(self, method, path, body=None, **params):
        reply = self.api.request(method, path, json=body, params=params)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def get(self, path, **params):
        return self.call("GET", path, **params)

    def submit(self, secret_values=None, **job):
        """Keyword arguments are keys of a job file. Returns the id."""
        body = {"job": job, "secrets": secret_values or {}}
        if job.get("workdir"):
            archive = self.folder / "workdir.tar.gz"
            pack_workdir(job["workdir"], archive)
            sha256 = body["workdir_archive"] = hashlib.sha256(archive.read_bytes()).hexdigest()
            self.api.put(f"/v1/archives/{sha256}", content=archive.read_bytes()).raise_for_status()
        return self.call("POST", "/v1/jobs", body)["id"]

    def submit_file(self, path, **envs):
        return self.submit(**load_job(path, envs).model_dump(mode="json"))

    def submit_counter(self, **job):
        """A job that counts and checkpoints until `finish` is called; see counter.sh."""
        envs = {"FINISH": str(self.folder / "finish"), **job.pop("envs", {})}
        return self.submit(run=COUNTER, envs=envs, **job)

    def finish(self):
        (self.folder / "finish").touch()

    def status(self, job):
        return self.get(f"/v1/jobs/{job}")

    def events(self, job, kind=None):
        events = self.get(f"/v1/jobs/{job}/events")["items"]
        return [event for event in events if kind in (None, event["kind"])]

    def logs(self, job):
        return "".join(part["text"] for part in self.get(f"/v1/jobs/{job}/logs")["items"])

    def outputs(self, job):
        """The text of each file of the job's OUTPUT_DIR."""
        reply = self.api.get(f"/v1/jobs/{job}/output").raise_for_status()
        with tarfile.open(fileobj=io.BytesIO(reply.content)) as archive:
            return {m.name: archive.extractfile(m).read().decode() for m in archive if m.isfile()}

    def evict(self, job, notice_s=None, node=0):
        self.call("POST", f"/v1/jobs/{job}/evict", {"notice_s": notice_s, "node": node})

    def set_capacity(self, pool, capacity):
        self.call("PUT", "/v1/pools/capacity", {"pool": pool, "capacity": capacity})

    def wait_until(self, job, holds, what, timeout_s=120):
        """Returns the status for which `holds` does. Fails at once if the job ends first."""

        def check():
            status = self.status(job)
            if holds(status):
                return status
            over = status["state"] in ENDED and not status["machine_count"]
            assert not over, f"it ended before {what}: {status}"
            return None

        return wait_for(check, lambda: f"{what}: {self.status(job)}", timeout_s)

    def wait_running(self, job, attempt=1):
        def running(status):
            return status["state"] == "running" and status["attempts"][-1]["number"] >= attempt

        return self.wait_until(job, running, f"attempt {attempt} ran")

    def wait_checkpoint(self, job, attempt=1):
        def committed(status):
            return status["checkpoint"] and status["checkpoint"]["attempt"] >= attempt

        return self.wait_until(job, committed, f"attempt {attempt} committed a checkpoint")

    def wait_logged(self, job, text, times=1):
        """Logs reach the bucket later than reports, and a machine that dies loses the rest."""
        wait_for(
            lambda: self.logs(job).count(text) >= times, lambda: f"{text!r} in: {self.logs(job)}"
        )

    def wait_ended(self, job, state="succeeded", timeout_s=120):
        """Until it is in that state, with no machine left."""

        def ended(status):
            return status["state"] == state and not status["machine_count"]

        return self.wait_until(job, ended, f"it was {state}", timeout_s)
