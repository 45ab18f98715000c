"""Vast.ai on loopback, for the conformance suite and for whole jobs."""

import base64
import gzip
import shlex

from providers.base import Accelerator, Needs, Pool
from tests.support.clouds.base import CloudHarness
from tests.support.clouds.vast_api import API_KEY, VastApi, host
from tests.support.guest_machine import GuestMachine


class Harness(CloudHarness):
    name = "vast"
    pool = Pool("vast", "global", "host-1", "1x-RTX4090")
    needs = Needs(accelerators=(Accelerator("RTX4090", 1),))
    gives_notice = False

    def __enter__(self):
        self.guests = {}  # by the rental's id
        self.api = VastApi([host(1), host(2, min_bid=0.25)], self._start, self._stop)
        return self

    def __exit__(self, *_):
        self.api.stop()
        for guest in self.guests.values():
            guest.kill()

    def config(self):
        return {"api_key": API_KEY, "endpoint_url": self.api.url, "call_spacing": 0}

    def set_capacity(self, pool, capacity):
        self.api.room[int(pool.zone.removeprefix("host-"))] = capacity

    def set_fault(self, fault):
        self.api.fault = fault

    def give_notice(self, instance):
        raise NotImplementedError("Vast.ai gives none")

    def kill(self, instance):
        self.api.outbid(self.rental(instance))

    def boot_script(self, instance):
        packed = "".join(self.rental(instance)["request"]["env"].values())
        return gzip.decompress(base64.b64decode(packed)).decode()

    def leftovers(self):
        with self.api.lock:
            return [f"{rental['label']} ({rental['id']})" for rental in self.api.rentals.values()]

    def rental(self, instance):
        return next(each for each in self.api.made if each["label"].split(":")[2] == instance)

    def _start(self, rental):
        if not self.run_guests:
            return
        if rental["id"] not in self.guests:
            request = rental["request"]
            own = {"CONTAINER_ID": str(rental["id"]), "CONTAINER_API_KEY": rental["api_key"]}
            self.guests[rental["id"]] = GuestMachine(
                self.folder / str(rental["id"]),
                f"exec {shlex.join([request['onstart'], *request['args']])}\n",
                self.api.url,
                on_power_off=lambda: rental.update(actual_status="exited"),
                env=request["env"] | own,
                as_command=True,
            )
        self.guests[rental["id"]].start()

    def _stop(self, rental):
        if guest := self.guests.get(rental["id"]):
            guest.kill()
