"""A machine's boot volume: its size and price, and deleting one that has outlived its machine."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from providers.disks import HOURS_A_MONTH, needed_mb_per_s
from providers.oci.account import Account
from providers.oci.api import Model
from providers.oci.errors import Conflict, NotFound
from providers.oci.events import NOTICE_S
from providers.oci.instances import Instance
from providers.oci.shapes import Size

BALANCED_VPUS = 10
_DEFAULT_GB = 100
_LEAST_GB = 50
_MB_PER_S_PER_GB = 0.48
_FASTEST_GB = 1000  # a larger one is no faster
_DOLLARS_PER_GB_MONTH = 0.0425
_SUFFIX = " (Boot Volume)"
_SURELY_LISTED_S = 3600  # by this age, a volume's machine cannot be too new to be listed


class _BootVolume(Model):
    id: str
    lifecycle_state: str
    time_created: datetime
    display_name: str = ""


def boot_gb(size: Size, disk_gb: int | None) -> int:
    """Speed comes with size, and more GB are the cheapest way to get it."""
    asked_gb = max(disk_gb or _DEFAULT_GB, _LEAST_GB)
    needed = needed_mb_per_s(size.memory_gb, bool(size.shape.gpus), asked_gb, NOTICE_S)
    return max(asked_gb, min(math.ceil(needed / _MB_PER_S_PER_GB), _FASTEST_GB))


def price(gb: int) -> float:
    """Dollars an hour."""
    return gb * _DOLLARS_PER_GB_MONTH / HOURS_A_MONTH


def sweep(account: Account, region: str, list_instances: Callable[[], list[Instance]]) -> list[str]:
    """The console keeps a terminated machine's volume unless it is told not to."""
    url = account.compute(region, "bootVolumes")
    ours = [
        volume
        for volume in account.api.get_all(
            _BootVolume, url, compartmentId=account.compartment(region)
        )
        if volume.display_name.startswith(account.prefix)
        and volume.display_name.endswith(_SUFFIX)
        and volume.lifecycle_state in ("AVAILABLE", "FAULTY")
    ]
    # Machines second, so that none is launched between the two lists and its volume looks alone.
    instances = list_instances() if ours else []
    known = {each.display_name for each in instances}
    live = {each.display_name for each in instances if not each.is_gone}
    deleted = []
    for volume in ours:
        machine = volume.display_name.removesuffix(_SUFFIX)
        is_old = time.time() - volume.time_created.timestamp() > _SURELY_LISTED_S
        if machine not in live and (machine in known or is_old):
            with suppress(Conflict, NotFound):  # someone has attached it, or deleted it
                account.api.call("DELETE", f"{url}/{volume.id}")
                deleted.append(volume.display_name)
    return deleted
