"""What the agent knows of the server that it runs as a service's replica.

The probe's thread, the attempt and the thread that listens to the gateways all write here.
"""

import errno
import http.client
import random
import socket
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from workers.agent.reporting import Reporter
from workers.storage.protocol import Serving
from workers.storage.replicas import Load, State, Status
from workers.storage.tunnels import LOOPBACK

# Below those that the kernel gives to outgoing connections, one of which could take it meanwhile.
PORTS = range(20_000, 29_000)
PROBE_EVERY_S, PROBE_AGAIN_S = 2, 0.5  # after one that passed, and one that failed
PROBE_LIMIT_S = 5
FAILURES_TO_UNREADY = 3
MEAN_OVER_S = 10


class Replica:
    def __init__(self, serving: Serving, reporter: Reporter, ring: Callable[[], None]) -> None:
        self.on_status: Callable[[], None] = lambda: None
        self.status: Status | None = None  # until the first attempt
        self.port = 0
        self._claimed = socket.socket(type=socket.SOCK_DGRAM)
        self._serving = serving
        self._reporter = reporter
        self._ring = ring
        self._lock = threading.RLock()
        self._loads: tuple[Load, ...] = ()  # the newest from each gateway that is connected
        self._in_flight = deque[tuple[float, float]]()  # when, and how many
        self._passes = self._has_served = self._is_noticed = self._is_draining = False
        self._problem = ""
        self._well_at = 0.0  # when it started, or was last serving
        reporter.follow_requests(self._mean_in_flight)

    def choose_port(self) -> int:
        """Anew for each attempt, since not every server can take a port that was just in use."""
        if port := self._serving.port:
            # Another server there would pass this one's probe, and get its requests.
            if _is_listened_on(port) or not self._claim(port):
                remedy = "remove service.port, and listen on $SPOT_PORT"
                raise OSError(errno.EADDRINUSE, f"port {port} is in use on this host; {remedy}")
            return port
        for port in random.sample(PORTS, 100):
            with socket.socket() as trial, suppress(OSError):
                trial.bind((LOOPBACK, port))
                if self._claim(port):
                    return port
        raise OSError(f"no port from {PORTS.start} to {PORTS.stop - 1} is free for SPOT_PORT")

    def _claim(self, port: int) -> bool:
        """A server may load for minutes before it listens. So that no other replica on the host
        takes its port meanwhile, each holds the UDP port of the same number."""
        self._claimed.close()
        self._claimed = socket.socket(type=socket.SOCK_DGRAM)
        try:
            self._claimed.bind((LOOPBACK, port))
        except PermissionError:
            pass  # under 1024, which the server may be allowed and the agent not
        except OSError:
            return False
        self.port = port
        return True

    @contextmanager
    def probing(self) -> Iterator[None]:
        """For as long as the server should take requests."""
        is_over = threading.Event()
        with self._lock:
            self._passes = self._has_served = self._is_draining = False
            self._problem, self._well_at = "no answer yet", time.monotonic()
            self._publish()
        threading.Thread(target=self._probe, args=[is_over], name="probe", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                is_over.set()
                self._passes = False
                self._publish()

    def hear_notice(self) -> None:
        with self._lock:
            self._is_noticed = True
            self._publish()

    def drain(self) -> None:
        with self._lock:
            self._is_draining = True
            self._publish()

    def hear_loads(self, loads: tuple[Load, ...]) -> None:
        with self._lock:
            self._loads, now = loads, time.monotonic()
            self._in_flight.append((now, sum(load.mean_requests for load in loads)))
            while self._in_flight[0][0] < now - MEAN_OVER_S:
                self._in_flight.popleft()
            self._publish()
        if self._is_draining:
            self._ring()

    def is_drained(self) -> bool:
        return all(load.heard.state == "draining" and not load.requests for load in self._loads)

    def requests(self) -> int:
        return sum(load.requests for load in self._loads)

    def failure(self) -> str | None:
        """Why it should be given up on, if it should."""
        serving, waited_s = self._serving, time.monotonic() - self._well_at
        probe = f"GET {serving.ready} on SPOT_PORT ({self.port}): {self._problem}"
        if self._reporter.report.serving_at is not None:
            return None
        if self._has_served:
            if waited_s > serving.unhealthy_after_s:
                return f"the server was unhealthy for {serving.unhealthy_after_s:g} s; {probe}"
        elif waited_s > serving.ready_within_s:
            if self._passes:
                return "the server is ready, but no gateway answers; check `gateway.address`"
            return f"the server was not ready within {serving.ready_within_s:g} s; {probe}"
        return None

    def _mean_in_flight(self) -> float | None:
        """A copy, and no lock: the reporter calls this, and is itself called under the lock."""
        counts = [count for _, count in self._in_flight.copy()]
        return round(statistics.fmean(counts), 3) if counts and self._loads else None

    def _state(self) -> State:
        if self._is_draining:
            return "draining"
        if not self._passes:
            return "unready"
        return "noticed" if self._is_noticed else "ready"

    def _publish(self) -> None:
        if not self.port:
            return
        status = Status(state=self._state(), port=self.port)
        if status != self.status:
            self.status = status
            self.on_status()
        # The daemon stops an old replica on this word, so requests must be able to get here by
        # then. Later, a gateway's restart is no reason to replace a replica.
        is_known = self._loads and all(load.heard == status for load in self._loads)
        serves = status.state in ("ready", "noticed") and bool(self._has_served or is_known)
        if serves != (self._reporter.report.serving_at is not None):
            self._has_served, self._well_at = True, time.monotonic()
            self._reporter.update(serving_at=time.time() if serves else None)

    def _probe(self, is_over: threading.Event) -> None:
        failures, port = 0, self.port
        while not is_over.is_set():
            problem = _ask(port, self._serving.ready)
            failures = failures + 1 if problem else 0
            with self._lock:
                if is_over.is_set():
                    return
                self._problem = problem or self._problem
                self._passes = not problem or (self._passes and failures < FAILURES_TO_UNREADY)
                self._publish()
            is_over.wait(PROBE_AGAIN_S if problem else PROBE_EVERY_S)


def _is_listened_on(port: int) -> bool:
    with suppress(OSError), socket.create_connection((LOOPBACK, port), PROBE_LIMIT_S):
        return True
    return False


def _ask(port: int, path: str) -> str | None:
    """What is wrong, if anything."""
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=PROBE_LIMIT_S)
    try:
        connection.request("GET", path, headers={"Connection": "close"})
        with connection.getresponse() as reply:
            reply.read(64 * 1024)  # or the server would log a broken pipe
            return None if 200 <= reply.status < 300 else f"status {reply.status}"
    except TimeoutError:
        return f"no answer in {PROBE_LIMIT_S} s"
    except (OSError, ValueError, http.client.HTTPException) as error:
        return getattr(error, "strerror", None) or repr(error)
    finally:
        connection.close()
