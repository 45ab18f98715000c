"""A service's turn in the admitter: gather what `services.decide` needs, store it, and tell it.

The members hear their rulings, one of them hears the service's status, and the gateways read its
routing. All three are read off the stored admission, so a daemon that dies loses none of them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from cryptography.fernet import InvalidToken
from msgspec.structs import replace

from supervisor.core.admission import services
from supervisor.core.admission.grants import Admission
from supervisor.core.admission.groups import Group, shared_budget
from supervisor.core.admission.members import Member, bearer_of, is_ready, members_of
from supervisor.core.admission.service_state import Service
from supervisor.core.limits import Limits
from supervisor.core.spec import Timeouts
from supervisor.core.state import Event, Job
from supervisor.daemon.batches import Mapper, for_each_despite_errors
from supervisor.daemon.errors import DecisionFailed
from supervisor.daemon.fleet.catalog import Catalog
from supervisor.daemon.fleet.pool_stats import PoolStatsStore
from supervisor.daemon.reconcile.launch_requests import RequestBuilder, key_check
from supervisor.daemon.reconcile.reconciler import Reconciler
from supervisor.daemon.state.admissions import Admissions, Reading
from supervisor.daemon.state.records import JobRecord, Profile, is_group_removed
from supervisor.daemon.state.service_versions import ServiceVersion, ServiceVersions
from supervisor.files.config import Config
from workers.storage import protocol, sealing
from workers.storage.bucket import Bucket, TooLarge
from workers.storage.services import Routing, read_routing, routing_key, store_routing

CHECK_ROUTING_S = 60  # a job, or a leader that was deposed, may have overwritten it


class Parts(Protocol):
    admissions: Admissions
    bucket: Bucket
    builder: RequestBuilder
    catalog: Catalog
    clock: Callable[[], float]
    config: Config
    limits: Limits
    pools: PoolStatsStore
    reconciler: Reconciler
    service_versions: ServiceVersions
    timing: Timeouts
    urgent_map: Mapper


@dataclass
class _Known:
    """What saves the next turn some work. A new leader starts without it."""

    versions: dict[int, ServiceVersion] = field(default_factory=dict)
    routing: Routing | None = None
    routed_at: float = -math.inf
    in_flight: float | None = None
    measured_at: float = -math.inf
    settled: object = None  # all that the last decision with no news had seen
    settled_for: tuple[float, float] = (0, 0)  # and from when until when that holds


class ServiceTurns:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._known: dict[str, _Known] = {}
        self._closed: dict[str, object] = {}

    def take(self, reading: Reading, jobs: list[Job]) -> Reading:
        """For a service that has a live member."""
        parts, group = self._parts, reading.admission.group
        known = self._known.setdefault(group.id, _Known())
        reading = self._decide(reading, jobs, known)
        admission = reading.admission
        newest = self._version(group.id, (admission.service or Service()).newest_version)
        untold = [m for m in members_of(admission, jobs) if not m.is_told]
        failures: list[DecisionFailed] = []

        def tell(member: Member) -> None:
            """A member on which the core fails must not keep the news from the others."""
            try:
                self._tell(member, group, jobs)
            except DecisionFailed as failure:
                failures.append(failure)

        list(parts.urgent_map(tell, untold))
        self._route(admission, newest, known)
        self._tell_status(admission, newest, jobs)
        if failures:
            raise failures[0]
        return reading

    def close(self, ended: Mapping[str, list[JobRecord]]) -> None:
        """Has the gateways refuse requests for these services, or forget those that are removed."""
        parts, closed = self._parts, self._closed
        self._closed = {id: closed[id] for id in ended.keys() & closed.keys()}

        def close(id: str) -> None:
            members, group = ended[id], ended[id][0].profile.group
            state = max(m.job.grant_number for m in members), is_group_removed(members)
            if group is None or closed.get(id) == state:
                return
            if state[1]:
                parts.bucket.delete([routing_key(id)])
                parts.service_versions.delete(id)
            else:
                admission = parts.admissions.read(group).admission
                number = (admission.service or Service()).newest_version
                self._route(admission, self._version(id, number), _Known())
            self._known.pop(id, None)
            self._closed[id] = state

        for_each_despite_errors(close, ended)

    def _decide(self, reading: Reading, jobs: list[Job], known: _Known) -> Reading:
        parts, admission = self._parts, reading.admission
        group, service = admission.group, admission.service or Service()
        stored = {n: self._version(group.id, n) for n in (service.version, service.newest_version)}
        scales = any(version.terms.in_flight for version in stored.values())
        around = services.Surroundings(
            versions={
                number: services.Version(each.terms, parts.catalog.known_offers(each.profile))
                for number, each in stored.items()
            },
            pool_stats=parts.pools.pool_stats(),
            timing=parts.timing,
            limits=parts.limits,
            in_flight=self._in_flight(jobs, known) if scales else None,
        )
        seen, now = (admission.revision, jobs, around), parts.clock()
        if seen == known.settled and known.settled_for[0] <= now < known.settled_for[1]:
            return reading
        decision = services.decide(admission, jobs, around, now)
        if not decision.rulings and decision.service == admission.service:
            known.settled, known.settled_for = seen, (now, decision.wake_at or math.inf)
            return reading
        # After a lost race, the next turn decides again on what the winner wrote.
        written = parts.admissions.append(reading.with_service(decision.service), decision.rulings)
        return written or parts.admissions.read(group)

    def _version(self, service: str, number: int) -> ServiceVersion:
        versions = self._known.setdefault(service, _Known()).versions
        if (version := versions.get(number)) is None:
            version = versions[number] = self._parts.service_versions.read(service, number)
        return version

    def _in_flight(self, jobs: Iterable[Job], known: _Known) -> float | None:
        """From the heartbeats, since a figure that always changes cannot go into the records."""
        parts = self._parts
        if abs(parts.clock() - known.measured_at) >= parts.config.timing.heartbeat.total_seconds():
            machines = [job.replica.instance for job in jobs if job.replica and is_ready(job)]
            loads = [n for n in parts.urgent_map(self._load_of, machines) if n is not None]
            known.in_flight, known.measured_at = sum(loads) if loads else None, parts.clock()
        return known.in_flight

    def _load_of(self, instance: str) -> float | None:
        with suppress(protocol.BadRecord, TooLarge):
            key = protocol.heartbeat_key(instance)
            data = self._parts.bucket.get(key, protocol.MAX_REPORT_BYTES)
            in_flight = protocol.decode(data, protocol.Report).in_flight if data else None
            return None if in_flight is None else min(max(in_flight, 0), 1e9)
        return None

    def _tell(self, member: Member, group: Group, others: Sequence[Job]) -> None:
        reconciler, ruling, posting = self._parts.reconciler, member.ruling, member.posting
        if ruling is None:
            return
        version = self._version(group.id, posting.version if posting else 1)
        profile = self._profile_for(member.id, version)
        if posting:
            self._store_task(member.id, posting.version, version.task)

        def new_profile(record: JobRecord) -> Profile:
            is_news = posting and ruling.number > record.job.grant_number
            return profile if is_news else record.profile

        # One that is not in memory may yet have a record, which is retired or has just been made.
        if reconciler.tell(member.id, ruling, profile=new_profile) is None:
            job = services.new_member(group, member.id, others[0], shared_budget(list(others)))
            now = job.phase_since = self._parts.clock()
            events = (Event(now, "submitted", f"added to the service as {job.name}"),)
            first = JobRecord(revision=1, job=job, profile=profile, events=events, wake_at=now)
            reconciler.create(first)
            reconciler.tell(member.id, ruling)

    def _profile_for(self, job: str, version: ServiceVersion) -> Profile:
        if version.task.sealed_secrets is None:
            return version.profile
        return replace(version.profile, key_check=key_check(self._parts.builder.job_key(job)))

    def _store_task(self, job: str, number: int, task: protocol.Task) -> None:
        builder, sealed = self._parts.builder, None
        if task.sealed_secrets:
            sealed = sealing.seal(secrets_of(builder, task), builder.job_key(job))
        task = replace(task, job=job, sealed_secrets=sealed)
        self._parts.bucket.create(protocol.task_key(job, number), protocol.encode(task))

    def _tell_status(self, admission: Admission, newest: ServiceVersion, jobs: list[Job]) -> None:
        status, bearer = services.status(admission, newest.terms), bearer_of(jobs)
        if bearer and not (
            bearer.service and replace(bearer.service, number=status.number) == status
        ):
            self._parts.reconciler.tell(bearer.id, status)

    def _route(self, admission: Admission, newest: ServiceVersion, known: _Known) -> None:
        bucket, key = self._parts.bucket, self._parts.builder.secrets_key
        service, id, now = admission.service or Service(), admission.group.id, self._parts.clock()
        wanted = service.wanted or newest.terms.least
        routing = newest.routing(admission.revision, wanted, ended=service.is_stopped)
        if abs(now - known.routed_at) >= CHECK_ROUTING_S:
            stored = None
            with suppress(protocol.BadRecord):
                stored = read_routing(bucket, key, id)
            known.routing, known.routed_at = stored, now
        if known.routing is None or replace(known.routing, revision=routing.revision) != routing:
            store_routing(bucket, key, id, routing)
            known.routing = routing


def secrets_of(builder: RequestBuilder, task: protocol.Task) -> dict[str, str]:
    """Of a service's own task. Raises BadRecord."""
    try:
        sealed = task.sealed_secrets
        return sealing.unseal(sealed, builder.job_key(task.job)) if sealed else {}
    except InvalidToken:
        raise protocol.BadRecord(
            f"{task.job} was submitted under another secrets_key; give all daemons the same"
        ) from None
