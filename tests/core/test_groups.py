"""Turns and shared money in sweeps and arrays."""

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from supervisor.core.admission.grants import Admission, decide, revoke_all, untold
from supervisor.core.admission.groups import Group
from supervisor.core.jobs import lifecycle
from supervisor.core.machines.pools import View
from supervisor.core.observations import Cancel, Grant, Resume, Revoke
from supervisor.core.spec import Spec, Timeouts
from supervisor.core.state import Job

NO_POOLS = View(offers=(), pool_stats={}, timing=Timeouts(), heard_until=0)


def tell(job, *observations):
    return lifecycle.decide(job, observations, NO_POOLS, 0).job


class Array:
    def __init__(self, size, budget=None, **terms):
        self.admission = Admission(group=Group(id="g", name="g", size=size, **terms))
        self.jobs = [
            Job(
                id=f"gm{index}",
                name="member",
                spec=Spec(group="g", group_index=index),
                submitted_at=0,
                admitted=False,
                group_budget=budget,
            )
            for index in range(size)
        ]

    def store(self, rulings):
        if rulings:
            self.admission = self.admission.then(rulings)
        return rulings

    def tell(self, job, observation):
        index = int(job.removeprefix("gm"))
        self.jobs[index] = tell(self.jobs[index], observation)

    def active(self):
        return [job for job in self.jobs if job.admitted and not job.outcome]

    def deal(self):
        self.store(decide(self.admission, self.jobs, 0))
        for job, ruling in untold(self.admission, self.jobs).items():
            self.tell(job, ruling)
        return self.active()

    def promised(self):
        return sum(j.spec.budget or 0 if j in self.active() else j.billed for j in self.jobs)


def test_places_and_on_demand_slots_are_passed_on_as_members_end():
    array = Array(5, max_parallel=3, on_demand_members=1)
    assert [job.spec.market for job in array.deal()] == ["on-demand", "spot", "spot"]
    assert decide(array.admission, array.jobs, 0) == {}
    array.jobs[0].outcome = "succeeded"
    active = [(job.id, job.spec.market) for job in array.deal()]
    assert active == [("gm1", "spot"), ("gm2", "spot"), ("gm3", "on-demand")]


def test_a_member_whose_machine_is_kept_for_a_look_keeps_its_place():
    array = Array(4, max_parallel=2)
    crashed, _ = array.deal()
    crashed.outcome, crashed.machines_kept_until = "failed", 1200
    assert [job.id for job in array.deal()] == ["gm1"]
    crashed.machines_kept_until = None
    assert [job.id for job in array.deal()] == ["gm1", "gm2"]


@settings(deadline=None, max_examples=40)
@given(st.lists(st.floats(0.01, 30), min_size=1, max_size=8), st.integers(1, 8))
def test_a_group_keeps_to_its_budget_and_finishes_when_there_is_plenty(needs, at_once):
    array = Array(len(needs), budget=100, max_parallel=at_once)
    while active := array.deal():
        assert array.promised() <= 100.0001
        for job in active:
            need = needs[job.spec.group_index]
            job.billed = min(job.billed + 0.2, need, job.spec.budget)
            if job.billed in (need, job.spec.budget):
                job.outcome = "succeeded" if job.billed == need else "failed"
    assert all(job.outcome for job in array.jobs)
    if sum(needs) <= 70:
        assert {job.outcome for job in array.jobs} == {"succeeded"}


def test_a_resumed_member_that_has_spent_much_is_not_kept_waiting_for_half_of_its_share():
    array = Array(2, budget=8)
    array.jobs[0].billed = 3
    assert [job.spec.budget for job in array.deal()] == [3 + 2.5, 1.25]


def test_a_little_of_what_ended_members_give_back_is_kept_for_errors_in_their_bills():
    array = Array(2, budget=100, max_parallel=1)
    [first] = array.deal()
    first.billed, first.outcome = 40, "succeeded"
    array.jobs[1].billed = 30
    assert [job.spec.budget for job in array.deal()] == [58]


def test_a_grant_that_comes_again_late_does_not_take_back_a_later_one():
    small = Grant(number=1, market="spot", budget=2)
    job = tell(Array(1).jobs[0], small, Grant(number=2, market="spot", budget=50))
    job.billed = 10
    assert tell(job, small) == tell(job)
    assert tell(job, small).spec.budget == 50


def test_a_revoked_grant_is_void_even_after_a_resume_and_a_late_revocation_is_too():
    job = tell(Array(1).jobs[0], Revoke(number=2))
    assert job.outcome == "cancelled"
    job = tell(job, Resume(), Grant(number=1, market="spot"))
    assert (job.outcome, job.admitted) == (None, False)
    job = tell(job, Grant(number=3, market="spot"), Revoke(number=2))
    assert (job.outcome, job.admitted) == (None, True)


def test_a_place_is_not_passed_on_while_its_grant_may_still_arrive():
    array = Array(2, max_parallel=1)
    late = array.store(decide(array.admission, array.jobs, 0))["gm0"]
    array.tell("gm0", Cancel())
    assert decide(array.admission, array.jobs, 0) == {}
    array.tell("gm0", late)
    assert [job.id for job in array.deal()] == ["gm1"]


def test_nobody_starts_until_the_group_is_whole_and_a_cancel_covers_those_to_come():
    array = Array(3)
    assert decide(array.admission, array.jobs[:2], 0) == {}
    assert list(revoke_all(array.admission, array.jobs[:1])) == ["gm0", "gm1", "gm2"]


STEPS = ("decide", "decide", "tell", "tell", "tell", "spend", "end", "resume", "revoke")


@settings(deadline=None, max_examples=200)
@given(st.randoms(use_true_random=True))
def test_no_stale_view_or_late_ruling_passes_a_limit(random):
    array = Array(4, budget=100, max_parallel=2, on_demand_members=1)
    versions, rulings = [[job] for job in array.jobs], []
    for _ in range(60):
        step, job = random.choice(STEPS), random.choice(array.jobs)
        seen = [random.choice(each[-3:]) for each in versions]
        if step == "decide":
            rulings += array.store(decide(array.admission, seen, 0)).items()
        elif step == "revoke" and random.random() < 0.2:
            rulings += array.store(revoke_all(array.admission, seen)).items()
        elif step == "tell" and rulings:
            array.tell(*random.choice(rulings[-5:]))
        elif step == "spend" and job in array.active():
            spent = random.uniform(job.billed, job.spec.budget)
            array.jobs[job.spec.group_index] = replace(job, billed=spent)
        elif step in ("end", "resume"):
            array.tell(job.id, Cancel() if step == "end" else Resume())
        for each, job in zip(versions, array.jobs, strict=True):
            each += [job] if job != each[-1] else []

        assert len(array.active()) <= 2
        assert sum(job.spec.market == "on-demand" for job in array.active()) <= 1
        assert array.promised() <= 100.0001


def test_a_member_with_a_deadline_can_plan_with_its_equal_part_of_the_budget():
    array = Array(2, budget=100.0)
    for job in array.jobs:
        job.spec = replace(job.spec, work_s=3600, deadline_at=7200)
    array.deal()
    assert [job.spec.budget for job in array.jobs] == [50, 50]
