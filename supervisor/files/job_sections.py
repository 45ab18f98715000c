"""The sections of a job file. Each attribute's docstring is its text in the JSON Schema."""

import posixpath
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, Self, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    model_validator,
)

from providers.registry import PROVIDERS
from supervisor.files.errors import shown
from supervisor.files.fields import (
    Duration,
    OrNever,
    PositiveDuration,
    Section,
    one_or_many,
    read_duration,
    shaped,
    text,
    typed_as,
    write_duration,
)
from supervisor.files.validation import Conflict
from supervisor.files.windows import window_minutes
from workers.storage.protocol import CheckpointFormat

MAX_NODES = 256
OUR_VARIABLES = frozenset(
    {"CHECKPOINT_DIR", "RESUME_FROM", "OUTPUT_DIR"}
    | {"NUM_NODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"}
)

Signal = Literal["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM"]

_WORD = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
_GB_PER_UNIT = {"": 1, "m": 1 / 1024, "g": 1, "t": 1024}
_STRINGS = {"type": "array", "items": {"type": "string"}}


def is_our_variable(name: str) -> bool:
    return name in OUR_VARIABLES or name.startswith("SPOT_")


def _not_ours(name: str) -> str:
    if is_our_variable(name):
        raise ValueError(f"{name} is set by spot-supervisor; use another name")
    return name


def _at_least(value: Any) -> Any:
    return value.strip().removesuffix("+") if isinstance(value, str) else value


def _gigabytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*(?:([mgt])(?:i?b?))?", value.lower())
    if not match:
        raise ValueError(f"{shown(value)} should be a size, such as 32, 32GB or 1TB")
    return float(match[1]) * _GB_PER_UNIT[match[2] or ""]


