"""No machine is leaked, and none is destroyed or given up without cause."""

from supervisor.core.state import split_instance_id
from tests.faults.timeline import Violation


class Machines:
    def __init__(self, world, records):
        self._world, self._records = world, records
        self._met_outage = set()

    def outage(self, kinds):
        if "workers' bucket" in kinds:
            self._met_outage.update(vm.instance for vm in self._world.cloud.existing())

    def launching(self, job, instance):
        record = self._records.get(job)
        if record is None or split_instance_id(instance)[1] > record.job.launch_count:
            raise Violation(f"unrecorded launch: {instance}")

    def terminating(self, vm):
        if vm.agent is None:
            raise Violation(f"wrongly destroyed: {vm.instance} belongs to no job")
        instance = self._records[vm.job].job.instance(vm.instance)
        if instance and not instance.terminating:
            raise Violation(
                f"wrongly destroyed: no record says that {vm.instance} is finished with"
            )

    def changed(self, before, after):
        # A replica that has spent its allowance ends as a job would, but has no outcome.
        has_ended = after.replica and after.replica.ending and after.spec.budget is not None
        if after.outcome or (has_ended and self._world.checks.has_spent_allowance(after)):
            return
        for old in before.instances:
            new, vm = after.instance(old.id), self._world.cloud.vms.get(old.id)
            if vm is None or old.terminating or old.drill or not self._is_healthy(vm):
                continue
            if new is None and old.launched_at is not None:
                raise Violation(f"wrongly destroyed: {old.id} is alive, and was taken for gone")
            if new and not new.drill and self._is_wronged(new, vm.agent, before):
                raise Violation(f"wrongly destroyed: {old.id} was given up, and nothing ails it")

    def _is_healthy(self, vm):
        agent = vm.agent
        leaving = agent.report.leaving or (agent.report.sequence and not agent.running)
        return vm.state == "alive" and not vm.troubled and not leaving

    def _is_wronged(self, instance, agent, before):
        attempt = before.attempt
        working = attempt and instance.id in attempt.members and instance.id not in attempt.exits
        if not instance.written_off and not (instance.terminating and working and agent.attempt):
            return False
        # An outage for all excuses missing a deadline. It never excuses calling a machine silent.
        undisturbed = working and attempt.running_at is not None and attempt.stop != "now"
        # A node that is stopping waits for its peers' parts of the last save.
        peers = [self._world.cloud.vms[name].agent for name in attempt.members] if working else []
        held_up = instance.id in self._met_outage or any(peer.was_cut_off for peer in peers)
        return undisturbed or not held_up

    def left(self):
        cloud = self._world.cloud
        in_cloud = [vm.instance for vm in cloud.with_twins() if vm.agent and vm.state != "gone"]
        in_cloud += [request.instance for request in cloud.queued()]
        return in_cloud + [i.id for r in self._records.values() for i in r.job.instances]

    def demand_none_left(self):
        if left := self.left():
            raise Violation(f"leaked: the cloud or the records still hold {sorted(set(left))}")
