"""The gateway's own metrics. Only a service that exists gets a label, so callers cannot add any."""

from collections import Counter as Tally
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from supervisor.gateway.directory import Directory
from workers.storage.replicas import State

FIRST_BYTE_BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "spot_gateway_requests",
            "Requests that have ended, by how",
            ["service", "outcome"],
            registry=registry,
        )
        self._retries = Counter(
            "spot_gateway_retries",
            "Requests that were sent again, or continued, because a replica failed",
            ["service", "kind"],
            registry=registry,
        )
        self._first_byte = Histogram(
            "spot_gateway_first_byte_seconds",
            "From a request's arrival to the first byte of a replica's reply",
            ["service"],
            buckets=FIRST_BYTE_BUCKETS_S,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_request(self, service: str, outcome: str) -> None:
        self._requests.labels(service, outcome).inc()

    def count_retry(self, service: str, *, is_continuation: bool) -> None:
        self._retries.labels(service, "continued" if is_continuation else "resent").inc()

    def time_first_byte(self, service: str, duration_s: float) -> None:
        self._first_byte.labels(service).observe(duration_s)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        replicas = GaugeMetricFamily(
            "spot_gateway_replicas", "Replicas with a tunnel here", labels=["service", "state"]
        )
        in_flight = GaugeMetricFamily(
            "spot_gateway_requests_in_flight", "Requests at a replica", labels=["service"]
        )
        waiting = GaugeMetricFamily(
            "spot_gateway_requests_waiting", "Requests with no replica yet", labels=["service"]
        )
        for name, service in self._directory.services.items():
            states = Tally(replica.status.state for replica in service.replicas.values())
            for state in get_args(State):
                replicas.add_metric([name, state], states[state])
            in_flight.add_metric([name], sum(each.requests for each in service.replicas.values()))
            waiting.add_metric([name], service.waiting)
        yield from (replicas, in_flight, waiting)
