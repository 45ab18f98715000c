"""`policy.stall_after`, with real agents, really hung Pythons and the real py-spy."""

import os
import re
import sys
import threading

import pytest

from tests.support.waiting import wait_for
from workers.agent import diagnosis
from workers.agent.diagnosis import Diagnosis
from workers.agent.log_writer import LogWriter
from workers.storage.checkpoints.catalog import list_commits

pytestmark = pytest.mark.system

STALL_S = 2
SECRET = "hf_a_very_secret_token"
HUNG = """
import os, threading

def load_a_batch(lock):
    lock.acquire()

def wait_for_gradients(lock):
    lock.acquire()

lock = threading.Lock()
lock.acquire()
if os.fork() and os.fork():
    print("step 7", end="")
    wait_for_gradients(lock)
load_a_batch(lock)
"""
# Busy from its first moment, so that a slow computer cannot make it look stalled.
STAGES = r"""
stage() { for n in $(seq 25); do eval "$1"; sleep 0.1; done; }
stage 'echo -n . '
stage 'echo "$n%" > "$SPOT_PROGRESS_FILE"'
stage 'echo "{\"loss\": 1}" >> "$SPOT_METRICS_FILE"'
stage 'echo x >> "$CHECKPOINT_DIR/model.tmp"'
stage 'echo x >> "$OUTPUT_DIR/rows"'
echo spinning
touch -d tomorrow "$OUTPUT_DIR/rows"
while :; do echo 25% > "$SPOT_PROGRESS_FILE"; echo junk >> "$SPOT_METRICS_FILE"; sleep 0.1; done
"""


def with_tools(folder, **scripts):
    """A machine's variables, with these stand-ins first on its PATH."""
    (folder / "tools").mkdir()
    for name, script in scripts.items():
        path = folder / "tools" / name.replace("_", "-")
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    folders = folder / "tools", os.path.dirname(sys.executable), os.environ["PATH"]
    return {"PATH": os.pathsep.join(map(str, folders))}


@pytest.fixture
def python_that_py_spy_may_not_read(tmp_path):
    with_tools(tmp_path, py_spy="echo 'Permission Denied: Try running again as root' >&2; exit 1")
    (tmp_path / "tools" / "python").symlink_to(os.path.realpath(sys.executable))
    return tmp_path / "tools" / "python"


def test_a_hung_job_crashes_with_its_stacks_and_gpus_in_the_log(rig, tmp_path):
    env = with_tools(tmp_path, nvidia_smi=f"echo 'GPU 0: 100% by {SECRET}'; seq 100000")
    padding = "x" * (diagnosis.MAX_COMMAND_CHARACTERS - len("python train.py ") - 12)
    rig.submit(
        f'python train.py {padding}"$TOKEN"',
        files={"train.py": HUNG},
        secrets={"TOKEN": SECRET},
        stall_after_s=STALL_S,
    )
    machine = rig.boot(env=env)
    rig.assign(machine)
    ending = machine.wait_exit()
    assert (ending.kind, ending.code) == ("crashed", None)
    verdict = "the command stalled: no output, checkpoint or progress for 2s"
    assert ending.detail == f"{verdict}\nstep 7"
    log = rig.logs()
    assert log.startswith(f"step 7\nspot-supervisor: {verdict}")
    assert "GPU 0: 100% by ***" in log
    assert SECRET[:8] not in log
    assert len(log) < 2 * diagnosis.MAX_TOOL_CHARACTERS
    stacks = re.findall(r"by py-spy:\nThread .*\n +(.*)", log)
    assert stacks == ["wait_for_gradients (train.py:8)", "load_a_batch (train.py:5)"]
    assert log.count("is the same as that of") == 1
    assert "faulthandler" not in log
    assert not machine.processes("train.py")


def test_without_py_spy_each_process_writes_its_own_stack(rig, python_that_py_spy_may_not_read):
    python = python_that_py_spy_may_not_read
    rig.submit(
        f"ulimit -c $(ulimit -Hc); {python} train.py 2>&1 | tee log || true; touch went-on",
        files={"train.py": HUNG},
        stall_after_s=STALL_S,
    )
    machine = rig.boot()
    rig.assign(machine)
    assert "stalled" in machine.wait_exit().detail
    log = rig.logs()
    assert "py-spy could not read process" in log
    assert log.count("by Python's faulthandler") == 3
    stacks = re.findall(r"line \d+ in (\w+)", log)
    assert stacks == ["load_a_batch", "load_a_batch", "wait_for_gradients"]
    assert sorted(path.name for path in machine.workdir.iterdir()) == ["log", "train.py"]
    assert not machine.processes("train.py")


