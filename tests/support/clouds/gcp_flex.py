"""Flex-start on the loopback Compute Engine: its queue, and runs that end with no notice."""

import time
from datetime import UTC, datetime

from tests.support.clouds import gcp_data as data
from tests.support.clouds.gcp_data import Refusal

# Google does not document this error, so the adapter must not rest on its code.
EXPIRED = Refusal(400, "UNDOCUMENTED", "The request was not fulfilled.", in_operation=True)


def is_flex(instance):
    return instance["scheduling"]["provisioningModel"] == "FLEX_START"


def wait_s(body):
    return int(body.get("params", {}).get("requestValidForDuration", {}).get("seconds", 0))


def run_s(body):
    return int(body["scheduling"].get("maxRunDuration", {}).get("seconds", 0))


def validate(kind, body):
    scheduling = body["scheduling"]
    if not is_flex(body):
        if wait_s(body):
            raise data.invalid("params", "Only Flex-start requests can wait.")
        return
    if "accelerators" not in kind and "guestAccelerators" not in body:
        raise data.invalid("machineType", "The machine type lacks this provisioning model.")
    if not 600 <= run_s(body) <= 7 * 86400:
        raise data.invalid("scheduling.maxRunDuration", "Must be from 600 seconds to 7 days.")
    if wait_s(body) and not 90 <= wait_s(body) <= 7200:
        raise data.invalid("params.requestValidForDuration", "Must be 0, or 90 to 7200 seconds.")
    if scheduling.get("instanceTerminationAction") not in ("DELETE", "STOP"):
        raise data.invalid("scheduling", "A limited run needs a termination action.")
    if "preemptionNoticeDuration" in scheduling:
        raise data.invalid("scheduling", "Only Spot VMs have a preemption notice.")


def _text(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")


def _earlier(text, by_s):
    return _text(datetime.fromisoformat(text).timestamp() - by_s)


class FlexStart:
    """Part of ComputeApi. Time takes effect at each call, and `pass_time` skips some of it."""

    def __init__(self):
        super().__init__()
        self.flex_capacity = {}  # (zone, machine type) -> flex machines; unlimited when absent
        self._queue = {}  # (zone, name) -> the insert's name, and when its wait is over
        self._ends_at = {}  # by (zone, name)

    def pass_time(self, seconds):
        """Brings the end of every wait and run this much nearer."""
        with self.lock:
            for key, (insert, expires_at) in self._queue.items():
                self._queue[key] = insert, expires_at - seconds
                operation = self.operations[key[0], insert]
                operation["insertTime"] = _earlier(operation["insertTime"], seconds)
            for key, ends_at in self._ends_at.items():
                self._set_end(key, ends_at - seconds)
            self.advance_flex()

    def advance_flex(self):
        with self.lock:
            for key, ends_at in list(self._ends_at.items()):
                if ends_at <= time.time():
                    self._operation(self.instances[key], "compute.instances.deferredDelete")
                    self.cut_power(self.instances[key])
                    self.remove(*key)
            for key, (_, expires_at) in list(self._queue.items()):
                if expires_at <= time.time():
                    self._leave_queue(key, EXPIRED)
                    self.remove(*key)
                elif self.has_flex_room(key[0], self.instances[key]):
                    self._leave_queue(key)
                    self.start_run(key)
                    self.power_on(self.instances[key])

    def has_flex_room(self, zone, instance):
        """A quota that is short looks the same as a zone that is full."""
        running = [self.instances[key] for key in self._ends_at]
        alike = [each for each in running if each["machineType"] == instance["machineType"]]
        limit = self.flex_capacity.get((zone, instance["machineType"].rpartition("/")[2]))
        quota = self.quotas.get("PREEMPTIBLE_NVIDIA_L4_GPUS") if _has_l4(instance) else None
        return (limit is None or len(alike) < limit) and (
            quota is None or sum(map(_has_l4, running)) < quota
        )

    def enqueue(self, key, insert):
        """The insert is not done until the machine runs, or its wait is over."""
        instance = self.instances[key]
        instance["status"] = "PENDING"
        self.operations[key[0], insert["name"]] = dict(insert)
        self._queue[key] = insert["name"], time.time() + wait_s(instance)

    def start_run(self, key):
        self.instances[key] |= {"status": "RUNNING", "lastStartTimestamp": _text(time.time())}
        self._set_end(key, time.time() + run_s(self.instances[key]))

    def withdraw(self, key):
        if key in self._queue:
            self._leave_queue(key, Refusal(409, "OPERATION_CANCELED_BY_USER", "Cancelled.", True))

    def forget_run(self, key):
        self.withdraw(key)
        self._ends_at.pop(key, None)

    def _set_end(self, key, ends_at):
        self._ends_at[key] = ends_at
        status = {"scheduling": {"terminationTimestamp": _text(ends_at)}}
        self.instances[key]["resourceStatus"] = status

    def _leave_queue(self, key, failure=None):
        insert, _ = self._queue.pop(key)
        done = {"status": "DONE", "endTime": _text(time.time())}
        self.operations[key[0], insert] |= done | (failure.as_operation() if failure else {})


def _has_l4(instance):
    return "/g2-" in instance["machineType"]
