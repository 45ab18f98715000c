"""A job's whole state. This is a stored format: any change but a new field needs a migration."""

from typing import Literal

from msgspec import Struct, field

from supervisor.core.conditions import Condition
from supervisor.core.instance_states import STATES, InstanceState, Trigger, next_state
from supervisor.core.limits import NOTHING, Room
from supervisor.core.machines.pools import PoolOffer, Refusal
from supervisor.core.replica_state import ReplicaRun, ServiceStatus
from supervisor.core.spec import Market, Spec

ADMIN = "admin"  # owns what was submitted through the socket or with the deployment's token
HISTORY_KEPT = 500
MAX_INSTANCE_NUMBER = 999_999_999

Outcome = Literal["succeeded", "failed", "cancelled"]
Failure = Literal["job_failed", "restore_failed", "budget_exhausted"]
State = Literal["pending", "starting", "running", "recovering"] | Outcome
Phase = Literal["waiting", "booting", "restoring", "running", "ended"]
Stop = Literal["now", "at_checkpoint"]
End = Literal[
    "succeeded",
    "crashed",
    "restore_failed",
    "evicted",  # with notice
    "lost",  # without
    "interrupted",  # by the agent, which is still there
    "moved",
    "cancelled",
    "budget",
    "timed_out",  # by `max_runtime`
    "released",  # a replica that its service no longer needs
]


def instance_id(job: str, number: int) -> str:
    return f"{job}-{number}"


def split_instance_id(instance: str) -> tuple[str, int] | None:
    job, _, number = instance.rpartition("-")
    return (job, int(number)) if job and number.isdecimal() and len(number) < 10 else None


