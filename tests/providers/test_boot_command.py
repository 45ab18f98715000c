"""The boot script as a command, run for real on a confined host that several agents share."""

import os
import sys
from pathlib import Path

import pytest

from providers.base import KEY_PLACEHOLDER
from tests.providers.test_boot import RECORDER, Machine, repack
from tests.support.guest_machine import GuestMachine
from tests.support.launching import JOB, JOB_KEY, wait_for_report
from tests.support.waiting import wait_for
from workers.storage import boot, protocol

NOWHERE = "http://127.0.0.1:9"  # nothing listens there, and a command is told by SIGTERM


class Host(Machine):
    def __init__(self, folder):
        super().__init__(folder, None)
        self.folder = folder
        self.scratch = folder / ("a scratch folder with a long name" * 2)
        self.scratch.mkdir()
        self.guests = []

    def start(self, sha256, env=None, **fields):
        # This adapter hears no notice here, and has nothing to remove.
        defaults = {"instance": "m-1", "shares_host": True, "notice_s": 100, "cloud": "aws"}
        record = protocol.Boot(
            job=JOB,
            bucket_url=self.bucket.url,
            metadata_url=NOWHERE,
            starts_as_command=True,
            **defaults | fields,
        )
        script = boot.boot_script(record, sha256, KEY_PLACEHOLDER, None, str(self.scratch))
        guest = GuestMachine(
            self.folder / f"guest-{len(self.guests)}",
            script.replace(KEY_PLACEHOLDER, JOB_KEY),
            NOWHERE,
            env=env,
            as_command=True,
        )
        self.guests.append(guest)
        return guest.start()

    def folders(self, count):
        """Of the agents that have started."""

        def found():
            folders = {path.parents[1] for path in self.scratch.glob("*/work/starts")}
            return len(folders) == count and folders

        return wait_for(found, self.guests[-1].console)


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    for guest in host.guests:
        guest.kill()


def ended(guest):
    """Its exit code and last line, once it is known to have changed nothing on the host."""
    wait_for(guest.powered_off.is_set, guest.console)
    assert not (guest.root / "run/power-off").exists()
    assert not (guest.root / "commands.log").exists()
    assert not (guest.root / "var").exists()
    assert os.listdir(guest.root / "root") == os.listdir(guest.root / "tmp") == []
    return guest.exit_code, guest.console().strip().rpartition("\n")[2]


@pytest.mark.system
def test_sigterm_is_a_notice_at_which_the_job_saves_and_nothing_is_left(host, tmp_path):
    setup = """
        mkdir -p ~/.cache/locked/in && chmod 0 ~/.cache/locked
        pip --version && python -c 'import sys; print(sys.prefix)' >prefix
    """
    run = f"""
        python -c "import socket; socket.socket(socket.AF_UNIX).bind('$TMPDIR/socket')"
        trap 'mkdir "$CHECKPOINT_DIR/step-1"; touch "$CHECKPOINT_DIR"/step-1/_SUCCESS; exit' TERM
        {{ cat prefix; echo ~; realpath "$TMPDIR"; }} >{tmp_path}/t && mv {tmp_path}/{{t,seen}}
        sleep 600
    """
    guest = host.start(host.store(setup=setup, run=run), gpus=8, accelerator="H100")
    (guest.root / "sbin/nvidia-smi").write_text("#!/bin/sh\necho Tesla T4\n")  # a neighbour's
    host.assign(1)
    wait_for((tmp_path / "seen").exists, guest.console)
    places = (tmp_path / "seen").read_text().splitlines()
    assert [Path(place).is_relative_to(host.scratch) for place in places] == [True] * 3

    guest.send_sigterm()

    report = host.wait_for_report(lambda r: r.exit)
    assert (report.notice.kind, report.commit.name) == ("eviction", "step-1")
    assert report.notice.deadline - report.notice.seen_at == pytest.approx(100, abs=10)
    assert ended(guest)[0] == 0
    assert os.listdir(host.scratch) == []


