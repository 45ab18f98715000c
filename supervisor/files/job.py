"""The job file, which is also the body of the API's request to submit a job."""

import itertools
import math
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from supervisor.files.errors import FileError, shown
from supervisor.files.fields import (
    BUCKET_SCHEMES,
    Section,
    check_text,
    one_or_many,
    shaped,
    text,
    typed_as,
)
from supervisor.files.job_sections import (
    Checkpoint,
    Container,
    EnvName,
    Nodes,
    Policy,
    RankBy,
    Resources,
)
from supervisor.files.reader import MAX_FILE_BYTES, Document, read_document
from supervisor.files.service_section import NOT_FOR_SERVICES, Service
from supervisor.files.validation import Conflict, validate

MAX_MEMBERS = 10_000
MAX_GROUP_BYTES = 256 * 1024 * 1024
MAX_NAME_CHARACTERS = 100
# Linux refuses a single argument or variable of more than 128 KiB.
MAX_TEXT_BYTES = 100_000
_BYTES_PER_VARIABLE = 64

# Control characters, line breaks, surrogates, and marks that reverse the text around them.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def is_url(source: str) -> bool:
    """Whether a source of `file_mounts` is in a bucket, and not on the submitter's disk."""
    return bool(re.match("[A-Za-z][A-Za-z0-9+.-]*://", source))


class JobSource(NamedTuple):
    job: str  # an id or a name
    part: Literal["output", "checkpoint"]


def job_source(source: str) -> JobSource | None:
    """What a `job://` source of `file_mounts` names."""
    if match := re.fullmatch("job://(.+)/(output|checkpoint)/?", source):
        return JobSource(_name(match[1]), "output" if match[2] == "output" else "checkpoint")
    return None


def _name(value: str) -> str:
    name = unicodedata.normalize("NFC", value).strip()
    if not 0 < len(name) <= MAX_NAME_CHARACTERS or _UNPRINTABLE.search(name):
        raise ValueError(f"should be 1 to {MAX_NAME_CHARACTERS} printable characters on one line")
    return name


def _not_blank(value: str) -> str:
    if not value.strip():
        raise ValueError("is empty; give it a value")
    return value


def _env_value(value: Any) -> Any:
    if value is None:
        raise ValueError('has no value; give it with --env NAME=VALUE, or write "" for none')
    # A float or boolean from JSON has already lost its spelling, so only integers are converted.
    return str(value) if type(value) is int else value


def _secret_names(value: Any) -> Any:
    names = one_or_many(value)
    # Checked here so that a value typed beside its name is never echoed.
    if not all(isinstance(name, str) and not re.search("[=: ]", name) for name in names):
        raise ValueError("should list names only, as in [HF_TOKEN]; export the values instead")
    return names


def _mount_path(value: str) -> str:
    path = PurePosixPath(value)
    if ".." in path.parts or str(path) in (".", "/", "//", "~"):
        raise ValueError("should be a file or folder of its own, without '..', such as data")
    return value


def _cache_path(value: str) -> str:
    path = str(PurePosixPath(_mount_path(value)))
    if re.search(r"[$*?\n]", path) or re.match("~[^/]", path) or is_url(value):
        raise ValueError(
            "should be a plain path on the machine, such as .venv or ~/.cache/pip; "
            "variables, patterns and ~USER are not filled in"
        )
    return re.sub("^//", "/", path)


def _cache_paths(value: Any, read_paths: ValidatorFunctionWrapHandler) -> Any:
    word = str(value).lower()  # a file's values arrive as text
    if word in ("false", "no", "off", "none"):
        return False
    if word in ("true", "yes", "on"):
        raise ValueError("should list folders, as in [.venv], or be false for no cache at all")
    return read_paths(one_or_many(value))


def _mount_source(value: str) -> str:
    if value.lower().startswith("job:/"):
        if not job_source(value):
            raise ValueError("should be job://JOB/output or job://JOB/checkpoint")
        return value
    return check_source(value)


def check_source(value: str) -> str:
    if is_url(value) and not re.match(rf"({'|'.join(BUCKET_SCHEMES)})://[^/\s]", value):
        raise ValueError("should be a local path, or a bucket's s3://, gs:// or az:// address")
    if re.match("az://[^/]*@", value) and not re.match(r"az://[^/@]+@[a-z0-9]{3,24}(/|$)", value):
        raise ValueError("should be az://CONTAINER@ACCOUNT/PATH, with the account's name alone")
    return value


