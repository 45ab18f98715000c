"""What goes into `hedging.plan`, and what comes out."""

from typing import Literal

from msgspec import Struct

from supervisor.core.admission.downtime import Downtime
from supervisor.core.spec import Market

ReplicaState = Literal[
    "asking",  # it has no machine yet
    "refused",  # every one of its pools has refused it or is cooling down; it keeps asking
    "booting",  # it has a machine, and does not answer its probe
    "ready",
]


class Target(Struct, frozen=True, kw_only=True):
    replicas: int
    on_demand_base: int = 0
    availability: float | None = None  # the share of time with `replicas` ready; None buys no spare


class Place(Struct, frozen=True):
    """Where a replica may launch. It takes the first of these pools that gives it a machine."""

    market: Market
    pools: tuple[str, ...]


class Replica(Struct, frozen=True, kw_only=True):
    """One that has not been released, and has not lost its machine."""

    id: str
    market: Market
    pools: tuple[str, ...]  # those that it may ask; once it has a machine, only that one's
    state: ReplicaState
    since: float  # when its machine was launched; until then, when it was added
    ready_at: float | None = None  # the first time
    leaves_at: float | None = None  # by its eviction notice
    outdated: bool = False  # it does not run the newest version's code
    retiring: bool = False  # to be replaced, and released only when its replacement is ready

    @property
    def has_machine(self) -> bool:
        return self.state in ("booting", "ready")

    @property
    def stays(self) -> bool:
        return self.leaves_at is None and not self.retiring


class Plan(Struct, frozen=True, kw_only=True):
    add: tuple[Place, ...] = ()
    redirect: dict[str, Place] = {}  # other pools in the same market, for replicas with no machine
    release: tuple[str, ...] = ()
    spares: int = 0  # how many more than `Target.replicas` it aims for
    downtime: Downtime  # to be stored, and passed in next time
    wake_at: float | None = None
