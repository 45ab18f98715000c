"""OCI's side of authentication: it checks every signature, and issues instance principals."""

import hashlib
import re
import secrets
import time
from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.x509.oid import NameOID

TENANCY = "ocid1.tenancy.oc1..aaaatenancy"
USER = "ocid1.user.oc1..aaaadaemon"
_PEM, _DER = serialization.Encoding.PEM, serialization.Encoding.DER
_MAX_SKEW_S = 300


class Refusal(Exception):
    def __init__(self, status, code, message, headers=None):
        self.reply = (status, {"code": code, "message": message}, headers or {})


def not_found():
    return Refusal(404, "NotAuthorizedOrNotFound", "Authorization failed or resource not found.")


@cache
def key_of(owner):
    return rsa.generate_private_key(65537, 2048)


def pem(key, pass_phrase=None):
    lock = serialization.NoEncryption()
    if pass_phrase:
        lock = serialization.BestAvailableEncryption(pass_phrase.encode())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, lock).decode()


def fingerprint(key):
    der = key.public_key().public_bytes(_DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.md5(der).digest().hex(":")


def write_config(folder, owner="daemon"):
    """As the console hands it out, with its line after the key."""
    folder.mkdir(parents=True, exist_ok=True)
    key = key_of(owner)
    (folder / f"{owner}.pem").write_text(f"{pem(key)}OCI_API_KEY\n")
    path = folder / f"{owner}.config"
    path.write_text(
        f"[DEFAULT]\nuser={USER}\nfingerprint={fingerprint(key)}\ntenancy={TENANCY}\n"
        f"region=us-ashburn-1\nkey_file={folder}/{owner}.pem\n"
    )
    return path


def _certificate(owner, *units):
    def name(common, units=()):
        parts = [(NameOID.ORGANIZATIONAL_UNIT_NAME, unit) for unit in units]
        return x509.Name(x509.NameAttribute(*p) for p in [(NameOID.COMMON_NAME, common), *parts])

    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        name("authority"),
        name(owner, units),
        key_of(owner).public_key(),
        x509.random_serial_number(),
        now - timedelta(hours=1),
        now + timedelta(hours=2),
    )
    return builder.sign(key_of("authority"), hashes.SHA256())


@cache
def _intermediate():
    return _certificate("authority")


def identity_files(instance_id):
    """What a machine's metadata service has under identity/."""
    units = ("opc-certtype:instance", f"opc-instance:{instance_id}", f"opc-tenant:{TENANCY}")
    return {
        "cert.pem": _certificate("machine", *units).public_bytes(_PEM).decode(),
        "key.pem": pem(key_of("machine")),
        "intermediate.pem": _intermediate().public_bytes(_PEM).decode(),
    }


class Identity:
    def __init__(self):
        key = key_of("daemon")
        self._keys = {f"{TENANCY}/{USER}/{fingerprint(key)}": (USER, key.public_key())}

    def caller(self, call):
        """The user's id, or a machine's."""
        fields = _fields(call)
        if fields.get("keyId") not in self._keys:
            raise _denied("the key is unknown")
        caller, key = self._keys[fields["keyId"]]
        _verify(call, key, "host")
        return caller

    def issue_token(self, call):
        leaf = x509.load_der_x509_certificate(b64decode(call.body["certificate"], validate=True))
        [issuer] = call.body["intermediateCertificates"]
        if b64decode(issuer, validate=True) != _intermediate().public_bytes(_DER):
            raise _denied("the chain is broken")
        leaf.verify_directly_issued_by(_intermediate())
        key_id = f"{TENANCY}/fed-x509/{leaf.fingerprint(hashes.SHA1()).hex(':').upper()}"
        if _fields(call).get("keyId") != key_id:
            raise _denied("the key id is not the certificate's")
        _verify(call, leaf.public_key())
        instance = re.search(r"opc-instance:([^,]+)", leaf.subject.rfc4514_string())[1]
        token = secrets.token_urlsafe(600)
        session = serialization.load_der_public_key(b64decode(call.body["publicKey"]))
        self._keys[f"ST${token}"] = (instance, session)
        return {"token": token}


def _denied(why):
    return Refusal(401, "NotAuthenticated", f"The required information was not provided: {why}.")


def _fields(call):
    return dict(re.findall(r'(\w+)="([^"]*)"', call.headers["Authorization"] or ""))


def _verify(call, key, *also_signed):
    fields, headers = _fields(call), call.headers
    names = fields["headers"].split()
    required = {"date", "(request-target)", *also_signed}
    if call.method == "POST":
        required |= {"content-length", "content-type", "x-content-sha256"}
        if headers["x-content-sha256"] != b64encode(hashlib.sha256(call.data).digest()).decode():
            raise _denied("the body is not the one that was signed")
    if (fields["algorithm"], fields["version"]) != ("rsa-sha256", "1") or required - set(names):
        raise _denied("the signature covers too little")
    if abs(parsedate_to_datetime(headers["date"]).timestamp() - time.time()) > _MAX_SKEW_S:
        raise _denied("the date is not within the allowed clock skew")
    target = f"{call.method.lower()} {call.target}"
    text = "\n".join(f"{n}: {target if n == '(request-target)' else headers[n]}" for n in names)
    try:
        signature = b64decode(fields["signature"])
        key.verify(signature, text.encode(), padding.PKCS1v15(), hashes.SHA256())
    except InvalidSignature:
        raise _denied("the signature is wrong") from None
