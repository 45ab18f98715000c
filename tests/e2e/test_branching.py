"""A sweep that starts from one job's checkpoint, through a real daemon and agents."""

import pytest

from tests.support.deployment import Deployment
from tests.support.waiting import wait_for

pytestmark = pytest.mark.system

SAVE = """
echo result > "$OUTPUT_DIR/result"
mkdir "$CHECKPOINT_DIR/step-5" && cd "$CHECKPOINT_DIR/step-5" && echo five > state && touch _SUCCESS
"""
LOAD = 'echo "$LR $(cat "$RESUME_FROM/state") [$(ls "$OUTPUT_DIR")]"'


def test_each_member_has_the_checkpoint_though_the_parent_is_removed_before_its_turn(tmp_path):
    with Deployment(tmp_path) as deployment:
        parent = deployment.submit(run=SAVE)
        deployment.wait_ended(parent)
        gate = deployment.submit(run=f"until [ -e {tmp_path}/finish ]; do sleep 0.1; done")
        sweep = {"run": LOAD, "sweep": {"LR": ["1", "2"]}, "after": [gate]}
        group = deployment.call("POST", "/v1/jobs", {"job": sweep, "start_from": {"job": parent}})
        members = [job["id"] for job in deployment.get("/v1/jobs", group=group["id"])["items"]]

        deployment.ctl("rm", parent, "--yes")
        wait_for(lambda: not deployment.bucket.joinpath("jobs", parent).exists(), "its removal")
        deployment.finish()
        for member in members:
            deployment.wait_ended(member)

        assert sorted(map(deployment.logs, members)) == ["1 five []\n", "2 five []\n"]
        assert not deployment.bucket.joinpath("jobs", group["id"], "checkpoints").exists()
