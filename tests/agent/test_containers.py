"""Jobs in containers, under a real podman with a store of its own, on images built here."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.agent.scripts import DEAF
from tests.support.waiting import free_port, wait_for
from workers.agent.nursery import is_alive
from workers.agent.runners import ContainerRunner
from workers.agent.workspace import Workspace
from workers.storage.protocol import Boot, Caching, Container, Mount, Task

PASSWORD = "registry-password"
HTPASSWD = "reader:$2b$04$/SruKiMaCabCJvjpAGvSn.wnbEtFDG6xCXwU49wMhVv3GnJQ7qsPq"
# /bin/trainer is a copy of bash, so that to the agent it is a program and not a shell.
TRAINER = """
if [ -n "$RESUME_FROM" ]; then echo "resumed at $(cat "$RESUME_FROM/step")"; exit; fi
sleep 1000 &
loader=$!
setsid sleep 1000 >/dev/null &
trap 'asked=yes' TERM
echo training
until [ -n "$asked" ]; do sleep 0.05; done
kill $loader || exit 1
mkdir "$CHECKPOINT_DIR/last"
echo 40 > "$CHECKPOINT_DIR/last/step"
touch "$CHECKPOINT_DIR/last/_SUCCESS"
echo saved
"""


def program(name):
    path = shutil.which(name)
    assert path, f"these tests need {name} on PATH"
    return path


class Podman:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "bin"
        self.bin.mkdir(parents=True)
        for name in ("podman", "runc"):
            (self.bin / name).symlink_to(program(name))
        self.registry = f"127.0.0.1:{free_port()}"
        # Podman refuses a long path for its sockets.
        self.short = Path(tempfile.mkdtemp(prefix="podman-", dir="/tmp"))
        files = {
            "CONTAINERS_STORAGE_CONF": f"""
                [storage]
                driver = "vfs"
                graphroot = "{folder}/graph"
                runroot = "{self.short}/run"
            """,
            "CONTAINERS_CONF": f"""
                [containers]
                default_ulimits = ["nofile=1024:2048", "nproc=4096:4096"]
                [engine]
                runtime = "runc"
                cgroup_manager = "cgroupfs"
                events_logger = "none"
                tmp_dir = "{self.short}/tmp"
            """,
            "CONTAINERS_REGISTRIES_CONF": f"""
                [[registry]]
                location = "{self.registry}"
                insecure = true
            """,
        }
        # With this PATH, a Docker engine on the computer that runs the tests is never found.
        self.env = {"PATH": str(self.bin)}
        for name, text in files.items():
            (folder / name).write_text(text)
            self.env[name] = str(folder / name)

    def __call__(self, *arguments, stdin=b""):
        command = [self.bin / "podman", *arguments]
        done = subprocess.run(command, env=os.environ | self.env, input=stdin, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def build(self, image, with_bash=True, with_python=False):
        bash = program("bash")
        files = {"bin/busybox": program("busybox"), "bin/trainer": bash}
        if with_python:
            files["bin/python"] = os.path.realpath(sys.executable)
        for binary in list(files.values()):
            needs = subprocess.run(["ldd", binary], capture_output=True, text=True).stdout
            files |= {library[1:]: library for library in re.findall(r"/\S+", needs)}
        if with_bash:
            files["bin/bash"] = bash
        if with_python:  # as much of the library as it needs to start
            for name in ("os.py", "encodings"):
                source = f"{sysconfig.get_path('stdlib')}/{name}"
                files[source[1:]] = source
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
            for name, source in files.items():
                archive.add(source, name)
            for name in ("cat", "ln", "mkdir", "setsid", "sh", "sleep", "tee", "touch"):
                link = tarfile.TarInfo(f"bin/{name}")
                link.type, link.linkname = tarfile.SYMTYPE, "busybox"
                archive.addfile(link)
        (self.folder / "image.tar").write_bytes(packed.getvalue())
        changes = ("--change=ENV FROM_IMAGE=yes", '--change=ENTRYPOINT ["/not/there"]')
        self("import", *changes, self.folder / "image.tar", image)
        return Container(image=image)


@pytest.fixture
def podman(tmp_path):
    podman = Podman(tmp_path / "podman")
    yield podman
    podman("rm", "--all", "--force", "--time=0")
    shutil.rmtree(podman.short, ignore_errors=True)


@pytest.fixture
def registry(podman):
    (podman.folder / "htpasswd").write_text(HTPASSWD)
    config = podman.folder / "registry.json"
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(podman.folder / "registry")}},
        "http": {"addr": podman.registry},
        "auth": {"htpasswd": {"realm": "test", "path": str(podman.folder / "htpasswd")}},
    }
    config.write_text(json.dumps(settings))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(podman.registry.split(":")[1]))) == 0

    command = [program("docker-registry"), "serve", config]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(listens, "the registry")
            yield podman.registry
        finally:
            server.kill()


def processes_in(podman):
    """Of the one running container."""
    root = psutil.Process(int(podman("ps", "--format={{.Pid}}")))
    return [root, *root.children(recursive=True)]


@pytest.mark.system
@pytest.mark.parametrize("with_bash", [True, False])
def test_a_job_in_a_container_saves_when_asked_and_resumes(podman, rig, tmp_path, with_bash):
    awkward = "$(touch injected) 'a' \"b\"\nc"
    outside = tmp_path / 'data, "raw"'
    rig.submit(
        'printf "%s|" "$FROM_IMAGE" "$AWKWARD" "$TOKEN" "${TEST_MACHINE-}"; cat /installed "$DATA"'
        '; echo > "$TMPDIR/scratch"; trainer train.sh | tee log; echo exported',
        setup="echo by setup > /installed",
        files={"train.sh": TRAINER},
        envs={"AWKWARD": awkward, "DATA": str(outside)},
        secrets={"TOKEN": "hf_very_secret"},
        mounts=(Mount(path=str(outside), archive=rig.upload({"content": "mounted\n"})),),
        container=podman.build("localhost/job:1", with_bash),
    )
    machine = rig.boot(env=podman.env)
    rig.assign(machine)
    rig.wait_log("training")
    inside = processes_in(podman)
    for namespace, shared in (("net", True), ("ipc", True), ("mnt", False), ("pid", False)):
        theirs = os.readlink(f"/proc/{inside[0].pid}/ns/{namespace}")
        assert (theirs == os.readlink(f"/proc/self/ns/{namespace}")) == shared
    assert {process.rlimit(psutil.RLIMIT_NOFILE) for process in inside[:2]} == {(2048, 2048)}
    settings = podman("inspect", f"spot-{machine.instance}")
    assert "hf_very_secret" not in settings
    assert json.loads(settings)[0]["HostConfig"]["PidsLimit"] <= 0

    rig.stop()
    ending = machine.wait_exit()
    assert (ending.kind, ending.code) == ("interrupted", 0)
    assert rig.logs(1) == f"yes|{awkward}|***||by setup\nmounted\ntraining\nsaved\n"
    assert not [process for process in inside if is_alive(process)]

    rig.assign(machine)
    machine.wait_removed()
    assert machine.report().exit.kind == "succeeded"
    assert rig.logs(2).endswith("resumed at 40\nexported\n")
    assert podman("ps", "--all", "--quiet") == ""


@pytest.mark.system
def test_a_container_ends_with_a_fence_or_its_agent_and_passes_on_a_crash(podman, rig):
    run = f'[ "$SPOT_ATTEMPT" -lt 3 ] || {{ echo broken >&2; exit 7; }}; {DEAF}'
    rig.submit(run, container=podman.build("localhost/job:1"))
    machine = rig.boot(env=podman.env)
    rig.assign(machine)
    rig.wait_log("training", attempt=1)
    first = processes_in(podman)[0]
    rig.assign(machine)
    rig.wait_log("training", attempt=2)
    assert not is_alive(first)

    second = processes_in(podman)[0]
    machine.kill_agent()
    wait_for(lambda: not is_alive(second), "the container's end")
    machine.start()
    rig.assign(machine)
    ending = machine.wait_exit()
    assert (ending.kind, ending.code) == ("crashed", 7)
    assert ending.detail.endswith("broken")


@pytest.mark.system
@pytest.mark.parametrize("password", [PASSWORD, "wrong-password"])
def test_a_private_image_is_pulled_with_a_login_that_is_not_kept(podman, registry, rig, password):
    image = podman.build(f"{registry}/team/job:1").image
    podman("push", f"--creds=reader:{PASSWORD}", image)
    podman("rmi", image)
    container = Container(image=image, username="reader", password_secret="REGISTRY")
    rig.submit("echo ran", container=container, secrets={"REGISTRY": password}, heartbeat_s=0.05)
    machine = rig.boot(env=podman.env)
    rig.assign(machine)
    machine.wait_removed()

    if password == PASSWORD:
        assert rig.logs() == "ran\n"
    else:
        assert re.search(f"cannot get the image {image}.*login", machine.report().setup_error)
    assert not list(machine.root.rglob("config.json"))


@pytest.mark.system
def test_a_container_s_folders_are_cached_for_as_long_as_its_image_is_the_same(podman, rig):
    setup = """
        [ -e /bin/tool ] || { echo building; echo tool > /bin/tool; }
        [ -e /root/.cache/model ] || echo model > /root/.cache/model
    """
    cache = Caching(owner=rig.job, paths=("/bin", "~/.cache"))
    container = podman.build("localhost/job:1")
    rig.submit("cat /bin/tool /root/.cache/model", setup=setup, container=container, cache=cache)

    def wait_note(machine, kind):
        return machine.wait_report(lambda report: kind in [note.kind for note in report.notes])

    wait_note(rig.boot(env=podman.env), "cache_stored")
    second = rig.boot(env=podman.env)
    rig.assign(second)
    assert second.wait_exit().kind == "succeeded"
    assert rig.logs().split() == ["building", "tool", "model"]
    assert "image" in second.report().startup.fetches_s

    podman.build("localhost/job:1", with_bash=False)
    report = wait_note(rig.boot(env=podman.env), "cache_stored")
    assert "image has changed" in report.notes[0].message


def test_a_machine_with_no_engine_says_what_to_do(rig, tmp_path):
    rig.submit("true", container=Container(image="localhost/job"))
    machine = rig.boot(env={"PATH": str(tmp_path)})
    assert "neither docker nor podman" in machine.wait_report(lambda r: r.setup_error).setup_error


@pytest.mark.parametrize(
    ("engine", "option"), [("docker", "--gpus=all"), ("podman", "--device=nvidia.com/gpu=all")]
)
def test_each_engine_is_asked_for_the_gpus_and_docker_hub_is_named(
    tmp_path, monkeypatch, engine, option
):
    stand_in = tmp_path / engine
    stand_in.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    boot = Boot(job="j", instance="i", bucket_url="/", cloud="local", metadata_url="", gpus=8)
    workspace, task = Workspace(tmp_path / "root"), Task(job="j", run="true")
    runner = ContainerRunner(workspace, boot, task, Container(image="pytorch/pytorch"), {})
    runner.fetch()
    runner.prepare()
    calls = {
        call.split()[0]: call.split() for call in (tmp_path / "calls").read_text().splitlines()
    }
    assert option in calls["create"]
    assert calls["pull"][-1] == "docker.io/pytorch/pytorch"


@pytest.mark.system
@pytest.mark.parametrize("by", ["py-spy", "Python's faulthandler"])
def test_a_job_that_stalls_in_a_container_leaves_its_stack_and_metrics(podman, rig, by):
    hung = "import time\ndef wait_for_data():\n    time.sleep(1000)\nwait_for_data()"
    if by != "py-spy":
        (podman.bin / "py-spy").symlink_to(program("false"))
    rig.submit(
        """echo '{"step": 1, "loss": 2.5}' >> "$SPOT_METRICS_FILE"; python -S train.py""",
        files={"train.py": hung},
        envs={"PYTHONHOME": sys.base_prefix},
        container=podman.build("localhost/job:1", with_python=True),
        stall_after_s=2,
    )
    machine = rig.boot(env=podman.env)
    rig.assign(machine)
    assert "stalled" in machine.wait_exit().detail
    assert "wait_for_data" in rig.logs().partition(f"by {by}")[2], rig.logs()
    assert machine.report().metrics == {"step": 1, "loss": 2.5}
    assert podman("ps", "--quiet") == ""
