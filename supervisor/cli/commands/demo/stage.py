"""The demo's own deployment, in a temporary folder, and its removal."""

import json
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from providers.registry import open_provider
from supervisor.cli import interrupts
from supervisor.cli.commands.temporary_daemon import daemon_in
from supervisor.cli.errors import Failure
from supervisor.client import Json
from supervisor.daemon.errors import StartupError
from supervisor.daemon.state.redis_server import server_program
from supervisor.files.config import CONFIG_NAME, load_config
from supervisor.home import API_SOCKET, socket_path

POOLS = ("local/a/small", "local/b/small", "local/c/small")
TRAINER = Path(__file__).with_name("train.py")
PAGE_AFTER_S = 4
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MACHINES_GO_S = 60


class Stage(NamedTuple):
    folder: Path  # holds job.yaml
    home: Path
    pages: list[Json]  # what the webhook has received

    def allow_epochs(self, limit: int) -> None:
        """The trainer waits there, so it cannot outrun the story on a busy computer."""
        draft = self.folder / "limit.draft"
        draft.write_text(str(limit))
        draft.replace(self.folder / "limit")


@contextmanager
def set_stage() -> Iterator[Stage]:
    try:
        server_program()
    except StartupError as error:
        raise Failure(str(error).partition(", or set")[0]) from error
    with interrupts.handled(signal.default_int_handler, *_STOP_SIGNALS):
        cleanup = ExitStack()
        try:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="spot-demo-")))
            stage = Stage(folder, folder / "home", [])
            _write_files(stage, cleanup.enter_context(_webhook(stage.pages)))
            cleanup.callback(_remove_short_links, stage.home)
            # After the daemon has stopped, so that nothing replaces them.
            cleanup.callback(_kill_machines, stage.home)
            cleanup.enter_context(daemon_in(stage.home))
            yield stage
        finally:
            with interrupts.handled(lambda *_: None, *_STOP_SIGNALS):
                cleanup.close()


def _write_files(stage: Stage, webhook_url: str) -> None:
    config = {
        "name": "demo",
        "workers": 4,
        "providers": {"local": {"notice": "60s", "boot_time": "1s"}},
        "alerts": [{"type": "webhook", "url": webhook_url}],
        "timing": {"heartbeat": "0.5s", "retry_max": "2s"},
    }
    job = {
        "name": "spirals",
        "workdir": "code",
        "run": 'exec "$PYTHON" train.py',
        "envs": {"PYTHON": sys.executable, "EPOCH_LIMIT_FILE": str(stage.folder / "limit")},
        "checkpoint": {"format": "marker"},
        "policy": {"page_after": f"{PAGE_AFTER_S}s"},
    }
    for folder in (stage.home, stage.folder / "code"):
        folder.mkdir(mode=0o700)
    shutil.copy(TRAINER, stage.folder / "code")
    for path, content in ((stage.home / CONFIG_NAME, config), (stage.folder / "job.yaml", job)):
        path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


@contextmanager
def _webhook(pages: list[Json]) -> Iterator[str]:
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            pages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/pager"
        finally:
            server.shutdown()


def _kill_machines(home: Path) -> None:
    config = load_config(None, home)
    local = open_provider("local", config.providers.configured()["local"], config.name)
    give_up_at = time.monotonic() + _MACHINES_GO_S
    while time.monotonic() < give_up_at:
        machines = [m for region in local.regions() for m in local.machines(region)]
        # Every machine is told on every round, so no generator that could stop early.
        gone = [local.terminate(m.pool, m.instance, abrupt=True) for m in machines]
        if all(gone):
            return
        time.sleep(0.1)


def _remove_short_links(home: Path) -> None:
    """Where the temporary folder's path is too long for a socket, links lead to it."""
    for folder, name in ((home, API_SOCKET), (home / "redis", "redis.sock")):
        if (way := socket_path(folder, name).parent).is_symlink():
            way.unlink()
