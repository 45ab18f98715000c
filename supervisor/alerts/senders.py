"""Each service's own format."""

import base64
import hashlib
import hmac
import re
from contextlib import suppress
from html import escape
from itertools import islice
from typing import TYPE_CHECKING

import msgspec

from supervisor.alerts import notices, wording
from supervisor.alerts.endpoint import Endpoint
from supervisor.alerts.notices import Notice
from supervisor.alerts.settings import (
    AlertmanagerSettings,
    AppriseSettings,
    PagerDutySettings,
    SlackSettings,
    WebhookSettings,
    signing_key,
)
from supervisor.alerts.silences import Silences
from supervisor.alerts.target import DeliveryError, Target
from supervisor.alerts.wording import Message
from supervisor.times import rfc3339

if TYPE_CHECKING:
    import apprise


_PAGERDUTY_ACTIONS = {"firing": "trigger", "acknowledged": "acknowledge", "resolved": "resolve"}


class _HttpTarget(Target):
    def __init__(
        self,
        name: str,
        settings: WebhookSettings | PagerDutySettings | SlackSettings | AlertmanagerSettings,
    ) -> None:
        super().__init__(name, settings.severities)
        self._endpoint = Endpoint(settings.url.get_secret_value())

    def check(self) -> str:
        return self._endpoint.connect()

    def _post(self, document: object, path: str = "") -> None:
        self._endpoint.request("POST", path, msgspec.json.encode(document))