def _write_nodes(nodes: Nodes) -> int | dict[str, int]:
    return nodes.max if nodes.min == nodes.max else {"min": nodes.min, "max": nodes.max}


Name = Annotated[str, AfterValidator(_name), typed_as("string", "number")]
LabelName = Annotated[
    str, shaped(r"\w[\w./-]{0,62}", "a label's name: up to 63 letters, digits and . / - _")
]
Script = Annotated[str, text(MAX_TEXT_BYTES)]
PathText = Annotated[str, text(4096), AfterValidator(_not_blank)]
if TYPE_CHECKING:
    CachePaths = tuple[str, ...] | Literal[False]
else:  # as a union, it would report a bad path twice, once as "should be False"
    CachePaths = Annotated[
        tuple[Annotated[PathText, AfterValidator(_cache_path)], ...],
        Field(max_length=100),
        WrapValidator(_cache_paths),
        PlainSerializer(lambda paths: paths and list(paths)),
        typed_as("string", {"type": "array", "items": {"type": "string"}}, {"const": False}),
    ]
EnvValue = Annotated[
    str,
    text(MAX_TEXT_BYTES),
    BeforeValidator(_env_value),
    typed_as("string", "number", "boolean", "null"),
]


class Member(NamedTuple):
    """One job of a sweep or array. `envs` holds the file's and the combination's together."""

    name: str
    envs: dict[str, str]
    index: int | None  # type: ignore[assignment]


