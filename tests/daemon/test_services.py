"""Services on the real daemon code and a clock of the test's own: interrupted, raced and aged."""

import itertools
from contextlib import suppress

import pytest

from supervisor.core.admission.members import is_ready, status_of
from supervisor.core.admission.service_state import Service
from supervisor.core.observations import Amend
from supervisor.daemon.errors import RequestError, WrongState
from supervisor.daemon.operations import changes, commands, planning, submission
from supervisor.daemon.operations.versions import NewFile
from supervisor.daemon.sources.job_conditions import JobConditions
from supervisor.daemon.state.records import REVISIONS_STAY_S
from supervisor.daemon.upkeep.janitor import REPLICAS_EVERY_S, Janitor
from supervisor.daemon.upkeep.retirement import retire_old_jobs
from supervisor.files.job import JobFile
from tests.support.groups import NO_UPLOADS
from tests.support.stepped_daemon import Crash, SteppedDaemon
from workers.storage import protocol, sealing
from workers.storage.services import read_routing

DAY = 86400


def file(run="serve", replicas=2, **fields):
    service = {"replicas": replicas, "availability": "1%", **fields.pop("service", {})}
    return JobFile.model_validate({"name": "chat", "run": run, "service": service, **fields})


class World(SteppedDaemon):
    """Each machine is ready at once, serves when it is told to, and stops when it is told to."""

    def __init__(self, **settings):
        super().__init__(pools=2, **{"gateway": {"address": "127.0.0.1:1"}, **settings})
        self.cloud.room.update(zone0=99, zone1=99)
        self._reported, self._sequence = {}, itertools.count(1)

    def start(self, secret_values=None, **fields):
        self.id = submission.submit(self.context, file(**fields), secret_values or {}, NO_UPLOADS)
        return self.go_on()

    def go_on(self, rounds=12):
        for _ in range(rounds):
            self.run(2)
            for machine in self.cloud.machines("north"):
                self._play(machine.job, machine.instance)
        return self

    def _play(self, job, instance):
        data = self.bucket.get(protocol.control_key(job), 99999)
        attempt = data and protocol.decode(data, protocol.Control).attempt
        state = (attempt.number, attempt.stop) if attempt and instance in attempt.members else ()
        if self._reported.get(instance) != state:
            self._reported[instance], self.job_id = state, job
            fields = {"attempt": state[0], "started_at": self.now} if state else {}
            if state and state[1]:
                fields["exit"] = protocol.Exit(kind="interrupted", at=self.now)
            elif state:
                fields["serving_at"] = self.now
            self.report(instance, sequence=next(self._sequence), ready_at=self.now, **fields)

    def update(self, secret_values=None, key=None, **fields):
        new = NewFile(file(**fields), secret_values or {}, NO_UPLOADS)
        return changes.update_code(self.context, self.target(), new, key)

    def target(self, name=None):
        return commands.find(self.context, name or self.id)

    def ready(self):
        return [job for job in self.target().jobs if is_ready(job)]

    def tasks(self):
        keys = [protocol.task_key(job.id, job.version) for job in self.ready()]
        return [protocol.decode(self.bucket.get(key, 99999), protocol.Task) for key in keys]

    def routing(self):
        return read_routing(self.bucket, self.context.builder.secrets_key, self.id)

    def crash_after(self, number):
        """Of the daemon's writes from now on. Returns a list that is empty until it has died."""
        writes, died = itertools.count(1), []

        def on_write(key, data):
            if not key.startswith(("inbox/", "heartbeats/")) and next(writes) == number:
                died.append(key)
                raise Crash

        self.bucket.on_write = on_write
        return died


@pytest.mark.parametrize("write", range(1, 44, 5))
def test_a_daemon_that_dies_at_any_write_of_an_update_finishes_it_and_leaks_nothing(write):
    world = World().start()
    died = world.crash_after(write)
    with suppress(Crash):
        world.update(run="serve better", key="once")
    if died:
        world.update(run="serve better", key="once")
    world.go_on(40)
    assert died
    assert [task.run for task in world.tasks()] == ["serve better"] * 2
    assert len(world.cloud.vms) == 2
    assert len({request["instance"] for _, request in world.cloud.launches}) == 4
    assert status_of(world.target().jobs).next_version is None


@pytest.mark.parametrize("write", range(1, 8))
def test_a_cancel_ends_members_that_a_dead_daemon_had_posted_and_not_recorded(write):
    world = World()
    planning.plan(world.context, file())
    world.id = submission.submit(world.context, file(replicas=3), {}, NO_UPLOADS)
    world.crash_after(write)
    with pytest.raises(Crash):
        world.context.admitter.tick()
    commands.cancel(world.context, world.target())
    world.go_on()
    assert ({job.outcome for job in world.target().jobs}, world.cloud.vms) == ({"cancelled"}, {})
    assert world.routing().ended
    changes.resume(world.context, world.target())
    assert (len(world.go_on().ready()), world.routing().ended) == (3, False)


