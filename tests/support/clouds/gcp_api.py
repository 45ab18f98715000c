"""Compute Engine's REST API, and the other services we call, on one loopback port."""

import itertools
import json
import re
import threading
from collections import defaultdict
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from tests.support.clouds import gcp_data as data
from tests.support.clouds import gcp_flex
from tests.support.clouds.gcp_data import LINK, PROJECT, ZONES, Refusal
from tests.support.clouds.gcp_flex import FlexStart, is_flex
from tests.support.clouds.gcp_reservations import Reservations

WORKER_TOKEN = "worker-token"
LOST_REPLY = object()  # a fault: the call takes effect, and the connection drops

_PROJECT = f"/compute/v1/projects/{PROJECT}"
_ZONE = _PROJECT + "/zones/([^/]+)"
_REGION = _PROJECT + "/regions/([^/]+)"
_IMAGES = "/compute/v1/projects/[^/]+/global/images"
_RESERVATION = "/compute/v1/projects/([^/]+)/zones/([^/]+)/reservations/([^/]+)"
_QUOTAS = f"/v1/projects/{PROJECT}/locations/global/services/compute.googleapis.com/quotaInfos"
# Method, path, handler, and the permission that Google's reference lists for the call.
ROUTES = [
    ("POST", _ZONE + "/instances", "insert", "compute.instances.create"),
    ("GET", _ZONE + "/instances", "list", "compute.instances.list"),
    ("GET", _ZONE + "/instances/([^/]+)", "get", "compute.instances.get"),
    ("DELETE", _ZONE + "/instances/([^/]+)", "delete", "compute.instances.delete"),
    ("POST", _ZONE + "/operations/([^/]+)/wait", "wait", "compute.zoneOperations.get"),
    ("GET", _ZONE + "/operations/([^/]+)", "get_operation", "compute.zoneOperations.get"),
    ("GET", _ZONE + "/operations", "list_operations", "compute.zoneOperations.list"),
    ("GET", _ZONE + "/disks", "list_disks", "compute.disks.list"),
    ("DELETE", _ZONE + "/disks/([^/]+)", "delete_disk", "compute.disks.delete"),
    ("GET", _ZONE + "/machineTypes", "machine_types", "compute.machineTypes.list"),
    ("GET", _ZONE + "/acceleratorTypes", "accelerator_types", "compute.acceleratorTypes.list"),
    ("GET", _RESERVATION, "reservation", "compute.reservations.get"),
    ("GET", _REGION, "region", "compute.regions.get"),
    ("GET", _REGION + "/subnetworks/([^/]+)", "subnetwork", "compute.subnetworks.get"),
    ("POST", _REGION + "/advice/capacity", "advice", "compute.advice.capacity"),
    ("GET", _PROJECT, "project", "compute.projects.get"),
    ("GET", _IMAGES + "/family/([^/]+)", "image", "compute.images.getFromFamily"),
    ("GET", _IMAGES + "/([^/]+)", "image", "compute.images.get"),
    ("GET", "/v1/services/6F81-5844-456A/skus", "skus", None),
    ("GET", _QUOTAS, "quota_infos", "cloudquotas.quotas.get"),
    ("POST", "/v1/projects/-/serviceAccounts/([^/]+):testIamPermissions", "test_iam", None),
]


class Call(NamedTuple):
    name: str
    caller: str  # "controller" or "worker"
    target: str  # the last part of the path, or the name of the machine to insert
    permissions: set[str]
    query: dict
    body: dict


