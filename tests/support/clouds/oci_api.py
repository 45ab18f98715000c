"""The services of OCI that the adapter calls, on one loopback port."""

import json
import secrets
from datetime import datetime

from tests.support.clouds import oci_data as data
from tests.support.clouds.oci_fleet import PREEMPTION
from tests.support.clouds.oci_http import Server
from tests.support.clouds.oci_identity import TENANCY, USER, Identity, Refusal, not_found

STREAM = "ocid1.stream.oc1.iad.aaaaevents"
_PAGE = 5
_LAUNCH_FAULTS = {
    "quota": (400, "LimitExceeded", "The following service limits were exceeded: gpu3-count."),
    "throttled": (429, "TooManyRequests", "Too many requests for the user"),
    "forbidden": (404, "NotAuthorizedOrNotFound", "Authorization failed or resource not found."),
}


def _invalid(message):
    return Refusal(400, "InvalidParameter", message)


def _server_error():
    return Refusal(500, "InternalServerError", "Internal error occurred")


def _subnet(deployment):
    return {
        "id": f"ocid1.subnet.oc1.iad.{deployment}",
        "cidrBlock": "10.64.0.0/16",
        "lifecycleState": "AVAILABLE",
        "availabilityDomain": None,
        "prohibitPublicIpOnVnic": False,
        "freeformTags": {"spot-supervisor-deployment": deployment},
    }


def _matching(rows, query, *fields):
    return [row for row in rows if all(query.get(name, row[name]) == row[name] for name in fields)]


