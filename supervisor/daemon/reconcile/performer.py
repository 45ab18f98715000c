"""Performs one effect, and says what came of it as an observation."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import structlog
from msgspec.structs import asdict, replace

from providers import base
from supervisor.core import observations as seen
from supervisor.core.effects import Effect
from supervisor.core.machines.pools import SCOPES, UNKNOWN, scope_key
from supervisor.core.state import Instance, Job
from supervisor.daemon.fleet.catalog import pool_of, sighting
from supervisor.daemon.fleet.clouds import Clouds
from supervisor.daemon.fleet.masking import AdapterError
from supervisor.daemon.fleet.pool_stats import PoolStatsStore
from supervisor.daemon.reconcile.agent_reports import last_report
from supervisor.daemon.reconcile.kept_images import kept_image
from supervisor.daemon.reconcile.launch_requests import (
    RequestBuilder,
    StoredLaunch,
    launches_prefix,
)
from supervisor.daemon.state.records import JobRecord
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError

MAX_DETAIL = 500

_REFUSALS: dict[type[Exception], dict[str, Any]] = {
    base.NoCapacity: {"cause": "capacity"},
    base.PriceTooLow: {"cause": "price"},
    base.Unsupported: {"cause": "unsupported"},
    base.QuotaExceeded: {"cause": "quota"},
    base.Throttled: {"cause": "throttled", "scope": "region"},
    base.Misconfigured: {"cause": "misconfigured"},
}

log = structlog.get_logger()


class Performer:
    def __init__(
        self,
        bucket: Bucket,
        clouds: Clouds,
        builder: RequestBuilder,
        pools: PoolStatsStore,
        clock: Callable[[], float],
    ) -> None:
        self._bucket = bucket
        self._clouds = clouds
        self._builder = builder
        self._pools = pools
        self._clock = clock

    def perform(self, record: JobRecord, effect: Effect) -> seen.Observation:
        instance = record.job.instance(effect.instance)
        if instance is None:
            return self._publish(record.job)
        if effect.kind == "launch":
            return self._launch(record, instance)
        return self._terminate(instance)

    def probe(self, record: JobRecord, probe: Instance) -> seen.Observation:
        """A launch whose request is stored afterwards, and only if it may have made a machine."""
        return self._launch(record, probe, store_first=False)

    def _publish(self, job: Job) -> seen.Observation:
        orders = job.orders
        rewind = protocol.Rewind(**asdict(orders.rewind)) if orders.rewind else None
        assignment = protocol.Assignment(
            number=orders.attempt,
            members=orders.members,
            addresses=orders.addresses,
            stop=orders.stop,
            stop_grace_s=orders.stop_grace_s,
            checkpoint_interval_s=orders.checkpoint_interval_s,
            last_try=orders.last_try,
            after_early_crash=orders.after_early_crash,
            checkpoint=orders.checkpoint,
            rewind=rewind,
        )
        control = protocol.Control(
            revision=job.orders_revision,
            attempt=assignment if orders.attempt else None,
            dismissed=orders.dismissed,
            drills=dict(orders.drills),
            run_ends={
                end.instance: protocol.RunEnd(notice_at=end.notice_at, at=end.at)
                for end in orders.run_ends
            },
            rewind=rewind,
            visits=dict(orders.visits),
            stop_by=orders.stop_by,
        )
        self._bucket.put(protocol.control_key(job.id), protocol.encode(control))
        return seen.Published(revision=job.orders_revision)

    def _launch(
        self, record: JobRecord, instance: Instance, *, store_first: bool = True
    ) -> seen.Observation:
        job, offer = record.job.id, instance.offer
        key = f"{launches_prefix(job)}{instance.id}.json"
        stored = self._bucket.get(key, protocol.MAX_RECORD_BYTES)
        replayed = stored is not None

        def objection() -> seen.LaunchRefused | None:
            return None if replayed else self._refusal_since(instance)

        try:
            if not self._clouds.get(offer.provider).traits.has_launch_tokens:
                store_first = True
                if replayed:  # the listing finds the machine, if there is one
                    raise base.OutcomeUnknown("the request is sent only once, and had no answer")
            wait = self._clouds.take_launch_turn
            if refusal := objection() or wait(offer.provider, offer.region, objection):
                return refusal
            provider = self._clouds.get(offer.provider)
            if stored is None:
                profile = record.profile
                image_id = profile.image_id or kept_image(
                    self._bucket, provider, job, pool_of(offer)
                )
                request = self._builder.plan(
                    provider,
                    job,
                    instance.id,
                    offer,
                    instance.market,
                    replace(profile, image_id=image_id),
                    instance.version,
                    instance.run_s,
                )
                stored = protocol.encode(StoredLaunch(request=request))
                if store_first and not self._bucket.create(key, stored):
                    raise base.OutcomeUnknown("another daemon is sending this launch")
            request = protocol.decode(stored, StoredLaunch).request
            request = self._builder.filled_in(provider, request, self._bucket, job, instance)
            job_key = self._builder.key_for(provider, job, instance.id)
            sent_at = self._clock()
            machine = provider.launch(pool_of(offer), request, job_key)
            result: seen.Observation = sighting(machine, offer, sent_at)
        except BucketError:
            raise
        except Exception as error:
            result = self._launch_failure(instance, error, replayed)
        if stored and not (store_first or replayed or isinstance(result, seen.LaunchRefused)):
            # The result matters more: a request that is planned again has the same token.
            with suppress(BucketError):
                self._bucket.create(key, stored)
        return result

    def _refusal_since(self, instance: Instance) -> seen.LaunchRefused | None:
        """Jobs that chose a pool together need not each be told that it is empty."""
        pool_stats = self._pools.pool_stats()
        for scope in SCOPES:
            stats = pool_stats.get(scope_key(instance.offer, instance.market, scope), UNKNOWN)
            fresh = stats.refusals_in_a_row and (stats.refused_at or 0) > instance.requested_at
            if fresh and stats.refusal and stats.cooldown_until > self._clock():
                return seen.LaunchRefused(
                    instance=instance.id,
                    cause=stats.refusal.cause,
                    detail=stats.refusal.detail,
                    shared=True,
                )
        return None

    def _launch_failure(
        self, instance: Instance, error: Exception, replayed: bool
    ) -> seen.Observation:
        detail = _describe(error)[:MAX_DETAIL]
        fields = next((dict(v) for kind, v in _REFUSALS.items() if isinstance(error, kind)), None)
        if fields is None:
            return seen.CallFailed(instance=instance.id, call="launch", detail=detail)
        if isinstance(error, base.QuotaExceeded):
            fields["scope"] = error.scope
        if isinstance(error, base.Throttled):
            fields["retry_after_s"] = error.retry_after_s
        return seen.LaunchRefused(instance=instance.id, detail=detail, replayed=replayed, **fields)

    def _terminate(self, instance: Instance) -> seen.Observation:
        offer = instance.offer
        try:
            provider = self._clouds.take_turn(offer.provider, offer.region)
            gone = provider.terminate(pool_of(offer), instance.id, abrupt=instance.drill)
        except Exception as error:
            detail = _describe(error)[:MAX_DETAIL]
            return seen.CallFailed(instance=instance.id, call="terminate", detail=detail)
        if gone:
            return seen.Gone(
                instance=instance.id, last_report=last_report(self._bucket, instance.id)
            )
        return seen.Terminating(instance=instance.id)


def _describe(error: Exception) -> str:
    """An adapter's own bug is one more unknown outcome: it backs off, and in the end it pages."""
    if isinstance(error, base.ProviderError):
        return str(error)
    log.exception("unexpected error from a provider")
    return str(error) if isinstance(error, AdapterError) else f"{type(error).__name__}: {error}"
