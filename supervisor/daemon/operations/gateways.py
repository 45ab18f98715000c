"""What joins a deployment to its gateways: what they read, and where replicas are told to dial."""

from functools import cache
from pathlib import Path
from typing import Protocol

from supervisor.daemon import deployment
from supervisor.daemon.operations import visiting
from supervisor.daemon.sources.bucket_health import impatient
from supervisor.daemon.state.mirror import Mirror
from supervisor.daemon.state.users import StoredUsers, Users
from supervisor.files.config import Config
from supervisor.gateway.directory import Sources
from supervisor.gateway.embedded import EmbeddedGateway
from workers.storage.bucket import Bucket, BucketError
from workers.storage.services import read_routing
from workers.storage.tickets import Machine

INVITE_EVERY_S = 0.5
PORT_FILE = "gateway.port"


class Parts(visiting.Parts, Protocol):
    gateway: EmbeddedGateway
    mirror: Mirror


def sources_in_daemon(parts: Parts, users: Users, token: str | None) -> Sources:
    bucket, secrets_key = impatient(parts.bucket), parts.builder.secrets_key
    return Sources(
        holders=users.everyone,
        own_token=lambda: token,
        routing=lambda service: read_routing(bucket, secrets_key, service),
    )


def sources_apart(config: Config, home: Path, secrets_key: str) -> Sources:
    """For a gateway with no daemon. It writes nothing, and carries visits even with no bucket."""

    @cache
    def bucket() -> Bucket:
        access = deployment.bucket_access(config, home)
        if access.cloud:
            return impatient(deployment.open_bucket(access))
        if not Path(access.url).is_dir():
            raise BucketError(f"there is no bucket at {access.url}; set `bucket` to the daemon's")
        return Bucket(access.url)

    def own_token() -> str | None:
        if config.token:
            return config.token.get_secret_value()
        file = home / deployment.TOKEN_FILE
        return file.read_text().strip() if file.exists() else None

    users = StoredUsers(secrets_key, config.name)
    return Sources(
        holders=lambda: users.read(bucket()),
        own_token=own_token,
        routing=lambda service: read_routing(bucket(), secrets_key, service),
    )


class Invitations:
    """Tells each replica's machine where to dial. A new daemon tells all again, so that a new
    address reaches those that are running."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._invited: set[Machine] = set()
        self._done_with: object = None

    def tick(self) -> None:
        if (records := self._parts.mirror.current()) is self._done_with:
            return
        machines = {
            Machine(record.job.id, instance.id): instance.offer.provider == "local"
            for record in records.values()
            if record.job.replica is not None
            for instance in record.job.instances
            if instance.exists and not instance.released
        }
        self._invited &= machines.keys()
        for machine in machines.keys() - self._invited:
            addresses = self._parts.gateway.addresses(is_local=machines[machine])
            visiting.name_gateways(self._parts, machine, addresses)
            self._invited.add(machine)
        self._done_with = records