class Api:
    def __init__(self, fleet):
        self.fleet = fleet
        self.fault = None
        self.next_faults = []  # one for each of the next launches
        self.intercept = lambda call: None  # may raise a Refusal, or give a reply
        self.calls = []
        self.identity = Identity()
        self.images = data.images()
        self.subnets = [_subnet("test"), _subnet("other")]
        self.free = 4  # of every service limit, in each availability domain
        self.cursors = {}
        action = {"actionType": "OSS", "streamId": STREAM, "isEnabled": True}
        self.rule = {
            "id": "ocid1.eventrule.oc1.iad.aaaarule",
            "displayName": "preemptions",
            "condition": json.dumps({"eventType": [PREEMPTION]}),
            "isEnabled": True,
            "actions": {"actions": [action]},
        }
        self.server = Server(self._answer)
        self.url = self.server.url

    def sent(self, method, noun):
        return [c for c in self.calls if c.method == method and c.path.split("/")[2] == noun]

    def _answer(self, call):
        self.calls.append(call)
        if reply := self.intercept(call):
            return reply
        if call.path == "/pls/apex/cetools/api/v1/products/":
            return 200, data.PRICE_LIST, {}
        if (call.method, call.path) == ("POST", "/v1/x509"):
            return 200, self.identity.issue_token(call), {}
        caller = self.identity.caller(call)
        route = (call.method, *call.path.split("/")[1:])
        with self.fleet.lock:
            if route[:3] == ("DELETE", "20160918", "instances"):
                return self._terminate(route[3], call, caller)
            if caller != USER:  # the machines' policy allows nothing else
                raise not_found()
            if call.method == "GET" and len(route) == 3:
                return self._page(self._list(route[1:], call.query), call)
            return self._one(route, call)

    def _one(self, route, call):
        match route:
            case "POST", "20160918", "instances":
                return self._launch(call)
            case "DELETE", "20160918", "bootVolumes", volume if volume in self.fleet.volumes:
                if self.fleet.volumes[volume]["attachedTo"]:
                    raise Refusal(409, "Conflict", "The volume may not be deleted while attached.")
                del self.fleet.volumes[volume]
                return 204, "", {}
            case "GET", "20160918", "workRequests", instance, "errors":
                fault = self.fleet.instances[instance].fault
                return 200, [{"code": "InternalError", "message": fault}], {}
            case "GET", "20160918" | "20181201", "images" | "subnets" | "rules", wanted:
                rows = {row["id"]: row for row in (*self.images, *self.subnets, self.rule)}
                if wanted in rows:
                    return 200, rows[wanted], {}
            case "GET", "20190729", "services", "compute", "limits", _, "resourceAvailability":
                if call.query.get("availabilityDomain") not in data.DOMAINS:
                    raise _invalid("This limit needs an availabilityDomain.")
                return 200, {"used": 0, "available": self.free}, {}
            case _, "20180418", "streams", stream, noun if stream == STREAM:
                return self._open_cursor(call.body) if noun == "cursors" else self._read(call.query)
        raise not_found()

    def _list(self, route, query):
        compartment = TENANCY if route[1] == "compartments" else data.COMPARTMENT
        if query.get("compartmentId") != compartment:
            raise not_found()
        if route[0] == "20160918":
            return self._list_core(route[1], query)
        if route == ("20181201", "rules"):
            return [{name: value for name, value in self.rule.items() if name != "actions"}]
        if route == ("20180418", "streams"):
            stream = {"id": STREAM, "name": "spot-supervisor-events", "messagesEndpoint": self.url}
            return _matching([stream | {"partitions": len(self.fleet.partitions)}], query, "name")
        raise not_found()

    def _list_core(self, noun, query):
        match noun:
            case "compartments":
                names = ("spot-supervisor-test", "spot-supervisor-other")
                return _matching(
                    [{"id": data.COMPARTMENT, "name": n} for n in names], query, "name"
                )
            case "availabilityDomains":
                return [{"name": name} for name in data.DOMAINS]
            case "subnets":
                return self.subnets
            case "shapes":
                return data.SHAPES[query["availabilityDomain"]]
            case "images":
                fields = ("displayName", "operatingSystem", "operatingSystemVersion")
                rows = _matching(self.images, query, "lifecycleState", *fields)
                shape = query.get("shape")
                return [row for row in rows if not shape or shape.startswith(row["shapes"])]
            case "instances":
                if "page" not in query:
                    self.fleet.settle()
                rows = [each.json() for each in self.fleet.instances.values() if each.is_listed]
                return _matching(rows, query, "displayName")
            case "bootVolumes":
                return list(self.fleet.volumes.values())
            case "workRequests":
                instance = self.fleet.instances[query["resourceId"]]
                return [{"id": instance.id, "status": "FAILED" if instance.fault else "SUCCEEDED"}]
        raise not_found()

    def _page(self, rows, call):
        """The second page is empty, and not the last."""
        page = call.query.get("page")
        if page and self.fault == "later_page_fails":
            raise _server_error()
        if page == "gap":
            return 200, [], {"opc-next-page": f"at/{_PAGE}+=="}
        start = int(page[3:-3]) if page else 0
        following = f"at/{start + _PAGE}+==" if start else "gap"
        more = {"opc-next-page": following} if rows[start + _PAGE :] else {}
        return 200, rows[start : start + _PAGE], more

    def _launch(self, call):
        details, token = call.body, call.headers["opc-retry-token"]
        if token in self.fleet.tokens:
            instance = self.fleet.tokens[token]
            if instance.state == "TERMINATED":
                raise Refusal(409, "InvalidatedRetryToken", "The resource has been deleted.")
            return 200, instance.json(), {}
        fault = self.next_faults.pop(0) if self.next_faults else self.fault
        if fault in _LAUNCH_FAULTS:
            raise Refusal(*_LAUNCH_FAULTS[fault])
        self._validate(details, token)
        doom = "The host failed to provision." if fault == "failed_operation" else None
        instance = self.fleet.launch(details, doom)
        instance.is_listed = fault not in ("lagging_list", "lost_reply")
        if token:
            self.fleet.tokens[token] = instance
        return None if fault == "lost_reply" else (200, instance.json(), {})

    def _validate(self, details, token):
        shape, source = details["shape"], details["sourceDetails"]
        image = {each["id"]: each for each in self.images}.get(source["imageId"])
        subnets = [subnet["id"] for subnet in self.subnets]
        if not image or details["createVnicDetails"]["subnetId"] not in subnets:
            raise not_found()
        sold = [each["shape"] for each in data.SHAPES[details["availabilityDomain"]]]
        is_spot = "preemptibleInstanceConfig" in details
        problems = {
            "opc-retry-token is too long": len(token or "") > 64,
            f"Shape {shape} is not available in this availability domain": shape not in sold,
            f"Shape {shape} is not valid for image": not shape.startswith(image["shapes"]),
            f"Shape {shape} cannot be preemptible": is_spot > shape.startswith(data.PREEMPTIBLE),
            "Invalid shapeConfig": shape.endswith(".Flex") != ("shapeConfig" in details),
            "Metadata is too large": len(json.dumps(details["metadata"])) > 32_000,
            "Too many tags": len(details["freeformTags"]) > 10,
            "The boot volume is too small": source["bootVolumeSizeInGBs"]
            < max(50, image["sizeInMBs"] / 1024),
        }
        for problem in filter(problems.get, problems):
            raise _invalid(problem)

    def _terminate(self, cloud_id, call, caller):
        if self.fault == "delete_fails":
            raise _server_error()
        instance = self.fleet.instances.get(cloud_id)
        if instance is None:
            raise not_found()
        if instance.state not in ("TERMINATING", "TERMINATED"):
            instance.state, instance.terminated_by = "TERMINATING", caller
            instance.keeps_volume |= call.query.get("preserveBootVolume") == "true"
        return 204, "", {}

    def _cursor(self, partition, offset):
        cursor = f"{secrets.token_hex(8)}+/=="
        self.cursors[cursor] = (partition, offset)
        return cursor

    def _open_cursor(self, body):
        if body["type"] != "AT_TIME" or not isinstance(body["partition"], str):
            raise _invalid("This server has cursors only at a time.")
        partition, since = int(body["partition"]), datetime.fromisoformat(body["time"]).timestamp()
        offset = sum(at < since for at, _ in self.fleet.partitions[partition])
        return 200, {"value": self._cursor(partition, offset)}, {}

    def _read(self, query):
        if query["cursor"] not in self.cursors:
            raise _invalid("The cursor is expired, please create a new one.")
        partition, start = self.cursors[query["cursor"]]
        batch = self.fleet.partitions[partition][start : start + int(query["limit"])]
        messages = [
            {"partition": str(partition), "key": None, "value": value, "offset": offset}
            for offset, (_, value) in enumerate(batch, start)
        ]
        return 200, messages, {"opc-next-cursor": self._cursor(partition, start + len(batch))}