class JobFile(Section):
    """A job for spot-supervisor. Only `run` is required."""

    name: Name = "job"
    """Any printable text. Default: the file's name, or its folder's if the file is job.yaml."""
    labels: dict[LabelName, Annotated[Name, typed_as("string", "number", "boolean")]] = Field(
        default={}, max_length=32
    )
    """Name: value. `status`, `cost` and the dashboard filter and total by them."""
    after: Annotated[
        tuple[Name, ...],
        Field(max_length=100),
        BeforeValidator(one_or_many),
        typed_as("string", {"type": "array", "items": {"type": ["string", "number"]}}),
    ] = ()
    """Jobs, sweeps or arrays that must have succeeded before this one starts, by id or name."""
    workdir: PathText | None = None
    """A folder to upload and run in, relative to this file. Honours .gitignore."""
    setup: Script | None = None
    """Bash, run once on each new machine."""
    run: Annotated[Script, AfterValidator(_not_blank)]
    """Bash, run at each attempt."""
    envs: dict[EnvName, EnvValue] = Field(default={}, max_length=1000)
    """Variables for the job, exactly as typed. One with no value must be given with --env."""
    secrets: Annotated[
        tuple[EnvName, ...],
        Field(max_length=100),
        BeforeValidator(_secret_names),
        typed_as("string", {"type": "array", "items": {"type": "string"}}),
    ] = ()
    """Names of variables to read from the submitter's environment and store encrypted."""
    file_mounts: dict[
        Annotated[PathText, AfterValidator(_mount_path)],
        Annotated[PathText, AfterValidator(_mount_source)],
    ] = Field(default={}, max_length=100)
    """Path on the machine: a local path, a bucket address or job://JOB/output to copy there."""
    cache: CachePaths = ()
    """Folders to store after `setup`, and restore before it on later machines. Or false."""
    container: Container | None = None
    """The image in which `setup` and `run` execute."""
    num_nodes: Annotated[Nodes, PlainSerializer(_write_nodes, when_used="json")] = Nodes(
        min=1, max=1
    )
    """How many machines run the job together, in one zone."""
    sweep: dict[EnvName, Annotated[tuple[EnvValue, ...], Field(max_length=MAX_MEMBERS * 5)]] = (
        Field(default={}, max_length=32)
    )
    """Variable: its values. Makes one job for each combination."""
    array: int | None = Field(default=None, ge=1, le=10**15)
    """Makes this many jobs, told apart by SPOT_ARRAY_INDEX, from 0."""
    max_parallel: int | None = Field(default=None, ge=1, le=MAX_MEMBERS)
    """How many members of a sweep or array run at once. Default: all."""
    on_demand_members: int = Field(default=0, ge=0, le=MAX_MEMBERS)
    """How many of the running members stay on on-demand, for a guaranteed pace."""
    rank_by: RankBy | None = None
    """The metric that orders the members of a sweep or array."""
    service: Service | None = None
    resources: Resources = Resources()
    checkpoint: Checkpoint = Checkpoint()
    policy: Policy = Field(default=Policy(), validate_default=True)

    @field_validator("policy")
    @classmethod
    def _reserved_is_on_demand(cls, policy: Policy, info: ValidationInfo) -> Policy:
        if "resources" not in info.data or not info.data["resources"].reservation:
            return policy
        if "market" in policy.model_fields_set and policy.market != "on-demand":
            why = f"{policy.market} cannot go with resources.reservation; remove one"
            raise Conflict(("market",), why)
        return policy.model_copy(update={"market": "on-demand"})

    @property
    def is_group(self) -> bool:
        return bool(self.sweep or self.array)

    def job_mounts(self) -> dict[str, JobSource]:
        """By the path on the machine."""
        sources = {path: job_source(source) for path, source in self.file_mounts.items()}
        return {path: source for path, source in sources.items() if source}

    def member_count(self) -> int:
        return self.array or math.prod(len(values) for values in self.sweep.values())

    def members(self) -> list[Member]:
        """The jobs to run: one, with no index, unless this is a sweep or an array."""
        if not self.is_group:
            return [Member(self.name, dict(self.envs), None)]
        rows = [()] * self.array if self.array else itertools.product(*self.sweep.values())
        stem = self.name[: MAX_NAME_CHARACTERS - len(f"-{self.member_count() - 1}")]
        return [
            Member(f"{stem}-{index}", self.envs | dict(zip(self.sweep, row, strict=True)), index)
            for index, row in enumerate(rows)
        ]

    @model_validator(mode="after")
    def _check_service(self) -> Self:
        if self.service is None:
            return self
        plain = JobFile(run=self.run)
        for key, why in NOT_FOR_SERVICES.items():
            given, default = (reduce(getattr, key, file) for file in (self, plain))
            if given != default:
                raise Conflict(key, why)
        if self.policy.market not in ("spot", "on-demand"):
            raise Conflict(("policy", "market"), "should be spot or on-demand for a service")
        if "succeeded" in self.policy.notify:
            raise Conflict(("policy", "notify"), "a service never succeeds; keep only `failed`")
        return self

    @model_validator(mode="after")
    def _check_group(self) -> Self:
        if self.sweep and self.array:
            raise Conflict(("array",), "cannot go with sweep; keep one of them")
        for name, values in self.sweep.items():
            if not values:
                raise Conflict(("sweep", name), "has no values; list at least one")
        if (count := self.member_count()) > MAX_MEMBERS:
            raise Conflict(
                ("array" if self.array else "sweep",),
                f"makes {count:,} jobs, over the limit of {MAX_MEMBERS:,}; split it up",
            )
        for_groups = {
            ("max_parallel",): self.max_parallel,
            ("on_demand_members",): self.on_demand_members,
            ("rank_by",): self.rank_by,
            ("policy", "page_after_failures"): self.policy.page_after_failures,
        }
        for key, value in for_groups.items():
            if value and not self.is_group:
                raise Conflict(key, "applies to a sweep or array only; add one, or remove it")
        if self.on_demand_members > (at_once := min(count, self.max_parallel or count)):
            raise Conflict(("on_demand_members",), f"is more than the {at_once} that run at once")
        return self

    @model_validator(mode="after")
    def _check_variables(self) -> Self:
        for name in self.envs:
            if name in self.sweep or name in self.secrets:
                other = "sweep" if name in self.sweep else "secrets"
                raise Conflict(("envs", name), f"is also under {other}; keep one")
        for name in self.sweep:
            if name in self.secrets:
                raise Conflict(("sweep", name), "is also under secrets; keep one")
        if self.container and self.container.password_secret not in (None, *self.secrets):
            raise Conflict(
                ("container", "password_secret"), "should be one of the names under secrets"
            )
        return self

    @model_validator(mode="after")
    def _check_cache(self) -> Self:
        paths = self.cache or ()
        if paths and not self.setup:
            raise Conflict(("cache",), "keeps what `setup` makes; add a setup, or remove it")
        for inner, outer in itertools.permutations(paths, 2):
            if PurePosixPath(inner).is_relative_to(outer):
                raise Conflict(("cache",), f"{shown(outer)} includes {shown(inner)}; keep one")
        for path, mount in itertools.product(paths, self.file_mounts):
            if PurePosixPath(path) == PurePosixPath(mount):
                raise Conflict(("cache",), f"{shown(path)} is also under file_mounts; keep one")
        return self

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if len(self.model_dump_json().encode()) > MAX_FILE_BYTES:
            raise ValueError("the job is larger than the limit of 1 MiB; move data into files")
        # Each member is stored whole, so a small request could otherwise fill the controller.
        member_bytes = (
            len(self.model_dump_json(exclude={"sweep"}).encode())
            + sum(max(map(len, values)) for values in self.sweep.values())
            + _BYTES_PER_VARIABLE * len(self.envs)
        )
        if member_bytes * self.member_count() > MAX_GROUP_BYTES:
            raise ValueError(
                f"the {self.member_count():,} members together are over the limit of 256 MiB; "
                "move long scripts and values into the workdir"
            )
        return self


