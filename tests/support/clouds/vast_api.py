"""Vast.ai's API on loopback, as its documentation and its users' reports describe it."""

import itertools
import json
import operator
import re
import secrets
import threading
import time
from collections import defaultdict

from tests.support.clouds.azure_http import Hangup, Server

API_KEY = "an-account-key-for-tests"
PAGE_ROWS = 5
# Calls, in so many seconds.
LIMITS = {"search": (10, 60), "rent": (1, 4.5), "destroy": (1, 3), "list": (1, 1)}
_OPERATORS = {
    "eq": operator.eq,
    "gte": operator.ge,
    "lte": operator.le,
    "in": lambda value, among: value in among,
    "notin": lambda value, among: value not in among,
}
_NOT_FILTERS = ("type", "order", "limit", "allocated_storage")
_STOPPED = dict.fromkeys(("cur_state", "next_state", "intended_status"), "stopped")
_RUNNING = dict.fromkeys((*_STOPPED, "actual_status"), "running")


def host(machine_id, **differences):
    return {
        "machine_id": machine_id,
        "gpu_name": "RTX 4090",
        "num_gpus": 1,
        "gpu_ram": 24564,
        "cpu_arch": "amd64",
        "cpu_cores_effective": 16.0,
        "cpu_ram": 64000,
        "disk_space": 500,
        "min_bid": 0.2,
        "dph_base": 0.4,
        "storage_cost": 0.144,
        "inet_up_cost": 0.004,
        "inet_down_cost": 0.003,
        "inet_up": 900,
        "inet_down": 900,
        "reliability": 0.995,
        "duration": 30 * 86400,
        "cuda_max_good": 13.0,
        "geolocation": "US",
        "verified": True,
        "datacenter": False,
        "external": False,
        "rentable": True,
        "rented": False,
        **differences,
    }


def _error(status, code, words=""):
    return status, {"success": False, "error": code, "msg": words}


