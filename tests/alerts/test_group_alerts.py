"""What a sweep or an array pages, and what its alerts say."""

import pytest

from supervisor.alerts import runbook, wording
from supervisor.alerts.target import DeliveryError, DeliveryRejected
from supervisor.core.conditions import SEVERITY
from supervisor.core.machines.pools import Refusal
from supervisor.core.state import Checkpoint, Drought
from supervisor.reasons import gist
from tests.alerts.office import Office
from tests.alerts.parts import FakeTarget

EXIT = "the command exited with code 1"
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    go()'
WANDB = "wandb: View run at: https://wandb.example/run\nwandb: Find logs at: ./wandb/logs"


@pytest.fixture
def pager():
    return FakeTarget()


@pytest.fixture
def office(pager):
    return Office(pager)


@pytest.mark.parametrize(
    ("output", "why"),
    [
        (f"{TRACEBACK}\nKeyError: 'lr'\n{WANDB}", "KeyError: 'lr'"),
        (f"    go()\ntorch.OutOfMemoryError: 2 GiB\n{WANDB}", "torch.OutOfMemoryError: 2 GiB"),
        (f"{TRACEBACK}\n__main__.Diverged: nan\n{WANDB}", "__main__.Diverged: nan"),
        (f"{TRACEBACK}\n\x1b[31mAssertionError\x1b[0m\nbye", "AssertionError"),
        (f"{TRACEBACK}\nOSError: a\nDuring it:\n{TRACEBACK}\nValueError: b\nbye", "ValueError: b"),
        (f"[rank1]: KeyError: 3\n{TRACEBACK}\ntorch.errors.ChildFailedError: \n===", "KeyError: 3"),
        ("Error: retrying\nErrors so far: 0\nno such file", "no such file"),
    ],
)
def test_a_failure_is_given_by_its_exception_or_else_its_last_line(output, why):
    assert gist(f"{EXIT}\n{output}") == f"{EXIT}: {why}"


def test_members_may_fail_up_to_the_stated_number_and_then_all_are_paged(office, pager):
    group = office.submit(array=5, policy={"page_after_failures": 2})
    office.fail(f"{group}m0")
    office.fail(f"{group}m1")
    office.run()
    assert (pager.heard, office.alerts()) == ([], [])
    office.fail(f"{group}m2")
    office.run()
    assert [message.alert.job_count for message in pager.messages] == [3]
    office.resume(f"{group}m0")
    office.run()
    assert [stage for stage, _ in pager.heard] == ["firing", "resolved"]


def test_a_spent_budget_pages_however_many_members_may_fail(office, pager):
    group = office.submit(array=5, policy={"page_after_failures": 2, "budget": 10})
    office.fail(f"{group}m0", failure="budget_exhausted")
    office.run()
    assert pager.heard == [("firing", f"budget_exhausted/{group}")]


def test_each_cause_is_given_with_its_members_and_their_values(office, pager):
    group = office.submit(name="grid", sweep={"LR": ["1", "2", "3"]})
    office.fail(f"{group}m0", f"{EXIT}\n{TRACEBACK}\nKeyError: 'lr'\n{WANDB}")
    for index in (1, 2):
        office.fail(f"{group}m{index}", f"{EXIT}\n{TRACEBACK}\nOSError: shard {index}\n{WANDB}")
    office.run()

    alert = office.brief("job_failed").alert
    assert [(cause["summary"], cause["jobs"]) for cause in alert["causes"]] == [
        (f"{EXIT}: OSError: shard 1", [f"{group}m1", f"{group}m2"]),
        (f"{EXIT}: KeyError: 'lr'", [f"{group}m0"]),
    ]
    assert alert["summary"].endswith("shard 1 (and 1 other cause)")
    assert f"grid-0 LR=1: {EXIT}: KeyError: 'lr'" in wording.body(pager.messages[0])
    own = office.brief("job_failed", about=f"{group}m0")
    assert (own.alert["summary"], own.other_job_count) == (f"{EXIT}: KeyError: 'lr'", 2)

    for index in range(3):
        office.resume(f"{group}m{index}")
        office.run()
    assert office.alerts()[0].job_values == {f"{group}m{n}": {"LR": str(n + 1)} for n in range(3)}


def test_a_group_s_budget_is_one_warning_over_all_waves_with_the_group_s_figures(office, pager):
    group = office.submit(array=4, max_parallel=1, policy={"budget": 10})
    for index, cost in enumerate((8.0, 0.25, 0.25)):
        office.lead()
        office.run()
        office.succeed(f"{group}m{index}", billed=cost)
        office.run()
    assert pager.heard == [("firing", f"budget_warning/{group}")]
    for about in ("", group, f"{group}m1"):
        stake = office.brief("budget_warning", about).stake
        assert (stake.cost, stake.budget, stake.budget_left) == (8.5, 10, 1.5)
    office.succeed(f"{group}m3")
    office.run()
    assert [stage for stage, _ in pager.heard] == ["firing", "resolved"]


def test_a_group_sees_its_own_stake_and_command_in_a_shared_drought(office):
    other, group = office.submit(name="other"), office.submit(array=2)
    office.lead()
    for job, cost in ((other, 100), (f"{group}m0", 1), (f"{group}m1", 2)):
        refusals = {f"pool of {job[0]}": Refusal(cause="capacity", detail="none")}
        drought = Drought(refused_since=office.now - 1000 - cost, refusals=refusals)
        office.change(job, billed=cost, drought=drought)
    office.run()

    assert office.brief("no_capacity").stake.cost == 103
    own = office.brief("no_capacity", about=group)
    assert (own.stake.cost, own.alert["job_count"], own.other_job_count) == (3, 2, 1)
    assert own.alert["steps"][0]["command"] == f"supervisorctl status {group}"
    assert other not in own.model_dump_json()
    assert list(own.alert["answers"]) == ["pool of g"]


def test_the_steps_promise_a_checkpoint_only_if_there_is_one(office):
    job = office.submit()
    office.fail(job)
    office.run()
    assert "starts over" in office.brief("job_failed").alert["steps"][1]["text"]
    saved = Checkpoint(attempt=1, sequence=1, name="s", size_bytes=1, saved_at=1, committed_at=1)
    office.change(job, checkpoint=saved)
    office.run(step_s=5)
    step = office.brief("job_failed").alert["steps"][1]
    assert "from the last checkpoint" in step["text"]
    assert step["command"] == f"supervisorctl resume {job}"


def test_every_kind_has_steps():
    assert set(runbook._STEPS) == set(SEVERITY)


def test_an_alert_says_whether_it_was_delivered(office, pager):
    def deliveries():
        return [wording.view(alert)["delivery"] for alert in office.alerts()]

    pager.error = DeliveryError("HTTP 503")
    office.fail(job := office.submit())
    office.run()
    office.resume(job)
    office.run()
    office.fail(job)
    office.run()
    assert deliveries() == ["waiting", "waiting"]  # the second has not even been tried
    pager.error = None
    office.run(step_s=60)
    assert deliveries() == ["sent", "sent"]
    pager.error = DeliveryRejected("HTTP 410")
    office.resume(job)
    office.run()
    assert deliveries() == ["failed", "sent"]
    office.targets = []
    office.new_leader()
    office.fail(job)
    office.run()
    assert deliveries()[0] == "no_target"
