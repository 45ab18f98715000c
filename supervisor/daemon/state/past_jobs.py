"""Jobs that an admission needs and the mirror lacks, since they have been retired."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from supervisor.core.admission.parents import Parent
from supervisor.daemon.batches import Mapper
from supervisor.daemon.state.records import JobRecord, Records, UnreadableJob

KEPT_S = 600


class PastJobs:
    """What it says may be old. A job that changes is back in the mirror, which is asked first."""

    def __init__(self, records: Records, map: Mapper, clock: Callable[[], float]) -> None:
        self._records = records
        self._map = map
        self._clock = clock
        self._known: dict[str, list[JobRecord] | None] = {}
        self._known_since = clock()

    def find(self, name: str) -> list[JobRecord] | None:
        """A job, or the retired members of a group. None if one of them cannot be read."""
        if abs(self._clock() - self._known_since) >= KEPT_S:
            self._known, self._known_since = {}, self._clock()
        if name not in self._known:
            found = None
            with suppress(UnreadableJob):
                jobs = self._records.retired_in(name) or [name]
                found = list(filter(None, self._map(self._records.newest, jobs)))
            self._known[name] = found
        return self._known[name]

    def parents(
        self,
        names: Iterable[str],
        records: Mapping[str, JobRecord],
        groups: Mapping[str, list[JobRecord]],
    ) -> dict[str, Parent]:
        found = {}
        for name in names:
            present = [records[name]] if name in records else groups.get(name, [])
            parent = _as_parent(name, present)
            if len(present) < parent.size:
                retired = [r for r in self.find(name) or () if r.job.id not in records]
                parent = _as_parent(name, present + retired)
            found[name] = parent
        return found


def _as_parent(name: str, records: list[JobRecord]) -> Parent:
    jobs = [record.job for record in records]
    group = records[0].profile.group if records else None
    if group and group.id == name:
        return Parent(group.name, jobs, max(group.size, len(jobs)))
    return Parent(jobs[0].name if jobs else name, jobs)
