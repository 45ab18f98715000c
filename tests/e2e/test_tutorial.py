"""docs/tutorial.md works as written: its own files and commands are taken from the page and run."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from providers.base import ProviderError
from providers.registry import open_provider
from supervisor.files.config import load_config
from tests.support.reader import FENCE, Reader, lines_missing

ROOT = Path(__file__).parents[2]
# What comes before the first step installs the project, which the tests' environment has done.
_, STEPS = (ROOT / "docs/tutorial.md").read_text().split("\n## 1. ")
LOCAL, CLOUD = STEPS.split("\n## 6. ")

# No CloudFormation answers on loopback, so this stands for the AWS CLI. It knows two calls.
AWS_CLI = """#!/bin/bash
case "$*" in
  "cloudformation deploy "*" --template-file deploy/aws/template.yaml "*" Deployment=tutorial")
    test -f deploy/aws/template.yaml ;;
  "cloudformation describe-stacks "*"OutputKey=='Configuration'"*) cat "$0.output" ;;
  *) exit 2 ;;
esac
"""


def stack_configuration(cloud, s3):
    """The template's own output, with loopback addresses in place of AWS's."""
    template = yaml.load((ROOT / "deploy/aws/template.yaml").read_text(), yaml.BaseLoader)
    values = {
        "Deployment": "tutorial",
        "Bucket": s3.name,
        "AWS::Region": "us-east-1",
        "EventQueue.QueueName": cloud.config()["event_queue"],
    }
    text = template["Outputs"]["Configuration"]["Value"]
    config = yaml.safe_load(re.sub(r"\$\{(.+?)\}", lambda name: values[name[1]], text))
    config["bucket_options"] |= s3.options | s3.credentials
    config["providers"]["aws"] |= cloud.config()
    return yaml.safe_dump(config)


def uninterrupted(folder, steps):
    """The weight from the page's first script, mended, with no checkpoints and no daemon."""
    script = next(body for _, title, body in FENCE.findall(LOCAL) if title == "train.py")
    script = script.replace('"rl"', '"lr"').replace("time.sleep(0.5)", "pass")
    env = {"STEPS": str(steps)}
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=env, check=True)
    return (folder / "weight.txt").read_text()


@pytest.fixture
def reader(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/aws").write_text(AWS_CLI)
    (tmp_path / "bin/aws").chmod(0o755)
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent)])
    state = tmp_path / "state"
    env = os.environ | {"SPOT_HOME": str(state), "PATH": path + os.pathsep + os.environ["PATH"]}
    reader = Reader(tmp_path, ROOT, env)
    yield reader
    reader.stop_daemon()
    config = load_config(None, state)
    local = open_provider("local", config.providers.local, config.name)
    for machine in (machine for region in local.regions() for machine in local.machines(region)):
        with suppress(ProviderError):
            local.terminate(machine.pool, machine.instance, abrupt=True)


@pytest.mark.system
@pytest.mark.timeout(600)
def test_a_reader_gets_through_an_eviction_a_crash_and_a_first_cloud_job(reader, tmp_path):
    from tests.support.clouds.aws import Harness
    from tests.support.clouds.aws_s3 import LoopbackS3  # moto takes seconds to import

    reader.follow(LOCAL)
    log = reader.printed["supervisorctl logs fit -f"]
    saved = re.search(r"saved step (\d+) at the notice", log)[1]
    assert f"resuming after step {saved}\n" in log
    assert "resuming after step 80\n" in reader.printed["supervisorctl logs fit --attempt 3"]
    assert (tmp_path / "fit/results/weight.txt").read_text() == uninterrupted(tmp_path, 100)
    reader.stop_daemon()

    with Harness(tmp_path / "aws", run_guests=True) as cloud, LoopbackS3() as s3:
        cloud.api.stack = "tutorial"
        (tmp_path / "bin/aws.output").write_text(stack_configuration(cloud, s3))
        reader.follow(CLOUD)
        reader.stop_daemon()
        assert (len(cloud.api.instances), cloud.leftovers()) == (1, [])
    assert (tmp_path / "fit/from-aws/weight.txt").read_text() == uninterrupted(tmp_path, 20)
    assert reader.not_printed == []


def test_output_that_a_page_shows_may_differ_only_in_its_numbers():
    printed = "step 7: loss 0.5\nsaved step 7\nresuming\n"
    assert lines_missing("step 24: loss 1.25\n...\nresuming\n", printed) == []
    assert lines_missing("stored step 7\n", printed) == ["stored step 7"]
    assert lines_missing("resuming\nsaved step 7\n", printed) == ["saved step 7"]
