"""The boot script, run for real on a confined machine."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from providers.base import KEY_PLACEHOLDER
from providers.local.metadata import MetadataServer
from tests.support.guest_machine import GuestMachine
from tests.support.launching import JOB, JOB_KEY, wait_for_report
from tests.support.waiting import wait_for
from workers.storage import boot, protocol
from workers.storage.bucket import Bucket
from workers.storage.sealing import seal

# Stands in for the agent where a test needs it to behave in a certain way.
RECORDER = """
import json, os, shutil, signal, sys, time
def record(**facts):
    with open(sys.argv[2] + "/starts", "a") as starts:
        print(json.dumps(facts), file=starts)
signal.signal(signal.SIGTERM, lambda *_: (record(stopped=True), sys.exit(0)))
record(
    boot=json.load(open(sys.argv[1])),
    env=dict(os.environ),
    sigint_ignored=signal.getsignal(signal.SIGINT) == signal.SIG_IGN,
)
"""


class Machine:
    def __init__(self, folder, metadata):
        self.root = folder / "root"
        self.bucket = Bucket(str(folder / "bucket"))
        self.metadata = metadata
        self.guest = None

    def store(self, agent=None, **task_fields):
        bundle = boot.bundle()
        if agent:
            buffer = io.BytesIO()
            with zipfile.ZipFile(io.BytesIO(bundle)) as real, zipfile.ZipFile(buffer, "w") as new:
                for name in real.namelist():
                    new.writestr(
                        name, agent if name == "workers/agent/__main__.py" else real.read(name)
                    )
            bundle = buffer.getvalue()
        sha256 = hashlib.sha256(bundle).hexdigest()
        self.bucket.put(boot.bundle_key(sha256), bundle)
        task = protocol.Task(job=JOB, **{"run": "true", "waiting_poll_s": 0.05} | task_fields)
        self.bucket.put(protocol.task_key(JOB), protocol.encode(task))
        return sha256

    def start(self, sha256, fields=None, index=None, **guest_options):
        defaults = {"job": JOB, "instance": "m-1", "cloud": "aws", "metadata_url": ""}
        record = protocol.Boot(bucket_url=self.bucket.url, **defaults | (fields or {}))
        script = boot.boot_script(record, sha256, KEY_PLACEHOLDER, index)
        script = script.replace(KEY_PLACEHOLDER, JOB_KEY)
        self.guest = GuestMachine(self.root, script, self.metadata.url, **guest_options).start()

    def starts(self, at_least):
        path = self.root / "var/lib/spot-supervisor/work/starts"

        def lines():
            found = path.read_text().splitlines() if path.exists() else []
            return len(found) >= at_least and [json.loads(line) for line in found]

        return wait_for(lines, self.guest.console)

    def assign(self, number):
        attempt = protocol.Assignment(number=number, members=("m-1",), addresses=("127.0.0.1",))
        control = protocol.Control(revision=number, attempt=attempt)
        self.bucket.put(protocol.control_key(JOB), protocol.encode(control))

    def wait_for_report(self, condition):
        return wait_for_report(self.bucket, "m-1", condition, "what the test expects")

    def wait_for_power_off(self):
        wait_for(self.guest.powered_off.is_set, self.guest.console)
        return self.guest.console()


@pytest.fixture
def machine(tmp_path):
    with MetadataServer(on_remove=(tmp_path / "deleted").touch) as metadata:
        threading.Thread(target=metadata.serve_forever, args=[0.02], daemon=True).start()
        machine = Machine(tmp_path, metadata)
        yield machine
        if machine.guest:
            machine.guest.kill()
        metadata.shutdown()


def test_the_bundle_depends_on_the_source_alone():
    archive = zipfile.ZipFile(io.BytesIO(boot.bundle()))
    assert {"workers/agent/main.py", "workers/clouds/aws.py"} <= set(archive.namelist())
    assert archive.namelist() == sorted(archive.namelist(), key=Path)
    assert {entry.date_time for entry in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}
    assert all(name.endswith(".py") for name in archive.namelist())


def test_the_script_fits_ec2s_user_data_with_another_clouds_credentials_in_it():
    sealed = seal({"service_account_key": "k" * 3000}, JOB_KEY)
    record = protocol.Boot(
        job=JOB,
        instance="m" * 40,
        bucket_url="gs://bucket",
        sealed_bucket_options=sealed,
        cloud="aws",
        metadata_url="",
    )
    assert len(boot.boot_script(record, "0" * 64, KEY_PLACEHOLDER, None).encode()) < 14 * 1024


def test_the_agent_gets_its_boot_data_as_text_and_a_clean_start(machine):
    settings = {"odd": 'it\'s $(touch run) `touch run` "{{boot}}"\n\\1 é'}
    machine.start(machine.store(RECORDER + "time.sleep(600)"), {"cloud_settings": settings})

    (start,) = machine.starts(1)
    assert start["boot"]["cloud_settings"] == settings
    assert start["env"]["SPOT_JOB_KEY"] == JOB_KEY
    assert not start["env"].keys() & {"PYTHONPATH", "VIRTUAL_ENV", "SPOT_ROOT"}
    assert start["env"]["FROM_PROFILE"] == "yes"
    assert not start["sigint_ignored"]
    assert not (machine.root / "var/lib/spot-supervisor/venv").exists()
    assert (machine.root / "var/lib/spot-supervisor/key").stat().st_mode & 0o077 == 0
    assert JOB_KEY not in machine.guest.console()


def test_a_reboot_stops_the_agent_in_order_and_starts_it_again_without_the_bucket(machine):
    sha256 = machine.store(RECORDER + "time.sleep(600)")
    machine.start(sha256)
    machine.starts(1)
    machine.guest.shut_down(grace_s=60)
    machine.bucket.delete([boot.bundle_key(sha256)])
    machine.guest.start()

    assert [start.get("stopped") for start in machine.starts(3)] == [None, True, None]
    assert "removing" not in machine.guest.console()


def test_after_a_hard_reset_setup_runs_again_before_the_next_attempt(machine, tmp_path):
    mounted = machine.root / "run/mounted"  # gone at each boot
    run = f"""
        [ -e {mounted} ] && touch "$CHECKPOINT_DIR/notes"
        [ $SPOT_ATTEMPT = 2 ] || sleep 600
        [ -e {mounted} ]
    """
    saves = tmp_path / "saves"
    machine.start(machine.store(setup=f"touch {mounted}", run=run, checkpoint_dir=str(saves)))
    machine.assign(1)
    wait_for((saves / "notes").exists, machine.guest.console)
    torn = machine.root / "var/lib/spot-supervisor/work/job/python/torn"
    torn.mkdir(parents=True)
    machine.guest.kill()
    machine.guest.start()
    machine.assign(2)

    report = machine.wait_for_report(lambda r: r.setup_error or (r.attempt == 2 and r.exit))
    assert (report.setup_error, report.exit.kind) == (None, "succeeded")
    assert "was reset without warning" in report.notes[0].message
    assert not torn.exists()


def test_a_reboot_during_an_attempt_stores_the_save_and_keeps_the_machine(machine):
    run = """
        [ -z "$RESUME_FROM" ] || exit 0
        trap 'mkdir "$CHECKPOINT_DIR/step-1"; touch "$CHECKPOINT_DIR"/step-1/_SUCCESS; exit' TERM
        reboot
        sleep 600
    """
    machine.start(machine.store(run=run))
    machine.assign(1)
    back = machine.wait_for_report(lambda r: r.leaving or (r.reboots and r.ready_at))
    assert (back.leaving, back.exit.kind, back.commit.name) == (None, "interrupted", "step-1")
    machine.assign(2)
    assert machine.wait_for_report(lambda r: r.attempt == 2 and r.exit).exit.kind == "succeeded"


@pytest.mark.system
def test_a_setup_that_reboots_every_time_is_never_ready_and_fails_in_the_end(machine, tmp_path):
    machine.start(machine.store(setup=f"echo ran >>{tmp_path}/runs; reboot"))
    report = machine.wait_for_report(lambda r: r.leaving or r.ready_at)
    assert "has rebooted 4 times" in report.setup_error
    assert (tmp_path / "runs").read_text() == "ran\n" * 4
    machine.wait_for_power_off()


def test_a_machine_without_its_gpus_says_so_and_goes_before_setup_runs(machine, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Tesla T4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    path = f"{tmp_path}:{machine.root}/sbin:{Path(sys.executable).parent}:/usr/bin:/bin"
    sha256 = machine.store(setup=f"touch {tmp_path}/ran")
    machine.start(sha256, {"gpus": 4, "accelerator": "T4"}, env={"PATH": path})

    report = machine.wait_for_report(lambda r: r.leaving or r.ready_at)
    assert report.unfit == "it was bought with 4 x T4, and has 1 x Tesla T4"
    machine.wait_for_power_off()
    assert not (tmp_path / "ran").exists()


def test_a_driver_that_setup_installs_is_checked_before_the_machine_is_ready(machine):
    program = machine.root / "sbin/nvidia-smi"
    setup = f"printf '#!/bin/sh\\necho NVIDIA L4' >{program}; chmod +x {program}"
    sha256 = machine.store()
    machine.bucket.delete([protocol.task_key(JOB)])  # which holds the agent back
    machine.start(sha256, {"gpus": 1, "accelerator": "T4"})
    program.unlink()
    machine.store(setup=setup)

    report = machine.wait_for_report(lambda r: r.leaving or r.ready_at)
    assert report.unfit.startswith("it was bought with 1 x T4, and has ")


def test_upgrades_are_turned_off_and_a_shutdown_stops_the_agent_before_any_session(machine):
    (machine.root / "etc/apt/apt.conf.d").mkdir(parents=True)
    machine.start(machine.store(RECORDER + "time.sleep(600)"))
    machine.starts(1)
    etc = machine.root / "etc"
    assert 'APT::Periodic::Enable "0";' in (etc / "apt/apt.conf.d/99spot-supervisor").read_text()
    # systemd stops units in the reverse of this order.
    ordering = (etc / "systemd/system/scope.d/spot-agent.conf").read_text()
    assert ordering == "[Unit]\nBefore=spot-agent.service\n"
    # Or the trainer would get SIGTERM from systemd, before the agent has reported.
    assert "\nKillMode=mixed\n" in (etc / "systemd/system/spot-agent.service").read_text()
    unit = (etc / "systemd/system/spot-agent.service").read_text()
    [after] = [line.split() for line in unit.splitlines() if line.startswith("After=")]
    assert {"dlami-nvme.service", "sku-customizations.service"} <= set(after)


def test_an_agent_that_keeps_crashing_has_its_machine_deleted_not_just_stopped(machine, tmp_path):
    machine.start(machine.store(RECORDER + "sys.exit(1)"), {"cloud": "local"})
    wait_for((tmp_path / "deleted").exists, machine.guest.console)
    assert len(machine.starts(5)) == 5
    assert not (machine.root / "run/power-off").exists()


def test_a_bundle_that_was_altered_is_not_run(machine):
    sha256 = machine.store()
    machine.bucket.put(boot.bundle_key(sha256), boot.bundle() + b"more")
    machine.start(sha256)
    assert "is not what the controller stored" in machine.wait_for_power_off()
    assert not (machine.root / "var/lib/spot-supervisor/code").exists()


def test_without_a_bundle_the_clouds_own_command_deletes_the_machine(machine, tmp_path):
    machine.start("0" * 64, {"cloud_settings": {"remove_command": f"touch {tmp_path}/deleted"}})
    wait_for((tmp_path / "deleted").exists, machine.guest.console)
    assert "cannot fetch the agent" in machine.guest.console()


def test_a_boot_that_hangs_removes_its_machine(machine):
    (Path(machine.bucket.url) / "agents").mkdir()
    os.mkfifo(Path(machine.bucket.url) / boot.bundle_key("0" * 64))
    machine.start("0" * 64, env={"SPOT_BOOT_LIMIT_S": "1"})
    assert "did not boot in 1 seconds" in machine.wait_for_power_off()


@pytest.mark.system
def test_sealed_credentials_open_a_bucket_in_another_cloud(machine):
    from tests.support.clouds.aws_s3 import LoopbackS3  # moto takes seconds to import

    with LoopbackS3() as s3:
        machine.bucket = s3.bucket()
        sealed = seal({"access_key_id": "SCOPED", "secret_access_key": "testing"}, JOB_KEY)
        fields = {"bucket_options": s3.options, "sealed_bucket_options": sealed}
        machine.start(machine.store(), fields)
        wait_for_report(machine.bucket, "m-1", lambda report: report.ready_at, "ready")
    assert ("SCOPED", "GET", "agents") in {(c.access_key, c.method, c.key[:6]) for c in s3.calls}


def repack(name, index):
    """Put an installed distribution back into a wheel, and those that it needs."""
    installed = distribution(name)
    tag = installed.read_text("WHEEL").split("Tag: ")[1].split()[0]
    folder = index / name.replace("_", "-")
    folder.mkdir(parents=True, exist_ok=True)
    wheel = f"{name.replace('-', '_')}-{installed.version}-{tag}.whl"
    (folder / "index.html").write_text(f'<a href="{wheel}">{wheel}</a>')
    with zipfile.ZipFile(folder / wheel, "w") as archive:
        for file in installed.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                archive.write(file.locate(), str(file))
    for needed in map(Requirement, installed.requires or []):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            repack(needed.name, index)


@pytest.mark.system
def test_a_bare_image_gets_one_environment_for_the_agent_and_one_for_the_job(machine, tmp_path):
    for name in boot.DEPENDENCIES:
        repack(name, tmp_path / "index")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    bare = tmp_path / "bare/bin/python3"
    sha256 = machine.store()
    setup = f"pip install -qi {(tmp_path / 'index').as_uri()} tenacity; pip freeze >{tmp_path}/seen"
    task = protocol.Task(job=JOB, run="true", setup=setup)
    machine.bucket.put(protocol.task_key(JOB), protocol.encode(task))

    index = (tmp_path / "index").as_uri()
    machine.start(sha256, index=index, python=bare, env={"PIP_NO_INDEX": "0"})

    wait_for_report(machine.bucket, "m-1", lambda report: report.ready_at, "ready")
    assert list(machine.root.glob("var/lib/spot-supervisor/venv/lib/*/site-packages/obstore"))
    assert list(machine.root.glob("**/job/python/lib/*/site-packages/tenacity"))
    assert "obstore" not in (tmp_path / "seen").read_text()


@pytest.mark.system
def test_a_replacement_gets_the_environment_that_setup_finished_after_its_reboot(machine, tmp_path):
    # The agent's packages, with no pip beside them: the job is given an environment.
    (tmp_path / "image").mkdir()
    (python := tmp_path / "image/python3").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    index = tmp_path / "index"
    repack("iniconfig", index)
    setup = f"""
        [ -e ~/driver ] || {{ touch ~/driver; reboot; exit; }}
        [ -e ../python/lib/*/*/iniconfig ] || pip install -qIi {index.as_uri()} iniconfig
    """
    run = """pip show iniconfig | grep "Location: $(realpath ../python)/" """
    sha256 = machine.store(setup=setup, run=run, cache=protocol.Caching(owner=JOB))
    options = {"python": python, "env": {"PIP_NO_INDEX": "0"}}
    machine.start(sha256, **options)
    machine.wait_for_report(lambda r: r.ready_at and "cache_stored" in [n.kind for n in r.notes])
    machine.guest.kill()
    for gone in (machine.root, index):
        shutil.rmtree(gone)
    machine.bucket.delete([protocol.heartbeat_key("m-1")])

    machine.root = tmp_path / "replacement"
    machine.start(sha256, **options)
    machine.assign(1)
    report = machine.wait_for_report(lambda r: r.setup_error or r.exit)
    assert (report.setup_error, report.exit and report.exit.kind) == (None, "succeeded")


def test_an_image_without_venv_is_given_it_and_one_that_stays_broken_is_removed(machine, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    # A Python that has none of the dependencies and cannot make a venv, and no waiting to retry.
    programs = {
        "python3": f'[ "$2" = venv ] && exit 1; exec {sys.executable} -S "$@"',
        "sleep": '[ "$1" -lt 60 ] || exec /bin/sleep "$1"',
    }
    for name, body in programs.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    machine.start(machine.store(), python=tools / "python3")

    assert f"cannot install {boot.requirements()[0]}" in machine.wait_for_power_off()
    assert "install python3-venv" in (machine.root / "commands.log").read_text()
