import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.faults.faults import STRIKES
from tests.faults.planted_bugs import BUGS
from tests.faults.world import simulate

QUICK_SEEDS = 200
SEEDS_TO_CATCH_A_BUG = 1000  # the search ends at the first, which is nearly always among a few
OF_NEWER_PROVIDERS = ("a request expires", "a request is withdrawn", "runs near their end", "twins")


def test_every_promise_is_kept_under_faults():
    faults, shapes, uses = Counter(), set(), set()
    for seed in range(QUICK_SEEDS):
        world, broken = simulate(seed)
        assert broken is None, "\n".join(
            [*world.timeline.story()[-60:], f"python -m benchmarks.fault_seeds --replay {seed}"]
        )
        faults += world.faults.counts
        for record in world.checks.records.values():
            spec = record.job.spec
            if record.job.outcome == "succeeded":
                features = spec.after, world.limits, record.job.version > 1
                uses.update(itertools.compress(("after", "limits", "new code"), features))
            if record.job.outcome == "succeeded" and len(record.job.past_attempts) > 1:
                shapes.add((spec.min_nodes, spec.max_nodes, spec.group is not None))
    assert set(faults) > {*STRIKES, "calls that hung", *OF_NEWER_PROVIDERS}
    assert uses == {"after", "limits", "new code"}
    assert shapes >= {(1, 1, False), (1, 1, True), (3, 3, False), (2, 3, False)}


def test_a_seed_replays_alike_in_another_process():
    command = [sys.executable, "-m", "benchmarks.fault_seeds", "--replay", "3"]
    replay = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert replay.stdout.splitlines()[:-1] == simulate(3)[0].timeline.story()


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.system
def test_a_planted_bug_is_caught(bug, monkeypatch):
    plant, promise, bias = BUGS[bug]
    plant(monkeypatch.setattr)
    broken = ((seed, simulate(seed, bias)[1] or "") for seed in range(SEEDS_TO_CATCH_A_BUG))
    seed = next((seed for seed, message in broken if message.startswith(f"{promise}:")), None)
    assert seed is not None
    monkeypatch.undo()
    assert simulate(seed, bias)[1] is None
