"""Our jobs in `squeue`, as machines.

Slurm has no tags, and sites' filters rewrite comments, so a job's name says whose it is.
"""

import re
from typing import NamedTuple, cast

from msgspec.structs import replace

from providers.base import Machine, Market, Misconfigured, Order, OutcomeUnknown, Pool
from providers.slurm.commands import Commands
from providers.slurm.errors import presentable
from providers.slurm.settings import NAME, REGION

PROBLEM_PREFIX = "spot-supervisor: "  # of the comment in which the batch script says why it failed

_NAME = re.compile(rf"spot:({NAME}):({NAME}):({NAME}):({NAME}):({NAME}):(spot|on-demand)")
# Not --json, whose shape changes with each release and which many sites do not build.
_FIELDS = (
    "Name", "JobID", "State", "SubmitTime", "StartTime", "EndTime", "PreemptTime", "RestartCnt",
    "NodeList", "Reason", "Comment",
)  # fmt: skip
_FORMAT = ",".join(f"{field}:|" for field in _FIELDS)  # with no width, nothing is cut short

_TAKEN_BACK = ("NODE_FAIL", "PREEMPTED", "TIMEOUT")
_ENDED = (
    *_TAKEN_BACK,
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "OUT_OF_MEMORY",
)
_FAULTS = {
    "BOOT_FAIL": "its node did not boot",
    "DEADLINE": "it could not start before its --deadline",
    "FAILED": "its batch script failed",
    "OUT_OF_MEMORY": "it ran out of memory; raise the pool's `memory`",
}
_WILL_NOT_CLEAR = (
    (r"PartitionTimeLimit|MaxWallDurationPerJob", "lower the pool's time_limit"),
    (
        r"PartitionConfig|BadConstraints|Invalid|NotAllowed|Max\w*Per(Job|Node)|QOSMin",
        "the pool asks for what it cannot have; run `supervisorctl doctor`",
    ),
)


def name_for(deployment: str, order: Order) -> str:
    pool = order.pool
    parts = (deployment, order.instance, order.job, pool.zone, pool.instance_type, order.market)
    if not _NAME.fullmatch(name := ":".join(("spot", *parts))):
        raise Misconfigured(f"{name!r} cannot be a Slurm job's name")
    return name


def as_submitted(name: str, job_id: str, at: float) -> Machine:
    _, _, instance, job, partition, pool_name, market = name.split(":")
    return Machine(
        instance=instance,
        job=job,
        pool=Pool("slurm", REGION, partition, pool_name),
        market=cast(Market, market),
        launched_at=at,
        cloud_id=job_id,
        state="queued",
    )


class Job(NamedTuple):
    name: str
    id: str
    state: str
    submitted_at: float
    started_at: float | None  # a forecast while it is pending
    ends_at: float | None
    preempted_at: float | None
    restarts: int
    nodes: str
    reason: str
    comment: str

    @property
    def machine(self) -> Machine:
        machine = as_submitted(self.name, self.id, self.submitted_at)
        if self.nodes and self.started_at:
            machine = replace(machine, launched_at=self.started_at)
        if self.state in _ENDED:
            evicted, ended_at = self._was_evicted(), self.ends_at
            reason = "" if evicted else self._fault()
            return replace(machine, state="gone", evicted=evicted, ended_at=ended_at, reason=reason)
        # Its processes may be saving still, and until they end Slurm hides how the job ended.
        is_ending = self.state == "COMPLETING"
        if (self.restarts and not is_ending) or self.state in ("STOPPED", "SUSPENDED"):
            return replace(machine, state="stopped", evicted=True, billed=False)
        if self.state == "PENDING" or self.state.endswith("_HOLD"):
            return replace(machine, reason=self._why_pending())
        return replace(machine, state="alive", dies_at=self.ends_at if self.preempted_at else None)

    def _was_evicted(self) -> bool | None:
        if self.preempted_at or self.restarts or self.state in _TAKEN_BACK:
            return True
        return None if self.state == "CANCELLED" else False  # by us, or by an administrator

    def _fault(self) -> str:
        if self.state not in _FAULTS:
            return ""
        if self.comment.startswith(PROBLEM_PREFIX):
            return presentable(self.comment.removeprefix(PROBLEM_PREFIX))
        return presentable(f"{_FAULTS[self.state]} ({self.reason}, on {self.nodes or 'no node'})")

    def _why_pending(self) -> str:
        reason = "" if self.reason == "None" else presentable(self.reason)
        fix = next((fix for words, fix in _WILL_NOT_CLEAR if re.search(words, reason)), None)
        return f"{reason}, which waiting will not cure: {fix}" if fix else reason


def list_jobs(commands: Commands, deployment: str) -> list[Job]:
    """Slurm forgets a job some minutes after its end."""
    options = ("--all", "--noheader", "--states=all", "--me")
    lines = commands.run("squeue", *options, f"--Format={_FORMAT}").split("\n")
    return [
        _read(line)
        for line in lines
        if (match := _NAME.fullmatch(line.partition("|")[0])) and match[1] == deployment
    ]


def _read(line: str) -> Job:
    try:
        name, job_id, state, submitted, start, end, preempted, restarts, nodes, reason, comment = (
            line.removesuffix("|").split("|", len(_FIELDS) - 1)
        )
        times = (float(text) if text.isdigit() else None for text in (start, end, preempted))
        started_at, ends_at, preempted_at = times
        return Job(
            name=name,
            id=str(int(job_id)),
            state=state,
            submitted_at=float(submitted),
            started_at=started_at,
            ends_at=ends_at,
            preempted_at=preempted_at,
            restarts=int(restarts),
            nodes=nodes,
            reason=reason,
            comment=comment,
        )
    except ValueError:  # to pass over it would be to call its machine gone
        raise OutcomeUnknown(f"squeue: cannot read the line {presentable(line)!r}") from None
