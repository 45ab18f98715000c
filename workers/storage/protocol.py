"""What the controller and its agents say to each other, all of it through the bucket.

Both directions carry whole state, not deltas: an agent's Report and a job's Control each have a
number that only grows, so one that is lost, repeated or late does no harm. A field added later
needs a default, because a new controller must keep understanding the agents still running.
"""

from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

FORMAT_VERSION = 2  # the newest that this release reads
MAX_REPORT_BYTES = 64 * 1024
MAX_RECORD_BYTES = 4 * 1024 * 1024

ARCHIVES = "archives/"
INBOX = "inbox/"
HEARTBEATS = "heartbeats/"


def job_prefix(job: str) -> str:
    return f"jobs/{job}/"


def task_key(job: str, version: int = 1) -> str:
    return job_prefix(job) + ("task.json" if version == 1 else f"task-{version}.json")


def control_key(job: str) -> str:
    return f"{job_prefix(job)}control.json"


def cache_prefix(owner: str) -> str:
    """Of a job or a group. Machines may write only below `jobs/`."""
    return f"{job_prefix(owner)}cache/"


def archive_key(sha256: str) -> str:
    return f"{ARCHIVES}{sha256}.tar.gz"


def inbox_key(instance: str, sequence: int) -> str:
    return f"{INBOX}{instance}.{sequence}.json"


def heartbeat_key(instance: str) -> str:
    return f"{HEARTBEATS}{instance}.json"


def claim_key(instance: str) -> str:
    return f"{HEARTBEATS}{instance}.claim"


class BadRecord(ValueError):
    """Stored data that is malformed, or was written by a newer release."""


class Record(Struct, frozen=True, kw_only=True):
    """Anything stored in the bucket.

    A kind of record takes a higher version only when older releases would misread it, because
    agents outlive an upgrade and refuse a version that they do not know.
    """

    format_version: int = 1


R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    return msgspec.json.encode(record)


def decode(data: bytes, kind: type[R]) -> R:
    try:
        record = msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"not a valid {kind.__name__}: {error}") from error
    if record.format_version > FORMAT_VERSION:
        raise BadRecord(f"format version {record.format_version} needs a newer spot-supervisor")
    return record


class Boot(Record, frozen=True, kw_only=True):
    """An instance's boot data. The job's key comes beside it, as SPOT_JOB_KEY."""

    job: str
    instance: str
    version: int = 1  # of the job's code and settings; a machine only ever runs one
    bucket_url: str
    bucket_options: dict[str, str] = {}
    sealed_bucket_options: str | None = None  # credentials for a bucket in another cloud
    is_untrusted: bool = False  # its key is then the machine's own, and not the job's
    credentials_expire: bool = False  # and the controller renews them
    cloud: str
    metadata_url: str
    cloud_settings: dict[str, str] = {}
    network_variables: dict[str, str] = {}  # for a gang's NCCL; the job's own values win
    network_paths: tuple[str, ...] = ()  # of the machine, which a gang's container must see
    gpus: int = 0
    accelerator: str = ""  # as it was bought
    disk_gb: int | None = None  # what the job asked for
    gateway_key: str = ""  # public: the gateway proves itself with it
    ticket_key: str = ""  # public: the API signs visitors' tickets with it
    starts_as_command: bool = False  # with no root; SIGTERM is then the eviction notice
    notice_s: float = 0  # from that signal until the machine is taken
    in_image: bool = False  # the agent is inside the job's container already
    shares_host: bool = False  # files outside its own folder belong to others
    may_have_twin: bool = False  # its cloud could start two machines for one request


class Mount(Struct, frozen=True, kw_only=True):
    """Copied to `path` (in the workdir, unless absolute or under ~) before setup."""

    path: str
    url: str | None = None  # an object or a prefix in some bucket
    archive: str | None = None  # or an uploaded archive, with one entry named "content"
    job: str | None = None  # or what another job has stored
    part: Literal["output", "checkpoint"] = "output"  # of that job


