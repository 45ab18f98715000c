"""Notices, stop requests, shutdowns and fences."""

import time

import pytest

from tests.agent.scripts import DEAF, start_trainer
from tests.support.waiting import wait_for
from workers.agent.attempt import SETTLE_S
from workers.storage import protocol
from workers.storage.protocol import RunEnd


def test_a_trainer_that_exits_0_half_way_after_a_notice_resumes_from_its_save(rig):
    first = start_trainer(rig, "python train.py | tee out; echo exported")
    first.metadata.failures["GET"] = 3
    deadline = first.evict()
    ending = first.wait_exit()

    assert (ending.kind, ending.code) == ("interrupted", 0)
    assert rig.logs() == "training\nsaved\n"
    told = next(report for report in first.inbox() if report.notice)
    assert told.notice.deadline == pytest.approx(deadline)
    assert told.sent_at <= ending.asked_at
    assert first.report().commit.name == "step-40"

    second = rig.boot()
    rig.assign(second)
    assert second.wait_exit().kind == "succeeded"
    assert second.report().restored.name == "step-40"
    assert rig.logs(2) == "resumed at 40\nexported\n"

    assert not first.metadata.removed
    rig.order(dismissed=(first.instance,))
    first.wait_removed()


def test_a_trainer_that_will_not_stop_is_killed_before_the_notice_runs_out(rig):
    rig.submit(DEAF)
    machine = rig.boot()
    rig.assign(machine)
    rig.wait_log("training")
    machine.evict(notice_s=2)
    assert machine.wait_exit().kind == "interrupted"
    assert machine.processes() == []
    assert "save_cut_short" in [note.kind for note in machine.report().notes]


def test_rebalance_advice_is_only_reported_and_a_drill_acts_as_a_notice(rig):
    machine = start_trainer(rig)
    machine.advise_rebalance()
    advised = machine.wait_report(lambda report: report.notice and report.started_at)
    assert advised.notice.kind == "rebalance"
    later = machine.wait_report(lambda report: report.sent_at > advised.sent_at + 0.5)
    assert (later.exit, later.sequence) == (None, advised.sequence)

    dies_at = time.time() + 100
    rig.order(drills={machine.instance: dies_at})
    assert machine.wait_exit().kind == "interrupted"
    report = machine.report()
    assert (report.notice.kind, report.notice.deadline) == ("eviction", dies_at)
    assert report.commit.name == "step-40"


def test_the_agent_counts_down_to_the_end_of_its_run_with_no_further_order(rig):
    machine = start_trainer(rig)
    end = RunEnd(notice_at=time.time() + 1, at=time.time() + 100)
    rig.order(run_ends={machine.instance: end, "another-1": RunEnd(notice_at=0, at=0)})
    assert machine.wait_exit().kind == "interrupted"
    notice = machine.report().notice
    assert (notice.planned, notice.deadline) == (True, end.at)
    assert notice.seen_at >= end.notice_at
    assert machine.report().commit.name == "step-40"


def test_a_noticed_instance_takes_up_no_attempt(rig):
    rig.submit("echo ran")
    machine = rig.boot()
    machine.wait_ready()
    machine.evict()
    machine.wait_report(lambda report: report.notice)
    rig.assign(machine)
    assigned_at = time.time()
    report = machine.wait_report(lambda report: report.sent_at > assigned_at + 0.5)
    assert (report.attempt, rig.logs()) == (0, "")


def test_a_shutdown_is_a_short_notice(rig):
    machine = start_trainer(rig)
    machine.shut_down()
    assert machine.process.wait(60) == 0
    report = machine.report()
    assert (report.exit.kind, report.commit.name) == ("interrupted", "step-40")
    assert "shutting down" in report.leaving
    assert report.shutting_down


def test_a_shutdown_that_reaches_the_trainer_first_is_no_crash(rig):
    rig.submit("echo training; exec sleep 1000")
    machine = rig.boot()
    rig.assign(machine, last_try=True)
    sleep = wait_for(lambda: machine.processes("sleep"), "sleep")[0]
    sleep.terminate()
    wait_for(lambda: not sleep.is_running(), "its end")
    machine.shut_down()
    assert machine.wait_exit().kind == "interrupted"


