"""Converts a SkyPilot task's accelerators to ones that AWS, GCP or Azure sell.

`convert` asks no cloud, so the tables here only rename, add choices and warn. They never remove a
choice: `submit` checks the job against what is really on offer.
"""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from supervisor.files.errors import shown


class _Gpu(NamedTuple):
    """Its memory, and how many of it a machine of each cloud can have."""

    memory_gb: int
    aws: tuple[int, ...] = ()
    gcp: tuple[int, ...] = ()
    azure: tuple[int, ...] = ()


_CLOUDS = ("aws", "gcp", "azure")
_SOLD = {
    "T4": _Gpu(16, (1, 4, 8), (1, 2, 4), (1, 4)),
    "L4": _Gpu(24, (1, 4, 8), (1, 2, 4, 8)),
    "A10G": _Gpu(24, (1, 4, 8)),
    "A100": _Gpu(40, (8,), (1, 2, 4, 8, 16), (8,)),
    "L40S": _Gpu(48, (1, 4, 8)),
    "A100-80GB": _Gpu(80, (8,), (1, 2, 4, 8), (1, 2, 4, 8)),
    "H100": _Gpu(80, (1, 8), (1, 2, 4, 8), (1, 2, 8)),
    "RTXPRO6000": _Gpu(96, (), (1, 2, 4, 8)),
    "H200": _Gpu(141, (8,), (8,), (8,)),
    "B200": _Gpu(180, (8,), (8,)),
    "B300": _Gpu(268, (8,)),
}
# The default images have no driver for these. Each has its memory in GB, as in the next table.
_NEED_AN_IMAGE = {
    "K80": 12, "M60": 8, "P4": 8, "P100": 16, "V100": 16, "V100-32GB": 32, "A10": 24, "MI300X": 192,
}  # fmt: skip
_SOLD_ELSEWHERE = {
    "RTX3060": 12, "RTX3070": 8, "RTX3080": 10, "RTX3090": 24, "RTX4070": 12, "RTX4080": 16,
    "RTX4090": 24, "RTX5080": 16, "RTX5090": 32, "RTX4000": 8, "RTX5000": 16, "RTX6000": 24,
    "RTXA4000": 16, "RTXA4500": 20, "RTXA5000": 24, "RTXA6000": 48, "A4000": 16, "A4500": 20,
    "A5000": 24, "A6000": 48, "RTX2000ADA": 16, "RTX4000ADA": 20, "RTX5000ADA": 32,
    "RTX6000ADA": 48, "RTXPRO4000": 24, "RTXPRO4500": 32, "RTXPRO5000": 48, "A16": 16, "A30": 24,
    "A40": 48, "L20": 48, "L40": 48, "A800": 80, "H800": 80, "H20": 96, "GH200": 96,
}  # fmt: skip
_MEMORY_GB = {name: gpu.memory_gb for name, gpu in _SOLD.items()} | _NEED_AN_IMAGE | _SOLD_ELSEWHERE
# Other clouds put the maker, the socket or the edition into a GPU's name.
_VARIANT = re.compile(r"NVIDIA|TESLA|GEFORCE|SXM\d?|PCIE|NVL|NVLINK|MEGA|HBM\dE?|WK|SERVER")
_BY_MEMORY = re.compile(r"(?i)(?:nvidia:)?([0-9]{1,4})GB(\+?)(?::([0-9]{1,4}))?")
_COUNT = re.compile("([0-9]{1,2})(?:X|GPU)")
_MAX_WORDS = 16


def our_names(item: str, notes: list[str]) -> list[str]:
    """What one entry of `accelerators` is called here."""
    label = f"resources.accelerators: {shown(item)}"
    if match := _BY_MEMORY.fullmatch(item):
        least_gb = int(match[1])
        found = [
            f"{name}:{match[3] or 1}"
            for name, gpu in _SOLD.items()
            if gpu.memory_gb == least_gb or (match[2] and gpu.memory_gb > least_gb)
        ]
        if found:
            notes.append(f"{label} became the GPUs that have that memory")
        return found or [item]
    name, colon, count = item.partition(":")
    if re.fullmatch(r"[0-9]{0,4}\.[0-9]{1,9}", count):
        count = str(math.ceil(float(count)))
        notes.append(f"{label} was rounded up to {count}")
    ours = _our_name(name)
    if ours != name.upper() and ours in _MEMORY_GB:
        notes.append(f"{label} is called {ours} here, and may be any variant of that GPU")
    return [(ours if ours in _MEMORY_GB else name) + colon + count]


