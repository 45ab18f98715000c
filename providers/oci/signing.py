"""The daemon's API key, and the signature that OCI wants on each request."""

import configparser
import hashlib
from base64 import b64encode
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from providers.base import Misconfigured


@dataclass(frozen=True)
class ApiKey:
    tenancy: str
    user: str
    fingerprint: str
    private_key: rsa.RSAPrivateKey = field(repr=False)

    def sign(self, method: str, url: str, body: bytes | None, date: str) -> dict[str, str]:
        """The headers to send, with `authorization` among them."""
        parts = urlsplit(url)
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        signed = {
            "date": date,
            "(request-target)": f"{method.lower()} {target}",
            "host": parts.netloc,
        }
        if body is not None:
            signed |= {
                "content-length": str(len(body)),
                "content-type": "application/json",
                "x-content-sha256": b64encode(hashlib.sha256(body).digest()).decode(),
            }
        text = "\n".join(f"{name}: {value}" for name, value in signed.items())
        signature = self.private_key.sign(text.encode(), padding.PKCS1v15(), hashes.SHA256())
        authorization = (
            f'Signature algorithm="rsa-sha256",headers="{" ".join(signed)}",'
            f'keyId="{self.tenancy}/{self.user}/{self.fingerprint}",'
            f'signature="{b64encode(signature).decode()}",version="1"'
        )
        del signed["(request-target)"]
        return signed | {"authorization": authorization}


def load_key(config_file: Path, profile: str) -> ApiKey:
    """From the file that Oracle's own tools read."""
    section, where = _read_profile(config_file, profile), f"[{profile}] of {config_file}"
    if section.get("security_token_file"):
        raise Misconfigured(f"{where} is a session, which soon expires; use an API key")
    needed = ("tenancy", "user", "fingerprint", "key_file")
    if missing := [name for name in needed if not section.get(name)]:
        raise Misconfigured(f"{where} lacks {', '.join(missing)}")
    # The console's snippet ends this line with "# TODO".
    key_file = Path(section["key_file"].partition(" #")[0].strip()).expanduser()
    key = _read_key(config_file.expanduser().parent / key_file, section.get("pass_phrase"))
    fingerprint = fingerprint_of(key.public_key())
    if fingerprint != section["fingerprint"].lower():
        raise Misconfigured(f"{key_file} has the fingerprint {fingerprint}, not that in {where}")
    return ApiKey(section["tenancy"], section["user"], fingerprint, key)


def fingerprint_of(key: rsa.RSAPublicKey) -> str:
    der = key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return hashlib.md5(der, usedforsecurity=False).digest().hex(":")


def _read_profile(config_file: Path, profile: str) -> configparser.SectionProxy:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(config_file.expanduser().read_text("utf-8-sig"))
        return parser[profile]
    except OSError as error:
        raise Misconfigured(f"cannot read {config_file}: {error.strerror}") from error
    except (configparser.Error, UnicodeError):
        # The parser quotes the line, which may hold a pass phrase.
        raise Misconfigured(f"{config_file} is not a list of [profiles] and key=value") from None
    except KeyError:
        raise Misconfigured(f"{config_file} has no profile [{profile}]") from None


def _read_key(path: Path, pass_phrase: str | None) -> rsa.RSAPrivateKey:
    try:
        pem = path.read_bytes()
        # A profile inherits the default one's pass phrase, though its own key may have none.
        password = pass_phrase.encode() if pass_phrase and b"ENCRYPTED" in pem else None
        key = serialization.load_pem_private_key(pem, password)
    except OSError as error:
        raise Misconfigured(f"cannot read the key_file {path}: {error.strerror}") from error
    except (TypeError, ValueError, UnsupportedAlgorithm) as error:
        raise Misconfigured(f"{path} is no private key, or needs another pass_phrase") from error
    if not isinstance(key, rsa.RSAPrivateKey):
        raise Misconfigured(f"{path} is not an RSA key, and OCI takes no other")
    return key
