"""A SkyPilot task goes through `convert`, `submit` and an eviction."""

import subprocess

import pytest

from tests.support.deployment import SUPERVISORCTL, Deployment
from tests.support.waiting import wait_for

pytestmark = pytest.mark.system

TASK = """
workdir: .
resources: {use_spot: true}
envs: {DATA: ""}
file_mounts:
  ~/data: {source: "${DATA}", mode: COPY}
  ~/checkpoints: {name: my-bucket}
  ~/results: {name: my-results}
setup: |
  echo "export GREETING=$(cat ~/data/word)" >> ~/.bashrc
  git checkout -q first
  mkdir ~/checkpoints/$SKYPILOT_TASK_ID
run: |
  cd ~/checkpoints/$SKYPILOT_TASK_ID || exit
  if [ ! -e state.json ]; then
    echo '{"step": 7}' > state.json
    echo saved
    exec sleep 600
  fi
  echo $GREETING $(cat ~/sky_workdir/version state.json) > ~/results/report
"""
HISTORY = """
git init -q; git config user.name a; git config user.email a@example.com
echo one > version; git add version; git commit -qm one; git tag first
echo two > version; git commit -qam two
mkdir words; echo hello > words/word
"""


def test_a_converted_task_finds_its_files_and_resumes_from_its_mount(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    subprocess.run(["bash", "-ec", HISTORY], cwd=project, check=True)
    (project / "task.yaml").write_text(TASK)
    with Deployment(tmp_path / "deployment") as deployment:

        def command(*words):
            return subprocess.check_output(
                [SUPERVISORCTL, *words], cwd=project, env=deployment.env, text=True
            )

        (project / "job.yaml").write_text(command("convert", "task.yaml", "--env", "DATA=words"))
        job = command("submit", "job.yaml").strip()
        wait_for(lambda: "saved" in command("logs", job), "the first attempt to save")
        command("evict", job)
        command("wait", job)
        command("pull", job, tmp_path / "out")
    assert (tmp_path / "out/report").read_text() == 'hello one {"step": 7}\n'
