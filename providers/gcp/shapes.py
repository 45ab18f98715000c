"""What each machine series and GPU is called, and what it needs in a launch request."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from providers.base import Accelerator


class Gpu(NamedTuple):
    name: str  # ours
    skus: tuple[str, ...]  # how the price catalogue may describe it
    # For a GPU that is attached to an N1 machine: count -> the most vCPUs and GB it may have.
    n1_limits: dict[int, tuple[int, int]] | None = None


GPUS = {
    "nvidia-tesla-t4": Gpu("T4", ("nvidia tesla t4",), {1: (48, 312), 2: (48, 312), 4: (96, 624)}),
    "nvidia-tesla-p4": Gpu("P4", ("nvidia tesla p4",), {1: (24, 156), 2: (48, 312), 4: (96, 624)}),
    "nvidia-tesla-p100": Gpu(
        "P100", ("nvidia tesla p100",), {1: (16, 104), 2: (32, 208), 4: (64, 208)}
    ),
    "nvidia-tesla-v100": Gpu(
        "V100", ("nvidia tesla v100",), {1: (12, 78), 2: (24, 156), 4: (48, 312), 8: (96, 624)}
    ),
    "nvidia-l4": Gpu("L4", ("nvidia l4",)),
    "nvidia-tesla-a100": Gpu("A100", ("nvidia tesla a100",)),
    "nvidia-a100-80gb": Gpu("A100-80GB", ("nvidia tesla a100 80gb",)),
    "nvidia-h100-80gb": Gpu("H100", ("nvidia h100 80gb",)),
    "nvidia-h100-mega-80gb": Gpu("H100", ("nvidia h100 80gb mega", "nvidia h100 80gb plus")),
    "nvidia-h200-141gb": Gpu("H200", ("h200 141gb",)),
    "nvidia-b200": Gpu("B200", ("a4 nvidia b200 (1 gpu slice)",)),
    "nvidia-rtx-pro-6000": Gpu("RTXPRO6000", ("rtx 6000 96gb",)),
}

# The default image has NVIDIA's open kernel modules, which start at Turing.
_BEFORE_TURING = {"nvidia-tesla-p4", "nvidia-tesla-p100", "nvidia-tesla-v100"}
# Later series want gVNIC and, a few aside, boot only from Hyperdisk.
_VIRTIO_SERIES = {"a2", "c2", "c2d", "e2", "f1", "g1", "g2", "m1", "m2", "n1", "n2", "n2d", "t2d"}
_PERSISTENT_DISK_SERIES = _VIRTIO_SERIES | {"a3", "a3plus", "c3", "c3d", "h3", "m3", "t2a", "z3"}
_A3_SERIES = {"a3-megagpu": "a3plus", "a3-ultragpu": "a3ultra"}
# These report one GPU, and have an eighth, a quarter and a half of one.
_GPU_SLICES = {"g4-standard-6", "g4-standard-12", "g4-standard-24"}
# Without a reservation, Google sells these only as spot or Flex-start machines.
_NOT_ON_DEMAND = re.compile(r"a3-highgpu-[124]g|a3-ultragpu-|a4x?-")
_GPUDIRECT = re.compile(r"a3-\w+-8g|a4x?-")
_ATTACHABLE = {gpu.name.lower(): kind for kind, gpu in GPUS.items() if gpu.n1_limits}


class Shape(NamedTuple):
    """A machine type, and the GPUs attached to it where they are not part of the type.

    Attached GPUs change a pool's price and capacity, so they are part of its instance type:
    `n1-standard-8.v100x2`.
    """

    machine_type: str
    attached_gpu: str = ""
    attached_count: int = 0

    @classmethod
    def parse(cls, instance_type: str) -> Self:
        match = re.fullmatch(r"(.+)\.(\w+)x(\d+)", instance_type)
        if match and match[2] in _ATTACHABLE:
            return cls(match[1], _ATTACHABLE[match[2]], int(match[3]))
        return cls(instance_type)

    @classmethod
    def of(cls, machine_type: str, guest_accelerators: Sequence[Any]) -> Self:
        """As the API describes a machine, listing the GPUs even where its type includes them."""
        if not (machine_type.startswith("n1-") and guest_accelerators):
            return cls(machine_type)
        gpus = guest_accelerators[0]
        return cls(machine_type, gpus.accelerator_type.rpartition("/")[2], gpus.accelerator_count)

    @property
    def instance_type(self) -> str:
        if not self.attached_gpu:
            return self.machine_type
        gpu = accelerator(self.attached_gpu, self.attached_count)
        return f"{self.machine_type}.{gpu.name.lower()}x{gpu.count}"

    @property
    def series(self) -> str:
        parts = self.machine_type.split("-")
        return _A3_SERIES.get("-".join(parts[:2]), parts[0])

    @property
    def has_gpus(self) -> bool:
        return bool(self.attached_gpu) or (self.series[0] in "ag" and self.series != "g1")

    @property
    def has_gpu_slice(self) -> bool:
        return self.machine_type in _GPU_SLICES

    @property
    def needs_image(self) -> bool:
        """A slice wants the vGPU driver."""
        return self.has_gpu_slice or self.attached_gpu in _BEFORE_TURING

    @property
    def sold_on_demand(self) -> bool:
        return not _NOT_ON_DEMAND.match(self.machine_type)

    @property
    def sold_as_flex(self) -> bool:
        return self.has_gpus and not self.series.startswith("a4x")

    @property
    def disk_type(self) -> str:
        return "pd-balanced" if self.series in _PERSISTENT_DISK_SERIES else "hyperdisk-balanced"

    @property
    def needs_gvnic(self) -> bool:
        return self.series not in _VIRTIO_SERIES

    @property
    def has_gpudirect(self) -> bool:
        return bool(_GPUDIRECT.match(self.machine_type))


def accelerator(kind: str, count: int) -> Accelerator:
    return Accelerator(GPUS[kind].name if kind in GPUS else kind.removeprefix("nvidia-"), count)
