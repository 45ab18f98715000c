"""A service on made-up traces: the daemon's own policy, SpotHedge, and the command."""

import json
import math
import random

import pytest
from click.testing import CliRunner

from supervisor.cli.main import main
from supervisor.core.admission.replicas import Target
from supervisor.sim.serving.policies import POLICIES
from supervisor.sim.serving.replay import default
from supervisor.sim.serving.spothedge import spothedge
from supervisor.sim.serving.world import Lease, World, measure
from supervisor.sim.traces import Trace
from supervisor.sim.world import Pool

HOUR = 3600
ALWAYS, NEVER = [9] * 6, [0] * 6


def world_of(*zones, gap_s=HOUR, boot_s=120, notice_s=120, replicas=3, **target):
    return World(
        target=Target(replicas=replicas, **target),
        traces=[Trace.from_ticks(f"zone{n}", ticks, gap_s) for n, ticks in enumerate(zones)],
        pools=[Pool(spot_price=1, on_demand_price=3)] * len(zones),
        duration_s=len(zones[0]) * gap_s,
        boot_s=boot_s,
        notice_s=notice_s,
    )


def drawn(dice, ticks):
    """Spells with a long tail, in some of which there is room for only a few."""
    data = []
    while len(data) < ticks:
        data += [dice.choice((9, 9, 9, 1, 2))] * math.ceil(dice.lognormvariate(2, 1.2))
        data += [0] * math.ceil(dice.lognormvariate(1, 1))
    return data[:ticks]


def on_demand(run):
    return [(i.launched_s, i.ended_s) for i in run.instances if i.market == "on-demand"]


def test_the_figures_leave_out_two_boots_and_bill_a_minute_at_least():
    world = world_of([9], gap_s=1200, boot_s=100, replicas=1)
    leases = [
        Lease(0, "spot", 0, 100, 600),
        Lease(0, "spot", 610, None, 620),
        Lease(0, "on-demand", 750, 850, 1200),
    ]
    run = measure(world, 0, leases)
    assert run.availability == pytest.approx(1 - 250 / 1000)
    assert run.cost_vs_on_demand == pytest.approx((400 + 60 + 3 * 450) / (3 * 1000))


def test_in_a_calm_world_we_buy_no_spare_and_spothedge_buys_one():
    world = world_of(ALWAYS, ALWAYS, ALWAYS, availability=0.995)
    ours, theirs = default(world, 0), spothedge(world, 0)
    assert sorted(lease.trace for lease in ours.instances) == [0, 1, 2]
    assert (ours.availability, ours.cost_vs_on_demand) == (1, pytest.approx(3 / 9))
    assert (theirs.availability, theirs.cost_vs_on_demand) == (1, pytest.approx(4 / 9))


@pytest.mark.parametrize(
    ("boot_s", "notice_s", "short_s"), [(120, 120, 0), (120, 0, 120), (600, 120, 480)]
)
def test_a_replacement_starts_at_the_notice(boot_s, notice_s, short_s):
    world = world_of([9, 9, 0, 0, 0, 0], ALWAYS, ALWAYS, boot_s=boot_s, notice_s=notice_s)
    run = default(world, 0)
    assert run.instances[3].launched_s == 2 * HOUR - notice_s
    assert (1 - run.availability) * (6 * HOUR - 2 * boot_s) == pytest.approx(short_s)
    assert (len(run.instances), on_demand(run)) == (4, [])


def test_on_demand_covers_a_drought_and_goes_when_spot_is_ready():
    run = default(world_of([9, 9, 0, 0, 9, 9], NEVER), 0)
    assert run.availability == 1
    assert len(on_demand(run)) == 3
    for launched_s, ended_s in on_demand(run):
        assert launched_s == 2 * HOUR - 120
        assert 4 * HOUR + 120 <= ended_s <= 4 * HOUR + 240


def test_spothedge_ignores_the_notice():
    run = spothedge(world_of([9, 9, 0, 0, 9, 9]), 0)
    assert (1 - run.availability) * (6 * HOUR - 240) == pytest.approx(120)


