"""`service:` in a job file. Each attribute's docstring is its text in the JSON Schema."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from supervisor.files.errors import shown
from supervisor.files.fields import Duration, PositiveDuration, Section, shaped, typed_as
from supervisor.files.validation import Conflict

MAX_REPLICAS = 200
MAX_WAIT = timedelta(minutes=10)

_NEVER_ENDS = "is for a job that finishes, and a service runs until it is cancelled; remove it"
_FOR_GROUPS = "is for a sweep or array; a service has service.replicas"
_KEEPS_NOTHING = "does not apply, since a replica keeps nothing between machines; remove it"

# The keys that must keep their defaults beside `service`, and why.
NOT_FOR_SERVICES = {
    ("sweep",): "cannot go with service; submit one service for each combination",
    ("array",): _FOR_GROUPS,
    ("max_parallel",): _FOR_GROUPS,
    ("rank_by",): _FOR_GROUPS,
    ("on_demand_members",): "is for a sweep or array; a service has service.on_demand_base",
    ("num_nodes",): "cannot go with service, whose replicas have one machine each",
    ("resources", "speed"): _NEVER_ENDS,
    ("checkpoint", "format"): _KEEPS_NOTHING,
    ("checkpoint", "dir"): _KEEPS_NOTHING,
    ("checkpoint", "keep"): _KEEPS_NOTHING,
    ("policy", "deadline"): _NEVER_ENDS,
    ("policy", "work"): _NEVER_ENDS,
    ("policy", "max_runtime"): _NEVER_ENDS,
    ("policy", "start_window"): "cannot go with service, which must replace a replica at any hour",
    ("policy", "on_demand_after"): "does not apply: a service uses on-demand while spot is short",
    ("policy", "flex_after"): "does not apply: a service uses on-demand while spot is short",
    ("policy", "stall_after"): "would end an idle server; a service has service.unhealthy_after",
    ("policy", "keep_failed"): "cannot go with service; try the server as a plain job to use it",
    ("policy", "page_after_failures"): "is for a sweep or array; a service has policy.page_after",
}


def _share(value: Any) -> float:
    """`99.5%`, or the same as `0.995`."""
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,18})?)\s*(%?)", str(value).strip())
    share = round(float(match[1]) / (100 if match[2] else 1), 10) if match else 0
    if not 0 < share <= 1:
        raise ValueError(f"{shown(str(value))} should be a share of the time, such as 99.5%")
    return share


def _short_wait(value: timedelta) -> timedelta:
    if value > MAX_WAIT:
        raise ValueError("should be at most 10m, since each waiting request holds a connection")
    return value


ReplicaCount = Annotated[int, Field(ge=1, le=MAX_REPLICAS)]


class Replicas(Section):
    """A number of replicas that follows the load."""

    min: ReplicaCount
    """The fewest, when the service is idle."""
    max: ReplicaCount
    """The most that load can ask for. Replacements and spares come on top."""
    in_flight: Annotated[float, Field(gt=0, le=100_000)] | None = None
    """How many requests one replica should be working on."""

    @classmethod
    def long_form(cls, data: Any) -> Any:
        if isinstance(data, dict | Replicas):
            return data
        if not re.fullmatch("[0-9]{1,9}", str(data)) or not 1 <= int(data) <= MAX_REPLICAS:
            raise ValueError(
                f"should be a number from 1 to {MAX_REPLICAS}, or {{min: 2, max: 8, in_flight: 16}}"
            )
        return {"min": data, "max": data}

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min > self.max:
            raise Conflict(("min",), f"{self.min} is more than max, {self.max}; swap them")
        if self.min < self.max and self.in_flight is None:
            raise ValueError("needs in_flight, the requests that one replica should be working on")
        return self


def _write_replicas(replicas: Replicas) -> int | dict[str, Any]:
    return replicas.max if replicas.in_flight is None else replicas.model_dump()


class Service(Section):
    """Makes `run` a server on SPOT_PORT, kept running in replicas behind one endpoint."""

    ready: Annotated[str, shaped(r"/[!-~]{0,999}", "a path without spaces, such as /health")] = "/"
    """A path that answers 2xx when the server can take requests."""
    port: int | None = Field(default=None, ge=1, le=65_535)
    """The port of a server that cannot be told one. It becomes SPOT_PORT. Default: a free one."""
    replicas: Annotated[Replicas, PlainSerializer(_write_replicas, when_used="json")] = Replicas(
        min=1, max=1
    )
    """How many should be ready."""
    on_demand_base: int = Field(default=0, ge=0, le=MAX_REPLICAS)
    """How many of them always run on-demand."""
    availability: Annotated[float, BeforeValidator(_share), typed_as("string", "number")] = 0.99
    """The share of time with `replicas` ready, such as 99.5%. Spares are bought to reach it."""
    api: Literal["openai"] | None = None
    """With `openai`, a generation that is cut off continues on another replica."""
    retry: bool = True
    """False if a request must never reach a second replica, once one may have begun it."""
    wait: Annotated[Duration, AfterValidator(_short_wait)] = timedelta(seconds=30)
    """How long a request waits for a ready replica before it gets 503."""
    ready_within: PositiveDuration = timedelta(minutes=30)
    """A replica that is not ready this long after `run` began is replaced."""
    unhealthy_after: PositiveDuration = timedelta(seconds=30)
    """A replica that was ready, and has failed its probe for this long, is replaced."""

    @model_validator(mode="after")
    def _check_base(self) -> Self:
        if self.on_demand_base > self.replicas.max:
            raise Conflict(("on_demand_base",), f"is more than the {self.replicas.max} replica(s)")
        return self
