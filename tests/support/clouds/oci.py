"""OCI on loopback, with an API key that is made for the test."""

from providers.base import Accelerator, Needs, Pool
from tests.support.clouds.base import CloudHarness
from tests.support.clouds.oci_api import Api
from tests.support.clouds.oci_data import DOMAINS, REGION
from tests.support.clouds.oci_fleet import Fleet
from tests.support.clouds.oci_identity import write_config


class Harness(CloudHarness):
    name = "oci"
    pool = Pool("oci", REGION, f"{REGION}-ad-1", "VM.GPU3.1")
    needs = Needs(accelerators=(Accelerator("V100", 1),))
    notice_is_event = True

    def __enter__(self):
        self.fleet = Fleet(self.folder / "oci-guests" if self.run_guests else None)
        self.api = Api(self.fleet)
        self.config_file = write_config(self.folder / "oci-key")
        self.settings = {}  # changes to `config`
        return self

    def __exit__(self, *_):
        self.api.server.stop()
        for instance in self.fleet.instances.values():
            instance.halt()

    def config(self):
        return {
            "regions": [REGION],
            "config_file": str(self.config_file),
            "endpoint_url": self.api.url,
            "metadata_url": "",  # each guest is given the address of its own loopback server
        } | self.settings

    def set_capacity(self, pool, capacity):
        self.fleet.capacity[DOMAINS[int(pool.zone[-1]) - 1], pool.instance_type] = capacity

    def set_fault(self, fault):
        with self.fleet.lock:
            self.api.fault = fault
            for instance in self.fleet.instances.values():
                instance.is_listed = True

    def give_notice(self, instance):
        self.fleet.announce(self.fleet.named(instance).id)

    def kill(self, instance):
        with self.fleet.lock:
            self.fleet.reclaim(self.fleet.named(instance))

    def boot_script(self, instance):
        return self.fleet.named(instance).scripts()[-1]

    def leftovers(self):
        with self.fleet.lock:
            self.fleet.settle()
            return [*(each.id for each in self.fleet.present()), *self.fleet.volumes]
