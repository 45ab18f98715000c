"""The exact request for a machine. A dry run shows what this builds, and a launch sends it."""

import hashlib
import shlex
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from providers import base
from supervisor.core.machines.pools import PoolOffer
from supervisor.core.spec import Market
from supervisor.core.state import Instance
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.fleet.catalog import pool_of
from supervisor.daemon.fleet.untrusted import UntrustedHosts, stored_task
from supervisor.daemon.state.records import Profile
from workers.storage import boot, protocol, sealing, tickets
from workers.storage.bucket import Bucket

# The index's URL may hold a password, so like the job's key it is filled in only when sent.
INDEX_PLACEHOLDER = "@PACKAGE_INDEX@"
CREDENTIALS_PLACEHOLDER = "@BUCKET_CREDENTIALS@"  # likewise, for those that expire


class StoredLaunch(protocol.Record, frozen=True, kw_only=True):
    request: base.Request


def launches_prefix(job: str) -> str:
    return f"{protocol.job_prefix(job)}launches/"


def key_check(job_key: str) -> str:
    return hashlib.sha256(f"check/{job_key}".encode()).hexdigest()[:16]


def order_of(
    job: str, instance: str, offer: PoolOffer, market: Market, profile: Profile
) -> base.Order:
    """Without its boot script, which depends on the network that the order gets."""
    return base.Order(
        instance=instance,
        job=job,
        pool=pool_of(offer),
        market=market,
        boot_script="",
        price=offer.price(market),
        disk_gb=profile.disk_gb,
        image_id=profile.image_id,
        container_image=profile.container_image,
        gang=profile.max_nodes > 1,
        reservation=profile.needs.reservation,
    )


def start_of(traits: base.Traits, guest: base.Guest) -> dict[str, Any]:
    """The fields of `Boot` that say how the agent is started."""
    return {
        "starts_as_command": traits.starts_as_command,
        "in_image": traits.runs_image,
        "shares_host": traits.starts_as_command and (guest.shares_host or not traits.runs_image),
        "may_have_twin": not traits.has_launch_tokens,
    }


@dataclass(frozen=True)
class RequestBuilder:
    access: BucketAccess
    bundle_sha256: str
    secrets_key: str = field(repr=False)
    package_index: str | None = field(default=None, repr=False)

    def job_key(self, job: str) -> str:
        return sealing.derive_job_key(self.secrets_key, job)

    def machine_key(self, job: str, instance: str) -> str:
        return sealing.machine_key(self.job_key(job), instance)

    def key_for(self, provider: base.Provider, job: str, instance: str) -> str:
        """The key that the machine is given."""
        is_untrusted = provider.traits.is_untrusted
        return self.machine_key(job, instance) if is_untrusted else self.job_key(job)

    @cached_property
    def untrusted_hosts(self) -> UntrustedHosts:
        return UntrustedHosts(self.access)

    @cached_property
    def _public_keys(self) -> tuple[str, str]:
        secret = self.secrets_key
        return tickets.gateway_key(secret).public, tickets.ticket_key(secret).public

    def plan(
        self,
        provider: base.Provider,
        job: str,
        instance: str,
        offer: PoolOffer,
        market: Market,
        profile: Profile,
        version: int = 1,
        run_s: float | None = None,
    ) -> base.Request:
        if profile.key_check not in (None, key_check(self.job_key(job))):
            raise base.Misconfigured(
                "this daemon's secrets_key is not the one that the job was submitted under"
            )
        is_untrusted, hosts = provider.traits.is_untrusted, self.untrusted_hosts
        if is_untrusted and (objection := hosts.objection(provider, profile.key_check is not None)):
            raise base.Misconfigured(objection)
        order = order_of(job, instance, offer, market, profile)
        network = provider.gang_network(order) if order.gang else base.GangNetwork()
        guest = provider.guest(order.pool, instance)
        plain, secret = self.access.for_workers(offer.provider)
        if offer.provider == self.access.cloud and not secret:
            plain |= guest.bucket_options
        sealed = sealing.seal(secret, self.key_for(provider, job, instance)) if secret else None
        is_scoped = hosts.is_scoped(provider)
        boot_data = protocol.Boot(
            job=job,
            instance=instance,
            version=version,
            bucket_url=self.access.url,
            bucket_options=plain,
            sealed_bucket_options=CREDENTIALS_PLACEHOLDER if is_scoped else sealed,
            credentials_expire=is_scoped,
            is_untrusted=is_untrusted,
            cloud=guest.cloud,
            metadata_url=guest.metadata_url,
            cloud_settings=guest.settings,
            network_variables=network.variables,
            network_paths=network.paths,
            gpus=offer.gpus,
            accelerator=offer.accelerator,
            disk_gb=profile.disk_gb,
            gateway_key=self._public_keys[0],
            ticket_key=self._public_keys[1],
            notice_s=offer.notice_s if provider.traits.starts_as_command else 0,
            **start_of(provider.traits, guest),
        )
        index = INDEX_PLACEHOLDER if self._index_for(provider) else None
        script = boot.boot_script(
            boot_data, self.bundle_sha256, base.KEY_PLACEHOLDER, index, guest.scratch
        )
        return provider.plan(replace(order, boot_script=script, run_s=run_s))

    def filled_in(
        self,
        provider: base.Provider,
        request: base.Request,
        bucket: Bucket,
        job: str,
        instance: Instance,
    ) -> base.Request:
        """With all but the key, which the provider fills in. Raises ProviderError, BucketError."""
        if self.untrusted_hosts.is_scoped(provider):
            task = stored_task(bucket, job, instance.version)
            first = self.untrusted_hosts.renewal(provider, task, instance.id, self.job_key(job))
            request = _replaced(request, CREDENTIALS_PLACEHOLDER, first.sealed_credentials or "")
        return _replaced(request, INDEX_PLACEHOLDER, shlex.quote(self._index_for(provider) or ""))

    def _index_for(self, provider: base.Provider) -> str | None:
        is_untrusted = provider.traits.is_untrusted
        return self.untrusted_hosts.package_index if is_untrusted else self.package_index


def _replaced(request: base.Request, old: str, new: str) -> base.Request:
    def within(part: Any) -> Any:
        if isinstance(part, dict):
            return _replaced(part, old, new)
        if isinstance(part, list):
            return [within(value) for value in part]
        return part.replace(old, new) if isinstance(part, str) else part

    return {name: within(value) for name, value in request.items()}
