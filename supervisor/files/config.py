"""The daemon's configuration. No error from here quotes a secret, and no repr shows one."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    create_model,
    field_validator,
    model_validator,
)

from providers.local.settings import Settings as PlainLocalSettings
from providers.registry import CLOUDS, PROVIDERS, settings_model
from supervisor.alerts.settings import TargetSettings
from supervisor.files.errors import FileError
from supervisor.files.fields import (
    BUCKET_SCHEMES,
    Duration,
    PositiveDuration,
    Section,
    one_or_many,
    read_duration,
    shaped,
    text,
)
from supervisor.files.limits import Limits
from supervisor.files.reader import MAX_CHARACTERS, Document, Location, read_document
from supervisor.files.validation import Conflict, validate
from workers.storage.tunnels import split_address

CONFIG_NAME = "config.yaml"
SECRETS_KEY_FILE = "secrets.key"  # in the state folder, when none is configured

_REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_][A-Za-z0-9_]*)\}|\$\{")
_HOST_PORT = r"(?:\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})"
_SENTINEL = rf"redis\+sentinel://([^/]*@)?{_HOST_PORT}(,{_HOST_PORT})*/[^/?#\s]+(/[0-9]+)?"


def _secret(pattern: str, expected: str) -> AfterValidator:
    def check(secret: SecretStr) -> SecretStr:
        # A value read from a file or pasted from a console often ends in a newline.
        value = secret.get_secret_value().strip()
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be {expected}")
        return SecretStr(value)

    return AfterValidator(check)


def _bucket(value: str) -> str:
    scheme, is_url, rest = value.strip().partition("://")
    if not is_url and value.strip():
        return value
    if scheme.lower() == "file" and rest.startswith("/"):
        return unquote(rest)
    if scheme.lower() in BUCKET_SCHEMES and re.fullmatch(r"[\w.-]+(/[^/?#\s]+)*/*", rest):
        return f"{scheme.lower()}://{rest.rstrip('/')}"
    raise ValueError("should be s3://, gs:// or az://NAME[/PREFIX], file:///PATH, or a path")


def check_address(value: str) -> str:
    match = re.fullmatch(_HOST_PORT, value)
    if not match or int(match[1]) > 65535:
        raise ValueError("should be host:port, such as 127.0.0.1:8470")
    return value


def _dialable(value: str) -> str:
    match = re.fullmatch(_HOST_PORT, value)
    host, port = split_address(value) if match else ("", 0)
    if not 0 < port <= 65535 or not re.fullmatch(r"[^.]{1,63}(\.[^.]{1,63})*\.?", host):
        raise ValueError("should be host:port, such as spot.example.com:8471")
    if host in ("0.0.0.0", "::"):
        raise ValueError("should be an address that machines can dial; this one is for `listen`")
    return value


def _usable_port(url: SecretStr) -> SecretStr:
    if not url.get_secret_value().startswith("redis+sentinel:"):
        try:
            _ = urlsplit(url.get_secret_value()).port
        except ValueError:  # whose text quotes what may be part of a password
            raise ValueError("has a bad host or port; percent-encode any password") from None
    return url


Options = dict[str, Annotated[str, text(65_536)]]
WebUrl = Annotated[
    SecretStr,
    _secret(r"https?://[^/\s]+\S*", "an http:// or https:// URL"),
    AfterValidator(_usable_port),
]
Rate = Annotated[float, Field(ge=0, le=1e6)]


class LocalSettings(PlainLocalSettings):
    """The local provider knows nothing of how durations are written."""

    @field_validator("boot_time", "notice", mode="before")
    @classmethod
    def _read_duration(cls, value: Any) -> timedelta:
        return read_duration(value)


class _Providers(Section):
    local: LocalSettings | None = None

    def configured(self) -> dict[str, BaseModel]:
        return {name: settings for name, settings in self if settings is not None}

    @model_validator(mode="after")
    def _check_any(self) -> Self:
        if not self.configured():
            raise ValueError(f"names no provider; add one of {', '.join(PROVIDERS)}")
        return self


if TYPE_CHECKING:  # which providers there are is known only at run time
    Providers = _Providers
    ProviderName = str
else:
    Providers = create_model(
        "Providers",
        __base__=_Providers,
        **{name: (settings_model(name) | None, None) for name in CLOUDS},
    )
    ProviderName = Literal[PROVIDERS]


class TimingSection(Section):
    heartbeat: PositiveDuration = timedelta(seconds=10)
    cloud_poll: PositiveDuration | None = None  # None leaves it to each provider
    retry_max: PositiveDuration = timedelta(seconds=30)
    return_after: Duration = timedelta(minutes=5)
    silence_limit: PositiveDuration = timedelta(minutes=15)
    boot_limit: PositiveDuration | None = None  # None is an hour to boot, and six for `setup`
    gang_wait: PositiveDuration = timedelta(minutes=10)
    stop_grace: Duration = timedelta(minutes=2)
    prune_grace: Duration = timedelta(minutes=10)
    keep_history: PositiveDuration = timedelta(days=30)

    @model_validator(mode="after")
    def _check_silence(self) -> Self:
        if self.silence_limit <= self.heartbeat:
            raise Conflict(
                ("silence_limit",), "should be longer than heartbeat, or healthy machines would go"
            )
        return self


class GatewaySection(Section):
    address: Annotated[
        tuple[Annotated[str, text(260), AfterValidator(_dialable)], ...],
        BeforeValidator(one_or_many),
        Field(max_length=16),
    ] = ()
    listen: Annotated[str, AfterValidator(check_address)] | None = None
    separate: bool = False  # `supervisorctl gateway` runs it, and `serve` does not
    url: (  # at which clients reach the services, if a proxy stands in front
        Annotated[
            str,
            text(2000),
            shaped(r"https?://[^/?#@\s]+/?", "a URL with no path, such as https://llm.example.com"),
            AfterValidator(lambda url: url.rstrip("/")),
        ]
        | None
    ) = None

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if (self.listen or self.separate or self.url) and not self.address:
            raise ValueError("needs an `address`, where machines dial")
        return self

    def listen_address(self) -> tuple[str, int]:
        """By default the first address's port: on loopback if that is its host, else everywhere."""
        host, port = split_address(self.listen or self.address[0])
        is_loopback = re.fullmatch(r"localhost|127(\.[0-9]+){3}|::1", host)
        return (host if self.listen or is_loopback else ""), port


