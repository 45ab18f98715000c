"""What the core needs to know of a job file and of the configuration."""

from typing import Literal, get_args

from msgspec import Struct

# In the order in which a job falls back. Flex is queued, and then uninterrupted for a set time.
Market = Literal["spot", "flex", "on-demand"]
MARKETS: tuple[Market, ...] = get_args(Market)

SETUP_LIMIT_S = 6 * 3600  # the agent keeps to this
MAX_CLOCK_SKEW_S = 60  # between daemons; a stored time further ahead than this was wrong


class Spec(Struct, frozen=True, kw_only=True):
    min_nodes: int = 1
    max_nodes: int = 1
    market: Market = "spot"
    page_after_s: float = 900
    flex_after_s: float | None = None
    on_demand_after_s: float | None = None
    work_s: float | None = None  # at speed 1 on max_nodes, if never interrupted
    speeds: dict[str, float] = {}  # by accelerator, as `h100` or `h100:8`
    deadline_at: float | None = None
    budget: float | None = None
    max_hourly_cost: float | None = None
    max_failures: int = 0
    retry_exit_codes: tuple[int, ...] = ()
    checkpoint_page_after_s: float | None = 7200
    window_minutes: tuple[tuple[int, int], ...] = ()  # [from, to), counted from Monday 00:00
    timezone: str = "UTC"
    group: str | None = None  # the sweep or array it belongs to
    group_index: int = 0
    priority: int = 0
    after: tuple[str, ...] = ()  # the jobs and groups that must have succeeded
    max_runtime_s: float | None = None
    keep_failed_s: float = 0

    @property
    def markets(self) -> list[Market]:
        """Its own, and then those that its policy lets it fall back to."""
        permitted = {
            "flex": self.flex_after_s is not None,
            "on-demand": self.on_demand_after_s is not None or self.deadline_at is not None,
        }
        later = MARKETS[MARKETS.index(self.market) + 1 :]
        return [self.market, *(market for market in later if permitted[market])]


class Timeouts(Struct, frozen=True, kw_only=True):
    """From the configuration's `timing`."""

    retry_max_s: float = 30
    return_after_s: float = 300
    boot_limit_s: float = 3600  # until the agent runs; and for a restore
    ready_limit_s: float = 3600 + SETUP_LIMIT_S  # until `setup` is done, from the launch as well
    gang_wait_s: float = 600
    stop_grace_s: float = 120
