"""The entries under `alerts:` in the configuration.

URLs are kept as secrets, because many services put the credential in the path.
"""

import base64
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, model_validator

from supervisor.core.conditions import Severity


def _filled(secret: SecretStr) -> SecretStr:
    # A value pasted from a console or read from a file often ends in a newline.
    value = secret.get_secret_value().strip()
    if not value:
        raise ValueError("is empty; give it a value or remove the key")
    return SecretStr(value)


def _http_url(url: SecretStr) -> SecretStr:
    value = url.get_secret_value()
    try:
        parts = urlsplit(value)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or any(character.isspace() for character in value):
        raise ValueError("must be an http:// or https:// URL with a host and no spaces")
    return url


def signing_key(secret: SecretStr) -> bytes:
    value = secret.get_secret_value()
    if not value.startswith("whsec_"):
        return value.encode()
    encoded = value.removeprefix("whsec_").rstrip("=")
    return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)


def _signing_secret(secret: SecretStr) -> SecretStr:
    try:
        key = signing_key(secret)
    except ValueError:
        key = b""
    if not key:
        raise ValueError("starts with whsec_, so the rest must be base64; copy it again")
    return secret


Secret = Annotated[SecretStr, AfterValidator(_filled)]
SecretUrl = Annotated[Secret, AfterValidator(_http_url)]


class _Target(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")
    severities: tuple[Severity, ...] = Field(("critical", "warning"), min_length=1)


class _ChatTarget(_Target):
    """One that can also be told of jobs that have ended, by `policy.notify`."""

    severities: tuple[Severity, ...] = ("critical", "warning")
    notify: bool | None = None

    @property
    def takes_notices(self) -> bool:
        # One that hears only of critical alerts most likely leads to a pager.
        return "warning" in self.severities if self.notify is None else self.notify

    @model_validator(mode="after")
    def _gets_something(self) -> Self:
        if not self.severities and not self.notify:
            raise ValueError("with no `severities` it would get nothing; set `notify: true`")
        return self


class WebhookSettings(_ChatTarget):
    type: Literal["webhook"]
    url: SecretUrl
    secret: Annotated[Secret, AfterValidator(_signing_secret)] | None = None


class PagerDutySettings(_Target):
    type: Literal["pagerduty"]
    routing_key: Secret
    url: SecretUrl = SecretStr("https://events.pagerduty.com/v2/enqueue")


class SlackSettings(_ChatTarget):
    type: Literal["slack"]
    url: SecretUrl


class AlertmanagerSettings(_Target):
    type: Literal["alertmanager"]
    url: SecretUrl  # the server's root, without /api/v2/alerts


class AppriseSettings(_Target):
    type: Literal["apprise"]
    url: Secret


TargetSettings = Annotated[
    WebhookSettings | PagerDutySettings | SlackSettings | AlertmanagerSettings | AppriseSettings,
    Field(discriminator="type"),
]
