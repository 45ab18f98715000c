"""The contract that every cloud adapter keeps.

A provider holds no state that matters: any daemon may call it, from many threads, and may die
between any two calls. Machines are known by the instance id the controller chose, never by address.

Most providers rent machines, which boot a script as root. Others start it as a command, in a
container or under a batch scheduler, and may queue the request. `Provider.traits` says which.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Literal, Self

from msgspec import Struct

Market = Literal["spot", "flex", "on-demand"]  # flex is queued, then uninterrupted for a set time
Request = dict[str, Any]

# Stands for the job's key in a stored or displayed request; `launch` fills it in.
KEY_PLACEHOLDER = "@JOB_KEY@"

OFFERS_LAST_S = 900

DEPLOYMENT_TAG = "spot-supervisor-deployment"
JOB_TAG = "spot-supervisor-job"
INSTANCE_TAG = "spot-supervisor-instance"


class Pool(Struct, frozen=True):
    provider: str
    region: str
    zone: str  # unique within the provider
    instance_type: str

    @property
    def id(self) -> str:
        return f"{self.provider}/{self.zone}/{self.instance_type}"


class Accelerator(Struct, frozen=True):
    name: str  # "A100", "A100-80GB", "H100", "L4"; compared without regard to case
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """From "A100:8", or "A100" for one."""
        name, _, count = text.partition(":")
        return cls(name, int(count or 1))


class Needs(Struct, frozen=True, kw_only=True):
    """What one node must have. An empty tuple allows anything."""

    accelerators: tuple[Accelerator, ...] = ()  # any of
    instance_types: tuple[str, ...] = ()  # any of
    cpus: float = 0  # at least
    memory_gb: float = 0  # at least
    disk_gb: int | None = None  # as in Order; it sets `Offer.disk_price`
    reservation: str | None = None  # only the pools in which it holds machines

    def accepts(self, accelerator: Accelerator | None) -> bool:
        if not self.accelerators or accelerator is None:
            return not self.accelerators
        wanted = {(each.name.lower(), each.count) for each in self.accelerators}
        return (accelerator.name.lower(), accelerator.count) in wanted


class Billing(Struct, frozen=True, kw_only=True):
    minimum_s: float = 0
    waived_s: float = 0  # a spot machine that the cloud takes back this young is free
    egress_per_gb: float = 0  # to another cloud
    ingress_per_gb: float = 0  # from anywhere
    region_egress_per_gb: float = 0  # to another region of this cloud


class Reservation(Struct, frozen=True, kw_only=True):
    """What the reservation that a job names holds in one pool."""

    machines: int | None = None  # in use or not; None when the cloud does not say yet
    warning: str = ""  # completes "the reservation NAME ..."


class Offer(Struct, frozen=True, kw_only=True):
    """A pool and its prices, in dollars an hour. A price of None means not sold that way."""

    pool: Pool
    spot_price: float | None
    on_demand_price: float | None
    flex_price: float | None = None
    longest_run_s: float = 0  # of a flex machine
    priced_at: float
    notice_s: float
    boot_s: float = 300  # typically, from launch until the agent runs
    accelerator: Accelerator | None = None
    cpus: float = 0
    memory_gb: float = 0
    quota_family: str = ""  # pools of one region and family draw on the same quota
    obtainability: float | None = None  # the provider's own advice, from 0 to 1
    billing: Billing = Billing()
    needs_image: bool = False  # the default image cannot drive its GPU, so a job must name one
    price_error: str | None = None  # a look-up failed, so prices and other pools may be missing
    disk_price: float = 0  # dollars an hour for a machine's disks, which the prices leave out
    # A queued request is left alone for this long, as for an autoscaler. Then others are asked too.
    queue_patience_s: float = 0
    reservation: Reservation | None = None  # a job that names one is given no pool without this


class Traits(Struct, frozen=True, kw_only=True):
    """How a provider differs from a cloud of virtual machines. The controller does the rest."""

    # The script runs in the foreground until the agent is done, perhaps without root. It installs
    # no service, changes nothing outside its folder, and never shuts the host down. SIGTERM is its
    # eviction notice, `Offer.notice_s` ahead.
    starts_as_command: bool = False
    runs_image: bool = False  # the agent starts inside `Order.container_image`
    # False: `launch` is sent at most once, and an unknown outcome is looked up in `machines`.
    has_launch_tokens: bool = True
    has_gangs: bool = True
    # The host's owner can read the machine. Only a job whose `infra` names the provider goes there.
    is_untrusted: bool = False


class Guest(Struct, frozen=True, kw_only=True):
    """What the agent must be told about the machine it wakes up on."""

    cloud: str  # names a module of `workers.clouds`
    metadata_url: str  # empty when the machine sets SPOT_METADATA_URL itself
    settings: dict[str, str] = {}
    bucket_options: dict[str, str] = {}  # for a bucket in the machine's own cloud; no secrets
    scratch: str = ""  # where a command makes its folder; empty for $TMPDIR, or else /tmp
    shares_host: bool = False  # despite `runs_image`, the files outside that folder are others'


class Order(Struct, frozen=True, kw_only=True):
    """One machine to launch."""

    instance: str  # up to 40 of [a-z0-9-], starts with a letter, never used twice
    job: str
    pool: Pool
    market: Market
    boot_script: str  # bash, run as root or as a command; holds KEY_PLACEHOLDER
    price: float | None = None  # dollars an hour, as offered, for a provider that takes bids
    run_s: float | None = None  # in the flex market, for how long it is needed once it starts
    disk_gb: int | None = None
    image_id: str | None = None
    container_image: str | None = None  # the job's, for a provider that runs images
    gang: bool = False  # the job's machines in this pool talk to each other
    reservation: str | None = None


class GangNetwork(Struct, frozen=True, kw_only=True):
    """What a job needs to use the network between its nodes."""

    variables: dict[str, str] = {}  # for NCCL and the like; the job's own values win
    paths: tuple[str, ...] = ()  # devices and files of the machine that a container must see
    warning: str = ""  # why it is slower than the type could be, and what to do


class Image(Struct, frozen=True):
    name: str  # stands for whichever is newest; differs between regions if the id does
    id: str  # as `Order.image_id` takes it


class Machine(Struct, frozen=True, kw_only=True):
    """A machine as its cloud reports it."""

    instance: str
    job: str
    pool: Pool
    market: Market
    launched_at: float
    cloud_id: str
    # "queued" waits for room and costs nothing; `terminate` withdraws it. `launched_at` is when it
    # left the queue, or when it was submitted if it has not, even once it has ended there.
    # "stopped" will never run the job again, but exists until it is terminated.
    state: Literal["queued", "alive", "stopped", "gone"] = "alive"
    evicted: bool | None = None  # whether the cloud took it back; None when it does not say
    ended_at: float | None = None  # when it stopped costing
    billed: bool = True  # False for a stopped machine whose cloud no longer charges for it
    reason: str = ""  # the cloud's words, when it ended the machine for a fault, or while it waits
    ends_at: float | None = None  # of a flex machine's run; its agent counts down to this
    dies_at: float | None = None  # it is being taken back, and will be gone by then
    planned_end: bool = False  # `dies_at` is a time limit, which says nothing against the pool


class CloudEvent(Struct, frozen=True, kw_only=True):
    """News of a machine that arrives from outside it. May be late, repeated or not ours."""

    cloud_id: str
    kind: Literal["eviction", "rebalance", "ended"]
    deadline: float | None = None  # when an eviction takes the machine


class Check(Struct, frozen=True, kw_only=True):
    """One line of `doctor`."""

    name: str
    ok: bool
    detail: str
    fix: str = ""


class ProviderError(Exception):
    """A failed call. Subclasses are named for what the caller does next.

    From `launch`, each of them but OutcomeUnknown promises that this call left nothing behind.
    """


class NoCapacity(ProviderError):
    """Rest this pool and try another."""


class PriceTooLow(ProviderError):
    """Rest this pool until its price falls."""


class Unsupported(ProviderError):
    """This pool does not sell what was asked for; rest it for long."""


class QuotaExceeded(ProviderError):
    """Skip every pool that shares the quota, in this market."""

    def __init__(self, message: str, scope: Literal["family", "region", "provider"]) -> None:
        super().__init__(message)
        self.scope = scope


class Throttled(ProviderError):
    """Leave the region alone for a while."""

    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Misconfigured(ProviderError):
    """Credentials, permissions, image or network are wrong; a person must act."""


class OutcomeUnknown(ProviderError):
    """The call may have worked. Repeat it unchanged, or look."""


class Provider(ABC):
    """One cloud account, seen by one deployment. Every call is bounded in time."""

    name: str
    traits: Traits = Traits()
    listing_lag_s: float  # how long a new machine may be missing from `machines`
    poll_s: float = 10  # how often to call `machines`, unless configured otherwise
    offers_last_s: float = OFFERS_LAST_S  # until `offers` is asked again
    launch_weight: float = 1  # how many calls a launch counts as, against the region's limit

    @classmethod
    @abstractmethod
    def open(cls, settings: Any, deployment: str) -> Self:
        """Build the adapter from its `Settings`, without calling the cloud."""

    @abstractmethod
    def regions(self) -> list[str]:
        """The configured regions."""

    @abstractmethod
    def offers(self, region: str, needs: Needs) -> list[Offer]:
        """The pools that fit. May be slow: the caller caches the answer.

        Raises Unsupported if the region has the reservation that is named, but it cannot serve.
        """

    @abstractmethod
    def guest(self, pool: Pool, instance: str) -> Guest:
        """How the agent on this machine hears notices and removes the machine."""

    @abstractmethod
    def plan(self, order: Order) -> Request:
        """The exact request, as JSON, with its idempotency token. Creates nothing."""

    @abstractmethod
    def launch(self, pool: Pool, request: Request, job_key: str) -> Machine:
        """Send a planned request. However often it is sent, there is one machine.

        Without `has_launch_tokens` it is sent only once. The machine may be "queued".
        """

    @abstractmethod
    def machines(self, region: str) -> list[Machine]:
        """Every machine with this deployment's tag. Raises rather than return part of them.

        Two that share an instance id are both given.
        """

    @abstractmethod
    def terminate(self, pool: Pool, instance: str, *, abrupt: bool = False) -> bool:
        """Start removing the machine and all it owns, if it has this deployment's tag.

        Returns promptly, and is called again until the machine is gone. True means that it was
        found and is gone now; a missing machine is False, and no error. `abrupt` skips the
        guest's shutdown where the cloud can. If two machines share the id, both are removed.
        """

    @abstractmethod
    def checks(self) -> list[Check]:
        """Test credentials, network, image and quota without spending anything."""

    def reaches_bucket(self, url: str) -> bool:
        """Whether its machines get into this bucket by their own means, as on a shared disk.

        A cloud need not say so of its own buckets.
        """
        return False

    def gang_network(self, order: Order) -> GangNetwork:
        """What `plan` gives this node of a gang. The order's boot script is not written yet."""
        return GangNetwork()

    def default_image(self, pool: Pool) -> Image | None:
        """What `plan` would boot now, if that changes with time. A job keeps its first."""
        return None

    def has_image(self, pool: Pool, image_id: str) -> bool:
        """Whether what `default_image` once gave can still be launched."""
        return False

    def sweep(self, region: str) -> list[str]:
        """Delete our disks, interfaces, addresses and groups that have no machine. Names them."""
        return []

    def event_regions(self) -> list[str]:
        """The regions that have a queue for `events`."""
        return []

    def events(self, region: str) -> Iterator[CloudEvent]:
        """Wait briefly for one batch. Each is acknowledged when the caller asks for the next."""
        return iter(())