class Container(Struct, frozen=True, kw_only=True):
    image: str
    username: str | None = None
    password_secret: str | None = None  # names one of the job's secrets


class Caching(Struct, frozen=True, kw_only=True):
    """What to keep of `setup`'s work, besides the Python environment that the agent makes."""

    owner: str  # the job, or its group
    paths: tuple[str, ...] = ()  # in the workdir, unless absolute or under ~
    swept: tuple[str, ...] = ()  # the variables that differ among the group's members
    image_id: str | None = None


class Serving(Struct, frozen=True, kw_only=True):
    """The command is a service's replica. It has crashed if it passes either limit."""

    ready: str  # a path that answers 2xx when the server can take requests
    ready_within_s: float = 1800  # of the command's start
    unhealthy_after_s: float = 60  # of failing that probe, once it has passed
    port: int | None = None  # for a server that cannot be told one


CheckpointFormat = Literal[
    "auto", "marker", "huggingface", "lightning", "dcp", "orbax", "file", "outputs"
]


class Task(Record, frozen=True, kw_only=True):
    """What to run. Written once for each version of the job."""

    job: str
    run: str
    setup: str | None = None
    envs: dict[str, str] = {}
    sealed_secrets: str | None = None
    workdir_archive: str | None = None
    mounts: tuple[Mount, ...] = ()
    container: Container | None = None
    cache: Caching | None = None
    serving: Serving | None = None
    array_index: int | None = None
    array_size: int | None = None
    start_from: Mount | None = None  # stands in for a first checkpoint; its `path` is its name
    stall_after_s: float | None = None  # with no sign of life for this long, it has crashed
    keep_failed_s: float = 0  # the machine stays for this long after a crash that ends the job
    checkpoint_format: CheckpointFormat = "auto"
    checkpoint_dir: str | None = None  # in the workdir, unless absolute or under ~
    save_signal: str | None = "SIGTERM"
    heartbeat_s: float = 10
    waiting_poll_s: float = 0.2  # between reads of the control object, with no attempt to run
    running_poll_s: float = 2
    idle_limit_s: float = 1800  # the machine removes itself after this long with no attempt
    offline_limit_s: float = 3600  # or with no bucket


class Rewind(Struct, frozen=True, kw_only=True):
    """The user went back to a checkpoint. What earlier attempts stored after it does not count."""

    to: tuple[int, int]  # (attempt, sequence)
    first_attempt: int  # to run after going back


class Assignment(Struct, frozen=True, kw_only=True):
    """The job's newest attempt. An agent that runs an older one kills it and stores nothing."""

    number: int
    members: tuple[str, ...]  # instance ids, by rank
    addresses: tuple[str, ...]
    # "now" asks the trainer to save; "at_checkpoint" does so after its next commit.
    stop: Literal["now", "at_checkpoint"] | None = None
    stop_grace_s: float = 120  # from asking to killing
    checkpoint_interval_s: float = 1800
    last_try: bool = False  # a crash ends the job, so the machine need not wait for a retry
    # The newest reported when it was assigned, as (attempt, sequence). Its loss must be noticed.
    checkpoint: tuple[int, int] | None = None
    # The attempt before crashed as it started, and this is its retry or the user has resumed.
    after_early_crash: Literal["retry", "resume"] | None = None
    rewind: Rewind | None = None


class RunEnd(Struct, frozen=True, kw_only=True):
    """Of a machine that is rented for a set time. Its cloud gives no notice, so its agent does."""

    notice_at: float
    at: float


class Control(Record, frozen=True, kw_only=True):
    """What the controller wants of a job's instances."""

    revision: int
    attempt: Assignment | None = None
    dismissed: tuple[str, ...] = ()  # these instances remove themselves
    drills: dict[str, float] = {}  # instance -> when it dies; acted on as a real notice is
    run_ends: dict[str, RunEnd] = {}  # by instance
    visits: dict[str, float] = {}  # instance -> until when someone may want to come in
    rewind: Rewind | None = None  # known before the attempt is, for fetching ahead
    stop_by: float | None = None  # the budget runs out: be saved and gone by this time


