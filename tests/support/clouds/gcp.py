"""Google Cloud on loopback: its API, and for each machine a metadata server and a real guest."""

import itertools
import json
import threading

from providers.base import INSTANCE_TAG, Accelerator, Needs, Pool
from providers.gcp.shapes import Shape
from tests.support.clouds import gcp_data as data
from tests.support.clouds.base import CloudHarness
from tests.support.clouds.gcp_api import LOST_REPLY, WORKER_TOKEN, ComputeApi, QuietHandler, serve
from tests.support.guest_machine import GuestMachine

_OUTAGES = {
    None: {},
    "quota": {"insert": data.no_quota()},
    "throttled": {"insert": data.throttled()},
    "forbidden": {"insert": data.forbidden("compute.instances.create")},
    "failed_operation": {"insert": data.no_capacity()},
    "lost_reply": {"insert": LOST_REPLY},
    "delete_fails": {"delete": data.unavailable()},
    "later_page_fails": {"later_page": data.unavailable()},
    "lagging_list": {},
}


class MetadataServer:
    """One machine's. `values` holds what lies under instance/."""

    def __init__(self, address):
        token = {"access_token": WORKER_TOKEN, "expires_in": 3599, "token_type": "Bearer"}
        values = self.values = {
            "preempted": "FALSE",
            "maintenance-event": "NONE",
            "network-interfaces/0/ip": address,
            "service-accounts/default/token": json.dumps(token),
        }

        class Handler(QuietHandler):
            def do_GET(self):
                value = values.get(self.path.removeprefix("/computeMetadata/v1/instance/"))
                if self.headers.get("Metadata-Flavor") != "Google":
                    self.reply(403, "Missing Metadata-Flavor:Google header.")
                else:
                    self.reply(404 if value is None else 200, value or "")

        self._server = serve(Handler)
        self.url = self._server.url

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Harness(CloudHarness):
    name = "gcp"
    pool = Pool("gcp", "us-central1", "us-central1-a", "g2-standard-4")
    needs = Needs(accelerators=(Accelerator("L4", 1),))

    def __enter__(self):
        self.api = ComputeApi(self._power_on, self._power_off, self._cut_power)
        self.guests = {}  # by instance id, as are the next two
        self._received = {}
        self._metadata = {}
        return self

    def __exit__(self, *_):
        self.api.close()
        for guest in self.guests.values():
            guest.kill()
        for server in self._metadata.values():
            server.close()

    def config(self):
        """Plain HTTP makes the adapter anonymous, so it never looks for credentials."""
        return {
            "project": data.PROJECT,
            "regions": [self.pool.region],
            "service_account": data.WORKER,
            "endpoint_url": self.api.url,
            "metadata_url": "",  # each guest is given its own, on loopback
        }

    def set_capacity(self, pool, capacity):
        self.api.capacity[pool.zone, Shape.parse(pool.instance_type).machine_type] = capacity

    def set_flex_capacity(self, pool, capacity):
        machine_type = Shape.parse(pool.instance_type).machine_type
        self.api.flex_capacity[pool.zone, machine_type] = capacity

    def set_fault(self, fault):
        self.api.outages = dict(_OUTAGES[fault])
        self.api.lagging = fault == "lagging_list"
        self.api.unlisted.clear()

    def give_notice(self, instance):
        self.metadata(instance).values["preempted"] = "TRUE"

    def kill(self, instance):
        self._cut_power(self.received(instance))
        self.api.preempt(*self.key(instance))

    def boot_script(self, instance):
        items = self.received(instance)["metadata"]["items"]
        return next(item["value"] for item in items if item["key"] == "startup-script")

    def leftovers(self):
        with self.api.lock:
            kinds = {"instances": self.api.instances, "disks": self.api.disks}
            return [
                f"{z}/{kind}/{name}" for kind, held in kinds.items() for z, name in sorted(held)
            ]

    def received(self, instance):
        """The machine as the cloud holds it, or last held it."""
        return self._received[instance]

    def key(self, instance):
        machine = self.received(instance)
        return machine["zone"].rpartition("/")[2], machine["name"]

    def metadata(self, instance):
        with self.api.lock:
            if instance not in self._metadata:
                self._metadata[instance] = MetadataServer(_address(self.received(instance)))
            return self._metadata[instance]

    def _power_on(self, machine):
        instance = machine["labels"][INSTANCE_TAG]
        taken = set(map(_address, self.api.instances.values()))
        addresses = (f"127.0.{n // 250}.{n % 250 + 1}" for n in itertools.count())
        machine["networkInterfaces"][0]["networkIP"] = next(a for a in addresses if a not in taken)
        self._received[instance] = machine
        if self.run_guests:
            self.guests[instance] = GuestMachine(
                self.folder / f"{instance}-{machine['id']}",
                self.boot_script(instance),
                self.metadata(instance).url,
                on_power_off=lambda: machine.update(status="TERMINATED"),
            ).start()

    def _cut_power(self, machine):
        if guest := self.guests.get(machine["labels"][INSTANCE_TAG]):
            guest.kill()

    def _power_off(self, machine, then):
        if guest := self.guests.get(machine["labels"][INSTANCE_TAG]):
            threading.Thread(target=lambda: (guest.shut_down(), then()), daemon=True).start()
        else:
            then()


def _address(machine):
    return machine["networkInterfaces"][0].get("networkIP")
