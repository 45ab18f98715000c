"""What a service's endpoint costs, beside a direct connection and nginx, in one run.

    python -m benchmarks.endpoint [--streams 300] [--rate 30] [--seconds 15] [--requests 300]

Real agents run a server that streams made-up completions, as two replicas of a plain service and
two of one with `api: openai`. The gateway is `supervisorctl gateway`. nginx has one worker and
reaches the servers directly, with no tunnel, encryption or token. All of it is on loopback.
"""

import argparse
import asyncio
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout, suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import psutil

from supervisor.serving import allow_open_files
from tests.support.serving import SERVICE, TOKEN, Replicas
from tests.support.visitors import SECRETS_KEY
from tests.support.waiting import free_port, wait_for

OPENAI_SERVICE = "s2"
USUAL_TIMING = {"heartbeat_s": 10, "running_poll_s": 2}
NGINX_CONFIG = """
daemon off; worker_processes 1; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 8192; }}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream replicas {{ least_conn; {servers} }}
  server {{
    listen 127.0.0.1:{port} backlog=2048;
    location / {{ proxy_pass http://replicas; proxy_http_version 1.1; proxy_buffering off; }}
  }}
}}
"""


class Route(NamedTuple):
    name: str
    ports: list[int]
    prefix: str = ""
    proxy: psutil.Process | None = None
    tunnel_ends: tuple[psutil.Process, ...] = ()


class Stream(asyncio.Protocol):
    """As light as a client can be, because it shares the machine with what it measures."""

    def __init__(self, request: bytes) -> None:
        self.arrivals: list[float] = []
        self.ended = asyncio.get_running_loop().create_future()
        self._request = request
        self._unread = b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        whole, _, self._unread = (self._unread + data).rpartition(b"\n\n")
        self.arrivals += [time.perf_counter()] * whole.count(b'"text":')

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set_result(None)


def request(route: Route, chunks: int, rate: float) -> bytes:
    body = json.dumps({"prompt": "0", "stream": True, "max_tokens": chunks, "rate": rate})
    return (
        f"POST {route.prefix}/v1/completions HTTP/1.1\r\nHost: here\r\nConnection: close\r\n"
        f"Authorization: Bearer {TOKEN}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def first_byte_ms(route: Route, turn: int) -> float:
    """From before connecting, until the first byte of the body."""
    asked, seen, began = request(route, 1, 1000), b"", time.perf_counter()
    with socket.create_connection(("127.0.0.1", route.ports[turn % len(route.ports)])) as line:
        line.sendall(asked)
        while b"data:" not in seen:
            seen += (data := line.recv(65536))
            assert data, seen
        duration_s = time.perf_counter() - began
        while line.recv(65536):
            pass
    time.sleep(0.005)  # in which the last request is tidied away
    return duration_s * 1000


def cpu_s(*processes: psutil.Process | None) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes if process)


async def carry_streams(route: Route, count: int, rate: float, chunks: int) -> str:
    loop, ports = asyncio.get_running_loop(), cycle(route.ports)
    asked = request(route, chunks, rate)

    async def start(number: int) -> Stream:
        await asyncio.sleep(number / count)  # over a second, so that chunks do not come in step
        return (await loop.create_connection(lambda: Stream(asked), "127.0.0.1", next(ports)))[1]

    streams = await asyncio.gather(*map(start, range(count)))

    def sample() -> tuple[float, int, float, float]:
        received = sum(len(stream.arrivals) for stream in streams)
        return time.perf_counter(), received, cpu_s(route.proxy), cpu_s(*route.tunnel_ends)

    before = sample()
    await asyncio.wait([stream.ended for stream in streams], return_when=asyncio.FIRST_COMPLETED)
    wall_s, received, proxy_s, ends_s = (b - a for a, b in zip(before, sample(), strict=True))
    await asyncio.wait([stream.ended for stream in streams])
    assert all(len(stream.arrivals) == chunks for stream in streams), "chunks were lost"

    late_ms = []
    for stream in streams:  # against the stream's own most punctual chunk
        offsets = [at - number / rate for number, at in enumerate(stream.arrivals)]
        best = min(offsets)
        late_ms += [(offset - best) * 1000 for offset in offsets]
    marks = statistics.quantiles(late_ms, n=100)
    row = f"{received / wall_s:.0f} chunks/s; late by {marks[49]:.1f} ms, p99 {marks[98]:.1f} ms"
    if route.proxy:
        row += (
            f"; {proxy_s / wall_s:.2f} cores, {proxy_s / received * 1e6:.0f} µs a chunk, "
            f"at most {peak_mb(route.proxy):.0f} MB"
        )
    if route.tunnel_ends:
        row += f"; the machines' ends {ends_s / received * 1e6:.0f} µs a chunk"
    return row