def test_each_sign_of_life_is_enough_and_a_repeated_figure_is_none(rig):
    rig.submit(STAGES, setup=f"sleep {STALL_S + 0.5}", stall_after_s=STALL_S)
    machine = rig.boot()
    rig.assign(machine)
    ending = machine.wait_exit()
    assert ending.kind == "crashed"
    assert "stalled" in ending.detail
    assert ending.detail.endswith("spinning")


def test_a_stall_keeps_the_last_checkpoint_and_the_machine_runs_the_retry(rig):
    run = """
    [ -z "$RESUME_FROM" ] || exit 0
    mkdir "$CHECKPOINT_DIR/step-5"; echo 5 > "$CHECKPOINT_DIR/step-5/state"
    touch "$CHECKPOINT_DIR/step-5/_SUCCESS"; sleep 1000
    """
    rig.submit(run, stall_after_s=1)
    machine = rig.boot()
    rig.assign(machine)
    assert "stalled" in machine.wait_exit().detail
    assert [commit.name for commit in list_commits(rig.bucket, rig.job)] == ["step-5"]
    rig.assign(machine)
    assert machine.wait_exit().kind == "succeeded"


def test_a_gang_stalls_only_when_every_node_is_quiet(
    rig, tmp_path, python_that_py_spy_may_not_read
):
    run = f"""
    [ $NODE_RANK != 2 ] || exit 0
    while [ $NODE_RANK = 0 ] && [ ! -e {tmp_path}/hang ]; do echo training; sleep 0.1; done
    {python_that_py_spy_may_not_read} train.py
    """
    # As in a collective, each rank fails when the other dies.
    trainer = f"""
import fcntl, os, time
def all_reduce(peer):
    fcntl.flock(peer, fcntl.LOCK_EX)
rank = int(os.environ["NODE_RANK"])
mine, peer = (open(f"{tmp_path}/lock-{{r}}", "a") for r in (rank, 1 - rank))
fcntl.flock(mine, fcntl.LOCK_EX)
mine.write("held"), mine.flush()
while not os.path.getsize(peer.name):
    time.sleep(0.05)
all_reduce(peer)
raise SystemExit("connection reset by peer")
"""
    rig.submit(run, files={"train.py": trainer}, stall_after_s=STALL_S)
    first, second, ended = machines = [rig.boot() for _ in range(3)]
    rig.assign(*machines)
    second.wait_report(lambda report: report.stall == "quiet")
    ended.wait_report(lambda report: report.stall == "frozen" or report.exit)
    rig.wait_log("training", count=rig.logs().count("training") + 20)
    assert (first.report().stall, second.report().exit) == (None, None)

    (tmp_path / "hang").touch()
    wait_for(lambda: first.report().exit or second.report().exit, "the first crash")
    rig.stop(stop_grace_s=0)  # as the controller does
    for machine in (first, second):
        ending = machine.wait_exit()
        assert ending.kind == "crashed"
        assert "stalled: no output, checkpoint or progress on any node" in ending.detail
    assert rig.logs().count("in all_reduce") == 2
    assert "connection reset" not in rig.logs()


def test_silence_after_a_notice_is_an_interruption(rig):
    run = f"""
    trap 'sleep {STALL_S + 1}; echo saved; exit' TERM
    while :; do echo training; sleep 0.1; done
    """
    rig.submit(run, stall_after_s=STALL_S)
    machine = rig.boot()
    rig.assign(machine)
    rig.wait_log("training")
    machine.evict()
    assert machine.wait_exit().kind == "interrupted"
    assert rig.logs().endswith("saved\n")


def test_a_notice_does_not_wait_for_the_diagnosis(rig, tmp_path):
    asked = tmp_path / "asked"
    rig.submit("sleep 1000", stall_after_s=0.5)
    machine = rig.boot(env=with_tools(tmp_path, nvidia_smi=f"touch {asked}; sleep 1000"))
    rig.assign(machine)
    wait_for(asked.exists, "nvidia-smi")
    machine.evict()
    ending = machine.wait_exit()
    assert (ending.kind, ending.detail) == ("interrupted", "the machine is being evicted")
    assert "did not answer" not in rig.logs()


def test_a_tool_that_hangs_is_given_up(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(diagnosis, "TOOL_LIMIT_S", 0.2)
    log = LogWriter(rig.bucket, rig.job, "attempt.1", [], 1)
    variables = with_tools(tmp_path, nvidia_smi="sleep 1000")
    Diagnosis([], log, variables, lambda text, limit: text[:limit], threading.Event()).look()
    log.close()
    assert "nvidia-smi did not answer in 0.2 s" in log.tail()
