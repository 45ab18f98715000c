"""What the daemon tells those who watch it: /readyz, the dead man's ping and systemd."""

import signal
import socket
import sys
from contextlib import suppress

import pytest

from supervisor.home import socket_path
from tests.support.deployment import Deployment
from tests.support.waiting import free_port, wait_for
from tests.support.webhook_receiver import WebhookReceiver

HURRIED = """
from supervisor.cli.main import main
from supervisor.daemon import service
service.PING_EVERY_S = 0
service.PROBE_EVERY_S = 0.2
main(["serve"])
"""

# One turn of the janitor lasts while the file `work` exists. Its calls wait while `hang` exists.
WITH_A_LONG_DUTY = """
import time
from supervisor.cli.main import main
from supervisor.daemon import service
from supervisor.daemon.upkeep.janitor import Janitor
from supervisor.home import state_folder
service.HUNG_S = 3
work, hang, outlasted = (state_folder() / name for name in ("work", "hang", "outlasted"))

def item(began):
    time.sleep(0.05)
    if time.monotonic() - began > 2 * service.HUNG_S:
        outlasted.touch()
    while hang.exists():
        time.sleep(0.05)

def tick(janitor):
    began = time.monotonic()
    while work.exists():
        janitor._parts.map(item, [began] * 2)

Janitor.tick = tick
main(["serve"])
"""


@pytest.fixture
def systemd(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind(str(socket_path(tmp_path, "notify")))
        channel.settimeout(90)
        yield channel


def problems(daemon):
    reply = daemon.api.get("/readyz")
    assert reply.status_code == (503 if reply.json()["problems"] else 200)
    return " ".join(reply.json()["problems"])


@pytest.mark.parametrize(
    "outage",
    [
        "Redis is down",
        pytest.param("Redis stalls", marks=pytest.mark.system),
        pytest.param("bucket is gone", marks=pytest.mark.system),
    ],
)
@pytest.mark.system
def test_an_outage_fails_readyz_and_stops_the_ping_but_asks_for_no_restart(
    tmp_path, redis_server, systemd, outage
):
    def wait_for_watchdog(seconds):
        """It is fed once a second, as often as this daemon pings."""
        for _ in range(seconds):
            assert systemd.recv(100) == b"WATCHDOG=1"

    def skip_unread_messages():
        systemd.settimeout(0)
        with suppress(BlockingIOError):
            while True:
                heard.append(systemd.recv(100))
        systemd.settimeout(90)

    heard, aside = [], tmp_path / "aside"
    with WebhookReceiver() as dead_man:
        env = {"NOTIFY_SOCKET": systemd.getsockname()}
        daemon = Deployment(tmp_path / "d", env, redis=redis_server.url, dead_mans_url=dead_man.url)
        daemon.command = [sys.executable, "-c", HURRIED]
        begin, end = {
            "Redis is down": (redis_server.stop, redis_server.start),
            "Redis stalls": (
                lambda: redis_server.process.send_signal(signal.SIGSTOP),
                lambda: redis_server.process.send_signal(signal.SIGCONT),
            ),
            "bucket is gone": (
                lambda: daemon.bucket.rename(aside),
                lambda: aside.rename(daemon.bucket),
            ),
        }[outage]
        with daemon:
            wait_for(lambda: dead_man.requests, "the first ping")
            begin()
            skip_unread_messages()
            wait_for(lambda: outage.split()[0] in problems(daemon), "/readyz to name the cause")

            skip_unread_messages()
            wait_for_watchdog(2)
            pings = len(dead_man.requests)
            wait_for_watchdog(3)
            assert len(dead_man.requests) == pings
            assert daemon.api.get("/healthz").is_success
            assert daemon.api.post("/v1/jobs", json={"job": {"run": "true"}}).status_code == 503

            end()
            wait_for(lambda: not problems(daemon), "/readyz to recover")
            wait_for(lambda: len(dead_man.requests) > pings, "the ping to come back")
    assert heard.count(b"READY=1") == 1


def test_a_redis_that_answers_but_refuses_writes_fails_readyz_at_once(tmp_path, redis_server):
    refusals = [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        (f"REPLICAOF 127.0.0.1 {free_port()}", "REPLICAOF NO ONE"),
    ]
    with Deployment(tmp_path / "d", redis=redis_server.url) as daemon:
        for begin, end in refusals:
            redis_server.client.execute_command(*begin.split())
            assert "Redis refuses writes" in problems(daemon)
            redis_server.client.execute_command(*end.split())
            wait_for(lambda: not problems(daemon), "/readyz to recover")


def test_the_dead_mans_ping_goes_through_the_proxy(tmp_path, redis_server):
    url = f"http://127.0.0.1:{free_port()}/ping"
    with (
        WebhookReceiver("") as proxy,
        Deployment(
            tmp_path / "d", {"http_proxy": proxy.url}, redis=redis_server.url, dead_mans_url=url
        ),
    ):
        wait_for(lambda: proxy.requests, "the ping")
    assert proxy.requests[0].path == url


@pytest.mark.system
def test_a_call_that_hangs_fails_healthz_and_a_duty_that_is_only_long_does_not(tmp_path):
    def is_alive():
        return daemon.api.get("/healthz").is_success

    daemon = Deployment(tmp_path / "d")
    daemon.command = [sys.executable, "-c", WITH_A_LONG_DUTY]
    with daemon:
        (daemon.home / "work").touch()
        wait_for((daemon.home / "outlasted").exists, "one turn to outlast the limit")
        wait_for(is_alive, "/healthz to pass during that turn")

        (daemon.home / "hang").touch()
        wait_for(lambda: not is_alive(), "/healthz to fail")
        assert "stuck" in problems(daemon)

        (daemon.home / "hang").unlink()
        wait_for(is_alive, "/healthz to recover")
