"""Prometheus metrics. No label holds a job's id or name, so their number does not follow the fleet.

Every daemon reports its own health. Only the leader reports the fleet, which all of them share,
so that a sum over daemons counts nothing twice.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, get_args

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from redis import RedisError

from supervisor.alerts.records import Alert, read_alerts
from supervisor.api.job_index import JobIndex
from supervisor.api.views import STATES, hourly_cost
from supervisor.core import work
from supervisor.core.admission.members import is_ready, status_of
from supervisor.core.conditions import SEVERITY
from supervisor.core.jobs.cost import total
from supervisor.core.machines import drought
from supervisor.core.spec import Market
from supervisor.daemon import duty_loop
from supervisor.daemon.service import Daemon
from supervisor.daemon.state.mirror import Rebuilding
from workers.storage.bucket import BucketError
from workers.storage.protocol import BadRecord

PATIENCE_S = 4  # well inside Prometheus's default scrape timeout of 10 s
MAX_POOLS = 200
USES = ("waiting", "booting", "restoring", "useful", "lost", "checkpointing")

Labelled = Mapping[Any, float]  # by a tuple of label values

router = APIRouter(tags=["health"])


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(request: Request) -> Response:
    """In Prometheus's text format. Answers while Redis or the bucket is down."""
    text = generate_latest(request.app.state.metrics)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


def registry(daemon: Daemon, index: JobIndex) -> CollectorRegistry:
    collectors = CollectorRegistry()
    collectors.register(_Metrics(daemon, index))
    ProcessCollector(registry=collectors)
    return collectors


