"""Compares one region's machines with what the jobs believe."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Protocol

import structlog
from msgspec.structs import replace

from providers.base import Machine, ProviderError
from supervisor.core.observations import Gone, Launched, Noticed, Observation
from supervisor.core.state import Instance, Job, split_instance_id
from supervisor.daemon.batches import Mapper
from supervisor.daemon.fleet.catalog import MAX_REASON, place_of, sighting
from supervisor.daemon.fleet.clouds import Clouds
from supervisor.daemon.own_conditions import OwnConditions
from supervisor.daemon.reconcile.agent_reports import last_report
from supervisor.daemon.state.mirror import Mirror
from supervisor.daemon.state.records import TRIAL_PREFIX, JobRecord, job_of_instance
from supervisor.daemon.state.store import Envelope, Store
from supervisor.files.config import Config
from workers.storage.bucket import Bucket, BucketError

PAGE_AFTER_S = 600
SWEEP_EVERY_S = 300
NAMED_IN_A_PAGE = 5
LONGEST_TRIAL_S = 7200
QUEUE_NEWS_EVERY_S = 60  # each is a write to the job's record
TWINS_LIMIT_S = 300  # for the second of two machines with one id to boot and remove itself
_BY_COST = ("gone", "stopped", "queued", "alive")

log = structlog.get_logger()


class Parts(Protocol):
    bucket: Bucket
    clock: Callable[[], float]
    clouds: Clouds
    config: Config
    mirror: Mirror
    store: Store
    urgent_map: Mapper


class ListingSource:
    def __init__(self, parts: Parts, conditions: OwnConditions, provider: str, region: str) -> None:
        self._parts = parts
        self._conditions = conditions
        self._provider = parts.clouds.get(provider)
        self._region = region
        self.place = f"{provider}/{region}"
        configured = parts.config.timing.cloud_poll
        self.interval_s = configured.total_seconds() if configured else self._provider.poll_s
        self._failing_since: float | None = None
        self._untracked: set[str] = set()
        self._listed: set[str] = set()
        self._twins_since: dict[str, float] = {}
        self._sweep_at = 0.0

    def tick(self) -> None:
        parts = self._parts
        began = parts.clock()
        # The cloud first, then our records. A launch is recorded before it is sent, so a machine
        # in this listing that the later read lacks is truly not ours, or finished with.
        machines = self._list(began)
        records, unreadable = parts.mirror.snapshot()
        found, listed = [], set()
        for job, record in records.items():
            for instance in record.job.instances:
                offer = instance.offer
                if offer.region == self._region and offer.provider == self._provider.name:
                    machine = machines.pop(instance.id, None)
                    if machine or instance.id in self._listed:
                        listed.add(instance.id)
                    news = self._compare(record.job, instance, machine, began)
                    found += [(job, seen) for seen in news]
        others = [m for m in machines.values() if job_of_instance(m.instance) not in unreadable]
        found += self._strays([m for m in others if m.state != "gone"], records)
        parts.store.post(list(filter(None, parts.urgent_map(self._envelope, found))), began)
        self._listed = listed

        if began >= self._sweep_at:
            self._sweep_at = began + SWEEP_EVERY_S
            provider = parts.clouds.take_turn(self._provider.name, self._region)
            if leftovers := provider.sweep(self._region):
                log.info("deleted what dead machines left", where=self.place, names=leftovers)

    def _list(self, began: float) -> dict[str, Machine]:
        try:
            provider = self._parts.clouds.take_turn(self._provider.name, self._region)
            machines = provider.machines(self._region)
        except ProviderError as error:
            since = self._failing_since = self._failing_since or began
            if began - since >= PAGE_AFTER_S:
                summary = f"cannot list the machines in {self.place}: {error}"
                self._conditions.raise_("cloud_unreachable", self.place, summary, since)
            raise
        self._failing_since = None
        self._conditions.clear("cloud_unreachable", self.place)
        counts = Counter(machine.instance for machine in machines if machine.state != "gone")
        twins = (name for name, count in counts.items() if count > 1)
        self._twins_since = {name: self._twins_since.get(name, began) for name in twins}
        return _by_instance(machines)

    def _compare(
        self, job: Job, instance: Instance, machine: Machine | None, began: float
    ) -> Iterator[Observation]:
        if machine is None:
            known_since = instance.confirmed_at or instance.queued_at or instance.released_at
            # A young machine may drop out of a listing and return. For one that we are removing
            # anyway, that mistake costs nothing: it comes back as a stray, and is removed again.
            if self._is_old(known_since, began) or (
                instance.terminating and instance.id in self._listed
            ):
                yield Gone(instance=instance.id)
            return
        if instance.state == "requested" and not instance.failed_calls:
            return  # a machine shows while its launch is under way, and that may yet be refused
        is_undated = instance.launched_at is None or instance.queued_until is not None
        has_started = machine.state == "alive" or machine.launched_at > (instance.queued_until or 0)
        has_new_end = machine.state == "alive" and machine.ends_at not in (None, instance.ends_at)
        if machine.state == "queued":
            yield from self._compare_queued(job, instance, machine, began)
        elif (is_undated and has_started) or has_new_end:
            yield _sighted(machine, began)
        yield from self._ending(instance, machine, began)

    def _is_old(self, known_since: float | None, began: float) -> bool:
        return known_since is not None and began > known_since + self._provider.listing_lag_s

    def _compare_queued(
        self, job: Job, instance: Instance, machine: Machine, began: float
    ) -> Iterator[Observation]:
        if instance.exists:
            if self._is_old(instance.confirmed_at, began) and not instance.released:
                reason = "its provider put it back in the queue"
                yield Gone(
                    instance=instance.id, evicted=True, lingers=True, billed=False, reason=reason
                )
            return
        is_due = began >= (instance.queued_until or 0) + QUEUE_NEWS_EVERY_S
        has_new_reason = machine.reason[:MAX_REASON] != instance.queue_reason
        # A budget takes the request to have started when it was last seen here.
        is_watched = job.spec.budget is not None and instance.price > 0
        tells_why = has_new_reason and instance.is_queued and (is_due or not instance.queue_reason)
        if instance.queued_until is None or (is_due and is_watched) or tells_why:
            yield _sighted(machine, began)

    def _ending(self, instance: Instance, machine: Machine, began: float) -> Iterator[Observation]:
        now_free = not machine.billed and instance.exists and instance.billed_until is None
        is_news = instance.released_at is None or now_free
        twins_since = self._twins_since.get(instance.id)
        if machine.state == "gone" or (machine.state == "stopped" and is_news):
            yield Gone(
                instance=instance.id,
                evicted=machine.evicted,
                at=machine.ended_at,
                lingers=machine.state == "stopped",
                billed=machine.billed,
                reason=machine.reason,
            )
        elif twins_since is not None:
            # Nothing here tells which of the two runs the job, so both go.
            if began > twins_since + TWINS_LIMIT_S and not instance.released:
                reason = "its provider made two machines for one request"
                yield Gone(instance=instance.id, evicted=False, lingers=True, reason=reason)
        elif (
            machine.state == "alive" and machine.dies_at and (instance.usable or instance.is_queued)
        ):
            yield Noticed(
                instance=instance.id,
                kind="eviction",
                deadline=machine.dies_at,
                planned=machine.planned_end,
            )

    def _envelope(self, found: tuple[str, Observation]) -> tuple[str, Envelope] | None:
        job, seen = found
        if isinstance(seen, Gone):
            try:
                seen = replace(seen, last_report=last_report(self._parts.bucket, seen.instance))
            except BucketError as error:  # the next listing tries again, and the others go on
                log.warning("cannot read a heartbeat", instance=seen.instance, error=str(error))
                return None
        return job, Envelope(seen)

    def _strays(
        self, machines: list[Machine], records: dict[str, JobRecord]
    ) -> list[tuple[str, Observation]]:
        """Our own are handed back to their job, to be removed. Others are never touched."""
        # One sighting may be of a machine that ended between the listing and the read.
        twice = [machine for machine in machines if machine.instance in self._untracked]
        self._untracked = {machine.instance for machine in machines}
        ours: list[tuple[str, Observation]] = []
        unknown = []
        for machine in twice:
            job, number = split_instance_id(machine.instance) or ("", 0)
            if job in records and number <= records[job].job.launch_count:
                ours.append((job, _sighted(machine, self._parts.clock())))
            elif not self._is_on_trial(job, machine):
                unknown.append(machine.cloud_id)
        if unknown:
            names = ", ".join(sorted(unknown)[:NAMED_IN_A_PAGE])
            summary = (
                f"{len(unknown)} in {self.place} with our tag and no job, left running: {names}"
            )
            self._conditions.raise_("unknown_instance", self.place, summary)
        elif len(twice) == len(machines):
            self._conditions.clear("unknown_instance", self.place)
        return ours

    def _is_on_trial(self, job: str, machine: Machine) -> bool:
        """`doctor --launch` has a daemon of its own, which keeps the records of these."""
        age_s = self._parts.clock() - machine.launched_at
        return job.startswith(TRIAL_PREFIX) and age_s < LONGEST_TRIAL_S


def _sighted(machine: Machine, at: float) -> Launched:
    seen = sighting(machine, place_of(machine.pool), at)
    return replace(seen, listed=True, has_ended=machine.state in ("stopped", "gone"))


def _by_instance(machines: list[Machine]) -> dict[str, Machine]:
    """Two that share an id count as the one that still costs money, until the later one ends."""
    merged: dict[str, Machine] = {}
    for machine in sorted(machines, key=lambda machine: _BY_COST.index(machine.state)):
        if (twin := merged.get(machine.instance)) and machine.ended_at is not None:
            ended_at = twin.ended_at and max(twin.ended_at, machine.ended_at)
            machine = replace(machine, ended_at=ended_at)
        merged[machine.instance] = machine
    return merged
