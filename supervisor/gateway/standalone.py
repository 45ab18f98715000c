"""The gateway as a process of its own, until a signal stops it."""

import asyncio
import signal
import socket
from contextlib import suppress
from importlib import import_module

import structlog

from supervisor.gateway.server import Gateway
from supervisor.serving import allow_open_files, configure_logging

log = structlog.get_logger()


def run(listener: socket.socket, secrets_key: str) -> None:
    configure_logging()
    allow_open_files()
    import_module("supervisor.gateway.ssh")  # or the first visitor would wait for it

    async def serve() -> None:
        serving = asyncio.create_task(Gateway(secrets_key).serve(listener))
        for stop in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(stop, serving.cancel)
        log.info("the gateway is serving", port=listener.getsockname()[1])
        with suppress(asyncio.CancelledError):
            await serving

    asyncio.run(serve())
