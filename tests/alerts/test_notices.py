"""`policy.notify`: one message for each ending, whatever becomes of the leader."""

from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from supervisor.alerts import notifier
from supervisor.alerts.target import DeliveryError, DeliveryRejected
from supervisor.daemon.operations import changes
from tests.alerts import stand_ins
from tests.alerts.office import Chat, Office
from tests.alerts.parts import target
from tests.alerts.test_manual import payload_shown
from tests.support.webhook_receiver import WebhookReceiver
from workers.storage.bucket import BucketError

BOTH = {"notify": ["succeeded", "failed"]}
DAY = 86400


@pytest.fixture
def chat():
    return Chat()


@pytest.fixture
def office(chat):
    return Office(chat)


def test_only_the_endings_that_were_asked_for_are_told(office, chat):
    quiet = office.submit()
    failing, passing = (office.submit(policy={"notify": "failed"}) for _ in range(2))
    office.succeed(quiet)
    office.succeed(passing)
    office.fail(failing)
    office.run()
    assert chat.told == [(failing, "failed")]


def test_an_ending_is_told_once_by_any_number_of_leaders_and_again_after_a_resume(office, chat):
    job = office.submit(policy=BOTH)
    for _ in range(2):
        office.fail(job)
        for _ in range(3):
            office.run()
            office.empty_redis()
            office.new_leader()
        office.resume(job)
    assert chat.told == [(job, "failed")] * 2
    assert len({notice.message_id for notice in chat.notices}) == 2


def test_a_notice_is_forgotten_in_time_and_its_old_ending_is_not_told_again(office, chat):
    office.succeed(office.submit(policy=BOTH))
    office.run()
    office.run(6, step_s=DAY)
    assert office.keys(notifier.PREFIX) == []
    office.new_leader()
    office.run()
    assert len(chat.told) == 1


def test_an_ending_that_is_resumed_before_the_leader_looks_is_still_told_in_order(office, chat):
    job = office.submit(policy=BOTH)
    office.run()
    office.fail(job)
    changes.resume(office.daemon, office.target(job))
    office.succeed(job)
    office.run()
    assert chat.told == [(job, "failed"), (job, "succeeded")]


def test_a_group_is_told_of_once_when_its_last_member_ends(office, chat):
    group = office.submit(array=3, policy=BOTH)
    office.succeed(f"{group}m0")
    office.fail(f"{group}m1")
    office.run()
    assert chat.told == []
    office.succeed(f"{group}m2")
    office.run()
    assert (chat.told, chat.notices[0].members) == (
        [(group, "failed")],
        {"failed": 1, "succeeded": 2},
    )
    office.resume(f"{group}m1")
    office.succeed(f"{group}m1")
    office.run()
    assert chat.told[1:] == [(group, "succeeded")]


def test_a_crash_between_sending_and_storing_repeats_the_same_id(office, chat):
    office.succeed(office.submit(policy=BOTH))
    office.run(1)
    office.new_leader()
    office.run()
    first, repeat = chat.notices
    assert first == repeat


def test_a_target_that_was_down_is_told_by_the_next_leader_and_the_other_is_not_told_twice():
    up, down = Chat("up"), Chat("down")
    down.notice_error = DeliveryError("HTTP 503")
    office = Office(up, down)
    office.succeed(job := office.submit(policy=BOTH))
    office.run()
    down.notice_error = None
    office.now += 2 * DAY
    office.new_leader()
    office.run()
    assert up.told == down.told == [(job, "succeeded")]


def test_a_leader_that_returns_does_not_send_what_another_sent_meanwhile(office, chat):
    chat.notice_error = DeliveryError("HTTP 503")
    office.succeed(office.submit(policy=BOTH))
    office.run()
    first, duties = office.leader, office.duties
    first.step_down()
    chat.notice_error = None
    office.new_leader()
    office.run()
    office.duties = duties[::-1]
    office.run(step_s=60)
    assert len(chat.told) == 1