class _Reading:
    """Reads in a thread, one at a time: a store that hangs must not take the scrape with it."""

    def __init__(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._read = read
        self._thread = ThreadPoolExecutor(1, "metrics")
        self._lock = threading.Lock()
        self._pending: Future[list[Metric]] | None = None

    def start(self) -> Future[list[Metric]]:
        with self._lock:
            if self._pending is None or self._pending.done():
                self._pending = self._thread.submit(self._as_far_as_it_goes)
            return self._pending

    def _as_far_as_it_goes(self) -> list[Metric]:
        found: list[Metric] = []
        with suppress(RedisError, Rebuilding, BucketError, BadRecord):
            found.extend(self._read())
        return found


class _Metrics(Collector):
    def __init__(self, daemon: Daemon, index: JobIndex) -> None:
        self._daemon = daemon
        self._context = daemon.context
        self._index = index
        self._health = _Reading(self._read_health)
        self._shared = [_Reading(self._read_fleet), _Reading(self._read_alerts)]

    def collect(self) -> Iterator[Metric]:
        daemon = self._daemon
        leads = daemon.leads()
        readings = [r.start() for r in (self._health, *(self._shared if leads else ()))]
        wait(readings, PATIENCE_S)
        health, *shared = (reading.result() if reading.done() else [] for reading in readings)
        yield from health or self._health_metrics(redis_up=False, ready=False)
        yield self._gauge("daemon_leader", "Whether this daemon leads.", leads)
        yield self._gauge(
            "daemon_bucket_up", "Whether it can read and write the bucket.", daemon.has_bucket()
        )
        failures = {(duty,): count for duty, count in duty_loop.failures.copy().items()}
        yield self._counter("daemon_failures", "Turns of a duty that failed.", failures, "duty")
        for metrics in shared:
            yield from metrics

    def _read_health(self) -> Iterator[Metric]:
        self._context.store.epoch()  # raises if Redis is down
        yield from self._health_metrics(redis_up=True, ready=not self._daemon.problems())

    def _health_metrics(self, *, redis_up: bool, ready: bool) -> Iterator[Metric]:
        yield self._gauge("daemon_redis_up", "Whether Redis answers this daemon.", redis_up)
        yield self._gauge("daemon_ready", "Whether an eviction would be acted on now.", ready)

    def _read_fleet(self) -> Iterator[Metric]:
        now = self._context.clock()
        records = self._index.newest_first()
        jobs = [record.job for record in records]
        states = Counter(job.state for job in jobs if not job.removed)
        yield self._gauge("jobs", "Jobs, by state.", {(s,): states[s] for s in STATES}, "state")
        holders = [job for job in jobs if job.instances]
        live = Counter(i.market for job in holders for i in job.instances if i.launched_at)
        by_market = {(name,): live[name] for name in get_args(Market)}
        yield self._gauge("machines", "Machines not yet confirmed gone.", by_market, "market")
        hourly = hourly_cost(holders)
        yield self._gauge("hourly_cost_dollars", "What the present machines cost an hour.", hourly)

        # Gauges, because they can fall: a bill may be waived, and useful work may yet be lost.
        report = total([self._index.cost(jobs, now), self._index.retired_cost(records)])
        yield self._gauge("cost_dollars", "Spent on machines, by all jobs ever.", report.cost)
        yield self._gauge(
            "on_demand_cost_dollars", "The same useful work on-demand.", report.on_demand_cost
        )
        uses = {(use,): getattr(report, f"{use}_s") for use in USES}
        yield self._gauge("job_time_seconds", "Where all jobs' time has gone.", uses, "use")

        active = [job for job in jobs if job.outcome is None]
        waits = (now - since for job in active if not job.replica and (since := drought.since(job)))
        yield self._gauge(
            "longest_wait_seconds", "The longest present wait for capacity.", max(waits, default=0)
        )
        unsaved_s = max((work.unsaved_s(job, now) for job in active if not job.replica), default=0)
        yield self._gauge(
            "most_unsaved_work_seconds", "The most that one job has not checkpointed.", unsaved_s
        )
        late = sum((work.slack_s(job, now) or 0) < 0 for job in active)
        yield self._gauge("jobs_late", "Jobs with more work left than time to the deadline.", late)
        yield from self._read_services(now)
        yield from self._read_pools()

    def _read_services(self, now: float) -> Iterator[Metric]:
        groups = ([member.job for member in each] for each in self._index.groups().values())
        services = [
            (status, [job for job in jobs if is_ready(job)])
            for jobs in groups
            if jobs[0].replica and (status := status_of(j for j in jobs if j.outcome is None))
        ]
        yield self._gauge("services", "Services that have not ended.", len(services))
        wanted = sum(status.wanted for status, _ in services)
        yield self._gauge("service_replicas_wanted", "Replicas that they want ready.", wanted)
        ready = Counter(job.spec.market for _, jobs in services for job in jobs)
        by_market = {(market,): ready[market] for market in ("spot", "on-demand")}
        yield self._gauge("service_replicas_ready", "Those that are ready.", by_market, "market")
        missing = sum(max(status.wanted - len(jobs), 0) for status, jobs in services)
        yield self._gauge(
            "service_replicas_missing", "What they lack; no spare offsets another's lack.", missing
        )
        short_s = (now - status.short_since for status, _ in services if status.short_since)
        yield self._gauge(
            "service_longest_shortage_seconds",
            "The longest that one has now had too few ready.",
            max(short_s, default=0),
        )
        updating = sum(status.next_version is not None for status, _ in services)
        yield self._gauge("services_updating", "Services in a rolling update.", updating)

    def _read_pools(self) -> Iterator[Metric]:
        pool_stats = self._context.pools.pool_stats()
        keys = [key for key in pool_stats if key.count("/") == 2]  # the rest are wider scopes
        busiest = sorted(keys, key=lambda key: (-pool_stats[key].launches, key))[:MAX_POOLS]
        for name, field, text in (
            ("launches", "launches", "Machines launched."),
            ("refusals", "refusals", "Launches refused."),
            ("evictions", "evictions", "Machines taken back, drills aside."),
            ("lived_seconds", "lived_s", "The lifetimes of the machines that have ended."),
        ):
            values = {tuple(key.rsplit(" ", 1)): getattr(pool_stats[key], field) for key in busiest}
            yield self._counter(f"pool_{name}", text, values, "pool", "market")

    def _read_alerts(self) -> Iterator[Metric]:
        alerts = [a for a in read_alerts(self._context.bucket) if a.resolved_at is None]
        kinds = Counter(alert.kind for alert in alerts)
        by_kind = {(kind, level): kinds[kind] for kind, level in SEVERITY.items()}
        yield self._gauge("alerts_open", "Open alerts.", by_kind, "kind", "severity")
        stuck = {
            (target.name,): sum(_undelivered(alert, target.name) for alert in alerts)
            for target in self._daemon.targets
        }
        yield self._gauge(
            "alerts_undelivered", "Open alerts that a target has not taken.", stuck, "target"
        )

    def _gauge(self, name: str, text: str, values: float | Labelled, *labels: str) -> Metric:
        return self._family(GaugeMetricFamily, name, text, values, labels)

    def _counter(self, name: str, text: str, values: Labelled, *labels: str) -> Metric:
        return self._family(CounterMetricFamily, name, text, values, labels)

    def _family(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        text: str,
        values: float | Labelled,
        labels: tuple[str, ...],
    ) -> Metric:
        family = kind(f"spot_{name}", text, labels=["deployment", *labels])
        for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            family.add_metric([self._context.config.name, *key], float(value))
        return family


def _undelivered(alert: Alert, target: str) -> bool:
    delivery = alert.deliveries.get(target)
    return delivery is not None and delivery.firing != "sent"
