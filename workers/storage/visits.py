"""What the API and a machine say through the bucket about visits.

Any job can write there, so each object is sealed under a key derived from the machine's own
key and the object's name. A copy under another name, or for another machine, does not
open. The agent refuses a repeat under the same name.

    jobs/JOB/visits/INSTANCE/
        gateways           where to dial
        orders/ID          a command to run without a gateway
        runs/ID/pulse      its visitor is still there
        runs/ID/input/N, runs/ID/output/N
"""

from typing import TypeVar

from cryptography.fernet import Fernet, InvalidToken

from workers.storage import protocol
from workers.storage.bucket import Bucket, TooLarge
from workers.storage.protocol import BadRecord, Record
from workers.storage.sealing import derive
from workers.storage.tickets import Machine

GATEWAYS = "gateways"
ORDERS = "orders/"
PIECE_BYTES = 512 * 1024
WINDOW = 8  # pieces that may be written and not yet read, each way

R = TypeVar("R", bound=Record)


class Gateways(Record, frozen=True, kw_only=True):
    """Not boot data, so that a new address reaches running machines."""

    addresses: tuple[str, ...]


class Order(Record, frozen=True, kw_only=True):
    command: tuple[str, ...]
    expires_at: float  # if it has not started


class Pulse(Record, frozen=True, kw_only=True):
    read: int  # pieces of output
    until: float  # the command is killed then, or when this object is gone


class Input(Record, frozen=True, kw_only=True):
    data: bytes  # empty at the end


class Output(Record, frozen=True, kw_only=True):
    stdout: bytes = b""
    stderr: bytes = b""
    taken: int = 0  # pieces of input
    code: int | None = None  # in the last piece


def run_prefix(run: str) -> str:
    return f"runs/{run}/"


def pulse_name(run: str) -> str:
    return f"{run_prefix(run)}pulse"


def input_name(run: str, number: int) -> str:
    return f"{run_prefix(run)}input/{number}"


def output_name(run: str, number: int) -> str:
    return f"{run_prefix(run)}output/{number}"


def visits_prefix(job: str) -> str:
    return f"{protocol.job_prefix(job)}visits/"


class Mailbox:
    """One machine's. Every method may raise BucketError."""

    def __init__(self, bucket: Bucket, machine: Machine, machine_key: str) -> None:
        self._bucket = bucket
        self._machine_key = machine_key
        self.prefix = f"{visits_prefix(machine.job)}{machine.instance}/"

    def put(self, name: str, record: Record) -> None:
        self._bucket.put(self.prefix + name, self._seal(name).encrypt(protocol.encode(record)))

    def get(self, name: str, kind: type[R]) -> R | None:
        """Raises BadRecord for what the other end did not write under this name."""
        try:
            data = self._bucket.get(self.prefix + name, protocol.MAX_RECORD_BYTES)
            return None if data is None else protocol.decode(self._seal(name).decrypt(data), kind)
        except (InvalidToken, TooLarge):
            raise BadRecord(
                f"{self.prefix + name!r} is not sealed with the machine's key"
            ) from None

    def names(self, prefix: str) -> list[str]:
        entries = self._bucket.list(self.prefix + prefix)
        return [entry.key.removeprefix(self.prefix) for entry in entries]

    def delete(self, *names: str) -> None:
        self._bucket.delete(self.prefix + name for name in names)

    def _seal(self, name: str) -> Fernet:
        return Fernet(derive(self._machine_key, self.prefix + name))
