"""One job on a real Slurm, a real Kubernetes and a loopback AWS, with one bucket between them."""

import pytest

from tests.support.clouds import aws
from tests.support.clouds.aws_s3 import LoopbackS3
from tests.support.clusters import assert_resumed_exactly, submit_trainer, wait_training
from tests.support.deployment import Deployment
from tests.support.kubernetes_cluster import ADDRESS, KubernetesCluster
from tests.support.slurm_cluster import SlurmCluster
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.clusters, pytest.mark.timeout(1200)]

SCOPED = {"access_key_id": "SCOPEDKEY", "secret_access_key": "scoped-secret"}


def test_a_job_is_pushed_from_slurm_to_kubernetes_to_aws_with_the_same_result(tmp_path):
    with (
        SlurmCluster(tmp_path / "slurm") as slurm,
        KubernetesCluster(tmp_path / "kubernetes") as kubernetes,
        aws.Harness(tmp_path / "aws", run_guests=True) as cloud,
        LoopbackS3(ADDRESS) as s3,
    ):
        providers = {
            "slurm": slurm.config(queue_patience="10s"),
            "kubernetes": kubernetes.config({"price": 0.001, "queue_patience": "10s"}),
            "aws": cloud.config(),
        }
        with Deployment(
            tmp_path,
            name="test",
            bucket=s3.url,
            bucket_options=s3.options | s3.credentials,
            worker_bucket_options={"slurm": SCOPED, "kubernetes": SCOPED},
            providers=providers,
            timing={"cloud_poll": "1s"},
        ) as deployment:
            anywhere = {"infra": ["kubernetes", "slurm", "aws"]}
            job = submit_trainer(deployment, attempts=3, resources=anywhere)

            wait_training(deployment, job, attempt=1)
            slurm.preempt()
            wait_training(deployment, job, attempt=2)
            kubernetes.preempt()
            status = deployment.wait_ended(job, timeout_s=400)

            assert [(a["pool"].partition("/")[0], a["end"]) for a in status["attempts"]] == [
                ("slurm", "evicted"),
                ("kubernetes", "evicted"),
                ("aws", "succeeded"),
            ]
            assert_resumed_exactly(deployment, job)

            def leftovers():
                return [*slurm.leftovers(), *kubernetes.leftovers(), *cloud.leftovers()]

            wait_for(lambda: not leftovers(), lambda: f"these to go: {leftovers()}")
