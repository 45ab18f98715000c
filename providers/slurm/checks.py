"""What `doctor` asks of the cluster. It submits nothing."""

import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial

from providers.base import Check, Market, Misconfigured
from providers.checks import run_check
from providers.duration_syntax import format_duration
from providers.slurm import submission
from providers.slurm.cluster import Cluster
from providers.slurm.commands import Commands
from providers.slurm.jobs import list_jobs
from providers.slurm.settings import Settings, SlurmPool

OLDEST = (22, 5)  # before it, a step could not share all of a job's resources


def all_checks(settings: Settings, commands: Commands, deployment: str) -> list[Check]:
    def check(name: str, probe: Callable[[], str], fix: str) -> Check:
        return run_check(f"slurm {name}", probe, fix, nullcontext())

    first = check(
        "commands",
        partial(_reach, commands, deployment),
        "Run the daemon where `squeue` works for you, with Slurm 22.05 or later. Of your"
        " environment it keeps PATH, LD_LIBRARY_PATH, SLURM_CONF and SLURM_CONF_SERVER.",
    )
    if not first.ok:  # each of the others would wait for the same answer
        return [first]
    cluster = cache(partial(Cluster.look_up, commands))
    checks = [first]
    for entry in settings.pools:
        for market in entry.markets:
            name = f"{entry.partition}/{entry.name} {market}"
            checks += [
                check(
                    name,
                    partial(_try_out, settings, commands, cluster, entry, market),
                    "Set the pool's partition, qos, account, resources and time_limit to what"
                    " `sinfo` and `sacctmgr show assoc user=$USER` allow you.",
                ),
                check(
                    f"{name} preemption",
                    partial(_preemption, cluster, entry, market),
                    "Use a partition or QOS whose PreemptMode is CANCEL, REQUEUE or OFF.",
                ),
            ]
    fix = "List under providers.slurm.shared only folders that this host and the nodes both mount."
    return checks + [check("shared folder", partial(_folder, f), fix) for f in settings.shared]


def _reach(commands: Commands, deployment: str) -> str:
    found = re.search(r"(\d+)\.(\d+)[\w.-]*", commands.run("sbatch", "--version"))
    if not found or (int(found[1]), int(found[2])) < OLDEST:
        raise Misconfigured(f"this Slurm is {found[0] if found else 'of an unknown version'}")
    commands.run("scancel", "--version")
    count = sum(job.machine.state != "gone" for job in list_jobs(commands, deployment))
    return f"Slurm {found[0]} answers; jobs of this deployment: {count}"


def _try_out(
    settings: Settings,
    commands: Commands,
    cluster: Callable[[], Cluster],
    entry: SlurmPool,
    market: Market,
) -> str:
    # By default sbatch accepts such a job, and leaves it pending for ever.
    partition, limit_s = entry.terms(market).partition, entry.time_limit.total_seconds()
    if (max_s := cluster().max_time_s(partition)) is not None and limit_s > max_s:
        raise Misconfigured(
            f"time_limit is {format_duration(limit_s)}, and the partition {partition} allows"
            f" {format_duration(max_s)}"
        )
    options = submission.options(settings, entry, market)
    commands.run("sbatch", *options, "--test-only", script="#!/bin/sh\ntrue\n")
    return f"sbatch would accept a job of {format_duration(limit_s)}"


def _preemption(cluster: Callable[[], Cluster], entry: SlurmPool, market: Market) -> str:
    terms = entry.terms(market)
    mode = cluster().preemption(terms).mode
    if "SUSPEND" in mode:
        raise Misconfigured("Slurm suspends jobs here, which gives them no time to save")
    if mode == "OFF":
        return "jobs are not preempted here"
    return f"a preempted job has {format_duration(cluster().notice_s(terms))} to save"


def _folder(path: str) -> str:
    if not os.path.isdir(path):
        raise Misconfigured(f"{path} is not a folder on this host")
    return f"{path} is here; `doctor --launch` tries it from a node"
