"""A running daemon: its threads, its share of the leadership, and whether it is well."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import structlog
from redis import Redis, RedisError, ResponseError

from supervisor.alerts.endpoint import Endpoint
from supervisor.alerts.target import DeliveryError, Target
from supervisor.alerts.targets import open_targets
from supervisor.daemon import deployment, upgrade
from supervisor.daemon.batches import BatchThreads
from supervisor.daemon.context import Context
from supervisor.daemon.duty_loop import DutyLoop, longest_stall_s, note_progress
from supervisor.daemon.errors import StartupError
from supervisor.daemon.leader import LEADER_LEASE, Leader
from supervisor.daemon.operations import gateways
from supervisor.daemon.reconcile.backlog import LOOK_EVERY_S, Backlog
from supervisor.daemon.reconcile.queue import WorkQueue
from supervisor.daemon.sources.bucket_health import impatient
from supervisor.daemon.sources.clock_watch import ClockWatch
from supervisor.daemon.sources.prices import refresh_prices
from supervisor.daemon.state.redis_server import PrivateRedis, connector, wait_for_redis
from supervisor.daemon.state.redis_store import RedisStore
from supervisor.daemon.state.store import LEASE_S
from supervisor.daemon.state.users import SYNC_EVERY_S, Users
from supervisor.files.config import Config
from workers.storage.bucket import BucketError
from workers.storage.protocol import BadRecord

BUCKET_THREADS = 16
LOOK_UP_THREADS = 16
STUCK_S = 60
HUNG_S = 900  # far beyond the timeout of any call
DEAF_S = 60
PING_EVERY_S = 60
PROBE_EVERY_S = 10

log = structlog.get_logger()


class Daemon:
    def __init__(
        self,
        context: Context,
        store: RedisStore,
        queue: WorkQueue,
        targets: list[Target],
        users: Users,
        home: Path,
        cloud_events: bool = True,
    ) -> None:
        self.context = context
        self.targets = targets
        self.users = users
        self.stopping = threading.Event()
        self._home = home
        self._store = store
        self._queue = queue
        spool = home / "unrecorded-alerts.json"
        self._leader = Leader(context, targets, impatient(context.bucket), spool)
        self._duties = self._leader.duties(cloud_events)
        self._leads_until = 0.0
        self._ping_at = 0.0
        self._vital = [
            DutyLoop("leases", 0.5, self._renew, self.stopping),
            DutyLoop("dispatch", 0.03, queue.dispatch, self.stopping),
        ]

    def start(self) -> None:
        stopping, context = self.stopping, self.context
        clock_watch = ClockWatch(context.store, context.mirror, context.pools, context.clock)
        threads: list[threading.Thread] = [
            *self._vital,
            DutyLoop("bucket probe", PROBE_EVERY_S, self._leader.probe_bucket, stopping),
            DutyLoop("prices", 5, lambda: refresh_prices(self.context), stopping),
            DutyLoop("clock", clock_watch.interval_s, clock_watch.tick, stopping),
            DutyLoop("users", SYNC_EVERY_S, self.users.tick, stopping),
            DutyLoop("watchdog", 1, self._feed_watchdog, stopping),
            DutyLoop("dead man's ping", 1, self._ping, stopping),
            *(DutyLoop(*duty, stopping, self.leads) for duty in self._duties),
        ]
        threads += [
            threading.Thread(target=self._queue.work, args=[stopping], daemon=True, name="worker")
            for _ in range(self.context.config.workers)
        ]
        for thread in threads:
            thread.start()

    def open_gateway(self) -> None:
        """Raises StartupError."""
        context, home = self.context, self._home
        token = deployment.api_token(context.config, home)
        sources = gateways.sources_in_daemon(context, self.users, token)
        try:
            context.gateway.open(sources, home / gateways.PORT_FILE)
        except OSError as error:
            raise StartupError(
                f"the gateway cannot listen: {error}; set `gateway.listen`, or if "
                "`supervisorctl gateway` runs here, `gateway.separate: true`"
            ) from error
        invite = gateways.Invitations(context).tick
        DutyLoop("invitations", gateways.INVITE_EVERY_S, invite, self.stopping, self.leads).start()

    def stop(self) -> None:
        """Nothing is waited for: whatever is under way survives a crash, and so survives this."""
        self.stopping.set()
        with suppress(RedisError):
            self._store.wake(self.context.cloud_calls.drop_waiting(), self.context.clock())
            for lease in self._store.renew_leases():
                self._store.release(lease)

    def drain(self) -> None:
        """Starts nothing more, and waits for what is under way, so that it writes no more."""
        self.stopping.set()
        give_up_at = time.monotonic() + STUCK_S
        while True:
            time.sleep(0.1)  # in which a worker takes what was already queued
            if not longest_stall_s() or time.monotonic() > give_up_at:
                return

    def leads(self) -> bool:
        return time.monotonic() < self._leads_until

    def is_alive(self) -> bool:
        """False when a restart would help. It would not help an outage of Redis or the bucket."""
        healthy_since = self._leader.health.healthy_since
        healthy_s = 0 if healthy_since is None else self.context.clock() - healthy_since
        if min(longest_stall_s(), healthy_s) > HUNG_S:
            return False
        return all(time.monotonic() - loop.turned_at < STUCK_S for loop in self._vital)

    def has_bucket(self) -> bool:
        return self._leader.health.healthy_since is not None

    def problems(self) -> list[str]:
        """Why an eviction might not be acted on right now."""
        found = [] if self.is_alive() else ["a thread of the daemon is stuck"]
        if not self.has_bucket():
            found.append("the bucket cannot be read and written")
        try:
            self._store.probe()
            if self._store.epoch() is None:
                found.append("Redis is being rebuilt from the bucket")
            elif self.context.clock() - self._store.open("").heard_until > DEAF_S:
                found.append("no daemon has read the agents' reports lately")
            elif time.monotonic() - self._queue.had_room_at > STUCK_S:
                found.append("no worker has taken a job off the queue lately")
        except ResponseError:
            found.append("Redis refuses writes: it is full, read-only or cannot save")
        except RedisError:
            found.append("Redis does not answer")
        return found

    def _renew(self) -> None:
        began = time.monotonic()
        if LEADER_LEASE not in self._store.renew_leases():
            self._leads_until = 0
            self._leader.step_down()
            if not self._store.acquire(LEADER_LEASE):
                return
            log.info("this daemon now leads")
        self._leads_until = began + LEASE_S

    def _feed_watchdog(self) -> None:
        if self.is_alive():
            notify_systemd("WATCHDOG=1")

    def _ping(self) -> None:
        url = self.context.config.dead_mans_url
        if url and time.monotonic() >= self._ping_at and not self.problems():
            self._ping_at = time.monotonic() + PING_EVERY_S
            try:
                Endpoint(url.get_secret_value()).request("GET")
            except DeliveryError as error:
                log.warning("the dead man's ping failed", error=str(error))


def notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, suppress(OSError):
            channel.settimeout(1)
            channel.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


@contextmanager
def running_daemon(config: Config, home: Path, cloud_events: bool = True) -> Iterator[Daemon]:
    """Raises StartupError."""
    deployment.prepare_home(home)
    with ExitStack() as cleanup:
        lock = cleanup.enter_context((home / "daemon.lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(
                f"a daemon is already running in {home}; a second needs a SPOT_HOME of its own"
            ) from None
        access = deployment.bucket_access(config, home)
        try:
            targets = open_targets(config.alerts)
        except ValueError as error:
            raise StartupError(f"alerts: {error}") from error
        connect, private = _reach_redis(config, home, cleanup)
        try:
            bucket = deployment.open_bucket(access)
            identity = deployment.claim_bucket(bucket, config.name)
            prefix = identity.redis_prefix
            store = RedisStore(connect(), prefix)
            backlog = Backlog(store, time.time)
            batches = partial(BatchThreads, on_progress=note_progress)
            context = Context(
                config=config,
                store=store,
                bucket=bucket,
                access=access,
                providers=deployment.open_providers(config),
                secrets_key=deployment.secrets_key(config, home),
                map=batches("bulk", BUCKET_THREADS, backlog.exists),
                is_behind=backlog.exists,
                urgent_map=batches("urgent", BUCKET_THREADS),
                cloud_map=batches("look-up", LOOK_UP_THREADS),
            )
            upgrade.take_over(bucket, connect(), identity)
            deployment.store_agent(bucket, context.builder.bundle_sha256)
        except (BucketError, BadRecord) as error:
            raise StartupError(
                f"the bucket is unusable: {error}; check `bucket`, or run `supervisorctl doctor`"
            ) from error

        queue = WorkQueue(
            f"{prefix}work",
            connect=connect,
            store=store,
            reconcile=context.reconciler.reconcile,
            workers=config.workers,
            clock=context.clock,
        )
        users = Users(
            bucket=impatient(bucket),
            redis=connect(),
            redis_prefix=prefix,
            epoch=store.epoch,
            home=home,
            secrets_key=context.builder.secrets_key,
            deployment=config.name,
        )
        daemon = Daemon(context, store, queue, targets, users, home, cloud_events)
        daemon.start()
        DutyLoop("backlog", LOOK_EVERY_S, backlog.look, daemon.stopping).start()
        if private:
            DutyLoop("private Redis", 1, private.keep_running, daemon.stopping).start()
        cleanup.callback(daemon.stop)
        yield daemon


def _reach_redis(
    config: Config, home: Path, cleanup: ExitStack
) -> tuple[Callable[[], Redis], PrivateRedis | None]:
    if config.redis is None:
        private = PrivateRedis(home / "redis")
        cleanup.callback(private.stop)
        private.start()
        return private.connect, private
    try:
        connect = connector(config.redis.get_secret_value())
        with connect() as client:
            wait_for_redis(client, 3)
    except (RedisError, ValueError, TypeError) as error:
        raise StartupError(
            f"cannot reach Redis: {error} Start it, correct `redis` in the configuration, or "
            "remove that line to have a private one"
        ) from error
    return connect, None
