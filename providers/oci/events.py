"""Reads preemption events from a stream, the only place where OCI announces them.

No consumer group is used: a new leader would wait for the group to notice that the old one died.
It reads the last minutes again instead, and a notice that is heard twice does no harm.
"""

import time
from base64 import b64decode
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated

import msgspec
import structlog

from providers.base import CloudEvent, Misconfigured, ProviderError
from providers.memo import Memo
from providers.oci.account import Account
from providers.oci.api import Model, memo

NOTICE_S = 120
PREEMPTION = "com.oraclecloud.computeapi.instancepreemptionaction"
POLL_S = 1  # a read returns at once, and a partition allows five a second
_PAUSE_AFTER_FAILURE_S = 3
_REREAD_S = NOTICE_S + 60
_BATCH = 1000

log = structlog.get_logger()


class Stream(Model):
    id: str
    partitions: int
    messages_endpoint: str

    def url(self, path: str) -> str:
        return f"{self.messages_endpoint}/20180418/streams/{self.id}/{path}"


class _Cursor(Model):
    value: str


class _Message(Model):
    offset: int
    value: str | None = None


class _Data(Model):
    resource_id: str


class _Kind(Model):
    event_type: str


class _Preemption(Model):
    event_time: Annotated[datetime, msgspec.Meta(tz=True)]
    data: _Data


def parse_event(body: bytes) -> CloudEvent | None:
    """None for an event of no interest. Raises ValueError for what is no event at all."""
    if msgspec.json.decode(body, type=_Kind).event_type != PREEMPTION:
        return None
    event = msgspec.json.decode(body, type=_Preemption)
    deadline = event.event_time.timestamp() + NOTICE_S
    return CloudEvent(cloud_id=event.data.resource_id, kind="eviction", deadline=deadline)


class EventStream:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._streams: Memo[Stream] = memo(60)
        self._cursors: dict[tuple[str, int], str] = {}  # by stream and partition
        self._due_at: dict[str, float] = {}

    def stream(self, region: str) -> Stream:
        def look_up() -> Stream:
            account, name = self._account, self._account.settings.event_stream or ""
            found = account.api.get_all(
                Stream,
                account.api.url("streaming", region, "streams"),
                compartmentId=account.compartment(region),
                name=name,
                lifecycleState="ACTIVE",
            )
            if not found:
                raise Misconfigured(
                    f"the compartment has no stream named {name} in {region}, so machines there "
                    "are taken without notice"
                )
            return found[0]

        return self._streams.get(region, None, look_up).value

    def receive(self, region: str) -> Iterator[CloudEvent]:
        wait_s = self._due_at.get(region, 0) - time.monotonic()
        time.sleep(min(max(wait_s, 0), POLL_S))
        if wait_s > POLL_S:
            return
        self._due_at[region] = time.monotonic() + POLL_S
        try:
            stream = self.stream(region)
            for partition in range(stream.partitions):
                yield from self.read(stream, partition)
        except ProviderError:
            self._due_at[region] = time.monotonic() + _PAUSE_AFTER_FAILURE_S
            raise

    def read(self, stream: Stream, partition: int) -> Iterator[CloudEvent]:
        # Put back only after the whole batch. So any failure, such as a cursor that has expired,
        # leads to a new one that covers every notice that still stands.
        cursor = self._cursors.pop((stream.id, partition), None) or self._open(stream, partition)
        query: dict[str, str | int] = {"cursor": cursor, "limit": _BATCH}
        reply = self._account.api.call("GET", stream.url("messages"), query)
        for message in reply.read(list[_Message]):
            try:
                event = parse_event(b64decode(message.value or ""))
            except (ValueError, RecursionError) as error:
                log.warning("skipped a stream's message", offset=message.offset, why=str(error))
                continue
            if event:
                yield event
        self._cursors[stream.id, partition] = reply.headers.get("opc-next-cursor", "")

    def _open(self, stream: Stream, partition: int) -> str:
        since = datetime.fromtimestamp(time.time() - _REREAD_S, UTC)
        body = {"partition": str(partition), "type": "AT_TIME", "time": f"{since:%FT%T}.000Z"}
        return self._account.api.call("POST", stream.url("cursors"), body=body).read(_Cursor).value