def test_a_stopped_attempt_saves_and_the_next_goes_on_on_the_same_machine(rig):
    machine = start_trainer(rig)
    rig.stop("at_checkpoint")
    asked_at = time.time()
    assert machine.wait_report(lambda report: report.sent_at > asked_at + 1).exit is None

    (machine.workdir / "save-now").touch()
    assert machine.wait_exit().kind == "interrupted"
    assert machine.report().commit.name == "step-40"

    rig.assign(machine, stop="at_checkpoint")
    assert machine.wait_exit().kind == "interrupted"
    assert (machine.report().started_at, rig.logs(2)) == (None, "")

    rig.assign(machine)
    assert machine.wait_exit().kind == "succeeded"
    assert rig.logs(3) == "resumed at 40\n"


def test_a_stop_kills_once_its_grace_is_over(rig):
    rig.submit(DEAF)
    machine = rig.boot()
    rig.assign(machine)
    rig.wait_log("training")
    rig.stop(stop_grace_s=0.5)
    ending = machine.wait_exit()
    assert ending.kind == "interrupted"
    assert ending.at >= ending.asked_at + 0.5
    assert machine.processes() == []


def test_a_save_that_may_be_torn_is_not_dropped_in_silence(rig):
    machine = start_trainer(rig, 'exec 3> "$CHECKPOINT_DIR/loss.txt"; echo training; sleep 1000')
    rig.stop(stop_grace_s=4)
    assert machine.wait_exit().kind == "interrupted"
    notes = {note.kind: note.message for note in machine.report().notes}
    assert "loss.txt" in notes["no_checkpoint"]


def test_with_no_signal_the_notice_file_alone_asks_for_the_save(rig):
    save = 'mkdir "$CHECKPOINT_DIR/last"; touch "$CHECKPOINT_DIR"/last/{weights,_SUCCESS}'
    run = f'echo training; until [ -e "$SPOT_NOTICE_FILE" ]; do sleep 0.05; done; {save}'
    machine = start_trainer(rig, run, save_signal=None)
    machine.evict()
    assert machine.wait_exit().kind == "interrupted"
    assert machine.report().commit.name == "last"


def test_a_job_is_saved_and_its_machine_gone_when_the_budget_runs_out(rig):
    machine = start_trainer(rig, assignment={"stop_grace_s": 60})
    rig.order(stop_by=time.time() + 6)
    machine.wait_removed()
    report = machine.report()
    assert (report.exit.kind, report.leaving) == ("interrupted", "the budget ran out")
    assert report.exit.asked_at < rig.control.stop_by


def test_a_worker_that_finds_a_later_attempt_is_killed_unasked_and_stores_nothing_more(rig):
    old = start_trainer(rig)
    stored = rig.bucket.list(protocol.job_prefix(rig.job))
    rig.assign(rig.boot(start=False))
    ending = old.wait_exit()

    assert (ending.kind, ending.asked_at) == ("interrupted", None)
    assert old.processes() == []
    now_stored = rig.bucket.list(protocol.job_prefix(rig.job))
    assert [entry.key for entry in set(now_stored) - set(stored)] == [protocol.control_key(rig.job)]


def test_a_rank_that_its_peers_talked_into_exiting_0_has_not_succeeded(rig):
    rig.submit("echo training; until [ -e peer-stopped ]; do sleep 0.05; done", running_poll_s=30)
    machines = [rig.boot(), rig.boot()]
    rig.assign(*machines)
    rig.wait_log("training", count=2)
    machines[1].evict()
    (machines[0].workdir / "peer-stopped").touch()
    wait_for(lambda: not machines[0].processes(), "rank 0 to exit")
    rig.stop()
    assert [machine.wait_exit().kind for machine in machines] == ["interrupted"] * 2
    assert machines[0].report().leaving is None


def test_a_ranks_crash_is_dated_when_it_happened_and_not_when_it_was_reported(rig):
    """The controller blames the earliest, and rank 1 stays on to serve rank 0 before it reports."""
    rig.submit('[ "$NODE_RANK" = 0 ] || exit 29; sleep 1000')
    machines = [rig.boot(), rig.boot()]
    rig.assign(*machines)
    ending = machines[1].wait_exit()
    assert (ending.kind, ending.code) == ("crashed", 29)
    assert ending.at + SETTLE_S <= machines[1].report().sent_at
