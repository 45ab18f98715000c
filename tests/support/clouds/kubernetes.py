"""A loopback Kubernetes whose pods run their boot script. `api` holds its records and switches."""

import json

from providers.base import Accelerator, Needs, Pool
from tests.support.clouds.azure_http import Server
from tests.support.clouds.base import FAULTS, CloudHarness
from tests.support.clouds.kubernetes_api import NAMESPACE, TOKEN, KubernetesApi, instance_of
from tests.support.guest_machine import GuestMachine

POOL = {
    "name": "a100",
    "accelerators": "A100:1",
    "cpus": 8,
    "memory": 64,
    "price": 1.2,
    "on_demand": {"price": 3.6},
}


def kubeconfig(server, token):
    return json.dumps(
        {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
    )


class Harness(CloudHarness):
    name = "kubernetes"
    pool = Pool("kubernetes", NAMESPACE, NAMESPACE, "a100")
    needs = Needs(accelerators=(Accelerator("A100", 1),))
    faults = FAULTS - {"failed_operation", "lagging_list"}  # a list is as fresh as a write
    queues = True
    removes_itself = False

    def __enter__(self):
        self.api = KubernetesApi(self._start, self._stop)
        self.guests = {}  # by the controller's instance id
        self.server = Server(self.api.answer)
        self.folder.mkdir(parents=True)
        self.kubeconfig = self.folder / "kubeconfig"
        self.kubeconfig.write_text(kubeconfig({"server": self.server.url}, TOKEN))
        return self

    def __exit__(self, *_):
        self.server.stop()
        for guest in self.guests.values():
            guest.kill()

    def config(self, **more):
        return {"kubeconfig": str(self.kubeconfig), "pools": [POOL], **more}

    def set_capacity(self, pool, capacity):
        with self.api.lock:
            self.api.capacity = capacity
            self.api.settle()

    def set_fault(self, fault):
        with self.api.lock:
            self.api.fault = fault
            self.api.settle()

    def give_notice(self, instance):
        pod = self.pod(instance)
        pod["status"]["conditions"].append({"type": "DisruptionTarget", "status": "True"})
        self.api.delete(pod)

    def kill(self, instance):
        if instance in self.guests:
            self.guests[instance].kill()
        self.api.drop(self.pod(instance))

    def boot_script(self, instance):
        return self.api.script_of(self.pod(instance))

    def leftovers(self):
        with self.api.lock:
            return [*map("pod/".__add__, self.api.pods), *map("secret/".__add__, self.api.secrets)]

    def pod(self, instance):
        with self.api.lock:
            [found] = (pod for pod in self.api.pods.values() if instance_of(pod) == instance)
            return found

    def _start(self, pod, script):
        if self.run_guests:
            name = instance_of(pod)
            self.guests[name] = GuestMachine(
                self.folder / name,
                script,
                self.server.url,
                lambda: self.api.end(pod, self.guests[name].exit_code),
                env={"SPOT_POD_IP": "127.0.0.1"},
                as_command=True,
            )
            self.guests[name].start()

    def _stop(self, pod):
        if guest := self.guests.get(instance_of(pod)):
            guest.send_sigterm()
        return guest is not None
