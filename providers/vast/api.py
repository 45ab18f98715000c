"""The four calls that we make. Vast.ai's SDK is not used: it repeats a rental after a timeout."""

import json
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from providers.base import Misconfigured, OutcomeUnknown
from providers.vast.errors import NoSuchInstance, refusal
from providers.vast.pacing import Pace
from providers.vast.settings import Settings

TIMEOUT_S = 30
PAGE_ROWS = 25
MOST_PAGES = 200
_MAX_REPLY_BYTES = 16 << 20

T = TypeVar("T")


class Hardware(Struct, frozen=True, kw_only=True):
    machine_id: int  # of the host
    num_gpus: int
    gpu_name: str
    gpu_ram: float | None = None  # MB, of each


class Ask(Hardware, frozen=True, kw_only=True):
    """Part of a host that is for rent. Its id may change from one search to the next."""

    id: int
    min_bid: float | None = None  # dollars an hour, for all its GPUs
    dph_base: float | None = None  # likewise, on demand
    storage_cost: float  # dollars a GB-month
    inet_up_cost: float  # dollars a GB
    inet_down_cost: float
    cpu_cores_effective: float = 0
    cpu_ram: float = 0  # MB


class Rental(Hardware, frozen=True, kw_only=True):
    """What Vast.ai calls an instance."""

    id: int
    label: str
    is_bid: bool
    start_date: float | None = None
    end_date: float | None = None
    actual_status: str | None = None
    cur_state: str | None = None
    next_state: str | None = None
    intended_status: str | None = None
    status_msg: str | None = None


class Contract(Struct, frozen=True):
    success: bool
    new_contract: int | None = None
    error: str | None = None
    msg: str | None = None


class _Offers(Struct):
    offers: list[dict[str, Any]]


class _Page(Struct):
    instances: list[dict[str, Any]]
    # The retired listing had none, and looked empty: that must not pass for "no machines".
    total_instances: int
    next_token: str | None = None
    success: bool = True


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """The key would go along."""


class Api:
    def __init__(self, settings: Settings) -> None:
        self._url = settings.endpoint_url
        self._key = settings.api_key.get_secret_value()
        self._opener = urllib.request.build_opener(_NoRedirects)
        spacing = settings.call_spacing
        self._searches = Pace("searches", 10, 60 * spacing)
        self._rentals = Pace("rentals", 1, 4.5 * spacing)
        self._deletions = Pace("deletions", 1, 3 * spacing)
        self._pages = Pace("listings", 1, 1 * spacing)

    def search(self, query: dict[str, Any]) -> list[Ask]:
        self._searches.wait()
        rows, asks = self._call("POST", "/v0/bundles/", _Offers, query).offers, []
        for row in rows:
            with suppress(msgspec.ValidationError):  # one odd host must not hide the market
                asks.append(msgspec.convert(row, Ask))
        if rows and not asks:
            _converted(rows[0], Ask)
        return asks

    def rent(self, ask: int, body: dict[str, Any]) -> Contract:
        self._rentals.wait()
        try:
            return self._call("PUT", f"/v0/asks/{ask}/", Contract, body)
        except NoSuchInstance as error:
            raise Misconfigured(str(error)) from error

    def rentals(self, label_prefix: str) -> list[Rental]:
        # Only these columns: others echo the boot script, and with it the machine's key.
        query = {"limit": str(PAGE_ROWS), "select_cols": json.dumps(Rental.__struct_fields__)}
        query["order_by"] = json.dumps([{"col": "id", "dir": "asc"}])
        found = {}
        for _ in range(MOST_PAGES):
            self._pages.wait()
            page = self._call("GET", f"/v1/instances/?{urlencode(query)}", _Page)
            if not page.success:
                raise OutcomeUnknown("Vast.ai could not list the machines")
            for row in page.instances:
                if "label" not in row:
                    raise OutcomeUnknown("Vast.ai listed a machine without its label")
                if str(row["label"]).startswith(label_prefix):
                    found[row.get("id")] = _converted(row, Rental)
            if not page.next_token:
                return list(found.values())
            query["after_token"] = page.next_token
        raise OutcomeUnknown(f"Vast.ai's list of machines did not end in {MOST_PAGES} pages")

    def destroy(self, rental: int) -> bool:
        """False if it was gone already."""
        self._deletions.wait()
        try:
            reply = self._call("DELETE", f"/v0/instances/{rental}/", Contract)
        except NoSuchInstance:
            return False
        if not reply.success:
            raise OutcomeUnknown(f"Vast.ai did not destroy {rental}: {reply.msg or reply.error}")
        return True

    def _call(self, method: str, path: str, kind: type[T], body: object = None) -> T:
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        try:
            try:
                reply = self._opener.open(request, timeout=TIMEOUT_S)
            except HTTPError as refused:
                reply = refused
            with reply:
                text = reply.read(_MAX_REPLY_BYTES).decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise OutcomeUnknown(f"no answer from {request.host}: {error}") from error
        if reply.status != 200:
            retry_after = reply.headers.get("Retry-After", "")
            raise refusal(reply.status, text.replace(self._key, "***"), retry_after)
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError as error:
            raise OutcomeUnknown(f"Vast.ai's answer is not as expected: {error}") from error


def _converted(row: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(row, kind)
    except msgspec.ValidationError as error:
        raise OutcomeUnknown(f"Vast.ai's answer is not as expected: {error}") from error
