"""A small API server with its scheduler and kubelet. tests/clusters/ runs the real ones."""

import json
import threading
import uuid
from datetime import UTC, datetime, timedelta

from providers.base import INSTANCE_TAG
from providers.kubernetes.request import MARKET_TAG
from tests.support.clouds.azure_http import Hangup

TOKEN = "token-of-the-daemon"
NAMESPACE = "spot-jobs"
PAGE_SIZE = 5
QUOTA = "is forbidden: exceeded quota: gpus, requested: requests.nvidia.com/gpu=1, used: 8"
_REFUSALS = {
    "quota": (403, "Forbidden", f"pods {QUOTA}"),
    "throttled": (429, "TooManyRequests", "Too many requests, please try again later."),
    "forbidden": (403, "Forbidden", 'pods is forbidden: User "x" cannot create resource "pods"'),
}


def timestamp(in_s=0):
    return f"{datetime.now(UTC) + timedelta(seconds=in_s):%Y-%m-%dT%H:%M:%SZ}"


def refusal(code, reason, message):
    return code, {"kind": "Status", "code": code, "reason": reason, "message": message}, {}


def instance_of(pod):
    return pod["metadata"]["annotations"][INSTANCE_TAG]


class KubernetesApi:
    """`start(pod, script)` runs a container. `stop(pod)` says whether to wait for it."""

    def __init__(self, start, stop):
        self.pods, self.secrets = {}, {}  # by name
        self.capacity = 1000  # for spot pods
        self.fault = None
        self.refusals = {}  # by method and kind of object
        self.lock = threading.RLock()
        self.start, self.stop = start, stop

    def answer(self, call):
        if call.headers["Authorization"] != f"Bearer {TOKEN}":
            return refusal(401, "Unauthorized", "Unauthorized")
        if call.path == "/version":
            return 200, {"gitVersion": "v1.34.0"}, {}
        if call.path.endswith("/selfsubjectaccessreviews"):
            asked = call.body["spec"]["resourceAttributes"]["resource"]
            return 201, {"status": {"allowed": asked in ("pods", "secrets")}}, {}
        kind, _, name = call.path.removeprefix(f"/api/v1/namespaces/{NAMESPACE}/").partition("/")
        with self.lock:
            reply = self.refusals.get((call.method, kind)) or self._serve(call, kind, name)
            reply = json.loads(json.dumps(reply))  # as it was before the scheduler saw it
            self.settle()
        return reply

    def settle(self):
        """What the scheduler and the kubelet would do."""
        for name, pod in self.pods.items():
            status = pod["status"]
            if "nodeName" not in pod["spec"]:
                self._schedule(pod)
            if "nodeName" in pod["spec"] and status["phase"] == "Pending" and name in self.secrets:
                self.set_state(pod, "Running", running={"startedAt": timestamp()})
                self.start(pod, self.script_of(pod))

    def script_of(self, pod):
        sources = [each.get("valueFrom", {}) for each in pod["spec"]["containers"][0]["env"]]
        [source] = [each["secretKeyRef"] for each in sources if "secretKeyRef" in each]
        return self.secrets[source["name"]]["stringData"][source["key"]]

    def set_state(self, pod, phase, **state):
        container = {"name": "agent", "image": pod["spec"]["containers"][0]["image"]}
        pod["status"] |= {"phase": phase, "containerStatuses": [container | {"state": state}]}

    def end(self, pod, code):
        with self.lock:
            ending = {"exitCode": code, "finishedAt": timestamp()}
            self.set_state(pod, "Failed" if code else "Succeeded", terminated=ending)
            if "deletionTimestamp" in pod["metadata"]:
                self.drop(pod)

    def delete(self, pod, grace_s=None):
        with self.lock:
            if grace_s is None:
                grace_s = pod["spec"]["terminationGracePeriodSeconds"]
            pod["metadata"].setdefault("deletionTimestamp", timestamp(grace_s))
            if not (pod["status"]["phase"] == "Running" and self.stop(pod) and grace_s):
                self.drop(pod)

    def drop(self, pod):
        """With all that it owns."""
        with self.lock:
            self.pods.pop(pod["metadata"]["name"], None)
            for name, secret in list(self.secrets.items()):
                if any(o["uid"] == pod["metadata"]["uid"] for o in _owners(secret)):
                    del self.secrets[name]

    def _serve(self, call, kind, name):
        if call.method == "POST":
            return self._create(kind, call.body, call.query)
        if not name:
            return self._list(call.query)
        if not (pod := self.pods.get(name)):
            return refusal(404, "NotFound", f'pods "{name}" not found')
        if call.method == "DELETE":
            if self.fault == "delete_fails":
                return refusal(500, "InternalError", "etcdserver: request timed out")
            self.delete(pod, call.body.get("gracePeriodSeconds"))
        return 200, pod, {}

    def _create(self, kind, body, query):
        if kind == "pods" and self.fault in _REFUSALS:
            return refusal(*_REFUSALS[self.fault])
        stored, name = getattr(self, kind), body["metadata"]["name"]
        if name in stored and kind == "secrets" and self.fault == "lost_reply":
            raise Hangup  # or the adapter's own second try would settle it
        if name in stored:
            return refusal(409, "AlreadyExists", f'{kind} "{name}" already exists')
        given = {"uid": str(uuid.uuid4()), "namespace": NAMESPACE, "creationTimestamp": timestamp()}
        body["metadata"] |= given
        body["status"] = {"phase": "Pending"}
        if "dryRun" not in query:
            stored[name] = body
        if kind == "secrets" and self.fault == "lost_reply":
            raise Hangup
        return 201, body, {}

    def _list(self, query):
        first = int(query.get("continue", 0))
        if first and self.fault == "later_page_fails":
            return refusal(410, "Expired", "The provided continue parameter is too old")
        wanted = {tuple(term.split("=")) for term in query["labelSelector"].split(",")}
        pods = [pod for pod in self.pods.values() if wanted <= pod["metadata"]["labels"].items()]
        last = first + PAGE_SIZE
        following = {"continue": str(last)} if last < len(pods) else {}
        return 200, {"items": pods[first:last], "metadata": following}, {}

    def _schedule(self, pod):
        def is_spot(each):
            return each["metadata"]["annotations"][MARKET_TAG] == "spot"

        placed = [each for each in self.pods.values() if "nodeName" in each["spec"]]
        using = [p for p in placed if is_spot(p) and p["status"]["phase"] in ("Pending", "Running")]
        verdict = {"status": "False", "message": "0/1 nodes are available: 1 Insufficient gpu."}
        if not is_spot(pod) or len(using) < self.capacity:
            pod["spec"]["nodeName"], verdict = "node", {"status": "True"}
        since = {"type": "PodScheduled", "lastTransitionTime": timestamp()}
        pod["status"]["conditions"] = [since | verdict]


def _owners(secret):
    return secret["metadata"].get("ownerReferences", [])
