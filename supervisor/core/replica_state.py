"""What a job holds as a member of a service. This is a stored format, as `state` is.

A member runs one replica at a time. Each is a `Posting`, which is good for one machine and lasts
until its `Ending`. Then the member stands by for the next, so a service has only as many members as
it ever had replicas at once.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

EndingCause = Literal["evicted", "failed", "released", "budget"]


class Posting(Struct, frozen=True, kw_only=True, omit_defaults=True):
    number: int  # of the grant that began it. A later grant may change only its pools
    pools: tuple[str, ...]  # in the order to ask
    version: int
    at: float
    max_failures: int = 0  # crashes after which the server starts again on the same machine
    retry_exit_codes: tuple[int, ...] = ()
    is_urgent: bool = False  # the service has served, so this goes ahead of jobs that are new


class Ending(Struct, frozen=True, kw_only=True):
    cause: EndingCause
    at: float
    detail: str


class ReplicaRun(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The member's newest posting, and how it has gone."""

    posting: Posting | None = None
    instance: str = ""  # once it has a machine
    first_served_at: float | None = None
    serving_at: float | None = None  # since when it is ready, if it is
    ending: Ending | None = None

    @property
    def is_posted(self) -> bool:
        return self.posting is not None and self.ending is None


class ServiceStatus(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    """From the service's admission to one member, whose record shows it and pages for it."""

    number: int  # it replaces every status with a lower one
    wanted: int
    least: int
    most: int
    page_after_s: float
    version: int  # that serves, or is being replaced
    next_version: int | None = None  # while an update rolls
    update_waiting_since: float | None = None  # for a machine
    has_served: bool = False
    short_since: float | None = None  # of ready replicas
    trouble: str = ""  # why the last replica failed, while too few are ready
    update_failure: str = ""
    update_failed_at: float = 0

    def afresh(self) -> "ServiceStatus":
        """For a resume, which must not page for what was wrong before the service ended."""
        return replace(
            self, has_served=False, short_since=None, update_waiting_since=None, update_failure=""
        )
