import base64
import json
import threading
import time
from email.utils import formatdate

import pytest
from structlog.testing import capture_logs

from supervisor.alerts import endpoint
from supervisor.alerts.target import DeliveryError, DeliveryRejected
from supervisor.alerts.targets import check_targets, open_targets, send_test
from supervisor.files.config import load_config
from supervisor.files.errors import FileError
from tests.alerts.parts import FakeTarget, Leader, condition, message, settings, target
from tests.support.waiting import free_port, wait_for
from tests.support.webhook_receiver import WebhookReceiver

PAGE = message([condition()])


@pytest.fixture
def receiver():
    with WebhookReceiver("/secretpath") as receiver:
        yield receiver


def failure(url):
    with pytest.raises(DeliveryError) as caught:
        target(type="webhook", url=url).send(PAGE)
    return caught.value


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"url": "hooks.example.com/hush"}, "http:// or https://"),
        ({"url": "https://example.com:port/hush"}, "http:// or https://"),
        ({"url": "https://example.com/hush hush"}, "no spaces"),
        ({"secret": "whsec_hush!"}, "base64"),
        ({"secret": " "}, "is empty"),
        ({"severities": []}, "it would get nothing"),
        ({"secrte": "hush"}, "secrte"),
    ],
)
def test_bad_settings_are_explained_without_quoting_secrets(fields, complaint, tmp_path):
    entry = {"type": "webhook", "url": "https://example.com/hush", **fields}
    (tmp_path / "config.yaml").write_text(json.dumps({"alerts": [entry]}))
    with pytest.raises(FileError, match=complaint) as caught:
        load_config(None, tmp_path)
    assert "hush" not in str(caught.value)


def test_settings_show_no_secret():
    assert "hush" not in repr(settings(type="webhook", url="https://a.test/hush", secret="hush"))
    assert "hush" not in repr(settings(type="pagerduty", routing_key="hush"))


def test_every_target_has_a_name_of_its_own():
    plain = settings(type="slack", url="https://a.test")
    named = settings(type="webhook", url="https://a.test", name="slack-2")
    names = [opened.name for opened in open_targets([plain, plain, named])]
    assert names == ["slack", "slack-3", "slack-2"]
    with pytest.raises(ValueError, match="two alert targets are named slack-2"):
        open_targets([named, named])


@pytest.mark.parametrize("status", [400, 401, 403, 404, 408, 410, 413, 422, 429, 500, 503])
def test_only_a_refusal_of_the_message_itself_is_final(receiver, status):
    receiver.fail(status)
    assert isinstance(failure(receiver.url), DeliveryRejected) == (status in (400, 410, 413, 422))


def test_a_redirect_is_not_followed(receiver):
    with WebhookReceiver() as elsewhere:
        receiver.fail(307, {"Location": elsewhere.url})
        assert str(failure(receiver.url)) == "HTTP 307: redirects are not followed"
    assert elsewhere.requests == []


def test_retry_after_is_read_as_seconds_or_a_date_and_junk_is_ignored(receiver):
    def asked(value):
        receiver.fail(429, {"Retry-After": value})
        return failure(receiver.url).retry_after_s

    assert asked("17") == 17
    assert asked(formatdate(time.time() + 1000, usegmt=True)) == pytest.approx(1000, abs=100)
    assert asked("soon") == asked("nan") == asked("-5") == 0


def test_a_silent_target_times_out(receiver, monkeypatch):
    monkeypatch.setattr(endpoint, "TIMEOUT_S", 0.1)
    receiver.hang()
    assert str(failure(receiver.url)) == "no answer within 0.1 s"


def test_a_password_in_the_url_becomes_basic_authentication(receiver):
    target(type="webhook", url=receiver.url.replace("//", "//ops:p%40ss@") + "?a=b").send(PAGE)
    [request] = receiver.requests
    assert request.headers["authorization"] == f"Basic {base64.b64encode(b'ops:p@ss').decode()}"
    assert request.path == "/secretpath?a=b"


def test_the_environments_proxy_is_used_unless_excluded(receiver, monkeypatch):
    with WebhookReceiver("") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        target(type="webhook", url=receiver.url).send(PAGE)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        target(type="webhook", url=receiver.url).send(PAGE)
    assert [request.path for request in proxy.requests] == [receiver.url]
    assert len(receiver.requests) == 1


def test_no_url_reaches_the_record_or_the_log(receiver):
    receiver.fail(404, body=b"Cannot POST /secretpath")
    urls = [receiver.url, f"http://127.0.0.1:{free_port()}/secretpath"]
    leader = Leader(*open_targets([settings(type="webhook", url=url) for url in urls]))
    with capture_logs() as logs:
        leader.run([condition()], 6)
    for text in (str(leader.bucket.objects), str(logs)):
        assert "HTTP 404: check the URL" in text
        assert "cannot connect" in text
        assert "secretpath" not in text


def test_a_hanging_target_holds_up_neither_the_others_nor_sync():
    stuck, healthy, release = FakeTarget("stuck"), FakeTarget("healthy"), threading.Event()
    stuck.send = lambda message: (stuck.messages.append(message), release.wait())
    pager = Leader(stuck, healthy).pager
    pager.sync([condition()])
    thread = threading.Thread(target=pager.deliver, args=["stuck"], daemon=True)
    thread.start()
    wait_for(lambda: stuck.messages, "the first target to hang")
    pager.sync([])
    pager.deliver("healthy")
    assert [status for status, _ in healthy.heard] == ["firing", "resolved"]
    release.set()
    thread.join()
    assert stuck.heard == healthy.heard


def test_a_hanging_bucket_holds_up_a_page_only_briefly():
    pagerduty, writing, release = FakeTarget(), threading.Event(), threading.Event()
    leader = Leader(pagerduty)
    leader.bucket.put = lambda *_: (writing.set(), release.wait())
    thread = threading.Thread(target=leader.pager.sync, args=[[condition()]], daemon=True)
    thread.start()
    writing.wait()
    leader.now += 10
    leader.pager.deliver("fake")
    assert pagerduty.heard == [("firing", "drought")]
    release.set()
    thread.join()


def test_a_test_fires_and_resolves_and_a_check_sends_nothing(receiver):
    dead_url = f"http://127.0.0.1:{free_port()}"
    targets = open_targets([settings(type="webhook", url=u) for u in (dead_url, receiver.url)])
    dead, alive = check_targets(targets)
    assert (dead.ok, dead.detail, alive.ok) == (False, "cannot connect", True)
    assert "alerts test" in dead.fix
    assert receiver.requests == []
    assert send_test(targets, "prod") == [
        ("webhook", False, "cannot connect"),
        ("webhook-2", True, "fired and resolved"),
    ]
    assert [(m["type"], m["data"]["kind"]) for m in receiver.messages] == [
        ("alert.firing", "test"),
        ("alert.resolved", "test"),
    ]
