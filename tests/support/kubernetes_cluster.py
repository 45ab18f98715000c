"""A real Kubernetes of one node, with a kubelet and containerd. Needs root and cgroup v1.

It lives in the caller's network namespace, which must be a private one, and in mount, process and
cgroup namespaces of its own. deploy/kubernetes/access.yaml is applied as it stands, and `config()`
uses the account that it makes, so every test also shows that the shipped role is enough.
"""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from providers.registry import open_provider, settings_model
from tests.support import kubernetes_images as images
from tests.support.clouds.kubernetes import kubeconfig
from tests.support.clusters import require_private_network
from tests.support.waiting import wait_for

ADDRESS = "10.244.0.1"  # the caller's, as pods reach it
NAMESPACE = "spot-jobs"
GPUS = 2
MANIFESTS = images.ROOT / "deploy/kubernetes"
_SERVICE_ADDRESS = "10.96.0.1"  # where pods look for the API server
_BRIDGE = "kube0"
_PROGRAMS = images.ROOT / ".tools/kubernetes/bin"
_START_LIMIT_S = 400
_CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "FOLDER/cni" }}
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "bridge": _BRIDGE,
    "ipam": {
        "type": "host-local",
        "subnet": "10.244.0.0/24",
        "routes": [{"dst": f"{_SERVICE_ADDRESS}/32", "gw": ADDRESS}],
    },
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "cgroupfs",
    "failCgroupV1": False,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "registerWithTaints": [{"key": "example.com/spot", "effect": "NoSchedule"}],
    "volumePluginDir": "/run/volume-plugins",
    "evictionHard": {"memory.available": "1Mi"},
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}


