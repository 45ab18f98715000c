"""One daemon's real duties and reconciler, in one thread, on a clock that the test moves."""

import math
from collections import Counter

from providers import base
from supervisor.daemon.context import Context
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.leader import Duty, Leader
from supervisor.daemon.operations import submission
from supervisor.daemon.sources.clock_watch import ClockWatch
from supervisor.daemon.sources.prices import refresh_prices
from supervisor.daemon.state.rebuild import rebuild_if_needed
from supervisor.files.config import Config
from supervisor.files.job import JobFile
from tests.faults.daemon import EXPECTED, HeldCalls
from tests.faults.memory_bucket import MemoryBucket
from tests.faults.memory_store import MemoryRedis, MemoryStore
from workers.storage import protocol

NAME = "stepped"
START = 1_800_000_000.0


class Crash(BaseException):
    """The daemon dies here."""


class Cloud(base.Provider):
    """Its machines run nothing. Like GCP, it answers a repeated request as it did before."""

    name, listing_lag_s = NAME, 0

    def __init__(self, pools, clock):
        self.pools = [base.Pool(NAME, "north", f"zone{n}", "gpu") for n in range(pools)]
        self.room = Counter()
        self.launches = []  # when, and the request
        self.vms = {}
        self.before_reply = lambda request: None
        self._refused = set()
        self._clock = clock

    open = checks = None

    def regions(self):
        return ["north"]

    def offers(self, region, needs):
        terms = {"spot_price": 1, "on_demand_price": 3, "priced_at": START, "notice_s": 120}
        return [base.Offer(pool=pool, **terms) for pool in self.pools]

    def guest(self, pool, instance):
        return base.Guest(cloud=NAME, metadata_url="")

    def plan(self, order):
        asked = {"instance": order.instance, "job": order.job, "market": order.market}
        return asked | {"zone": order.pool.zone, "boot_script": order.boot_script}

    def launch(self, pool, request, job_key):
        name, now = request["instance"], self._clock()
        self.launches.append((now, request))
        if name not in self.vms:
            if name in self._refused or (request["market"] == "spot" and not self.room[pool.zone]):
                self._refused.add(name)
                self.before_reply(request)
                raise base.NoCapacity(f"none left (request {len(self.launches)})")
            self.room[pool.zone] -= request["market"] == "spot"
            asked = {key: request[key] for key in ("instance", "job", "market")}
            self.vms[name] = base.Machine(**asked, pool=pool, launched_at=now, cloud_id=name)
        self.before_reply(request)
        return self.vms[name]

    def machines(self, region):
        return list(self.vms.values())

    def terminate(self, pool, instance, *, abrupt=False):
        return self.vms.pop(instance, None) is not None


class SteppedDaemon:
    def __init__(self, pools=1, access=None, **settings):
        self.now, self.clock_error_s = START, 0
        self.config = Config.model_validate({"cloud_calls_per_second": 0, **settings})
        self.cloud = Cloud(pools, lambda: self.now)
        self.bucket, self.redis = MemoryBucket(lambda: self.now), MemoryRedis(lambda: self.now)
        self.access = access or BucketAccess(self.bucket.url, worker_options={NAME: {}})
        self.writes = []
        self.bucket.on_write = lambda key, data: self.writes.append((key, data))
        self.restart()
        rebuild_if_needed(self.context)

    def restart(self):
        self.context = context = Context(
            config=self.config,
            store=MemoryStore(self.redis),
            bucket=self.bucket,
            access=self.access,
            providers={NAME: self.cloud},
            secrets_key="stepped",
            clock=lambda: self.now + self.clock_error_s,
            calls=HeldCalls(),
        )
        leader = Leader(context, [], self.bucket)
        watch = ClockWatch(context.store, context.mirror, context.pools, context.clock)
        self._duties = [
            *leader.duties(),
            Duty("bucket probe", 10, leader.probe_bucket),
            Duty("clock", watch.interval_s, watch.tick),
            Duty("prices", 5, lambda: refresh_prices(context)),
        ]
        self._due_at = dict.fromkeys(self._duties, 0)

    def submit(self, **fields):
        file = JobFile.model_validate({"run": "train", **fields})
        known = set(self.context.mirror.current())
        submission.submit(self.context, file, {}, submission.Uploads(None, {}))
        [self.job_id] = set(self.context.mirror.current()) - known

    def report(self, instance, **fields):
        """As an agent does: its first report, number 0, is a heartbeat and nothing more."""
        report = protocol.Report(job=self.job_id, instance=instance, sent_at=self.now, **fields)
        self.bucket.put(protocol.heartbeat_key(instance), protocol.encode(report))
        if report.sequence:
            self.bucket.put(protocol.inbox_key(instance, report.sequence), protocol.encode(report))

    @property
    def events(self):
        revision = self.context.records.newest(self.job_id).revision
        return [event for _, event in self.context.records.events(self.job_id, 0, revision)]

    @property
    def job(self):
        return self.context.records.newest(self.job_id).job

    def run(self, seconds, until=lambda: False, tick_s=2):
        """Returns the time that it took. Duties tick every `tick_s` at most."""
        began = self.now
        while self.now < began + seconds and not until():
            for duty in self._duties:
                if self._due_at.get(duty, math.inf) <= self.now:  # a crash ends the old duties
                    self._due_at[duty] = self.now + max(duty.interval_s, tick_s)
                    self._do(duty.tick)
            for job in self.context.store.take_due(self.context.clock(), 100):
                self._do(lambda job=job: self.context.reconciler.reconcile(job))
            timers = [at - self.clock_error_s for at in self.redis.contents.due.values()]
            if not until():
                soonest = min(*timers, *self._due_at.values(), began + seconds)
                self.now = max(soonest, self.now + 0.001)
        return self.now - began

    def _do(self, action):
        try:
            action()
        except EXPECTED:
            pass
        except Crash:
            self.now += 5
            self.restart()
