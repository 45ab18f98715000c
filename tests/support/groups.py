"""The real daemon code for groups, in memory, with no threads and a clock that is moved by hand."""

import itertools

from msgspec.structs import replace

from supervisor.core.observations import Cancel
from supervisor.daemon.context import Context
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.operations import commands, submission
from supervisor.daemon.operations.job_parts import Uploads
from supervisor.daemon.reconcile.admitter import REREAD_S
from supervisor.daemon.state.rebuild import rebuild_if_needed
from supervisor.daemon.upkeep.admissions import fold_admissions
from supervisor.files.config import Config
from supervisor.files.job import JobFile
from tests.faults.memory_bucket import MemoryBucket
from tests.faults.memory_store import MemoryRedis, MemoryStore

NO_UPLOADS = Uploads(None, {})


class World:
    """No cloud has a machine, so an admitted member stays admitted until the test ends it."""

    def __init__(self):
        self.now = 1e9
        self.bucket = MemoryBucket(lambda: self.now)
        self.empty_redis()

    def empty_redis(self):
        self.redis = MemoryRedis(lambda: self.now)
        self.daemon = self.another_daemon()
        rebuild_if_needed(self.daemon)

    def another_daemon(self):
        return Context(
            config=Config(),
            store=MemoryStore(self.redis),
            bucket=self.bucket,
            access=BucketAccess(self.bucket.url),
            providers={},
            secrets_key="the key",
            clock=lambda: self.now,
        )

    def after_write(self, number, action, prefix=""):
        writes = itertools.count(1)

        def on_write(key, data):
            if key.startswith(prefix) and next(writes) == number:
                action()

        self.bucket.on_write = on_write

    def submit(self, secret_values=None, uploads=NO_UPLOADS, **file):
        file = JobFile.model_validate({"name": "array", "run": "train", **file})
        return submission.submit(self.daemon, file, secret_values or {}, uploads)

    def lead(self):
        self.now += REREAD_S
        submission.finish_abandoned(self.daemon)
        self.daemon.admitter.tick()

    def target(self, name="array"):
        return commands.find(self.daemon, name)

    def jobs(self):
        return sorted(
            (record.job for record in self.daemon.mirror.current().values()),
            key=lambda job: job.spec.group_index,
        )

    def active(self):
        return [job.spec.group_index for job in self.jobs() if job.admitted and not job.outcome]

    def end(self, index):
        self.daemon.reconciler.tell(self.jobs()[index].id, Cancel())

    def finish(self, job, outcome="succeeded"):
        """Records the outcome, as if the job had run."""
        record = self.daemon.mirror.current()[job]
        ended = replace(record.job, outcome=outcome, ended_at=self.now)
        self.daemon.records.append(replace(record, revision=record.revision + 1, job=ended))
        self.daemon.reconciler.tell(job)

    def fold(self):
        fold_admissions(self.daemon.admissions, self.daemon.mirror)

    def keys(self, prefix):
        return [entry.key for entry in self.bucket.list(prefix)]
