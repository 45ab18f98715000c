"""Runs a daemon with its API, until a signal stops it."""

import gc
import signal
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import structlog
import uvicorn

from supervisor.api.app import create_app
from supervisor.daemon.deployment import TOKEN_FILE, api_token
from supervisor.daemon.errors import StartupError
from supervisor.daemon.service import Daemon, notify_systemd, running_daemon
from supervisor.files.config import Config
from supervisor.home import API_SOCKET, socket_path
from supervisor.serving import allow_open_files, configure_logging

READY_PATIENCE_S = 5
MAX_CONNECTIONS = 4096

log = structlog.get_logger()


def serve(config: Config, home: Path) -> None:
    """Raises StartupError."""
    configure_logging()
    allow_open_files()
    # uvicorn raises the signal again once it has stopped; exiting lets the clean-up below run.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: sys.exit(0))
    with running_daemon(config, home) as daemon, ExitStack() as cleanup:
        daemon.open_gateway()
        app = create_app(daemon, api_token(config, home))
        _collect_garbage_seldom()
        _wait_until_ready(daemon)
        sockets = [cleanup.enter_context(listener) for listener in _listen(config, home)]
        cleanup.callback((home / API_SOCKET).unlink, missing_ok=True)
        log.info("serving", socket=str(home / API_SOCKET), listen=config.listen)
        if config.listen and not config.token:
            log.info("no `token` is configured, so TCP needs this one", file=str(home / TOKEN_FILE))
        notify_systemd("READY=1")
        settings = uvicorn.Config(
            app,
            loop="asyncio",
            http="h11",  # which limits the size of headers; httptools, if installed, would not
            log_config=None,
            access_log=False,
            lifespan="off",
            proxy_headers=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=2,
        )
        uvicorn.Server(settings).run(sockets)


def _collect_garbage_seldom() -> None:
    """A full collection stops every thread while it walks the records, which hold no cycles."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 50)


def _wait_until_ready(daemon: Daemon) -> None:
    """So that a first request is not refused. A long rebuild is left to /readyz to tell of."""
    give_up_at = time.monotonic() + READY_PATIENCE_S
    while daemon.problems() and time.monotonic() < give_up_at:
        time.sleep(0.02)


def _listen(config: Config, home: Path) -> list[socket.socket]:
    try:
        # The daemon holds the folder's lock, so a socket found here is a dead daemon's.
        (home / API_SOCKET).unlink(missing_ok=True)
        local = socket.socket(socket.AF_UNIX)
        local.bind(str(socket_path(home, API_SOCKET)))
        (home / API_SOCKET).chmod(0o600)
        local.listen()
        if (address := config.listen_address()) is None:
            return [local]
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        return [local, socket.create_server(address, family=family)]
    except OSError as error:
        raise StartupError(f"cannot listen: {error}; check `listen` and SPOT_HOME") from error
