"""From a job file to recorded jobs.

A group's request is stored before any member, and the leader finishes what a submit has left
undone. So a submit that is interrupted leaves a whole group or none.
"""

import hashlib
import secrets as random_ids
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from cryptography.fernet import InvalidToken
from msgspec.structs import replace

from supervisor.core.admission.groups import member_id
from supervisor.core.state import ADMIN, Event, Job
from supervisor.daemon.batches import for_each_despite_errors
from supervisor.daemon.errors import RequestError
from supervisor.daemon.operations import commands, dependencies, drafts, job_parts, services
from supervisor.daemon.operations.job_parts import Uploads
from supervisor.daemon.operations.versions import NewFile
from supervisor.daemon.reconcile.agent_reports import checkpoint_of
from supervisor.daemon.reconcile.reconciler import Contended
from supervisor.daemon.state.records import JobRecord
from supervisor.daemon.state.submits import Submit
from supervisor.daemon.upkeep.janitor import delete_job_data
from supervisor.files.job import JobFile, Member
from workers.storage import protocol, sealing
from workers.storage.checkpoints import catalog
from workers.storage.checkpoints.branch import branch
from workers.storage.checkpoints.records import Layout

MEMBERS_A_BATCH = 100  # between two looks for a cancel


class Parts(services.Parts, Protocol):
    pass


class OtherJob(NamedTuple):
    """A checkpoint to start from."""

    job: str  # an id or a name
    at: str | None = None


def submit(
    parts: Parts,
    file: JobFile,
    secrets: dict[str, str],
    uploads: Uploads,
    family: str = "",
    *,
    user: str = ADMIN,
    start: OtherJob | protocol.Mount | None = None,
) -> str:
    """The id of the job, or of the group. All of it is in the bucket when this returns."""
    if file.service and start:
        raise RequestError("a service has no checkpoint to start from; put it under file_mounts")
    family = family or _new_id(_kind_of(file))
    file = dependencies.resolve(parts, file, user)
    drafts.secure_inputs(parts, family, file, secrets, uploads)
    if file.service:
        services.submit(parts, family, user, NewFile(file, secrets, uploads))
        return family
    if isinstance(start, protocol.Mount) and start.archive:
        drafts.hold_archive(parts, family, "the checkpoint to start from", start.archive)
    request = Submit(
        id=family,
        at=parts.clock(),
        file=file.model_dump(mode="json"),
        sealed_secrets=sealing.seal(secrets, parts.builder.job_key(family)) if secrets else None,
        workdir_archive=uploads.workdir,
        mount_archives=dict(uploads.mounts),
        user=user,
    )
    if isinstance(start, OtherJob):
        request = _with_copy_of(parts, request, start)
    else:
        request = replace(request, start_from=start)
    recorder = _Recorder(parts, request, file, secrets)
    if not file.is_group:
        parts.reconciler.create(recorder.prepare(family, file.members()[0]))
        return family
    parts.store.acquire(_lease(family))
    try:
        parts.submits.begin(request)
        recorder.record_members()
    finally:
        parts.store.release(_lease(family))
    return family


class Claim(NamedTuple):
    family: str
    is_taken: bool  # by an earlier submit with the same key


@contextmanager
def claim(parts: Parts, file: JobFile, user: str, key: str | None) -> Iterator[Claim]:
    """The id follows from the user and the key, so the job's own record remembers them."""
    if key is None:
        yield Claim("", is_taken=False)
        return
    digits = hashlib.sha256(f"{user}\0{key}".encode()).hexdigest()[:12]
    if not parts.store.acquire(lease := _lease(digits)):
        raise Contended  # the first submit with this key is still under way
    try:
        job, group = f"j{digits}", f"g{digits}"
        if parts.submits.is_open(group):  # first: its members are all recorded before it ends
            _finish(parts, group)
            yield Claim(group, is_taken=True)
        elif parts.records.newest(member_id(group, 0)):
            yield Claim(group, is_taken=True)
        elif parts.reconciler.tell(job):  # its daemon may have died before Redis heard of it
            yield Claim(job, is_taken=True)
        else:
            yield Claim(_kind_of(file) + digits, is_taken=False)
    finally:
        parts.store.release(lease)


def finish_abandoned(parts: Parts) -> None:
    """The leader's duty."""
    for_each_despite_errors(lambda group: _finish(parts, group), parts.submits.all_open())


