"""Converts the `service` section, which makes a SkyPilot task a SkyServe service."""

import math
import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from supervisor.files.durations import format_duration
from supervisor.files.errors import shown
from supervisor.files.fields import one_or_many
from supervisor.files.reader import Document
from supervisor.files.service_section import Service
from supervisor.files.skypilot_resources import SkyResources, SkySection

Seconds = Annotated[float, Field(ge=0, le=1e7)]
Count = Annotated[int, Field(ge=0, le=100_000)]
Rate = Annotated[float, Field(ge=0, le=1e9)]

_MOST_IN_FLIGHT = 100_000
_OPENAI_SERVERS = re.compile(r"\b(?:vllm|sglang|llama[-_.](?:server|cpp))\b")
_INSTEAD = {
    "load_balancing_policy": "a request goes to the ready replica with the fewest in flight",
    "tls": "the endpoint speaks plain HTTP, so put a proxy with your certificate in front",
    "timeout_seconds": "the probe has a time limit of its own",
    "endpoint_probe_interval_seconds": "the probe has a pace of its own",
    "spot_placer": "replicas always spread over zones, and avoid those that have just evicted",
    "num_overprovision": "spares are bought when service.availability needs them, by default 99%",
    "upscale_delay_seconds": "scaling has delays of its own",
    "downscale_delay_seconds": "scaling has delays of its own",
}


class _Probe(SkySection):
    path: str = "/"
    initial_delay_seconds: Seconds = 0
    consecutive_failure_threshold_timeout: Seconds = 0
    post_data: Any = None
    headers: Any = None


class _ReplicaPolicy(SkySection):
    min_replicas: Count = 1
    max_replicas: Count | None = None
    target_qps_per_replica: Rate | dict[str, Rate] | None = None
    base_ondemand_fallback_replicas: Count = 0
    dynamic_ondemand_fallback: bool = False


class SkyService(SkySection):
    readiness_probe: Annotated[
        _Probe, BeforeValidator(lambda value: {"path": value} if isinstance(value, str) else value)
    ] = _Probe()
    replicas: Count | None = None
    replica_policy: _ReplicaPolicy | None = None
    ports: str | None = None
    port: str | None = None  # its first name


def take_port(
    sky: SkyService, resources: SkyResources, document: Document, notes: list[str]
) -> int:
    """The one that replicas listen on. `ports` is taken out of the resources."""
    sections = [resources, *resources.any_of, *resources.ordered]
    listed = [(section.model_extra or {}).pop("ports", []) for section in sections]
    opened = list(dict.fromkeys(str(port) for ports in listed for port in one_or_many(ports)))
    named = sky.ports or sky.port
    port, *others = [named] if named else opened or [""]
    if others or not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 2**16:
        raise document.error(
            ("service",), "needs the one port that its server listens on; add it as service.ports"
        )
    notes += [
        f"resources.ports: {shown(other)} is not opened; reach it with `supervisorctl forward`"
        for other in opened
        if other != port
    ]
    return int(port)


def with_our_port(run: str, port: int, elsewhere: Iterable[str | None]) -> str:
    """Unchanged unless the port is an option of one command, and is named nowhere else."""
    named = re.compile(rf"(?<![\w.]){port}(?![\w.])")
    option = re.search(rf"(?:--port[ =]+|\bhttp\.server +)({port})(?![\w.])", run)
    if not option or len(named.findall(run)) > 1 or any(named.search(t or "") for t in elsewhere):
        return run
    before = run[: option.start(1)]
    # In quotes, a here-document or another container, the variable may not be filled in.
    if before.count("'") % 2 or re.search(r"<<|\b(?:docker|podman)\b", before):
        return run
    return f"{before}$SPOT_PORT{run[option.end(1) :]}"


def convert_service(
    sky: SkyService, fixed_port: int | None, code: str, *, on_spot: bool, notes: list[str]
) -> dict[str, Any]:
    """`code` is that of `run`. With no `fixed_port`, it listens on SPOT_PORT."""
    policy = sky.replica_policy or _ReplicaPolicy(
        min_replicas=1 if sky.replicas is None else sky.replicas
    )
    notes += sky.leftovers("service.", _INSTEAD)
    notes += sky.readiness_probe.leftovers("service.readiness_probe.", _INSTEAD)
    notes += policy.leftovers("service.replica_policy.", _INSTEAD)
    if sky.replica_policy and sky.replicas is not None:
        notes.append("service.replicas was left out, since there is a replica_policy")
    service = _probe(sky.readiness_probe, notes) | _replicas(policy, notes)
    if on_spot and not policy.dynamic_ondemand_fallback:
        notes.append(
            "service: on-demand replicas stand in whenever spot is short, as with "
            "dynamic_ondemand_fallback; policy.budget limits what that may cost"
        )
    if fixed_port:
        service["port"] = fixed_port
        notes.append(
            f"service.port: the server must listen on {fixed_port}. Replicas on the local provider "
            "share one computer's ports: for those, listen on $SPOT_PORT and remove service.port"
        )
    else:
        notes.append("run: the server's port became $SPOT_PORT")
    _review(code, notes)
    return service