class UntrustedHostsSection(Section):
    """For providers whose hosts can read the machines on them."""

    role_arn: (
        Annotated[str, shaped(r"arn:[\w-]+:[!-~]{12,2000}", "an ARN, as arn:aws:iam::ID:role/NAME")]
        | None
    ) = None
    sts_endpoint: Annotated[str, shaped(r"https?://[^/\s]+/?", "an https:// URL")] | None = None
    credential_life: PositiveDuration = timedelta(hours=1)
    renew_every: PositiveDuration | None = None
    package_index: WebUrl | None = None
    allow_secrets: bool = False
    allow_broad_access: bool = False

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if not timedelta(minutes=15) <= self.credential_life <= timedelta(hours=12):
            raise Conflict(("credential_life",), "should be from 15m to 12h, as AssumeRole allows")
        if self.renewal_interval() > self.credential_life / 2:
            raise Conflict(("renew_every",), "should be at most half of credential_life")
        return self

    def renewal_interval(self) -> timedelta:
        return self.renew_every or self.credential_life / 6


class Config(Section):
    # The strictest rules for a tag's value are those of GCP's labels.
    name: Annotated[
        str, shaped("[a-z][a-z0-9-]{0,39}", "up to 40 of a-z, 0-9 and '-', starting with a letter")
    ] = "default"
    bucket: Annotated[str, text(4096), AfterValidator(_bucket)] | None = None
    bucket_options: Options = Field(default={}, repr=False)
    worker_bucket_options: dict[ProviderName, Options] = Field(default={}, repr=False)
    untrusted_hosts: UntrustedHostsSection = UntrustedHostsSection()
    redis: (
        Annotated[
            SecretStr,
            _secret(
                rf"rediss?://[^/\s]+(/[0-9]*)?(\?\S*)?|unix://([^/]*@)?/.+|{_SENTINEL}",
                "redis://HOST:PORT/DB, rediss://..., unix:///PATH or "
                "redis+sentinel://HOST:PORT,HOST:PORT/SERVICE/DB; percent-encode any password",
            ),
            AfterValidator(_usable_port),
        ]
        | None
    ) = None
    listen: Annotated[str, AfterValidator(check_address)] | None = None
    token: Annotated[SecretStr, _secret("[!-~]+", "ASCII, without spaces, not empty")] | None = None
    secrets_key: (
        Annotated[
            SecretStr,
            _secret("[ -~]{16,}", "at least 16 ASCII characters; try `openssl rand -hex 32`"),
        ]
        | None
    ) = None
    package_index: WebUrl | None = None
    dead_mans_url: WebUrl | None = None
    workers: int = Field(default=32, ge=1, le=1024)
    cloud_calls_per_second: Rate = 5
    api_requests_per_second: Rate = 200
    providers: Providers = Field(default_factory=lambda: Providers.model_validate({"local": {}}))
    alerts: Annotated[tuple[TargetSettings, ...], BeforeValidator(one_or_many)] = ()
    gateway: GatewaySection = GatewaySection()
    limits: Limits = Limits()
    timing: TimingSection = TimingSection()

    @field_validator("providers", mode="before")
    @classmethod
    def _bare_name_means_defaults(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: {} if settings is None else settings for name, settings in value.items()}

    def bucket_url(self, home: Path) -> str:
        """What `workers.storage.bucket.Bucket` takes."""
        return self.bucket or str(home / "bucket")

    def listen_address(self) -> tuple[str, int] | None:
        return None if self.listen is None else split_address(self.listen)


