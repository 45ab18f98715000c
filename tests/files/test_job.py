import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from supervisor.files.errors import FileError
from supervisor.files.job import JobFile, Member, load_job, read_secrets
from supervisor.files.job_sections import Checkpoint, Container, Policy, Resources

FULL = """
name: <b>fine tune</b>; $(x)
workdir: .
setup: pip install -r requirements.txt
run: python train.py
envs: {A: no, B: 1e-4, C: 007, D: 3.10, E: ""}
secrets: [HF_TOKEN]
file_mounts: {data: "s3://corpus/v2", ~/copy.yaml: job.yaml}
container: {image: pytorch/pytorch, username: me, password_secret: HF_TOKEN}
num_nodes: {min: 2, max: 4}
sweep: {LR: [1e-4, 0.10], MODE: [null, on]}
max_parallel: 2
on_demand_members: 1
resources:
  accelerators: [A100:8, H100]
  cpus: 8+
  memory: 32GB+
  disk_size: 1TB
  instance_type: g5.xlarge
  infra: [AWS/us-east-1, gcp]
  max_hourly_cost: $15
checkpoint: {format: marker, keep: 5, signal: none, page_after: never}
policy:
  on_demand_after: 30 min
  deadline: 2030-01-31 09:00:00+01:00
  work: 48h
  budget: 500
  retry_on_exit_codes: 42
  start_window: Sat-Sun
  timezone: Europe/Berlin
"""


def test_every_key_comes_out_ready_to_use(write, tmp_path):
    job = load_job(write(FULL))
    assert job.name == "<b>fine tune</b>; $(x)"
    assert job.workdir == str(tmp_path)
    assert job.envs == {"A": "no", "B": "1e-4", "C": "007", "D": "3.10", "E": ""}
    assert job.file_mounts == {"data": "s3://corpus/v2", "~/copy.yaml": str(tmp_path / "job.yaml")}
    assert (job.num_nodes.min, job.num_nodes.max) == (2, 4)
    resources = job.resources
    assert [(each.name, each.count) for each in resources.accelerators] == [
        ("A100", 8),
        ("H100", 1),
    ]
    assert (resources.cpus, resources.memory, resources.disk_size) == (8, 32, 1024)
    assert (resources.instance_type, resources.infra) == (("g5.xlarge",), ("aws/us-east-1", "gcp"))
    assert resources.max_hourly_cost == 15
    assert (job.checkpoint.signal, job.checkpoint.page_after) == (None, None)
    assert job.policy.on_demand_after == timedelta(minutes=30)
    assert job.policy.deadline == datetime(2030, 1, 31, 8, tzinfo=UTC)
    assert job.policy.retry_on_exit_codes == (42,)
    assert job.policy.window_minutes() == ((7200, 10_080),)


def test_the_json_form_is_the_same_job_for_the_api_and_as_a_file(write):
    job = load_job(write(FULL))
    text = json.dumps(job.model_dump(mode="json"))
    assert JobFile.model_validate_json(text) == job
    assert JobFile.model_validate(job.model_dump()) == job
    assert load_job(write(text, "again.json")) == job


def test_only_run_is_required_and_empty_keys_take_their_defaults(write):
    job = load_job(write("run: 'true'\nenvs:\nresources:\npolicy: {page_after: }", "bert/job.yaml"))
    assert job == JobFile(name="bert", run="true")
    assert (job.workdir, job.checkpoint.signal, job.policy.market) == (None, "SIGTERM", "spot")
    assert job.members() == [Member("bert", {}, None)]
    assert load_job(write("run: x", "bert/eval.yml")).name == "eval"


@pytest.mark.parametrize("typed", ["A100:8", "{A100: 8}", "[A100:8]", "{A100:8}", "[A100: 8]"])
def test_accelerators_read_the_same_in_every_form(write, typed):
    job = load_job(write(f"run: x\nresources:\n  accelerators: {typed}"))
    assert job.model_dump(mode="json")["resources"]["accelerators"] == ["A100:8"]


@pytest.mark.parametrize("typed", ["runs/a", "./runs/a/", "runs//a", r"runs\a"])
def test_a_checkpoint_folder_reads_the_same_in_every_form(write, typed):
    assert load_job(write(f"run: x\ncheckpoint:\n  dir: {typed}")).checkpoint.dir == "runs/a"