def signature(key: bytes, message_id: str, sent_at: int, body: bytes) -> str:
    digest = hmac.digest(key, f"{message_id}.{sent_at}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


class Webhook(_HttpTarget):
    """Standard Webhooks."""

    def __init__(self, name: str, settings: WebhookSettings) -> None:
        super().__init__(name, settings)
        self._key = signing_key(settings.secret) if settings.secret else None
        self.takes_notices = settings.takes_notices

    def send(self, message: Message) -> None:
        data = wording.as_json(message.alert) | {
            "deployment": message.deployment,
            "text": f"{wording.headline(message)}\n{wording.body(message)}",
        }
        self._event(message.id, f"alert.{message.status}", message.happened_at, data, message.now)

    def notify(self, notice: Notice, deployment: str, now: float) -> None:
        text = notices.text(notice, deployment)
        data = notices.as_json(notice) | {"deployment": deployment, "text": text}
        self._event(notice.message_id, f"job.{notice.state}", notice.ended_at, data, now)

    def _event(self, id: str, type: str, at: float, data: object, now: float) -> None:
        body = msgspec.json.encode({"type": type, "timestamp": rfc3339(at), "data": data})
        sent_at = int(now)
        headers = {"webhook-id": id, "webhook-timestamp": str(sent_at)}
        if self._key:
            headers["webhook-signature"] = signature(self._key, id, sent_at, body)
        self._endpoint.request("POST", body=body, headers=headers)


class PagerDuty(_HttpTarget):
    """Events API v2."""

    takes_acknowledgements = True
    MAX_SUMMARY_BYTES = 1024
    MAX_DEDUP_KEY_BYTES = 255
    LISTED_JOB_IDS = 1000  # well inside the 512 KB that an event may have

    def __init__(self, name: str, settings: PagerDutySettings) -> None:
        super().__init__(name, settings)
        self._routing_key = settings.routing_key

    def send(self, message: Message) -> None:
        alert = message.alert
        # By key, not id: a daemon that pages again without its ledger joins the same incident.
        dedup_key = f"{message.deployment}/{alert.key}"
        if len(dedup_key.encode()) > self.MAX_DEDUP_KEY_BYTES:
            dedup_key = hashlib.sha256(dedup_key.encode()).hexdigest()
        event: dict[str, object] = {
            "routing_key": self._routing_key.get_secret_value(),
            "event_action": _PAGERDUTY_ACTIONS[message.status],
            "dedup_key": dedup_key,
        }
        if message.status == "firing":
            summary = wording.headline(message).encode()[: self.MAX_SUMMARY_BYTES]
            job_ids = list(islice(alert.jobs, self.LISTED_JOB_IDS))
            event["client"] = "spot-supervisor"
            event["payload"] = {
                "summary": summary.decode(errors="ignore"),
                "source": message.deployment,
                "severity": alert.severity,
                "timestamp": rfc3339(alert.since),
                "class": alert.kind,
                "custom_details": {**wording.facts(message), "Job ids": job_ids},
            }
        self._post(event)


class Slack(_HttpTarget):
    """An incoming webhook."""

    spacing_s = 1
    MAX_TEXT = 4000
    MAX_LINE = 1000

    def __init__(self, name: str, settings: SlackSettings) -> None:
        super().__init__(name, settings)
        self.takes_notices = settings.takes_notices

    def send(self, message: Message) -> None:
        self._say(f"{wording.headline(message)}\n{wording.body(message)}")

    def notify(self, notice: Notice, deployment: str, now: float) -> None:
        self._say(notices.text(notice, deployment))

    def _say(self, plain: str) -> None:
        # Each line is cut too, so that long job names cannot push out the next step.
        lines = plain.split("\n")
        text = "\n".join(_cut(escape(line, quote=False), self.MAX_LINE) for line in lines)
        text = _cut(text, self.MAX_TEXT)
        self._post({"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False})


class Alertmanager(_HttpTarget):
    """API v2. It keeps alerts in memory only and lets them lapse, so they are repeated."""

    repeat_s = 60
    takes_acknowledgements = True
    LAPSES_AFTER_S = 300  # stated, so that the server's resolve_timeout does not matter

    def send(self, message: Message) -> None:
        alert = message.alert
        firing = message.status != "resolved"
        labels = {
            "alertname": alert.kind,
            "severity": alert.severity,
            "service": "spot-supervisor",
            "deployment": message.deployment,
            "key": alert.key,
        }
        ends_at = message.now + self.LAPSES_AFTER_S if firing else message.happened_at
        entry = {
            "labels": labels,
            "annotations": {"summary": alert.summary, "description": wording.body(message)},
            "startsAt": rfc3339(min(alert.opened_at, ends_at)),
            "endsAt": rfc3339(ends_at),
        }
        self._post([entry], "/api/v2/alerts")
        if message.status == "acknowledged":
            Silences(self._endpoint).keep(alert, labels, message.now, ends_at)
        elif alert.acknowledged:
            with suppress(DeliveryError):  # the alert itself got through, and a silence lapses
                if firing:
                    Silences(self._endpoint).keep(alert, labels, message.now, ends_at)
                else:
                    Silences(self._endpoint).lift(alert)

    def check(self) -> str:
        self._endpoint.request("GET", "/api/v2/status")
        return "its API answers"


class Apprise(Target):
    """Any service that the apprise package knows. It is imported on use, being optional."""

    def __init__(self, name: str, settings: AppriseSettings) -> None:
        super().__init__(name, settings.severities)
        self._url = settings.url

    def send(self, message: Message) -> None:
        firing = "failure" if message.alert.severity == "critical" else "warning"
        sent = self._open().notify(
            title=_without_mentions(wording.headline(message)),
            body=_without_mentions(wording.body(message)),
            notify_type=firing if message.status == "firing" else "success",
            body_format="text",
        )
        if not sent:
            raise DeliveryError("apprise could not deliver it; try the URL with `apprise -vv`")

    def check(self) -> str:
        self._open()
        return "apprise understands the URL; nothing was sent"

    def _open(self) -> "apprise.Apprise":
        try:
            import apprise
        except ImportError:
            raise DeliveryError("apprise is missing; install spot-supervisor[apprise]") from None
        services = apprise.Apprise()
        if not services.add(self._url.get_secret_value()):
            raise DeliveryError("apprise does not understand the URL")
        return services


def _cut(escaped: str, limit: int) -> str:
    return escaped if len(escaped) <= limit else re.sub(r"&\w*$", "", escaped[: limit - 1]) + "…"


def _without_mentions(text: str) -> str:
    """Chat services differ in how they escape, but a zero-width space breaks every mention."""
    return text.replace("@", "@\u200b").replace("<!", "<\u200b!")
