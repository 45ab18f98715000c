"""`policy.keep_failed`: a crashed job's machine stays for a look, with no controller to hold it."""

import time

import pytest

from workers.checkpoints.tree import scan

pytestmark = pytest.mark.system

CRASH = """
[ -z "$RESUME_FROM" ] || exit 0
mkdir "$CHECKPOINT_DIR/step-5"
echo 5 | tee "$CHECKPOINT_DIR/step-5/state" "$OUTPUT_DIR/rows" "$TMPDIR/dump" notes
touch "$CHECKPOINT_DIR/step-5/_SUCCESS"
exit 3
"""


def crash(rig, last_try=True, **task):
    rig.submit(CRASH, **{"keep_failed_s": 3600, "idle_limit_s": 0.5} | task)
    machine = rig.boot(start=False)
    rig.assign(machine, last_try=last_try)
    machine.start()
    assert machine.wait_exit().code == 3
    return machine


def outlives_the_idle_limit(machine):
    later = time.time() + 1
    report = machine.wait_report(lambda report: report.sent_at > later)
    return report.leaving is None and not machine.metadata.removed


def test_it_stays_as_it_was_through_a_restart_of_the_agent_until_it_is_dismissed(rig):
    machine = crash(rig)
    files = scan(machine.root / "job")
    assert {"checkpoints/step-5/state", "outputs/rows", "tmp/dump", "workdir/notes"} <= set(files)
    assert outlives_the_idle_limit(machine)
    kept_until = machine.report().kept_until
    machine.kill_agent()
    sequence = machine.report().sequence
    machine.start()
    machine.wait_report(lambda report: report.sequence > sequence)
    assert outlives_the_idle_limit(machine)
    assert machine.report().kept_until == kept_until
    assert scan(machine.root / "job") == files

    rig.order(dismissed=(machine.instance,))
    machine.wait_removed()


@pytest.mark.parametrize("last_try", [True, False])
def test_it_removes_itself_when_the_time_is_up(rig, last_try):
    """Without `last_try`, as in a gang, the agent cannot know whether the job has ended."""
    machine = crash(rig, last_try, keep_failed_s=2, idle_limit_s=3600 if last_try else 0.5)
    machine.wait_removed()
    report = machine.report()
    assert report.sent_at >= report.exit.at + 2
    assert (
        "keep_failed has run out" if last_try else "no attempt to run for 2 s"
    ) in report.leaving


def test_the_budget_ends_it(rig):
    machine = crash(rig)
    rig.order(stop_by=time.time() + 2)
    machine.wait_removed()
    assert machine.report().leaving == "the budget ran out"


def test_a_resumed_job_may_run_on_it(rig):
    machine = crash(rig)
    rig.assign(machine)
    machine.wait_removed()
    report = machine.report()
    assert (report.exit.kind, report.kept_until) == ("succeeded", None)
