"""How each provider's workers reach the bucket, and what moving data there costs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from providers.base import Offer, Provider
from supervisor.files.config import UntrustedHostsSection

_HOME_CLOUD = {"s3": "aws", "gs": "gcp", "az": "azure"}
# Options that say where a bucket is and how to write to it. Any other may be a credential.
_PUBLIC = {
    "account_name",
    "base_url",
    "endpoint",
    "region",
    "request_payer",
    "server_side_encryption",
    "sse_bucket_key_enabled",
    "sse_kms_key_id",
    "use_emulator",
    "virtual_hosted_style_request",
}
_VENDOR_PREFIX = re.compile("^(aws|azure_storage|azure|google)_")
_SYNONYMS = {"endpoint_url": "endpoint", "default_region": "region"}
_FROM_ENVIRONMENT = {
    "s3": {
        "AWS_DEFAULT_REGION": "region",
        "AWS_REGION": "region",
        "AWS_ENDPOINT_URL": "endpoint",
        "AWS_ENDPOINT_URL_S3": "endpoint",
        "AWS_ACCESS_KEY_ID": "access_key_id",
        "AWS_SECRET_ACCESS_KEY": "secret_access_key",
        "AWS_SESSION_TOKEN": "session_token",
    },
    "gs": {"GOOGLE_APPLICATION_CREDENTIALS": "application_credentials"},
    "az": {
        "AZURE_STORAGE_ACCOUNT_NAME": "account_name",
        "AZURE_STORAGE_ACCOUNT_KEY": "account_key",
    },
}
_CLOUD_EGRESS_PER_GB = 0.09  # a typical list price, for a bucket's cloud that is not the pool's


def respelt(options: Mapping[str, str]) -> dict[str, str]:
    """obstore takes several spellings of an option, and refuses two of them together."""
    known = _PUBLIC.union(*(names.values() for names in _FROM_ENVIRONMENT.values()))
    result = {}
    for name, value in options.items():
        short = _VENDOR_PREFIX.sub("", name.lower())
        short = _SYNONYMS.get(short, short)
        result[short if short in known else name] = value
    return result


def with_environment(
    url: str, options: Mapping[str, str], env: Mapping[str, str]
) -> dict[str, str]:
    """Workers do not inherit the daemon's environment, so what it says of the bucket is noted."""
    names = _FROM_ENVIRONMENT.get(url.partition("://")[0], {})
    options = respelt(options)
    if "access_key_id" in options:
        names = {name: option for name, option in names.items() if option in _PUBLIC}
    return {option: env[name] for name, option in names.items() if env.get(name)} | dict(options)


@dataclass(frozen=True)
class BucketAccess:
    url: str
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    worker_options: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)
    untrusted_hosts: UntrustedHostsSection = field(default_factory=UntrustedHostsSection)
    has_package_index: bool = False  # which is one more thing that machines need a way into

    @property
    def cloud(self) -> str | None:
        return _HOME_CLOUD.get(self.url.partition("://")[0])

    @property
    def credentials(self) -> dict[str, str]:
        return {name: value for name, value in self.options.items() if name not in _PUBLIC}

    @property
    def public_options(self) -> dict[str, str]:
        return {name: value for name, value in self.options.items() if name in _PUBLIC}

    def secret_values(self) -> list[str]:
        """The daemon's own credentials, and those for workers."""
        every = [self.options, *map(respelt, self.worker_options.values())]
        return [value for each in every for name, value in each.items() if name not in _PUBLIC]

    def why_unreachable(self, adapter: Provider) -> str | None:
        provider = adapter.name
        if provider in ("local", self.cloud, *self.worker_options):
            return None
        if adapter.reaches_bucket(self.url):
            return None
        if self.cloud is None:
            return "its machines cannot reach a bucket on this disk; set `bucket` to a cloud's"
        return (
            f"its machines have no identity for a bucket in {self.cloud}; "
            f"give them scoped credentials under worker_bucket_options.{provider}"
        )

    def for_workers(self, provider: str) -> tuple[dict[str, str], dict[str, str]]:
        """Plain options, and those to seal. The daemon's own credentials never leave its host."""
        own = self.credentials if provider == "local" else {}
        return self.public_options, dict(self.worker_options.get(provider, own))

    def egress_per_gb(self, offer: Offer) -> tuple[float, float]:
        """Estimates: from the pool to the bucket, and back."""
        pool, billing = offer.pool, offer.billing
        if pool.provider == "local" or self.url.startswith(("/", "file:")):
            return 0, 0
        if pool.provider != self.cloud:
            return billing.egress_per_gb, _CLOUD_EGRESS_PER_GB + billing.ingress_per_gb
        if self.options.get("region", pool.region).lower() == pool.region:
            return 0, 0
        return billing.region_egress_per_gb, billing.region_egress_per_gb
