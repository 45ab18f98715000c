"""The JSON that the API takes and gives, and that `--json` prints."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, PlainSerializer, WithJsonSchema

from supervisor.core.spec import Market
from supervisor.core.state import End, State
from supervisor.files.fields import text
from supervisor.times import rfc3339

T = TypeVar("T")


Time = Annotated[
    float, PlainSerializer(rfc3339, str), WithJsonSchema({"type": "string", "format": "date-time"})
]
MachineState = Literal[
    "requested", "queued", "booting", "ready", "working", "noticed", "terminating", "gone"
]
PoolFlag = Literal["no_capacity", "full", "refusing"]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
ShortText = Annotated[str, Field(min_length=1, max_length=1000), text(4000)]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class CapacityRequest(Request):
    pool: ShortText
    capacity: int = Field(ge=0, le=1_000_000)


class EventRequest(Request):
    instance: ShortText  # our id or the cloud's
    kind: Literal["eviction", "rebalance", "ended"] = "eviction"
    deadline: AwareDatetime | None = None  # default: the pool's usual notice from now


class Problem(BaseModel):
    error: str


class Page(BaseModel, Generic[T]):
    items: list[T]
    cursor: str  # pass it back for what follows
    more: bool


class Accepted(BaseModel):
    job: str | None  # None when the machine is not one of ours


class RankedPool(BaseModel):
    pool: str
    market: Market
    price: float
    expected_cost: float  # of an hour of useful work at speed 1, on one node
    priced_at: Time
    demoted: bool


class PlanView(BaseModel):
    job_count: int
    pools: list[RankedPool]
    left_out: dict[str, str]
    warnings: list[str]
    request: dict[str, Any]  # for the first pool; a real job's differs only in its ids


class StartupView(BaseModel):
    """Where the time went before an attempt's command ran on a new machine."""

    idle_s: float  # nothing ran: since the last attempt's end, or the submit
    waiting_s: float  # from that moment to the launch; 0 if the launch came first
    boot_s: float
    fetch_s: float  # until `setup` could start
    fetches_s: dict[str, float]  # code, image, mounts, cache and checkpoint, side by side
    setup_s: float
    handover_s: float  # the rest of the checkpoint, the old machine's last save, other nodes
    cache_bytes: int


class AttemptView(BaseModel):
    number: int
    pool: str
    market: Market
    started_at: Time
    ended_at: Time | None
    end: End | None
    nodes: int
    running_at: Time | None  # restored, and the command started
    kept_until: Time | None  # work after this was lost, or is not saved yet
    resumed_from: str | None
    startup: StartupView | None = None  # None on machines that had run before
    version: int  # of the job's code and settings
    checkpointing_s: float  # on the save that it was asked for, up to `kept_until`
    lost_s: float | None  # None until it has ended, and if its command never ran


class CheckpointView(BaseModel):
    """Names repeat, as with `last.pt`. The id is unique within the job."""

    id: str
    name: str
    attempt: int
    size_bytes: int
    committed_at: Time


class PullView(BaseModel):
    """What a tar was taken from, in its Spot-Pull header."""

    checkpoint: CheckpointView | None
    warnings: list[str]


class MachineView(BaseModel):
    """One of a job's instances, as the job knows it."""

    id: str
    pool: str
    market: Market
    state: MachineState
    reason: str = ""  # why it is queued, in its provider's words
    launched_at: Time | None
    ready_at: Time | None
    ended_at: Time | None
    cost: float


class RankByView(BaseModel):
    metric: str
    goal: Literal["min", "max"]


ReplicaState = Literal[
    "asking", "starting", "ready", "under_notice", "unready", "stopping", "standing_by"
]


class ServiceView(BaseModel):
    wanted: int  # ready replicas, from `min` to `max` by the load
    min: int
    max: int
    version: int  # that serves, or is being replaced
    updating_to: int | None
    update_failure: str | None  # why the last update stopped
    short_since: Time | None  # it has had fewer ready than it wants


