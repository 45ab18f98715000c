"""A rental's label, which is its only tag, and what its several statuses come to."""

import time

from msgspec.structs import replace

from providers.base import Machine
from providers.vast.api import Rental
from providers.vast.market import pool_of

EXPIRY_NOTICE_S = 600
_STOPPED = {
    "stopped": "it was stopped",
    "exited": "its container exited",
    "unknown": "Vast.ai has lost touch with its host",
    "offline": "its host is offline",
}
# Vast.ai leaves such a container loading for ever.
_CANNOT_START = ("Error response from daemon", "failed to create task")
_QUOTED_CHARACTERS = 200


def label_prefix(deployment: str) -> str:
    return f"spot:{deployment}:"


def label_of(deployment: str, instance: str, job: str) -> str:
    """Short, since labels of over 60 characters are documented but not known to work."""
    is_implied = instance.rpartition("-")[0] == job
    return label_prefix(deployment) + (instance if is_implied else f"{instance}:{job}")


def instance_and_job(label: str) -> tuple[str, str]:
    instance, _, job = label.split(":", 2)[2].partition(":")
    return instance, job or instance.rpartition("-")[0]


def machine_of(rental: Rental) -> Machine:
    instance, job = instance_and_job(rental.label)
    now = time.time()
    machine = Machine(
        instance=instance,
        job=job,
        pool=pool_of(rental),
        market="spot" if rental.is_bid else "on-demand",
        launched_at=rental.start_date or now,
        cloud_id=str(rental.id),
    )
    # One that is stopped would start again by itself when its bid wins, so it must be destroyed.
    stopped = replace(machine, state="stopped", billed=False)
    said = " ".join((rental.status_msg or "").split())[:_QUOTED_CHARACTERS]
    if {rental.cur_state, rental.next_state, rental.intended_status} == {"stopped"}:
        if rental.is_bid:
            return replace(stopped, evicted=True)
        return replace(stopped, reason="Vast.ai stopped it; check the account's credit")
    if why := _STOPPED.get(rental.actual_status or ""):
        return replace(stopped, reason=f"{why}: {said}" if said else why)
    if rental.actual_status != "running" and any(words in said for words in _CANNOT_START):
        return replace(stopped, evicted=False, reason=f"its container cannot start: {said}")
    if rental.end_date and rental.end_date - now < EXPIRY_NOTICE_S:
        return replace(machine, dies_at=rental.end_date, planned_end=True)
    return machine
