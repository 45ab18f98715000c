"""How a job's figures are put into words."""

import time

import pytest

from supervisor.cli import output, wording
from supervisor.cli.commands.job_details import details
from supervisor.cli.commands.job_lists import listing
from supervisor.client import Job

RUNNING = {
    "id": "j1",
    "name": "train",
    "state": "running",
    "reason": "running",
    "submitted_at": "2020-01-01T00:00:00Z",
    "ended_at": None,
    "attempts": [],
    "machine_count": 3,
    "cost": 0.5,
    "hourly_cost": 2,
}


def in_full(**fields):
    return output.render(details(None, Job(RUNNING | fields), brief=False))


def in_a_list(**fields):
    return output.render(listing([Job(RUNNING | fields)], brief=False))


def test_a_job_that_has_outrun_its_estimate_has_no_time_to_spare():
    due = {"deadline": "2030-01-01T00:00:00Z", "slack_s": 60}
    assert "to spare" in in_full(**due)
    shown = in_full(**due, outran_estimate=True)
    assert "outrun its estimate" in shown
    assert "to spare" not in shown


def test_a_cancelled_job_says_that_its_machines_still_bill():
    going = {"state": "cancelled", "reason": "cancelled", "shutting_down": 3}
    assert "3 shutting down, at $2.00 an hour" in in_full(**going)
    assert "cancelled; 3 machines shutting down" in in_a_list(**going)


def test_a_member_s_budget_is_set_against_what_its_group_has_spent():
    shown = in_full(group="g1", budget=10, budget_spent=7)
    assert "$0.50; its group has spent $7.00 of a budget of $10.00" in shown


def test_a_list_has_only_the_columns_that_some_job_fills():
    assert in_a_list().split()[:6] == ["ID", "NAME", "STATE", "AGE", "COST", "REASON"]
    metrics = {"step": 12000, "a": 1, "b": None, "loss": 0.123456}
    shown = in_a_list(owner="ana", metrics=metrics, rank_by={"metric": "loss", "goal": "min"})
    assert "ana    loss=0.1235 step=12000 a=1  running" in shown
    assert "b=NaN" in in_full(metrics=metrics)


def test_values_stay_text_and_cannot_pose_as_other_values():
    shown = in_a_list(values={"A": "1 B=2", "C": "", "D": "\x1b[2J", "E": "x" * 9999})
    assert rf"A='1 B=2' C='' D=\x1b[2J E={'x' * 57}... " in shown


@pytest.fixture
def in_tokyo(monkeypatch):
    monkeypatch.setenv("TZ", "JST-9")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.usefixtures("in_tokyo")
def test_a_reason_s_times_are_local_but_the_job_s_own_words_are_not_touched():
    assert wording.reason("since 2030-01-01 20:00:00 UTC;") == "since 2030-01-02 05:00:00;"
    for own in ("exited\n2030-01-01 20:00:00 UTC", "2030-13-01 20:00:00 UTC"):
        assert wording.reason(own).endswith("20:00:00 UTC")
