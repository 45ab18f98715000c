"""Fixing, branching, choosing and ranking jobs, as commands to a real daemon."""

import csv
import io
import json
import re

import pytest

pytestmark = pytest.mark.system

NO_MACHINE = {"infra": "local/c"}
SAVE = """
save() {
  mkdir "$CHECKPOINT_DIR/step-$1"; echo "$1" > "$CHECKPOINT_DIR/step-$1/step"
  touch "$CHECKPOINT_DIR/step-$1/_SUCCESS"
}
"""


def as_json(ctl, *words, **options):
    return json.loads(ctl(*words, "--json", **options).stdout)


@pytest.fixture
def waiting(ctl, job_file):
    """Submits jobs that never get a machine, and cancels them afterwards."""
    jobs = []

    def submit(*flags, **job):
        jobs.append(ctl("submit", job_file(resources=NO_MACHINE, **job), *flags).stdout.strip())
        return jobs[-1]

    yield submit
    for job in jobs:
        ctl("cancel", job)


def test_a_crash_is_read_fixed_resumed_and_branched(ctl, shared, job_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "code/train.sh"
    script.parent.mkdir()
    script.write_text(f"""{SAVE}
        [ -z "$RESUME_FROM" ] || exit 3
        save 1; until [ -e "{tmp_path}/go" ]; do sleep 0.1; done; save 2; seq 5; exit 3
    """)
    path = job_file(workdir="code", run="bash train.sh", envs={"LR": "1"})
    job = ctl("submit", path, "--name", "looped").stdout.strip()
    shared.wait_checkpoint(job)
    (tmp_path / "go").touch()
    assert f"resume {job}" in ctl("wait", job, exits=1).stderr
    assert ctl("logs", job, "--tail", 2).stdout == "4\n5\n"
    assert ctl("logs", job, "--tail", 1, "-f").stdout == "5\n"
    assert ctl("logs", job, "--tail", 0).stdout == ""
    assert "resume" in ctl("update", job, "--priority", 1, exits=1).stderr

    assert "Warning" not in ctl("resume", job).stderr
    ctl("wait", job, exits=1)
    script.write_text('echo "from $(cat "$RESUME_FROM/step") at $LR"; [ "$LR" != 2 ]')
    assert re.search(rf"code has changed.*update {job} FILE", ctl("resume", job).stderr)
    ctl("wait", job, exits=1)

    assert "from step-1 (" in ctl("pull", job, "first", "--at", "step-1").stdout
    assert (tmp_path / "first/step").read_text() == "1\n"
    assert "step-9" in ctl("pull", job, "none", "--at", "step-9", exits=1).stderr
    branch = ctl("run", path, "--from", "looped", "--at", "step-1", "--env", "LR=5")
    assert branch.stdout == "from 1 at 5\n"
    assert ctl("run", path, "--from", "first").stdout == "from 1 at 1\n"
    (tmp_path / "looped").mkdir()
    assert f"write {job} for the job" in ctl("submit", path, "--from", "looped", exits=2).stderr
    assert "neither a job nor a path" in ctl("submit", path, "--from", "lopped", exits=1).stderr

    fixed = ctl("resume", job, path, "--env", "LR=2")
    assert "from step-2, as version 2" in fixed.stdout
    assert "has changed" not in fixed.stderr
    ctl("wait", job, exits=1)
    assert as_json(ctl, "resume", job, "--env", "LR=3", "--at", "step-1")["version"] == 3
    ctl("wait", job)
    assert ctl("logs", job, "--tail", 2).stdout == "from 2 at 2\nfrom 1 at 3\n"
    status = ctl("status", job).stdout
    assert re.search(r"Version +3.*step-2 +2 +crashed.*step-1 +3 +succeeded", status, re.S)

    ctl("rm", job, "--yes")
    assert "were removed" in ctl("checkpoints", job).stdout


def test_a_live_job_is_updated(ctl, waiting, job_file):
    job = waiting()
    assert "--work" in ctl("update", job, "--deadline", "9d", exits=1).stderr
    assert "deadline" in ctl("update", job, "--deadline", "soon", exits=2).stderr
    flags = ["--deadline", "9d", "--work", "1h", "--budget", 50, "--priority", -2]
    said = ctl("update", job, *flags, "--on-demand-after", "never").stdout
    assert re.search(r"deadline \d{4}-.*work 1h, budget \$50\.00, priority -2", said)
    assert re.search(r"Priority +-2.*8d2\dh to spare.*of \$50", ctl("status", job).stdout, re.S)
    assert "version 2" in ctl("update", job, job_file(resources=NO_MACHINE, run="false")).stdout


def test_a_key_gives_the_first_job_and_a_job_says_what_it_waits_for(ctl, waiting):
    parent = waiting("--key", "once", "--name", "the parent")
    assert waiting("--key", "once", "--name", "the parent") == parent
    status = ctl("status", waiting("--after", "the parent")).stdout
    assert re.search(rf"After +{parent}  the parent, pending", status)


def test_a_shared_name_reads_the_live_job_and_changes_none(ctl, waiting):
    older, newer = waiting(name="namesake"), waiting(name="namesake")
    ctl("cancel", newer)
    assert as_json(ctl, "status", "namesake")["id"] == older
    for words in (["update", "--priority", 1], ["resume"], ["evict"], ["rm", "-y"]):
        assert newer in ctl(*words, "namesake", exits=1).stderr
    ctl("cancel", older)
    assert as_json(ctl, "cost", "namesake")["jobs"][0]["id"] == newer


def test_jobs_are_chosen_and_totalled_by_owner_and_label(ctl, waiting):
    ours = ["--label", "study=x"]
    speech = [waiting(*ours, "--label", "team=speech") for _ in range(2)]
    bare = waiting(*ours)
    waiting("--label", "team=speech")
    ctl("cancel", bare)

    both = [*ours, "--label", "team=speech"]
    assert [job["id"] for job in as_json(ctl, "status", *both)] == speech[::-1]
    listed = ctl("status", *ours, "--owner", "admin").stdout
    assert re.search(r"study=x team=speech.*In all: .*2 pending", listed, re.S)
    totals = as_json(ctl, "status", *ours, "--by", "label:team")
    assert [(row["name"], row["jobs"]) for row in totals] == [
        ("speech", {"pending": 2}),
        (None, {"cancelled": 1}),
    ]
    assert re.search(
        r"admin .* 1 cancelled, 2 pending", ctl("status", *ours, "--by", "owner").stdout
    )
    assert re.search(
        r"TEAM +JOBS.*speech +2 ", ctl("cost", *ours, "--by", "label:team").stdout, re.S
    )
    rows = csv.DictReader(io.StringIO(ctl("cost", *both, "--csv").stdout))
    assert [(row["owner"], row["labels"]) for row in rows] == [("admin", "study=x team=speech")] * 2
    for command in ("status", "cost"):
        assert ctl(command, "--owner", "nobody").stdout == "No jobs match.\n"


def test_a_sweep_is_ranked_and_its_members_are_named_with_their_values(ctl, job_file, tmp_path):
    script = 'echo "{\\"loss\\": $LOSS}" >> "$SPOT_METRICS_FILE"; seq "$LOSS"; '
    script += '[ "$LOSS" = 3 ] || touch "$OUTPUT_DIR/f"'
    rank_by = {"metric": "loss", "goal": "min"}
    group = as_json(ctl, "run", job_file(run=script, sweep={"LOSS": [3, 1, 2]}, rank_by=rank_by))[
        "id"
    ]
    ranked = re.findall(r"LOSS=(\d) +loss=(\d)", ctl("status", group).stdout)
    assert ranked == [("1", "1"), ("2", "2"), ("3", "3")]
    assert re.search(r"Job .*LOSS=3.*Metrics +loss=3", ctl("status", f"{group}m0").stdout, re.S)
    tails = ctl("logs", group, "--tail", 1)
    assert tails.stdout == "3\n1\n2\n"
    for shown in (
        tails.stderr,
        ctl("status").stdout,
        ctl("events").stdout,
        ctl("events", group).stdout,
        ctl("cost", group).stdout,
        ctl("wait", f"{group}m0").stderr,
        ctl("pull", group, tmp_path / "out").stderr,
    ):
        assert "LOSS=3" in shown


def test_a_pool_is_flagged_for_what_is_true_now(ctl, shared, waiting):
    job = waiting()
    shared.wait_until(job, lambda status: status["refusals"], "it was refused")
    ctl("cancel", job)
    assert re.search(r"local/c/small .*  no capacity; refused \w+ ago", ctl("pools").stdout)
    try:
        ctl("pools", "set", "local/c/small", "--capacity", 1)
        assert re.search(r"local/c/small .*  refused \w+ ago", ctl("pools").stdout)
    finally:
        ctl("pools", "set", "local/c/small", "--capacity", 0)
