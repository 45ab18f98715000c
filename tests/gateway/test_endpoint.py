"""What a service's endpoint does with HTTP. Two real replicas, which no test here harms."""

import gzip
import hashlib
import http.client
import json
import random
import time

import pytest

from supervisor.gateway import endpoint, relay
from tests.support.serving import SERVICE, TOKEN, Service, error_of
from tests.support.waiting import wait_for
from workers.storage.services import routing_key

pytestmark = pytest.mark.system

AUTHORIZED = f"Host: here\r\nAuthorization: Bearer {TOKEN}\r\n"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as service:
        service.serve(2)
        yield service


@pytest.fixture
def service(shared):
    shared.route(replicas=2, retry=True, api=None, wait_s=30, ended=False)
    wait_for(lambda: not any(each.requests for each in shared.seen().values()), "quiet")
    return shared


def raw_reply(service, reply, **options):
    return service.ask("raw", "POST", reply, **options)


def test_the_path_query_and_body_arrive_untouched(service):
    target, body = "a%2Fb//c/../%7Ed;e?x=%20+1&x=%26&&y", random.Random(0).randbytes(3 << 20)
    seen = json.load(service.ask(target, "PUT", body))
    assert (seen["method"], seen["target"]) == ("PUT", f"/{target}")
    assert seen["sha256"] == hashlib.sha256(body).hexdigest()


@pytest.mark.parametrize(("rest", "target"), [("", "/"), ("/", "/"), ("?a=1", "/?a=1")])
def test_the_endpoint_itself_is_the_servers_root(service, rest, target):
    line = service.connect(f"GET /services/{SERVICE}{rest} HTTP/1.0\r\n{AUTHORIZED}\r\n".encode())
    assert f'"target": "{target}"'.encode() in line.makefile("rb").read()


def test_a_chunked_and_compressed_body_stays_compressed(service):
    body = gzip.compress(b"text" * 1000)
    headers = {"Content-Encoding": "gzip"}
    seen = json.load(service.ask("echo", "POST", iter([body[:9], body[9:]]), headers))
    assert seen["sha256"] == hashlib.sha256(body).hexdigest()
    assert ["Content-Length", str(len(body))] in seen["headers"]
    assert "Transfer-Encoding" not in dict(seen["headers"])


def test_no_token_and_no_header_of_the_connection_is_passed_on(service):
    sent = {
        "api-key": TOKEN,
        "Proxy-Authorization": "Basic abc",
        "Connection": "keep-alive, X-Private",
        "X-Private": "1",
        "Upgrade": "h2c",
        "TE": "trailers",
        "X-Forwarded-For": "10.0.0.1",
        "X-Mine": "kept",
    }
    headers = dict(json.load(service.ask(headers=sent))["headers"])
    assert headers.pop("Host") != f"127.0.0.1:{service.port}"
    assert headers == {
        "Connection": "close",
        "Accept-Encoding": "identity",
        "X-Mine": "kept",
        "X-Forwarded-For": "10.0.0.1, 127.0.0.1",
        "X-Forwarded-Host": f"127.0.0.1:{service.port}",
        "X-Forwarded-Prefix": f"/services/{SERVICE}",
    }


def test_a_reply_keeps_its_status_and_repeated_headers(service):
    reply = raw_reply(
        service,
        b"HTTP/1.1 103 Hint\r\nLink: x\r\n\r\n"
        b"HTTP/1.1 503 Busy\r\nSet-Cookie: a\r\nSet-Cookie: b\r\n"
        b"Keep-Alive: 5\r\nLocation: http://127.0.0.1:{port}/docs/\r\nContent-Length: 2\r\n\r\nno",
    )
    assert (reply.status, reply.read()) == (503, b"no")
    assert reply.headers.get_all("Set-Cookie") == ["a", "b"]
    assert reply.headers["Location"] == f"/services/{SERVICE}/docs/"
    assert not {"Keep-Alive", "Link"} & set(reply.headers)


def test_one_connection_carries_replies_with_and_without_a_body(service):
    connection = service.send(method="HEAD")
    reply = connection.getresponse()
    assert (int(reply.headers["Content-Length"]) > 0, reply.read()) == (True, b"")
    line = connection.sock
    for raw, body in (b"HTTP/1.1 204 None\r\n\r\n", b""), (b"HTTP/1.0 200 OK\r\n\r\nall", b"all"):
        connection.request(
            "POST", f"/services/{SERVICE}/raw", raw, {"Authorization": f"Bearer {TOKEN}"}
        )
        assert connection.getresponse().read() == body
    assert connection.sock is line