def _our_name(name: str) -> str:
    words = [word for word in re.split(r"[-_ ]", name.upper()) if not _VARIANT.fullmatch(word)]
    sizes = [word.removesuffix("B") + "B" for word in words if re.fullmatch(r"\d+GB?", word)]
    model = "".join(word for word in words if not re.fullmatch(r"\d+GB?", word))
    model = re.sub(r"^(RTXPRO\d+)W?S$", r"\1", model)  # Vast.ai's workstation and server editions
    return next((each for size in sizes if (each := f"{model}-{size}") in _MEMORY_GB), model)


def named_by(instance_type: str) -> str | None:
    """GPU clouds spell out the GPUs in a machine's name, as in gpu_8x_a100_80gb_sxm4."""
    words = re.split("[-_.]", instance_type.upper())[:_MAX_WORDS]
    count = next((match[1] for word in words if (match := _COUNT.fullmatch(word))), None)
    for start in range(len(words)):
        for length in (3, 2, 1):
            name = _our_name("-".join(words[start : start + length]))
            if count and name in _MEMORY_GB and words[start][:1].isalpha():
                return f"{name}:{count}"
    return None


def fewest(items: list[str]) -> int:
    """How many GPUs the job can count on."""
    return min((_parts(item)[1] for item in items), default=0)


def with_stand_ins(
    items: list[str],
    clouds: Collection[str],
    notes: list[str],
    *,
    has_image: bool,
    needs_cuda_10: bool,
) -> list[str]:
    """Adds the nearest GPUs, when `clouds` sell none of those that the task asks for."""
    if not set(clouds) <= set(_CLOUDS):
        return items
    clouds = clouds or _CLOUDS
    wanted = {item: _parts(item) for item in items}
    problems = {
        item: problem
        for item, (name, count) in wanted.items()
        if (problem := _problem(name, count, clouds, has_image))
    }
    notes += [f"resources.accelerators: {shown(item)} {why}" for item, why in problems.items()]
    if len(problems) < len(wanted):
        return items
    # The T4 is the newest GPU of CUDA 10. Otherwise it is too slow, and lacks bfloat16.
    choices = ["T4"] if needs_cuda_10 else [name for name in _SOLD if name != "T4"]
    added = dict.fromkeys(
        each for parts in wanted.values() for each in _nearest(*parts, choices, clouds)
    )
    if added:
        notes.append(
            f"resources.accelerators: added {' and '.join(added)}, with at least as much memory; "
            "speed and price differ"
        )
    elif items:
        notes.append("resources.accelerators: no pool will fit; choose another GPU")
    return [*items, *added]


def _parts(item: str) -> tuple[str, int]:
    name, _, count = item.partition(":")
    return name, int(count) if re.fullmatch(r"\s*[0-9]{1,4}", count) else 1


def _counts(name: str, clouds: Collection[str]) -> list[int]:
    return sorted({count for cloud in clouds for count in getattr(_SOLD[name], cloud)})


def _problem(name: str, count: int, clouds: Collection[str], has_image: bool) -> str | None:
    if name in _NEED_AN_IMAGE:
        return None if has_image else "needs a resources.image_id that has its driver"
    counts = _counts(name, clouds) if name in _SOLD else []
    if count in counts:
        return None
    problem = f"is not known to be sold on {', '.join(clouds)}"
    if counts:
        problem += f"; a machine has {' or '.join(map(str, counts))} of them"
    elif name in _SOLD_ELSEWHERE:
        problem += "; Vast.ai may have it, if resources.infra names vast"
    return problem


def _nearest(name: str, count: int, choices: list[str], clouds: Collection[str]) -> list[str]:
    fitting = {
        other: _MEMORY_GB[other]
        for other in choices
        if _MEMORY_GB[other] >= _MEMORY_GB.get(name, math.inf) and count in _counts(other, clouds)
    }
    least_gb = min(fitting.values(), default=0)
    return [f"{other}:{count}" for other, memory_gb in fitting.items() if memory_gb == least_gb]
