"""The `providers.slurm` section of the configuration."""

import math
import os
import re
from collections import Counter
from datetime import timedelta
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from providers.base import Accelerator, Market, Needs, Pool
from providers.durations import Duration, PositiveDuration
from providers.prices import Dollars

REGION = "cluster"
NAME = r"[A-Za-z0-9_][A-Za-z0-9._+-]*"

_SET_BY_A_KEY = {
    "account": "account",
    "cpus-per-task": "cpus",
    "gres": "gres",
    "mem": "memory",
    "partition": "partition",
    "qos": "qos",
    "time": "time_limit",
}
# Each would make the job something other than one node that runs our script once, on this cluster.
_RESERVED = (
    "array", "clusters", "export", "export-file", "get-user-env", "hold", "job-name", "nodes",
    "ntasks", "ntasks-per-node", "requeue", "signal", "test-only", "wait", "wrap",
)  # fmt: skip


def _sbatch_option(option: str) -> str:
    if not (match := re.fullmatch(r"--([a-z][a-z0-9_-]*)(=[^\x00-\x1f]+)?", option)):
        raise ValueError("should be one long option, such as --constraint=ib or --exclusive")
    # sbatch takes any unambiguous start of an option's name.
    for name, key in _SET_BY_A_KEY.items():
        if name.startswith(match[1]):
            raise ValueError(f"--{name} is set by the pool's `{key}`; use that")
    for name in _RESERVED:
        if name.startswith(match[1]):
            raise ValueError(f"--{name} cannot be changed; remove it")
    return option


def _absolute(path: str) -> str:
    if not os.path.isabs(path := os.path.expanduser(path)) or re.search(r"[\x00-\x1f]", path):
        raise ValueError("should be an absolute path")
    if "$" in path:
        raise ValueError("should be a plain path; write a variable as ${NAME}")
    return os.path.normpath(path)


def _shell_lines(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character, which sbatch refuses")
    return text.replace("\r\n", "\n")  # and so it does these


Name = Annotated[str, Field(pattern=f"^{NAME}$", max_length=63)]
AbsolutePath = Annotated[str, Field(max_length=1024), AfterValidator(_absolute)]
SbatchOptions = Annotated[
    tuple[Annotated[str, Field(max_length=1024), AfterValidator(_sbatch_option)], ...],
    Field(max_length=64, description="More of sbatch's long options, as --constraint=ib."),
]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class OnDemand(_Section):
    """Where the same resources are not preempted. What is left out is as in the pool."""

    partition: Name | None = None
    qos: Name | None = None
    account: Name | None = None
    price: Dollars | None = None


class Terms(NamedTuple):
    partition: str
    qos: str | None
    account: str | None
    price: float


class SlurmPool(_Section):
    partition: Name = Field(description="The pool's id is slurm/PARTITION/NAME.")
    name: Name = Field(default="node", description="Stands for the instance type.")
    qos: Name | None = None
    account: Name | None = Field(default=None, description="By default, the provider's.")
    accelerators: str | None = Field(
        default=None,
        pattern=r"^[\w.-]+(:[1-9]\d{0,3})?$",
        description="The GPUs of one instance, as job files name them: A100:4.",
    )
    gres: str | None = Field(
        default=None,
        pattern=r"^[\w.:,/=+-]+$",
        max_length=256,
        description="How Slurm names them: gpu:a100:4. By default gpu:COUNT.",
    )
    cpus: int | None = Field(default=None, gt=0, lt=65534, description="By default, Slurm's.")
    memory: float | None = Field(
        default=None, gt=0, le=1e6, description="In GB. By default, Slurm's."
    )
    time_limit: PositiveDuration = Field(
        default=timedelta(hours=4), description="Of each Slurm job. A job goes on in the next."
    )
    price: Dollars = Field(default=0, description="Dollars an hour for one instance.")
    on_demand: OnDemand | None = Field(default=None, description="By default it has none.")
    queue_patience: Duration = Field(
        default=timedelta(minutes=2),
        description="How long a job may be pending before other pools are asked too.",
    )
    sbatch_options: SbatchOptions = ()

    @field_validator("time_limit")
    @classmethod
    def _whole_minutes(cls, limit: timedelta) -> timedelta:
        return timedelta(minutes=math.ceil(limit.total_seconds() / 60))

    @property
    def pool(self) -> Pool:
        return Pool("slurm", REGION, self.partition, self.name)

    @property
    def accelerator(self) -> Accelerator | None:
        return Accelerator.parse(self.accelerators) if self.accelerators else None

    @property
    def markets(self) -> tuple[Market, ...]:
        return ("spot", "on-demand") if self.on_demand else ("spot",)

    def terms(self, market: Market) -> Terms:
        terms = Terms(self.partition, self.qos, self.account, self.price)
        if market == "spot" or self.on_demand is None:
            return terms
        return terms._replace(**self.on_demand.model_dump(exclude_none=True))

    def fits(self, needs: Needs) -> bool:
        """What is left to Slurm's defaults may be as little as one CPU."""
        return (
            (not needs.instance_types or self.name in needs.instance_types)
            and needs.accepts(self.accelerator)
            and (self.cpus or 1) >= needs.cpus
            and (self.memory or 0) >= needs.memory_gb
        )


class Settings(_Section):
    pools: tuple[SlurmPool, ...] = Field(
        min_length=1, max_length=256, description="What one instance may ask Slurm for."
    )
    account: Name | None = Field(default=None, description="By default, the user's.")
    shared: tuple[AbsolutePath, ...] = Field(
        default=(), description="Folders that the nodes see too. The bucket may be in one."
    )
    scratch: AbsolutePath | None = Field(
        default=None, description="Where instances work. By default, the node's TMPDIR."
    )
    prelude: Annotated[str, Field(max_length=16_384), AfterValidator(_shell_lines)] = Field(
        default="", description="Shell lines to run on the node first, such as `module load cuda`."
    )
    python: AbsolutePath | None = Field(
        default=None, description="Runs the agent. By default the daemon's, if the node has it."
    )
    bin: AbsolutePath | None = Field(
        default=None, description="The folder of Slurm's commands, if they are not on PATH."
    )
    time_limit_notice: PositiveDuration = Field(
        default=timedelta(minutes=5), description="How long before the time limit a job saves."
    )
    sbatch_options: SbatchOptions = ()

    @model_validator(mode="after")
    def _pools_are_distinct(self) -> Self:
        for pool_id, count in Counter(entry.pool.id for entry in self.pools).items():
            if count > 1:
                raise ValueError(f"the pool {pool_id} is listed twice; give each a `name`")
        return self
