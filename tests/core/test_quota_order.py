"""The order in which jobs get a cloud's quota, with no limits configured."""

from supervisor.core import observations as seen
from tests.support.core_world import START, offer
from tests.support.shared_fleet import SharedFleet

HOUR = 3600


def filled(quota, **more):
    fleet = SharedFleet(quota=quota, **more)
    for index in range(quota):
        fleet.submit(f"r{index}")
    fleet.lead()
    return fleet


def test_quota_goes_by_priority_then_slack_then_age_whoever_was_refused_first():
    fleet = filled(1)
    fleet.submit("low", priority=-1)
    fleet.wait(60)
    fleet.submit("old")
    fleet.submit("young")
    fleet.submit("tight", work_s=HOUR, deadline_at=START + 99 * HOUR, market="spot")
    fleet.submit("high", priority=1)
    assert fleet.drain(pause_s=60) == ["r0", "high", "tight", "old", "young", "low"]


def test_a_job_that_arrives_just_as_quota_comes_free_does_not_jump_the_line():
    fleet = filled(1)
    fleet.submit("waiting")
    fleet.wait(300)
    fleet.exit("r0")
    fleet.submit("late")
    assert fleet.drain(pause_s=60) == ["r0", "waiting", "late"]


def test_an_evicted_job_gets_its_quota_back_before_a_new_one():
    fleet = filled(1)
    fleet.submit("urgent", priority=9)
    fleet.wait(100)
    fleet.notice("r0")
    fleet.wait(60)
    del fleet.machines["r0-1"]  # the quota is free, and the daemon does not know yet
    fleet.wait(40)
    fleet.tell("r0", seen.Gone(instance="r0-1", evicted=True))
    fleet.wait(100)
    assert fleet.running == ["r0"]


def test_jobs_behind_others_say_so_and_neither_page_nor_write():
    fleet = filled(1)
    fleet.submit("next")
    fleet.submit("last")
    fleet.wait(300)
    writes = fleet.writes["last"]
    fleet.wait(1000)
    assert "quota for cloud spot, which other jobs are using; it is next" in fleet.reason("next")
    assert "quota for cloud spot, behind jobs that go first" in fleet.reason("last")
    assert (fleet.pages("next"), fleet.pages("last"), fleet.writes["last"]) == ([], [], writes)


def test_a_quota_that_no_job_is_using_pages_since_waiting_will_not_help():
    fleet = filled(0)
    fleet.submit("first")
    fleet.submit("second")
    fleet.wait(1000)
    assert (fleet.pages("first"), fleet.pages("second")) == (["no_capacity"], [])
    assert "quota exceeded" in fleet.reason("first")


def test_a_gang_that_is_larger_than_the_quota_does_not_stop_smaller_jobs_for_good():
    fleet = filled(0)
    fleet.quota = 2
    fleet.submit("gang", nodes=3, priority=1)
    fleet.submit("small")
    fleet.wait(HOUR / 2)
    assert "small" in fleet.running


def test_a_gang_that_fits_the_quota_is_not_starved_by_smaller_jobs():
    fleet = filled(2)
    fleet.submit("gang", nodes=2)
    fleet.submit("small")
    assert fleet.drain(pause_s=60) == ["r0", "r1", "gang", "small"]
    assert fleet.jobs["gang"].outcome == "succeeded"


def test_nobody_waits_behind_a_job_whose_pool_is_empty():
    fleet = filled(1)
    fleet.submit("unlucky", priority=1, offers=[offer("dry")])
    fleet.submit("other")
    fleet.empty.add("dry")
    fleet.wait(100)
    fleet.exit("r0")
    fleet.wait(100)
    assert fleet.running == ["other"]


def test_a_quota_that_is_raised_is_filled_in_few_rounds():
    fleet = filled(1)
    for index in range(60):
        fleet.submit(f"j{index}")
    fleet.wait(100)
    fleet.quota, revision = 100, fleet.admission.revision
    fleet.wait(31)
    assert len(fleet.running) == 61
    assert fleet.admission.revision - revision < 15
