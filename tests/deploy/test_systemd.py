import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.system

FOLDER = Path(__file__).parents[2] / "deploy" / "systemd"
UNIT = (FOLDER / "spot-supervisor.service").read_text()
GATEWAY = (FOLDER / "spot-supervisor-gateway.service").read_text()
PROGRAM = "/opt/spot-supervisor/bin/supervisorctl"


def analyse(tmp_path, unit, *arguments):
    """systemd insists that the program exists, so it is given one that does."""
    path = tmp_path / "spot-supervisor.service"
    path.write_text(unit.replace(PROGRAM, sys.executable))
    return subprocess.run(["systemd-analyze", *arguments, path], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("unit", "valid"),
    [(UNIT, True), (GATEWAY, True), (UNIT + "WantedBi=x\n", False)],
    ids=["daemon", "gateway", "misspelt"],
)
def test_systemd_understands_every_line_of_the_unit(tmp_path, unit, valid):
    result = analyse(tmp_path, unit, "verify", "--recursive-errors=no")
    assert (result.returncode == 0) == valid, result.stderr


@pytest.mark.parametrize("unit", [UNIT, GATEWAY], ids=["daemon", "gateway"])
def test_exposure_is_at_most_four(tmp_path, unit):
    arguments = ("security", "--offline=true", "--threshold=40")
    result = analyse(tmp_path, unit, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    bare = f"[Service]\nExecStart={PROGRAM}\n"
    assert analyse(tmp_path, bare, *arguments).returncode != 0


def test_a_restart_spares_local_instances_and_their_files():
    settings = dict(line.split("=", 1) for line in UNIT.splitlines() if line[:1].isupper())
    assert (settings["KillMode"], settings["OOMPolicy"]) == ("process", "continue")
    assert not {"PrivateTmp", "RemoveIPC", "DynamicUser", "RuntimeDirectory"} & settings.keys()


def test_local_jobs_are_given_a_temporary_folder_that_they_can_write():
    assert "\nCacheDirectory=spot-supervisor\n" in UNIT
    assert "\nEnvironment=TMPDIR=/var/cache/spot-supervisor\n" in UNIT


def test_the_sysusers_file_creates_the_units_user(tmp_path):
    (tmp_path / "etc").mkdir()
    entry = shutil.copy(FOLDER / "spot-supervisor.sysusers", tmp_path / "spot-supervisor.conf")
    command = ["systemd-sysusers", "--dry-run", f"--root={tmp_path}", entry]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Creating user 'spot-supervisor'" in result.stderr
    assert "\nUser=spot-supervisor\n" in UNIT
