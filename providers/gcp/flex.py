"""Flex-start: a request waits in Google's queue, and its machine then runs for a set time."""

import math
from collections.abc import Iterable
from typing import Any

from google.cloud import compute_v1

from providers.base import Market, Order
from providers.gcp.api import last_part, timestamp
from providers.gcp.settings import SHORTEST_RUN, Settings
from providers.gcp.shapes import GPUS

# Even with room to spare, a request is pending for a moment.
PATIENCE_S = 120
WAITING = "waiting in the Flex-start queue, for capacity or for preemptible quota"

_MARKETS: dict[str, Market] = {"SPOT": "spot", "FLEX_START": "flex"}
_BEFORE_RUNNING = ("PENDING", "PROVISIONING", "STAGING")


def market_of(instance: compute_v1.Instance) -> Market:
    return _MARKETS.get(instance.scheduling.provisioning_model, "on-demand")


def request_fields(order: Order, settings: Settings) -> dict[str, Any]:
    """Of the instance to insert."""
    longest_s = settings.flex_max_run.total_seconds()
    run_s = min(max(order.run_s or longest_s, SHORTEST_RUN.total_seconds()), longest_s)
    return {
        "scheduling": {
            "provisioningModel": "FLEX_START",
            "maxRunDuration": _duration(run_s),
            "instanceTerminationAction": "DELETE",
            "onHostMaintenance": "TERMINATE",
            "automaticRestart": False,
        },
        "params": {"requestValidForDuration": _duration(settings.flex_wait.total_seconds())},
        "reservationAffinity": {"consumeReservationType": "NO_RESERVATION"},
    }


def wait_s(planned: compute_v1.Instance) -> float:
    """For how long Google keeps this request in its queue; 0 for one that is never queued."""
    return float(planned.params.request_valid_for_duration.seconds)


def has_expired(planned: compute_v1.Instance, insert: compute_v1.Operation) -> bool:
    """Judged by the time that it took, since the error for an expired wait is not documented."""
    if not (wait_s(planned) and insert.insert_time and insert.end_time):
        return False
    return timestamp(insert.end_time) - timestamp(insert.insert_time) >= 0.9 * wait_s(planned)


def is_queued(instance: compute_v1.Instance) -> bool:
    """Neither the bill nor the run's clock starts until the machine runs."""
    return market_of(instance) == "flex" and instance.status in _BEFORE_RUNNING


def ends_at(instance: compute_v1.Instance) -> float | None:
    text = instance.resource_status.scheduling.termination_timestamp
    return timestamp(text) if text and market_of(instance) == "flex" else None


def started_at(instance: compute_v1.Instance) -> float | None:
    """When a flex machine left the queue."""
    if (end := ends_at(instance)) is None:
        return None
    if instance.last_start_timestamp:
        return timestamp(instance.last_start_timestamp)
    return end - float(instance.scheduling.max_run_duration.seconds)


def why_waiting(instance: compute_v1.Instance, quotas: Iterable[compute_v1.Quota]) -> str:
    """Google does not say. A request that lacks quota waits just like one that lacks capacity."""
    if instance.status != "PENDING":
        return "Google has found room, and is making the machine"
    free = {quota.metric: quota.limit - quota.usage for quota in quotas if quota.limit >= 0}
    for cards in instance.guest_accelerators:
        if gpu := GPUS.get(last_part(cards.accelerator_type)):
            metric = f"PREEMPTIBLE_NVIDIA_{gpu.name.replace('-', '_')}_GPUS"
            if free.get(metric, math.inf) < cards.accelerator_count:
                return f"waiting in the Flex-start queue, with too little {metric} quota free"
    return WAITING


def _duration(seconds: float) -> dict[str, str]:
    return {"seconds": str(math.ceil(seconds))}
