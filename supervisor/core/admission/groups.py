"""Sweeps, arrays and services: the terms that their members share."""

from msgspec import Struct

from supervisor.core.spec import Market
from supervisor.core.state import Job


class Group(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    size: int  # a service begins with one member, and adds more as it needs them
    market: Market = "spot"
    max_parallel: int | None = None
    on_demand_members: int = 0
    is_service: bool = False


def member_id(group: str, index: int) -> str:
    return f"{group}m{index}"


def shared_budget(members: list[Job]) -> float | None:
    """It is only ever raised, so members that are out of date can only understate it."""
    return max((job.group_budget for job in members if job.group_budget is not None), default=None)