def test_a_higher_target_buys_more_availability():
    dice = random.Random(1)
    zones = [drawn(dice, 72) for _ in range(3)]
    loose, strict = (
        default(world_of(*zones, gap_s=300, notice_s=0, availability=share), 0)
        for share in (0.9, 0.9999)
    )
    assert 0.9 < loose.availability < 0.995 < strict.availability
    assert loose.cost_vs_on_demand < strict.cost_vs_on_demand


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("policy", POLICIES)
def test_a_run_keeps_to_the_traces_and_to_its_base(policy, seed):
    dice = random.Random(seed)
    replicas = dice.randint(1, 5)
    world = world_of(
        *(drawn(dice, 36) for _ in range(dice.randint(1, 4))),
        gap_s=300,
        boot_s=dice.choice((0, 60, 600)),
        notice_s=dice.choice((0, 30, 120)),
        replicas=replicas,
        on_demand_base=dice.randint(0, replicas // 2),
        availability=dice.choice((0.9, 0.99, 0.999, 1)),
    )
    leases = POLICIES[policy](world, 0).instances
    for lease in leases:
        ready_s = lease.launched_s + world.boot_s
        assert lease.ready_s == ready_s or (lease.ready_s is None and lease.ended_s <= ready_s)
    for moment in range(0, int(world.duration_s), 60):
        alive = [lease for lease in leases if lease.launched_s <= moment < lease.ended_s]
        assert sum(lease.market == "on-demand" for lease in alive) >= world.target.on_demand_base
        assert len(alive) <= 4 * replicas
        for zone, trace in enumerate(world.traces):
            held = sum((lease.trace, lease.market) == (zone, "spot") for lease in alive)
            assert held <= trace.count_at(moment)


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPOT_HOME", str(tmp_path / "home"))
    (tmp_path / "service.yaml").write_text("run: serve\nservice: {replicas: 2}\n")
    (tmp_path / "job.yaml").write_text("run: train\npolicy: {work: 1h}\n")
    for name, data in (("a", [2, 2, 0, 2, 2, 2]), ("b", ALWAYS)):
        trace = {"metadata": {"gap_seconds": HOUR}, "data": data}
        (tmp_path / f"{name}.json").write_text(json.dumps(trace))

    def run(words, code=0, file="service.yaml"):
        result = CliRunner().invoke(main, ["simulate", file, *words.split()])
        assert result.exit_code == code, result.output
        return result.stderr if code else result.stdout

    return run


@pytest.mark.parametrize("policy", POLICIES)
def test_json_lists_each_runs_instances_and_is_the_same_every_time(simulate, policy):
    words = (
        "--trace a.json --trace b.json --duration 4h --starts 3 --boot 2m --notice 0 "
        f"--spot-price 1 --on-demand-price 3 --policy {policy} --json"
    )
    reply = json.loads(simulate(words))
    assert json.loads(simulate(words)) == reply
    assert [run["start_s"] for run in reply["runs"]] == [0, HOUR, 2 * HOUR]
    instances = reply["runs"][0]["instances"]
    assert list(instances[0]) == ["trace", "market", "launched_s", "ready_s", "ended_s"]
    assert max(instance["ended_s"] for instance in instances) == 4 * HOUR
    assert 0.98 < reply["summary"]["availability"] <= 1
    assert 1 / 3 <= reply["summary"]["cost_vs_on_demand"] < 0.7


def test_the_table_compares_both_policies_and_needs_no_trace(simulate):
    table = simulate(
        "--eviction-rate 0 --duration 2h --starts 1 --boot 2m --spot-price 1 --on-demand-price 4"
    )
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines() if line}
    assert rows["default"] == ["100.00%", "100.00%", "0.00%", "$2.00/h", "75%"]
    assert rows["spothedge"][3] == "$3.00/h"


@pytest.mark.parametrize(
    ("words", "file", "named"),
    [
        ("--trace a.json", "service.yaml", "lower --duration"),
        ("--trace a.json --duration 10m", "service.yaml", "twice --boot"),
        ("--trace a.json --starts 5000", "service.yaml", "days to replay"),
        ("--trace a.json --policy greedy", "service.yaml", "policy for jobs"),
        ("--trace a.json --restore 1m", "service.yaml", "--restore does not apply"),
        ("--trace a.json --spot-price 1 --spot-price 2", "service.yaml", "once for each"),
        ("", "service.yaml", "give one of"),
        ("--trace a.json --policy spothedge", "job.yaml", "for a service"),
        ("--trace a.json --duration 1h", "job.yaml", "for a service"),
    ],
)
def test_what_does_not_fit_is_refused(simulate, words, file, named):
    assert named in simulate(words, 2, file)