@pytest.mark.system
def test_inside_the_jobs_image_no_engine_is_started_and_its_home_is_kept(host):
    sha256 = host.store(run="touch ~/own", container=protocol.Container(image="trainer:1"))
    guest = host.start(sha256, in_image=True, shares_host=False)
    host.assign(1)
    report = host.wait_for_report(lambda r: r.setup_error or r.unfit or r.exit)
    assert (report.setup_error, report.unfit, report.exit.kind) == (None, None, "succeeded")
    assert (guest.root / "root/own").exists()


@pytest.mark.system
def test_of_two_machines_with_one_name_only_the_first_runs_the_job(host, tmp_path):
    sha256 = host.store(run=f"echo ran >>{tmp_path}/runs; sleep 600")
    host.assign(1)
    guests = [host.start(sha256, may_have_twin=True) for _ in range(2)]

    (second,) = wait_for(lambda: [g for g in guests if g.powered_off.is_set()], guests[0].console)
    wait_for_report(host.bucket, "m-1", lambda report: report.started_at, "running")
    wait_for((tmp_path / "runs").exists, "the job to run")
    assert "another machine was started for m-1 first" in second.console()
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_a_killed_agents_folder_is_erased_by_the_next_and_no_other_is(host):
    sha256 = host.store(RECORDER + "time.sleep(600)")
    living = host.start(sha256)
    (kept,) = host.folders(1)
    killed = host.start(sha256)
    (dead,) = host.folders(2) - {kept}
    killed.kill()
    elsewhere = host.scratch / "spot-agent.remote"
    elsewhere.mkdir()
    (elsewhere / "owner").write_text(f"{(dead / 'owner').read_text().split()[0]} another-host\n")

    newest = host.start(sha256)
    wait_for(lambda: not dead.exists(), newest.console)
    assert kept in host.folders(2)
    assert kept.stat().st_mode & 0o077 == 0

    for guest in (living, newest):
        guest.send_sigterm()
        assert ended(guest)[0] == 0
    assert list(host.scratch.iterdir()) == [elsewhere]


def test_a_failed_start_exits_with_its_cause_last(host):
    code, last_line = ended(host.start("0" * 64))
    assert (code, os.listdir(host.scratch)) == (1, [])
    assert last_line.endswith("cannot fetch the agent from the bucket")

    host.scratch.rmdir()
    code, last_line = ended(host.start("0" * 64))
    assert code == 1
    assert last_line.endswith(f"cannot make a folder in {host.scratch}")


@pytest.mark.parametrize("limit_s", [1, 600])
def test_a_start_that_hangs_ends_at_its_limit_or_at_sigterm(host, limit_s):
    (Path(host.bucket.url) / "agents").mkdir()
    os.mkfifo(Path(host.bucket.url) / boot.bundle_key("0" * 64))
    guest = host.start("0" * 64, env={"SPOT_BOOT_LIMIT_S": str(limit_s)})
    if limit_s == 1:
        code, last_line = ended(guest)
        assert (code, last_line.endswith("did not boot in 1 seconds")) == (1, True)
    else:
        wait_for(lambda: list(host.scratch.glob("*/boot.json")), guest.console)
        guest.send_sigterm()
        assert ended(guest)[0] == 0
    assert os.listdir(host.scratch) == []


@pytest.mark.system
def test_a_python_that_cannot_make_a_whole_venv_still_gets_the_agents_packages(host, tmp_path):
    for name in boot.DEPENDENCIES:
        repack(name, tmp_path / "index")
    # As on Debian with no python3-venv: it has pip, and none of the agent's packages.
    (python := tmp_path / "python3").write_text(f"""#!/bin/sh
        case "$*" in
          *--without-pip* | "-m pip "*) exec {sys.executable} "$@" ;;
          "-m venv "*) exit 1 ;;
        esac
        exec {sys.executable} -S "$@"
    """)
    python.chmod(0o755)
    index = (tmp_path / "index").as_uri()
    env = {"SPOT_PYTHON": str(python), "PIP_NO_INDEX": "0", "PIP_INDEX_URL": index}
    host.start(host.store(RECORDER + "time.sleep(600)"), env=env)

    (folder,) = host.folders(1)
    assert list(folder.glob("venv/lib/*/site-packages/obstore"))
