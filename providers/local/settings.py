"""The `providers.local` section of the configuration."""

from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from providers.base import Accelerator, Needs, Pool
from providers.prices import Dollars

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=63)]
_ON_DEMAND_PER_SPOT_DOLLAR = 3


class LocalPool(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    zone: Name = Field(description="The pool's id is local/ZONE/INSTANCE_TYPE.")
    instance_type: Name = Field(description="Any name.")
    region: Name | None = Field(default=None, description="By default, the zone's name.")
    capacity: int = Field(default=8, ge=0, description="How many spot machines it holds at once.")
    on_demand_capacity: int | None = Field(default=None, ge=0, description="By default, no limit.")
    spot_price: Dollars | None = Field(
        default=None,
        description="Dollars an hour. By default a third of the on-demand price, or 1.",
    )
    on_demand_price: Dollars | None = Field(
        default=None, description="Dollars an hour. By default three times the spot price."
    )
    accelerators: str | None = Field(
        default=None,
        pattern=r"^[\w.-]+(:[1-9]\d*)?$",
        description="What it claims to have, as A100:8.",
    )
    cpus: float | None = Field(default=None, gt=0, description="By default it meets any need.")
    memory: float | None = Field(
        default=None, gt=0, description="In GB. By default it meets any need."
    )

    @property
    def pool(self) -> Pool:
        return Pool("local", self.region or self.zone, self.zone, self.instance_type)

    @property
    def accelerator(self) -> Accelerator | None:
        return Accelerator.parse(self.accelerators) if self.accelerators else None

    @property
    def prices(self) -> tuple[float, float]:
        """Spot and on-demand."""
        spot, on_demand = self.spot_price, self.on_demand_price
        if spot is None:
            spot = 1 if on_demand is None else on_demand / _ON_DEMAND_PER_SPOT_DOLLAR
        if on_demand is None:
            on_demand = round(spot * _ON_DEMAND_PER_SPOT_DOLLAR, 6)
        return spot, on_demand

    def fits(self, needs: Needs) -> bool:
        return (
            (not needs.instance_types or self.instance_type in needs.instance_types)
            and needs.accepts(self.accelerator)
            and (self.cpus is None or self.cpus >= needs.cpus)
            and (self.memory is None or self.memory >= needs.memory_gb)
        )


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    boot_time: timedelta = Field(
        default=timedelta(0), ge=timedelta(0), description="How long a machine takes to boot."
    )
    notice: timedelta = Field(
        default=timedelta(seconds=10),
        ge=timedelta(0),
        description="The warning before an eviction.",
    )
    folder: Path | None = Field(
        default=None,
        description="Holds the machines' disks. By default, local/ in the state folder.",
    )
    pools: tuple[LocalPool, ...] = Field(
        default=(
            LocalPool(zone="a", instance_type="small", capacity=64, spot_price=0.9),
            LocalPool(zone="b", instance_type="small", capacity=64, spot_price=1.0),
            LocalPool(zone="c", instance_type="small", capacity=64, spot_price=1.1),
        ),
        min_length=1,
        description="The pools on offer.",
    )

    @model_validator(mode="after")
    def _pools_are_distinct(self) -> Self:
        for pool_id, count in Counter(entry.pool.id for entry in self.pools).items():
            if count > 1:
                raise ValueError(f"the pool {pool_id} is listed twice; keep one")
        return self