class JobView(BaseModel):
    """A job. For a group, `members` counts its jobs by state and `attempts` is empty."""

    id: str
    name: str
    state: State
    reason: str
    cost: float
    attempts: list[AttemptView]
    submitted_at: Time
    ended_at: Time | None
    machine_count: int  # not yet confirmed gone
    hourly_cost: float
    on_demand_cost: float
    budget: float | None = None
    group: str | None = None
    index: int | None = None  # in its group
    members: dict[State, int] | None = None
    removed: bool = False
    checkpoint: CheckpointView | None = None
    progress: float | None = None  # the job's own figure, or else its share of policy.work
    deadline: Time | None = None
    slack_s: float | None = None  # time to the deadline, less the work left
    refusals: dict[str, str] = {}  # "POOL MARKET" -> its last answer
    alerts: list[str] = []  # the kinds that it raises
    gist: str  # the reason, on one line
    owner: str
    labels: dict[str, str]
    values: dict[str, str] = {}  # a member's, of the variables that are swept
    metrics: dict[str, float | None] = {}  # the latest of each; None is not a number
    rank_by: RankByView | None
    version: int  # of its code and settings
    priority: int
    after: list[str]  # the jobs and groups that must succeed before it starts
    workdir: str | None  # where it was on the submitter's disk
    workdir_archive: str | None
    saving: float
    saving_fraction: float | None
    budget_spent: float | None = None  # for a member, by its whole group
    budget_left: float | None = None
    outran_estimate: bool = False  # it has run for all of policy.work, so what is left is unknown
    finish_at: Time | None = None  # if it runs from now on
    machines_kept_until: Time | None  # after a crash, by policy.keep_failed
    shutting_down: int  # machines that it has done with, and that may still bill
    can_drill: bool = False  # it is running undisturbed
    endpoint: str | None = None  # a service's URL
    replicas_ready: int | None = None
    service: ServiceView | None = None  # None also in the moment after its submit
    is_ready: bool | None = None  # whether a service's member takes requests
    replica_state: ReplicaState | None = None  # of such a member


class JobPage(Page[JobView]):
    counts: dict[State, int]  # of every page, and whichever states were asked for


class EventView(BaseModel):
    at: Time
    job: str
    kind: str
    message: str
    instance: str | None
    attempt: int | None
    name: str | None = None  # the job's, unless it is retired
    values: dict[str, str] = {}


class LogPartView(BaseModel):
    source: str
    text: str


class InstanceView(BaseModel):
    """A machine, as its provider reports it."""

    id: str
    job: str
    pool: str
    market: Market
    launched_at: Time  # or when it joined the queue
    queued: bool  # it waits for room, and costs nothing
    reason: str  # why it waits or has stopped, in its provider's words
    cloud_id: str
    name: str | None  # the job's, if it is known
    values: dict[str, str]


class PoolView(BaseModel):
    """The measured figures are of the pool's spot market, and leave out drills."""

    pool: str
    spot_price: float | None
    flex_price: float | None
    on_demand_price: float | None
    priced_at: Time | None
    accelerators: str | None
    capacity: int | None  # local pools only
    instances: int
    launches: int
    refusals: int
    evictions: int
    evictions_per_hour: float | None
    lived_s: float
    lifetimes_s: list[float]
    droughts_s: list[float]
    resting_until: Time | None
    answer: str | None  # why it refuses, while it does
    flag: PoolFlag | None  # why a spot launch would fail now, as far as is known
    last_refusal: str | None  # however long ago
    refused_at: Time | None


class CostView(BaseModel):
    id: str | None  # None for a total
    name: str
    cost: float
    on_demand_cost: float
    saving: float
    saving_fraction: float | None
    billed_hours: float
    break_even_hours: float | None
    egress_estimate: float
    storage_estimate: float
    waiting_s: float
    booting_s: float
    restoring_s: float
    useful_s: float
    lost_s: float
    checkpointing_s: float
    hourly_cost: float
    job_count: int  # without the retired
    owner: str | None = None  # None for a total of several owners' jobs
    labels: dict[str, str] = {}
    values: dict[str, str] = {}


class CostPage(Page[CostView]):
    total: CostView  # of every page
    by: str | None  # what each item is the total of; None if they are jobs
    retired: CostView | None  # the part of the total that is in no item
    omits_retired: bool  # some jobs are retired, and a filtered total cannot count them


class FleetView(BaseModel):
    name: str
    jobs: dict[State, int]
    machines: dict[Market, int]
    hourly_cost: float
    total: CostView
    omits_retired: bool
    owners: list[str]  # the commonest among these jobs, by name
    labels: list[str]  # likewise, each as KEY=VALUE


class Health(BaseModel):
    ok: bool
    problems: list[str] = []
