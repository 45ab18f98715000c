"""All that can be told to the core. Any of it may arrive late, twice or out of order."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from supervisor.core.machines.pools import Cause, PoolOffer, Scope
from supervisor.core.replica_state import Posting, ServiceStatus
from supervisor.core.spec import Market, Spec
from supervisor.core.state import Checkpoint, Exit, Permit, Startup


class _Tagged(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    pass


class Launched(_Tagged, frozen=True, kw_only=True):
    """The machine exists, says the reply to its launch or a listing."""

    instance: str
    offer: PoolOffer
    market: Market
    at: float
    cloud_id: str = ""
    ends_at: float | None = None  # of a flex machine's run
    listed: bool = False  # a listing also shows a machine whose launch may yet be refused
    has_ended: bool = False  # so it may never have left its queue, and `at` is when it joined


class Queued(Launched, frozen=True, kw_only=True):
    """The request stands, and at `at` it was still waiting for room."""

    reason: str = ""


class LaunchRefused(_Tagged, frozen=True, kw_only=True, tag="Refused"):
    """This call created nothing."""

    instance: str
    cause: Cause
    detail: str = ""
    scope: Scope = "pool"
    retry_after_s: float | None = None
    replayed: bool = False  # the same request may have been sent before
    shared: bool = False  # never sent: the pool had just refused another job


class CallFailed(_Tagged, frozen=True, kw_only=True):
    """A launch or a termination whose outcome is not known."""

    instance: str
    call: Literal["launch", "terminate"]
    detail: str


class Terminating(_Tagged, frozen=True, kw_only=True):
    """The cloud took the request, and has not yet said that the machine is gone."""

    instance: str


class Noticed(_Tagged, frozen=True, kw_only=True):
    instance: str
    kind: Literal["eviction", "rebalance"]
    deadline: float | None = None
    planned: bool = False  # a time limit, which says nothing against the pool


class Reported(_Tagged, frozen=True, kw_only=True):
    """An agent's whole state, with times by the controller's clock."""

    instance: str
    sequence: int
    sent_at: float | None = None
    address: str = ""
    ready_at: float | None = None
    startup: Startup | None = None
    setup_error: str | None = None
    unfit: str | None = None
    notice: Noticed | None = None
    leaving: str | None = None
    shutting_down: bool = False
    rebooting: bool = False
    attempt: int = 0
    restored: Checkpoint | None = None
    started_at: float | None = None
    serving_at: float | None = None
    exit: Exit | None = None
    commit: Checkpoint | None = None
    metrics: dict[str, float | None] = {}
    troubles: dict[str, str] = {}
    notes: tuple[tuple[int, str, str], ...] = ()  # number, kind, message


class Gone(_Tagged, frozen=True, kw_only=True):
    """The cloud says so. The last report comes with it, so a finished job is not run again."""

    instance: str
    last_report: Reported | None = None
    evicted: bool | None = None
    at: float | None = None
    lingers: bool = False  # stopped for good, but there until it is terminated
    billed: bool = True  # False when it lingers at no cost
    reason: str = ""  # the cloud's words, when it ended the machine for a fault


class Silent(_Tagged, frozen=True, kw_only=True):
    """No heartbeat for the whole silence limit, during which the bucket could be read."""

    instance: str
    last_report: Reported | None = None


class Published(_Tagged, frozen=True, kw_only=True):
    revision: int


class ClockSetBack(_Tagged, frozen=True, kw_only=True):
    """The job's last decision was made by a clock this far ahead."""

    by_s: float


class Cancel(_Tagged, frozen=True):
    pass


class Resume(_Tagged, frozen=True, kw_only=True):
    budget: float | None = None
    ended_at: float | None = None  # the ending that it undoes, lest a late one undo the next too
    at: Checkpoint | None = None  # to go back to


class Revise(_Tagged, frozen=True, kw_only=True):
    """New code and settings, whose task is already stored."""

    version: int
    spec: Spec


class Amend(_Tagged, frozen=True, kw_only=True):
    """Changes to a job's policy, which need no new machine. The fields are `Spec`'s."""

    deadline_at: float | UnsetType = UNSET
    work_s: float | UnsetType = UNSET
    budget: float | UnsetType = UNSET
    on_demand_after_s: float | UnsetType | None = UNSET
    priority: int | UnsetType = UNSET


class Visit(_Tagged, frozen=True, kw_only=True):
    """Someone wants to enter a machine, whose agent must be reachable until then."""

    instance: str
    kind: str  # of the event
    message: str
    until: float


class Remove(_Tagged, frozen=True):
    pass


class Drill(_Tagged, frozen=True, kw_only=True):
    instance: str
    notice_s: float


class Grant(_Tagged, frozen=True, kw_only=True):
    """From the job's group: its turn, its market and its share of the budget."""

    number: int
    market: Market
    budget: float | None = None
    budget_low: bool = False
    posting: Posting | None = None  # from a service


class Recall(_Tagged, frozen=True, kw_only=True):
    """From the job's service: its posting is over, and it stands by for another."""

    number: int
    why: str


class Revoke(_Tagged, frozen=True, kw_only=True):
    """From the job's group: it is cancelled, and every grant with a lower number is void."""

    number: int
    for_budget: bool = False  # a service has spent its own


Observation = (
    Launched
    | Queued
    | LaunchRefused
    | CallFailed
    | Terminating
    | Noticed
    | Reported
    | Gone
    | Silent
    | Published
    | ClockSetBack
    | Cancel
    | Resume
    | Revise
    | Amend
    | Visit
    | Remove
    | Drill
    | Grant
    | Recall
    | Revoke
    | ServiceStatus
    | Permit
)