def serve(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


class QuietHandler(BaseHTTPRequestHandler):
    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _now():
    return datetime.now(timezone(timedelta(hours=-8))).isoformat(timespec="milliseconds")


class ComputeApi(FlexStart, Reservations):
    """`power_on(instance)` starts a guest. `power_off(instance, then)` must not block, and calls
    `then()` once the guest has shut down. `cut_power(instance)` ends it at once."""

    def __init__(self, power_on, power_off, cut_power):
        super().__init__()
        self.power_on, self.power_off, self.cut_power = power_on, power_off, cut_power
        self.lock = threading.RLock()
        self.instances, self.disks, self.operations = {}, {}, {}  # by (zone, name)
        self.calls = []
        self.faults = defaultdict(list)  # call name -> what its next calls meet; None is no fault
        self.outages = {}  # call name, or "later_page" -> what all such calls meet
        self.capacity = {}  # (zone, machine type) -> spot machines; unlimited when absent
        self.unlisted = set()  # names that lists do not show yet
        self.lagging = False
        self.failures_leave = set()  # any of "disk" and "instance"
        self.page_size = 5
        self.image_version = "v20261201"  # the newest of every family
        self.obsolete_images = set()
        self.quotas = {"CPUS": 24, "NVIDIA_L4_GPUS": 8, "IN_USE_ADDRESSES": 8, "SSD_TOTAL_GB": 500}
        self.global_quotas = {"CPUS_ALL_REGIONS": 32, "GPUS_ALL_REGIONS": 8}
        self._ids = itertools.count(7_000_000_000_000_000_001)
        api = self

        class Handler(QuietHandler):
            def handle_call(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                worker = self.headers.get("Authorization") == f"Bearer {WORKER_TOKEN}"
                caller = "worker" if worker else "controller"
                try:
                    with api.lock:
                        api.advance_flex()
                        reply = api._answer(self.command, self.path, caller, body)
                except Refusal as refusal:
                    self.reply(refusal.status, json.dumps(refusal.as_reply()))
                else:
                    if reply is not None:
                        self.reply(200, reply)

            do_GET = do_POST = do_DELETE = handle_call

        self._server = serve(Handler)
        self.url = self._server.url

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def count(self, name):
        return sum(call.name == name for call in self.calls)

    def preempt(self, zone, name):
        with self.lock:
            if instance := self.instances.get((zone, name)):
                self._operation(instance, "compute.instances.preempted")
                if instance["scheduling"].get("instanceTerminationAction") == "DELETE":
                    self.remove(zone, name)
                else:
                    instance["status"] = "TERMINATED"

    def remove(self, zone, name):
        with self.lock:
            self.forget_run((zone, name))
            if instance := self.instances.pop((zone, name), None):
                self.disks[zone, name].pop("users")
                if instance["disks"][0].get("autoDelete"):
                    del self.disks[zone, name]

    def _answer(self, method, target, caller, body):
        url = urlsplit(target)
        for verb, pattern, name, permission in ROUTES:
            if verb == method and (match := re.fullmatch(pattern, url.path)):
                body = json.loads(body or "{}")
                needed = {permission} if permission else set()
                if name == "insert":
                    needed |= _permissions_to_insert(body)
                subject = body.get("name", url.path.rpartition("/")[2])
                call = Call(name, caller, subject, needed, dict(parse_qsl(url.query)), body)
                self.calls.append(call)
                return self._perform(call, match.groups())
        raise data.not_found(url.path)

    def _perform(self, call, path):
        queued = self.faults[call.name]
        fault = queued.pop(0) if queued else self.outages.get(call.name)
        if "pageToken" in call.query:
            fault = fault or self.outages.get("later_page")
        if isinstance(fault, Refusal):
            if not fault.in_operation:
                raise fault
            path = (*path, fault)
        reply = getattr(self, f"_{call.name}")(call, *path)
        return None if fault is LOST_REPLY else json.dumps(reply)

    def _operation(self, resource, kind, request_id=None, failure=None):
        """Record a finished operation, and return it as its first reply shows it."""
        started = {
            "name": f"operation-{next(self._ids)}",
            "operationType": kind,
            "targetLink": resource["selfLink"],
            "targetId": resource["id"],
            "insertTime": _now(),
            "status": "RUNNING",
            **({"clientOperationId": request_id} if request_id else {}),
        }
        ending = {
            "status": "DONE",
            "endTime": _now(),
            **(failure.as_operation() if failure else {}),
        }
        self.operations[resource["zone"].rpartition("/")[2], started["name"]] = started | ending
        return started

    def _insert(self, call, zone, failure=None):
        request_id, name = call.query.get("requestId"), call.body["name"]
        for (place, _), operation in self.operations.items():
            if request_id and (place, operation.get("clientOperationId")) == (zone, request_id):
                return operation
        _validate(zone, call.body)
        if (zone, name) in self.instances or (zone, name) in self.disks:
            raise Refusal(409, "alreadyExists", f"The resource '{name}' already exists")
        instance = call.body | {
            "id": str(next(self._ids)),
            "zone": f"{LINK}/zones/{zone}",
            "selfLink": f"{LINK}/zones/{zone}/instances/{name}",
            "machineType": f"{LINK}/{call.body['machineType']}",
            "creationTimestamp": _now(),
        }
        if is_flex(instance):
            instance.setdefault("guestAccelerators", _built_in_gpus(zone, instance))
        waits = gcp_flex.wait_s(instance) > 0
        failure = failure or self.reservation_failure(zone, call.body)
        if not (failure or waits or self._has_room(zone, instance)):
            failure = data.no_capacity()
        instance["status"] = "TERMINATED" if failure else "RUNNING"
        made = self.failures_leave if failure else {"instance"}
        if made:
            self.disks[zone, name] = {
                "id": str(next(self._ids)),
                "name": name,
                "zone": instance["zone"],
                "selfLink": f"{LINK}/zones/{zone}/disks/{name}",
                "status": "READY",
                "labels": instance["disks"][0]["initializeParams"].get("labels", {}),
            }
        if "instance" in made:
            self.disks[zone, name]["users"] = [instance["selfLink"]]
            self.instances[zone, name] = instance
        insert = self._operation(instance, "insert", request_id, failure)
        if not failure:
            if self.lagging:
                self.unlisted.add(name)
            if waits:
                self.enqueue((zone, name), insert)
                return insert
            if is_flex(instance):
                self.start_run((zone, name))
            self.power_on(instance)
        return insert

    def _has_room(self, zone, instance):
        if is_flex(instance):
            return self.has_flex_room(zone, instance)
        limit = self.capacity.get((zone, instance["machineType"].rpartition("/")[2]))
        if limit is None or not is_spot(instance):
            return True
        rivals = [i for i in self.instances.values() if i["machineType"] == instance["machineType"]]
        return sum(map(is_spot, rivals)) < limit

    def _get(self, call, zone, name):
        if (zone, name) not in self.instances:
            raise data.not_found(f"zones/{zone}/instances/{name}")
        return self.instances[zone, name]

    def _delete(self, call, zone, name, failure=None):
        instance = self._get(call, zone, name)
        if failure:
            return self._operation(instance, "delete", failure=failure)
        if instance["status"] == "STOPPING":
            raise Refusal(400, "resourceNotReady", f"The resource '{name}' is not ready")
        self.withdraw((zone, name))
        instance["status"] = "STOPPING"
        started = self._operation(instance, "delete")
        self.operations[zone, started["name"]] = started

        def finish():
            with self.lock:
                self.remove(zone, name)
                done = {"status": "DONE", "endTime": _now()}
                self.operations[zone, started["name"]] = started | done

        self.power_off(instance, finish)
        return started

    def _delete_disk(self, call, zone, name):
        if (zone, name) not in self.disks:
            raise data.not_found(f"zones/{zone}/disks/{name}")
        if self.disks[zone, name].get("users"):
            raise Refusal(400, "resourceInUseByAnotherResource", f"The disk '{name}' is in use")
        return self._operation(self.disks.pop((zone, name)), "delete")

    def _wait(self, call, zone, name):
        return self.operations[zone, name]

    def _get_operation(self, call, zone, name):
        return self.operations[zone, name]

    def _list(self, call, zone):
        shown = [i for i in _in_zone(self.instances, zone) if i["name"] not in self.unlisted]
        return self._page(call, shown)

    def _list_operations(self, call, zone):
        return self._page(call, _in_zone(self.operations, zone))

    def _list_disks(self, call, zone):
        return self._page(call, _in_zone(self.disks, zone))

    def _machine_types(self, call, zone):
        return self._page(call, data.machine_types(zone), size=10)

    def _accelerator_types(self, call, zone):
        return self._page(call, data.accelerator_types(zone))

    def _skus(self, call):
        return self._page(call, data.skus(), "skus", size=30)

    def _quota_infos(self, call):
        return self._page(call, data.quota_infos(), "quotaInfos", size=2)

    def _page(self, call, items, field="items", size=None):
        items = [item for item in items if _matches(item, call.query.get("filter"))]
        start = int(call.query.get("pageToken", 0))
        end = start + (size or self.page_size)
        page = {field: items[start:end]} if items else {}
        return page | ({"nextPageToken": str(end)} if end < len(items) else {})

    def _region(self, call, region):
        if region not in ZONES:
            raise data.not_found(f"regions/{region}")
        zones = [f"{LINK}/zones/{zone}" for zone in ZONES[region]]
        return {"name": region, "zones": zones, "quotas": _quotas(self.quotas)}

    def _project(self, call):
        return {"name": PROJECT, "quotas": _quotas(self.global_quotas)}

    def _subnetwork(self, call, region, name):
        if name != "default":
            raise data.not_found(f"regions/{region}/subnetworks/{name}")
        return {"name": name, "ipCidrRange": "10.128.0.0/20", "privateIpGoogleAccess": False}

    def _image(self, call, name):
        if "missing" in name:
            raise data.not_found(f"global/images/{name}")
        features = [] if "virtio" in name else [{"type": "GVNIC"}]
        return {
            "name": f"{name}-{self.image_version}",
            "diskSizeGb": "100",
            "status": "READY",
            "guestOsFeatures": features,
            **({"deprecated": {"state": "OBSOLETE"}} if name in self.obsolete_images else {}),
        }

    def _advice(self, call, region):
        zone = call.body["distributionPolicy"]["zones"][0]["zone"].rpartition("/")[2]
        [selection] = call.body["instanceFlexibilityPolicy"]["instanceSelections"].values()
        empty = self.capacity.get((zone, selection["machineTypes"][0])) == 0
        return {"recommendations": [{"scores": {"obtainability": 0.1 if empty else 0.9}}]}

    def _test_iam(self, call, account):
        return call.body if account == data.WORKER else {}


def is_spot(instance):
    return instance["scheduling"]["provisioningModel"] == "SPOT"


def _built_in_gpus(zone, instance):
    name = instance["machineType"].rpartition("/")[2]
    kind = next(kind for kind in data.machine_types(zone) if kind["name"] == name)
    return [
        {
            "acceleratorType": f"zones/{zone}/acceleratorTypes/{gpu['guestAcceleratorType']}",
            "acceleratorCount": gpu["guestAcceleratorCount"],
        }
        for gpu in kind.get("accelerators", [])
    ]


def _in_zone(resources, zone):
    return [resource for (place, _), resource in sorted(resources.items()) if place == zone]


def _quotas(limits):
    return [{"metric": metric, "limit": limit, "usage": 0} for metric, limit in limits.items()]


def _matches(item, expression):
    if not expression:
        return True
    for term in expression.split(" OR "):
        if not (match := re.fullmatch(r'\(?(labels\.)?([\w-]+) = "([^"]*)"\)?', term)):
            raise Refusal(400, "invalid", f"Invalid list filter expression: {expression}")
        if (item.get("labels", {}) if match[1] else item).get(match[2]) == match[3]:
            return True
    return False


def _permissions_to_insert(body):
    """Each of these fields needs a permission of its own. One not known here fails the call."""
    by_field = {
        "labels": {"compute.instances.setLabels"},
        "metadata": {"compute.instances.setMetadata"},
        "serviceAccounts": {"compute.instances.setServiceAccount", "iam.serviceAccounts.actAs"},
        "disks": {"compute.disks.create", "compute.images.useReadOnly"},
        "networkInterfaces": {"compute.subnetworks.use"},
        "resourcePolicies": {"compute.resourcePolicies.use"},
        **dict.fromkeys(["reservationAffinity", "minCpuPlatform", "params"], frozenset()),
        **dict.fromkeys(["name", "machineType", "scheduling", "guestAccelerators"], frozenset()),
    }
    needed = {permission for field in body for permission in by_field[field]}
    if "labels" in body["disks"][0]["initializeParams"]:
        needed.add("compute.disks.setLabels")
    if "accessConfigs" in body["networkInterfaces"][0]:
        needed.add("compute.subnetworks.useExternalIp")
    return needed


def _validate(zone, body):
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", body["name"]):
        raise data.invalid("name", "Must be a match of regex")
    if not all(re.fullmatch(r"[a-z0-9_-]{0,63}", v) for v in body.get("labels", {}).values()):
        raise data.invalid("labels", "Label value violates format constraints.")
    name = body["machineType"].rpartition("/")[2]
    kind = next((kind for kind in data.machine_types(zone) if kind["name"] == name), None)
    if kind is None:
        why = f"Machine type with name '{name}' does not exist in zone '{zone}'."
        raise data.invalid("machineType", why)
    if name in data.SPOT_ONLY and body["scheduling"]["provisioningModel"] == "STANDARD":
        raise data.invalid("scheduling", f"Machine type {name} needs another provisioning model.")
    for gpus in body.get("guestAccelerators", []):
        if {"name": gpus["acceleratorType"].rpartition("/")[2]} not in data.accelerator_types(zone):
            raise data.not_found(gpus["acceleratorType"])
    _validate_disks(name, body)
    gcp_flex.validate(kind, body)
    migrates = body["scheduling"].get("onHostMaintenance", "MIGRATE") == "MIGRATE"
    if migrates and (is_spot(body) or "accelerators" in kind or "guestAccelerators" in body):
        raise data.invalid("scheduling", "This instance does not support live migration.")
    if not migrates and name.startswith("e2-") and not is_spot(body):
        raise data.invalid(
            "scheduling", "e2 instances do not support TERMINATE unless preemptible."
        )


def _validate_disks(name, body):
    disk = body["disks"][0]["initializeParams"]
    if "missing" in disk["sourceImage"]:
        raise data.not_found(disk["sourceImage"])
    if name.startswith("c4-") and "hyperdisk" not in disk["diskType"]:
        raise Refusal(400, "badRequest", f"That disk type cannot be used by {name} machine type.")
    if int(disk.get("provisionedThroughput", 0)) * 4 > int(disk.get("provisionedIops", 0)):
        raise data.invalid("disks", "The throughput is too high for the IOPS.")
    if (ssds := len(body["disks"]) - 1) and ssds not in data.OPTIONAL_SSDS.get(name, ()):
        raise Refusal(400, "badRequest", f"{name} machine type cannot have {ssds} local SSDs.")
    if "virtio" in disk["sourceImage"] and body["networkInterfaces"][0]["nicType"] == "GVNIC":
        raise data.invalid("networkInterfaces", "The image lacks the GVNIC guest OS feature.")