class Startup(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How long a machine took over each step from its launch to the end of `setup`."""

    began_at: float  # booted, with the agent running
    boot_s: float = 0
    fetch_s: float
    setup_s: float
    fetches_s: dict[str, float] = {}  # side by side
    cache_bytes: int = 0


class Instance(Struct, kw_only=True, omit_defaults=True):
    """A machine, from the intent to launch it until the cloud says that it is gone."""

    id: str
    state: InstanceState  # changed only by `apply`
    offer: PoolOffer
    market: Market
    version: int = 1  # of the job, when it was requested
    requested_at: float  # or when it left a queue, so that the wait counts as no part of its boot
    queued_at: float | None = None  # when we learned that it waits for room
    queued_until: float | None = None  # it had not started by then; None once the cloud says when
    queue_reason: str = ""  # the provider's words
    run_s: float | None = None  # for how long a flex machine is asked for
    ends_at: float | None = None  # of that run, once the cloud has said
    launched_at: float | None = None
    confirmed_at: float | None = None  # when we learned that it exists
    cloud_id: str = ""
    accrued: float = 0  # dollars, at prices before the present one
    repriced_at: float | None = None
    billed_until: float | None = None  # where the cloud stops charging before it is gone

    report_sequence: int = -1
    notes_seen: int = -1
    address: str = ""
    ready_at: float | None = None
    startup: Startup | None = None  # until an attempt has run here
    has_run: bool = False
    troubles: dict[str, str] = {}
    visited_until: float | None = None

    advised: bool = False  # the cloud thinks an eviction likely
    dies_at: float | None = None  # by its notice, or because its agent is removing it
    evicted: bool = False
    drill: bool = False
    released_at: float | None = None

    call_at: float = 0  # when to send the pending launch or termination
    failed_calls: int = 0
    failing_since: float | None = None
    error: str = ""

    def apply(self, trigger: Trigger) -> bool:
        """False when its state ignores the trigger. Raises IllegalTransition."""
        state = next_state(self.state, trigger)
        self.state = state or self.state
        return state is not None

    @property
    def exists(self) -> bool:
        return STATES[self.state].exists

    @property
    def usable(self) -> bool:
        return STATES[self.state].usable

    @property
    def is_queued(self) -> bool:
        return self.state in ("queued", "parked")

    @property
    def was_last_seen_queued(self) -> bool:
        """Even if it has been withdrawn since."""
        return self.queued_at is not None and not self.exists

    @property
    def place(self) -> tuple[str, Market]:
        return self.offer.pool, self.market

    @property
    def released(self) -> bool:
        return STATES[self.state].released

    @property
    def terminating(self) -> bool:
        return STATES[self.state].call == "terminate"

    @property
    def written_off(self) -> bool:
        return self.state in ("written_off", "abandoned")

    @property
    def price(self) -> float:
        return self.offer.price(self.market) or 0


class Bill(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is remembered of an instance that is gone."""

    instance: str
    pool: str
    market: Market
    launched_at: float
    ended_at: float
    cost: float
    on_demand_price: float | None = None
    ready_at: float | None = None
    evicted: bool = False
    waived: bool = False


class Exit(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How an attempt ended on one member."""

    kind: Literal["succeeded", "crashed", "interrupted", "restore_failed", "evicted", "lost"]
    at: float
    code: int | None = None
    detail: str = ""
    asked_at: float | None = None
    unprompted: bool = False  # interrupted by trouble of its own, not by the controller
    machine_fault: str | None = None  # such as a full disk: another machine may do better


class Checkpoint(Struct, frozen=True, kw_only=True, omit_defaults=True):
    attempt: int
    sequence: int
    name: str
    size_bytes: int
    saved_at: float
    committed_at: float
    progress: float | None = None


class Rewind(Struct, frozen=True, kw_only=True):
    """The user went back to a checkpoint. What earlier attempts stored after it does not count."""

    to: tuple[int, int]  # (attempt, sequence)
    first_attempt: int  # to run after going back


class Attempt(Struct, kw_only=True, omit_defaults=True):
    number: int
    version: int = 1
    members: tuple[str, ...]
    addresses: tuple[str, ...]
    pool: str
    market: Market
    hardware: str = ""  # see `PoolOffer.hardware`
    assigned_at: float
    running_at: float | None = None
    startup: Startup | None = None  # of the last of its new machines to be ready
    resumed_from: str | None = None
    work_before_s: float = 0  # held by the checkpoint it resumed from
    progress_before: float | None = None  # and the job's own figure there
    kept_until: float | None = None  # its work after this time is in no checkpoint
    checkpointing_s: float = 0  # spent on the save that it was asked for
    exits: dict[str, Exit] = {}
    stop: Stop | None = None
    stop_cause: End | None = None
    stop_asked_at: float | None = None
    stop_grace_s: float = 0
    stop_withdrawn: bool = False  # a member may have obeyed it all the same
    told_at: float | None = None  # when the order to start, or else to stop now, was published
    ended_at: float | None = None
    end: End | None = None


class RunEnd(Struct, frozen=True):
    """When a flex machine is given notice, and when it is gone."""

    instance: str
    notice_at: float
    at: float


class Orders(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the job's agents are to be told."""

    attempt: int = 0
    members: tuple[str, ...] = ()
    addresses: tuple[str, ...] = ()
    stop: Stop | None = None
    stop_grace_s: float = 0
    checkpoint_interval_s: float = 0
    last_try: bool = False
    after_early_crash: Literal["retry", "resume"] | None = None
    checkpoint: tuple[int, int] | None = None  # the newest when the attempt was assigned
    rewind: Rewind | None = None
    dismissed: tuple[str, ...] = ()
    visits: tuple[tuple[str, float], ...] = ()
    drills: tuple[tuple[str, float], ...] = ()
    run_ends: tuple[RunEnd, ...] = ()
    stop_by: float | None = None


class Measures(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How long things took, the last few times."""

    boot_s: tuple[float, ...] = ()
    restore_s: tuple[float, ...] = ()
    save_s: tuple[float, ...] = ()  # from asking to saved; empty if it never saved when asked
    upload_s: tuple[float, ...] = ()
    checkpoint_gap_s: tuple[float, ...] = ()


class Pace(Struct, frozen=True):
    """What one kind of hardware has done for the job."""

    work_s: float  # its time, at its stated speed
    progress: float  # the share of the job that this truly was


class Advice(Struct, frozen=True, kw_only=True):
    """The cloud thinks an eviction likely."""

    instance: str
    at: float
    is_news: bool  # not what it says of every machine


class Streaks(Struct, kw_only=True, omit_defaults=True):
    """Mishaps in a row that `max_failures` does not count. Each kind has a limit of its own."""

    free_restarts: int = 0  # since the last checkpoint
    setup_failures: int = 0
    boot_failures: int = 0
    machine_faults: int = 0  # attempts that could not start


class Reservation(Struct, frozen=True, kw_only=True):
    """A block of instance numbers for probes, dealt out to these pools in turn."""

    first: int
    refusals: dict[str, int]  # each pool's count, across all jobs, when the block was reserved


class Drought(Struct, kw_only=True, omit_defaults=True):
    """What has kept the job from getting machines. Pools are named by `scope_key`."""

    refused_since: float | None = None  # with no attempt assigned since
    partial_since: float | None = None  # a gang has had only part of its nodes
    early_deaths: float = 0  # machines lost young with no new checkpoint, in whole gangs
    early_deaths_since: float | None = None
    refusals: dict[str, Refusal] = {}  # by pool, since the last attempt began
    avoid: dict[str, float] = {}  # until when, for faults that may be this job's own
    reservation: Reservation | None = None


class Permit(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    """From the deployment's admission. It replaces every permit with a lower number."""

    number: int = 0
    after: tuple[str, ...] = ()  # the parents that have succeeded
    room: Room = NOTHING  # for all its machines together
    quotas: tuple[str, ...] = ()  # in whose lines it is first, by `scope_key`
    why: str = ""  # it has less than it wants
    # For the admission itself, while the job's record is behind or cannot be read.
    owner: str = ""
    counted: Room = NOTHING  # the most that it may hold by this permit and those before


class Demand(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The room that a job wants for all its machines together."""

    least: Room  # less is of no use to it
    most: Room
    spare: bool = False  # it can do without, so it gets only what nobody waits for


class QuotaWait(Struct, frozen=True, kw_only=True):
    size: int  # the GPUs that it needs, or else the machines
    able: bool  # False if the pools refuse it for other reasons, so that nobody waits behind it
    too_large: bool  # it was refused while no other job used the quota, so smaller ones may pass


class Job(Struct, kw_only=True, omit_defaults=True):
    id: str
    name: str
    spec: Spec
    submitted_at: float
    owner: str = ADMIN
    version: int = 1  # of its code and settings
    admitted: bool = True  # a member waits for its turn, and any other job for its parents
    grant_number: int = 0  # of the newest grant or revocation that it has been told
    replica: ReplicaRun | None = None  # only in a service's members
    service: ServiceStatus | None = None  # only in one of them
    permit: Permit = Permit()  # the newest that it has been told, less what it has given up
    demand: Demand | None = None
    quota_waits: dict[str, QuotaWait] = {}  # the lines that it stands in, by `scope_key`
    begun: bool = False  # has launched since it was submitted or resumed
    outcome: Outcome | None = None
    failure: Failure | None = None
    ended_at: float | None = None
    machines_kept_until: float | None = None  # after a crash, by `keep_failed`
    removed: bool = False
    reason: str = ""

    launch_count: int = 0  # instance numbers that are used or reserved
    instances: list[Instance] = []
    attempt_count: int = 0
    attempt: Attempt | None = None  # the one that has not ended
    past_attempts: tuple[Attempt, ...] = ()
    checkpoint: Checkpoint | None = None
    rewind: Rewind | None = None  # the latest
    metrics: dict[str, float | None] = {}  # as of the last urgent report; None is not a number
    work_kept_s: float = 0  # up to the checkpoint that the job builds on, by time and stated speed
    progress_kept: float | None = None  # and the job's own figure there
    paces: dict[str, Pace] = {}  # by hardware, of the attempts that have ended

    orders: Orders = Orders()
    orders_revision: int = 0
    published_revision: int = 0

    failures: int = 0
    streaks: Streaks = field(default_factory=Streaks)
    drought: Drought = field(default_factory=Drought)
    stay_until: float = 0  # no voluntary move before this
    shunned: dict[str, float] = {}  # spot pools that it will not move to, and until when
    advice: Advice | None = None  # the latest
    group_budget: float | None = None  # shared; the highest among the members holds
    budget_low: bool = False  # of the group's
    conditions: tuple[Condition, ...] = ()

    bills: tuple[Bill, ...] = ()
    billed: float = 0  # all instances that are gone, even those dropped from `bills`
    billed_s: float = 0
    egress_cost: float = 0  # an estimate
    disk_cost: float = 0  # an estimate, for the instances that are gone
    measures: Measures = Measures()
    phase: Phase = "waiting"
    phase_since: float = 0
    phase_totals_s: dict[Phase, float] = {}
    lost_s: float = 0  # of the time spent running
    checkpointing_s: float = 0  # the part of `lost_s` that went on saves on request

    @property
    def state(self) -> State:
        if self.outcome:
            return self.outcome
        if self.replica:
            if self.attempt and self.replica.first_served_at is not None:
                return "running"
            return "pending" if self.phase in ("waiting", "ended") else "starting"
        if self.phase == "running":
            return "running"
        if self.past_attempts:
            return "recovering"
        return "pending" if self.phase == "waiting" else "starting"

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return (*self.past_attempts, self.attempt) if self.attempt else self.past_attempts

    @property
    def is_updating(self) -> bool:
        """Its attempt runs an older version."""
        return self.attempt is not None and self.attempt.version < self.version

    @property
    def has_enough_machines(self) -> bool:
        """For an attempt, once they have booted."""
        launched = sum(i.usable and i.exists for i in self.instances)
        return launched >= self.spec.min_nodes

    @property
    def has_started(self) -> bool:
        """It is at work, or was until it lost or left its machines."""
        if self.replica and not self.attempt:
            return self.admitted and bool(self.replica.posting and self.replica.posting.is_urgent)
        if self.attempt or not self.begun:
            return self.begun
        last = self.past_attempts[-1].end if self.past_attempts else None
        evicted = any(i.evicted for i in self.instances) or any(b.evicted for b in self.bills[-1:])
        return evicted or last in ("evicted", "lost", "interrupted", "moved")

    @property
    def awaits_parents(self) -> bool:
        return bool(self.spec.after) and not set(self.spec.after) <= set(self.permit.after)

    @property
    def lacks_room(self) -> bool:
        demand = self.demand
        return demand is not None and not demand.spare and not demand.least.within(self.permit.room)

    @property
    def quota_ahead(self) -> str | None:
        """A quota in whose line other jobs go first."""
        behind = (key for key in self.quota_waits if key not in self.permit.quotas)
        return None if self.has_started else next(behind, None)

    @property
    def is_held(self) -> bool:
        """It waits for other jobs, and not for a cloud."""
        if self.outcome or self.has_enough_machines:
            return False
        is_next = bool(self.permit.quotas and self.permit.why)
        waits = not self.admitted or self.awaits_parents or self.lacks_room
        return waits or is_next or self.quota_ahead is not None

    @property
    def answers(self) -> dict[str, str]:
        """Each pool's refusal, for people to read."""
        return {key: refusal.text for key, refusal in self.drought.refusals.items()}

    def instance(self, wanted: str) -> Instance | None:
        return next((instance for instance in self.instances if instance.id == wanted), None)


class Event(Struct, frozen=True, omit_defaults=True):
    """One line of a job's history."""

    at: float
    kind: str
    message: str
    instance: str | None = None
    attempt: int | None = None
