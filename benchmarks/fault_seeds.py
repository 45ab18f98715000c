"""Runs the fault simulation over many seeds, or replays one with its trace.

python -m benchmarks.fault_seeds --seeds 10000
python -m benchmarks.fault_seeds --replay 1234
python -m benchmarks.fault_seeds --services --seeds 1000
"""

import argparse
import gc
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

from tests.faults.scheduler import TRAITS
from tests.faults.serving.world import ServiceWorld
from tests.faults.world import Bias, World, simulate

SEEDS_NAMED = 8


def collect_less_often():
    gc.freeze()
    gc.set_threshold(50_000)


def run_one(seed, bias, kind):
    began = time.process_time()
    world, broken = simulate(seed, bias, kind)
    counts = Counter({f"fault: {name}": n for name, n in world.faults.counts.items()})
    counts.update(f"job: {record.job.state}" for record in world.checks.records.values())
    counts["machines"] = len(world.cloud.vms)
    counts["attempts"] = len(world.trainings)
    counts["attempts of gangs"] = sum(run.nodes > 1 for run in world.trainings.values())
    counts["record writes"] = world.checks.record_writes
    return seed, broken, counts, time.process_time() - began


def replay(seed, bias, kind):
    world, broken = simulate(seed, bias, kind)
    print(*world.timeline.story(), f"seed {seed}: {broken or 'every promise was kept'}", sep="\n")
    return broken


def run_many(seeds, bias, kind, processes):
    began, cpu_s = time.monotonic(), 0.0
    totals, failures = Counter(), defaultdict(list)
    with ProcessPoolExecutor(processes, initializer=collect_less_often) as pool:
        results = pool.map(run_one, seeds, repeat(bias), repeat(kind), chunksize=20)
        for seed, broken, counts, took_s in results:
            totals.update(counts)
            cpu_s += took_s
            if seed % 1000 == 999:
                print(f"through seed {seed}", file=sys.stderr, flush=True)
            if broken:
                failures[broken.partition(":")[0]].append(seed)
                print(f"seed {seed}: {broken.strip().splitlines()[-1]}", flush=True)
    for name, count in sorted(totals.items()):
        print(f"{count:>10,}  {name}")
    for promise, failed in failures.items():
        print(f"{promise}: {len(failed)} seeds; --replay any of {failed[:SEEDS_NAMED]}")
    passed = len(seeds) - sum(map(len, failures.values()))
    print(
        f"{passed:,} of {len(seeds):,} seeds passed in {time.monotonic() - began:.0f} s, "
        f"with {cpu_s:.0f} s of CPU ({1000 * cpu_s / len(seeds):.0f} ms a seed)"
    )
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10_000, help="how many")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--replay", type=int, metavar="SEED")
    parser.add_argument(
        "--trait", action="append", default=[], choices=TRAITS, help="of every seed's provider"
    )
    parser.add_argument("--services", action="store_true", help="a service in place of jobs")
    options = parser.parse_args()
    kind = ServiceWorld if options.services else World
    bias = Bias(traits=tuple(options.trait))
    if options.replay is not None:
        return replay(options.replay, bias, kind)
    return run_many(
        range(options.first, options.first + options.seeds), bias, kind, options.processes
    )


if __name__ == "__main__":
    sys.exit(bool(main()))