class KubernetesCluster:
    """Its node claims two GPUs. `volume` is a folder that pods see at the same path."""

    def __init__(self, folder):
        self.folder = folder
        self.volume = folder / "volume"
        self.env = {}

    def __enter__(self):
        require_private_network()
        if ":memory:" not in Path("/proc/self/cgroup").read_text():
            pytest.skip("the Kubernetes rig needs a host with cgroup v1")
        assert (_PROGRAMS / "kubelet").exists(), "run scripts/install-cluster-tools.sh first"
        with ExitStack() as stack:
            self._write_files()
            self._add_bridge(stack)
            self._start(stack)
            try:
                self._furnish()
            except BaseException:
                self.print_logs()
                raise
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure, *_):
        with self._stack:
            if failure:
                self.print_logs()

    def config(self, pool=None, **settings):
        """One pool, in which a pod takes one GPU."""
        pool = {
            "name": "t4",
            "accelerators": "T4:1",
            "cpus": 0.1,
            "memory": 1,
            "node_selector": {"example.com/pool": "spot"},
            "tolerations": [{"key": "example.com/spot", "operator": "Exists"}],
            "priority_class": "spot-preemptible",
            **(pool or {}),
        }
        return {
            "kubeconfig": str(self.folder / "daemon.conf"),
            "namespace": NAMESPACE,
            "service_account": "spot-worker",
            "image": images.WORKER,
            "volumes": [{"claim": "shared", "path": str(self.volume)}],
            "pools": [pool],
            **settings,
        }

    def provider(self, pool=None, **settings):
        settings = settings_model("kubernetes")(**self.config(pool, **settings))
        return open_provider("kubernetes", settings, "test")

    def preempt(self, gpus=GPUS):
        """Starts a pod of ordinary priority, which keeps its GPUs until `make_room`."""
        limits = {"nvidia.com/gpu": gpus}
        container = {"name": "urgent", "image": images.PAUSE, "resources": {"limits": limits}}
        spec = {"containers": [container], "tolerations": [{"operator": "Exists"}]}
        self.apply("Pod", "urgent", "default", spec=spec)

    def wait_preempted(self):
        def runs():
            return self.get("pod", "urgent", "-n", "default")["status"]["phase"] == "Running"

        wait_for(runs, "the urgent pod to run", _START_LIMIT_S)

    def make_room(self):
        self.kubectl("delete", "pod", "urgent", "-n", "default", "--ignore-not-found")

    def leftovers(self):
        return self.kubectl("get", "pods,secrets", "-n", NAMESPACE, "-o", "name").split()

    def wait_clean(self):
        wait_for(lambda: not self.leftovers(), lambda: f"these to go: {self.leftovers()}", 180)

    def kubectl(self, *words, text=None, check=True):
        """As the cluster's administrator."""
        command = [_PROGRAMS / "kubectl", "--kubeconfig=admin.conf", "--cache-dir=cache", *words]
        done = subprocess.run(
            command, cwd=self.folder, input=text, capture_output=True, text=True, timeout=300
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "-o", "json"))

    def apply(self, kind, name, namespace=NAMESPACE, **fields):
        metadata = {"name": name, "namespace": namespace}
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}
        self.kubectl("apply", "--validate=false", "-f", "-", text=json.dumps(manifest))

    def load_image(self, name):
        archive = images.build(name, self.folder)
        [init] = psutil.Process(self._process.pid).children()
        inside = ["nsenter", f"--target={init.pid}", "--mount", "--pid"]
        load = ["ctr", "--connect-timeout=120s", "-n", "k8s.io", "images", "import", archive]
        subprocess.run([*inside, *load], check=True, stdout=subprocess.DEVNULL)
        archive.unlink()

    def write_kubeconfig(self, name, token):
        cluster = {"server": f"https://{ADDRESS}", "certificate-authority": "certs/apiserver.crt"}
        (self.folder / name).write_text(kubeconfig(cluster, token))
        return str(self.folder / name)

    def print_logs(self):
        for log in sorted(self.folder.glob("*.log")):
            print(f"== {log.name}\n{log.read_text(errors='replace')[-2500:]}")
        print(self.kubectl("get", "events,pods", "-A", check=False)[-8000:])

    def _write_files(self):
        for folder in (self.folder / "cni", self.volume):
            folder.mkdir(parents=True)
        token = secrets.token_hex(16)
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        for name, text in {
            "accounts.key": key.decode(),
            "tokens.csv": f"{token},admin,admin,system:masters\n",
            "containerd.toml": _CONTAINERD.replace("FOLDER", str(self.folder)),
            "cni/pods.conf": json.dumps(_NETWORK),
            "kubelet.json": json.dumps(_KUBELET),
        }.items():
            (self.folder / name).write_text(text)
        self.write_kubeconfig("admin.conf", token)

    def _add_bridge(self, stack):
        def ip(words):
            subprocess.run(["ip", *words.split()], check=True)

        ip(f"link add {_BRIDGE} address 02:00:00:00:00:01 up type bridge")
        stack.callback(ip, f"link delete {_BRIDGE}")
        ip(f"address add {ADDRESS}/24 dev {_BRIDGE}")
        ip(f"address add {_SERVICE_ADDRESS}/32 dev {_BRIDGE}")

    def _start(self, stack):
        cgroups = _make_cgroups(stack)
        enter = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
        unshare = ["unshare", "-muiCpf", "--mount-proc", "--kill-child"]
        node = ["bash", Path(__file__).with_name("kubernetes_node.sh"), ADDRESS, _SERVICE_ADDRESS]
        # If the tests are killed, so is the cluster.
        command = ["setpriv", "--pdeathsig=KILL", *unshare, *node, *cgroups]
        with (self.folder / "node.log").open("w") as log:
            self._process = subprocess.Popen(
                ["sh", "-ec", enter, "enter", *cgroups.values(), "--", *command],
                cwd=self.folder,
                env={"PATH": f"{_PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin", "GOGC": "200"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)

    def _await(self, what, condition):
        def holds():
            assert self._process.poll() is None, "the cluster has stopped"
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)  # each look starts a kubectl, which is dear
            return condition()

        return wait_for(holds, what, _START_LIMIT_S)

    def _furnish(self):
        self._await("a certificate", (self.folder / "certs/apiserver.crt").exists)
        self.load_image(images.PAUSE)
        self.load_image(images.WORKER)
        self._await("the API", lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok")
        (self.folder / "api-is-ready").touch()

        self.kubectl("apply", "--validate=false", "-f", MANIFESTS / "access.yaml")
        account = ["spot-supervisor", "-n", "spot-supervisor", "--duration=6h"]
        self.write_kubeconfig("daemon.conf", self.kubectl("create", "token", *account).strip())
        size, modes = {"storage": "1Gi"}, ["ReadWriteMany"]
        volume = {"capacity": size, "accessModes": modes, "hostPath": {"path": str(self.volume)}}
        self.apply("PersistentVolume", "shared", spec=volume)
        claim = {"resources": {"requests": size}, "accessModes": modes}
        self.apply("PersistentVolumeClaim", "shared", spec=claim)

        self._await("the node", lambda: self.get("nodes")["items"])
        gpus = {"nvidia.com/gpu": str(GPUS)}
        patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
        self.kubectl("patch", "node", "node", "--subresource=status", "-p", patch)
        self._await("it to be ready", lambda: len(self.get("node", "node")["spec"]["taints"]) == 1)


def _make_cgroups(stack):
    """A child of our own cgroup in each v1 hierarchy, by the options that mount that hierarchy."""
    cgroups = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            continue
        parent = Path("/sys/fs/cgroup", controllers.removeprefix("name="), path.lstrip("/"))
        child = parent / f"test-kubernetes-{os.getpid()}"
        child.mkdir()
        stack.callback(wait_for, lambda child=child: _remove_cgroup(child), f"{child} to empty")
        if controllers == "cpuset":
            for name in ("cpuset.cpus", "cpuset.mems"):
                (child / name).write_text((parent / name).read_text())
        if "cpu" in controllers.split(","):  # or its dozen processes would count as one
            (child / "cpu.shares").write_text(str(12 * 1024))
        cgroups[controllers.replace("name=", "none,name=")] = child
    return cgroups


def _remove_cgroup(cgroup):
    with suppress(OSError):
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)
    return not cgroup.exists()