def test_a_client_that_expects_100_gets_it_only_with_a_token(service):
    head = f"POST /services/{SERVICE}/ HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n"
    assert b" 401 " in service.connect(f"{head}Host: here\r\n\r\n".encode()).recv(20)
    line = service.connect(f"{head}{AUTHORIZED}\r\n".encode())
    assert line.recv(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
    line.sendall(b"x")
    assert b" 200 " in line.recv(20)


def test_tokens_open_what_they_should_until_they_are_revoked(service):
    service.give_token("users")
    service.give_token("own", service=SERVICE)
    service.give_token("others", service="s2")
    statuses = {token: service.ask(token=token).status for token in ("users", "own", "others", "x")}
    assert statuses == {"users": 200, "own": 200, "others": 401, "x": 401}
    assert service.ask(token=None).headers["WWW-Authenticate"] == "Bearer"
    assert error_of(service.ask(token="own", to="s3")) == (401, "unauthorized")
    assert error_of(service.ask(token="users", to="s3")) == (404, "not_found")
    service.give_token("own", service=SERVICE, removed_at=1)
    assert error_of(service.ask(token="own")) == (401, "unauthorized")


def test_a_record_that_is_forged_old_or_anothers_changes_nothing(service):
    key = routing_key(SERVICE)
    old = service.bucket.get(key, 10_000)
    service.route(ended=True)
    service.bucket.put(routing_key("s4"), old)
    assert error_of(service.ask(to="s4")) == (503, "no_bucket")
    for copy in (old, b"nonsense"):
        service.bucket.put(key, copy)
        service.running.call(_reread(service))
        assert error_of(service.ask()) == (410, "ended")


async def _reread(service):
    await service.directory.look_up(SERVICE)


def test_another_services_request_never_reaches_these_replicas(service):
    service.route("s", wait_s=0.2)  # with which their ids begin too
    reply = service.ask(to="s")
    assert (*error_of(reply), reply.headers["Retry-After"]) == (503, "no_replica", "1")


def test_the_queue_is_bounded(service, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_WAITING", 1)
    service.route("s5")
    waiter = service.send(to="s5")
    wait_for(lambda: service.directory.services["s5"].waiting, "the first to wait")
    assert error_of(service.ask(to="s5")) == (503, "overloaded")
    waiter.close()
    wait_for(lambda: not service.directory.services["s5"].waiting, "it to leave the queue")


def test_a_request_stops_waiting_when_its_service_ends(service):
    service.route("s6")
    waiter = service.send(to="s6")
    wait_for(lambda: service.directory.services["s6"].waiting, "it to wait")
    service.route("s6", ended=True)
    assert error_of(waiter.getresponse()) == (410, "ended")


def test_a_stream_is_not_buffered_and_the_next_requests_avoid_its_replica(service):
    reply = service.ask("hold?until=a&first=one")
    assert reply.read(3) == b"one"
    busy = service.holder("a")
    assert service.answerers() == set(service.machines) - {busy.rig.job}
    busy.wait_report(lambda report: (report.in_flight or 0) > 0.1)
    (busy.workdir / "a").touch()
    assert reply.read() == b"rest"
    assert service.answerers() == set(service.machines)


def test_a_client_that_leaves_cancels_its_request(service):
    connection = service.send("hold?until=b")
    machine = service.holder("b")
    connection.close()
    wait_for((machine.workdir / "b.cancelled").exists, "the server to notice")


def test_a_slow_client_holds_the_server_back(service):
    blocks = 1024
    reply = service.ask(f"flood?blocks={blocks}")
    count, sizes = service.machines[reply.headers["X-Replica"]].workdir / "flooded", []

    def has_stopped():
        sizes.append(count.stat().st_size)
        time.sleep(0.1)
        return len(sizes) > 5 and sizes[-1] == sizes[-5]

    wait_for(has_stopped, "the server to be held back")
    assert sizes[-1] < blocks / 2  # the kernel's buffers, mostly
    assert len(reply.read()) == blocks * 65536


@pytest.mark.parametrize(("retry", "tries"), [(True, relay.MAX_TRIES), (False, 1)])
def test_a_request_that_every_replica_drops_is_sent_only_so_often(service, retry, tries):
    service.route(retry=retry)
    assert error_of(service.ask(f"drop?count={retry}", "POST")) == (502, "replica_failed")
    counts = [machine.workdir / str(retry) for machine in service.machines.values()]
    sizes = [count.stat().st_size for count in counts if count.exists()]
    assert (sum(sizes), len(sizes)) == (tries, min(tries, 2))


@pytest.mark.parametrize(
    "framing", [b"Content-Length: 9\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n9\r\n"]
)
def test_a_reply_that_is_cut_off_never_looks_whole(service, framing):
    cut = b"HTTP/1.1 200 OK\r\n" + framing + b"half"
    with pytest.raises(http.client.IncompleteRead):
        raw_reply(service, cut).read()
    head = (
        f"POST /services/{SERVICE}/raw HTTP/1.0\r\n{AUTHORIZED}Content-Length: {len(cut)}\r\n\r\n"
    )
    with pytest.raises(ConnectionResetError):
        service.connect(head.encode() + cut).makefile("rb").read()


def test_a_reply_with_no_length_is_whole_only_if_its_server_closes_in_order(service):
    reply = service.ask("reset?until=f")
    assert reply.read(4) == b"half"
    (service.machines[reply.headers["X-Replica"]].workdir / "f").touch()
    with pytest.raises(http.client.IncompleteRead):
        reply.read()
    body = b"x" * (8 << 20)  # enough to hold the server back, so that its end waits in line
    assert raw_reply(service, b"HTTP/1.0 200 OK\r\n\r\n" + body).read() == body


@pytest.mark.parametrize(
    "reply",
    [b"SSH-2.0\r\n", b"HTTP/1.1 101 Switch\r\n\r\n", b"HTTP/1.1 200 OK\r\nX: " + b"y" * 200_000],
    ids=["not HTTP", "switch", "endless head"],
)
def test_a_reply_that_is_not_one_is_a_502(service, reply):
    assert error_of(raw_reply(service, reply)) == (502, "replica_failed")


def test_a_request_on_which_nothing_moves_ends(service, monkeypatch):
    monkeypatch.setattr(relay, "STILL_LIMIT_S", 0.3)
    assert error_of(service.ask("hold?until=c")) == (504, "timed_out")


def test_sizes_are_limited(service, monkeypatch):
    claim = {"Content-Length": str(endpoint.MAX_BODY_BYTES + 1)}
    assert error_of(service.ask("echo", "POST", headers=claim)) == (413, "too_large")
    assert service.ask(headers={"X-Long": "x" * 9000}).status == 400
    monkeypatch.setattr(endpoint, "MAX_BODY_BYTES", 1000)
    assert error_of(service.ask("echo", "POST", iter([b"x" * 600] * 2))) == (413, "too_large")
    monkeypatch.setattr(endpoint, "MAX_HELD_BYTES", 1000)
    held = service.send("hold?until=d", "POST", b"x" * 600)
    machine = service.holder("d")
    assert error_of(service.ask("echo", "POST", b"x" * 600)) == (503, "overloaded")
    (machine.workdir / "d").touch()
    assert held.getresponse().read() == b"rest"
    assert service.ask("echo", "POST", b"x" * 1000).status == 200


def test_idle_strangers_keep_nobody_out_and_cut_no_stream(service, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_STRANGERS", 2)
    stream = service.ask("hold?until=e&first=one")
    for _ in range(5):
        service.connect(b"GET /healthz HTTP/1.1\r\nHost: here\r\n\r\nGET /").recv(1)
    assert service.ask().status == 200
    (service.holder("e").workdir / "e").touch()
    assert stream.read() == b"onerest"


def completion(service, **fields):
    asked = {"prompt": "0", "max_tokens": 10, "stream": True} | fields
    lines = service.ask("v1/completions", "POST", json.dumps(asked)).read().decode().splitlines()
    events = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    chunks = [json.loads(event) for event in events if event != "[DONE]"]
    text = "".join(choice["text"] for chunk in chunks for choice in chunk.get("choices", []))
    return text, chunks[-1].get("error")


def test_a_generation_continues_for_as_long_as_it_gets_on(service):
    service.route(api="openai")
    assert completion(service, after=2) == (" 1 2 3 4 5 6 7 8 9 10", None)
    service.route(retry=False)
    text, error = completion(service, after=2)
    assert text == " 1 2"
    assert "service.retry" in error["message"]


def test_metrics_need_an_api_token_and_count_outcomes(service):
    service.give_token("scoped", service=SERVICE)

    def scrape(token):
        head = f"GET /metrics HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n"
        return service.connect(head.encode()).makefile().read()

    service.ask().read()
    service.ask(to="invented").read()
    assert " 401 " in scrape("scoped")
    text = scrape(TOKEN)
    assert f'spot_gateway_replicas{{service="{SERVICE}",state="ready"}} 2.0' in text
    assert f'spot_gateway_requests_total{{outcome="answered",service="{SERVICE}"}}' in text
    assert "invented" not in text
