import ast
import itertools
from pathlib import Path
from typing import get_args

import pytest

from scripts import draw_states
from supervisor.core import observations as seen
from supervisor.core.instance_states import (
    STATES,
    TRIGGERS,
    IllegalTransition,
    InstanceState,
    Trigger,
)
from tests.support.core_world import World, offer

ROOT = Path(__file__).parents[2]


def reachable_from(state):
    found, fresh = set(), {state}
    while fresh:
        found |= fresh
        fresh = {target for each in fresh for target in STATES[each].moves.values()} - found
    return found


def test_every_state_can_be_reached_and_leads_to_gone():
    assert reachable_from("requested") == set(STATES) == set(get_args(InstanceState))
    assert all("gone" in reachable_from(state) for state in STATES)
    assert set(TRIGGERS) == set(get_args(Trigger))


def test_a_released_machine_is_terminated_and_never_used_again():
    for state in (state for state, row in STATES.items() if row.released):
        for later in reachable_from(state) - {"gone"}:
            assert (STATES[later].call, STATES[later].usable) == ("terminate", False)


def test_an_attempt_on_a_machine_that_is_not_ready_is_an_error():
    [instance] = World().job.instances
    with pytest.raises(IllegalTransition, match="booting cannot take `assign`"):
        instance.apply("assign")
    assert instance.state == "booting"


def test_only_the_table_changes_a_state():
    writers = [
        path.name
        for path in (ROOT / "supervisor" / "core").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "state"
        if isinstance(node.ctx, ast.Store)
    ]
    assert writers == ["state.py"]


def test_the_manuals_diagram_is_current():
    page = draw_states.PAGE.read_text()
    assert page == draw_states.redrawn(page), "run python scripts/draw_states.py"


def news_of(world, name):
    notice = seen.Noticed(instance=name, kind="eviction", deadline=world.now + 120)
    return [
        world.launched(world.job.instance(name)),
        seen.Queued(instance=name, offer=world.offers[0], market="spot", at=world.now),
        seen.LaunchRefused(instance=name, cause="capacity"),
        seen.CallFailed(instance=name, call="launch", detail="no reply"),
        seen.Reported(instance=name, sequence=1, ready_at=world.now),
        seen.Reported(instance=name, sequence=2, leaving="shut down"),
        seen.Reported(instance=name, sequence=3, setup_error="exit 1"),
        notice,
        seen.Drill(instance=name, notice_s=0),
        seen.Silent(instance=name),
        seen.Gone(instance=name, lingers=True),
        seen.Gone(instance=name),
        seen.Cancel(),
    ]


@pytest.mark.parametrize(("together", "patience_s"), [(True, 60), (False, 0)])
def test_no_order_of_news_is_an_illegal_transition(together, patience_s):
    start = World(offers=[offer("a", waived_s=3600, queue_patience_s=patience_s)], answering=False)
    job, met = start.job, set()
    for news in itertools.product(news_of(start, "j-1"), repeat=3):
        start.job, start.pool_stats = job, {}
        for told in [news] if together else zip(news):
            start.tell(*told)
            instance = start.job.instance("j-1")
            met.add(instance.state if instance else "gone")
    # That one takes time, for a notice to run out.
    assert met == set(STATES) - {"written_off", "parked" if patience_s else "queued"}


def test_a_machine_whose_eviction_would_be_free_is_left_to_the_cloud_for_a_minute():
    world = World(offers=[offer("a", waived_s=3600), offer("b", 2)])
    [first] = world.boot()
    world.answering = False
    world.notice(first)
    states = []
    for _ in range(3):
        states.append(world.job.instance(first).state)
        world.wait(120 if len(states) == 1 else 60)
    assert states == ["leaving", "written_off", "abandoned"]
