"""Flex in the cost simulator, on the daemon's own decisions."""

import random

import pytest
from msgspec.structs import replace

from supervisor.sim.replay import default
from tests.support.sim_worlds import HOUR, audit, kept_hours, random_world, trace, world

DRY = trace((1, 0))


def test_flex_makes_a_drought_cheaper_than_on_demand():
    plain = world(DRY, deadline_h=12)
    with_flex = replace(plain, flex_price=1.68, flex_after_s=600)
    run = default(with_flex, 0)
    audit(with_flex, run)
    assert [lease.launched_s for lease in run.instances] == [600 + with_flex.flex_wait_s]
    assert run.cost < 0.6 * default(plain, 0).cost


@pytest.mark.parametrize("budget", [None, 20])
def test_a_long_job_crosses_the_ends_of_its_runs_and_loses_no_work(budget):
    terms = {"market": "flex", "flex_price": 1.68, "flex_run_s": 3 * HOUR, "flex_wait_s": 15 * HOUR}
    long = replace(world(DRY, **terms), deadline_s=None, budget=budget)
    run = default(long, 0)
    audit(long, run)
    assert len(run.instances) == 3
    billed_s = sum(lease.ended_s - lease.launched_s for lease in run.instances)
    assert billed_s == pytest.approx(
        8 * HOUR + 3 * (long.boot_s + long.restore_s) + 2 * long.save_s
    )


def test_a_queue_that_is_too_long_for_the_deadline_gives_way_to_on_demand():
    slow = world(DRY, market="flex", flex_price=1.68, flex_wait_s=20 * HOUR)
    run = default(slow, 0)
    assert run.finish_s <= slow.deadline_s
    assert kept_hours(run, "on-demand") == pytest.approx(8)


def with_flex(seed):
    dice, plain = random.Random(f"flex {seed}"), random_world(seed)
    policy = dice.choice([{"market": "flex"}, {"flex_after_s": dice.choice([0, 600, 7200])}])
    return replace(
        plain,
        pools=tuple(replace(pool, flex_price=0.6 * pool.on_demand_price) for pool in plain.pools),
        flex_price=1.68,
        flex_wait_s=dice.choice([0, 60, 600, 1800, 7200]),
        flex_run_s=dice.choice([3, 3, 168]) * HOUR,
        **policy,
    )


def test_no_wait_and_no_end_of_a_run_makes_a_job_late():
    on_flex = 0
    for seed in (*range(40), 83, 166):  # the last two have a slow save at the end of a run
        drawn = with_flex(seed)
        run = default(drawn, 0)
        audit(drawn, run)
        assert run.finish_s <= drawn.deadline_s + 1e-6, seed
        on_flex += kept_hours(run, "flex") > 0
    assert on_flex >= 5
