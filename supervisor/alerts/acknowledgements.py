"""Acknowledgements on their way to the ledger, which only the leader writes.

Any daemon stores one under its alert's id. It stays for as long as the alert is open, so neither a
change of leader nor a late write of the ledger loses it.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from supervisor.alerts.records import PREFIX, Acknowledgement, Alert
from workers.storage import protocol
from workers.storage.bucket import Bucket, TooLarge

_PREFIX = f"{PREFIX}acknowledged/"
_MAX_BYTES = 4096


class _Stored(protocol.Record, frozen=True, kw_only=True):
    acknowledgement: Acknowledgement


class Listed(NamedTuple):
    """What a key tells, so that one which the ledger has already need not be read."""

    alert: str
    at_ms: int
    key: str


def store(bucket: Bucket, alert: str, given: Acknowledgement) -> None:
    key = f"{_PREFIX}{alert}-{_ms(given)}"
    bucket.put(key, protocol.encode(_Stored(acknowledgement=given)))


def listed(bucket: Bucket) -> list[Listed]:
    """Oldest first for each alert."""
    keys = [(e.key, *e.key.removeprefix(_PREFIX).partition("-")) for e in bucket.list(_PREFIX)]
    return sorted(Listed(id, int(at), key) for key, id, _, at in keys if at.isdecimal())


def news(
    bucket: Bucket, stored: Iterable[Listed], alerts: Mapping[str, Alert]
) -> dict[str, Acknowledgement]:
    """Those that these alerts lack, by the alert's id."""
    found = {}
    for id, at_ms, key in {each.alert: each for each in stored}.values():
        if (alert := alerts.get(id)) and at_ms > _ms(alert.acknowledged):
            with suppress(protocol.BadRecord, TooLarge):
                data = bucket.get(key, _MAX_BYTES) or b""
                found[id] = protocol.decode(data, _Stored).acknowledgement
    return found


def applied(bucket: Bucket, alerts: list[Alert]) -> list[Alert]:
    """For a reader, who should not have to wait for the leader."""
    standing = {alert.id: alert for alert in alerts if alert.resolved_at is None}
    given = news(bucket, listed(bucket), standing) if standing else {}
    return [replace(a, acknowledged=given[a.id]) if a.id in given else a for a in alerts]


def _ms(given: Acknowledgement | None) -> int:
    return int(given.at * 1000) if given else -1
