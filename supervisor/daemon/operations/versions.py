"""New code and settings for a job that exists. Each version's task is an object of its own."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from cryptography.fernet import InvalidToken
from msgspec.structs import replace

from supervisor.core.observations import Revise
from supervisor.daemon.errors import RequestError, WrongState
from supervisor.daemon.operations import drafts, job_parts
from supervisor.daemon.operations.drafts import Version
from supervisor.daemon.operations.job_parts import Uploads
from supervisor.daemon.state.records import JobRecord, family_of
from supervisor.files.errors import shown
from supervisor.files.job import JobFile
from workers.storage import protocol, sealing
from workers.storage.bucket import Bucket
from workers.storage.versions import decode_whole

NAMED_IN_A_WARNING = 5

Source = Callable[[JobRecord], Version]  # each job's next version


class NewFile(NamedTuple):
    file: JobFile
    secrets: Mapping[str, str]
    uploads: Uploads


def from_file(parts: drafts.Parts, first: JobRecord, new: NewFile, now: float) -> Source:
    """For `first` and the rest of its group. The name, labels and first checkpoint carry over."""
    family, members = family_of(first.job.id), new.file.members()
    _demand_same_shape(first, new.file)
    drafts.secure_inputs(parts, family, *new)
    draft = drafts.Draft(parts, family, now, *new)

    def next_version(record: JobRecord) -> Version:
        job, before = record.job, record.profile
        spec, profile, task = draft.version(job.id, members[job.spec.group_index])
        if before.values and profile.values != before.values:
            raise RequestError(
                f"the file gives {job.name} other values than it has; keep `sweep` as it was, "
                "or submit a new one"
            )
        profile = replace(
            profile,
            group=before.group,
            labels=before.labels | profile.labels,
            archives=tuple(sorted({*before.archives, *profile.archives})),
        )
        start_from = _task_of(parts.bucket, record).start_from
        return Version(spec, profile, replace(task, start_from=start_from))

    return next_version


def with_envs(parts: drafts.Parts, envs: Mapping[str, str]) -> Source:
    def next_version(record: JobRecord) -> Version:
        job, task = record.job, _task_of(parts.bucket, record)
        secrets = _secret_names(task, parts.builder.job_key(job.id))
        for where, names in (("sweep", record.profile.values), ("secrets", secrets)):
            if taken := sorted(set(envs).intersection(names)):
                raise RequestError(f"{taken[0]} is under {where}, so --env cannot set it")
        budget = job.group_budget if job.spec.group else job.spec.budget
        spec = replace(job.spec, budget=budget)
        return Version(spec, record.profile, replace(task, envs=task.envs | dict(envs)))

    return next_version


def store(bucket: Bucket, record: JobRecord, version: Version) -> Revise:
    """The create-only write picks the number, so two requests at once never share one."""
    number, data = record.job.version + 1, protocol.encode(version.task)
    while not bucket.create(protocol.task_key(record.job.id, number), data):
        number += 1
    return Revise(version=number, spec=version.spec)


def surprises(bucket: Bucket, record: JobRecord, version: Version) -> Iterator[str]:
    """What a file changes unasked: what flags and `update` had set, and whom a name means."""
    job, old, envs = record.job, _task_of(bucket, record), version.task.envs
    changes = [
        f"{name} was {shown(value)} and is now {shown(envs[name]) if name in envs else 'unset'}"
        for name, value in old.envs.items()
        if envs.get(name) != value
    ]
    if changes:
        yield f"{', '.join(changes[:NAMED_IN_A_WARNING])}; --env keeps an earlier value"
    sources = {mount.path: mount.job for mount in old.mounts if mount.job}
    for mount in version.task.mounts:
        if mount.job and (source := sources.get(mount.path, mount.job)) != mount.job:
            yield (
                f"the mount {mount.path} came from {source} and now comes from {mount.job}; "
                "an id in place of the name keeps it the same"
            )
    if not job.spec.group and job.spec.budget is not None and version.spec.budget is None:
        yield f"the file has no policy.budget, so that of ${job.spec.budget:.2f} no longer holds"
    if job.spec.deadline_at is not None and version.spec.deadline_at is None:
        yield "the file has no policy.deadline, so the job no longer has one"
    if not job.attempts and (dropped := sorted(set(job.spec.after) - set(version.spec.after))):
        yield f"the job no longer waits for {', '.join(dropped[:NAMED_IN_A_WARNING])}"


def _task_of(bucket: Bucket, record: JobRecord) -> protocol.Task:
    key = protocol.task_key(record.job.id, record.job.version)
    data = bucket.get(key, protocol.MAX_RECORD_BYTES)
    if data is None:
        raise WrongState(f"{key} is missing from the bucket; use `submit --from {record.job.id}`")
    return decode_whole(data, protocol.Task)


def _secret_names(task: protocol.Task, job_key: str) -> list[str]:
    try:
        return list(sealing.unseal(task.sealed_secrets, job_key)) if task.sealed_secrets else []
    except InvalidToken:
        raise WrongState(
            "the job was submitted under another secrets_key; give its file, to send them again"
        ) from None


def _demand_same_shape(record: JobRecord, file: JobFile) -> None:
    group = record.profile.group
    if file.service:
        raise RequestError(
            f"{family_of(record.job.id)} is no service, and the file is one; submit it"
        )
    if group is None and file.is_group:
        raise RequestError(
            f"{record.job.id} is one job, and the file is a sweep or array; "
            f"use `submit FILE --from {record.job.id}`"
        )
    if group is None:
        return
    wanted = job_parts.group_of(file, group.id)
    if not file.is_group or wanted.size != group.size:
        raise RequestError(
            f"{group.id} has {group.size} members and the file makes {wanted.size}; "
            "keep `sweep` or `array` as it was, or submit a new one"
        )
    if replace(wanted, name=group.name) != group:
        raise RequestError(
            "a group's max_parallel, on_demand_members and policy.market cannot be changed; "
            "keep them as they were, or submit a new one"
        )