class VastApi:
    """`on_start` and `on_stop` are given a rental whose container starts or stops."""

    def __init__(self, hosts, on_start, on_stop):
        self.hosts = {each["machine_id"]: each for each in hosts}
        self.room = {}  # for bids, by host
        self.rentals = {}
        self.made = []  # every rental there has been
        self.fault = None
        self.next_faults = []  # one for each of the next rentals
        self.limit_scale = 0  # of the periods in LIMITS
        self.throttled = 0
        self.calls = defaultdict(list)
        self.lock = threading.RLock()
        self._on_start, self._on_stop = on_start, on_stop
        self._asks = {}
        self._ids = itertools.count(1000)
        self._server = Server(self._answer)
        self.url = f"{self._server.url}/api"

    def stop(self):
        self._server.stop()

    def outbid(self, rental):
        """Its processes are killed with no notice, and its disk stays."""
        with self.lock:
            rental.update(_STOPPED, actual_status="exited")
            self._on_stop(rental)

    def start(self, rental):
        with self.lock:
            rental.update(_RUNNING)
            self._on_start(rental)

    def duplicate(self, rental):
        with self.lock:
            twin = self._create(self.hosts[rental["machine_id"]], rental["request"])
            self.start(twin)
            return twin

    def _answer(self, call):
        key = call.headers.get("Authorization", "").removeprefix("Bearer ")
        with self.lock:
            status, body = self._route(call, key)
        return status, body, {}

    def _route(self, call, key):
        route = f"{call.method} {call.path.removeprefix('/api')}"
        doomed = re.fullmatch(r"DELETE /v0/instances/(\d+)/", route)
        rental = self.rentals.get(int(doomed[1])) if doomed else None
        if rental and key == rental["api_key"]:
            return self._destroy(rental)
        if key != API_KEY:
            return _error(401, "auth_error", f"Invalid user key {key}")
        if doomed:
            return self._limited("destroy") or self._destroy(rental)
        if route == "POST /v0/bundles/":
            return self._limited("search") or self._search(call.body)
        if ask := re.fullmatch(r"PUT /v0/asks/(\d+)/", route):
            return self._limited("rent") or self._rent(int(ask[1]), call.body)
        if route == "GET /v1/instances/":
            return self._limited("list") or self._list(call.query)
        return 404, "Not Found"

    def _limited(self, kind):
        calls, period_s = LIMITS[kind]
        now = time.monotonic()
        if sum(now - at < period_s * self.limit_scale for at in self.calls[kind]) >= calls:
            self.throttled += 1
            return 429, "API requests too frequent"
        self.calls[kind].append(now)
        return None

    def _has_room(self, machine_id):
        states = [r["cur_state"] for r in self.rentals.values() if r["machine_id"] == machine_id]
        return states.count("running") < self.room.get(machine_id, 1000)

    def _search(self, query):
        if self.fault == "search_quota":
            return _error(429, "search_quota_exceeded")
        if self.fault == "search_fails":
            return 502, "Bad Gateway"
        is_bid = query["type"] == "bid"
        filters = {name: tests for name, tests in query.items() if name not in _NOT_FILTERS}
        found = [
            each
            for each in self.hosts.values()
            if (not is_bid or self._has_room(each["machine_id"]))
            and all(
                _OPERATORS[test](each[name], value)
                for name, tests in filters.items()
                for test, value in tests.items()
            )
        ]
        found.sort(key=lambda each: each["min_bid" if is_bid else "dph_base"])
        offers = [{**each, "id": next(self._ids)} for each in found[: query["limit"]]]
        self._asks |= {offer["id"]: offer["machine_id"] for offer in offers}
        return 200, {"offers": offers}

    def _rent(self, ask, body):
        fault = self.next_faults.pop(0) if self.next_faults else self.fault
        refusals = {
            "quota": _error(400, "insufficient_credit", "Your account lacks credit"),
            "throttled": (429, "API requests too frequent"),
            "forbidden": _error(403, "forbidden", "The key lacks instance_write"),
        }
        if refusal := refusals.get(fault) or _oversized(body):
            return refusal
        machine_id = self._asks.pop(ask, None)
        if machine_id not in self.hosts or ("price" in body and not self._has_room(machine_id)):
            return _error(
                404, "invalid_args", f"error 404/3603: no_such_ask {ask} is not available"
            )
        rental = self._create(self.hosts[machine_id], body)
        rental["is_hidden"] = fault == "lagging_list"
        least_bid = self.hosts[machine_id]["min_bid"]
        if fault == "failed_operation" or body.get("price", least_bid) < least_bid:
            rental.update(_STOPPED, actual_status="stopped")
            return 200, {"success": False, "new_contract": rental["id"]}
        self.start(rental)
        if fault == "lost_reply":
            raise Hangup
        return 200, {"success": True, "new_contract": rental["id"]}

    def _create(self, on, body):
        rental = {
            **{name: on[name] for name in ("machine_id", "gpu_name", "num_gpus", "gpu_ram")},
            "id": next(self._ids),
            "label": body["label"],
            "is_bid": "price" in body,
            "start_date": time.time(),
            "end_date": time.time() + on["duration"],
            "status_msg": None,
            "api_key": secrets.token_hex(16),
            "request": body,
        }
        self.rentals[rental["id"]] = rental
        self.made.append(rental)
        return rental

    def _list(self, query):
        after = int(query.get("after_token", 0))
        if self.fault == "retired_list":
            return 200, {"instances": []}
        if after and self.fault == "later_page_fails":
            return 500, "Internal Server Error"
        lags = self.fault == "lagging_list"
        every = [r for r in self.rentals.values() if not (lags and r.get("is_hidden"))]
        rest = [rental for rental in every if rental["id"] > after]
        columns = json.loads(query["select_cols"])
        return 200, {
            "success": True,
            "total_instances": len(every),
            "next_token": str(rest[PAGE_ROWS - 1]["id"]) if len(rest) > PAGE_ROWS else None,
            "instances": [{name: row.get(name) for name in columns} for row in rest[:PAGE_ROWS]],
        }

    def _destroy(self, rental):
        if self.fault == "delete_fails":
            return 500, "Internal Server Error"
        if rental is None:
            return _error(404, "no_such_instance")
        del self.rentals[rental["id"]]
        self._on_stop(rental)
        return 200, {"success": True}


def _oversized(body):
    env = body["env"]
    too_large = (
        len(body["onstart"]) + sum(map(len, body["args"])) > 4048
        or len(json.dumps(env)) > 32768
        or any(len(value) > 256 for value in env.values())
        or len(body["label"]) > 256
    )
    return _error(400, "invalid_args", "a field is too long") if too_large else None