def _finish(parts: Parts, group: str) -> None:
    """The lease only saves work: members are recorded create-only."""
    if parts.store.acquire(_lease(group)):
        try:
            if request := parts.submits.read(group):
                _reopen(parts, request).record_members()
        finally:
            parts.store.release(_lease(group))


def _with_copy_of(parts: Parts, request: Submit, source: OtherJob) -> Submit:
    """A group gets a copy too, so that its members can be recorded whatever the parent does."""
    parent = commands.find(parts, source.job, latest=True, user=request.user).only().job
    commands.demand_data(parent, "the checkpoint to start from")
    commit = catalog.find_commit(parts.bucket, parent.id, source.at)
    try:
        copy = branch(parts.bucket, parent.id, request.id, commit, parts.map)
    except Exception:
        # A repeat with the same key may have made the copy meanwhile, and its job may be running.
        if not parts.bucket.list(Layout(request.id).commits):
            delete_job_data(parts.bucket, request.id)
        raise
    return replace(request, checkpoint=copy, parent=parent.id)


class _Recorder:
    """Records the job, or the members, of one submit."""

    def __init__(
        self, parts: Parts, request: Submit, file: JobFile, secrets: dict[str, str]
    ) -> None:
        self._parts, self._request, self._file = parts, request, file
        self._group = job_parts.group_of(file, request.id)
        uploads = Uploads(request.workdir_archive, request.mount_archives)
        self._draft = drafts.Draft(parts, request.id, request.at, file, secrets, uploads)

    def prepare(self, job_id: str, member: Member) -> JobRecord:
        """Stores the job's task and first checkpoint, and returns its first record."""
        request, bucket, at = self._request, self._parts.bucket, self._request.at
        spec, profile, task = self._draft.version(job_id, member)
        job = Job(
            id=job_id,
            name=member.name,
            owner=request.user,
            spec=spec,
            submitted_at=at,
            phase_since=at,
            admitted=not spec.after,
        )
        if member.index is not None:
            job.spec = replace(spec, group=self._group.id, group_index=member.index, budget=None)
            job.admitted, job.group_budget = False, spec.budget
            profile = replace(profile, group=self._group)
        origin = f", from {request.start_from.path}" if request.start_from else ""
        if commit := request.checkpoint:
            if job_id != request.id:
                commit = branch(bucket, request.id, job_id, commit, map)
            job.checkpoint = checkpoint_of(commit)
            origin = f", from {commit.name} of {request.parent}"
        task = replace(task, start_from=request.start_from)
        bucket.put(protocol.task_key(job_id), protocol.encode(task))
        events = (Event(at, "submitted", f"submitted as {job.name}{origin}"),)
        return JobRecord(revision=1, job=job, profile=profile, events=events, wake_at=at)

    def record_members(self) -> None:
        parts, group = self._parts, self._group
        members = {member_id(group.id, i): each for i, each in enumerate(self._file.members())}
        recorded = parts.store.revisions()
        missing = [job for job in members if job not in recorded]
        reading = parts.admissions.read(group)

        def record(job: str) -> Job:
            # Once the group is cancelled, the rest of its members are recorded as cancelled.
            ruling = reading.admission.rulings.get(job)
            first = self.prepare(job, members[job])
            parts.reconciler.create_waiting(first, [ruling] if ruling else [])
            return first.job

        for start in range(0, len(missing), MEMBERS_A_BATCH):
            batch = list(parts.map(record, missing[start : start + MEMBERS_A_BATCH]))
            before, reading = reading, parts.admissions.read(group, reading)
            if reading.admission.revision != before.admission.revision:
                parts.admitter.finish_cancel(group, batch)
        parts.submits.end(group.id)
        if self._request.checkpoint:
            keys = Layout(group.id)
            for prefix in (keys.commits, keys.blobs):
                parts.bucket.delete([entry.key for entry in parts.bucket.list(prefix)])


def _reopen(parts: Parts, request: Submit) -> _Recorder:
    secrets = {}
    try:
        if request.sealed_secrets:
            secrets = sealing.unseal(request.sealed_secrets, parts.builder.job_key(request.id))
    except InvalidToken:
        raise protocol.BadRecord(
            f"{request.id} was submitted under another secrets_key; give all daemons the same"
        ) from None
    return _Recorder(parts, request, JobFile.model_validate(request.file), secrets)


def _kind_of(file: JobFile) -> str:
    return "g" if file.is_group or file.service else "j"


def _new_id(kind: str) -> str:
    return kind + random_ids.token_hex(6)


def _lease(name: str) -> str:
    return f"submit/{name}"
