"""`supervisorctl simulate`, and the traces that it reads and draws."""

import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from supervisor.cli.commands.simulate import POLICIES
from supervisor.cli.main import main
from supervisor.sim import study, traces

HOUR = 3600
TRACE = {"metadata": {"gap_seconds": 600}, "data": ([1] * 12 + [0] * 6) * 5}


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPOT_HOME", str(tmp_path / "home"))
    (tmp_path / "job.yaml").write_text("run: train\npolicy: {work: 4h, deadline: 6h}\n")
    (tmp_path / "a.json").write_text(json.dumps(TRACE))

    def run(words, code=0):
        result = CliRunner().invoke(main, ["simulate", "job.yaml", *words.split()])
        assert result.exit_code == code, result.output
        return result.stderr if code else result.stdout

    return run


@pytest.mark.parametrize("policy", study.POLICIES)
def test_json_lists_evenly_spaced_runs_and_is_the_same_every_time(simulate, policy):
    words = f"--trace a.json --policy {policy} --starts 4 --json"
    reply = json.loads(simulate(words))
    assert json.loads(simulate(words)) == reply
    assert [run["start_s"] / HOUR for run in reply["runs"]] == [0, 3, 6, 9]
    assert list(reply["runs"][0]) == ["start_s", "finish_s", "cost", "instances"]
    instance = reply["runs"][0]["instances"][0]
    assert list(instance) == ["trace", "market", "launched_s", "ended_s", "work"]
    assert reply["summary"]["mean_cost"] == pytest.approx(sum(r["cost"] for r in reply["runs"]) / 4)


def test_the_flags_set_the_world(simulate):
    flags = "--spot-price 2 --boot 5m --restore 30s --json --starts 1"
    [run] = json.loads(simulate(f"--eviction-rate 0 {flags}"))["runs"]
    assert (run["start_s"], run["finish_s"]) == (0, 4 * HOUR + 330)
    assert run["cost"] == pytest.approx(2 * (4 + 330 / HOUR))


def test_flex_has_its_flags_its_column_and_its_lane(simulate, tmp_path):
    (tmp_path / "job.yaml").write_text("run: train\npolicy: {work: 4h, market: flex}\n")
    flags = "--eviction-rate 1 --starts 1 --flex-price 2 --flex-wait 1h --boot 5m --restore 1m"
    [run] = json.loads(simulate(f"{flags} --json"))["runs"]
    assert (run["finish_s"], run["cost"]) == (5.1 * HOUR, pytest.approx(2 * 4.1))
    assert "ON FLEX" in simulate(f"{flags} --plot run.svg")
    assert "work on flex" in (tmp_path / "run.svg").read_text()
    assert "give at least 28m" in simulate(f"{flags} --flex-run 20m", code=2)


def test_the_table_compares_every_policy(simulate):
    lines = simulate("--trace a.json --starts 2").splitlines()
    assert tuple(line.split()[0] for line in lines[1:5]) == POLICIES == tuple(study.POLICIES)
    assert "$12.24" in lines[-1]


def test_more_evictions_cost_more(simulate):
    replies = [simulate(f"--eviction-rate {rate} --json --starts 4") for rate in (0.05, 0.5, 3)]
    costs = [json.loads(reply)["summary"]["mean_cost"] for reply in replies]
    assert costs[0] < costs[1] < costs[2]


def test_the_plot_is_svg_in_which_a_files_name_stays_text(simulate, tmp_path):
    (tmp_path / "<script>&.json").write_text(json.dumps(TRACE))
    simulate("--trace <script>&.json --starts 1 --plot run.svg")
    plot = ElementTree.parse(tmp_path / "run.svg")
    assert "<script>&" in [element.text for element in plot.iterfind(".//{*}text")]
    assert len(plot.findall(".//{*}rect")) > 10


def test_a_trace_saved_on_windows_gives_the_same_result(simulate, tmp_path):
    (tmp_path / "b.json").write_text(json.dumps(TRACE, indent=1), "utf-8-sig", newline="\r\n")
    assert simulate("--trace b.json --starts 2") == simulate("--trace a.json --starts 2")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "is not a trace"),
        ('{"data": [1]}', "metadata"),
        ('{"metadata": {"gap_seconds": 0}, "data": [1]}', "gap_seconds"),
        ('{"metadata": {"gap_seconds": 60}, "data": []}', "$.data"),
        ('{"metadata": {"gap_seconds": 60}, "data": [1, -1]}', "$.data[1]"),
        ('{"metadata": {"gap_seconds": 60}, "data": [1, 1]}', "less than the deadline of 6h"),
    ],
)
def test_a_bad_trace_is_named_with_its_fault(simulate, tmp_path, text, complaint):
    (tmp_path / "a.json").write_text(text)
    assert complaint in simulate("--trace a.json", code=2)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "give one of"),
        ("--trace a.json --eviction-rate 1", "give one of"),
        ("--trace missing.json", "cannot read the trace"),
        ("--trace a.json --boot 5", "has no unit"),
        ("--trace a.json --boot 3h", "cannot be met"),
        ("--trace a.json --changeover 3h", "lower --changeover"),
        ("--trace a.json --speed 1 --speed 2", "given 2 times for 1 trace"),
        ("--trace a.json --accelerator H100:x", "a name such as H100"),
        ("--trace a.json --speed 2 --policy greedy", "one price and speed 1"),
        ("--trace a.json --spot-price nan", "should be a number"),
        ("--trace a.json --checkpoint-every 1ms", "raise --checkpoint-every"),
    ],
)
def test_bad_usage_is_explained(simulate, words, complaint):
    assert complaint in simulate(words, code=2)


