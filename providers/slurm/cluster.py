"""What the cluster's own configuration says of how a job ends."""

import re
from contextlib import suppress
from typing import NamedTuple

from providers.base import OutcomeUnknown, ProviderError
from providers.slurm.commands import Commands
from providers.slurm.settings import Terms

# Of KillWait, what the batch script keeps for deleting the instance's folder.
CLEANING_SHARE, CLEANING_LIMIT_S = 0.3, 10


class Preemption(NamedTuple):
    mode: str = "OFF"
    grace_s: int = 0


class Cluster(NamedTuple):
    config: dict[str, str]
    partitions: dict[str, dict[str, str]]
    qos: dict[str, Preemption]

    @classmethod
    def look_up(cls, commands: Commands) -> "Cluster":
        shown = commands.run("scontrol", "show", "config")
        config = dict(re.findall(r"^(\w+) *= (\S*)", shown, re.MULTILINE))
        if not config.get("KillWait", "").isdigit():
            raise OutcomeUnknown("scontrol: `show config` names no KillWait")
        shown = commands.run("scontrol", "--all", "--oneliner", "show", "partition")
        rows = (dict(re.findall(r"(\w+)=(\S*)", line)) for line in shown.splitlines())
        partitions = {row["PartitionName"]: row for row in rows if "PartitionName" in row}
        by_qos = config.get("PreemptType") == "preempt/qos"
        return cls(config, partitions, _qos_preemption(commands) if by_qos else {})

    @property
    def stop_s(self) -> int:
        """How long the agent has after the SIGTERM that ends a job."""
        kill_wait_s = int(self.config["KillWait"])
        return int(kill_wait_s - min(CLEANING_LIMIT_S, kill_wait_s * CLEANING_SHARE))

    def preemption(self, terms: Terms) -> Preemption:
        kind, mode = self.config.get("PreemptType"), self.config.get("PreemptMode", "OFF")
        if kind == "preempt/qos":
            own = self.qos.get((terms.qos or "").lower(), Preemption("CLUSTER"))
            return own._replace(mode=mode) if own.mode == "CLUSTER" else own
        if kind == "preempt/partition_prio":
            partition = self.partitions.get(terms.partition, {})
            grace_s = int(partition.get("GraceTime", 0))
            return Preemption(partition.get("PreemptMode", mode), grace_s)
        return Preemption()

    def notice_s(self, terms: Terms) -> int:
        """With no grace time there is still the wait between SIGTERM and SIGKILL."""
        return max(self.preemption(terms).grace_s, self.stop_s)

    def max_time_s(self, partition: str) -> int | None:
        return _seconds(self.partitions.get(partition, {}).get("MaxTime", ""))


def _qos_preemption(commands: Commands) -> dict[str, Preemption]:
    """It is only for planning, since the agent asks for each notice's deadline."""
    query = ("--noheader", "--parsable2", "show", "qos", "format=Name,PreemptMode,GraceTime")
    with suppress(ProviderError):
        rows = re.findall(r"^(.+)\|(.*)\|(.*)$", commands.run("sacctmgr", *query), re.MULTILINE)
        return {name: Preemption(mode.upper(), _seconds(grace) or 0) for name, mode, grace in rows}
    return {}


def _seconds(text: str) -> int | None:
    """None for UNLIMITED."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
