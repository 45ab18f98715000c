"""From a job file to recorded jobs.

A group's request is stored before any member, and the leader finishes what a submit has left
undone. So a submit that is interrupted leaves a whole group or none.
"""

import secrets as random_ids
from collections.abc import Callable
from typing import Protocol

from cryptography.fernet import InvalidToken
from msgspec.structs import replace

from supervisor.core.admission.groups import member_id
from supervisor.core.spec import Timeouts
from supervisor.core.state import Event, Job
from supervisor.daemon.batches import Mapper, for_each_despite_errors
from supervisor.daemon.errors import RequestError
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.operations import job_parts
from supervisor.daemon.operations.job_parts import Uploads
from supervisor.daemon.reconcile.admitter import Admitter
from supervisor.daemon.reconcile.launch_requests import RequestBuilder, key_check
from supervisor.daemon.reconcile.reconciler import Reconciler
from supervisor.daemon.state.admissions import Admissions
from supervisor.daemon.state.records import JobRecord
from supervisor.daemon.state.submits import Submit, Submits
from supervisor.daemon.upkeep import archives
from supervisor.files.config import Config
from supervisor.files.job import JobFile, Member
from workers.storage import protocol, sealing

VALUE_SHOWN = 200  # characters of a swept value that the record keeps
MEMBERS_A_BATCH = 100  # between two looks for a cancel


class Parts(archives.Holder, Protocol):
    access: BucketAccess
    admissions: Admissions
    admitter: Admitter
    builder: RequestBuilder
    clock: Callable[[], float]
    config: Config
    map: Mapper
    reconciler: Reconciler
    submits: Submits
    timing: Timeouts


def submit(
    parts: Parts, file: JobFile, secrets: dict[str, str], uploads: Uploads, owner: str = ""
) -> str:
    """The id of the job, or of the group. All of it is in the bucket when this returns."""
    if missing := set(file.secrets) ^ set(secrets):
        raise RequestError(
            f"the job's secrets and those sent differ in {', '.join(sorted(missing))}"
        )
    now, is_group = parts.clock(), bool(file.sweep or file.array)
    owner = owner or _new_id("g" if is_group else "j")
    _hold_uploads(parts, file, uploads, owner)
    draft = _Draft(parts, owner, now, file, secrets, uploads)
    if not is_group:
        parts.reconciler.create(draft.prepare(owner, file.members()[0]))
        return owner
    request = Submit(
        id=owner,
        at=now,
        file=file.model_dump(mode="json"),
        sealed_secrets=sealing.seal(secrets, parts.builder.job_key(owner)) if secrets else None,
        workdir_archive=uploads.workdir,
        mount_archives=dict(uploads.mounts),
    )
    parts.store.acquire(_lease(owner))
    try:
        parts.submits.begin(request)
        draft.record_members()
    finally:
        parts.store.release(_lease(owner))
    return owner


def finish_abandoned(parts: Parts) -> None:
    """The leader's duty. The lease only saves work: members are recorded create-only."""

    def finish(group: str) -> None:
        if parts.store.acquire(_lease(group)):
            try:
                if request := parts.submits.read(group):
                    _reopen(parts, request).record_members()
            finally:
                parts.store.release(_lease(group))

    for_each_despite_errors(finish, parts.submits.all_open())


class _Draft:
    """The job, or the members, of one submit."""

    def __init__(
        self,
        parts: Parts,
        owner: str,
        at: float,
        file: JobFile,
        secrets: dict[str, str],
        uploads: Uploads,
    ) -> None:
        self._parts, self._at, self._file, self._secrets = parts, at, file, secrets
        self._group = job_parts.group_of(file, owner)
        self._spec = job_parts.spec_of(file, at)
        held = set(filter(None, job_parts.archives_of(file, uploads).values()))
        self._profile = replace(
            job_parts.profile_of(file),
            archives=tuple(sorted(held)),
            workdir_archive=uploads.workdir if file.workdir else None,
        )
        self._task = job_parts.task_of(
            file,
            uploads,
            owner=owner,
            heartbeat_s=parts.config.timing.heartbeat.total_seconds(),
            # A gang's survivors wait for as long as a replacement may take.
            boot_limit_s=parts.timing.ready_limit_s if file.setup else parts.timing.boot_limit_s,
            on_disk=parts.access.cloud is None,
        )

    def prepare(self, job_id: str, member: Member) -> JobRecord:
        """Stores the job's task, and returns its first record."""
        at, spec, profile, sealed = self._at, self._spec, self._profile, None
        job = Job(id=job_id, name=member.name, spec=spec, submitted_at=at, phase_since=at)
        if member.index is not None:
            job.spec = replace(spec, group=self._group.id, group_index=member.index, budget=None)
            job.admitted, job.group_budget = False, spec.budget
            values = {name: member.envs[name][:VALUE_SHOWN] for name in self._file.sweep}
            profile = replace(profile, group=self._group, values=values)
        if self._secrets:
            job_key = self._parts.builder.job_key(job_id)
            sealed = sealing.seal(self._secrets, job_key)
            profile = replace(profile, key_check=key_check(job_key))
        task = replace(
            self._task,
            job=job_id,
            envs=member.envs,
            sealed_secrets=sealed,
            array_index=member.index,
        )
        self._parts.bucket.put(protocol.task_key(job_id), protocol.encode(task))
        events = (Event(at, "submitted", f"submitted as {job.name}"),)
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


def _reopen(parts: Parts, request: Submit) -> _Draft:
    secrets = {}
    try:
        if request.sealed_secrets:
            secrets = sealing.unseal(request.sealed_secrets, parts.builder.job_key(request.id))
    except InvalidToken:
        raise protocol.BadRecord(
            f"{request.id} was submitted under another secrets_key; give all daemons the same"
        ) from None
    uploads = Uploads(request.workdir_archive, request.mount_archives)
    file = JobFile.model_validate(request.file)
    return _Draft(parts, request.id, request.at, file, secrets, uploads)


def _new_id(kind: str) -> str:
    return kind + random_ids.token_hex(6)


def _lease(group: str) -> str:
    return f"submit/{group}"


def _hold_uploads(parts: Parts, file: JobFile, uploads: Uploads, owner: str) -> None:
    for what, sha256 in job_parts.archives_of(file, uploads).items():
        if sha256:
            archives.hold(parts, sha256, owner)
        if sha256 is None or parts.bucket.stat(protocol.archive_key(sha256)) is None:
            raise RequestError(f"{what} has not been uploaded; PUT it to /v1/archives first")
