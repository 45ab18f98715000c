"""Queued requests cost nothing, a run's end is foreseen, and one request runs on one machine."""

from tests.faults.agent import LONGEST_BOOT_S
from tests.faults.faults import MAX_WORKER_SKEW_S
from tests.faults.timeline import Violation
from tests.faults.troubles import WORKERS


class Requests:
    def __init__(self, world, records):
        self._world, self._records = world, records
        self._sent, self._seen_waiting = set(), set()
        self._runners = {}  # by instance id, the machine that has run the job under it

    def launching(self, instance):
        if instance in self._sent and not self._world.cloud.traits.has_launch_tokens:
            raise Violation(f"sent twice: {instance}, to a provider with no token")
        self._sent.add(instance)

    def running(self, vm):
        if self._runners.setdefault(vm.instance, vm) is not vm:
            raise Violation(f"second machine: two of them run {vm.job} as {vm.instance}")

    def withdrawing(self, machine):
        instance = self._records[machine.job].job.instance(machine.instance)
        if instance and not instance.terminating:
            raise Violation(f"wrongly destroyed: no record gives up the place of {instance.id}")

    def recorded(self, job):
        """Until the cloud dates a start, the controller reckons it from the agent's report."""
        world = self._world
        doubt_s = LONGEST_BOOT_S + (MAX_WORKER_SKEW_S if world.faults.max_daemon_skew_s else 0)
        waiting = {request.instance for request in world.cloud.queued()}
        self._seen_waiting.update(instance.id for instance in job.instances if instance.queued_at)
        starts = {instance.id: instance.launched_at for instance in job.instances}
        for name, at in (starts | {bill.instance: bill.launched_at for bill in job.bills}).items():
            vm = world.cloud.vms.get(name)
            # A listing does not say whether a request ran, if it ended before anyone saw it wait.
            if at is not None and vm is None and (name in waiting or name in self._seen_waiting):
                raise Violation(f"billed for nothing: {name} has not started")
            if at is not None and vm and vm.was_queued and at < vm.launched_at - doubt_s:
                raise Violation(f"billed for nothing: {name}, {vm.launched_at - at:.0f}s too soon")

    def run_ends(self, vm):
        """The controller's faults are no excuse, since the agent counts down by itself."""
        world, attempt = self._world, vm.agent.attempt
        is_working = attempt and attempt.training.started and not attempt.training.halted
        if is_working and not world.troubles.spans({WORKERS}, vm.launched_at, vm.ends_at):
            raise Violation(f"cut off: the run of {vm.instance} ended with no save asked for")
