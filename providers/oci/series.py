"""What the API does not say of a shape: its GPU, its parts in the price list, and its markets."""

import re
from typing import NamedTuple


class Series(NamedTuple):
    part: str = ""  # priced for each GPU, or else for each OCPU
    memory_part: str = ""  # for each GB, where memory is not included
    gpu: str = ""
    preemptible: bool = False
    by_default: bool = False  # a candidate for a job that names neither a GPU nor a type
    vcpus_per_ocpu: int = 2


_SERIES = {
    r"VM\.GPU2\.\d+": Series("B88518", gpu="P100", preemptible=True),
    r"BM\.GPU2\.\d+": Series("B88517", gpu="P100"),
    r"VM\.GPU3\.\d+": Series("B89734", gpu="V100", preemptible=True),
    r"BM\.GPU3\.\d+": Series("B89734", gpu="V100"),
    r"BM\.GPU4\.\d+": Series("B92740", gpu="A100"),
    r"[BV]M\.GPU\.A10\.\d+": Series("B95909", gpu="A10"),
    r"BM\.GPU\.A100-v2\.\d+": Series("B95907", gpu="A100-80GB"),
    r"BM\.GPU\.L40S\.\d+": Series("B109479", gpu="L40S"),
    r"BM\.GPU\.H100\.\d+": Series("B98415", gpu="H100"),
    r"BM\.GPU\.H200\.\d+": Series("B110519", gpu="H200"),
    r"BM\.GPU\.B200\.\d+": Series("B110978", gpu="B200"),
    r"BM\.GPU\.MI300X\.\d+": Series("B109485", gpu="MI300X"),
    r"VM\.Standard\.E4\.Flex": Series("B93113", "B93114", preemptible=True, by_default=True),
    r"VM\.Standard\.E5\.Flex": Series("B97384", "B97385", preemptible=True, by_default=True),
    r"VM\.Standard3\.Flex": Series("B94176", "B94177", preemptible=True, by_default=True),
    r"VM\.Standard\.E6\.Flex": Series("B111129", "B111130", by_default=True),
    r"VM\.Standard\.E3\.Flex": Series("B92306", "B92307", preemptible=True),
    r"VM\.Optimized3\.Flex": Series("B93311", "B93312", preemptible=True),
    r"VM\.Standard\.A1\.Flex": Series("B93297", "B93298", preemptible=True, vcpus_per_ocpu=1),
    r"VM\.Standard\.A2\.Flex": Series("B109529", "B109530"),
    r"VM\.Standard2\.\d+": Series("B88514", preemptible=True),
    r"VM\.DenseIO2\.\d+": Series("B88516", preemptible=True),
}


def series_of(shape: str) -> Series:
    """A shape that is not listed has no price, until the configuration gives one."""
    for pattern, series in _SERIES.items():
        if re.fullmatch(pattern, shape):
            return series
    newer_gpu = re.fullmatch(r"[BV]M\.GPU\.([\w-]+)\.\d+", shape)
    return Series(gpu=newer_gpu[1] if newer_gpu else "")
