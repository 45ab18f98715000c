"""What the daemon says about jobs. States and kinds are text, since a newer daemon may add some."""

# ruff: noqa: RUF012  (a record copies a default when it is read)

from datetime import datetime

from supervisor.client._record import Json, Record

ENDED = ("succeeded", "failed", "cancelled")


class Startup(Record):
    """Where the time went before an attempt's command ran on a new machine."""

    idle_s: float
    waiting_s: float
    boot_s: float
    fetch_s: float
    fetches_s: dict[str, float]
    setup_s: float
    handover_s: float
    cache_bytes: int


class Attempt(Record):
    """One run of the job's command."""

    number: int
    version: int = 1  # of the code and settings that it ran
    pool: str
    market: str
    nodes: int
    started_at: datetime
    running_at: datetime | None
    kept_until: datetime | None  # work after this was lost, or is not saved yet
    ended_at: datetime | None
    end: str | None
    checkpointing_s: float = 0  # on the save that it was asked for
    lost_s: float | None = None
    resumed_from: str | None
    startup: Startup | None = None


class Checkpoint(Record):
    """A stored checkpoint. Names can repeat within a job, and ids cannot."""

    id: str
    name: str
    attempt: int
    size_bytes: int
    committed_at: datetime


class RankBy(Record):
    """The metric that orders a sweep's members, and whether `min` or `max` is best."""

    metric: str
    goal: str


class Service(Record):
    """How many ready replicas a service wants, and which version it runs."""

    wanted: int
    min: int
    max: int
    version: int
    updating_to: int | None
    update_failure: str | None  # why the last update stopped
    short_since: datetime | None  # it has had fewer ready than it wants


class Job(Record):
    """A job's status at one moment. For a group, `members` counts its jobs by state."""

    id: str
    name: str
    state: str
    reason: str
    owner: str = "admin"
    labels: dict[str, str] = {}
    version: int = 1  # of its code and settings
    priority: int = 0
    after: list[str] = []  # the ids of what must succeed first
    submitted_at: datetime
    ended_at: datetime | None
    attempts: list[Attempt]
    checkpoint: Checkpoint | None = None  # the newest
    metrics: dict[str, float | None] = {}  # the latest of each; None for NaN or infinity
    progress: float | None = None
    deadline: datetime | None = None
    slack_s: float | None = None
    finish_at: datetime | None = None  # if it runs from now on
    outran_estimate: bool = False  # it has run for all of `policy.work`
    machine_count: int  # not yet confirmed gone
    shutting_down: int = 0  # those among them that it has done with
    machines_kept_until: datetime | None = None  # by `keep_failed`
    cost: float
    hourly_cost: float
    on_demand_cost: float
    budget: float | None = None
    budget_spent: float | None = None  # for a member, by its whole group
    budget_left: float | None = None
    members: dict[str, int] | None = None
    group: str | None = None
    index: int | None = None
    values: dict[str, str] = {}  # a member's swept variables
    rank_by: RankBy | None = None
    refusals: dict[str, str] = {}
    alerts: list[str] = []
    workdir: str | None = None  # its path on the submitter's computer
    workdir_archive: str | None = None
    removed: bool = False
    endpoint: str | None = None  # a service's URL, which ends in /
    replicas_ready: int | None = None
    service: Service | None = None
    is_ready: bool | None = None  # whether a service's member takes requests
    replica_state: str | None = None  # of such a member
    warnings: list[str] = []  # only from `resume` and `update`

    @property
    def ended(self) -> bool:
        """Whether it has succeeded, failed or been cancelled."""
        return self.state in ENDED


class Submitted(Record):
    """The answer to a submit. `repeated` means that its key had been used, for this `id`."""

    id: str
    job_count: int
    warnings: list[str]
    repeated: bool = False


class RankedPool(Record):
    """A pool that fits a job. `expected_cost` is of an hour of useful work on one node."""

    pool: str
    market: str
    price: float
    expected_cost: float
    priced_at: datetime
    demoted: bool


class Plan(Record):
    """Where a job would run, best first, and the launch request for the first pool."""

    job_count: int
    pools: list[RankedPool]
    left_out: dict[str, str]
    warnings: list[str]
    request: Json


class Event(Record):
    """One line of a job's history."""

    at: datetime
    job: str
    kind: str
    message: str
    instance: str | None
    attempt: int | None
    values: dict[str, str] = {}  # its job's, among the events of all jobs
    member: Job | None = None  # when reading a group


class LogPart(Record):
    """A stretch of output, which may end in the middle of a line."""

    source: str  # such as "attempt 2"
    text: str
    member: Job | None = None  # when reading a group


class Segment(Record):
    """A stretch of a curve from one attempt. `redone` means that a later attempt repeated it."""

    attempt: int
    redone: bool
    points: list[list[float | None]]  # each [x, y], where a y of None was NaN or infinite


class Curve(Record):
    """One metric across attempts. Its `axis` is `step`, or `time` in Unix seconds."""

    name: str
    axis: str
    segments: list[Segment]


class Metrics(Record):
    """What a job has written to $SPOT_METRICS_FILE."""

    latest: dict[str, float | None]
    curves: list[Curve]
    left_out_attempts: int = 0  # the oldest, of a very long history


class Pulled(Record):
    """What a pull copied."""

    id: str
    state: str  # unless it is "succeeded", outputs may be partial
    folder: str
    file_count: int
    size_bytes: int
    checkpoint: Checkpoint | None
    missing: list[str]  # the members that have stored nothing
    links_left_out: list[str]  # they lead outside the folder
    warnings: list[str]
