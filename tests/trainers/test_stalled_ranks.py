"""A collective that one rank never joins, under the real torchrun and the real agent."""

import pytest

from tests.support.agents import Rig

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]

TRAINER = """
import pathlib, time, torch, torch.distributed as dist

def read_a_batch():
    time.sleep(1000)

def average_gradients():
    dist.all_reduce(torch.ones(1))

dist.init_process_group("gloo")
pathlib.Path(f"joined-{dist.get_rank()}").touch()
read_a_batch() if dist.get_rank() else average_gradients()
"""
# Importing torch can take longer than the limit.
RUN = """
until [ -e joined-0 -a -e joined-1 ]; do echo -n .; sleep 0.2; done &
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port $MASTER_PORT train.py
"""


def test_the_log_shows_where_each_rank_was_stuck(tmp_path):
    with Rig(tmp_path) as rig:
        rig.submit(RUN, files={"train.py": TRAINER}, stall_after_s=3)
        machine = rig.boot()
        rig.assign(machine)
        assert "stalled" in machine.wait_exit().detail
        stacks = rig.logs().partition("the stack of")[2]
        assert "read_a_batch" in stacks
        assert "average_gradients" in stacks
        assert not machine.processes("train.py")
