"""The SDK's clients for one project, made on first use, and the few calls that it lacks."""

from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar

import google.auth
import msgspec
from google.api_core.exceptions import from_http_response
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.transport.requests import AuthorizedSession
from google.cloud import compute_v1

from providers.base import OutcomeUnknown
from providers.gcp.settings import Settings

SCOPE = "https://www.googleapis.com/auth/cloud-platform"
TIMEOUT_S = 30
# Left alone, the SDK waits ten minutes for a reply and retries reads for as long.
ONCE: dict[str, Any] = {"retry": None, "timeout": TIMEOUT_S}

T = TypeVar("T")


def last_part(link: str) -> str:
    return link.rpartition("/")[2]


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def zones_of(region: compute_v1.Region) -> list[str]:
    return sorted(map(last_part, region.zones))


class Api:
    """Raises what the SDK raises: call it inside `errors.translated`."""

    def __init__(self, settings: Settings) -> None:
        self.project = settings.project
        self._endpoint_url = settings.endpoint_url
        self._clients: dict[object, Any] = {}

    def url(self, service: str) -> str:
        return self._endpoint_url or f"https://{service}.googleapis.com"

    def client(self, kind: Callable[..., T]) -> T:
        if kind not in self._clients:
            options = {"api_endpoint": self.url("compute")}
            self._clients[kind] = kind(credentials=self._credentials, client_options=options)
        client: T = self._clients[kind]
        return client

    def region(self, region: str) -> compute_v1.Region:
        return self.client(compute_v1.RegionsClient).get(
            project=self.project, region=region, **ONCE
        )

    def zones(self, region: str) -> list[str]:
        return zones_of(self.region(region))

    def call(self, method: str, service: str, path: str, reply: type[T], **options: Any) -> T:
        """A call to a service other than Compute Engine."""
        url = self.url(service) + path
        response = self._session.request(method, url, timeout=TIMEOUT_S, **options)  # type: ignore[no-untyped-call]
        if not response.ok:
            raise from_http_response(response)  # type: ignore[no-untyped-call]
        try:
            return msgspec.json.decode(response.content, type=reply)
        except msgspec.DecodeError as error:
            raise OutcomeUnknown(f"no usable reply from {url}: {error}") from error

    @cached_property
    def _session(self) -> AuthorizedSession:
        return AuthorizedSession(self._credentials)  # type: ignore[no-untyped-call]

    @cached_property
    def _credentials(self) -> Credentials:
        if self.url("compute").startswith("http://"):
            # A token must not travel in the clear, so none is even looked for.
            return AnonymousCredentials()  # type: ignore[no-untyped-call]
        credentials: Credentials = google.auth.default(scopes=[SCOPE])[0]
        return credentials
