"""Signed, bounded calls to OCI's services. Nothing is retried here."""

import ssl
from collections.abc import Mapping
from contextlib import nullcontext
from email.message import Message
from email.utils import formatdate
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import HTTPSHandler, OpenerDirector, Request, build_opener

import msgspec

from providers.base import OutcomeUnknown
from providers.memo import Memo
from providers.oci.errors import translated
from providers.oci.settings import Settings
from providers.oci.signing import ApiKey, load_key

T = TypeVar("T")
Service = Literal["auth", "compute", "events", "identity", "limits", "streaming"]

_TIMEOUT_S = 60
_MAX_REPLY_BYTES = 64 << 20
_MAX_PAGES = 1000
_SERVICES: dict[Service, tuple[str, str]] = {
    "auth": ("auth.{region}", "v1"),
    "compute": ("iaas.{region}", "20160918"),  # with networks and volumes
    "events": ("events.{region}.oci", "20181201"),
    "identity": ("identity.{region}.oci", "20160918"),
    "limits": ("limits.{region}.oci", "20190729"),
    "streaming": ("streaming.{region}.oci", "20180418"),
}


class Model(msgspec.Struct, rename="camel"):
    """The part of a reply that we use."""


class Reply(NamedTuple):
    what: str
    headers: Message
    body: bytes

    def read(self, kind: type[T]) -> T:
        with translated(self.what):
            return msgspec.json.decode(self.body, type=kind)


def memo(max_age_s: float) -> Memo[Any]:
    """For look-ups through `Api`, whose errors are ours already."""
    return Memo(max_age_s, lambda _: nullcontext())


class Api:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._key: Memo[ApiKey] = memo(300)  # so that a rotated key needs no restart

    @property
    def key(self) -> ApiKey:
        settings = self._settings
        return self._key.get("", "", lambda: load_key(settings.config_file, settings.profile)).value

    def url(self, service: Service, region: str, path: str) -> str:
        host, version = _SERVICES[service]
        own = f"https://{host.format(region=region)}.{self._settings.domain}"
        return f"{(self._settings.endpoint_url or own).rstrip('/')}/{version}/{path}"

    def call(
        self,
        method: str,
        url: str,
        query: Mapping[str, str | int] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        if query:
            url = f"{url}?{urlencode(query, quote_via=quote)}"
        data = None if body is None else msgspec.json.encode(body)
        request = Request(url, data, dict(headers or {}), method=method)
        for name, value in self.key.sign(method, url, data, formatdate(usegmt=True)).items():
            request.add_unredirected_header(name, value)
        return self._send(request)

    def get(self, kind: type[T], url: str, **query: str | int) -> T:
        return self.call("GET", url, query).read(kind)

    def get_public(self, kind: type[T], url: str) -> T:
        return self._send(Request(url)).read(kind)

    def get_all(self, kind: type[T], url: str, **query: str | int) -> list[T]:
        """Every page. An empty one need not be the last."""
        found: list[T] = []
        for _ in range(_MAX_PAGES):
            reply = self.call("GET", url, query)
            found += reply.read(list[kind])  # type: ignore[valid-type]
            if not (page := reply.headers.get("opc-next-page")):
                return found
            query["page"] = page
        raise OutcomeUnknown(f"{reply.what}: the list goes on past {_MAX_PAGES} pages")

    @cached_property
    def _opener(self) -> OpenerDirector:
        return build_opener(HTTPSHandler(context=ssl.create_default_context()))

    def _send(self, request: Request) -> Reply:
        parts = urlsplit(request.full_url)
        what = f"{request.get_method()} {parts.hostname}{parts.path}"
        with translated(what), self._opener.open(request, timeout=_TIMEOUT_S) as reply:
            return Reply(what, reply.headers, reply.read(_MAX_REPLY_BYTES))
