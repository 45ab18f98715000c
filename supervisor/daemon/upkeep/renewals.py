"""Renews the bucket credentials of machines on untrusted hosts, until their jobs let them go."""

from collections.abc import Callable
from typing import Protocol

from supervisor.core.state import Instance
from supervisor.daemon.batches import for_each_despite_errors
from supervisor.daemon.fleet.clouds import Clouds
from supervisor.daemon.fleet.untrusted import stored_task
from supervisor.daemon.reconcile.launch_requests import RequestBuilder
from supervisor.daemon.state.mirror import Mirror
from supervisor.files.config import Config
from workers.storage import protocol
from workers.storage.bucket import Bucket
from workers.storage.renewals import renewal_key

LOOK_EVERY_S = 1
RETRY_S = 15


class Parts(Protocol):
    bucket: Bucket
    builder: RequestBuilder
    clock: Callable[[], float]
    clouds: Clouds
    config: Config
    mirror: Mirror


class Renewals:
    """The schedule is only in memory, so a new leader renews them all at once."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._every_s = parts.config.untrusted_hosts.renewal_interval().total_seconds()
        self._due_at: dict[str, float] = {}  # by key
        self.providers = {
            name for name, each in parts.clouds.providers.items() if each.traits.is_untrusted
        }

    def tick(self) -> None:
        parts = self._parts
        held = {
            renewal_key(job, instance.id): (job, instance)
            for job, record in parts.mirror.current().items()
            for instance in record.job.instances
            if instance.offer.provider in self.providers
            and instance.exists
            and not (instance.released or instance.written_off)
        }
        now = parts.clock()
        # The second test is for a clock that has been set back.
        due = [key for key in held if not now < self._due_at.get(key, 0) <= now + self._every_s]
        for_each_despite_errors(lambda key: self._renew(key, *held[key]), due)
        if ended := self._due_at.keys() - held.keys():
            parts.bucket.delete(ended)
            self._due_at = {key: self._due_at[key] for key in held}

    def _renew(self, key: str, job: str, instance: Instance) -> None:
        parts = self._parts
        self._due_at[key] = parts.clock() + min(RETRY_S, self._every_s)
        renewal = parts.builder.untrusted_hosts.renewal(
            parts.clouds.get(instance.offer.provider),
            stored_task(parts.bucket, job, instance.version),
            instance.id,
            parts.builder.job_key(job),
        )
        parts.bucket.put(key, protocol.encode(renewal))
        self._due_at[key] = parts.clock() + self._every_s