def test_a_target_that_is_added_later_gets_no_old_endings():
    office = Office()
    office.succeed(office.submit(policy=BOTH))
    office.run()
    office.targets = [chat := Chat()]
    office.new_leader()
    office.run()
    assert chat.told == []


@pytest.mark.parametrize("error", [DeliveryRejected("HTTP 400"), DeliveryError("HTTP 500")])
def test_a_receiver_that_chokes_on_notices_gets_its_pages_at_once(office, chat, error):
    chat.notice_error = error
    office.succeed(office.submit(policy=BOTH))
    office.run(20, step_s=10)
    office.fail(office.submit())
    office.run(1)
    assert [status for status, _ in chat.heard] == ["firing"]
    office.run(5, step_s=DAY)
    chat.notice_error = None
    office.run(3, step_s=60)
    assert chat.told == []


def test_nothing_is_lost_to_a_bucket_that_fails_for_a_while(office, chat):
    office.succeed(job := office.submit(policy=BOTH))

    def refuse(key, data):
        raise BucketError("no reply")  # though the write has landed

    office.bucket.on_write = refuse
    with pytest.raises(BucketError):
        office.run()
    office.bucket.on_write = lambda key, data: None
    office.run()
    assert chat.told == [(job, "succeeded")]


def test_junk_among_the_notices_stops_none(office, chat):
    office.bucket.put(f"{notifier.PREFIX}junk", b"{")
    office.succeed(job := office.submit(policy=BOTH))
    office.run()
    assert chat.told == [(job, "succeeded")]


def test_slack_s_one_message_a_second_goes_to_a_page_before_waiting_notices():
    with stand_ins.Slack(lambda: office.now) as slack:
        office = Office(target(type="slack", url=slack.url))
        for _ in range(4):
            office.succeed(office.submit(name="<!channel>", policy=BOTH))
        office.run(1)
        office.fail(office.submit())
        office.run(20, step_s=0.25)
    texts = [message["text"] for message in slack.messages]
    assert ["CRITICAL" in text for text in texts] == [False, True, False, False, False]
    assert len(slack.requests) == 5
    assert "&lt;!channel&gt;" in texts[0]


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"type": "webhook"}, True),
        ({"type": "slack", "severities": [], "notify": True}, True),
        ({"type": "webhook", "notify": False}, False),
        ({"type": "webhook", "severities": ["critical"]}, False),
        ({"type": "pagerduty", "routing_key": "key"}, False),
        ({"type": "alertmanager"}, False),
        ({"type": "apprise"}, False),
    ],
)
def test_nothing_that_may_be_a_pager_is_told(settings, told):
    with WebhookReceiver() as receiver:
        office = Office(target(url=receiver.url, **settings))
        office.succeed(office.submit(policy=BOTH))
        office.run()
    assert len(receiver.requests) == told


def test_a_webhook_gets_what_the_manual_shows_with_a_signature():
    with WebhookReceiver() as receiver:
        office = Office(target(type="webhook", url=receiver.url, secret="whsec_c2VjcmV0"))
        job = office.submit(name="finetune", labels={"team": "speech"}, policy=BOTH)
        office.succeed(job, billed=1.5, metrics={"loss": 0.25, "diverged": None})
        office.run()
    [request], [sent] = receiver.requests, receiver.messages
    shown = payload_shown("job.succeeded")
    assert (list(shown), list(shown["data"])) == (list(sent), list(sent["data"]))
    assert sent["type"] == "job.succeeded"
    expected = {"id": job, "name": "finetune", "owner": "admin", "cost": 1.5}
    assert sent["data"].items() >= (expected | {"labels": {"team": "speech"}}).items()
    assert sent["data"]["metrics"] == {"loss": 0.25, "diverged": None}
    signature = Webhook("whsec_c2VjcmV0").sign(
        request.headers["webhook-id"],
        datetime.fromtimestamp(int(request.headers["webhook-timestamp"]), UTC),
        request.body.decode(),
    )
    assert request.headers["webhook-signature"] == signature
