"""A model of workers/agent/main.py that speaks the real bucket protocol, and polls only on news."""

import math

from msgspec.structs import replace

from tests.faults.timeline import Alarm
from workers.agent import main as real
from workers.agent.watch import SHORTEST_NOTICE_S, _deadline
from workers.storage import protocol

LONGEST_BOOT_S = 40


class _Leave(Exception):
    pass


class _Noticed(Exception):
    pass


class Agent:
    def __init__(self, world, vm):
        self._world, self._timeline, self.vm = world, world.timeline, vm
        self.task, self._workload = world.task(vm.job, vm.version), world.workload(vm.job)
        self.skew_s = world.faults.worker_skew_s()
        self.report = protocol.Report(job=vm.job, instance=vm.instance, sequence=0, sent_at=0)
        self.control = protocol.Control(revision=-1)
        self.cut_off = 0  # how many faults keep it from the bucket
        self.was_cut_off = False
        self.attempt = self.uploads = None
        self.running = False
        self._control_data = None
        self._delivered = 0
        self._online_at = self._idle_since = self._shutdown_at = self._wake_at = math.inf
        self._main = self._live()
        self._alarm = Alarm(world.timeline, self._turn)
        self.boots_at = self._timeline.now + world.random.uniform(10, LONGEST_BOOT_S)
        self._timeline.at(self.boots_at, self._boot)

    def clock(self):
        return self._timeline.now + self.skew_s

    def is_online(self):
        return not self.cut_off and not self._world.faults.down["workers' bucket"]

    def poke(self, within_s=0):
        if self.running:
            self._alarm.set(self._timeline.now + within_s)

    def hear(self, notice):
        known = self.report.notice
        if known is None or _deadline(notice) < _deadline(known) - 1:
            self.update(notice=notice)
            self.poke(1)

    def hear_shutdown(self):
        self._shutdown_at = min(self._shutdown_at, self.clock() + SHORTEST_NOTICE_S)
        notice = self.report.notice
        if not (notice and notice.kind == "eviction") and not self.report.leaving:
            self.update(leaving="the machine is shutting down", shutting_down=True)
        self.poke()

    def restart(self):
        if not self.running:
            return
        if self.attempt:
            self.attempt.abandon()
            self.attempt = None
            self.update(exit=protocol.Exit(kind="interrupted", at=self.clock()))
        self._main = self._live()
        self.poke()

    def die(self):
        self.beat()
        self.running, self._main = False, None
        if self.attempt:
            self.attempt.abandon()
            self.attempt = None

    def beat(self):
        """Heartbeats are written when someone is about to look, or they are about to stop."""
        if self.running and self.is_online():
            self._online_at = self.clock()
            if self._delivered == self.report.sequence:
                self._put(protocol.heartbeat_key(self.vm.instance))

    def update(self, **fields):
        report = replace(self.report, **fields)
        if report != self.report:
            self.report = replace(report, sequence=report.sequence + 1)

    def reached(self, moment):
        """By its own clock. If not, it is woken then."""
        if moment <= self.clock() + 1e-3:
            return True
        self._wake_at = min(self._wake_at, moment)
        return False

    def until(self, done, check=lambda: None, timeout_s=math.inf):
        give_up_at = self.clock() + timeout_s
        while not done():
            check()
            if self.reached(give_up_at):
                return
            yield

    def pause(self, duration_s, check=lambda: None):
        return self.until(lambda: False, check, duration_s)

    def deadline(self):
        notice = self.report.notice
        return min(_deadline(notice) if notice else math.inf, self._shutdown_at)

    def reason_to_drop_everything(self):
        if self.vm.instance in self.control.dismissed:
            return "it was dismissed"
        if not self.is_online() and self.reached(self._online_at + self.task.offline_limit_s):
            return "the bucket is out of reach"
        return None

    def _boot(self):
        if self._main and (not self.vm.may_have_twin or self._claim()):
            self.running, self._online_at = True, self.clock()
            self.report = replace(self.report, sequence=self.report.sequence + 1)
            self.poke()

    def _claim(self):
        cloud, key = self._world.cloud, protocol.claim_key(self.vm.instance)
        if not self.is_online():
            self._timeline.after(10, self._boot)
        elif self._world.bucket.create(key, self.vm.cloud_id.encode()):
            cloud.put_first(self.vm)
            return True
        else:
            self._timeline.after(5, lambda: cloud.remove_from_inside(self.vm))
        return False

    def _count_down(self):
        end = self.control.run_ends.get(self.vm.instance)
        if end and self.reached(end.notice_at):
            now = self.clock()
            self.hear(protocol.Notice(kind="eviction", seen_at=now, deadline=end.at, planned=True))

    def _turn(self):
        if not self.running:
            return
        self._wake_at = math.inf
        if self.uploads and self.was_cut_off:
            next(self.uploads, None)  # a write that was waiting may land before any news is read
        if self.is_online():
            self._read_control()
        self._count_down()
        next(self._main, None)
        if self.uploads:
            next(self.uploads, None)
        if self.running and self.is_online() and self._delivered < self.report.sequence:
            self._send()
        self._alarm.set(self._wake_at - self.skew_s)

    def _read_control(self):
        data = self._world.bucket.get(protocol.control_key(self.vm.job), math.inf)
        if data is self._control_data or data is None:
            return
        self._control_data, control = data, protocol.decode(data, protocol.Control)
        if control.revision >= self.control.revision:
            if (dies_at := control.drills.get(self.vm.instance)) is not None:
                self.hear(protocol.Notice(kind="eviction", seen_at=self.clock(), deadline=dies_at))
            self.control = control

    def _send(self):
        self._put(protocol.heartbeat_key(self.vm.instance))
        self._world.checks.reported(self.vm, self.report)
        self._world.faults.tempt(self, self.report.exit.kind if self.report.exit else "report")
        if self.running and self.is_online():
            self._put(protocol.inbox_key(self.vm.instance, self.report.sequence))
            self._delivered = self.report.sequence
            if self.report.leaving or self.report.exit:
                self.poke()

    def _put(self, key):
        self._world.bucket.put(key, protocol.encode(replace(self.report, sent_at=self.clock())))

    def _live(self):
        try:
            yield from self._serve()
        except _Leave as reason:
            self.update(leaving=self.report.leaving or str(reason))
        except _Noticed:
            yield from self.until(
                lambda: (
                    self._shutdown_at < math.inf
                    or self.reason_to_drop_everything()
                    or self._is_out_of_budget()
                    or self.reached(self.deadline() + real.OVERSTAY_S)
                )
            )
        since = self.clock()

        def is_over():
            if self.reason_to_drop_everything() or self._is_out_of_budget():
                return self.reached(since + real.LAST_REPORT_LIMIT_S)
            return self.reached(min(self._shutdown_at, since + self.task.offline_limit_s))

        yield from self.until(lambda: self._delivered == self.report.sequence or is_over())
        self.die()
        if self._shutdown_at == math.inf:
            self._timeline.after(5, lambda: self._world.cloud.remove_from_inside(self.vm))

    def _serve(self):
        if self.report.leaving:
            raise _Leave
        if self.report.ready_at is None:
            yield from self._set_up()
        while True:
            self._idle_since = self.clock()
            yield from self.until(self._assignment, self._check)
            self._check()
            assignment = self._assignment()
            self.update(attempt=assignment.number, restored=None, started_at=None, exit=None)
            attempt = self.attempt = self._world.Attempt(self._world, self, assignment)
            ending = yield from attempt.run()
            self.attempt = None
            self._timeline.say(self.vm.instance, f"attempt {assignment.number}: {ending.kind}")
            leaving = self.report.leaving or real._reason_to_leave(attempt, ending)
            self.update(exit=ending, leaving=leaving)
            if leaving:
                raise _Leave

    def _set_up(self):
        yield from self.until(self.is_online, self._check)
        self._check()
        if self._workload.setup_failures_left:
            self._workload.setup_failures_left -= 1
            self._workload.setup_failures += 1
            self._world.troubles.note(self.vm.job, LONGEST_BOOT_S)
            self.update(setup_error="pip exited 1")
            raise _Leave("the job's setup failed")
        self.update(ready_at=self.clock(), address=self.vm.cloud_id)

    def _assignment(self):
        newest = self.control.attempt
        is_new = newest is not None and newest.number > self.report.attempt
        return newest if is_new and self.vm.instance in newest.members else None

    def _check(self):
        if reason := self.reason_to_drop_everything():
            raise _Leave(reason)
        if self.deadline() < math.inf:
            raise _Noticed
        if self._is_out_of_budget():
            raise _Leave("the budget ran out")
        if self.reached(self._idle_since + self.task.idle_limit_s):
            raise _Leave("it had no attempt to run")

    def _is_out_of_budget(self):
        stop_by = self.control.stop_by
        return stop_by is not None and self.reached(stop_by - real.BUDGET_MARGIN_S)
