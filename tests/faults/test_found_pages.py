"""Pages that the simulation found left open after a change of leader, each set up directly."""

import pytest
from msgspec.structs import replace

from supervisor.alerts.pager import REREAD_EVERY_S, Pager
from supervisor.alerts.records import LEDGER_KEY, Delivery, read_alerts, write_alerts
from supervisor.alerts.target import DeliveryError
from supervisor.daemon import leader as daemons
from tests.alerts.parts import FakeTarget, Leader, condition
from tests.support.stepped_daemon import SteppedDaemon

PAGED_AND_RESOLVED = [("firing", "drought"), ("resolved", "drought")]


def owed_its_resolve(alert):
    """An earlier incident with the same key, as a deposed leader hands it over."""
    return replace(
        alert,
        id="earlier",
        opened_at=alert.opened_at - 20,
        resolved_at=alert.opened_at - 10,
        deliveries={"fake": Delivery(firing="sent")},
    )


def deposed_after_paging_from_memory(target):
    old = Leader(target)
    old.bucket.down = True
    old.run([condition()], for_s=20)
    old.pager.step_down()
    old.bucket.down = False
    return old


def test_a_page_sent_from_memory_is_resolved_by_the_next_leader():
    target = FakeTarget()
    old = deposed_after_paging_from_memory(target)
    new = Leader(target, bucket=old.bucket, now=old.now)
    old.pager.hand_over()
    new.run([], for_s=REREAD_EVERY_S + 5)
    assert target.heard == PAGED_AND_RESOLVED


def test_a_late_write_of_the_ledger_does_not_lose_an_open_page():
    target = FakeTarget()
    leader = Leader(target)
    leader.run([condition()], for_s=5)
    leader.bucket.objects[LEDGER_KEY] = b'{"alerts": []}'
    leader.run([condition()], for_s=REREAD_EVERY_S + 5)
    leader.restart()
    leader.run([], for_s=5)
    assert target.heard == PAGED_AND_RESOLVED


@pytest.mark.parametrize("restarts", [True, False])
@pytest.mark.parametrize("leads_again", [True, False])
def test_nor_does_one_that_lands_just_before_a_change_of_leader(tmp_path, leads_again, restarts):
    target, spool = FakeTarget(), tmp_path / "spool.json"
    old = Leader(target, spool=spool)
    old.run([condition()], for_s=5)
    old.bucket.objects[LEDGER_KEY] = b'{"alerts": []}'
    if restarts:
        old.pager = Pager(old.bucket, [target], "prod", lambda: old.now, spool)
    old.pager.step_down()
    (old.pager.reload if leads_again else old.pager.hand_over)()
    (old if leads_again else Leader(target, bucket=old.bucket, now=old.now)).run([], for_s=5)
    assert target.heard == PAGED_AND_RESOLVED


def test_a_page_whose_reply_was_lost_is_resolved_by_the_next_leader():
    target = FakeTarget()
    old = Leader(target)
    old.bucket.down, target.error = True, DeliveryError("no reply")
    old.run([condition()], for_s=20)
    assert target.tries
    old.pager.step_down()
    old.bucket.down, target.error = False, None
    old.pager.hand_over()
    Leader(target, bucket=old.bucket, now=old.now).run([], for_s=5)
    assert target.heard == PAGED_AND_RESOLVED


def test_an_old_incident_that_is_handed_over_late_does_not_end_a_newer_one():
    target = FakeTarget()
    old = Leader(target)
    old.bucket.down = True
    old.run([condition()], for_s=20)
    old.run([], for_s=20)
    old.pager.step_down()
    old.bucket.down = False
    new = Leader(target, bucket=old.bucket, now=old.now)
    new.run([condition()], for_s=5)
    [newer] = read_alerts(new.bucket)
    old.pager.hand_over()
    new.run([condition()], for_s=REREAD_EVERY_S + 5)
    assert [alert.id for alert in read_alerts(new.bucket) if not alert.resolved_at] == [newer.id]
    assert target.heard[-1] == ("firing", "drought")


def test_nor_does_its_page_stand_for_that_of_a_newer_one():
    target = FakeTarget()
    old = deposed_after_paging_from_memory(target)
    target.error = DeliveryError("down")
    new = Leader(target, bucket=old.bucket, now=old.now)
    new.run([condition()], for_s=5)
    old.pager.hand_over()
    target.error = None
    new.restart()
    new.run([condition()], for_s=5)
    assert target.heard == [("firing", "drought")] * 2


def test_nor_does_a_page_that_another_leader_has_resolved_stand_for_the_next():
    target = FakeTarget()
    old = Leader(target)
    old.run([condition()], for_s=5)
    old.bucket.down = True
    old.run([condition(), condition("job-2")], for_s=5)
    old.pager.step_down()
    old.bucket.down = False
    new = Leader(target, bucket=old.bucket, now=old.now)
    new.run([], for_s=5)
    old.pager.hand_over()
    new.restart()
    new.run([condition()], for_s=5)
    assert target.heard[-1] == ("firing", "drought")


def test_nor_does_one_whose_twin_another_leader_has_resolved():
    target = FakeTarget()
    old = deposed_after_paging_from_memory(target)
    new = Leader(target, bucket=old.bucket, now=old.now)
    new.run([condition()], for_s=5)
    new.run([], for_s=5)
    old.pager.hand_over()
    new.run([condition()], for_s=REREAD_EVERY_S + 5)
    assert target.heard[-1] == ("firing", "drought")


def test_nor_does_its_resolve_come_after_the_page_of_one_that_is_earlier_in_the_ledger():
    target = FakeTarget()
    leader = Leader(target)
    leader.run([condition()], for_s=5)
    [standing] = read_alerts(leader.bucket)
    write_alerts(leader.bucket, [standing, owed_its_resolve(standing)])
    leader.restart()
    leader.run([condition()], for_s=5)
    assert target.heard == [*PAGED_AND_RESOLVED, ("firing", "drought")]


def test_nor_does_it_end_one_whose_page_was_under_way():
    class Overtaken(FakeTarget):
        def send(self, message):
            super().send(message)
            if len(self.messages) == 1:
                write_alerts(leader.bucket, [owed_its_resolve(message.alert), message.alert])
                leader.now += REREAD_EVERY_S
                leader.pager.sync([condition()])

    target = Overtaken()
    leader = Leader(target)
    leader.run([condition()], for_s=5)
    assert target.heard == [*PAGED_AND_RESOLVED, ("firing", "drought")]


def test_a_leader_that_is_deposed_while_it_reads_the_ledger_pages_in_its_next_term():
    daemon, target = SteppedDaemon(), FakeTarget()
    daemon.submit(policy={"budget": 0.001})
    daemon.run(30, until=lambda: daemon.job.outcome)
    leader = daemons.Leader(daemon.context, [target], daemon.bucket)
    duties = {duty.name: duty.tick for duty in leader.duties()}

    def get_and_lose_the_lead(key, max_bytes):
        del daemon.bucket.get
        leader.step_down()

    daemon.bucket.get = get_and_lose_the_lead
    for duty in ("pager", "pager", "alerts to fake"):
        duties[duty]()
    assert target.heard == [("firing", f"budget_exhausted/{daemon.job_id}")]
