"""A rolling update: a few old replicas at a time are replaced as if they were under notice.

Until a replica of the new version is ready, only one is tried, on top of all that the service
needs of the old version. An update whose replicas keep failing is dropped. The old version is
then the newest again, so the same steps take back whatever the update had replaced.
"""

import math
from collections.abc import Sequence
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
    has_new_code: bool  # an update is under way, and changes more than the number of replicas

    @classmethod
    def of(cls, replicas: Sequence[Replica], has_new_code: bool) -> "Fleet":
        new = [replica for replica in replicas if not replica.outdated]
        return cls(new, [replica for replica in replicas if replica.outdated], has_new_code)


def _batch(service: Service) -> int:
    return math.ceil(service.wanted / BATCHES)


def _ready(replicas: Sequence[Replica]) -> list[Replica]:
    return [replica for replica in replicas if replica.state == "ready"]


def _is_starting(fleet: Fleet) -> bool:
    """A request that waits for a dry zone to come back may wait for days, and does not count."""
    return any(r.state in ("asking", "booting") and r.stays for r in fleet.new)


def is_on_trial(fleet: Fleet) -> bool:
    """The new version has yet to show that it works, so the service does not count on it."""
    return fleet.has_new_code and not _ready(fleet.new)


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
    needs_machine = service.retiring or is_on_trial(fleet)
    is_waiting = needs_machine and not any(r.state == "booting" for r in fleet.new)
    return replace(service, update=replace(update, waiting_since=since if is_waiting else None))


def advance(service: Service, fleet: Fleet) -> Service:
    """Ends an update that is complete, or picks the next old replicas when the last have gone."""
    if not fleet.old or is_on_trial(fleet):
        if service.update and len(_ready(fleet.new)) >= service.wanted:
            service = replace(service, version=service.update.version, update=None)
        return replace(service, retiring=())
    retiring = [replica.id for replica in fleet.old if replica.id in service.retiring]
    # Until an old one is marked, the replica that has passed its trial would be the one too many.
    is_first = len(_ready(fleet.old)) >= service.wanted
    if not retiring and (is_first or not (_is_starting(fleet) or service.pauses)):
        # The base goes first, since the replica that passed the trial is of the base if any is.
        serving = sorted(_ready(fleet.old), key=lambda replica: replica.market == "spot")
        retiring = [replica.id for replica in serving if replica.stays][: _batch(service)]
    # An old replica that is not ready would only have to be replaced in its turn.
    for replica in fleet.old:
        useless = replica.state != "ready"
        in_the_way = replica.state == "refused" and not _is_starting(fleet)
        if (useless or in_the_way) and replica.id not in retiring:
            retiring.append(replica.id)
    return replace(service, retiring=tuple(sorted(retiring)))
