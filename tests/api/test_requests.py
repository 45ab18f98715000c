"""Who is let in, what is refused at the door, and how lists are paged."""

import hashlib
import socket
import stat

import httpx
import pytest

from supervisor.api.gate import MAX_BODY_BYTES, OPEN_PATHS
from supervisor.files.archive import MAX_CHECKPOINT_BYTES
from supervisor.home import API_SOCKET
from tests.support.deployment import Deployment
from tests.support.stand_in_cloud import StandInCloud
from tests.support.stand_ins import stand_in_daemon
from tests.support.waiting import free_port, wait_for

TOKEN = "the-operators-token"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloud")
    with StandInCloud(folder, folder / "bucket") as cloud:
        yield cloud


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, cloud):
    port, folder = free_port(), tmp_path_factory.mktemp("daemon")
    with stand_in_daemon(folder, cloud, listen=f"127.0.0.1:{port}", token=TOKEN) as daemon:
        daemon.port = port
        yield daemon


@pytest.fixture
def remote(daemon):
    with httpx.Client(base_url=f"http://127.0.0.1:{daemon.port}", timeout=90) as client:
        yield client


def test_every_route_but_health_and_the_page_is_closed_without_the_token(daemon, remote):
    paths = daemon.get("/openapi.json")["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path not in OPEN_PATHS]
    assert len(routes) > 20
    for method, path in [*routes, ("get", "/openapi.json")]:
        reply = remote.request(method, path)
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer"), path
    assert [remote.get(path).status_code for path in OPEN_PATHS] == [200] * len(OPEN_PATHS)


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (f"Bearer {TOKEN}", 200),
        (f"bearer {TOKEN}", 200),
        (f"Bearer {TOKEN[:-1]}", 401),
        (f"Bearer {TOKEN.upper()}", 401),
        (f"Basic {TOKEN}", 401),
        (TOKEN, 401),
        ("Bearer", 401),
        ("Bearer tøken".encode(), 401),
    ],
)
def test_only_the_whole_token_opens_it(remote, header, status):
    assert remote.get("/v1/fleet", headers={"Authorization": header}).status_code == status


def test_a_wrong_token_is_told_from_a_missing_one(remote):
    assert "wrong" in remote.get("/v1/fleet", headers={"Authorization": "Bearer x"}).json()["error"]
    assert "wrong" not in remote.get("/v1/fleet").json()["error"]


def test_the_state_folder_and_its_sockets_belong_to_their_owner_alone(daemon):
    for name in (".", API_SOCKET, "redis", "redis/redis.sock"):
        assert stat.S_IMODE((daemon.home / name).stat().st_mode) & 0o077 == 0, name


