"""One job file, made into what each of its jobs stores: a spec, a profile and a task."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from supervisor.core.spec import Spec, Timeouts
from supervisor.daemon.errors import RequestError
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.operations import job_parts
from supervisor.daemon.operations.job_parts import Uploads
from supervisor.daemon.reconcile.launch_requests import RequestBuilder, key_check
from supervisor.daemon.state.records import Profile
from supervisor.daemon.upkeep import archives
from supervisor.files.config import Config
from supervisor.files.job import JobFile, Member
from workers.storage import protocol, sealing

VALUE_SHOWN = 200  # characters of a swept value that the record keeps


class Parts(archives.Holder, Protocol):
    access: BucketAccess
    builder: RequestBuilder
    config: Config
    timing: Timeouts


class Version(NamedTuple):
    """A job's code and settings: for the core, for the daemon and for the agent."""

    spec: Spec
    profile: Profile
    task: protocol.Task


class Draft:
    """`family` is the id of the job or of its group. The file names other jobs by their ids."""

    def __init__(
        self,
        parts: Parts,
        family: str,
        at: float,
        file: JobFile,
        secrets: Mapping[str, str],
        uploads: Uploads,
    ) -> None:
        self._builder, self._file, self._secrets = parts.builder, file, dict(secrets)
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
            owner=family,
            heartbeat_s=parts.config.timing.heartbeat.total_seconds(),
            # A gang's survivors wait for as long as a replacement may take.
            boot_limit_s=parts.timing.ready_limit_s if file.setup else parts.timing.boot_limit_s,
            on_disk=parts.access.cloud is None,
        )

    def version(self, job: str, member: Member) -> Version:
        values = {name: member.envs[name][:VALUE_SHOWN] for name in self._file.sweep}
        profile, sealed = replace(self._profile, values=values), None
        if self._secrets:
            job_key = self._builder.job_key(job)
            sealed = sealing.seal(self._secrets, job_key)
            profile = replace(profile, key_check=key_check(job_key))
        task = replace(
            self._task, job=job, envs=member.envs, sealed_secrets=sealed, array_index=member.index
        )
        return Version(self._spec, profile, task)


def secure_inputs(
    parts: Parts, family: str, file: JobFile, secrets: Mapping[str, str], uploads: Uploads
) -> None:
    """Checks that all that the file needs was sent, and keeps its archives from being deleted."""
    if missing := set(file.secrets) ^ set(secrets):
        raise RequestError(
            f"the job's secrets and those sent differ in {', '.join(sorted(missing))}"
        )
    for what, sha256 in job_parts.archives_of(file, uploads).items():
        hold_archive(parts, family, what, sha256)


def hold_archive(parts: Parts, family: str, what: str, sha256: str | None) -> None:
    if sha256:
        archives.hold(parts, sha256, family)
    if sha256 is None or parts.bucket.stat(protocol.archive_key(sha256)) is None:
        raise RequestError(f"{what} has not been uploaded; PUT it to /v1/archives first")
