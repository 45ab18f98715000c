"""An acknowledgement in Alertmanager is a silence, which stops its reminders.

A silence is renewed with its alert and lapses with it, so none outlives the incident for long.
"""

import json
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from supervisor.alerts.endpoint import Endpoint
from supervisor.alerts.records import Alert
from supervisor.alerts.target import DeliveryError
from supervisor.times import rfc3339


class _State(Struct):
    state: str


class _Silence(Struct, rename="camel"):
    id: str
    starts_at: str
    comment: str
    status: _State


class Silences:
    """Looks its own up each time, so that one leader can carry on with another's."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def keep(self, alert: Alert, labels: Mapping[str, str], now: float, until: float) -> None:
        silence = {
            "matchers": [{"name": n, "value": v, "isRegex": False} for n, v in labels.items()],
            "startsAt": rfc3339(now),
            "endsAt": rfc3339(until),
            "createdBy": alert.acknowledged.by if alert.acknowledged else "spot-supervisor",
            "comment": _comment(alert),
        }
        for ours in self._of(alert)[:1]:
            silence |= {"id": ours.id, "startsAt": ours.starts_at}
        self._endpoint.request("POST", "/api/v2/silences", msgspec.json.encode(silence))

    def lift(self, alert: Alert) -> None:
        """Or it would hide the next incident that has this key."""
        for ours in self._of(alert):
            self._endpoint.request("DELETE", f"/api/v2/silence/{ours.id}")

    def _of(self, alert: Alert) -> list[_Silence]:
        query = {"filter": f"key={json.dumps(alert.key)}"}
        reply = self._endpoint.request("GET", "/api/v2/silences", query=query, read=True)
        try:
            found = msgspec.json.decode(reply, type=list[_Silence])
        except ValueError:
            raise DeliveryError("its list of silences cannot be read") from None
        return [s for s in found if s.comment == _comment(alert) and s.status.state != "expired"]


def _comment(alert: Alert) -> str:
    return f"Acknowledged in spot-supervisor: alert {alert.id}"
