"""Submitting a service, and giving it a new version. Its admission does all the rest."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import UNSET
from msgspec.structs import replace

from supervisor.core.admission import services
from supervisor.core.admission.groups import Group, member_id
from supervisor.core.admission.members import bearer_of, is_ready
from supervisor.core.admission.service_state import Service, Terms
from supervisor.core.observations import Amend
from supervisor.core.state import Event, Job
from supervisor.daemon.errors import RequestError, WrongState
from supervisor.daemon.operations import commands, dependencies, drafts, job_parts, planning
from supervisor.daemon.operations.commands import Target
from supervisor.daemon.operations.versions import NewFile
from supervisor.daemon.reconcile.reconciler import CONTENDED_RETRIES, Contended
from supervisor.daemon.reconcile.service_turns import secrets_of
from supervisor.daemon.state.records import JobRecord
from supervisor.daemon.state.service_versions import ServiceVersion, ServiceVersions
from supervisor.files import service_section
from workers.storage.services import store_routing


class Parts(commands.Parts, drafts.Parts, planning.Fleet, Protocol):
    service_versions: ServiceVersions


def submit(parts: Parts, id: str, user: str, new: NewFile) -> None:
    """The first member's record is written last, and is what makes the service exist."""
    file, now = new.file, parts.clock()
    group = job_parts.group_of(file, id)
    version = _version_of(parts, group, new)
    parts.service_versions.begin(id, version)
    store_routing(
        parts.bucket, parts.builder.secrets_key, id, version.routing(0, version.terms.least)
    )
    spec = job_parts.spec_of(file, now)
    whole = Job(id=id, name=file.name, owner=user, spec=spec, submitted_at=now)
    job = services.new_member(group, member_id(id, 0), whole, spec.budget)
    job.spec = replace(job.spec, after=spec.after)  # nobody is posted until this one may run
    events = (Event(now, "submitted", f"submitted as the service {file.name}"),)
    first = JobRecord(revision=1, job=job, profile=version.profile, events=events, wake_at=now)
    parts.reconciler.create(first)


def is_carried_out(parts: Parts, group: Group, key: str | None) -> bool:
    return key is not None and _stored(parts, group).request_key == key


def take_file(
    parts: Parts, target: Target, group: Group, new: NewFile, key: str | None
) -> list[str]:
    """Makes the file the service's newest version. Returns warnings."""
    if new.file.service is None:
        raise RequestError(f"{group.id} is a service, and the file has no `service`; add one")
    new = new._replace(file=dependencies.resolve(parts, new.file, target.jobs[0].owner, target))
    for parent in set(new.file.after) - set(target.jobs[0].spec.after):
        if any(job.outcome != "succeeded" for job in commands.find(parts, parent).jobs):
            raise WrongState(f"{parent} has not succeeded yet; wait for it, and then try again")
    warnings = planning.plan(parts, new.file).warnings
    drafts.secure_inputs(parts, group.id, *new)
    before = parts.service_versions.read(group.id, _stored(parts, group).newest_version)
    version = _version_of(parts, group, new)
    labels = before.profile.labels | version.profile.labels
    _add(parts, group, replace(version, profile=replace(version.profile, labels=labels)), key)
    return warnings


def take_envs(parts: Parts, group: Group, envs: Mapping[str, str], key: str | None) -> None:
    version = parts.service_versions.read(group.id, _stored(parts, group).newest_version)
    if taken := sorted(set(envs).intersection(secrets_of(parts.builder, version.task))):
        raise RequestError(f"{taken[0]} is under secrets, so --env cannot set it")
    task = replace(version.task, envs=version.task.envs | dict(envs))
    _add(parts, group, replace(version, task=task), key)


def demand_fitting(request: Amend) -> None:
    if any(
        v is not UNSET for v in (request.deadline_at, request.work_s, request.on_demand_after_s)
    ):
        raise RequestError(
            "a service has no deadline or work, and uses on-demand whenever spot is short; "
            "only --budget and --priority apply"
        )


def _stored(parts: Parts, group: Group) -> Service:
    return parts.admissions.read(group).admission.service or Service()


def _add(parts: Parts, group: Group, version: ServiceVersion, key: str | None) -> None:
    """A daemon that dies between the two writes leaves an unused version."""
    service = _stored(parts, group)
    number = service.newest_version + 1
    # Replicas that already run this very code are kept, as when only `replicas` has changed.
    in_use = (parts.service_versions.read(group.id, n) for n in (service.version, number - 1))
    same = next((each for each in in_use if _code(parts, each) == _code(parts, version)), None)
    while True:
        terms = replace(version.terms, code_version=same.terms.code_version if same else number)
        if parts.service_versions.add(group.id, number, replace(version, terms=terms)):
            break
        number += 1
    # The admission may not have seen the first ready replica yet, and it is worth going back to.
    jobs = commands.find(parts, group.id).jobs
    is_serving = any(map(is_ready, jobs))
    for _ in range(CONTENDED_RETRIES):
        reading = parts.admissions.read(group)
        service = reading.admission.service or Service()
        if service.newest_version >= number:
            return  # a write that seemed to fail has landed, or a later update has
        service = replace(service, has_served=service.has_served or is_serving)
        updated = reading.with_service(service.updated(number, key))
        if written := parts.admissions.append(updated, {}):
            # The next turn would tell it too, but `status` must not show the time before this.
            if bearer := bearer_of(jobs):
                parts.reconciler.tell(bearer.id, services.status(written.admission, terms))
            return
    raise Contended


def _code(parts: Parts, version: ServiceVersion) -> object:
    """All that a replica's job and machine are made from."""
    task, terms = version.task, version.terms
    return (
        replace(task, sealed_secrets=None),
        secrets_of(parts.builder, task),
        replace(version.profile, workdir=None),
        (terms.max_failures, terms.retry_exit_codes),
    )


def _version_of(parts: Parts, group: Group, new: NewFile) -> ServiceVersion:
    file = new.file
    service = file.service or service_section.Service()
    draft = drafts.Draft(parts, group.id, parts.clock(), *new)
    spec, profile, task = draft.version(group.id, file.members()[0])
    replicas = service.replicas
    terms = Terms(
        least=replicas.min,
        most=replicas.max,
        in_flight=replicas.in_flight,
        on_demand_base=replicas.max if spec.market == "on-demand" else service.on_demand_base,
        availability=service.availability,
        max_hourly_cost=spec.max_hourly_cost,
        page_after_s=spec.page_after_s,
        max_failures=spec.max_failures,
        retry_exit_codes=spec.retry_exit_codes,
    )
    return ServiceVersion(
        terms=terms,
        profile=replace(profile, group=group),
        task=task,
        api=service.api,
        retry=service.retry,
        wait_s=service.wait.total_seconds(),
    )
