"""Each group's `Admission`, and the deployment's, as the bucket holds it.

A revision is written create-only, which orders all daemons. It holds only its own rulings, because
a group of 10,000 may have as many revisions. Now and then one is a snapshot of all rulings, and the
revisions before a snapshot can go.
"""

from collections import defaultdict
from collections.abc import Callable, Set
from functools import partial, reduce
from typing import NamedTuple

from msgspec.structs import replace

from supervisor.core.admission.grants import Admission, Ruling
from supervisor.core.admission.groups import Group
from supervisor.core.admission.service_state import Service
from supervisor.daemon.batches import Mapper
from supervisor.daemon.state.records import REVISIONS_STAY_S
from workers.storage import protocol
from workers.storage.bucket import Bucket, Entry
from workers.storage.versions import decode_whole

PREFIX = "admissions/"
SNAPSHOT_EVERY = 200  # revisions, at most: a new leader reads that many
# Any revision written since a reading this recent is too young to have been deleted.
READING_HOLDS_S = REVISIONS_STAY_S / 2


class Revision(protocol.Record, frozen=True, kw_only=True):
    revision: int
    snapshot: int  # the revision that this one builds on, or else its own
    group: Group
    rulings: dict[str, Ruling]
    service: Service | None = None  # whole, in every revision


class Reading(NamedTuple):
    """An admission that was the newest at `read_at`."""

    admission: Admission
    read_at: float
    snapshot: int = 0
    rulings_since: int = 0  # the snapshot

    def then(self, stored: Revision) -> "Reading":
        is_snapshot = stored.snapshot == stored.revision
        since = 0 if is_snapshot else self.rulings_since + len(stored.rulings)
        before = replace(self.admission, rulings={}) if is_snapshot else self.admission
        after = replace(before.then(stored.rulings), service=stored.service)
        return Reading(after, self.read_at, stored.snapshot, since)

    def with_service(self, service: Service) -> "Reading":
        """To append to: the next revision then stores this."""
        return self._replace(admission=replace(self.admission, service=service))


def _key(group: str, revision: int) -> str:
    return f"{PREFIX}{group}/{revision:010d}.json"


class Admissions:
    def __init__(self, bucket: Bucket, map: Mapper, clock: Callable[[], float]) -> None:
        self._map = map
        self._bucket = bucket
        self._clock = clock

    def read(self, group: Group, known: Reading | None = None) -> Reading:
        """With a recent reading and no news, this is one request."""
        now = self._clock()
        if known and self._holds(known):
            return self._catch_up(known._replace(read_at=now))
        newest = 0
        while listed := self.revisions(f"{group.id}/").get(group.id):
            if max(listed) == newest:
                raise protocol.BadRecord(f"revisions are missing from {PREFIX}{group.id}/")
            newest = max(listed)
            # Any of them can be missing if a snapshot has just taken their place.
            if last := self._get(group.id, newest):
                earlier = self._map(partial(self._get, group.id), range(last.snapshot, newest))
                chain = [*filter(None, earlier), last]
                if len(chain) > newest - last.snapshot:
                    start = Admission(group=last.group, revision=last.snapshot - 1)
                    return reduce(Reading.then, chain, Reading(start, now))
        return Reading(Admission(group=group), now)

    def append(
        self, reading: Reading, rulings: dict[str, Ruling], spent: Set[str] = frozenset()
    ) -> Reading | None:
        """None when someone else may have written the next revision: tell nobody these rulings.

        A snapshot leaves out the earlier rulings for the jobs in `spent`.
        """
        kept = {job: r for job, r in reading.admission.rulings.items() if job not in spent}
        after = replace(reading.admission, rulings=kept).then(rulings)
        # A snapshot that is no larger than the changes since the last at most doubles the writing.
        outgrown = reading.rulings_since + len(rulings) >= len(after.rulings)
        if outgrown or after.revision - reading.snapshot >= SNAPSHOT_EVERY:
            return self._create(reading, after.revision, after.rulings)
        return self._create(reading, reading.snapshot, rulings)

    def revisions(self, under: str = "") -> dict[str, dict[int, Entry]]:
        """By group and number."""
        found: dict[str, dict[int, Entry]] = defaultdict(dict)
        for entry in self._bucket.list(PREFIX + under):
            group, _, name = entry.key.removeprefix(PREFIX).removesuffix(".json").partition("/")
            if name.isdecimal():
                found[group][int(name)] = entry
        return found

    def fold(self, group: str, listed: dict[int, Entry]) -> None:
        """Delete what a snapshot has replaced. A group at rest is left with one object.

        A young revision must stay: were it deleted, a slow writer could create it again.
        """
        now = self._clock()
        old = {n: e.key for n, e in listed.items() if now - e.modified_at > REVISIONS_STAY_S}
        if len(listed) == 1 or not old or not (last := self._get(group, max(listed))):
            return
        snapshot = last.snapshot
        if snapshot < last.revision and last.revision in old:
            reading = self.read(last.group)
            admission = reading.admission
            if folded := self._create(reading, admission.revision + 1, admission.rulings):
                snapshot = folded.snapshot
        self._bucket.delete([key for revision, key in old.items() if revision < snapshot])

    def delete(self, group: str) -> None:
        """Only once every member is removed: the numbers start again, which no job may see."""
        listed = self.revisions(f"{group}/").get(group, {})
        # The newest first, so that what is left can be read at every moment.
        for revision in sorted(listed, reverse=True):
            self._bucket.delete([listed[revision].key])

    def _create(
        self, reading: Reading, snapshot: int, rulings: dict[str, Ruling]
    ) -> Reading | None:
        group, revision = reading.admission.group, reading.admission.revision + 1
        stored = Revision(
            revision=revision,
            snapshot=snapshot,
            group=group,
            rulings=rulings,
            service=reading.admission.service,
        )
        created = self._bucket.create(_key(group.id, revision), protocol.encode(stored))
        return reading.then(stored) if created and self._holds(reading) else None

    def _catch_up(self, reading: Reading) -> Reading:
        group = reading.admission.group.id
        while stored := self._get(group, reading.admission.revision + 1):
            reading = reading.then(stored)
        return reading

    def _get(self, group: str, revision: int) -> Revision | None:
        data = self._bucket.get(_key(group, revision), protocol.MAX_RECORD_BYTES)
        return None if data is None else decode_whole(data, Revision)

    def _holds(self, reading: Reading) -> bool:
        return abs(self._clock() - reading.read_at) < READING_HOLDS_S
