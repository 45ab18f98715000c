"""Machines that the cloud calls alive, but whose agents have long been silent.

Silence is measured on the bucket's clock, up to a write of our own. So a machine is called silent
only when the bucket has shown that it takes writes, whatever this daemon's clock says.
"""

import math
from collections.abc import Callable
from typing import Protocol

import structlog

from supervisor.core.observations import Silent
from supervisor.core.state import split_instance_id
from supervisor.daemon.reconcile.agent_reports import last_report
from supervisor.daemon.sources.bucket_health import BucketHealth, probe
from supervisor.daemon.state.mirror import Mirror
from supervisor.daemon.state.store import Envelope, Store
from supervisor.files.config import Config
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError

ORPHANS_STAY_S = 7 * 86400
RECOVERY_S = 120  # for agents to be heard again, after the bucket was down for them too

log = structlog.get_logger()


class Parts(Protocol):
    bucket: Bucket
    clock: Callable[[], float]
    config: Config
    mirror: Mirror
    store: Store


class HeartbeatSource:
    def __init__(self, parts: Parts, health: BucketHealth) -> None:
        self._parts = parts
        self._health = health
        timing = parts.config.timing
        self._limit_s = timing.silence_limit.total_seconds()
        # An outage shorter than this cannot make a healthy machine look silent.
        self._harmless_gap_s = (self._limit_s - timing.heartbeat.total_seconds()) / 2
        self.interval_s = min(self._harmless_gap_s / 2, 60)
        self._probed_at = self._watched_since = -math.inf
        self._healthy_since: float | None = None

    def tick(self) -> None:
        parts = self._parts
        now = probe(parts.bucket)
        steady = self._watched_s(now) >= min(self._limit_s, RECOVERY_S)
        heard_at = {e.key: e.modified_at for e in parts.bucket.list(protocol.HEARTBEATS)}
        records, unreadable = parts.mirror.snapshot()
        silent = []
        for job, record in records.items():
            for instance in record.job.instances:
                last = heard_at.pop(protocol.heartbeat_key(instance.id), now)
                if steady and now - last > self._limit_s and not instance.terminating:
                    try:
                        report = last_report(parts.bucket, instance.id)
                    except BucketError as why:  # the next tick tries again, and the others go on
                        log.warning("cannot read a heartbeat", instance=instance.id, error=str(why))
                        continue
                    silent.append((job, Envelope(Silent(instance=instance.id, last_report=report))))
        parts.store.post(silent, parts.clock())

        # The rest are of machines that are gone, or that no job knows and a person must look at.
        finished = []
        for key, at in heard_at.items():
            named = split_instance_id(key.removeprefix(protocol.HEARTBEATS).removesuffix(".json"))
            if named and named[0] in unreadable:
                continue
            if (named and named[0] in records) or now - at > ORPHANS_STAY_S:
                finished.append(key)
        parts.bucket.delete(finished)

    def _watched_s(self, now: float) -> float:
        """How long the bucket has been seen to work. A hang, ours or its own, shows as a gap."""
        healthy_since = self._health.healthy_since
        failed = healthy_since is None or healthy_since != self._healthy_since
        if failed or now - self._probed_at > self._harmless_gap_s:
            self._watched_since = now
        self._probed_at, self._healthy_since = now, healthy_since
        return now - self._watched_since
