"""A job's life, as commands to a real daemon."""

import csv
import io
import json
import os
import re
import subprocess

import pytest

from tests.support.deployment import COUNTER, POOL_A, SUPERVISORCTL
from tests.support.waiting import wait_for


def as_json(ctl, *words, **options):
    return json.loads(ctl(*words, "--json", **options).stdout)


def test_a_job_is_submitted_read_pulled_and_removed(ctl, job_file, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/input").write_text("from the workdir ")
    (tmp_path / "data").write_text("from a mount")
    path = job_file(
        workdir="code",
        file_mounts={"mounted": "data"},
        secrets=["TOKEN"],
        setup="echo preparing",
        run='echo "$WORD ${#TOKEN}"; cat input mounted > "$OUTPUT_DIR/result"',
    )
    printed = ctl("submit", path, "--env", "WORD=$(no) 007", env={"TOKEN": "twelve chars"}).stdout
    job = re.fullmatch(r"(\w+)\n", printed)[1]

    assert ctl("logs", job, "-f").stdout == "preparing\n$(no) 007 12\n"
    assert "No machine is left" in ctl("wait", job).stderr
    assert ctl("logs", job, "--attempt", 1).stdout == "$(no) 007 12\n"
    [attempt] = as_json(ctl, "status", job)["attempts"]
    assert (attempt["number"], attempt["market"], attempt["end"]) == (1, "spot", "succeeded")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", attempt["ended_at"])
    followed = ctl("events", job, "-f", "--json").stdout.splitlines()
    assert list(map(json.loads, followed)) == as_json(ctl, "events", job)
    assert re.search(rf"{job} +succeeded", ctl("events").stdout)
    report = ctl("cost", job).stdout
    for words in ("Break-even", "booting", "useful", "an estimate"):
        assert words in report

    ctl("pull", job, tmp_path / "out")
    assert (tmp_path / "out/result").read_text() == "from the workdir from a mount"
    assert "$CHECKPOINT_DIR" in ctl("pull", job, tmp_path / "none", "--checkpoint", exits=1).stderr
    assert not (tmp_path / "none").exists()

    ctl("rm", job, input="n\n", exits=1)
    assert "--yes" in ctl("rm", job, input="", exits=2).stderr
    assert ctl("logs", job).stdout
    ctl("rm", job, input="y\n")
    assert not ctl("logs", job).stdout
    assert job not in ctl("status").stdout


def test_a_job_is_evicted_cancelled_and_resumed(ctl, shared, job_file, tmp_path):
    path = job_file(run=COUNTER, envs={"FINISH": str(tmp_path / "finish")})
    job = ctl("submit", path).stdout.strip()
    shared.wait_checkpoint(job)
    assert job in [machine["job"] for machine in as_json(ctl, "instances")]
    assert job in ctl("instances").stdout
    assert "still running" in ctl("wait", job, "--timeout", "0.1s", exits=1).stderr
    assert "cancel it first" in ctl("rm", job, "--yes", exits=1).stderr
    assert "1 node" in ctl("evict", job, "--node", 1, exits=1).stderr

    ctl("evict", job, "--notice", "0s")
    assert shared.wait_running(job, attempt=2)["attempts"][0]["end"] == "lost"
    assert as_json(ctl, "cancel", job)["state"] == "cancelled"
    ctl("wait", job, exits=1)
    shared.wait_ended(job, "cancelled")

    newest = as_json(ctl, "checkpoints", job)[-1]["name"]
    assert newest in ctl("checkpoints", job).stdout
    ctl("pull", job, tmp_path / "saved", "--checkpoint")
    assert "step-" + (tmp_path / "saved/step").read_text().strip() == newest

    (tmp_path / "finish").touch()
    ctl("resume", job, "--budget", 5)
    final = as_json(ctl, "wait", job)
    assert (final["budget"], final["attempts"][-1]["resumed_from"]) == (5, newest)


def test_a_group_is_run_resumed_costed_and_pulled_as_one(ctl, job_file, tmp_path):
    mended = tmp_path / "mended"
    script = f'echo "$N"; [ "$N" = a -o -e "{mended}" ]; echo "$N" > "$OUTPUT_DIR/n"'
    path = job_file(name="my sweep", sweep={"N": ["a", "b"]}, run=script)

    group = as_json(ctl, "run", path, exits=1)
    assert group["members"] == {"succeeded": 1, "failed": 1}
    assert re.search(r"my sweep-1 +failed", ctl("status", "my sweep").stdout)
    assert "1 of 2 members have no output" in ctl("pull", group["id"], tmp_path / "out").stderr

    mended.touch()
    ctl("resume", "my sweep")
    assert as_json(ctl, "wait", "my sweep")["members"] == {"succeeded": 2}
    ctl("pull", "my sweep", tmp_path / "out")
    assert [(tmp_path / f"out/{index}/n").read_text() for index in (0, 1)] == ["a\n", "b\n"]
    report = as_json(ctl, "cost", "my sweep")
    assert len(report["jobs"]) == 2
    assert report["total"]["cost"] == pytest.approx(sum(job["cost"] for job in report["jobs"]))
    assert "name one of its members" in ctl("evict", "my sweep", exits=1).stderr
    assert "cannot be resumed" in ctl("resume", "my sweep-0", exits=1).stderr

    assert ctl("logs", "my sweep", "--follow").stdout == "a\nb\nb\n"
    second = as_json(ctl, "logs", "my sweep", "--attempt", "2")
    assert second == [{"source": "my sweep-1: attempt 2", "text": "b\n"}]
    outcomes = [e["job"] for e in as_json(ctl, "events", "my sweep") if e["kind"] == "succeeded"]
    assert outcomes == [f"{group['id']}m0", f"{group['id']}m1"]


def test_run_prints_the_job_s_output_and_fails_with_it(ctl, job_file):
    result = ctl("run", job_file(run="echo so far; exit 3"), exits=1)
    assert result.stdout == "so far\n"
    assert re.search(r"failed \(.*3.*No machine is left", result.stderr)


def test_a_crash_is_one_line_in_lists_and_has_its_output_in_the_job_s_status(ctl, job_file):
    script = r"printf 'step 1\n  a frame\n\033[31mOutOfMemoryError\033[0m\n'; exit 3"
    path = job_file(name="crasher", run=script, policy={"max_failures": 1})
    gist = "the command exited with code 3: OutOfMemoryError"
    assert ctl("run", path, exits=1).stderr.count(gist) == 2
    assert ctl("events", "crasher").stdout.count(f"{gist}\n") == 2
    assert f"{gist}\n" in ctl("status").stdout
    assert "\nstep 1\n  a frame\nOutOfMemoryError\n" in ctl("status", "crasher").stdout


@pytest.mark.parametrize("policy", [{}, {"work": "1h"}])
def test_the_progress_shown_is_the_job_s_own_figure(ctl, shared, job_file, policy):
    script = """
        echo 42% > "$SPOT_PROGRESS_FILE"
        mkdir "$CHECKPOINT_DIR/a"; touch "$CHECKPOINT_DIR/a/_SUCCESS"; sleep 600
    """
    job = ctl("submit", job_file(run=script, policy=policy)).stdout.strip()
    shared.wait_checkpoint(job)
    status = ctl("status", job).stdout
    ctl("cancel", job)
    assert re.search(r"Progress +42%", status)


def test_a_dry_run_shows_the_request_and_submits_nothing(ctl, job_file):
    path = job_file(name="only a look", resources={"infra": "local/a"})
    assert [p["pool"] for p in as_json(ctl, "submit", path, "--dry-run")["pools"]] == [POOL_A]
    assert re.search(r'\$0\.90.*"boot_script"', ctl("submit", path, "--dry-run").stdout, re.S)
    ctl("status", "only a look", exits=1)


def test_a_job_that_fits_no_pool_is_refused(ctl, job_file):
    result = ctl("submit", job_file(resources={"accelerators": "H100:8"}), exits=1)
    assert "no pool fits" in result.stderr
    assert not result.stdout


def test_a_stalled_job_says_why_and_its_alert_says_what_to_do(ctl, shared, stalled):
    job = stalled(policy={"page_after": "0s"})
    wait_for(lambda: any(job in a["jobs"] for a in shared.get("/v1/alerts")), "the alert")
    status = ctl("status", job).stdout
    assert re.search(r"Reason +waiting since .*no capacity.*paging from", status)
    assert re.search(r"local/c/small spot +no capacity", status)
    alerts = ctl("alerts").stdout
    assert re.search(rf"no_capacity.*{job}.*Next .*\n +supervisorctl status {job}\n", alerts, re.S)
    assert "no attempt" in ctl("logs", job).stderr


def test_status_lists_every_page_and_cancel_ends_a_whole_group(ctl, stalled, monkeypatch):
    monkeypatch.setattr("supervisor.client._connection.PAGE_SIZE", 2)
    group = stalled(array=5)
    assert [j["index"] for j in as_json(ctl, "status") if j["group"] == group] == [0, 1, 2, 3, 4]
    assert as_json(ctl, "cancel", group)["members"] == {"cancelled": 5}
    [watched] = ctl("status", group, "--watch", "--json").stdout.splitlines()
    assert json.loads(watched)["state"] == "cancelled"


@pytest.mark.parametrize("name", ["../a/b?c#d%2F &e", "[bold]é :smile:", "=1+1", "007"])
def test_any_name_finds_its_job_and_stays_text(ctl, stalled, name):
    job = stalled(name=name)
    assert as_json(ctl, "status", name)["id"] == job
    assert name in ctl("status").stdout
    [row] = csv.DictReader(io.StringIO(ctl("cost", name, "--csv").stdout))
    assert (row["name"], float(row["cost"])) == (f"'{name}", 0)


def test_a_name_that_two_jobs_share_steers_neither(ctl, shared, stalled):
    twins = [stalled(name="twin"), stalled(name="twin")]
    error = ctl("cancel", "twin", exits=1).stderr
    for job in twins:
        assert job in error
        assert shared.status(job)["state"] == "pending"


def test_a_pool_s_capacity_is_set_and_shown(ctl):
    ctl("pools", "set", POOL_A, "--capacity", 17)
    assert re.search(rf"{POOL_A} +\$0\.90 +\$2\.70 +\d+ of 17", ctl("pools").stdout)
    assert POOL_A in ctl("pools", "set", "local/z/small", "--capacity", 1, exits=1).stderr


def test_a_test_alert_fails_when_a_target_does(ctl, pager):
    assert [trial["ok"] for trial in as_json(ctl, "alerts", "test")] == [True]
    assert json.loads(ctl("alerts", "--json", "test").stdout)[0]["ok"]
    pager.fail(400)
    try:
        assert "not delivered" in ctl("alerts", "test", exits=1).stderr
    finally:
        pager.recover()


def test_bash_completes_commands_and_job_names(shared, stalled):
    stalled(name="completable")
    stalled(name="comp $(needs quoting)")
    script = """
        eval "$(supervisorctl completion bash)"
        offer() { COMP_WORDS=(supervisorctl "$@"); COMP_CWORD=$#; COMPREPLY=()
                  _supervisorctl_completion supervisorctl; echo "${COMPREPLY[*]}"; }
        offer che; offer logs comp
    """
    env = shared.env | {"PATH": f"{os.path.dirname(SUPERVISORCTL)}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == "checkpoints\ncompletable\n", done.stderr
