"""Every page is sent and resolved."""

import math
from contextlib import contextmanager
from typing import NamedTuple

from supervisor.alerts.records import read_alerts
from supervisor.alerts.target import Target
from tests.faults.timeline import Violation
from tests.faults.troubles import CONTROLLER, PAGES

BUCKET_PAGED_WITHIN_S = 300
SENT_WITHIN_S = 60  # of being due


class Wrong(NamedTuple):
    kind: str
    subject: str  # a job, or a region
    machine: str = ""  # another machine's trouble starts a wait of its own


class OnCall(Target):
    """Knows an incident by its key, as paging services do."""

    def __init__(self, world):
        super().__init__("on-call")
        self._world = world
        self.open = {}

    def send(self, message):
        alert = message.alert
        self._world.timeline.say("on call", f"{message.status}: {alert.key}")
        if message.status == "firing":
            self.open[alert.key] = alert
        else:
            self.open.pop(alert.key, None)


class Pages:
    def __init__(self, world, records):
        self._world, self._records = world, records
        self._in_line_until = {}  # by job: when it last had no room at all under the limits

    def changed(self, before, job):
        if before.lacks_room and not any(before.permit.room):
            self._in_line_until[job.id] = self._world.timeline.now

    @contextmanager
    def expecting(self):
        """What is wrong at the start and still wrong at the end has been paged."""
        vms, before = set(self._world.cloud.vms), self._wrongs()
        yield
        launched = {vm.job for name, vm in self._world.cloud.vms.items() if name not in vms}
        for wrong in sorted(before & self._wrongs()):
            if wrong.kind == "no_capacity" and (
                wrong.subject in launched or self._has_just_left_the_line(wrong.subject)
            ):
                continue
            self._demand(wrong)

    def _has_just_left_the_line(self, job):
        """Its wait for capacity starts when it gets room."""
        waited_s = self._world.timeline.now - self._in_line_until.get(job, -math.inf)
        return waited_s < self._records[job].job.spec.page_after_s + SENT_WITHIN_S

    def bucket_is_out(self):
        """If it stays so, and nothing else hinders the controller or its pages, that is paged."""
        world, since = self._world, self._world.timeline.now

        def check():
            spans = world.troubles.spans({CONTROLLER, PAGES}, since, world.timeline.now)
            paged = any(alert.kind == "bucket_unreachable" for alert in world.on_call.open.values())
            if len(spans) == 1 and spans[0].end == math.inf and not paged:
                raise Violation("page not sent: bucket_unreachable")

        world.timeline.after(BUCKET_PAGED_WITHIN_S, check)

    def settled(self):
        self._demand_resolved({self._demand(wrong) for wrong in sorted(self._wrongs())})

    def finished(self):
        self._demand_resolved(())

    def _wrongs(self):
        cloud, wrongs = self._world.cloud, set()
        for vm in cloud.existing():
            instance = vm.agent and self._records[vm.job].job.instance(vm.instance)
            if vm.agent is None:
                wrongs.add(Wrong("unknown_instance", vm.pool.region))
            elif instance and instance.released_at and "terminate" in cloud.failing:
                wrongs.add(Wrong("terminate_failing", vm.job, vm.instance))
        for job in (record.job for record in self._records.values()):
            if job.failure and not job.removed:
                wrongs.add(Wrong(job.failure, job.id))
            if job.outcome or not job.admitted:
                continue
            stranded = not any(vm.job == job.id for vm in cloud.existing())
            if stranded and not job.is_held and not any(i.launched_at for i in job.instances):
                wrongs.add(Wrong("no_capacity", job.id))
            if self._world.timeline.now > (job.spec.deadline_at or math.inf):
                wrongs.add(Wrong("deadline_at_risk", job.id))
        return wrongs

    def _demand(self, wrong):
        """Jobs join an incident with no new page, so the ledger says whom an open page covers."""
        for alert in read_alerts(self._world.bucket):
            about = wrong.subject in alert.jobs or alert.key.endswith(f"/{wrong.subject}")
            stands = alert.resolved_at is None and alert.key in self._world.on_call.open
            if alert.kind == wrong.kind and about and stands:
                return alert.key
        raise Violation(f"page not sent: {wrong.kind} for {wrong.subject}")

    def _demand_resolved(self, standing):
        for key in self._world.on_call.open:
            if key not in standing:
                raise Violation(f"page not resolved: {key}")
