"""A leader's real paging duties over real records, in memory and on a clock moved by hand."""

from msgspec.structs import replace

from supervisor.alerts import acknowledgements
from supervisor.alerts.records import read_alerts
from supervisor.api.alert_views import Briefing
from supervisor.api.caller import ADMIN
from supervisor.api.job_index import JobIndex
from supervisor.core.observations import Resume
from supervisor.daemon.leader import Leader
from tests.alerts.parts import FakeTarget
from tests.support.groups import World

DUTIES = ("pager", "acknowledgements", "notices", "alerts to")


class Chat(FakeTarget):
    takes_notices = True

    def __init__(self, name="chat"):
        super().__init__(name)
        self.notices = []
        self.notice_error = None

    def notify(self, notice, deployment, now):
        if self.notice_error:
            raise self.notice_error
        self.notices.append(notice)

    @property
    def told(self):
        return [(notice.job, notice.state) for notice in self.notices]


class Office(World):
    def __init__(self, *targets):
        super().__init__()
        self.targets = targets
        self.new_leader()

    def new_leader(self):
        self.leader = Leader(self.daemon, self.targets, self.bucket)
        self.duties = [duty for duty in self.leader.duties() if duty.name.startswith(DUTIES)]

    def run(self, ticks=3, step_s=1):
        for _ in range(ticks):
            self.now += step_s
            for duty in self.duties:
                duty.tick()

    def change(self, job, **fields):
        """As a decision would have stored it; the next one works out the job's conditions."""
        self.now += 1
        record = self.daemon.records.newest(job)
        record = replace(record, revision=record.revision + 1, job=replace(record.job, **fields))
        self.daemon.records.append(record)
        self.daemon.store.save(job, record)
        self.daemon.reconciler.tell(job)

    def succeed(self, job, **fields):
        self.change(job, outcome="succeeded", ended_at=self.now + 1, **fields)

    def fail(self, job, reason="the command exited with code 1", failure="job_failed", **fields):
        ending = {"outcome": "failed", "failure": failure, "ended_at": self.now + 1}
        self.change(job, reason=reason, **ending, **fields)

    def resume(self, job):
        self.daemon.reconciler.tell(job, Resume())

    def alerts(self):
        return acknowledgements.applied(self.bucket, read_alerts(self.bucket))

    def briefing(self, about="", caller=ADMIN):
        index = JobIndex(self.daemon.mirror, self.bucket)
        return Briefing(self.daemon.mirror.current(), index, caller, about, self.now)

    def brief(self, kind, about="", caller=ADMIN):
        [alert] = [a for a in self.alerts() if a.kind == kind and a.status == "firing"]
        return self.briefing(about, caller).brief(alert, 10)
