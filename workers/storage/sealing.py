"""Encryption of secrets under a key that belongs to one job."""

import base64
import hmac

import msgspec
from cryptography.fernet import Fernet


def derive(key: str, purpose: str) -> str:
    """32 bytes in URL-safe base64, which tell nothing of `key` or of another purpose's."""
    digest = hmac.digest(key.encode(), purpose.encode(), "sha256")
    return base64.urlsafe_b64encode(digest).decode()


def derive_job_key(secrets_key: str, job: str) -> str:
    return derive(secrets_key, f"job-key/{job}")


def machine_key(job_key: str, instance: str) -> str:
    """One machine's own. An untrusted host gets only this, and learns nothing of the others'."""
    return derive(job_key, f"machine-key/{instance}")


def seal(values: dict[str, str], job_key: str) -> str:
    return Fernet(job_key).encrypt(msgspec.json.encode(values)).decode()


def unseal(sealed: str, job_key: str) -> dict[str, str]:
    """Raises `cryptography.fernet.InvalidToken` under any other key."""
    return msgspec.json.decode(Fernet(job_key).decrypt(sealed), type=dict[str, str])
