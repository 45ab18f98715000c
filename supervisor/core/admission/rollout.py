"""A rolling update: a few old replicas at a time are replaced as if they were under notice.

Until a replica of the new version is ready, only one is tried, and whatever else the service loses
is replaced by the old version. An update whose replicas keep failing is dropped. The old version is
then the newest again, so the same steps take back whatever the update had replaced.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from supervisor.core.admission.replicas import Replica
from supervisor.core.admission.service_state import Service

FAILURES = 3  # end an update, unless a batch is larger
BATCHES = 4


class Fleet(NamedTuple):
    """The replicas, by whether they run the newest version's code."""

    new: list[Replica]
    old: list[Replica]

    @classmethod
    def of(cls, replicas: Sequence[Replica], versions: Mapping[str, int], newest: int) -> "Fleet":
        new = [replica for replica in replicas if versions[replica.id] == newest]
        return cls(new, [replica for replica in replicas if versions[replica.id] != newest])


def _batch(service: Service) -> int:
    return math.ceil(service.wanted / BATCHES)


def _ready(replicas: Sequence[Replica]) -> list[Replica]:
    return [replica for replica in replicas if replica.state == "ready"]


def _is_starting(fleet: Fleet) -> bool:
    """A request that waits for a dry zone to come back may wait for days, and does not count."""
    return any(r.state in ("asking", "booting") and r.stays for r in fleet.new)


def is_on_trial(service: Service, fleet: Fleet) -> bool:
    """The new version has yet to show that it works, and the old one does."""
    return service.update is not None and not _ready(fleet.new) and bool(_ready(fleet.old))


def adds_old_version(service: Service, fleet: Fleet) -> bool:
    return is_on_trial(service, fleet) and _is_starting(fleet)


def count_failure(service: Service, now: float) -> Service:
    """Of a replica of the update, whose cause is in `service.trouble`."""
    if service.update is None:
        return service
    update = replace(service.update, failures=service.update.failures + 1)
    if update.failures < max(FAILURES, _batch(service)):
        return replace(service, update=update)
    why = (
        f"the update to version {update.version} has stopped, and version {service.version} "
        f"stays: {update.failures} new replicas failed; the last: {service.trouble}"
    )
    dropped = replace(service, update=None, retiring=(), update_failure=why, update_failed_at=now)
    return replace(dropped, failures=0, trouble="", pauses=())


def note_wait(service: Service, fleet: Fleet, now: float) -> Service:
    """An update takes no old replica away to make room, so a limit or a quota can hold it up."""
    if (update := service.update) is None:
        return service
    since = now if update.waiting_since is None else min(update.waiting_since, now)
    is_waiting = service.retiring and not any(r.state == "booting" for r in fleet.new)
    return replace(service, update=replace(update, waiting_since=since if is_waiting else None))


def advance(service: Service, fleet: Fleet) -> Service:
    """Ends an update that is complete, or picks the next old replicas when the last have gone."""
    if not fleet.old:
        if service.update and len(_ready(fleet.new)) >= service.wanted:
            service = replace(service, version=service.update.version, update=None)
        return replace(service, retiring=())
    retiring = [replica.id for replica in fleet.old if replica.id in service.retiring]
    on_trial = is_on_trial(service, fleet)
    if not retiring and not _is_starting(fleet) and not service.pauses:
        serving = [replica.id for replica in _ready(fleet.old) if replica.stays]
        retiring = serving[: 1 if on_trial else _batch(service)]
    # An old replica that is not ready would only have to be replaced in its turn.
    for replica in fleet.old:
        useless = replica.state != "ready" and not on_trial
        in_the_way = replica.state == "refused" and not _is_starting(fleet)
        if (useless or in_the_way) and replica.id not in retiring:
            retiring.append(replica.id)
    return replace(service, retiring=tuple(sorted(retiring)))