def _whole_gigabytes(value: Any) -> Any:
    size = _gigabytes(value)
    return -(-size // 1) if isinstance(size, float) else size


def _dollars(value: Any) -> Any:
    return value.removeprefix("$") if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _infra(value: str) -> str:
    provider, slash, rest = value.partition("/")
    place = provider.lower() + slash + rest
    if not re.fullmatch(rf"({'|'.join(PROVIDERS)})(/{_WORD}){{0,2}}", place):
        raise ValueError(
            f"{shown(value)} should be provider[/region[/zone]], where the provider is one of "
            + ", ".join(PROVIDERS)
        )
    return place


def _accelerator_list(value: Any) -> list[Any]:
    """`A100:8`, `{A100: 8}`, or a list of either."""
    items = []
    for item in one_or_many(value):
        if isinstance(item, dict) and "name" not in item:
            items += [
                name if count is None else {"name": name, "count": count}
                for name, count in item.items()
            ]
        else:
            items.append(item)
    return items


def _speed_mapping(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("should give each accelerator its speed, as in {A100: 1, H100: 2.2}")
    return value


def _signal(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return None if value.lower() == "none" else "SIG" + value.upper().removeprefix("SIG")


def _market(value: Any) -> Any:
    return (
        re.sub("^on[_ ]?demand$", "on-demand", value.lower()) if isinstance(value, str) else value
    )


def _deadline(value: Any) -> timedelta | datetime:
    if isinstance(value, str) and re.match("[0-9]{4}-", value):
        try:
            value = datetime.fromisoformat(re.sub(r"\s?(UTC|Z)$", "Z", value.upper()))
        except ValueError:
            raise ValueError(
                f"{shown(value)} is not a time; write it like 2030-01-31T09:00+01:00"
            ) from None
    if not isinstance(value, datetime):
        return read_duration(value)
    if value.tzinfo is None:
        raise ValueError("needs a time and its zone, as in 2030-01-31T09:00Z or ...T09:00+01:00")
    if not datetime(2000, 1, 1, tzinfo=UTC) <= value < datetime(3000, 1, 1, tzinfo=UTC):
        raise ValueError("should be in a year from 2000 to 2999")
    return value.astimezone(UTC).replace(microsecond=0)


def _write_deadline(value: timedelta | datetime) -> str:
    if isinstance(value, timedelta):
        return write_duration(value)
    return value.strftime("%Y-%m-%dT%H:%M:%S.000Z")


def _window(value: str) -> str:
    window_minutes([value])
    return value


def _timezone(value: str) -> str:
    try:
        ZoneInfo(value)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"{shown(value)} is not a known time zone; write it like Europe/Berlin or UTC"
        ) from None
    return value


def _at_most_a_day(value: timedelta) -> timedelta:
    if value > timedelta(days=1):
        raise ValueError("should be at most 24h, since the machines bill while they are held")
    return value


EnvName = Annotated[
    str,
    shaped(r"[A-Za-z_][A-Za-z0-9_]{0,127}", "a variable's name: letters, digits and '_'"),
    AfterValidator(_not_ours),
]
Image = Annotated[str, shaped(r"[A-Za-z0-9/][!-~]{0,999}", "an image's name, without spaces")]
MachineImage = Annotated[
    str, shaped(r"[A-Za-z0-9/]([ -~]{0,998}[!-~])?", "a machine image's id or name")
]
Dollars = Annotated[
    float, Field(gt=0, le=1e9), BeforeValidator(_dollars), typed_as("number", "string")
]
Deadline = Annotated[
    timedelta | datetime,
    BeforeValidator(_deadline),
    PlainSerializer(_write_deadline, when_used="json"),
    typed_as("string"),
]
Priority = Annotated[int, Field(ge=-1_000_000, le=1_000_000)]
NodeCount = Annotated[int, Field(ge=1, le=MAX_NODES)]


class Accelerator(Section):
    name: Annotated[str, shaped(_WORD, "an accelerator such as A100:8, or a list of them")]
    count: int = Field(default=1, ge=1, le=1024)

    @classmethod
    def long_form(cls, data: Any) -> Any:
        if not isinstance(data, str):
            return data
        match = re.fullmatch(r"([^:]*):\s*([0-9.]+)", data)
        return {"name": match[1].strip(), "count": match[2]} if match else {"name": data}

    def __str__(self) -> str:
        return f"{self.name}:{self.count}"


class Nodes(Section):
    """An elastic gang."""

    min: NodeCount
    """The job goes on while at least this many nodes remain."""
    max: NodeCount
    """The number of nodes to aim for."""

    @classmethod
    def long_form(cls, data: Any) -> Any:
        if isinstance(data, dict | Nodes):
            return data
        if not re.fullmatch("[0-9]{1,9}", str(data)) or not 1 <= int(data) <= MAX_NODES:
            raise ValueError(f"should be a number from 1 to {MAX_NODES}, or {{min: 2, max: 4}}")
        return {"min": data, "max": data}

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise Conflict(("min",), f"{self.min} is more than max, {self.max}; swap them")
        return self


class Container(Section):
    """An image, with a login for its registry."""

    image: Image
    """The image, as `docker run` takes it."""
    username: Annotated[str, shaped("[!-~]{1,256}", "a user name, without spaces")] | None = None
    """The user name for a private registry."""
    password_secret: str | None = None
    """The entry of `secrets` that holds the registry's password."""

    @classmethod
    def long_form(cls, data: Any) -> Any:
        return {"image": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check_login(self) -> Self:
        if (self.username is None) != (self.password_secret is None):
            raise ValueError("a login needs both username and password_secret")
        return self


class RankBy(Section):
    """How the members of a sweep or array are ordered."""

    metric: Annotated[str, Field(min_length=1), text(200)]
    """A name that the job writes to SPOT_METRICS_FILE. Its latest value counts."""
    goal: Annotated[Literal["min", "max"], BeforeValidator(_lower)]
    """Whether the lowest or the highest is best."""


class Resources(Section):
    """What each node must have, and where it may run."""

    accelerators: Annotated[
        tuple[Annotated[Accelerator, PlainSerializer(str, str, when_used="json")], ...],
        Field(max_length=64),
        BeforeValidator(_accelerator_list),
        typed_as("string", "object", {"type": "array", "items": {"type": ["string", "object"]}}),
    ] = ()
    """NAME:COUNT, or a list of which any will do."""
    speed: Annotated[
        dict[
            Annotated[str, shaped(rf"{_WORD}(:[0-9]{{1,4}})?", "an accelerator, such as H100")],
            Annotated[float, Field(ge=0.01, le=100)],
        ],
        BeforeValidator(_speed_mapping),
    ] = Field(default={}, max_length=64)
    """Accelerator: how fast the job runs on it. `policy.work` is time at speed 1, the default."""
    cpus: Annotated[
        float, Field(ge=0, le=100_000), BeforeValidator(_at_least), typed_as("number", "string")
    ] = 0
    """At least this many virtual CPUs."""
    memory: Annotated[
        float,
        Field(ge=0, le=1_000_000),
        BeforeValidator(lambda value: _gigabytes(_at_least(value))),
        typed_as("number", "string"),
    ] = 0
    """At least this much memory, in GB unless it has a unit."""
    instance_type: Annotated[
        tuple[Annotated[str, shaped(_WORD, "an instance type, such as g5.xlarge")], ...],
        Field(max_length=256),
        BeforeValidator(one_or_many),
        typed_as("string", _STRINGS),
    ] = ()
    """An instance type, or a list of which any will do."""
    disk_size: (
        Annotated[
            int,
            Field(ge=1, le=65_536),
            BeforeValidator(lambda value: _whole_gigabytes(_at_least(value))),
            typed_as("number", "string"),
        ]
        | None
    ) = None
    """The boot disk, in GB unless it has a unit. Default: the provider's."""
    image_id: MachineImage | None = None
    """The machine image. Default: the provider's."""
    infra: Annotated[
        tuple[Annotated[str, AfterValidator(_infra)], ...],
        Field(max_length=256),
        BeforeValidator(one_or_many),
        typed_as("string", _STRINGS),
    ] = ()
    """provider[/region[/zone]], or a list of them. Default: all that are configured."""
    reservation: (
        Annotated[str, shaped(r"[A-Za-z0-9/][!-~]{0,499}", "a reservation's id or name")] | None
    ) = None
    """Reserved capacity from which every machine comes. The market is then on-demand."""
    max_hourly_cost: Dollars | None = None
    """Dollars an hour for all the job's nodes together. Outranks the deadline."""

    def speeds(self) -> dict[str, float]:
        """With any speed given, every listed accelerator has one, so that the highest is known."""
        given = {name.lower(): speed for name, speed in self.speed.items()}
        names = {each.name.lower() for each in self.accelerators if str(each).lower() not in given}
        return given and dict.fromkeys(sorted(names), 1.0) | given

    @model_validator(mode="after")
    def _check_speed(self) -> Self:
        listed = {text.lower() for each in self.accelerators for text in (each.name, str(each))}
        seen = set()
        for name in self.speed:
            if name.lower() in seen:
                raise Conflict(("speed", name), "is given twice, in another case; keep one")
            # An instance type brings its own accelerator.
            if name.lower() not in listed and (self.accelerators or not self.instance_type):
                raise Conflict(("speed", name), "is not under accelerators; add it, or remove it")
            seen.add(name.lower())
        return self

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if self.image_id and self.image_id.startswith("docker:"):
            raise Conflict(("image_id",), "names a machine image; put this one under 'container'")
        return self


_SYSTEM_FOLDERS = ("", "bin", "etc", "home", "lib", "mnt", "opt", "root", "tmp", "usr", "var")


def _checkpoint_dir(value: str) -> str:
    path = posixpath.normpath(value.strip().replace("\\", "/"))
    if "$" in path:
        raise ValueError("is taken as written, with no variables; give the folder's own path")
    if ".." in path.split("/") or (
        path.startswith("~") and not path.startswith("~/") and path != "~"
    ):
        raise ValueError("should be in the workdir, under ~/, or an absolute path")
    if re.match("[A-Za-z][A-Za-z0-9+.-]*:/", path):
        raise ValueError("should be a folder on the machine; the bucket is chosen by `bucket`")
    if path in (".", "~") or path.strip("/") in _SYSTEM_FOLDERS:
        raise ValueError(
            "is emptied before each restore, so it has to hold only the saves; "
            "name a folder inside it"
        )
    return path


class Checkpoint(Section):
    """How checkpoints are recognised, asked for and kept."""

    format: Annotated[CheckpointFormat, BeforeValidator(_lower)] = "auto"
    """What a checkpoint is. `auto` and `file` store all of CHECKPOINT_DIR."""
    dir: Annotated[str, text(4096), AfterValidator(_checkpoint_dir)] | None = None
    """The folder in which the trainer saves, if it cannot be told. It becomes CHECKPOINT_DIR."""
    keep: int = Field(default=3, ge=1, le=10_000)
    """How many checkpoints stay in the bucket."""
    signal: Annotated[
        Signal | None,
        BeforeValidator(_signal),
        typed_as({"enum": [*get_args(Signal), "none"]}, "string", "null"),
    ] = "SIGTERM"
    """The signal that asks the trainer to save, or `none`."""
    page_after: Annotated[PositiveDuration | None, OrNever] = timedelta(hours=2)
    """Page when a running job has stored no new checkpoint for this long, or `never`."""


class Policy(Section):
    """What to pay for, and when to wake someone."""

    market: Annotated[Literal["spot", "flex", "on-demand"], BeforeValidator(_market)] = "spot"
    """Where the job runs by choice. Flex is queued, and then uninterrupted for a set time."""
    page_after: Duration = timedelta(minutes=15)
    """Page when the job has had no capacity for this long."""
    flex_after: Annotated[Duration | None, OrNever] = None
    """Fall back to flex after this long without spot capacity. Default: never."""
    on_demand_after: Annotated[Duration | None, OrNever] = None
    """Fall back to on-demand after this long without spot or flex capacity. Default: never."""
    deadline: Deadline | None = None
    """Finish by this time, or this long after submitting. Needs `work`; permits on-demand."""
    work: PositiveDuration | None = None
    """The job's compute time if it is never interrupted, at `resources.speed` 1."""
    budget: Dollars | None = None
    """Dollars for all attempts, and for all members of a sweep or array, together."""
    max_failures: int = Field(default=0, ge=0, le=10_000)
    """How many crashes to retry. Evictions do not count."""
    retry_on_exit_codes: Annotated[
        tuple[Annotated[int, Field(ge=1, le=255)], ...],
        Field(max_length=255),
        BeforeValidator(one_or_many),
        typed_as("integer", {"type": "array", "items": {"type": "integer"}}),
    ] = ()
    """Exit codes that are always retried, without counting toward `max_failures`."""
    start_window: Annotated[
        tuple[Annotated[str, text(100), AfterValidator(_window)], ...],
        Field(max_length=64),
        BeforeValidator(one_or_many),
        typed_as("string", _STRINGS),
    ] = ()
    """When the job may start, such as `[Mon-Fri 19:00-07:00, Sat-Sun]`. Default: at any time."""
    timezone: Annotated[str, text(64), AfterValidator(_timezone)] = "UTC"
    """The time zone of `start_window`, such as Europe/Berlin."""
    priority: Priority = 0
    """Higher goes first when a limit or a quota holds jobs back."""
    stall_after: Annotated[PositiveDuration | None, OrNever] = None
    """With no output, checkpoint or progress for this long, the job has crashed."""
    max_runtime: Annotated[PositiveDuration | None, OrNever] = None
    """Save and stop after this much running, all attempts together."""
    keep_failed: Annotated[Duration, AfterValidator(_at_most_a_day)] = timedelta()
    """Hold the machines for this long after a crash that ends the job, for a look. They bill."""
    notify: Annotated[
        tuple[Annotated[Literal["succeeded", "failed"], BeforeValidator(_lower)], ...],
        Field(max_length=8),
        BeforeValidator(one_or_many),
        typed_as("string", _STRINGS),
    ] = ()
    """The endings to announce to webhooks and Slack. A message, never a page."""
    page_after_failures: int = Field(default=0, ge=0, le=10_000)
    """How many members of a sweep or array may fail before anyone is paged."""

    def window_minutes(self) -> tuple[tuple[int, int], ...]:
        """[from, to) minutes since Monday 00:00 in `timezone`. Empty means at any time."""
        return window_minutes(self.start_window)

    @model_validator(mode="after")
    def _check_deadline(self) -> Self:
        if self.deadline is not None and self.work is None:
            raise Conflict(
                ("deadline",), "needs policy.work, the job's compute time if never interrupted"
            )
        return self
