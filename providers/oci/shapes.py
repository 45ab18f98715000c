"""The shapes of an availability domain, and the sizes of them that fit a job.

A flexible shape has any size, so its instance type adds the OCPUs and the GB of memory, as in
VM.Standard.E5.Flex.4-32.
"""

import math
import re
from typing import NamedTuple

from msgspec import field

from providers.base import Accelerator, Needs, Pool, Unsupported
from providers.memo import Memo
from providers.oci.account import Account
from providers.oci.api import Model, memo
from providers.oci.series import Series, series_of

_SIZED = re.compile(r"(.+\.Flex)\.([1-9]\d{0,3})-([1-9]\d{0,4})", re.IGNORECASE)
_GB_PER_VCPU = 4
_LEAST_GB = 4
_LEAST_VCPUS = 2


class _OcpuOptions(Model):
    min: float
    max: float
    max_per_numa_node: float | None = None


class _MemoryOptions(Model):
    max_gb: float = field(name="maxInGBs")
    min_per_ocpu_gb: float = field(name="minPerOcpuInGBs")
    max_per_ocpu_gb: float = field(name="maxPerOcpuInGBs")
    max_per_numa_node_gb: float | None = field(name="maxPerNumaNodeInGBs", default=None)


class Shape(Model):
    name: str = field(name="shape")
    ocpus: float | None = None
    memory_gb: float | None = field(name="memoryInGBs", default=None)
    gpus: int | None = None
    rdma_ports: int | None = None
    quota_names: tuple[str, ...] | None = None
    ocpu_options: _OcpuOptions | None = None
    memory_options: _MemoryOptions | None = None

    @property
    def series(self) -> Series:
        return series_of(self.name)

    @property
    def is_flexible(self) -> bool:
        return self.name.endswith(".Flex")


class Size(NamedTuple):
    shape: Shape
    ocpus: float
    memory_gb: float

    @property
    def name(self) -> str:
        return instance_type(self.shape.name, self.ocpus, self.memory_gb)

    @property
    def cpus(self) -> float:
        return self.ocpus * self.shape.series.vcpus_per_ocpu

    @property
    def accelerator(self) -> Accelerator | None:
        gpus = self.shape.gpus
        return Accelerator(self.shape.series.gpu or "GPU", gpus) if gpus else None


def instance_type(shape: str, ocpus: float, memory_gb: float) -> str:
    return f"{shape}.{ocpus:g}-{memory_gb:g}" if shape.endswith(".Flex") else shape


class Shapes:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._sold: Memo[dict[str, Shape]] = memo(3600)

    def sold(self, region: str, domain: str) -> dict[str, Shape]:
        """By name, in lower case."""

        def look_up() -> dict[str, Shape]:
            account = self._account
            found = account.api.get_all(
                Shape,
                account.compute(region, "shapes"),
                compartmentId=account.compartment(region),
                availabilityDomain=domain,
            )
            return {shape.name.lower(): shape for shape in found}

        return self._sold.get(region, domain, look_up).value

    def size(self, pool: Pool) -> Size:
        sold = self.sold(pool.region, self._account.domain(pool))
        if size := _named(sold, pool.instance_type, Needs()):
            return size
        raise Unsupported(f"{pool.zone} does not sell {pool.instance_type} to this tenancy")

    def fitting(self, region: str, domain: str, needs: Needs) -> list[Size]:
        sold = self.sold(region, domain)
        names = needs.instance_types or [
            name for name, shape in sold.items() if needs.accelerators or shape.series.by_default
        ]
        sizes = {size.name: size for name in names if (size := _named(sold, name, needs))}
        return [
            size
            for size in sizes.values()
            if size.cpus >= needs.cpus
            and size.memory_gb >= needs.memory_gb
            and needs.accepts(size.accelerator)
        ]


def _named(sold: dict[str, Shape], name: str, needs: Needs) -> Size | None:
    """A flexible shape that is named without a size gets the least that meets the needs."""
    sized = _SIZED.fullmatch(name)
    shape = sold.get((sized[1] if sized else name).lower())
    if shape is None:
        return None
    if not shape.is_flexible:
        return Size(shape, shape.ocpus or 0, shape.memory_gb or 0)
    cores, memory = shape.ocpu_options, shape.memory_options
    if not (cores and memory):
        return None
    ocpus, gb = (int(sized[2]), int(sized[3])) if sized else _least(shape.series, memory, needs)
    # Past one NUMA node it is "extended memory", which has limits of its own and is never spot.
    most_gb = min(memory.max_per_numa_node_gb or memory.max_gb, ocpus * memory.max_per_ocpu_gb)
    is_sold = cores.min <= ocpus <= (cores.max_per_numa_node or cores.max)
    is_sold &= ocpus * memory.min_per_ocpu_gb <= gb <= most_gb
    return Size(shape, ocpus, gb) if is_sold else None


def _least(series: Series, memory: _MemoryOptions, needs: Needs) -> tuple[int, int]:
    vcpus = max(needs.cpus, _LEAST_VCPUS)
    gb = max(needs.memory_gb or _GB_PER_VCPU * vcpus, _LEAST_GB)
    ocpus = math.ceil(max(vcpus / series.vcpus_per_ocpu, gb / memory.max_per_ocpu_gb))
    return ocpus, math.ceil(max(gb, ocpus * memory.min_per_ocpu_gb))