def test_a_job_with_no_work_is_told_what_to_add(simulate, tmp_path):
    (tmp_path / "job.yaml").write_text("run: train\n")
    assert "needs policy.work" in simulate("--trace a.json", code=2)


@pytest.mark.parametrize(
    ("key", "note"),
    [("market: on-demand", "would cost on spot"), ("start_window: 22:00-06:00", "starts at once")],
)
def test_a_policy_key_that_is_not_simulated_is_noted(simulate, tmp_path, key, note):
    (tmp_path / "job.yaml").write_text(f"run: train\npolicy:\n  work: 4h\n  {key}\n")
    result = CliRunner().invoke(main, ["simulate", "job.yaml", "--trace", "a.json", "--starts=1"])
    assert (result.exit_code, note in result.stderr) == (0, True)


def test_each_trace_has_its_own_price_and_speed(simulate):
    flags = "--trace a.json --trace a.json --speed 1 --speed 4 --json --starts 1 --spot-price 1"
    for price, zone in [(2, 1), (6, 0)]:
        [run] = json.loads(simulate(f"{flags} --spot-price {price} --on-demand-price 20"))["runs"]
        first = run["instances"][0]
        assert (first["trace"], first["market"]) == (zone, "spot")
        assert (run["cost"] == pytest.approx(2 * (1 + 600 / HOUR))) == (zone == 1)


def test_an_accelerator_has_the_speed_that_the_job_gives_it(simulate, tmp_path):
    resources = "resources: {accelerators: [A100:8, H100:8], speed: {H100: 4}}"
    (tmp_path / "job.yaml").write_text(f"run: train\n{resources}\npolicy: {{work: 4h}}\n")
    flags = "--eviction-rate 0 --accelerator H100 --json --starts 1"
    finishes_s = [
        json.loads(simulate(f"{flags} {truth}"))["runs"][0]["finish_s"]
        for truth in ("", "--speed 2")
    ]
    assert finishes_s == [HOUR + 600, 2 * HOUR + 600]


def test_with_no_deadline_only_the_default_policy_applies(simulate, tmp_path):
    (tmp_path / "job.yaml").write_text("run: train\npolicy: {work: 4h}\n")
    table = simulate("--trace a.json --starts 2")
    assert "default" in table
    assert "greedy" not in table
    assert "baselines need policy.deadline" in simulate("--trace a.json --policy greedy", code=2)


@pytest.mark.parametrize(
    ("job", "rate"),
    [
        ("policy: {work: 1m}", 0),
        ("resources: {max_hourly_cost: 2}\npolicy: {work: 4h, deadline: 5h}", 1),
    ],
    ids=["shorter than a boot", "late"],
)
def test_a_drawn_trace_outlasts_the_last_run(simulate, tmp_path, job, rate):
    (tmp_path / "job.yaml").write_text(f"run: train\n{job}\n")
    reply = json.loads(simulate(f"--eviction-rate {rate} --starts 2 --json"))
    assert reply["summary"]["unfinished"] == 0


def test_runs_that_the_budget_stopped_are_named(simulate, tmp_path):
    (tmp_path / "job.yaml").write_text("run: train\npolicy: {work: 4h, budget: 2}\n")
    assert "2 of 2 runs of default did not finish" in simulate("--trace a.json --starts 2")


def test_max_hourly_cost_keeps_a_run_off_on_demand(simulate, tmp_path):
    job = "run: train\nresources: {max_hourly_cost: 2}\npolicy: {work: 4h, deadline: 5h}\n"
    (tmp_path / "job.yaml").write_text(job)
    reply = json.loads(simulate("--trace a.json --starts 1 --json"))
    assert {lease["market"] for lease in reply["runs"][0]["instances"]} == {"spot"}
    assert reply["summary"]["missed_deadlines"] == 1
    assert "raise resources.max_hourly_cost" in simulate("--trace a.json --spot-price 3", code=2)


@pytest.mark.parametrize(
    "zone",
    [
        traces.from_rate(0.5, 900, 1, 5000 * HOUR),
        traces.from_rate(0.125, 900, 4, 5000 * HOUR),
        traces.from_history("pool", 0.5, [600, 900, 4000], [900], 1, 5000 * HOUR),
    ],
)
def test_a_drawn_trace_has_the_eviction_rate_that_was_asked_for(zone):
    spells = list(zone.spells(zone.counts[0], 0, zone.length_s))
    hours = sum(until - since for since, until in spells) / HOUR
    assert len(spells) / hours == pytest.approx(0.5, rel=0.06)
