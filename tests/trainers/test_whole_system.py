"""The recipes in examples/, submitted to the real daemon and evicted by drills."""

import re

import pytest

from tests.support.deployment import POOL_A, Deployment, local_pools
from tests.support.recipes import (
    EXAMPLES,
    PATH,
    assert_same_weights,
    load_weights,
    uninterrupted_weights,
)

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]

STEPS = 800
ENVS = {"STEPS": str(STEPS), "STEP_PAUSE_S": "0.05"}


def final_weights(deployment, job):
    deployment.wait_ended(job, timeout_s=400)
    deployment.ctl("pull", job, deployment.folder / "pulled")
    return load_weights(deployment.folder / "pulled" / "model.pt")


def starts(deployment, job, pattern):
    return [int(number) for number in re.findall(pattern, deployment.logs(job))]


def test_the_pytorch_example_evicted_three_times_ends_bit_identical(tmp_path):
    with Deployment(tmp_path, env=PATH) as deployment:
        job = deployment.submit_file(EXAMPLES / "pytorch/job.yaml", **ENVS)
        for attempt, notice_s in enumerate([60, 0, 60], start=1):
            deployment.wait_checkpoint(job, attempt)
            deployment.wait_logged(job, "starting at step", times=attempt)
            deployment.evict(job, notice_s)
        weights = final_weights(deployment, job)
        steps = starts(deployment, job, r"starting at step (\d+)")

    assert len(steps) == 4
    assert steps == sorted(set(steps))
    assert_same_weights(weights, uninterrupted_weights("pytorch", tmp_path / "plain", STEPS))


def test_two_nodes_lose_one_with_notice_and_one_without_and_end_bit_identical(tmp_path):
    with Deployment(tmp_path, env=PATH) as deployment:
        job = deployment.submit_file(EXAMPLES / "torchrun/job.yaml", **ENVS)
        deployment.wait_checkpoint(job, 1)
        deployment.evict(job, notice_s=60, node=1)
        deployment.wait_checkpoint(job, 2)
        deployment.wait_logged(job, "rank 0 of 2 starting", times=2)
        deployment.evict(job, notice_s=0, node=0)
        weights = final_weights(deployment, job)
        first, second = (
            starts(deployment, job, rf"rank {n} of 2 starting at step (\d+)") for n in (0, 1)
        )
        launched = len(deployment.local_machines(gone=True))
        deployment.ctl("pull", job, tmp_path / "checkpoint", "--checkpoint")

    assert first == second == sorted(set(first))
    assert len(first) == 3
    assert launched == 4  # the survivor was kept both times
    shards = sorted((tmp_path / "checkpoint").glob("*.distcp"))
    assert [bool(shard.stat().st_size) for shard in shards] == [True, True]
    assert_same_weights(weights, uninterrupted_weights("torchrun", tmp_path / "plain", STEPS, 2))


def test_an_elastic_gang_shrinks_grows_back_and_finishes(tmp_path):
    steps = 1500
    with Deployment(tmp_path, env=PATH, providers=local_pools(3)) as deployment:
        job = deployment.submit_file(
            EXAMPLES / "torchrun/elastic.yaml", **ENVS | {"STEPS": str(steps)}
        )
        deployment.wait_checkpoint(job, 1)
        deployment.set_capacity(POOL_A, 2)
        deployment.wait_checkpoint(job, 2)
        deployment.set_capacity(POOL_A, 3)
        weights = final_weights(deployment, job)
        sizes = starts(deployment, job, r"rank 0 of (\d+)")

    assert sizes == [3, 2, 3]
    # The same batches are summed in another order, so the last bits may differ.
    expected = uninterrupted_weights("torchrun", tmp_path / "plain", steps)
    assert_same_weights(weights, expected, tolerance=1e-4)
