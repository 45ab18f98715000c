"""The keys of the gateway and the machines, and the tickets that admit a visitor.

Every key is derived from `secrets_key`, so daemons and gateways agree on them with no shared state.
A machine gets the public halves in its boot data, and derives its own key from `machine_key`.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from workers.storage.sealing import derive


class Key:
    def __init__(self, parent: str, purpose: str) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(urlsafe_b64decode(derive(parent, purpose)))

    @property
    def public(self) -> str:
        """As OpenSSH writes it."""
        form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        return self._key.public_key().public_bytes(*form).decode()

    @property
    def private(self) -> bytes:
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        return self._key.private_bytes(*form, serialization.NoEncryption())

    def sign(self, data: bytes) -> bytes:
        return self._key.sign(data)


def gateway_key(secrets_key: str) -> Key:
    return Key(secrets_key, "gateway-key")


def ticket_key(secrets_key: str) -> Key:
    return Key(secrets_key, "ticket-key")


def instance_key(machine_key: str, instance: str) -> Key:
    return Key(machine_key, f"instance-key/{instance}")


class Machine(NamedTuple):
    """With the job, whose key vouches for it: a job can name any instance, but only as its own."""

    job: str
    instance: str


class Ticket(msgspec.Struct, frozen=True, kw_only=True):
    """No secret: it admits only the holder of `visitor_key`."""

    machine: Machine
    user: str
    visitor_key: str  # public
    expires_at: float  # a visit that has begun goes on
    issued_at: float = 0  # the user's removal after this time ends the visit


class BadTicket(Exception):
    pass


def issue(ticket: Ticket, key: Key) -> str:
    body = msgspec.json.encode(ticket)
    return b".".join(map(urlsafe_b64encode, (body, key.sign(body)))).decode()


def check(text: str, public_key: str, now: float) -> Ticket:
    signer = serialization.load_ssh_public_key(public_key.encode())
    assert isinstance(signer, Ed25519PublicKey)
    try:
        body, signature = map(urlsafe_b64decode, text.split("."))
        signer.verify(signature, body)
        ticket = msgspec.json.decode(body, type=Ticket)
    except (ValueError, InvalidSignature):
        raise BadTicket(
            "the ticket is not this deployment's; daemon and gateway need the same secrets_key"
        ) from None
    if now > ticket.expires_at:
        raise BadTicket("the ticket has expired; try again, and check the clocks")
    return ticket