def load_job(
    path: Path | str,
    env_overrides: Mapping[str, str] | None = None,
    *,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    after: Sequence[str] = (),
) -> JobFile:
    """Read a job file. Its `workdir` and local mounts come back absolute, and exist.

    `name` replaces the file's. `labels` and `after` are added to its own.
    """
    document = read_document(Path(path))
    data = document.data
    if name is not None:
        data["name"] = name
    if labels and isinstance(own := data.get("labels") or {}, dict):
        data["labels"] = {**own, **labels}
    if after:
        data["after"] = [*one_or_many(data.get("after") or []), *after]
    return _job_of(document, env_overrides)


def check_job(path: Path | str, env_overrides: Mapping[str, str]) -> tuple[JobFile, list[str]]:
    """As `load_job`, but `envs` with no value pass as empty, and their names are returned."""
    document = read_document(Path(path))
    envs = document.data.get("envs")
    typed = {**envs, **env_overrides} if isinstance(envs, dict) else {}
    unset = [name for name, value in typed.items() if value is None]
    return _job_of(document, {**env_overrides, **dict.fromkeys(unset, "")}), unset


def _job_of(document: Document, env_overrides: Mapping[str, str] | None) -> JobFile:
    if document.data.get("name") is None:
        document.data["name"] = _default_name(document.path)
    envs = document.data.get("envs") or {}
    if env_overrides and isinstance(envs, dict):
        document.data["envs"] = {**envs, **env_overrides}
    job = validate(JobFile, document)

    if job.workdir is not None:
        document.data["workdir"] = workdir = _existing(document, ("workdir",), job.workdir)
        if not os.path.isdir(workdir):
            raise document.error(("workdir",), f"{workdir} is a file; name the folder to upload")
    document.data["file_mounts"] = {
        target: source if is_url(source) else _existing(document, ("file_mounts", target), source)
        for target, source in job.file_mounts.items()
    }
    return validate(JobFile, document)


def read_secrets(job: JobFile, environ: Mapping[str, str]) -> dict[str, str]:
    # CI systems pass a secret that they lack as an empty string.
    if missing := [name for name in job.secrets if not environ.get(name)]:
        raise FileError(
            f"the job's secrets are unset or empty in this environment: {', '.join(missing)}; "
            "export each, then submit again"
        )
    for name in job.secrets:
        try:
            check_text(environ[name], MAX_TEXT_BYTES)
        except ValueError as error:
            raise FileError(f"the secret {name} {error}") from None
    return {name: environ[name] for name in job.secrets}


def _default_name(path: Path) -> str:
    name = path.resolve().parent.name if path.stem == "job" else path.stem
    return _UNPRINTABLE.sub("", name)[:MAX_NAME_CHARACTERS].strip() or "job"


def _existing(document: Document, location: tuple[str, ...], typed: str) -> str:
    path = os.path.realpath(document.path.parent / os.path.expanduser(typed))
    if not os.path.exists(path):
        raise document.error(
            location, f"{shown(path, 300)} does not exist; paths are relative to the job file"
        )
    return path
