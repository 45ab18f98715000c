"""Jobs as the bucket holds them: the record, from which an empty Redis is rebuilt.

Each change to a job is a new object, written create-only under the next revision. That write is the
compare-and-set which orders all daemons, whatever has happened to Redis in the meantime.

A retired job is one object under another prefix, which a rebuild does not list. Its revisions go on
from there if it is ever changed again.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from providers.base import Needs
from supervisor.core.admission.groups import Group
from supervisor.core.jobs.cost import CostReport
from supervisor.core.migration import job_from_format_1
from supervisor.core.state import Event, Job
from workers.storage import protocol
from workers.storage.bucket import Bucket, Entry, TooLarge
from workers.storage.versions import Json, NewerRecord, decode_whole

TRIAL_PREFIX = "doctor"  # of the ids of the jobs that `doctor --launch` runs
PREFIX = "records/"
RETIRED = "retired/"
EVENTS_KEPT = 1000
REVISIONS_STAY_S = 600


class RankBy(Struct, frozen=True, kw_only=True):
    metric: str
    goal: Literal["min", "max"]


class Profile(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the daemon needs of a job file, and the core does not."""

    needs: Needs = Needs()
    infra: tuple[str, ...] = ()
    disk_gb: int | None = None
    image_id: str | None = None
    container_image: str | None = None
    min_nodes: int = 1
    max_nodes: int = 1
    keep: int = 3
    archives: tuple[str, ...] = ()
    key_check: str | None = None  # of the key under which its secrets were sealed
    group: Group | None = None
    labels: dict[str, str] = {}
    values: dict[str, str] = {}  # a member's, of the variables that are swept
    rank_by: RankBy | None = None
    notify: tuple[Literal["succeeded", "failed"], ...] = ()
    page_after_failures: int = 0  # of its group's members
    workdir: str | None = None  # on the submitter's disk
    workdir_archive: str | None = None
    reads: tuple[str, ...] = ()  # the jobs that it mounts
    request_key: str | None = None  # of the request that made this version


class JobRecord(protocol.Record, frozen=True, kw_only=True):
    format_version: int = 2
    revision: int
    job: Job
    profile: Profile
    events: tuple[Event, ...] = ()  # those that this revision added
    wake_at: float | None = None
    decided_at: float = 0
    counted: CostReport | None = None  # in the ledger, if the job has ever been retired


class History(protocol.Record, frozen=True, kw_only=True):
    """The events of revisions that have been deleted."""

    through: int = 0
    events: tuple[tuple[int, Event], ...] = ()


class Retired(protocol.Record, frozen=True, kw_only=True):
    format_version: int = 2
    record: JobRecord
    history: History


class UnreadableJob(protocol.BadRecord):
    """The job's record is a newer release's, or is damaged. Nothing of the job may be touched."""

    def __init__(self, id: str, data: bytes, cause: Exception, revision: int = 0) -> None:
        self.id, self.data, self.revision = id, data, revision
        self.name = ""
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            self.name = str(msgspec.json.decode(data)["job"]["name"])
        remedy = "upgrade this daemon" if isinstance(cause, NewerRecord) else "restore that object"
        super().__init__(
            f"this daemon leaves {id} alone, and will not replace or stop its machines, because "
            f"it cannot read the job's record: {cause}; {remedy}"
        )


def decode_record(job: str, data: bytes, revision: int = 0) -> JobRecord:
    """Of any version up to this release's. Raises UnreadableJob."""
    try:
        return decode_whole(data, JobRecord, _upgrade_record)
    except protocol.BadRecord as error:
        raise UnreadableJob(job, data, error, revision) from error


def decode_or_flag(job: str, data: bytes) -> JobRecord | UnreadableJob:
    try:
        return decode_record(job, data)
    except UnreadableJob as unreadable:
        return unreadable


def _upgrade_record(stored: Json) -> Json:
    if stored["format_version"] == 1:
        stored = stored | {"format_version": 2, "job": job_from_format_1(stored["job"])}
    return stored


def _upgrade_retired(stored: Json) -> Json:
    return stored | {"format_version": 2, "record": _upgrade_record(stored["record"])}


def family_of(job: str) -> str:
    """The id of the job's group, or else its own."""
    return job.partition("m")[0]


def job_of_instance(instance: str) -> str:
    return instance.rpartition("-")[0]


def members_by_group(records: dict[str, JobRecord]) -> dict[str, list[JobRecord]]:
    members = defaultdict(list)
    for record in records.values():
        if record.job.spec.group:
            members[record.job.spec.group].append(record)
    for group in members.values():
        group.sort(key=lambda record: record.job.spec.group_index)
    return members


def is_group_removed(members: list[JobRecord]) -> bool:
    group = members[0].profile.group if members else None
    is_whole = group is not None and len(members) >= group.size
    return is_whole and all(member.job.removed for member in members)


