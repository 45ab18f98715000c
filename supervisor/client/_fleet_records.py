"""What the daemon says about the deployment: money, machines, pools, alerts and users."""

# ruff: noqa: RUF012  (a record copies a default when it is read)

from datetime import datetime

from supervisor.client._record import Record


class Cost(Record):
    """What one job cost, or several together, in dollars and seconds."""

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
    checkpointing_s: float = 0
    hourly_cost: float = 0
    job_count: int = 1
    owner: str | None = None
    labels: dict[str, str] = {}
    values: dict[str, str] = {}


class Costs(Record):
    """The cost of each job, newest first, or else the `totals` that were asked for `by`."""

    jobs: list[Cost] = []
    totals: list[Cost] = []  # one for each owner or each value of the label, dearest first
    total: Cost  # including what a `limit` left out
    retired: Cost | None = None  # the part of `total` that is of jobs too old to be listed
    omits_retired: bool = False  # there are such jobs, and a filtered total cannot count them


class Fleet(Record):
    """The deployment at a glance: jobs by state, and machines by market."""

    name: str
    jobs: dict[str, int]
    machines: dict[str, int]
    hourly_cost: float
    total: Cost


class Instance(Record):
    """A live machine, as its provider reports it."""

    id: str
    job: str
    pool: str
    market: str
    launched_at: datetime
    cloud_id: str
    queued: bool = False  # it waits for room, and costs nothing
    reason: str = ""  # why it waits or has stopped, in its provider's words
    name: str | None = None  # its job's
    values: dict[str, str] = {}


class Pool(Record):
    """A pool's prices, and what was measured of its spot market."""

    pool: str
    spot_price: float | None
    flex_price: float | None = None
    on_demand_price: float | None
    priced_at: datetime | None
    accelerators: str | None
    capacity: int | None  # of a local pool
    instances: int
    launches: int
    refusals: int
    evictions: int
    evictions_per_hour: float | None
    lived_s: float
    lifetimes_s: list[float]
    droughts_s: list[float]
    resting_until: datetime | None
    flag: str | None = None  # why a launch would fail now: no_capacity, full or refusing
    answer: str | None  # why it refuses, while it does
    last_refusal: str | None = None  # however long ago
    refused_at: datetime | None = None


class Delivery(Record):
    """How far an alert's two messages have got to one target."""

    target: str
    firing: str
    resolved: str | None
    tries: int
    error: str | None


class Acknowledgement(Record):
    """Who has said that they saw an alert, and when."""

    by: str
    at: datetime


class Cause(Record):
    """One reason for which some of an alert's jobs failed, with the first few of them."""

    summary: str
    job_count: int
    jobs: list[str]


class NextStep(Record):
    """Something to do about an alert."""

    text: str
    command: str | None


class Alert(Record):
    """An incident, whose `status` is `firing` or `resolved`."""

    id: str
    key: str
    kind: str
    severity: str
    status: str
    summary: str
    help: str
    jobs: list[str]
    job_names: dict[str, str]
    job_count: int
    since: datetime
    opened_at: datetime
    resolved_at: datetime | None
    checkpoint_at: datetime | None
    answers: dict[str, str]
    deliveries: list[Delivery]
    delivery: str  # of all targets together: sent, waiting, failed or no_target
    acknowledged: Acknowledgement | None = None
    job_values: dict[str, dict[str, str]] = {}
    causes: list[Cause] = []
    steps: list[NextStep] = []


class AlertTest(Record):
    """Whether a test alert reached one target."""

    target: str
    ok: bool
    detail: str


class User(Record):
    """Someone with a token of their own."""

    name: str
    admin: bool
    created_at: datetime | None = None
    created_by: str | None = None


class NewUser(User):
    """A user who was just added. The token cannot be read again."""

    token: str
    warnings: list[str] = []

    def __repr__(self) -> str:
        return f"NewUser(name={self.name!r}, admin={self.admin!r})"


class Token(Record):
    """One that opens only a service's endpoint."""

    name: str
    service: str
    created_at: datetime
    created_by: str
    warnings: list[str] = []


class NewToken(Token):
    """A token that was just made. It cannot be read again."""

    token: str

    def __repr__(self) -> str:
        return f"NewToken(name={self.name!r}, service={self.service!r})"
