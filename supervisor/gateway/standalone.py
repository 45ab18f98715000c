"""The gateway as a process of its own, until a signal stops it."""

import asyncio
import signal
import socket
from contextlib import suppress
from importlib import import_module

import structlog
import uvloop

from supervisor.gateway.directory import Sources
from supervisor.gateway.server import Gateway
from supervisor.serving import allow_open_files, configure_logging

WIND_DOWN_LIMIT_S = 20  # within the time that a new gateway on its port holds a request

log = structlog.get_logger()


def run(listener: socket.socket, secrets_key: str, sources: Sources) -> None:
    configure_logging()
    allow_open_files()
    import_module("supervisor.gateway.ssh")  # or the first visitor would wait for it

    async def serve() -> None:
        gateway, is_stopping = Gateway(secrets_key, sources), asyncio.Event()
        serving = asyncio.create_task(gateway.serve(listener))
        serving.add_done_callback(lambda _: is_stopping.set())
        for stop in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(stop, is_stopping.set)
        log.info("the gateway is serving", port=listener.getsockname()[1])
        await is_stopping.wait()
        await gateway.wind_down(WIND_DOWN_LIMIT_S)
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving

    uvloop.run(serve())
