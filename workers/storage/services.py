"""What a gateway must know of a service, as the daemon stores it under `services/`.

Jobs may be able to write to the bucket, so the record is sealed under a key derived from
`secrets_key` and the service's id. The replicas are not listed: they are the service's members, and
each proves its job's id when it dials.
"""

from typing import Literal

from cryptography.fernet import Fernet, InvalidToken

from workers.storage import protocol
from workers.storage.bucket import Bucket, TooLarge
from workers.storage.protocol import BadRecord, Record
from workers.storage.sealing import derive

MAX_BYTES = 64 * 1024


class Routing(Record, frozen=True, kw_only=True):
    revision: int  # grows; a gateway ignores a copy that is older than the one it has
    replicas: int  # wanted now. With fewer ready, those under notice go on taking requests
    api: Literal["openai"] | None = None
    retry: bool = True  # a request that a replica may have begun can be sent to another
    wait_s: float = 30  # for a ready replica, before 503
    ended: bool = False


def routing_key(service: str) -> str:
    return f"services/{service}"


def store_routing(bucket: Bucket, secrets_key: str, service: str, routing: Routing) -> None:
    """Raises BucketError."""
    bucket.put(routing_key(service), _seal(secrets_key, service).encrypt(protocol.encode(routing)))


def read_routing(bucket: Bucket, secrets_key: str, service: str) -> Routing | None:
    """Raises BucketError, and BadRecord for what no daemon stored for this service."""
    key = routing_key(service)
    try:
        if (data := bucket.get(key, MAX_BYTES)) is None:
            return None
        return protocol.decode(_seal(secrets_key, service).decrypt(data), Routing)
    except (InvalidToken, TooLarge):
        raise BadRecord(f"{key} is not sealed with this secrets_key") from None


def _seal(secrets_key: str, service: str) -> Fernet:
    return Fernet(derive(secrets_key, routing_key(service)))
