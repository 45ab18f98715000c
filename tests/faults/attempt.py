"""A model of the agent's attempt. Its waits are generators, which are resumed on any news."""

import math

from tests.faults import storing
from workers.agent.attempt import UPLOAD_LIMIT_S, UPLOAD_SHARE
from workers.storage import protocol
from workers.storage.checkpoints.errors import RestoreFailed
from workers.storage.checkpoints.records import NO_CHECKPOINT, Serial, Start
from workers.storage.checkpoints.store import CheckpointStore


class _Halt(Exception):
    """Ends the attempt at once, as an interruption."""


class Attempt:
    machine_fault = None

    def __init__(self, world, agent, assignment):
        self._world, self._agent, self._assignment = world, agent, assignment
        self._job, self._rank = agent.vm.job, assignment.members.index(agent.vm.instance)
        self._store = CheckpointStore(world.bucket, self._job)
        self.training = world.training(self._job, assignment)
        self._taken_at = agent.clock()
        self._asked_at = None
        self._commit_before_stop = ...
        self._must_end_by = self._window_s = math.inf
        self._overtaken = self.ran_out_of_budget = False

    @property
    def was_last_try(self):
        return self._assignment.last_try

    def run(self):
        try:
            kind = yield from self._run()
        except _Halt:
            kind = "interrupted"
        except RestoreFailed:
            kind = "restore_failed"
        code = self.training.codes.get(self._rank)
        self.abandon()
        return protocol.Exit(kind=kind, at=self._agent.clock(), code=code, asked_at=self._asked_at)

    def abandon(self):
        self._agent.uploads = None
        self.training.left.add(self._rank)
        if self.training.started:
            self.training.kill(self._rank)
        self.training.poke()

    def _run(self):
        agent, training = self._agent, self.training
        yield from self._restore()
        agent.update(
            restored=training.restored and training.restored.manifest.commit,
            started_at=agent.clock(),
        )
        interrupted = yield from self._supervise()
        # The first node stores the last save, and the others wait for it.
        yield from agent.until(
            lambda: training.all_stored or (self._rank and 0 in training.left), self._check_storing
        )
        if interrupted:
            return "interrupted"
        if training.codes[self._rank]:
            return "crashed"
        if training.nodes > 1 and self._assignment.stop == "now":
            raise _Halt
        yield from agent.until(agent.is_online, self._check_storing)
        self._check_fence()
        return "succeeded"

    def _restore(self):
        agent, training, check = self._agent, self.training, self._check_may_start
        number = self._assignment.number
        self._world.checks.running(agent.vm, number)
        check()
        yield from agent.until(agent.is_online, check)
        if self._rank == 0:
            rewind, instance = self._assignment.rewind, agent.vm.instance
            training.restored = self._world.checks.restore(self._job, instance, rewind, number)
            self._world.faults.restoring(self._job)
        yield from agent.pause(training.workload.restore_s, check)
        yield from agent.until(agent.is_online, check)
        training.agents[self._rank] = agent
        training.poke()
        if self._rank:
            yield from agent.until(lambda: training.started, check)
            return
        yield from agent.until(lambda: len(training.agents) == training.nodes, check)
        yield from agent.until(agent.is_online, check)
        restored = training.restored
        base = restored.serial if restored else NO_CHECKPOINT
        self._world.bucket.create(self._store.keys.start(number), protocol.encode(Start(base=base)))
        self._world.checks.started(self._job, number, base)
        done_s = restored.manifest.commit.progress * training.workload.work_s if restored else 0
        training.start(done_s)
        for rank in training.left:
            training.kill(rank)
        agent.uploads = self._upload()

    def _supervise(self):
        """Returns whether the command was interrupted."""
        agent, training = self._agent, self.training

        def has_exited():
            return self._rank in training.codes

        yield from agent.until(lambda: has_exited() or self._must_stop(), self._check)
        if has_exited():
            in_gang = training.nodes > 1
            if in_gang and not training.codes[self._rank]:
                yield from agent.until(self._must_stop, self._check, 2 * agent.task.running_poll_s)
            stopped = (in_gang or training.codes[self._rank]) and self._must_stop()
            return bool(stopped) or agent.deadline() < math.inf
        self._asked_at = agent.clock()
        training.ask_to_save(self._rank)
        yield from agent.until(lambda: has_exited() or self._is_time_to_kill(), self._check)
        training.kill(self._rank)
        return True

    def _upload(self):
        """The first node's second thread."""
        agent, training = self._agent, self.training
        uploader = storing.Uploader(
            self._store, agent.vm.instance, self._assignment.number, training.restored
        )
        save, sequence = None, 0

        def gang_is_online():
            return training.left or all(peer.is_online() for peer in training.agents.values())

        while True:
            while training.save is save and 0 not in training.codes:
                yield
            if training.save is save:
                break
            save, sequence = training.save, sequence + 1
            yield from agent.until(agent.is_online)
            stored = uploader.store(save[0])
            yield from agent.pause(training.workload.upload_s)
            yield from agent.until(lambda: agent.is_online() and gang_is_online())
            if training.left:
                continue
            if self._store.has_started_after(self._assignment.number):
                self._overtaken = True
                agent.poke()
                return
            # An outage may begin between the look at the fence and the write.
            self._world.faults.tempt(agent, f"commit {sequence}")
            yield from agent.until(agent.is_online)
            self._commit(uploader, stored, sequence, *save)
        training.all_stored = True
        training.poke()

    def _commit(self, uploader, stored, sequence, done_s, saved_at):
        agent, training = self._agent, self.training
        commit = training.commit = protocol.Commit(
            attempt=self._assignment.number,
            sequence=sequence,
            name=f"save-{done_s:.0f}",
            size_bytes=1000,
            saved_at=saved_at + agent.skew_s,
            committed_at=agent.clock(),
            progress=min(done_s / training.workload.work_s, 1),
        )
        uploader.commit(stored, commit)
        self._world.checks.committed(self._job, Serial(commit.attempt, sequence))
        agent.update(commit=commit)
        training.poke()

    def _check_fence(self):
        if self._store.has_started_after(self._assignment.number):
            raise _Halt

    def _check_storing(self):
        self._check()
        if self._agent.reached(self._must_end_by - 3):
            raise _Halt

    def _check_may_start(self):
        self._check()
        if self._must_stop() or self._assignment.stop:
            raise _Halt

    def _check(self):
        newest = self._agent.control.attempt
        fenced = self._overtaken or (newest and newest.number > self._assignment.number)
        if fenced or self._agent.reason_to_drop_everything():
            raise _Halt
        self._catch_up()

    def _catch_up(self):
        agent, control = self._agent, self._agent.control
        if control.attempt and control.attempt.number == self._assignment.number:
            self._assignment = control.attempt
        if self._assignment.stop and self._commit_before_stop is ...:
            self._commit_before_stop = self.training.commit
        end_by = agent.deadline()
        if control.stop_by is not None:
            lead_s = min(self._assignment.stop_grace_s, (control.stop_by - self._taken_at) / 2)
            if agent.reached(control.stop_by - lead_s):
                self.ran_out_of_budget = True
                end_by = min(end_by, control.stop_by)
        if end_by < self._must_end_by:
            self._must_end_by, self._window_s = end_by, max(0, end_by - agent.clock())

    def _must_stop(self):
        self._catch_up()
        stop = self._assignment.stop
        return (
            self._agent.deadline() < math.inf
            or self.ran_out_of_budget
            or stop == "now"
            or (stop and self.training.commit is not self._commit_before_stop)
        )

    def _is_time_to_kill(self):
        self._catch_up()
        kill_at = self._must_end_by - min(UPLOAD_LIMIT_S, self._window_s * UPLOAD_SHARE)
        if self._assignment.stop:
            kill_at = min(kill_at, self._asked_at + self._assignment.stop_grace_s)
        return self._agent.reached(kill_at)