class Notice(Struct, frozen=True, kw_only=True):
    kind: Literal["eviction", "rebalance"]  # rebalance is advice: the job keeps running
    seen_at: float
    deadline: float | None = None
    planned: bool = False  # a time limit, which says nothing against the pool


class Commit(Struct, frozen=True, kw_only=True):
    """A checkpoint that is whole in the bucket."""

    attempt: int
    sequence: int
    name: str
    size_bytes: int
    saved_at: float  # when the trainer finished writing it
    committed_at: float
    step: int | None = None
    progress: float | None = None  # the job's own figure when it saved


class Exit(Struct, frozen=True, kw_only=True):
    """How an attempt ended here. Reported only once all it leaves behind is stored."""

    kind: Literal["succeeded", "crashed", "interrupted", "restore_failed"]
    at: float
    code: int | None = None
    detail: str = ""
    asked_at: float | None = None  # when the trainer was asked to save, if it was


class Note(Struct, frozen=True, kw_only=True):
    """Something for the job's event history."""

    number: int  # grows, so that the controller records each once
    kind: str
    message: str


class Startup(Struct, frozen=True, kw_only=True):
    """Where the agent's time went before it was ready."""

    began_at: float
    fetch_s: float  # until `setup` could start
    setup_s: float
    fetches_s: dict[str, float] = {}  # these ran side by side
    cache_bytes: int = 0  # restored


# Conditions that page for as long as an agent reports them.
Trouble = Literal["uploads_failing", "step_went_backwards", "unrecognised_checkpoints"]

# "quiet": no sign of life here for `stall_after_s`. "frozen": paused for the kill.
Stall = Literal["quiet", "frozen"]


class Report(Record, frozen=True, kw_only=True):
    """All that the controller needs to know of an instance. Times are by the agent's clock.

    Written to the heartbeat key at every heartbeat. When anything but `progress`, `metrics` or
    `in_flight` changes it is written to the inbox too, and the sequence grows, across restarts of
    the agent.
    """

    job: str
    instance: str
    sequence: int
    sent_at: float
    address: str = ""  # where the gang's other nodes reach it
    ready_at: float | None = None  # set up, and the newest checkpoint fetched
    startup: Startup | None = None  # comes with `ready_at`
    setup_error: str | None = None  # the job's own setup, code or mounts failed
    machine_fault: str | None = None  # such as a full disk: another machine may do better
    unfit: str | None = None  # a fault that was found while setting up, as with a dead GPU
    notice: Notice | None = None
    leaving: str | None = None  # why the machine is going away, when no notice says so
    shutting_down: bool = False  # `leaving` is not the agent's own choice
    rebooting: bool = False  # it is going down, and will be back
    boot_id: str = ""  # the kernel's, which tells a reboot from a restart of the agent
    reboots: int = 0  # since it last committed a checkpoint
    attempt: int = 0  # the last one it took up; the next three describe that attempt
    restored: Commit | None = None
    started_at: float | None = None  # restored, and the command is running
    exit: Exit | None = None
    commit: Commit | None = None  # the newest that this instance committed
    progress: float | None = None
    metrics: dict[str, float | None] = {}  # the latest of each; None for NaN and the infinities
    serving_at: float | None = None  # since when a replica is ready, and known to a gateway
    in_flight: float | None = None  # a replica's requests, as a mean over the last seconds
    stall: Stall | None = None  # for the gang's other nodes
    kept_until: float | None = None  # the job has failed, and `keep_failed` holds the machine
    troubles: dict[Trouble, str] = {}
    notes: tuple[Note, ...] = ()  # the last few
