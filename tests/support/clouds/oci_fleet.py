"""The loopback tenancy's instances, their boot volumes, and the stream that warns of eviction."""

import email
import gzip
import itertools
import json
import shlex
import threading
import time
from base64 import b64decode, b64encode
from datetime import UTC, datetime

from tests.support.clouds.oci_data import COMPARTMENT
from tests.support.clouds.oci_http import Server
from tests.support.clouds.oci_identity import Refusal, identity_files
from tests.support.guest_machine import GuestMachine

PREEMPTION = "com.oraclecloud.computeapi.instancepreemptionaction"


def rfc3339(at):
    return f"{datetime.fromtimestamp(at, UTC):%FT%T.%f}"[:-3] + "Z"


class Instance:
    def __init__(self, number, details, address):
        self.id = f"ocid1.instance.oc1.iad.aaaa{number}"
        self.details, self.address = details, address
        self.name = details["freeformTags"].get("spot-supervisor-instance")
        self.place = (details["availabilityDomain"], details["shape"])
        self.is_preemptible = "preemptibleInstanceConfig" in details
        self.created_at = time.time()
        self.state = "PROVISIONING"
        self.is_listed = True
        self.fault = None  # why it will never start
        self.keeps_volume = False
        self.terminated_by = None
        self.guest = self.metadata = None

    def json(self):
        blank = {"preemptibleInstanceConfig": None, "shapeConfig": {"ocpus": 6, "memoryInGBs": 90}}
        own = {"id": self.id, "lifecycleState": self.state, "timeCreated": rfc3339(self.created_at)}
        return blank | self.details | own

    def scripts(self):
        """As cloud-init finds them in the user data."""
        data = gzip.decompress(b64decode(self.details["metadata"]["user_data"]))
        parts = email.message_from_bytes(data).get_payload()
        assert {part.get_content_type() for part in parts} == {"text/x-shellscript"}
        parts.sort(key=lambda part: part.get_filename())
        return [part.get_payload(decode=True).decode() for part in parts]

    def serve_metadata(self):
        paths = {f"identity/{name}": text for name, text in identity_files(self.id).items()}
        paths |= {"instance/id": self.id, "vnics/": [{"privateIp": self.address}]}

        def answer(call):
            if call.headers["Authorization"] != "Bearer Oracle":
                return 401, "Unauthorized", {}
            found = paths.get(call.path.removeprefix("/opc/v2/"))
            return (200, found, {}) if found else (404, "Not Found", {})

        self.metadata = Server(answer)
        return self.metadata.url

    def boot(self, root):
        *first, last = (f"bash -c {shlex.quote(script)}" for script in self.scripts())
        script = "\n".join([*first, f"exec {last}"])
        self.guest = GuestMachine(root, script, self.serve_metadata(), self._stopped).start()

    def stop(self):
        self.guest.kill()
        self.state = "STOPPED"

    def start_again(self):
        self.state = "RUNNING"
        self.guest.start()

    def halt(self):
        if self.guest:
            self.guest.kill()
        if metadata := self.metadata:
            self.metadata = None
            metadata.stop()

    def _stopped(self):
        if self.state in ("PROVISIONING", "RUNNING"):
            self.state = "STOPPED"


class Fleet:
    """A passing state lasts until the next look, so that no test waits for time."""

    def __init__(self, guests_folder):
        self.lock = threading.RLock()
        self.instances = {}  # by OCID
        self.volumes = {}
        self.tokens = {}
        self.capacity = {}
        self.partitions = [[], []]  # of the stream: (time, value)
        self._guests_folder = guests_folder
        self._numbers = itertools.count(1)

    def named(self, name):
        return next(each for each in reversed(self.instances.values()) if each.name == name)

    def present(self):
        return [each for each in self.instances.values() if each.state != "TERMINATED"]

    def settle(self):
        for each in self.present():
            if each.state == "PROVISIONING":
                each.state = "TERMINATING" if each.fault else "RUNNING"
            elif each.state == "TERMINATING":
                self.end(each)

    def launch(self, details, fault=None):
        place = (details["availabilityDomain"], details["shape"])
        taken = sum(each.is_preemptible and each.place == place for each in self.present())
        if "preemptibleInstanceConfig" in details and taken >= self.capacity.get(place, 1e9):
            raise Refusal(500, "InternalError", "Out of host capacity.")
        used = {each.address for each in self.present()}
        address = next(a for n in itertools.count(2) if (a := f"127.0.0.{n}") not in used)
        instance = Instance(next(self._numbers), details, address)
        instance.fault, instance.keeps_volume = fault, bool(fault)
        self.instances[instance.id] = instance
        volume = instance.id.replace("instance", "bootvolume")
        self.volumes[volume] = {
            "id": volume,
            "displayName": f"{details['displayName']} (Boot Volume)",
            "freeformTags": {},
            "lifecycleState": "AVAILABLE",
            "timeCreated": rfc3339(instance.created_at),
            "attachedTo": instance.id,
        }
        if self._guests_folder and not fault:
            instance.boot(self._guests_folder / instance.id)
        return instance

    def end(self, instance):
        instance.halt()
        instance.state = "TERMINATED"
        for volume in list(self.volumes.values()):
            if volume["attachedTo"] == instance.id:
                volume["attachedTo"] = None
                if not instance.keeps_volume:
                    del self.volumes[volume["id"]]

    def reclaim(self, instance):
        if instance.is_preemptible and not instance.fault:
            action = instance.details["preemptibleInstanceConfig"]["preemptionAction"]
            instance.keeps_volume = action["preserveBootVolume"]
        self.end(instance)

    def announce(self, cloud_id, at=None, partition=1, kind=PREEMPTION):
        at = at or time.time()
        data = {
            "compartmentId": COMPARTMENT,
            "resourceId": cloud_id,
            "additionalDetails": {"preemptionAction": "TERMINATE"},
        }
        event = {"eventType": kind, "source": "ComputeApi", "eventTime": rfc3339(at), "data": data}
        self.publish(json.dumps(event), at, partition)

    def publish(self, text, at=None, partition=1):
        self.partitions[partition].append((at or time.time(), b64encode(text.encode()).decode()))