@pytest.mark.parametrize(
    ("request_line", "header", "status"),
    [
        ("POST /v1/jobs", f"Content-Length: {MAX_BODY_BYTES + 1}", b"413"),
        (f"PUT /v1/archives/{'0' * 64}", f"Content-Length: {MAX_CHECKPOINT_BYTES + 1}", b"413"),
        ("POST /v1/jobs", "Transfer-Encoding: chunked", b"411"),
    ],
)
def test_a_body_over_the_limit_is_refused_before_any_of_it_is_sent(
    daemon, request_line, header, status
):
    with socket.create_connection(("127.0.0.1", daemon.port), timeout=60) as connection:
        head = f"{request_line} HTTP/1.1\r\nHost: d\r\nAuthorization: Bearer {TOKEN}\r\n{header}"
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert connection.recv(1024).split()[1] == status


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"job": {"run": "\\ud800"}}', b"9" * 5000],
    ids=["empty", "cut short", "a list", "not text", "deep", "half a character", "a huge number"],
)
def test_a_malformed_body_is_told_so(daemon, body):
    reply = daemon.api.post("/v1/jobs", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code in (400, 422)
    assert reply.json()["error"]


def test_an_upload_that_is_not_what_its_name_says_is_not_stored(daemon):
    sha256 = hashlib.sha256(b"whole").hexdigest()
    assert daemon.api.put(f"/v1/archives/{sha256}", content=b"who").status_code == 400

    body = {"job": {"run": "true", "workdir": "/code"}, "workdir_archive": sha256}
    assert "has not been uploaded" in daemon.api.post("/v1/jobs", json=body).json()["error"]


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/cost"])
def test_paging_gives_each_job_once_though_more_arrive_between_pages(daemon, path):
    daemon.submit(run="true", array=7)
    expected = [job["id"] for job in daemon.get(path, limit=1000)["items"]]

    seen, page = [], {"cursor": "", "more": True}
    while page["more"]:
        page = daemon.get(path, cursor=page["cursor"], limit=5)
        assert 0 < len(page["items"]) <= 5
        seen += [job["id"] for job in page["items"]]
        daemon.submit(run="true")

    assert seen == expected
    assert daemon.api.get(path, params={"limit": 1001}).status_code == 422
    assert daemon.api.get(path, params={"cursor": "anywhere"}).status_code == 422


def test_following_the_event_feed_misses_and_repeats_nothing(daemon, cloud):
    page = daemon.get("/v1/events", limit=1)
    job = daemon.submit(run="true")
    cloud.finishing.add(job)
    daemon.wait_ended(job)

    followed, page["more"] = [], True
    while page["more"]:
        page = daemon.get("/v1/events", cursor=page["cursor"], limit=3)
        followed += [event for event in page["items"] if event["job"] == job]
    assert followed == daemon.events(job)


def test_a_launch_with_no_answer_is_not_shown_as_billing(tmp_path):
    with StandInCloud(tmp_path, tmp_path / "bucket") as cloud:
        cloud.failing.add("launch")
        with stand_in_daemon(tmp_path / "daemon", cloud) as daemon:
            job = daemon.submit(run="true")
            status = daemon.wait_until(job, lambda s: s["machine_count"], "a machine was asked for")
            assert status["hourly_cost"] == daemon.get("/v1/fleet")["hourly_cost"] == 0
            cloud.failing.clear()
            assert daemon.wait_running(job)["hourly_cost"] == 0.9


def test_an_eviction_posted_twice_by_either_id_makes_one_replacement(daemon, cloud):
    job = daemon.submit(run="true")
    daemon.wait_running(job)
    machine = cloud.working()[job]

    for name in (machine.cloud_id, machine.instance):
        assert daemon.call("POST", "/v1/events", {"instance": name}) == {"job": job}
    assert daemon.call("POST", "/v1/events", {"instance": "i-of-another"}) == {"job": None}

    status = daemon.wait_running(job, attempt=2)
    assert [attempt["end"] for attempt in status["attempts"]] == ["evicted", None]
    assert len(cloud.launches[job]) == 2


@pytest.mark.system
def test_with_no_token_configured_tcp_needs_a_private_one_that_lasts(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    url = f"http://{address}/v1/jobs"
    with Deployment(tmp_path, listen=address) as daemon:
        file = daemon.home / "api.token"
        token = file.read_text()
        assert file.stat().st_mode & 0o777 == 0o600
        daemon.stop()
        daemon.start()
        assert httpx.get(url, timeout=90).status_code == 401
        assert httpx.get(url, headers={"Authorization": f"Bearer {token}"}, timeout=90).is_success
        assert token not in daemon.log()


@pytest.mark.system
def test_too_many_requests_are_refused_and_strangers_do_not_use_up_the_operators_share(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with (
        Deployment(tmp_path, listen=address, token=TOKEN, api_requests_per_second=1) as daemon,
        httpx.Client(base_url=f"http://{address}", timeout=90) as remote,
    ):

        def refusal(path, headers=None):
            replies = (remote.get(path, headers=headers) for _ in range(200))
            return next(reply for reply in replies if reply.status_code == 429)

        assert refusal("/v1/fleet", BEARER).headers["retry-after"] == "1"
        assert remote.get("/healthz").is_success
        wait_for(lambda: remote.get("/v1/fleet", headers=BEARER).is_success, "the next second")

        def operator_gets_through_while_strangers_are_refused():
            refusal("/")
            return daemon.api.get("/v1/fleet").is_success

        wait_for(operator_gets_through_while_strangers_are_refused, "the operator's share")
