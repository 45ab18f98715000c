"""Groups that are being submitted. One write makes a group exist, before any of its members."""

from typing import Any

from supervisor.core.state import ADMIN
from workers.storage import protocol
from workers.storage.bucket import Bucket
from workers.storage.versions import decode_whole

PREFIX = "submits/"


class Submit(protocol.Record, frozen=True, kw_only=True):
    """All that any daemon needs to record the members. Deleted once they are all recorded."""

    id: str
    at: float
    file: dict[str, Any]
    sealed_secrets: str | None  # under the key of `id`
    workdir_archive: str | None
    mount_archives: dict[str, str]
    user: str = ADMIN
    start_from: protocol.Mount | None = None
    checkpoint: protocol.Commit | None = None  # to start from, as copied under `id`
    parent: str | None = None  # the job that it was copied from


def _key(group: str) -> str:
    return f"{PREFIX}{group}.json"


class Submits:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def begin(self, submit: Submit) -> None:
        self._bucket.put(_key(submit.id), protocol.encode(submit))

    def end(self, group: str) -> None:
        self._bucket.delete([_key(group)])

    def is_open(self, group: str) -> bool:
        return self._bucket.stat(_key(group)) is not None

    def all_open(self) -> list[str]:
        return [e.key.removeprefix(PREFIX).removesuffix(".json") for e in self._bucket.list(PREFIX)]

    def read(self, group: str) -> Submit | None:
        data = self._bucket.get(_key(group), protocol.MAX_RECORD_BYTES)
        return None if data is None else decode_whole(data, Submit)
