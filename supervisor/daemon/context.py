"""The parts of a daemon, wired together. Starts no thread, so a simulation can drive it too.

Nothing below it imports it. A part takes what it needs as arguments, or names that in a protocol.
"""

import hashlib
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from providers.base import Provider
from supervisor.core.spec import Timeouts
from supervisor.daemon.batches import Mapper
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.fleet.catalog import Catalog
from supervisor.daemon.fleet.cloud_calls import THREADS_A_REGION, Calls, CloudCalls
from supervisor.daemon.fleet.clouds import Clouds
from supervisor.daemon.fleet.masking import masker_for
from supervisor.daemon.fleet.pool_stats import PoolStatsStore
from supervisor.daemon.reconcile.admitter import Admitter
from supervisor.daemon.reconcile.launch_requests import RequestBuilder
from supervisor.daemon.reconcile.performer import Performer
from supervisor.daemon.reconcile.reconciler import Reconciler
from supervisor.daemon.reconcile.service_turns import ServiceTurns
from supervisor.daemon.state.admissions import Admissions
from supervisor.daemon.state.mirror import Mirror
from supervisor.daemon.state.records import Records
from supervisor.daemon.state.service_versions import ServiceVersions
from supervisor.daemon.state.store import Store
from supervisor.daemon.state.submits import Submits
from supervisor.files.config import Config
from supervisor.gateway.embedded import EmbeddedGateway
from workers.storage import boot
from workers.storage.bucket import Bucket


def core_timing(config: Config) -> Timeouts:
    timing = config.timing
    limits = Timeouts()
    if timing.boot_limit:
        limit_s = timing.boot_limit.total_seconds()
        limits = Timeouts(boot_limit_s=limit_s, ready_limit_s=limit_s)
    return replace(
        limits,
        retry_max_s=timing.retry_max.total_seconds(),
        return_after_s=timing.return_after.total_seconds(),
        gang_wait_s=timing.gang_wait.total_seconds(),
        stop_grace_s=timing.stop_grace.total_seconds(),
    )


class Context:
    def __init__(
        self,
        *,
        config: Config,
        store: Store,
        bucket: Bucket,
        access: BucketAccess,
        providers: Mapping[str, Provider],
        secrets_key: str,
        clock: Callable[[], float] = time.time,
        map: Mapper = map,  # for bulk work: many small bucket calls, which a daemon makes at once
        urgent_map: Mapper = map,  # likewise, for those that an eviction may be waiting on
        cloud_map: Mapper = map,  # and for asking several regions at once
        is_behind: Callable[[], bool] = lambda: (
            False
        ),  # with the agents' reports, so bulk work gives way
        calls: Calls | None = None,  # in place of the regions' threads
    ) -> None:
        self.config = config
        self.store = store
        self.bucket = bucket
        self.access = access
        self.clock = clock
        self.map = map
        self.urgent_map = urgent_map
        self.cloud_map = cloud_map
        self.timing = core_timing(config)
        self.limits = config.limits.for_core()
        self.records = Records(bucket)
        self.admissions = Admissions(bucket, map, clock)
        self.submits = Submits(bucket)
        self.service_versions = ServiceVersions(bucket)
        self.mirror = Mirror(store)
        package_index = config.package_index.get_secret_value() if config.package_index else None
        masker = masker_for(config, access, secrets_key)
        self.clouds = Clouds(providers, config.cloud_calls_per_second, masker)
        self.cloud_calls = CloudCalls(self.clouds, max(config.workers, THREADS_A_REGION), is_behind)
        self.catalog = Catalog(self.clouds, bucket, access, clock)
        self.pools = PoolStatsStore(store, bucket, self.timing, clock)
        self.builder = RequestBuilder(
            access=access,
            bundle_sha256=hashlib.sha256(boot.bundle()).hexdigest(),
            secrets_key=secrets_key,
            package_index=package_index,
        )
        self.gateway = EmbeddedGateway(secrets_key, config.gateway)
        self.reconciler = Reconciler(
            store=store,
            bucket=bucket,
            catalog=self.catalog,
            pools=self.pools,
            performer=Performer(bucket, self.clouds, self.builder, self.pools, clock),
            calls=calls or self.cloud_calls,
            timing=self.timing,
            limits=self.limits,
            clock=clock,
        )
        self.admitter = Admitter(
            admissions=self.admissions,
            submits=self.submits,
            records=self.records,
            mirror=self.mirror,
            reconciler=self.reconciler,
            services=ServiceTurns(self),
            pools=self.pools,
            limits=self.limits,
            map=map,
            clock=clock,
        )
