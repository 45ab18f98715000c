"""Opens what a configuration names: the state folder, the bucket and the providers."""

import os
import secrets
import tempfile
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from providers.base import Provider, ProviderError
from providers.registry import open_provider
from supervisor.daemon.errors import StartupError
from supervisor.daemon.fleet.bucket_access import BucketAccess, respelt, with_environment
from supervisor.daemon.state.reserve import BucketWithReserve
from supervisor.files.config import Config
from workers.storage import boot, protocol
from workers.storage.bucket import Bucket, BucketError

IDENTITY_KEY = "deployment.json"
TOKEN_FILE = "api.token"


class Identity(protocol.Record, frozen=True, kw_only=True):
    """A daemon does not start on a version that it does not know."""

    format_version: int = 2
    name: str
    id: str  # so that one Redis never mixes the jobs of two buckets

    @property
    def redis_prefix(self) -> str:
        return f"spot:{self.name}:{self.id}-2:"


def prepare_home(home: Path) -> None:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.chmod(0o700)
    except OSError as error:
        raise StartupError(
            f"cannot use {home} as the state folder: {error.strerror}; set SPOT_HOME"
        ) from error


def secrets_key(config: Config, home: Path) -> str:
    if config.secrets_key:
        return config.secrets_key.get_secret_value()
    return _lasting_secret(home / "secrets.key")


def api_token(config: Config, home: Path) -> str | None:
    """TCP is never open: with no token configured, it has one from the state folder."""
    if config.token:
        return config.token.get_secret_value()
    return _lasting_secret(home / TOKEN_FILE) if config.listen else None


def _lasting_secret(path: Path) -> str:
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32))
            draft.flush()
            os.fsync(draft.fileno())
            path.hardlink_to(draft.name)
    return path.read_text().strip()


def bucket_access(config: Config, home: Path) -> BucketAccess:
    url = config.bucket_url(home)
    workers = {str(name): respelt(each) for name, each in config.worker_bucket_options.items()}
    options = with_environment(url, config.bucket_options, os.environ)
    if url.startswith("s3://") and "region" not in options:
        options |= _region_of_aws_profile()
    return BucketAccess(url, options, workers, config.untrusted_hosts, bool(config.package_index))


def _region_of_aws_profile() -> dict[str, str]:
    """The daemon would find it by itself, but its workers would try us-east-1."""
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    with suppress(BotoCoreError):  # opening the bucket reports a broken profile
        if region := Session().get_config_variable("region"):
            return {"region": region}
    return {}


def open_bucket(access: BucketAccess) -> Bucket:
    """obstore alone knows fewer ways to sign in than the SDKs that launch the machines."""
    if access.cloud is None:
        return BucketWithReserve(access.url)
    credentials = None
    if access.cloud == "aws" and not any("access_key" in name for name in access.options):
        credentials = _aws_credentials(access)
    elif access.cloud == "gcp" and access.credentials.keys() <= {"application_credentials"}:
        credentials = _google_credentials(access)
    return Bucket(access.url, access.options, credentials)


def _google_credentials(access: BucketAccess) -> object:
    """Adds impersonation and workload identity federation."""
    import google.auth
    from google.auth.exceptions import GoogleAuthError
    from obstore.auth.google import GoogleCredentialProvider

    path = access.options.get("application_credentials")
    if path != os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return None  # a file named for the bucket alone
    try:
        found, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])
    except GoogleAuthError as error:
        raise BucketError(f"no Google Cloud credentials for {access.url}: {error}") from error
    return GoogleCredentialProvider(found)


def _aws_credentials(access: BucketAccess) -> object:
    """Adds profiles and single sign-on."""
    from botocore.exceptions import BotoCoreError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        return Boto3CredentialProvider(ttl=timedelta(minutes=10))
    except (BotoCoreError, ValueError) as error:
        cause = error if isinstance(error, BotoCoreError) else "none were found"
        raise BucketError(f"no AWS credentials for {access.url}: {cause}") from error


def claim_bucket(bucket: Bucket, name: str) -> Identity:
    """A restart writes nothing, here or elsewhere, so that it works on a full disk."""
    if identity := check_owner(bucket, name):
        return identity
    fresh = Identity(name=name, id=uuid.uuid4().hex[:12])
    bucket.create(IDENTITY_KEY, protocol.encode(fresh))
    return check_owner(bucket, name) or fresh


def check_owner(bucket: Bucket, name: str) -> Identity | None:
    data = bucket.get(IDENTITY_KEY, 4096)
    identity = None if data is None else protocol.decode(data, Identity)
    if identity and identity.name != name:
        raise StartupError(
            f"{bucket.url} belongs to the deployment '{identity.name}', whose machines carry that "
            f"name; set `name: {identity.name}`, or give '{name}' a bucket or prefix of its own"
        )
    return identity


def store_agent(bucket: Bucket, sha256: str) -> None:
    key, bundle = boot.bundle_key(sha256), boot.bundle()
    if bucket.get_range(key, 0, len(bundle) + 1) != bundle:
        bucket.put(key, bundle)


def open_providers(config: Config) -> dict[str, Provider]:
    providers = {}
    for name, settings in config.providers.configured().items():
        try:
            providers[name] = open_provider(name, settings, config.name)
        except ProviderError as error:
            raise StartupError(f"providers.{name}: {error}") from error
    return providers
