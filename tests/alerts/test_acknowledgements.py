import pytest

from supervisor.alerts import acknowledgements
from supervisor.alerts.pager import MAX_ACKNOWLEDGEMENT_TRIES
from supervisor.alerts.records import LEDGER_KEY, Acknowledgement, read_alerts
from supervisor.alerts.target import DeliveryError
from supervisor.api.caller import Caller
from tests.alerts import stand_ins
from tests.alerts.office import Chat, Office
from tests.alerts.parts import FakeTarget, target


@pytest.fixture
def pager():
    pager = FakeTarget()
    pager.takes_acknowledgements = True
    return pager


def page_and_acknowledge(office, job=None):
    office.fail(job := job or office.submit())
    office.run()
    given = Acknowledgement(by="ada", at=office.now)
    acknowledgements.store(office.bucket, office.alerts()[0].id, given)
    return job, given


def stages(target):
    return [stage for stage, _ in target.heard]


def test_it_shows_at_once_and_reaches_pagerduty_once_across_leaders_and_not_a_chat():
    with stand_ins.PagerDuty(lambda: office.now) as service:
        pagerduty = target(type="pagerduty", url=service.url, routing_key=stand_ins.ROUTING_KEY)
        office = Office(pagerduty, chat := Chat())
        job, given = page_and_acknowledge(office)
        assert office.alerts()[0].acknowledged == given
        for _ in range(3):
            office.new_leader()
            office.run()
        office.resume(job)
        office.run()
    assert [m["event_action"] for m in service.messages] == ["trigger", "acknowledge", "resolve"]
    assert len({message["dedup_key"] for message in service.messages}) == 1
    assert stages(chat) == ["firing", "resolved"]
    assert read_alerts(office.bucket)[0].acknowledged == given
    assert office.keys("alerts/acknowledged/") == []


def test_it_outlasts_an_old_leader_s_late_write(pager):
    office = Office(pager)
    _, given = page_and_acknowledge(office)
    before = office.bucket.get(LEDGER_KEY, 1 << 20)
    office.run()
    office.bucket.put(LEDGER_KEY, before)
    office.new_leader()
    office.run()
    assert read_alerts(office.bucket)[0].acknowledged == given


def test_the_next_failure_of_the_same_job_is_not_acknowledged(pager):
    office = Office(pager)
    job, _ = page_and_acknowledge(office)
    office.run()
    office.resume(job)
    office.run()
    office.fail(job)
    office.run()
    assert stages(pager) == ["firing", "acknowledged", "resolved", "firing"]
    assert not office.brief("job_failed").cleared


def test_a_pager_that_was_down_gets_the_page_before_its_acknowledgement(pager):
    office, pager.error = Office(pager), DeliveryError("HTTP 503")
    page_and_acknowledge(office)
    office.run()
    pager.error = None
    office.run(step_s=60)
    assert stages(pager) == ["firing", "acknowledged"]


def test_one_that_a_pager_keeps_refusing_is_given_up(pager):
    office = Office(pager)
    page_and_acknowledge(office)
    pager.error = DeliveryError("HTTP 403")
    office.run(20, step_s=60)
    assert len(pager.tries) == 1 + MAX_ACKNOWLEDGEMENT_TRIES
    assert office.brief("job_failed").alert["delivery"] == "sent"


def test_a_stopped_group_s_card_is_cleared_until_another_member_fails():
    office = Office()
    group = office.submit(array=3)
    page_and_acknowledge(office, f"{group}m0")
    assert office.brief("job_failed").cleared
    office.fail(f"{group}m1")
    office.run()
    assert not office.brief("job_failed").cleared
    page_and_acknowledge(office, f"{group}m2")
    assert office.brief("job_failed").cleared


def test_a_user_may_acknowledge_the_alert_of_their_own_group_only():
    office = Office()
    group = office.submit(array=2)
    office.change(f"{group}m0", owner="ada")
    office.fail(f"{group}m1", owner="ada")
    office.run()
    briefs = [office.brief("job_failed", caller=Caller(name, False)) for name in ("ada", "bob")]
    assert [brief.may_acknowledge for brief in briefs] == [True, False]


def test_junk_among_them_is_passed_over(pager):
    office = Office(pager)
    office.fail(office.submit())
    office.run()
    for name in ("junk", "a-b", f"{office.alerts()[0].id}-1", "a-²"):
        office.bucket.put(f"alerts/acknowledged/{name}", b"{")
    office.run()
    assert (office.alerts()[0].acknowledged, stages(pager)) == (None, ["firing"])
