"""What the conformance suite needs of a loopback cloud.

Each module beside this one that is named after a provider defines `Harness(CloudHarness)`, and
tests/providers/test_conformance.py runs against it. Machines are named by the controller's
instance id. A harness looks at its own records, never through the adapter under test.
"""

from abc import ABC, abstractmethod
from importlib import import_module

from providers.registry import open_provider

FAULTS = frozenset(
    {
        "quota",  # launch: refused for quota
        "throttled",  # launch: refused for the rate of calls
        "forbidden",  # launch: refused for lack of permission
        "failed_operation",  # launch: accepted, and then it dies for lack of capacity
        "lost_reply",  # launch: the machine is made, and the connection drops
        "delete_fails",  # terminate: a server error, and the machine stays
        "later_page_fails",  # listing: every page but the first is a server error
        "lagging_list",  # listing: machines launched meanwhile are left out until it is lifted
    }
)


class CloudHarness(ABC):
    name: str  # the provider's
    pool = None  # a Pool sold in `markets`, with room for any number until `set_capacity`
    needs = None  # Needs that `pool` meets
    faults = FAULTS  # those that this cloud can have
    # What `Provider.traits` does not say:
    markets = ("spot", "on-demand")
    is_free = False  # both prices are 0
    queues = False  # a launch may be "queued" at first, and in a full pool stays so
    gives_notice = True
    notice_is_event = False  # it reaches the controller by `Provider.events`, and not the machine
    removes_itself = True  # or it is "stopped" when its script ends, until it is terminated

    def __init__(self, folder, run_guests=False):
        """With `run_guests`, each machine runs its boot data in a GuestMachine."""
        self.folder = folder
        self.run_guests = run_guests

    @abstractmethod
    def __enter__(self):
        """Start the servers. Listings come in pages of at most five machines."""

    @abstractmethod
    def __exit__(self, *_):
        """Stop the servers and every guest."""

    @abstractmethod
    def config(self):
        """The `providers.<name>` section of a configuration that uses this cloud."""

    def provider(self, deployment="test"):
        """A fresh adapter, as a restarted daemon would have."""
        settings = import_module(f"providers.{self.name}.settings").Settings(**self.config())
        return open_provider(self.name, settings, deployment)

    @abstractmethod
    def set_capacity(self, pool, capacity):
        """Refuse spot launches, or queue them, while the pool has this many machines."""

    @abstractmethod
    def set_fault(self, fault):
        """One of `faults` applies to every call from now on; None lifts it."""

    @abstractmethod
    def give_notice(self, instance):
        """Announce an eviction on the machine's metadata service, or by SIGTERM to a command."""

    @abstractmethod
    def kill(self, instance):
        """Take the machine back at once. The next launch gets the address that it had."""

    @abstractmethod
    def boot_script(self, instance):
        """The script that the machine received, decoded."""

    @abstractmethod
    def leftovers(self):
        """A name for each machine, disk, interface and address that exists and would cost."""
