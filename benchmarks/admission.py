"""What admitting the members of a large array costs, in bytes written and in CPU.

    python -m benchmarks.admission [--members 10000]

The real admitter and reconciler, on a bucket and a Redis in memory. Each shape is run to its end:
a tick admits members, and then some of them end. Then the same members wait behind a limit of 20
machines, and for a parent.
"""

import argparse
import time
from statistics import median

from supervisor.core.observations import Amend, Cancel
from supervisor.daemon.operations import planning, submission
from supervisor.daemon.state.admissions import PREFIX
from supervisor.daemon.state.records import REVISIONS_STAY_S
from supervisor.files.job import JobFile
from tests.faults.world import deterministic
from tests.support.groups import World
from tests.support.stepped_daemon import SteppedDaemon

IDLE_TICKS = 20


def tick_ms(context, changing=None):
    idle_s = []
    for turn in range(IDLE_TICKS):
        if changing:
            context.reconciler.tell(changing, Amend(on_demand_after_s=1e6 + turn))
        began = time.process_time()
        context.admitter.tick()
        idle_s.append(time.process_time() - began)
    return median(idle_s) * 1000


def wait(members, behind):
    """The writes for each member until all is quiet, and then for each of 20 that ends."""
    daemon = SteppedDaemon(limits={"total": {"machines": 20}} if behind == "limit" else {})
    daemon.cloud.room["zone0"] = members
    terms = {"max_parallel": 20} if behind == "max_parallel" else {}
    if behind == "parent":
        daemon.submit()
        terms = {"after": [daemon.job_id]}
    file = JobFile.model_validate({"run": "train", "array": members, **terms})
    planning.plan(daemon.context, file)
    submission.submit(daemon.context, file, {}, submission.Uploads(None, {}))
    written = 0
    while written != len(daemon.writes):
        written = len(daemon.writes)
        daemon.run(4)
    idle_ms, ended = tick_ms(daemon.context), 0
    busy_ms = tick_ms(daemon.context, changing=max(daemon.context.mirror.current()))
    each, written = written / members, len(daemon.writes)
    while behind != "parent" and ended < 20:
        daemon.context.reconciler.tell(next(iter(daemon.cloud.vms.values())).job, Cancel())
        daemon.run(4)
        ended += 1
    turnover = f"{(len(daemon.writes) - written) / ended:.1f}" if ended else "-"
    print(
        f"{behind:>13} {each:>16.1f} {turnover:>18} {idle_ms:>16.1f} {busy_ms:>15.1f}", flush=True
    )


def run(members, at_once, ending_a_tick, budget):
    world, written = World(), []
    group = world.submit(array=members, max_parallel=at_once, policy={"budget": budget})
    world.bucket.on_write = lambda key, data: key.startswith(PREFIX) and written.append(len(data))
    while len(world.active()) < at_once:
        world.lead()
    idle_ms = tick_ms(world.daemon)
    for start in range(0, members, ending_a_tick):
        for index in range(start, min(start + ending_a_tick, members)):
            world.daemon.reconciler.tell(f"{group}m{index}", Cancel())
        world.daemon.admitter.tick()
    assert all(job.admitted for job in world.jobs())
    world.now += REVISIONS_STAY_S + 1
    world.fold()
    kept = sum(entry.size_bytes for entry in world.bucket.list(PREFIX))
    print(
        f"{at_once:>8,} {ending_a_tick:>7,} {'yes' if budget else 'no':>7} {len(written):>10,} "
        f"{sum(written) / 1e6:>11.1f} {kept / 1e6:>8.2f} {idle_ms:>14.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--members", type=int, default=10_000)
    members = parser.parse_args().members
    print(" at once  ending  budget  revisions  MB written  MB kept  ms an idle tick")
    with deterministic():
        run(members, members // 2, 50, None)
        run(members, 20, 20, 1e6)
        print(
            "\nwaiting for    writes a member  writes a turnover  ms an idle tick  after a change"
        )
        for behind in ("max_parallel", "limit", "parent"):
            wait(members, behind)


if __name__ == "__main__":
    main()
