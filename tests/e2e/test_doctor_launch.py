"""`doctor --launch`, as a user runs it, on the local provider and the three loopback clouds."""

import json
import os
import signal
import subprocess
import threading
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from supervisor.daemon.errors import RequestError
from supervisor.daemon.operations.trial import Trial
from supervisor.daemon.operations.trial_plan import TrialPlan
from tests.support.clouds import aws, azure, gcp
from tests.support.deployment import SUPERVISORCTL, Deployment, local_pools
from tests.support.waiting import wait_for

pytestmark = pytest.mark.system

SCOPED = {"access_key_id": "SCOPEDKEY", "secret_access_key": "scoped-secret"}
NO_AZURE_IMAGE = {
    "code": "PlatformImageNotFound",
    "message": "The platform image 'absent:offer:sku:latest' is not available.",
}
STEPS = ["launch", "boot", "GPU check", "checkpoint", "eviction", "resume", "removal"]


@contextmanager
def three_clouds(folder, run_guests):
    """A deployment whose daemon is not running."""
    from tests.support.clouds.aws_s3 import LoopbackS3  # moto takes seconds to import

    with (
        LoopbackS3() as s3,
        aws.Harness(folder / "aws", run_guests) as first,
        gcp.Harness(folder / "gcp", run_guests) as second,
        azure.Harness(folder / "azure", run_guests) as third,
    ):
        clouds = {cloud.name: cloud for cloud in (first, second, third)}

        def deployment(**changes):
            return Deployment(
                folder,
                name="test",
                bucket=s3.url,
                bucket_options=s3.options | s3.credentials,
                worker_bucket_options={"gcp": SCOPED, "azure": SCOPED},
                providers={n: c.config() | changes.get(n, {}) for n, c in clouds.items()},
                cloud_calls_per_second=0,
                # So that a refused pool is due again before the last has been asked.
                timing={"cloud_poll": "1s", "retry_max": "0.01s"},
            )

        yield deployment, clouds, s3


def steps_of(done, provider):
    checks = json.loads(done.stdout)
    timed = [check for check in checks if "seconds" in check]
    return {c["name"].partition(" ")[2]: c for c in timed if c["name"].startswith(provider)}


def files_in(home):
    kept = ("config.yaml", "reserve")
    return [path for path in home.rglob("*") if not path.is_dir() and path.name not in kept]


def test_the_local_trial_passes_every_step_and_leaves_nothing(tmp_path):
    deployment = Deployment(tmp_path)
    done = deployment.ctl("doctor", "--launch", "--json", input="y\n")

    steps = steps_of(done, "local")
    assert list(steps) == STEPS
    assert steps["resume"]["detail"].endswith("went on from step-2")
    assert steps["removal"]["detail"] == "no machine is left, of 2"
    assert files_in(deployment.home) == []