def test_an_env_without_a_value_must_be_given_at_submit(write):
    path = write("run: x\nenvs:\n  A: 1\n  MODEL:\n")
    with pytest.raises(FileError, match=r"job.yaml:4: envs.MODEL: has no value.*--env"):
        load_job(path, {})
    assert load_job(path, {"MODEL": "a b", "A": "2"}).envs == {"A": "2", "MODEL": "a b"}


def test_a_sweep_makes_one_member_for_each_combination(write):
    members = load_job(write(FULL)).members()
    assert [(each.index, each.envs["LR"], each.envs["MODE"]) for each in members] == [
        (0, "1e-4", "null"),
        (1, "1e-4", "on"),
        (2, "0.10", "null"),
        (3, "0.10", "on"),
    ]
    assert {each.envs["C"] for each in members} == {"007"}


def test_members_have_distinct_names_that_are_themselves_valid():
    members = JobFile(name="n" * 100, run="x", array=11).members()
    assert len({JobFile(name=each.name, run="x").name for each in members}) == 11


HUGE_SWEEP = "sweep: {" + ", ".join(f"V{n}: [0,1,2,3,4,5,6,7,8,9]" for n in range(12)) + "}"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("policy:\n  budgt: 5", "job.yaml:3: policy.budgt: unknown key; did you mean 'budget'"),
        ("Setup: x", "did you mean 'setup'"),
        ("budget: 5", "belongs at policy.budget"),
        ("container: {image: a, user: b}", "did you mean 'username'"),
        ("zzz:", "the valid ones here are name, labels"),
        ("policy: {budget:5}", "space after the colon"),
        ("policy:\n\u00a0\u00a0budget: 5", "job.yaml:3: .*non-breaking space"),
        ("policy:\n  page_after: 15", "job.yaml:3: policy.page_after: 15 has no unit"),
        ("policy:\n  deadline: 60h", "job.yaml:3: policy.deadline: needs policy.work"),
        ("policy: {deadline: 2030-01-01T09:00, work: 1h}", "its zone"),
        ("policy: {deadline: 2030-13-01T09:00Z, work: 1h}", "is not a time"),
        ("policy:\n  budget: 1,500", "plain number"),
        ("policy: {budget: nan}", "policy.budget"),
        ("policy: {budget: 0}", "greater than 0"),
        ("policy: {timezone: ../../etc/passwd}", "not a known time zone"),
        ("policy: {timezone: Europe}", "not a known time zone"),
        ("checkpoint: {signal: SIGKILL}", "SIGTERM"),
        ("checkpoint: {dir: ./}", "checkpoint.dir: is emptied before each restore"),
        ("checkpoint: {dir: /home/}", "is emptied before each restore"),
        ("checkpoint: {dir: ../runs}", "should be in the workdir"),
        ("checkpoint: {dir: $HOME/runs}", "with no variables"),
        ("checkpoint: {dir: 's3://b/runs'}", "a folder on the machine"),
        ("resources: {infra: us-east-1}", "provider is one of"),
        ("resources: {memory: lots}", "should be a size"),
        ("resources: {accelerators: A100:0.5}", "whole number"),
        ("resources: {accelerators: L4, speed: 2}", "each accelerator its speed"),
        ("resources: {accelerators: L4, speed: {L4: 0}}", "resources.speed.L4"),
        ("resources: {accelerators: L4, speed: {L4: .nan}}", "resources.speed.L4"),
        ("resources: {accelerators: L4, speed: {L40: 2}}", "not under accelerators"),
        ("resources: {accelerators: L4, speed: {L4: 2, l4: 3}}", "given twice"),
        ("resources: {image_id: 'docker:ubuntu'}", "under 'container'"),
        ("container: --privileged", "an image's name"),
        ("container: {image: a, username: b, password_secret: P}", "names under secrets"),
        ("num_nodes: 0", "from 1 to 256"),
        ("num_nodes: {min: 4, max: 2}", "more than max"),
        ("envs: {A B: 1}", "a variable's name"),
        ("envs: {CHECKPOINT_DIR: x}", "set by spot-supervisor"),
        ("secrets: [SPOT_JOB_KEY]", "set by spot-supervisor"),
        ('envs: {A: "a\\0"}', "NUL"),
        ("envs: {A: [1]}", "should be text"),
        ("envs: {A: 1}\nsecrets: [A]", "also under secrets"),
        ("envs: {A: 1}\nsweep: {A: [1]}", "also under sweep"),
        ('name: "a\\e[2J"', "printable"),
        ("sweep: {A: []}", "no values"),
        ("sweep: {A: [1]}\narray: 2", "cannot go with sweep"),
        (HUGE_SWEEP, "makes 1,000,000,000,000 jobs, over the limit of 10,000"),
        (f"array: 10000\nsetup: {'x' * 30_000}", "together are over the limit of 256 MiB"),
        ("array: 10001", "makes 10,001 jobs"),
        ("max_parallel: 2", "sweep or array only"),
        ("array: 9\nmax_parallel: 2\non_demand_members: 3", "more than the 2"),
        ("workdir: absent", "job.yaml:2: workdir: .*absent' does not exist"),
        ("workdir: job.yaml", "is a file"),
        ("file_mounts: {a: absent}", "does not exist"),
        ("file_mounts: {../a: job.yaml}", "without '..'"),
        ("file_mounts: {a: 'az://c@data.blob.core.windows.net/v2'}", "CONTAINER@ACCOUNT"),
        ("file_mounts: {a: 'ftp://host/a'}", "s3://"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_job_file_gets_its_line_and_cause(write, lines, message):
    with pytest.raises(FileError, match=message):
        load_job(write(f"run: x\n{lines}\n"))


@pytest.mark.parametrize("secrets", ["[TOKEN=hunter2]", "{TOKEN: hunter2}", "[TOKEN: hunter2]"])
def test_a_value_typed_under_secrets_is_refused_and_not_echoed(write, secrets):
    with pytest.raises(FileError, match="names only") as caught:
        load_job(write(f"run: x\nsecrets: {secrets}"))
    assert "hunter2" not in str(caught.value)


def test_every_missing_secret_is_named():
    job = JobFile(run="x", secrets=["A", "B", "C"])
    with pytest.raises(FileError, match="A, C;"):
        read_secrets(job, {"B": "1", "C": ""})
    with pytest.raises(FileError, match="secret C holds"):
        read_secrets(job, {"A": "1", "B": "2", "C": "\udcff"})
    assert read_secrets(job, dict.fromkeys("ABCD", "v")) == dict.fromkeys("ABC", "v")


def test_a_request_is_held_to_the_files_size_limit():
    with pytest.raises(ValidationError, match="1 MiB"):
        JobFile(run="x", envs={f"V{n}": "x" * 100_000 for n in range(11)})


KEYS = [(key,) for key in JobFile.model_fields] + [
    (model.__name__.lower(), key)
    for model in (Resources, Checkpoint, Policy, Container)
    for key in model.model_fields
]
AWKWARD = [
    None, True, -1, 0, 3, 10**30, 1.5, 1e308, float("nan"), float("inf"), "", " ", "3", "1h", "0s",
    "A", "A:1", "a\0", "\ud800", "none", "never", "aws", "Mon", "9" * 5000,
    "0001-01-01T00:00+23:00", "2030-01-01T00:00:00.5Z", "2000-01-01T00:00+05:00", "s3://b",
]  # fmt: skip


def assert_refused_or_round_trips(key, value):
    for part in reversed(key):
        value = {part: value}
    body = {"run": "x", **value}
    body = body | {"policy": {"work": "1h", **body["policy"]}} if key[1:] == ("deadline",) else body
    try:
        job = JobFile.model_validate(body)
    except ValidationError:
        return
    text = json.dumps(job.model_dump(mode="json"), allow_nan=False, ensure_ascii=False)
    assert "\\u0000" not in text
    assert JobFile.model_validate_json(text.encode()) == job


def test_an_awkward_value_at_any_key_is_refused_or_round_trips():
    for key in KEYS:
        for value in AWKWARD:
            for shape in (value, [value], {"A": value}, {"A": [value]}, {str(value): "a"}):
                assert_refused_or_round_trips(key, shape)


ANY_JSON = st.recursive(
    st.sampled_from(AWKWARD) | st.text(max_size=5) | st.floats() | st.integers(),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["A", "name", "count", "min", "max", "image"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from(KEYS), ANY_JSON)
def test_any_json_is_refused_or_round_trips(key, value):
    assert_refused_or_round_trips(key, value)


def test_an_accelerator_that_speed_leaves_out_has_speed_1():
    resources = Resources.model_validate({"accelerators": ["T4", "L4"], "speed": {"T4": 0.5}})
    assert resources.speeds() == {"t4": 0.5, "l4": 1}
    assert Resources.model_validate({"accelerators": ["T4", "L4"]}).speeds() == {}
