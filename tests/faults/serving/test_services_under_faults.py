from collections import Counter

import pytest

from tests.faults.serving.planted_bugs import BUGS
from tests.faults.serving.world import ServiceWorld
from tests.faults.world import Bias, simulate

pytestmark = pytest.mark.system  # for their time; they need no other program

QUICK_SEEDS = 30
SEEDS_TO_CATCH_A_BUG = 100  # the search ends at the first


def test_a_service_keeps_its_promises_under_faults():
    faults, events = Counter(), set()
    for seed in range(QUICK_SEEDS):
        world, broken = simulate(seed, kind=ServiceWorld)
        replay = f"python -m benchmarks.fault_seeds --services --replay {seed}"
        assert broken is None, "\n".join([*world.timeline.story()[-60:], broken, replay])
        faults += world.faults.counts
        events |= {what.partition(" ")[0] for _, _, what in world.timeline.trace}
    assert {"crash", "flush", "eviction", "drought"} <= set(faults)
    assert {"[updated]", "[update_failed]", "[scaled]", "[replica_failed]"} <= events


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    plant, promise, bias = BUGS[bug]
    plant(monkeypatch.setattr)
    broken = ((s, simulate(s, bias, ServiceWorld)[1] or "") for s in range(SEEDS_TO_CATCH_A_BUG))
    seed = next((seed for seed, message in broken if message.startswith(f"{promise}:")), None)
    assert seed is not None
    monkeypatch.undo()
    assert simulate(seed, bias, ServiceWorld)[1] is None


@pytest.mark.parametrize("seed", range(4))
def test_the_old_version_is_restored_while_bad_code_is_on_trial(seed):
    service = {"replicas": {"min": 1, "max": 1}, "on_demand_base": 1, "ready_within": "10m"}
    bias = Bias(faults=("shutdown",), acts=("update_badly",), job={"service": service})
    assert simulate(seed, bias, ServiceWorld)[1] is None
