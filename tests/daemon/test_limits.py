"""The limits on the real daemon code, with groups, crashes and a second leader."""

import msgspec
import pytest

from supervisor.core.admission.permits import DEPLOYMENT
from supervisor.core.observations import Cancel
from supervisor.daemon.errors import RequestError
from supervisor.daemon.operations import planning, submission
from supervisor.daemon.state.rebuild import rebuild_if_needed
from supervisor.daemon.state.records import REVISIONS_STAY_S
from supervisor.daemon.upkeep.admissions import fold_admissions
from supervisor.files.config import Config
from supervisor.files.job import JobFile
from tests.faults.memory_store import MemoryRedis
from tests.support.stepped_daemon import Crash, SteppedDaemon
from workers.storage.protocol import BadRecord


class Limited(SteppedDaemon):
    """`most` is the most machines that its cloud has had at once."""

    def __init__(self, machines):
        super().__init__(limits={"total": {"machines": machines}})
        self.cloud.room["zone0"], self.most = 100, 0
        self.cloud.before_reply = self._count

    def _count(self, request):
        self.most = max(self.most, len(self.cloud.vms))

    def add(self, name, **fields):
        file = JobFile.model_validate({"run": "train", "name": name, **fields})
        self.now += 0.001  # jobs that are otherwise equal go by age
        planning.plan(self.context, file)
        submission.submit(self.context, file, {}, submission.Uploads(None, {}))

    @property
    def launched(self):
        records = self.context.mirror.current()
        return [
            records[job].job.name for job in dict.fromkeys(r["job"] for _, r in self.cloud.launches)
        ]

    def drain(self):
        """Ends the job of the oldest machine, again and again."""
        self.run(30)
        while self.cloud.vms:
            oldest = next(iter(self.cloud.vms.values()))
            self.context.reconciler.tell(oldest.job, Cancel())
            self.run(30)
        return self.launched


def test_a_groups_next_member_goes_before_a_job_of_lower_priority():
    daemon = Limited(2)
    daemon.add("sweep", array=3, max_parallel=1, policy={"priority": 1, "budget": 300})
    daemon.add("a")
    daemon.add("b")
    daemon.add("c")
    assert sorted(daemon.drain()[:2]) == ["a", "sweep-0"]
    assert daemon.launched.index("sweep-2") < daemon.launched.index("c")
    assert daemon.most == 2


def test_a_member_takes_the_place_that_the_one_before_has_just_left():
    daemon = Limited(1)
    daemon.add("sweep", array=3, max_parallel=1, policy={"priority": 1})
    daemon.add("low")
    daemon.run(10)
    for _ in range(3):
        [vm] = daemon.cloud.vms.values()
        daemon.context.reconciler.tell(vm.job, Cancel())
        daemon.context.reconciler.reconcile(vm.job)
        assert not daemon.cloud.vms, "it is gone before the leader looks"
        daemon.run(10)
    assert daemon.launched == ["sweep-0", "sweep-1", "sweep-2", "low"]


def test_a_permit_that_was_stored_and_never_told_counts_after_redis_is_lost():
    def die(key, data):
        raise Crash

    daemon = Limited(1)
    daemon.add("promised")
    daemon.context.reconciler.tell(next(iter(daemon.context.mirror.current())))
    daemon.bucket.on_write = die
    with pytest.raises(Crash):
        daemon.context.admitter.tick()
    daemon.bucket.on_write = lambda key, data: None
    daemon.redis = MemoryRedis(lambda: daemon.now)
    daemon.restart()
    rebuild_if_needed(daemon.context)
    daemon.add("next")
    assert (daemon.drain(), daemon.most) == (["promised", "next"], 1)


def test_a_second_leader_does_not_give_out_room_that_the_first_has_promised():
    daemon = Limited(1)
    daemon.add("low")
    daemon.context.reconciler.tell(next(iter(daemon.context.mirror.current())))
    first = daemon.context
    daemon.restart()

    def meanwhile(key, data):
        daemon.bucket.on_write = lambda key, data: None
        daemon.add("high", policy={"priority": 1})
        daemon.run(10)

    daemon.bucket.on_write = meanwhile
    first.admitter.tick()
    assert (sorted(daemon.drain()), daemon.most) == (["high", "low"], 1)


def test_the_admission_forgets_jobs_that_have_ended_and_folds_into_one_object():
    daemon = Limited(2)
    daemon.add("array", array=12)
    assert len(daemon.drain()) == 12
    assert len(daemon.context.admissions.read(DEPLOYMENT).admission.rulings) <= 4
    daemon.now += REVISIONS_STAY_S + 1
    fold_admissions(daemon.context.admissions, daemon.context.mirror)
    assert len(list(daemon.bucket.list("admissions/deployment/"))) == 1


def test_the_room_of_a_job_whose_record_was_deleted_comes_free():
    daemon = Limited(1)
    daemon.add("lost")
    daemon.run(10)
    daemon.bucket.delete([entry.key for entry in daemon.bucket.list("records/")])
    daemon.cloud.vms.clear()
    daemon.redis = MemoryRedis(lambda: daemon.now)
    daemon.restart()
    rebuild_if_needed(daemon.context)
    daemon.add("next")
    daemon.run(10)
    assert len(daemon.cloud.vms) == 1


def test_a_restart_without_the_limits_starts_what_was_held():
    daemon = Limited(1)
    daemon.add("array", array=3)
    daemon.run(10)
    daemon.config = Config(cloud_calls_per_second=0)
    daemon.restart()
    daemon.run(10)
    assert len(daemon.cloud.vms) == 3


def test_an_admission_that_cannot_be_read_pages_and_starts_nothing():
    daemon = Limited(1)
    daemon.add("a")
    daemon.run(10)
    [entry] = daemon.bucket.list("admissions/")
    stored = msgspec.json.decode(daemon.bucket.get(entry.key, 9999))
    daemon.bucket.put(entry.key, msgspec.json.encode(stored | {"newer": 1}))
    daemon.restart()
    with pytest.raises(BadRecord):
        daemon.context.admitter.tick()
    [condition] = daemon.context.admitter.conditions.values()
    assert condition.summary.startswith("jobs cannot be admitted: it needs a newer")


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"total": {"machines": 0}}, "2 machines, which is over limits.total.machines .0 machines"),
        (
            {"each_user": {"hourly_cost": 1.5}},
            "2.00 an hour, which is over limits.each_user.hourly",
        ),
    ],
)
def test_a_job_that_can_never_fit_is_refused(limits, words):
    file = JobFile.model_validate({"run": "train", "num_nodes": 2})
    with pytest.raises(RequestError, match=words):
        planning.plan(SteppedDaemon(limits=limits).context, file)


def test_a_fallback_that_can_never_fit_is_warned_of():
    file = JobFile.model_validate({"run": "train", "policy": {"on_demand_after": "1m"}})
    plan = planning.plan(SteppedDaemon(limits={"total": {"hourly_cost": 2}}).context, file)
    assert [choice.market for choice in plan.choices] == ["spot"]
    assert plan.warnings[0].startswith("it cannot fall back to on-demand: it needs $3.00 an hour")