def _retired_key(job: str) -> str:
    return f"{RETIRED}{family_of(job)}/{job}.json"


def _key(job: str, revision: int) -> str:
    return f"{PREFIX}{job}/{revision:010d}.json"


def _history_key(job: str) -> str:
    return f"{PREFIX}{job}/history.json"


def _revisions(entries: Iterable[Entry]) -> Iterable[tuple[str, int, Entry]]:
    for entry in entries:
        job, _, name = entry.key.removeprefix(PREFIX).removesuffix(".json").partition("/")
        if job.isalnum() and name.isdecimal():
            yield job, int(name), entry


class Records:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def append(self, record: JobRecord) -> bool:
        """False when someone else has written this revision."""
        return self._bucket.create(_key(record.job.id, record.revision), protocol.encode(record))

    def read(self, job: str, revision: int) -> JobRecord | None:
        try:
            data = self._bucket.get(_key(job, revision), protocol.MAX_RECORD_BYTES)
        except TooLarge as error:
            raise UnreadableJob(job, b"", error, revision) from error
        return None if data is None else decode_record(job, data, revision)

    def newest(self, job: str) -> JobRecord | None:
        while revision := self.newest_revisions(f"{job}/").get(job):
            # It can be missing only if it has just been superseded and compacted.
            if record := self.read(job, revision):
                return record
        retired = self._retired(job)
        return retired.record if retired else None

    def newest_revisions(self, under: str = "") -> dict[str, int]:
        return {job: revision for job, revision, _ in _revisions(self._bucket.list(PREFIX + under))}

    def events(self, job: str, after: int, through: int) -> list[tuple[int, Event]]:
        """With the revision of each, oldest first."""
        recent: list[tuple[int, Event]] = []
        revision = through
        # Backwards, and the history last, so that a compaction under way hides nothing.
        while revision > after and (record := self.read(job, revision)):
            recent[:0] = [(revision, event) for event in record.events]
            revision -= 1
        older = self._history(job).events if revision > after else ()
        return [pair for pair in older if after < pair[0] <= revision] + recent

    def compact(self, job: str, written_before: float) -> bool:
        """Fold old revisions into the history. True when younger ones are left to fold.

        A young revision must stay: were it deleted, a slow writer could create it again.
        """
        superseded = list(_revisions(self._bucket.list(f"{PREFIX}{job}/")))[:-1]
        old = [(n, entry) for _, n, entry in superseded if entry.modified_at < written_before]
        if old:
            history, through = self._history(job), old[-1][0]
            if through > history.through:
                events = (*history.events, *self.events(job, history.through, through))
                folded = History(through=through, events=events[-EVENTS_KEPT:])
                self._bucket.put(_history_key(job), protocol.encode(folded))
            self._bucket.delete([entry.key for _, entry in old])
        return len(old) < len(superseded)

    def is_at_rest(self, record: JobRecord, written_before: float) -> bool:
        """Whether this is the newest revision, and none is unreadable or too young to delete."""
        stored = _revisions(self._bucket.list(f"{PREFIX}{record.job.id}/"))
        if any(n > record.revision or e.modified_at >= written_before for _, n, e in stored):
            return False
        try:
            self.events(record.job.id, 0, record.revision)
        except protocol.BadRecord:
            return False
        return True

    def retire(self, record: JobRecord) -> None:
        job, through = record.job.id, record.revision
        history = History(
            through=through, events=tuple(self.events(job, 0, through)[-EVENTS_KEPT:])
        )
        self._bucket.put(
            _retired_key(job), protocol.encode(Retired(record=record, history=history))
        )
        stored = _revisions(self._bucket.list(f"{PREFIX}{job}/"))
        # The newest goes last, so that no older one is ever taken for it.
        older = [entry.key for _, revision, entry in stored if revision < through]
        self._bucket.delete([_history_key(job), *older])
        self._bucket.delete([_key(job, through)])

    def retired_in(self, family: str) -> list[str]:
        prefix = f"{RETIRED}{family}/"
        return [e.key.removeprefix(prefix).removesuffix(".json") for e in self._bucket.list(prefix)]

    def _retired(self, job: str) -> Retired | None:
        data = self._bucket.get(_retired_key(job), 2 * protocol.MAX_RECORD_BYTES)
        try:
            return None if data is None else decode_whole(data, Retired, _upgrade_retired)
        except protocol.BadRecord as error:
            raise UnreadableJob(job, b"", error) from error

    def _history(self, job: str) -> History:
        data = self._bucket.get(_history_key(job), protocol.MAX_RECORD_BYTES)
        if data is not None:
            return decode_whole(data, History)
        retired = self._retired(job)
        return retired.history if retired else History()
