"""Checks a configuration against the world. Needs no daemon, and spends nothing."""

import uuid
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from redis import RedisError

from providers.base import Check, ProviderError
from providers.checks import run_check
from providers.registry import open_provider
from supervisor.alerts.targets import check_targets, open_targets
from supervisor.daemon import deployment
from supervisor.daemon.errors import StartupError
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.fleet.masking import masked, masker_for
from supervisor.daemon.fleet.untrusted import UntrustedHosts
from supervisor.daemon.state.redis_server import connector, server_program
from supervisor.files.config import Config
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError
from workers.storage.protocol import BadRecord


def examine(config: Config, home: Path) -> Iterator[Check]:
    access = deployment.bucket_access(config, home)
    masker = masker_for(config, access)
    yield from _redis(config)
    with suppress(StartupError):  # a bucket inside it then fails, with the reason
        deployment.prepare_home(home)
    yield from _bucket(access, config.name)
    for name, settings in config.providers.configured().items():
        try:
            provider = masked(open_provider(name, settings, config.name), masker)
            hosts = UntrustedHosts(access)
            if provider.traits.is_untrusted:
                reason = hosts.objection(provider, has_secrets=False)
            else:
                reason = access.why_unreachable(provider)
            if reason:
                cause, _, fix = reason.partition("; ")
                yield _failed(f"{name} bucket access", f"{name} is left out: {cause}", fix)
            elif hosts.is_scoped(provider):
                yield _sessions(hosts, name)
            elif name in access.worker_options:
                yield _worker_credentials(access, name)
            yield from provider.checks()
        except ProviderError as error:
            yield _failed(name, str(error), f"Correct providers.{name} in the configuration.")
    try:
        yield from check_targets(open_targets(config.alerts))
    except ValueError as error:
        yield _failed("alerts", str(error), "Correct `alerts` in the configuration.")


def _failed(name: str, detail: str, fix: str) -> Check:
    return Check(name=name, ok=False, detail=detail, fix=fix)


def _redis(config: Config) -> Iterator[Check]:
    try:
        if config.redis is None:
            yield Check(name="redis", ok=True, detail=f"a private {server_program()}")
            return
        with connector(config.redis.get_secret_value())() as client:
            info: Any = client.info()
            client.eval("return 1", 0)
    except StartupError as error:
        yield _failed("redis", *str(error).split("; ", 1))
        return
    except (RedisError, ValueError, TypeError) as error:
        yield _failed("redis", str(error), "Start it, or correct `redis` in the configuration.")
        return
    version = str(info["redis_version"])
    if int(version.partition(".")[0]) < 7 or info.get("cluster_enabled"):
        yield _failed("redis", f"version {version}", "Use Redis 7+ or Valkey, without clustering.")
    elif info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
        yield _failed("redis", "it drops keys when full", "Set maxmemory-policy to noeviction.")
    else:
        yield Check(name="redis", ok=True, detail=f"version {version} answers")


def _sessions(hosts: UntrustedHosts, provider: str) -> Check:
    def probe() -> str:
        hosts.sessions.prove()
        return "a machine's credentials reach its own job, and are refused another's"

    fix = "Check `untrusted_hosts`, and that the daemon's identity may assume its role."
    return run_check(f"{provider} bucket access", probe, fix, nullcontext())


def _worker_credentials(access: BucketAccess, provider: str) -> Check:
    """A machine with wrong ones cannot even report that it has failed."""
    name, setting = f"{provider} bucket access", f"worker_bucket_options.{provider}"
    plain, secret = access.for_workers(provider)
    key = f"{protocol.job_prefix('doctor')}{uuid.uuid4().hex}"
    try:
        bucket = Bucket(access.url, plain | secret)
        bucket.put(key, b"")
        bucket.list(protocol.INBOX)
        bucket.delete([key])
    except BucketError as error:
        return _failed(name, str(error), f"Give {setting} the rights of the worker identity.")
    return Check(name=name, ok=True, detail=f"{setting} may write, list and delete")


def _bucket(access: BucketAccess, name: str) -> Iterator[Check]:
    key = f"doctor/{uuid.uuid4().hex}"
    trying = "write"
    try:
        bucket = deployment.open_bucket(access)
        bucket.put(key, b"first")
        yield Check(name="bucket write", ok=True, detail=access.url)
        trying = "list"
        if key in [entry.key for entry in bucket.list("doctor/")]:
            yield Check(name="bucket list", ok=True, detail="a new object is listed at once")
        else:
            yield _failed("bucket list", "a new object is missing", "Use a consistent store.")
        trying = "create-only"
        if bucket.create(key, b"second") or bucket.get(key, 100) != b"first":
            fix = "Use a store that honours If-None-Match; without it a job can run twice."
            yield _failed("bucket create-only", "an object was overwritten", fix)
        else:
            yield Check(name="bucket create-only", ok=True, detail="a taken key is refused")
        trying = "delete"
        bucket.delete([key])
        trying = "read"
        deployment.check_owner(bucket, name)
    except (BucketError, BadRecord) as error:
        fix = (
            "Check `bucket` and `bucket_options`, and that this identity may read, write and list."
        )
        yield _failed(f"bucket {trying}", str(error), fix)
    except StartupError as error:
        yield _failed("bucket owner", *str(error).split("; ", 1))
