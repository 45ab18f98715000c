"""What a service of three replicas costs on real spot availability, against SpotHedge.

    python benchmarks/serving_cost.py TRACES [--starts 10]

TRACES holds the folders serving-four and serving-sixteen; docs/simulate.md says where the files
come from. Prints a Markdown table, and exits 1 if the default policy is less available than
SpotHedge or saves too little, or if our SpotHedge strays from its authors'.
"""

import sys
from pathlib import Path

import click

from supervisor.core.admission.replicas import Target
from supervisor.sim.serving.policies import POLICIES
from supervisor.sim.serving.world import World, starts, summarise
from supervisor.sim.traces import read_trace
from supervisor.sim.world import Pool

# Traces, boot and notice; then SpotHedge's availability and cost by its authors' simulator.
CASES = [
    ("serving-four", 120, 120, 0.9941, 0.509),
    ("serving-four", 120, 0, 0.9941, 0.509),
    ("serving-four", 600, 120, 0.9767, 0.531),
    ("serving-sixteen", 120, 120, 0.9842, 0.536),
    ("serving-sixteen", 120, 0, 0.9842, 0.536),
    ("serving-sixteen", 600, 120, 0.9486, 0.584),
]
AS_AVAILABLE_WITHIN, MOST_COST = 0.002, 0.85
AGREES_WITHIN = (0.004, 0.01)


def world_of(folder, boot_s, notice_s, availability):
    traces = [read_trace(path) for path in sorted(folder.glob("*.json"))]
    if not traces:
        raise click.UsageError(f"{folder} holds no traces; see docs/simulate.md")
    return World(
        target=Target(replicas=3, availability=availability),
        traces=traces,
        pools=[Pool(spot_price=1, on_demand_price=3)] * len(traces),
        duration_s=86400,
        boot_s=boot_s,
        notice_s=notice_s,
    )


def summary(world, policy, count):
    return summarise(world, policy, [POLICIES[policy](world, s) for s in starts(world, count)])


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def figures(availability, cost):
    return f"{availability:.2%} at {cost:.3f}"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--starts", "count", type=click.IntRange(1), default=10, show_default=True)
def main(folder, count):
    headings = ["Traces", "Boot", "Notice", "SpotHedge, by its authors", "SpotHedge here", "Ours"]
    headings += ["Our cost ÷ theirs", "None ready: SpotHedge, ours"]
    row(*headings)
    row(*["---"] * len(headings))
    passed = True
    for name, boot_s, notice_s, availability, cost in CASES:
        world = world_of(folder / name, boot_s, notice_s, availability)
        theirs, ours = (summary(world, policy, count) for policy in ("spothedge", "default"))
        row(
            *(name, f"{boot_s // 60} min", f"{notice_s // 60} min" if notice_s else "none"),
            figures(availability, cost),
            *(figures(each.availability, each.cost_vs_on_demand) for each in (theirs, ours)),
            f"{ours.cost_vs_on_demand / cost:.2f}",
            f"{theirs.none_ready_fraction:.2%}, {ours.none_ready_fraction:.2%}",
        )
        passed &= (
            abs(theirs.availability - availability) <= AGREES_WITHIN[0]
            and abs(theirs.cost_vs_on_demand - cost) <= AGREES_WITHIN[1]
            and ours.availability >= max(availability, theirs.availability) - AS_AVAILABLE_WITHIN
            and ours.cost_vs_on_demand <= MOST_COST * min(cost, theirs.cost_vs_on_demand)
        )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