def peak_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def launch(stack: ExitStack, command: list[object], port: int, **options: object) -> psutil.Process:
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), **options))
    stack.callback(process.terminate)

    def listens() -> bool:
        assert process.poll() is None, f"{command} has exited"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    wait_for(listens, f"{command} to listen")
    return psutil.Process(process.pid)


def open_routes(replicas: Replicas, nginx: str) -> list[Route]:
    folder, port = replicas.folder, replicas.port
    settings = {"token": TOKEN, "bucket": replicas.bucket.url}
    (folder / "secrets.key").write_text(SECRETS_KEY)
    (folder / "config.yaml").write_text(json.dumps(settings))
    gateway = launch(
        replicas,
        [sys.executable, "-m", "supervisor.cli", "gateway", "--listen", f"127.0.0.1:{port}"],
        port,
        env=os.environ | {"SPOT_HOME": str(folder)},
        stderr=replicas.enter_context((folder / "gateway.log").open("w")),
    )
    routes = []
    for name, service, api in ("gateway", SERVICE, None), ("api: openai", OPENAI_SERVICE, "openai"):
        replicas.route(service, replicas=2, api=api)
        machines = replicas.serve(2, service=service, timing=USUAL_TIMING)
        ends = tuple(each for machine in machines for each in machine.processes("workers.access"))
        routes.append(Route(name, [port], f"/services/{service}", gateway, ends))
    ports = [int(m.processes("server.py")[0].environ()["SPOT_PORT"]) for m in machines]
    front, servers = free_port(), " ".join(f"server 127.0.0.1:{each};" for each in ports)
    (folder / "nginx.conf").write_text(
        NGINX_CONFIG.format(folder=folder, servers=servers, port=front)
    )
    master = launch(replicas, [nginx, "-e", "stderr", "-c", folder / "nginx.conf"], front)
    [worker] = wait_for(master.children, "nginx's worker")
    return [Route("direct", ports), Route("nginx", [front], proxy=worker), *routes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=300)
    parser.add_argument("--rate", type=float, default=30)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--requests", type=int, default=300)
    options = parser.parse_args()
    if not (nginx := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        sys.exit("this needs nginx: apt-get install nginx")
    allow_open_files()
    with tempfile.TemporaryDirectory() as folder, Replicas(folder, free_port()) as replicas:
        routes = open_routes(replicas, nginx)
        # In turns, so that whatever else the machine does falls on all alike.
        turns = [[first_byte_ms(each, turn) for each in routes] for turn in range(options.requests)]
        direct_ms = statistics.median(turn[0] for turn in turns)
        rows = ["First byte, one request at a time, each on a new connection:"]
        for route, samples in zip(routes, zip(*turns, strict=True), strict=True):
            marks = statistics.quantiles(samples, n=100)
            rows.append(
                f"  {route.name}: median {marks[49]:.2f} ms ({marks[49] - direct_ms:+.2f}), "
                f"p99 {marks[98]:.2f} ms"
            )
        rows.append(f"{options.streams} streams of {options.rate:g} chunks a second:")
        for route in routes:
            load = options.streams, options.rate, round(options.rate * options.seconds)
            rows.append(f"  {route.name}: {asyncio.run(carry_streams(route, *load))}")
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            replicas.close()  # which prints the agents' logs
    print("\n".join(rows))


if __name__ == "__main__":
    main()
