"""Each version of a service's code and settings, from which any daemon can post a replica."""

from typing import Literal

from supervisor.core.admission.service_state import Terms
from supervisor.daemon.state.records import Profile
from workers.storage import protocol
from workers.storage.bucket import Bucket
from workers.storage.services import Routing
from workers.storage.versions import decode_whole

PREFIX = "service-versions/"


class ServiceVersion(protocol.Record, frozen=True, kw_only=True):
    """The profile and the task are made out to the service's id, and sealed under its key."""

    terms: Terms
    profile: Profile
    task: protocol.Task
    api: Literal["openai"] | None
    retry: bool
    wait_s: float

    def routing(self, revision: int, replicas: int, *, ended: bool = False) -> Routing:
        return Routing(
            revision=revision,
            replicas=replicas,
            api=self.api,
            retry=self.retry,
            wait_s=self.wait_s,
            ended=ended,
        )


def _key(service: str, number: int) -> str:
    return f"{PREFIX}{service}/{number}.json"


class ServiceVersions:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def begin(self, service: str, version: ServiceVersion) -> None:
        """It replaces what an earlier submit with the same key may have left half done."""
        self._bucket.put(_key(service, 1), protocol.encode(version))

    def add(self, service: str, number: int, version: ServiceVersion) -> bool:
        """False when the number is taken."""
        return self._bucket.create(_key(service, number), protocol.encode(version))

    def read(self, service: str, number: int) -> ServiceVersion:
        """Raises BadRecord."""
        data = self._bucket.get(_key(service, number), protocol.MAX_RECORD_BYTES)
        if data is None:
            raise protocol.BadRecord(f"{_key(service, number)} is missing from the bucket")
        return decode_whole(data, ServiceVersion)

    def delete(self, service: str) -> None:
        self._bucket.delete([entry.key for entry in self._bucket.list(f"{PREFIX}{service}/")])
