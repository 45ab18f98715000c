"""What a service's admission stores beside its rulings. Each change is a write to the bucket."""

from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.admission.downtime import Downtime


class Terms(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one version of the job file asks for."""

    least: int
    most: int
    in_flight: float | None = None  # requests for each replica
    on_demand_base: int = 0
    availability: float | None = None
    max_hourly_cost: float | None = None  # of one replica
    page_after_s: float = 900
    max_failures: int = 0
    retry_exit_codes: tuple[int, ...] = ()
    # The version that its replicas run: an earlier one, if it changed nothing that they see.
    code_version: int = 1


class Update(Struct, frozen=True, kw_only=True, omit_defaults=True):
    version: int
    failures: int = 0  # of its replicas
    waiting_since: float | None = None  # for a machine, with which to replace an old replica


class Service(Struct, frozen=True, kw_only=True, omit_defaults=True):
    version: int = 1  # the newest that has wholly taken over
    update: Update | None = None
    update_failure: str = ""
    update_failed_at: float = 0
    request_key: str | None = None  # of the last update
    retiring: tuple[str, ...] = ()  # the members whose replicas are the next to be replaced

    wanted: int = 0
    surplus_since: float | None = None  # the load has needed fewer than are wanted
    surplus_peak: int = 0  # the most that it has needed since

    failures: int = 0  # in a row
    failed_at: float = 0
    trouble: str = ""  # the last failure, on one line
    pauses: tuple[float, ...] = ()  # until each of these times, one replica is not replaced

    has_served: bool = False
    short_since: float | None = None
    downtime: Downtime = Downtime()
    is_stopped: bool = False

    @property
    def newest_version(self) -> int:
        return self.update.version if self.update else self.version

    def stopped(self) -> "Service":
        """A resume starts afresh, with the newest code that has not been seen to fail."""
        return Service(version=self.newest_version, request_key=self.request_key, is_stopped=True)

    def updated(self, version: int, request_key: str | None) -> "Service":
        """With nothing that has worked to go back to, the new version takes over at once."""
        fresh = replace(
            self, request_key=request_key, update_failure="", failures=0, trouble="", pauses=()
        )
        if self.has_served:
            return replace(fresh, update=Update(version=version), retiring=())
        return replace(fresh, version=version, update=None)
