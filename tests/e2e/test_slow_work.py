"""A real daemon meets evictions and cancels while slow work is held at a gate."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.stand_in_cloud import StandInCloud
from tests.support.stand_ins import job_counts, stand_in_daemon
from tests.support.waiting import wait_for

pytestmark = pytest.mark.system

WORKERS = 2
API_THREADS = 40


class GatedCloud(StandInCloud):
    """While the gate is shut, no launch in the region `slow` is answered."""

    def __init__(self, folder):
        super().__init__(folder, folder / "bucket")
        self.gate, self.held = threading.Event(), []
        self.gate.set()

    def answer(self, call, *arguments):
        if call == "launch" and arguments[0]["pool"]["region"] == "slow" and not self.gate.is_set():
            self.held.append(arguments[0]["job"])
            self.gate.wait(200)
        return super().answer(call, *arguments)


@pytest.fixture
def cloud(tmp_path):
    with GatedCloud(tmp_path) as cloud:
        yield cloud
        assert cloud.overlaps == []


@pytest.fixture
def daemon(tmp_path, cloud):
    env = {"OTHER_REGION": "slow", "HOLD_FILE": str(tmp_path / "hold")}
    with stand_in_daemon(tmp_path / "daemon", cloud, env, workers=WORKERS) as daemon:
        yield daemon


def submit(daemon, region="region", **job):
    return daemon.submit(run="true", resources={"infra": f"local/{region}"}, **job)


def start(daemon, *regions):
    jobs = [submit(daemon, region) for region in regions]
    for job in jobs:
        daemon.wait_running(job)
    return jobs


def assert_replaced_and_cancelled(daemon, cloud, dying, unwanted):
    cloud.evict([cloud.working()[dying].instance], 0)
    daemon.call("POST", f"/v1/jobs/{unwanted}/cancel")
    daemon.wait_running(dying, attempt=2)
    daemon.wait_ended(unwanted, "cancelled")


@contextmanager
def holding_writes(folder, pattern):
    draft = folder / "hold.draft"
    draft.write_text(pattern)
    draft.replace(folder / "hold")
    try:
        yield
    finally:
        (folder / "hold").unlink()


def test_launches_that_hang_delay_no_decision_and_no_other_region(daemon, cloud):
    dying, unwanted, stranded = start(daemon, "region", "slow", "slow")
    cloud.gate.clear()
    try:
        submit(daemon, "slow", array=5 * WORKERS)
        wait_for(lambda: len(cloud.held) == 5 * WORKERS, "more launches than there are workers")

        cloud.evict([cloud.working()[stranded].instance], 120)
        wait_for(lambda: stranded in cloud.held, "the slow region's own replacement to be sent")
        assert_replaced_and_cancelled(daemon, cloud, dying, unwanted)
    finally:
        cloud.gate.set()

    expected = {"running": 5 * WORKERS + 2, "cancelled": 1}
    wait_for(lambda: job_counts(daemon) == expected, lambda: f"the rest: {job_counts(daemon)}")
    assert len(cloud.held) == len(set(cloud.held)), "a launch under way was sent again"


def test_submits_that_are_under_way_delay_no_replacement_cancel_or_single_job(
    tmp_path, daemon, cloud
):
    dying, unwanted = start(daemon, "region", "region")
    shut = {"policy": {"start_window": "Mon 03:00-03:01"}}  # they need not run
    sizes = [40] + [2] * API_THREADS
    with ThreadPoolExecutor(len(sizes)) as clients:
        with holding_writes(tmp_path, "/g[0-9a-f]+m[0-9]+/"):
            submits = [clients.submit(submit, daemon, array=size, **shut) for size in sizes]
            wait_for((tmp_path / "hold.reached").exists, "a member's first write")

            start(daemon, "region")
            assert_replaced_and_cancelled(daemon, cloud, dying, unwanted)
            assert not any(pending.done() for pending in submits)
        assert len({pending.result() for pending in submits}) == len(sizes)
    assert sum(job_counts(daemon).values()) == 3 + sum(sizes)
