"""Where a job would run, and whether it could at all. Stores and launches nothing."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from secrets import token_hex
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from providers import base
from supervisor.core import work
from supervisor.core.jobs import deadline, room
from supervisor.core.limits import Limits, Room
from supervisor.core.machines import placement, runs
from supervisor.core.machines.pools import View
from supervisor.core.spec import Timeouts
from supervisor.core.state import Job, instance_id
from supervisor.core.step import Step
from supervisor.daemon.errors import RequestError
from supervisor.daemon.fleet.catalog import Catalog
from supervisor.daemon.fleet.clouds import Clouds
from supervisor.daemon.fleet.pool_stats import PoolStatsStore
from supervisor.daemon.operations.job_parts import Uploads, profile_of, spec_of, task_of
from supervisor.daemon.reconcile.launch_requests import RequestBuilder, order_of
from supervisor.daemon.state.records import Profile
from supervisor.files.config import Config
from supervisor.files.job import JobFile
from supervisor.files.service_section import Service

TYPES_CHECKED = 5
_ON_ECR = re.compile(r"\d{12}\.dkr[.-]ecr[.-]")


class Fleet(Protocol):
    builder: RequestBuilder
    catalog: Catalog
    clock: Callable[[], float]
    clouds: Clouds
    config: Config
    limits: Limits
    pools: PoolStatsStore
    timing: Timeouts


class Plan(NamedTuple):
    choices: list[placement.Choice]  # best first
    left_out: dict[str, str]
    warnings: list[str]
    run_s: float | None = None  # that the best would be asked for, if it is flex


def plan(fleet: Fleet, file: JobFile, so_far: Job | None = None) -> Plan:
    """Raises RequestError for a job that could never run. `so_far` is one that gets a new file."""
    now, profile = fleet.clock(), profile_of(file)
    if file.secrets:  # a check is what marks a job as having them
        profile = replace(profile, key_check="not sealed yet")
    spec = spec_of(file, now)
    if profile.needs.reservation or not fleet.catalog.offers(profile):
        fleet.catalog.look_again(profile)
    offers, left_out = fleet.catalog.offers(profile), fleet.catalog.left_out(profile)
    view = View(
        offers=offers,
        pool_stats=fleet.pools.pool_stats(),
        timing=fleet.timing,
        heard_until=now,
        limits=fleet.limits,
    )
    step = Step(Job(id="plan", name=file.name, spec=spec, submitted_at=now), view, now)
    if objection := room.objection(step, spec.market):
        raise RequestError(
            f"the job can never run: {objection}; ask for less, or have an admin raise the limit"
        )
    markets = spec.markets
    if file.service and "on-demand" not in markets:
        markets.append("on-demand")
    choices = [choice for each in markets for choice in placement.ranked(step, each)]
    notes = [f"{place} is left out: {why}" for place, why in left_out.items()]
    for fallback in spec.markets[1:]:
        if objection := room.objection(step, fallback):
            notes.append(f"it cannot fall back to {fallback}: {objection}")
    if choices and "flex" in spec.markets and all(choice.market != "flex" for choice in choices):
        notes.append("it cannot use flex: no pool that fits it sells that at a price it may pay")
    if not choices:
        prices = [price for offer in offers if (price := offer.price(spec.market)) is not None]
        why = f"none sells {spec.market} machines with these resources; loosen `resources`"
        if name := profile.needs.reservation:
            why = f"no region that it may use has a reservation {name} that can serve it"
        if prices:
            cheapest = min(prices) * spec.min_nodes
            why = f"the cheapest costs ${cheapest:.2f} an hour; raise resources.max_hourly_cost"
        raise RequestError("; ".join([f"no pool fits the job: {why}", *notes]))
    _demand_grantable_mounts(fleet, file, choices)
    if file.service:
        notes += _check_service(fleet, file.service, choices)
    boot_s, top_speed = min(c.offer.boot_s for c in choices), max(c.speed for c in choices)
    job = replace(so_far, spec=spec) if so_far else step.job
    warnings = _demand_time(job, now, boot_s, top_speed)
    warnings += fleet.catalog.reservation_warnings(profile) + _registry_warnings(file, choices)
    warnings += _network_warnings(fleet, profile, choices)
    run_s = runs.length_s(step, choices[0].offer, choices[0].market)
    return Plan(choices, left_out, notes + warnings, run_s)


def check_deadline(fleet: Fleet, job: Job, profile: Profile) -> list[str]:
    """As at submit, for the work that a live job has left. Returns warnings."""
    boots_s = [offer.boot_s for offer in fleet.catalog.known_offers(profile)]
    boot_s = 0 if job.attempt else min(boots_s, default=0)
    return _demand_time(job, fleet.clock(), boot_s, max(job.spec.speeds.values(), default=1))


def _demand_time(job: Job, now: float, boot_s: float, top_speed: float) -> list[str]:
    spec = replace(job.spec, work_s=work.left_s(job, now))
    if job.begun and job.outcome is None:
        spec = replace(spec, window_minutes=())  # it bounds only the start
    error, warnings = deadline.check(spec, now, boot_s, top_speed)
    if error:
        raise RequestError(error)
    return warnings


def _check_service(fleet: Fleet, service: Service, choices: list[placement.Choice]) -> list[str]:
    """Returns warnings."""
    remote = {choice.offer.provider for choice in choices} - {"local"}
    if remote and not fleet.config.gateway.address:
        raise RequestError(
            f"replicas on {min(remote)} need a gateway to dial; set `gateway: {{address: "
            "HOST:PORT}` in the daemon's configuration to where machines can reach it"
        )
    warnings = []
    if all(choice.market == "spot" for choice in choices):
        why = "no pool that fits sells on-demand within the limits and resources.max_hourly_cost"
        if service.on_demand_base:
            raise RequestError(f"service.on_demand_base cannot be met: {why}")
        warnings.append(f"nothing will cover while spot is short: {why}")
    offer, price = choices[0].offer, min(choice.price for choice in choices)
    if objection := fleet.limits.objection(
        Room(1, offer.gpus, price).times(service.replicas.max + 1)
    ):
        warnings.append(f"an update or a notice may find no room for one more replica: {objection}")
    return warnings


def _demand_grantable_mounts(fleet: Fleet, file: JobFile, choices: list[placement.Choice]) -> None:
    """Tries the policy of an untrusted host's session, with ids as long as the real ones."""
    hosts = fleet.builder.untrusted_hosts
    names = {choice.offer.provider for choice in choices}
    if not (scoped := [name for name in names if hosts.is_scoped(fleet.clouds.get(name))]):
        return
    family = f"j{token_hex(6)}"
    job = f"{family}-{file.member_count()}" if file.is_group or file.service else family
    uploads = Uploads(token_hex(32), {path: token_hex(32) for path in file.file_mounts})
    task = task_of(file, uploads, owner=family, heartbeat_s=0, boot_limit_s=0, on_disk=False)
    try:
        hosts.sessions.policy(replace(task, job=job), instance_id(job, 1000))
    except base.Misconfigured as error:
        raise RequestError(f"the job cannot run on {min(scoped)}: {error}") from error


