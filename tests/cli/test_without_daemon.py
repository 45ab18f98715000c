"""Commands that need no daemon, and mistakes that are caught before one is asked."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest

from supervisor.cli.main import main
from supervisor.files.archive import MAX_ARCHIVE_BYTES
from tests.support.deployment import SUPERVISORCTL

MANUAL = Path(__file__).parents[2] / "docs/commands.md"


def test_help_and_the_manual_cover_every_command_and_flag(offline):
    listed, manual = offline("--help").stdout, MANUAL.read_text()
    for name in main.list_commands(None):
        assert re.search(rf"^  {name} +\w.*\.$(?<!\.\.\.)", listed, re.M)
        assert f"`{name}" in manual
        if name != "simulate":  # which has a page of its own
            flags = set(re.findall(r"--[a-z-]+", offline(name, "--help").stdout))
            assert {flag for flag in flags if flag not in manual} == set()


@pytest.mark.parametrize("words", [["--help"], ["status"]])
def test_the_quick_commands_load_nothing_heavy(words, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "supervisor.cli", *words]
    env = os.environ | {"SPOT_HOME": str(tmp_path)}
    imports = subprocess.run(command, env=env, capture_output=True, text=True).stderr
    loaded = set(re.findall(r"\| +(\w+)", imports))
    assert "click" in loaded
    assert not loaded & {"rich", "pydantic", "yaml", "msgspec", "redis", "workers", "providers"}
    assert not loaded & {"ssl", "email"}


def test_the_version_is_the_package_s(offline):
    assert offline("--version").stdout == f"spot-supervisor {version('spot-supervisor')}\n"


def test_validate_fills_in_defaults_and_spells_durations_one_way(offline, job_file):
    path = job_file(policy={"page_after": "90 minutes"})
    job = json.loads(offline("validate", path, "--env", "A=b=c", "--json").stdout)
    assert job["policy"]["page_after"] == "1h30m"
    assert (job["checkpoint"]["keep"], job["envs"]) == (3, {"A": "b=c"})


def test_a_value_left_to_the_submit_is_valid_and_still_needed_there(offline, job_file):
    path = job_file(envs={"MODEL": None, "A": "1"})
    checked = offline("validate", path, "--json")
    assert json.loads(checked.stdout)["envs"] == {"MODEL": None, "A": "1"}
    assert "--env NAME=VALUE for MODEL" in checked.stderr
    assert "envs.MODEL: has no value" in offline("submit", path, exits=2).stderr


def test_the_schema_tells_a_good_job_from_a_bad_one(offline):
    validator = jsonschema.Draft202012Validator(json.loads(offline("schema").stdout))
    assert validator.is_valid({"run": "true", "num_nodes": 2})
    assert not validator.is_valid({"run": "true", "nodes": 2})


def test_convert_keeps_its_notes_out_of_the_job_file(offline, tmp_path):
    (tmp_path / "task.yaml").write_text("run: echo hi\nresources: {ports: 8080}\n")
    converted = offline("convert", tmp_path / "task.yaml")
    (tmp_path / "job.yaml").write_text(converted.stdout)
    assert "ports" in converted.stderr
    assert "ports" not in converted.stdout
    offline("validate", tmp_path / "job.yaml")


@pytest.mark.parametrize("command", ["submit", "run"])
@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"polcy": {}}, "policy"),
        ({"workdir": "nowhere"}, "nowhere' does not exist"),
        ({"secrets": ["NOT_EXPORTED"]}, "NOT_EXPORTED; export"),
        ({"workdir": "."}, "huge.bin"),
    ],
)
def test_a_bad_job_is_refused_before_a_daemon_is_needed(
    offline, job_file, tmp_path, command, job, cause
):
    with (tmp_path / "huge.bin").open("wb") as sparse:
        sparse.truncate(MAX_ARCHIVE_BYTES + 1)
    result = offline(command, job_file(**job), exits=2)
    assert cause in result.stderr
    assert not result.stdout
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["stauts"], "Did you mean status?"),
        (["wait", "j", "--timeout", "5"], "write 5s"),
        (["submit", "job.yaml", "--env", "A"], "NAME=VALUE"),
        (["resume", "j", "--budget", "nan"], "above 0"),
        (["evict", "j", "--notice", "2d"], "at most 1d"),
        (["cost", "--csv", "--json"], "one of"),
        (["cost", "--by", "team"], "label:KEY"),
        (["status", "j", "--owner", "ana"], "leave out JOB"),
        (["status", "--label", "a=1", "--label", "a=2"], "each name once"),
        (["submit", "job.yaml", "--key", ""], "it is empty"),
        (["update", "j"], "nothing to change"),
        (["update", "j", "--work", "5"], "write 5s"),
        (["validate", "missing.yaml"], "missing.yaml"),
        (["serve", "--config", "missing.yaml"], "missing.yaml"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(offline, words, cause):
    assert cause in offline(*words, exits=2).stderr


@pytest.mark.parametrize("words", [["status"], ["wait", "j"], ["events", "-f"]])
def test_with_no_daemon_the_error_says_how_to_start_one(offline, words):
    assert "`supervisorctl serve`" in offline(*words, exits=1).stderr


def test_doctor_passes_the_defaults_and_gives_the_fix_for_a_failure(offline, tmp_path):
    assert all(check["ok"] for check in json.loads(offline("doctor", "--json").stdout))

    (tmp_path / "file").touch()
    (tmp_path / "config.yaml").write_text("bucket: file/bucket\n")
    result = offline("doctor", "--config", tmp_path / "config.yaml", exits=1)
    assert re.search(r"^failed +bucket write: .*\n +Fix: Check `bucket`", result.stdout, re.M)


def test_a_closed_pipe_is_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([SUPERVISORCTL, "schema"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_closed_streams_are_no_traceback():
    done = subprocess.run(["sh", "-c", '"$0" schema <&- >&-', SUPERVISORCTL], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_manual_lists_every_kind_of_event():
    root = MANUAL.parents[1]
    folders = (root / "supervisor/core", root / "workers")
    source = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    kinds = set(re.findall(r'\b(?:log|note)\(\s*"(\w+)",', source))
    section = MANUAL.read_text().partition("## Events")[2].partition("##")[0]
    assert {"launched", "no_checkpoint"} <= kinds <= set(re.findall(r"`(\w+)`", section))