def load_config(path: Path | str | None, home: Path) -> Config:
    """Read `path`, or else config.yaml in the state folder; with neither, give the defaults."""
    if path is None and not os.path.lexists(home / CONFIG_NAME):
        return _with_absolute_paths(Config(), home, home)
    typed = read_document(Path(path or home / CONFIG_NAME))
    environment = _Environment(typed)
    document = Document(typed.path, environment.fill(typed.data, ()), typed.lines)
    if environment.problems:
        raise FileError("\n".join(environment.problems[:10]))
    try:
        config = validate(Config, document)
    except FileError as error:
        raise FileError(environment.hide(str(error))) from None
    return _with_absolute_paths(config, typed.path.parent, home)


def _with_absolute_paths(config: Config, beside: Path, home: Path) -> Config:
    def absolute(path: Path | str) -> str:
        return os.path.abspath(beside / os.path.expanduser(path))

    changes: dict[str, Any] = {}
    if config.bucket and "://" not in config.bucket:
        changes["bucket"] = absolute(config.bucket)
    if local := config.providers.local:
        folder = Path(absolute(local.folder)) if local.folder else home.absolute() / "local"
        local = local.model_copy(update={"folder": folder})
        changes["providers"] = config.providers.model_copy(update={"local": local})
    return config.model_copy(update=changes)


class _Environment:
    """Fills in `${NAME}` after parsing, so that a variable's value is never read as YAML."""

    def __init__(self, document: Document) -> None:
        self.problems: list[str] = []
        self._document = document
        self._used: dict[str, str] = {}
        self._characters = 0

    def fill(self, value: Any, location: Location) -> Any:
        if isinstance(value, dict):
            return {key: self.fill(item, (*location, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item, (*location, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            return _REFERENCE.sub(lambda match: self._look_up(match, location), value)
        return value

    def hide(self, message: str) -> str:
        """Put the names back where a message quotes what came from the environment."""
        for value in sorted(self._used, key=len, reverse=True):
            if len(value) >= 6:  # a shorter one is no secret, and would match ordinary words
                for spelling in (value, repr(value)[1:-1], repr(value[:60])[1:-1]):
                    message = message.replace(spelling, self._used[value])
        return message

    def _look_up(self, match: re.Match[str], location: Location) -> str:
        if match[0] == "$${":
            return "${"
        if value := os.environ.get(match[1] or ""):
            self._used[value] = match[0]
            self._characters += len(value)
            if self._characters > MAX_CHARACTERS:
                raise self._document.error(location, "variables add over the limit of 1 MiB")
            return value
        problem = (
            f"the variable {match[1]} is unset or empty; export it before starting"
            if match[1]
            else "only ${NAME} is understood; write $${ for a plain ${"
        )
        self.problems.append(self._document.describe(location, problem))
        return ""
