"""Between Vast.ai's names for GPUs, such as "A100 SXM4", and a job file's, such as A100-80GB."""

import re

from providers.base import Accelerator
from providers.vast.api import Hardware

_FORMS = ("SXM", "SXM4", "PCIE", "NVL", "WS", "S")  # how a card is mounted, as a last word
_MAKES = ("Tesla", "Q")
# Where one name covers two sizes: the larger's name, and the MB from which a card is that.
_LARGER = {"A100": ("A100-80GB", 60_000), "V100": ("V100-32GB", 24_000)}
_WORDS = re.compile(r"(RTX|GTX)?(PRO)?(.+?)(TI)?")


def accelerator_of(hardware: Hardware) -> Accelerator:
    words = [word for word in hardware.gpu_name.split() if word not in (*_FORMS, *_MAKES)]
    name = re.sub("[^A-Za-z0-9]", "", "".join(words))
    larger, from_mb = _LARGER.get(name, (name, 0))
    return Accelerator(larger if (hardware.gpu_ram or 0) >= from_mb else name, hardware.num_gpus)


def spellings(name: str) -> list[str]:
    """All that Vast.ai might call it. A search ignores those that name nothing."""
    match = _WORDS.fullmatch(re.sub(r"-\d+GB$", "", name.upper()).replace("-", ""))
    words = [word for word in match.groups() if word] if match else []
    plain = " ".join(words).replace("ADA", "Ada").replace(" TI", " Ti")
    return [plain, *(f"{make} {plain}" for make in _MAKES), *(f"{plain} {f}" for f in _FORMS)]
