"""Images for a cluster that has no registry, made of this machine's own programs."""

import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from workers.storage.boot import DEPENDENCIES

PAUSE = "images.test/pause:1"
WORKER = "images.test/worker:1"
DAEMON = "images.test/spot-supervisor:1"
ROOT = Path(__file__).parents[2]
_STDLIB = Path(sysconfig.get_path("stdlib"))
_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_SITE = "/opt/site-packages"
_UNUSED = re.compile(
    r"/(site-packages|test|idlelib|tkinter|ensurepip|config-[^/]*)$|\.opt-\d\.pyc$"
)
_NVIDIA_SMI = "#!/bin/sh\necho 'NVIDIA T4'\n"  # the node only claims to have GPUs
_SUPERVISORCTL = "#!/usr/local/bin/python3\nfrom supervisor.cli.main import main\nmain()\n"


class _Layer:
    def __init__(self, path):
        self.path = path
        self.tar = tarfile.open(path, "w", dereference=True)  # noqa: SIM115
        self._binaries = []
        self.copy(shutil.which("busybox"), "/bin/busybox")
        for applet in subprocess.check_output(["busybox", "--list"], text=True).split():
            if applet != "busybox":
                self.entry(f"/bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
        self.entry("/tmp", type=tarfile.DIRTYPE, mode=0o1777)
        self.write("/etc/passwd", "root:x:0:0::/root:/bin/sh\ndaemon:x:10001:10001::/:/bin/sh\n")

    def entry(self, name, data=b"", **fields):
        info = tarfile.TarInfo(name.lstrip("/"))
        for field, value in {"size": len(data), "mode": 0o755, **fields}.items():
            setattr(info, field, value)
        self.tar.addfile(info, io.BytesIO(data))

    def write(self, name, text):
        self.entry(name, text.encode())

    def copy(self, source, name, skip=None):
        def chosen(info):
            if skip and skip.search(info.name):
                return None
            info.mode |= 0o055
            if info.name.endswith(".so"):
                self._binaries.append(Path(source, Path("/", info.name).relative_to(name)))
            return info

        self.tar.add(source, name.lstrip("/"), filter=chosen)

    def add_program(self, source, name):
        self.copy(source, name)
        self._binaries.append(source)

    def add_python(self, packages):
        self.add_program(shutil.which("bash"), "/bin/bash")
        self.add_program(sys.executable, "/usr/local/bin/python3")
        self.copy(_AUTHORITIES, _AUTHORITIES)  # obstore needs them even for plain HTTP
        self.copy(_STDLIB, f"/usr/local/lib/{_STDLIB.name}", _UNUSED)
        for package in _with_dependencies(packages):
            for file in package.files:
                if file.parts[0] != ".." and file.locate().is_file():
                    self.copy(file.locate(), f"{_SITE}/{file}")

    def close(self):
        linked = subprocess.run(["ldd", *self._binaries], capture_output=True, text=True).stdout
        for library in set(re.findall(r"(/\S+) \(0x", linked)):
            is_loader = Path(library).name.startswith("ld-")
            self.copy(library, library if is_loader else f"/usr/lib/{Path(library).name}")
        self.tar.close()


def _with_dependencies(names):
    found, wanted = {}, list(names)
    while wanted:
        if (name := canonicalize_name(wanted.pop())) not in found:
            found[name] = distribution(name)
            needs = map(Requirement, found[name].requires or ())
            wanted += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return found.values()


def _fill_worker(layer):
    layer.add_python(DEPENDENCIES)
    layer.write("/usr/local/bin/nvidia-smi", _NVIDIA_SMI)


def _fill_daemon(layer):
    """What deploy/Dockerfile installs, less the clouds' SDKs."""
    needs = map(Requirement, distribution("spot-supervisor").requires)
    names = [n.name for n in needs if not (n.marker or re.match("azure|boto|google", n.name))]
    layer.add_python([*names, "kubernetes"])
    for package in ("providers", "supervisor", "workers"):
        layer.copy(ROOT / package, f"{_SITE}/{package}")
    metadata = f"Name: spot-supervisor\nVersion: {distribution('spot-supervisor').version}\n"
    layer.write(f"{_SITE}/spot_supervisor.dist-info/METADATA", metadata)
    layer.add_program(shutil.which("redis-server"), "/usr/local/bin/redis-server")
    layer.write("/usr/local/bin/supervisorctl", _SUPERVISORCTL)


_RECIPES = {
    PAUSE: (lambda _: None, ["sh", "-c", "trap exit TERM; while :; do sleep 3600 & wait; done"]),
    WORKER: (_fill_worker, ["false"]),  # a job's entrypoint must not be run
    DAEMON: (_fill_daemon, ["supervisorctl"]),
}


def build(name, folder):
    """Writes the image as `docker save` would, and returns that file."""
    fill, entrypoint = _RECIPES[name]
    layer = _Layer(folder / "layer.tar")
    fill(layer)
    layer.close()
    with layer.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    variables = ["PATH=/usr/local/bin:/bin", "PYTHONHOME=/usr/local", f"PYTHONPATH={_SITE}"]
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Entrypoint": entrypoint, "Env": [*variables, f"IMAGE={name}"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with tarfile.open(folder / "image.tar", "w") as archive:
        for part in ("layer.tar", "config.json", "manifest.json"):
            archive.add(folder / part, part)
            (folder / part).unlink()
    return folder / "image.tar"
