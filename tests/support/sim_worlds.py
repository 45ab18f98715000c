"""Made-up traces, and an audit of a run that shares no code with the simulator."""

import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import strategies as st

from supervisor.sim.traces import Trace
from supervisor.sim.world import Pool, World

MINUTE, HOUR = 60, 3600


def trace(*spells, length_h=100, name="zone"):
    """Each spell is (minutes, instances available). The last one's count holds to the end."""
    ticks = [count for minutes, count in spells for _ in range(minutes)]
    return Trace.from_ticks(name, ticks + ticks[-1:] * (length_h * 60 - len(ticks)), MINUTE)


def world(*traces, work_h=8, deadline_h=10, **terms):
    return World(traces=list(traces), work_s=work_h * HOUR, deadline_s=deadline_h * HOUR, **terms)


@st.composite
def worlds(draw):
    """Spells are mostly near the lengths of a boot and a checkpoint, where they hurt most."""
    nodes = draw(st.sampled_from([1, 1, 3]))
    minutes = st.one_of(st.integers(1, 32), st.integers(1, 150))
    spell = st.tuples(minutes, st.sampled_from([0, nodes - 1, nodes, nodes + 1]))
    zones = draw(st.lists(st.lists(spell, min_size=1, max_size=40), min_size=1, max_size=3))
    work_h = draw(st.sampled_from([0.5, 2, 5]))
    return world(
        *(trace(*spells * 4, length_h=12, name=f"z{i}") for i, spells in enumerate(zones)),
        work_h=work_h,
        deadline_h=work_h + draw(st.integers(15, 240)) / 60,
        nodes=nodes,
        min_nodes=draw(st.sampled_from([nodes, nodes, max(nodes - 1, 1)])),
        boot_s=draw(st.sampled_from([540, 540, 240])),
        notice_s=draw(st.sampled_from([120, 30, 0])),
        checkpoint_every_s=draw(st.sampled_from([1080, 1080, 0, 420, 7200])),
    )


def random_world(seed):
    """A world in which on-demand from the start would be on time, often by a few minutes only."""
    dice = random.Random(seed)
    nodes, work_s = dice.choice([1, 1, 1, 3]), dice.choice([1, 1, 2, 5]) * HOUR
    boot_s, restore_s = dice.choice([0, 60, 240, 540, 1200]), dice.choice([0, 60, 60, 240, 600])

    def spell():
        minutes = dice.randint(1, dice.choice([32, 150]))
        return minutes, dice.choice([0, nodes - 1, nodes, nodes + 1])

    zones = [
        trace(*[spell() for _ in range(dice.randint(1, 30))] * 4, length_h=20, name=f"z{index}")
        for index in range(dice.randint(1, 3))
    ]
    pools, kind = (), dice.choice(["one price", "one price", "prices", "speeds"])
    if kind != "one price":
        speeds = [dice.choice([0.5, 1, 2.2]) if kind == "speeds" else 1 for _ in zones]
        pools = tuple(
            Pool(
                spot_price=dice.uniform(0.5, 3) * speed,
                on_demand_price=dice.uniform(2.5, 4) * speed,
                accelerator=f"gpu{speed}",
                speed=speed,
            )
            for speed in speeds
        )
    reports_progress = dice.random() < 0.5
    overstated = dice.choice([1, 1.3]) if reports_progress and kind == "speeds" else 1
    fastest_s = work_s / max((pool.speed for pool in pools), default=1)
    slack_s = dice.uniform(0, dice.choice([30, 90, 360])) * MINUTE
    return World(
        traces=zones,
        pools=pools,
        speeds={p.accelerator: p.speed * overstated for p in pools if p.speed != 1},
        reports_progress=reports_progress,
        work_s=work_s,
        deadline_s=boot_s + restore_s + fastest_s + slack_s,
        nodes=nodes,
        min_nodes=dice.choice([nodes, nodes, max(nodes - 1, 1)]),
        boot_s=boot_s,
        restore_s=restore_s,
        save_s=dice.choice([0, 60, 60, 240, 900]),
        notice_s=dice.choice([120, 120, 30, 0]),
        checkpoint_every_s=dice.choice([1080, 1080, 0, 420, 7200]),
        advice_after_s=dice.choice([None, None, 0, 1800]),
    )


def audit(world, run, launch_s=None):
    """The run did all its work, on machines that the traces allowed, and paid for them."""
    launch_s = world.boot_s + world.restore_s if launch_s is None else launch_s
    stretches = Counter(stretch for lease in run.instances for stretch in lease.work)
    worked_s = sum(
        (until - since) * world.pool(lease.trace).speed
        for lease in run.instances
        for since, until in lease.work
    )
    assert worked_s == pytest.approx(world.work_s * world.nodes)
    assert all(world.min_nodes <= nodes <= world.nodes for nodes in stretches.values())
    assert all(one[1] <= other[0] + 1e-6 for one, other in pairwise(sorted(stretches)))
    assert run.finish_s == pytest.approx(max(stretches)[1])

    cost = 0
    for lease in run.instances:
        sold = world.pools[lease.trace] if world.pools else world
        price = getattr(sold, f"{lease.market.replace('-', '_')}_price")
        assert lease.market != "flex" or lease.ended_s - lease.launched_s <= world.flex_run_s + 1e-6
        cost += max(lease.ended_s - lease.launched_s, 60) / HOUR * price
        assert run.start_s <= lease.launched_s <= lease.ended_s
        for since, until in lease.work:
            assert lease.launched_s + launch_s - 1e-6 <= since < until <= lease.ended_s + 1e-6
    assert run.cost == pytest.approx(cost)

    for index, zone in enumerate(world.traces):
        leases = [i for i in run.instances if (i.trace, i.market) == (index, "spot")]
        for moment in [*zone.times_s, *(lease.launched_s for lease in leases)]:
            alive = sum(lease.launched_s <= moment < lease.ended_s for lease in leases)
            assert alive <= zone.count_at(moment)


def kept_hours(run, market):
    leases = [lease for lease in run.instances if lease.market == market]
    return sum(until - since for lease in leases for since, until in lease.work) / HOUR