@pytest.mark.parametrize(("answer", "exits"), [("n\n", 1), ("", 2)])
def test_nothing_is_launched_without_a_yes(tmp_path, answer, exits):
    deployment = Deployment(tmp_path)
    done = deployment.ctl("doctor", "--launch", input=answer, check=False)

    assert done.returncode == exits
    assert "cost nothing.\nLaunch? [y/N]" in done.stderr
    assert "local launch" not in done.stdout
    assert files_in(deployment.home) == []


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["--yes"], "go with --launch"),
        (["--launch", "--infra", "aws"], "aws is not configured; name one of local"),
        (["--launch", "--gpu", "H100:x"], "--gpu: "),
    ],
)
def test_bad_flags_are_refused_before_any_check(tmp_path, words, error):
    done = Deployment(tmp_path).ctl("doctor", *words, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert error in done.stderr


def test_a_bucket_that_cannot_be_used_is_the_cause(tmp_path):
    (tmp_path / "file").touch()
    deployment = Deployment(tmp_path, bucket=str(tmp_path / "file/bucket"))
    done = deployment.ctl("doctor", "--launch", "--yes", "--json", check=False)

    last = json.loads(done.stdout)[-1]
    assert (done.returncode, last["name"]) == (1, "trial")
    assert "the bucket is unusable" in last["detail"]


def test_an_error_that_no_step_expects_fails_the_trial():
    parts = Mock(**{"records.newest.return_value": None})
    parts.mirror.current.side_effect = RequestError("no pool fits any more")
    steps = []
    Trial(parts, TrialPlan("aws", None, None, False), threading.Event()).run(steps.append)

    assert [(step.ok, step.detail) for step in steps] == [
        (False, "no pool fits any more"),
        (True, "nothing was launched"),
    ]


def start_doctor(deployment, *words):
    command = [SUPERVISORCTL, "doctor", "--launch", "--yes", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=deployment.env, text=True, process_group=0, **pipes)


def test_a_closed_terminal_leaves_no_local_machine(tmp_path):
    deployment = Deployment(tmp_path, providers=local_pools(1, boot_time="1h"))
    with start_doctor(deployment) as doctor:
        assert any("local launch" in line for line in doctor.stdout)
        doctor.stdout.close()
        doctor.stderr.close()
        os.killpg(doctor.pid, signal.SIGHUP)
    assert files_in(deployment.home) == []
    machines = subprocess.run(["pgrep", "-f", str(deployment.home)], capture_output=True)
    assert machines.stdout == b""


def test_the_trial_passes_on_each_cloud_within_the_machines_rights(tmp_path):
    with three_clouds(tmp_path, run_guests=True) as (deployment, clouds, s3):
        done = deployment().ctl("doctor", "--launch", "--yes", "--json", check=False)

        assert done.returncode == 0, done.stdout + done.stderr
        for name, cloud in clouds.items():
            assert f"The trial on {name} takes two spot machines" in done.stderr
            steps = steps_of(done, name)
            assert list(steps) == STEPS
            assert steps["GPU check"]["detail"].startswith("the job sees ")
            assert cloud.leftovers() == []
        assert s3.bucket().list("") == []
        by_machines = [call for call in s3.calls if call.access_key == aws.WORKER_ACCESS_KEY]
        assert {call.key.partition("/")[0] for call in by_machines if call.key} == {"jobs"}


@pytest.mark.timeout(480)
@pytest.mark.parametrize(
    ("fault", "causes", "fix"),
    [
        (
            "forbidden",
            ("UnauthorizedOperation", "compute.instances.create", "AuthorizationFailed"),
            "Give the controller the permission",
        ),
        ("quota", ("quota exceeded",) * 3, "for more spot quota"),
        ("image", ("InvalidAMIID", "missing", "absent"), "Check the image under providers."),
    ],
)
def test_a_refused_launch_names_its_cause_and_the_fix(tmp_path, fault, causes, fix):
    images = {
        "aws": {"gpu_image": "ami-0bad0000000000000"},
        "gcp": {"image": "projects/p/global/images/missing"},
        "azure": {"image": "absent:offer:sku:latest"},
    }
    with three_clouds(tmp_path, run_guests=False) as (deployment, clouds, s3):
        for cloud in clouds.values():
            cloud.set_fault(None if fault == "image" else fault)
        if fault == "image":
            clouds["azure"].arm.operation_error = NO_AZURE_IMAGE
        clouds["gcp"].api.failures_leave = {"disk"}
        configured = deployment(**images if fault == "image" else {})
        # A launch that the cancel overtakes is looked for until the listing lag is over.
        done = configured.ctl("doctor", "--launch", "--yes", "--json", check=False, timeout=420)

        assert done.returncode == 1
        for (name, cloud), cause in zip(clouds.items(), causes, strict=True):
            steps = steps_of(done, name)
            assert [(step, each["ok"]) for step, each in steps.items()] == [
                ("launch", False),
                ("removal", True),
            ]
            assert cause in steps["launch"]["detail"]
            assert fix in steps["launch"]["fix"]
            assert cloud.leftovers() == []
        assert s3.bucket().list("") == []


def test_ctrl_c_removes_the_machines_and_the_objects(tmp_path):
    with three_clouds(tmp_path, run_guests=False) as (deployment, clouds, s3):
        with start_doctor(deployment()) as doctor:
            wait_for(lambda: all(c.leftovers() for c in clouds.values()), "a machine in each", 120)
            os.killpg(doctor.pid, signal.SIGINT)
            assert any("Removing" in line for line in doctor.stderr)
            doctor.send_signal(signal.SIGINT)  # as a wrapper would
            output, _ = doctor.communicate()

        assert doctor.returncode == 130
        assert output.count("no machine is left, of 1") == 3
        assert [cloud.leftovers() for cloud in clouds.values()] == [[], [], []]
        assert s3.bucket().list("") == []
        assert not [call for call in clouds["aws"].api.calls if call.action == "ReceiveMessage"]


def test_a_trial_and_the_deployments_daemon_leave_each_other_alone(tmp_path):
    from tests.support.clouds.on_aws import on_aws

    with on_aws(tmp_path) as (deployment, _, _):
        job = deployment.submit_counter(resources={"accelerators": "A100:8"})
        deployment.wait_checkpoint(job)
        deployment.ctl("doctor", "--launch", "--yes", "--gpu", "none")

        assert [each["id"] for each in deployment.get("/v1/jobs")["items"]] == [job]
        deployment.finish()
        assert len(deployment.wait_ended(job)["attempts"]) == 1
