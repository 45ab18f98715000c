"""A service with real agents and a real gateway, and the test playing the daemon."""

import http.client
import json
import socket
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from supervisor.daemon.state.roster import User, token_sha256
from supervisor.gateway.directory import Sources
from tests.support.agents import Rig
from tests.support.visitors import PINNED, SECRETS_KEY, RunningGateway, mailbox
from tests.support.waiting import wait_for
from workers.storage import visits
from workers.storage.bucket import Bucket
from workers.storage.protocol import Serving
from workers.storage.services import Routing, read_routing, store_routing

SERVER = Path(__file__).with_name("replica_server.py")
TOKEN = "the-daemons-token"
SERVICE = "s1"


class Replicas(ExitStack):
    """They dial `port`."""

    def __init__(self, folder, port=None):
        super().__init__()
        self.folder, self.port = Path(folder), port
        self.bucket = Bucket(str(self.folder / "bucket"))
        self.machines = {}  # by job
        self.routing = Routing(revision=0, replicas=1)

    def route(self, service=SERVICE, **fields):
        self.routing = replace(self.routing, revision=self.routing.revision + 1, **fields)
        store_routing(self.bucket, SECRETS_KEY, service, self.routing)

    def start(self, service=SERVICE, run="exec python server.py", timing=None, **limits):
        job = f"{service}m{len(self.machines)}"
        (self.folder / job).mkdir()
        rig = self.enter_context(Rig(self.folder / job, job))
        serving = Serving(ready="/health", **limits)
        rig.submit(run, files={"server.py": SERVER.read_text()}, serving=serving, **timing or {})
        machine = self.machines[job] = rig.boot(**PINNED)
        gateways = visits.Gateways(addresses=(f"127.0.0.1:{self.port}",))
        mailbox(rig, machine).put(visits.GATEWAYS, gateways)
        rig.assign(machine)
        return machine

    def serve(self, count=1, **options):
        machines = [self.start(**options) for _ in range(count)]
        for machine in machines:
            machine.wait_report(lambda report: report.serving_at)
        return machines


class Service(Replicas):
    def __enter__(self):
        self.holders = {}
        self.open_gateway()
        self.callback(lambda: self.running.__exit__())
        self.route()
        return self

    def open_gateway(self):
        sources = Sources(
            holders=lambda: dict(self.holders),
            own_token=lambda: TOKEN,
            routing=lambda service: read_routing(self.bucket, SECRETS_KEY, service),
        )
        self.running = RunningGateway(self.folder, sources=sources, port=self.port or 0).__enter__()
        self.port, self.directory = self.running.port, self.running.gateway.directory

    def route(self, service=SERVICE, **fields):
        super().route(service, **fields)

        async def reread():
            await self.directory.look_up(service)  # one that may have begun before
            await self.directory.look_up(service)

        self.running.call(reread())

    def give_token(self, token, name="ada", **fields):
        known = {"admin": False, "created_at": 0, "created_by": "admin"}
        user = User(name=name, token_sha256=token_sha256(token), **known, **fields)
        self.holders[user.token_sha256] = user
        self.running.call(self.directory.read_tokens())

    def seen(self, service=SERVICE):
        """Each replica as the gateway has it, by job."""
        replicas = self.directory.services[service].replicas.copy()
        return {machine.job: replica for machine, replica in replicas.items()}

    def wait_state(self, machine, state):
        def has_it():
            replica = self.seen().get(machine.rig.job)
            return replica and replica.status.state == state

        wait_for(has_it, machine.agent_output)

    def send(self, target="echo", method="GET", body=None, headers=None, token=TOKEN, to=SERVICE):
        """Gives the connection, with the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        self.callback(connection.close)
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        connection.request(method, f"/services/{to}/{target}", body, headers)
        return connection

    def ask(self, *arguments, **options):
        return self.send(*arguments, **options).getresponse()

    def answerers(self, count=6):
        return {self.ask().headers["X-Replica"] for _ in range(count)}

    def holder(self, name):
        """The machine at which `hold?until=NAME` has arrived. Asking again waits for the next."""

        def find():
            held = (m for m in self.machines.values() if (m.workdir / f"{name}.held").exists())
            return next(held, None)

        machine = wait_for(find, f"the request {name}")
        (machine.workdir / f"{name}.held").unlink()
        return machine

    def connect(self, data):
        line = self.enter_context(socket.create_connection(("127.0.0.1", self.port), 120))
        line.sendall(data)
        return line


def error_of(reply):
    return reply.status, json.load(reply)["error"]["code"]