def test_each_replica_gets_the_secrets_under_its_own_key_and_a_new_secret_rolls_them():
    world = World().start({"T": "hush"}, secrets=["T"])

    def secrets():
        key_of = world.context.builder.job_key
        return [sealing.unseal(task.sealed_secrets, key_of(task.job)) for task in world.tasks()]

    assert secrets() == [{"T": "hush"}] * 2
    assert not any(b"hush" in data for _, data in world.writes)
    world.update({"T": "hush"}, secrets=["T"], replicas=3, service={"retry": False})
    assert len(world.go_on().cloud.launches) == 3, "the first two were kept"
    assert (world.routing().replicas, world.routing().retry) == (3, False)
    world.update({"T": "new"}, secrets=["T"], replicas=3)
    world.go_on(50)
    assert secrets() == [{"T": "new"}] * 3


def test_an_update_in_the_moment_after_the_first_readiness_can_still_go_back():
    world = World()
    world.id = submission.submit(world.context, file(replicas=1), {}, NO_UPLOADS)
    while not world.ready():
        world.go_on(1)
    admissions, group = world.context.admissions, world.target().group
    reading = admissions.read(group)
    admissions.append(reading.with_service(Service(wanted=1)), {})  # as before its next turn
    world.update(run="serve better", replicas=1)
    service = admissions.read(group).admission.service
    assert (service.version, service.update.version) == (1, 2)


def test_the_status_shows_an_update_as_soon_as_it_is_acknowledged():
    """Or a script that waits for the update to end would not wait at all."""
    world = World().start()
    world.update(run="serve better")
    assert status_of(world.target().jobs).next_version == 2


def test_replicas_keep_to_the_limits():
    world = World(limits={"total": {"machines": 2}})
    assert "no room for one more" in planning.plan(world.context, file()).warnings[0]
    world.start(replicas=3).go_on()
    assert (len(world.ready()), len(world.cloud.launches)) == (2, 2)
    world.run(900, tick_s=60)
    [page] = JobConditions().standing(world.context.mirror.current(), world.now)
    assert (page.kind, page.subject, page.name) == ("replicas_short", world.id, "chat")


def test_a_service_waits_for_its_parent():
    world = World()
    world.submit(name="train")
    parent = world.job_id
    world.start(after="train")
    assert {machine.job for machine in world.cloud.vms.values()} == {parent}
    world.job_id, done = parent, protocol.Exit(kind="succeeded", at=world.now, code=0)
    world.report(f"{parent}-1", sequence=999, attempt=1, ready_at=1, started_at=1, exit=done)
    assert len(world.go_on(20).ready()) == 2


def test_a_routing_record_that_a_job_has_overwritten_is_put_right():
    world = World().start()
    world.bucket.put(f"services/{world.id}", b"junk")
    world.run(62)
    assert world.routing().replicas == 2


def test_a_running_service_forgets_old_logs_and_keeps_what_its_machines_need():
    world = World().start(replicas=1)
    [job] = world.ready()
    gone, here = f"{job.id}-0", job.replica.instance
    old = ["logs/v1/1.attempt.1/0.log", f"visits/{gone}/gateways", f"visits/{here}/gateways"]
    for name in old:
        world.bucket.put(f"jobs/{job.id}/{name}", b"")
    janitor = Janitor(world.context)
    for _ in range(32):
        janitor.tick()
        world.bucket.put(f"jobs/{job.id}/logs/v1/1.attempt.1/9.log", b"")
        world.now += REPLICAS_EVERY_S
    left = {entry.key.removeprefix(f"jobs/{job.id}/") for entry in world.bucket.list("jobs/")}
    assert left & {*old, "logs/v1/1.attempt.1/9.log"} == {old[2], "logs/v1/1.attempt.1/9.log"}


def test_a_retired_service_comes_back_whole():
    world = World().start(replicas=3)
    commands.cancel(world.context, world.target())
    world.go_on()
    world.now += 31 * DAY + REVISIONS_STAY_S
    retire_old_jobs(world.context)
    world.run(4)
    assert world.context.mirror.current() == {}
    changes.resume(world.context, world.target())
    assert (len(world.go_on().ready()), len(world.target().jobs)) == (3, 3)


def test_what_cannot_be_done_to_a_service_is_refused_with_the_reason():
    world = World().start(service={"on_demand_base": 1})
    context, member = world.context, world.target("chat-1")
    plain = NewFile(JobFile(run="train"), {}, NO_UPLOADS)
    after = JobFile(run="true", after=("chat",))
    for deed, error in (
        (lambda: commands.cancel(context, member), "name the service"),
        (lambda: changes.resume(context, member), "name the service"),
        (lambda: changes.update_policy(context, member, Amend(priority=1)), "name the service"),
        (lambda: changes.update_policy(context, world.target(), Amend(work_s=1)), "only --budget"),
        (lambda: changes.update_code(context, world.target(), plain), "no `service`"),
        (lambda: submission.submit(context, after, {}, NO_UPLOADS), "never succeeds"),
        (lambda: planning.plan(World(gateway={}).context, file()), "need a gateway"),
    ):
        with pytest.raises(RequestError, match=error):
            deed()
    for market in ("spot", "on-demand"):
        assert world.target().with_a_machine().job.spec.market == market
        commands.evict(context, world.target(), 60, 0)
    with pytest.raises(WrongState, match="no ready replica"):
        commands.evict(context, world.target(), 60, 0)
