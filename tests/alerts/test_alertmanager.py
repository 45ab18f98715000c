"""Against a real Alertmanager, which forwards what it hears to a receiver of ours."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest
import urllib3

from supervisor.alerts import acknowledgements
from supervisor.alerts.pager import Pager
from supervisor.alerts.records import Acknowledgement, read_alerts
from supervisor.alerts.targets import check_targets, send_test
from tests.alerts.parts import MemoryBucket, condition, target
from tests.faults import memory_bucket
from tests.support.waiting import free_port, wait_for
from tests.support.webhook_receiver import WebhookReceiver

pytestmark = pytest.mark.system


class Alertmanager:
    def __init__(self, folder, receiver):
        self.address = f"127.0.0.1:{free_port()}"
        self.target = target(type="alertmanager", url=f"http://{self.address}")
        self.folder = folder
        self.receiver = receiver
        config = {
            "route": {"receiver": "ours", "group_wait": "0s", "group_interval": "1s"},
            "receivers": [{"name": "ours", "webhook_configs": [{"url": receiver.url}]}],
        }
        (folder / "alertmanager.yml").write_text(json.dumps(config))

    @contextmanager
    def running(self):
        command = [
            shutil.which("alertmanager") or "prometheus-alertmanager",
            f"--config.file={self.folder}/alertmanager.yml",
            f"--storage.path={self.folder}",
            f"--web.listen-address={self.address}",
            "--cluster.listen-address=",
        ]
        with subprocess.Popen(command) as process:
            try:
                wait_for(lambda: check_targets([self.target])[0].ok, "Alertmanager to answer")
                yield
            finally:
                process.kill()

    def active(self):
        return urllib3.request("GET", f"http://{self.address}/api/v2/alerts").json()

    def forwarded(self, status):
        alerts = (alert for sent in self.receiver.messages for alert in sent["alerts"])
        return [alert for alert in alerts if alert["status"] == status]


@pytest.fixture
def server(tmp_path):
    with WebhookReceiver() as receiver:
        yield Alertmanager(tmp_path, receiver)


def test_an_alert_fires_survives_the_servers_restart_and_resolves(server):
    server.target.repeat_s = 0.2
    pager = Pager(MemoryBucket(), [server.target], "prod", time.time)
    drought = [condition(name="<b>{{ .x }}</b>", since=time.time(), answers={"pool": "empty"})]

    def paging_until(conditions, done, what):
        def step():
            pager.sync(conditions)
            pager.deliver("alertmanager")
            return done()

        return wait_for(step, what)

    with server.running():
        fired = paging_until(drought, lambda: server.forwarded("firing"), "the page")[0]
    assert fired["labels"] == {
        "alertname": "no_capacity",
        "severity": "critical",
        "service": "spot-supervisor",
        "deployment": "prod",
        "key": "drought",
    }
    assert "Jobs: <b>{{ .x }}</b> (job-1)" in fired["annotations"]["description"]

    server.receiver.messages.clear()
    with server.running():
        assert server.active() == []
        paging_until(drought, lambda: server.forwarded("firing"), "the repeat")
        paging_until([], lambda: server.forwarded("resolved"), "the resolve")
        assert server.active() == []


def test_a_test_alert_gets_through_and_a_wrong_path_fails_the_check(server):
    with server.running():
        wrong = target(type="alertmanager", url=f"http://{server.address}/elsewhere")
        assert check_targets([wrong])[0].detail == "HTTP 404: check the URL"
        assert server.active() == []
        assert send_test([server.target], "prod")[0].ok
        fired = wait_for(lambda: server.forwarded("firing"), "the test alert")
    assert fired[0]["labels"]["alertname"] == "test"


def test_an_acknowledgement_is_one_silence_that_ends_with_its_alert(server):
    server.target.repeat_s = 0.2
    bucket, drought = memory_bucket.MemoryBucket(time.time), [condition(since=time.time())]
    pager = Pager(bucket, [server.target], "prod", time.time)

    def silences():
        found = urllib3.request("GET", f"http://{server.address}/api/v2/silences").json()
        return [silence for silence in found if silence["status"]["state"] == "active"], len(found)

    def paging_until(conditions, done, what):
        def step():
            pager.sync(conditions)
            pager.collect_acknowledgements()
            pager.deliver("alertmanager")
            return done()

        return wait_for(step, what)

    with server.running():
        paging_until(drought, lambda: server.forwarded("firing"), "the page")
        given = Acknowledgement(by="ada", at=time.time())
        acknowledgements.store(bucket, read_alerts(bucket)[0].id, given)
        [first] = paging_until(drought, lambda: silences()[0], "the silence")
        assert first["createdBy"] == "ada"
        assert server.active()[0]["status"]["state"] == "suppressed"

        pager = Pager(bucket, [server.target], "prod", time.time)
        paging_until(drought, lambda: silences()[0][0]["endsAt"] > first["endsAt"], "its renewal")
        paging_until([], lambda: server.forwarded("resolved"), "the resolve")
        assert silences() == ([], 1)

        server.receiver.messages.clear()
        paging_until(drought, lambda: server.forwarded("firing"), "the next incident's page")