def _registry_warnings(file: JobFile, choices: list[placement.Choice]) -> list[str]:
    """ECR serves nobody anonymously. Not a refusal, since a machine's image may hold a login."""
    container = file.container
    if not container or container.password_secret or not _ON_ECR.match(container.image):
        return []
    return [
        f"machines on {cloud} cannot log in to ECR, so the job would fail there; set"
        " resources.infra to aws, or give `container` a username and password_secret"
        for cloud in sorted({choice.offer.provider for choice in choices} & {"azure", "gcp", "oci"})
    ]


def _network_warnings(fleet: Fleet, profile: Profile, choices: list[placement.Choice]) -> list[str]:
    """Of the best few types, since each may take a call to its cloud."""
    best: dict[str, placement.Choice] = {}
    for choice in choices if profile.max_nodes > 1 else ():
        best.setdefault(choice.offer.instance_type, choice)
    warnings = []
    for kind, choice in islice(best.items(), TYPES_CHECKED):
        offer = choice.offer
        order = order_of("plan", instance_id("plan", 1), offer, choice.market, profile)
        with suppress(base.ProviderError):  # a launch will report it
            provider = fleet.clouds.take_turn(offer.provider, offer.region)
            if warning := provider.gang_network(order).warning:
                warnings.append(f"on {kind}, {warning}")
    return warnings


def first_request(
    fleet: Fleet, file: JobFile, choice: placement.Choice, run_s: float | None = None
) -> base.Request:
    job, offer = f"j{token_hex(6)}", choice.offer
    provider = fleet.clouds.take_turn(offer.provider, offer.region)
    instance, profile = instance_id(job, 1), profile_of(file)
    return fleet.builder.plan(provider, job, instance, offer, choice.market, profile, run_s=run_s)