def _probe(probe: _Probe, notes: list[str]) -> dict[str, Any]:
    service: dict[str, Any] = {"ready": probe.path}
    if "path" not in probe.model_fields_set:
        notes.append("service.ready became /, as there is no readiness_probe; it must answer 2xx")
    if probe.post_data is not None:
        is_openai = probe.path.startswith("/v1/")
        service["ready"] = "/v1/models" if is_openai else probe.path
        step = "which does not run the model" if is_openai else "so name a path that answers one"
        notes.append(
            "service.readiness_probe.post_data was left out: the probe is a GET of "
            f"{shown(service['ready'])}, {step}"
        )
    if probe.headers:
        notes.append(
            "service.readiness_probe.headers was left out, so the path must answer without them"
        )
    if probe.initial_delay_seconds:
        service["ready_within"] = format_duration(math.ceil(probe.initial_delay_seconds))
    else:
        notes.append(
            "service.ready_within: a replica has "
            f"{format_duration(Service().ready_within.total_seconds())} to become ready, not 20m"
        )
    if seconds := probe.consecutive_failure_threshold_timeout:
        service["unhealthy_after"] = format_duration(math.ceil(seconds))
    else:
        notes.append(
            "service.unhealthy_after: a replica is replaced once it has failed its probe for "
            f"{format_duration(Service().unhealthy_after.total_seconds())}; raise that if the "
            "server is slow to answer under load"
        )
    return service


def _replicas(policy: _ReplicaPolicy, notes: list[str]) -> dict[str, Any]:
    least = max(policy.min_replicas, 1)
    most = max(policy.max_replicas or least, least)
    if not policy.min_replicas:
        notes.append("service: it does not scale to zero, so one replica is billed even when idle")
    target = policy.target_qps_per_replica
    per_second = min(target.values(), default=0) if isinstance(target, dict) else target
    replicas: int | dict[str, float] = least
    if most > least and per_second:
        in_flight = min(max(math.ceil(per_second), 1), _MOST_IN_FLIGHT)
        replicas = {"min": least, "max": most, "in_flight": in_flight}
        notes.append(
            f"service.replicas.in_flight: {in_flight} is a guess, since scaling follows requests "
            f"in flight, not per second. Set it to {per_second:g} times the seconds that one takes"
        )
    elif most > least:
        most = least
        notes.append(
            "service.replica_policy.max_replicas was left out: it has no target to scale on"
        )
    elif per_second:
        notes.append(
            "service.replica_policy.target_qps_per_replica was left out: the size is fixed"
        )
    base = min(policy.base_ondemand_fallback_replicas, most)
    if base < policy.base_ondemand_fallback_replicas:
        notes.append(f"service.on_demand_base became {base}, the most replicas that there can be")
    return {"replicas": replicas} | ({"on_demand_base": base} if base else {})


def _review(code: str, notes: list[str]) -> None:
    notes += [
        "service: no port is public. Clients call the endpoint that `status` shows, with a token",
        "service: a request is sent again if its replica dies before the first byte of the answer; "
        "set service.retry: false if requests must not repeat",
    ]
    if _OPENAI_SERVERS.search(code):
        notes.append(
            "service: if this is an OpenAI-style server, add `api: openai` to have a generation "
            "that is cut off continue on another replica"
        )
    if re.search(r"--api[-_]key\b", code):
        notes.append(
            "run: remove --api-key. The endpoint checks a token of its own, and does not pass "
            "Authorization on, so the server would refuse every request"
        )
    host = re.search(r"--host[ =]+(?![\"']?(?:0\.0\.0\.0|127\.0\.0\.1|localhost|::))(\S+)", code)
    if host:
        notes.append(f"run: the server must answer on 127.0.0.1; check --host {shown(host[1])}")
    elif re.search(r"\b0\.0\.0\.0\b", code):
        notes.append("run: 127.0.0.1 will do in place of 0.0.0.0, and keeps other machines out")
