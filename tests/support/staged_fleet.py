"""Invented jobs, written into a bucket as records for a daemon to rebuild from.

Their clouds are not configured, so the daemon decides on them but can launch and remove nothing.
"""

import time
from typing import NamedTuple

from msgspec.structs import replace

from supervisor.core.admission.groups import Group, member_id
from supervisor.core.jobs.cost import CostReport
from supervisor.core.machines.pools import PoolOffer, Refusal
from supervisor.core.spec import Spec
from supervisor.core.state import Attempt, Bill, Checkpoint, Event, Instance, Job
from supervisor.daemon.state.records import JobRecord, Profile, RankBy, Records
from supervisor.daemon.upkeep import ledger
from workers.storage.bucket import Bucket

HOUR = 3600
BOOT_S, RESTORE_S, SAVE_EVERY_S = 260, 70, 1500
H100_A, H100_B = "aws/us-east-1a/p5.48xlarge", "aws/us-west-2b/p5.48xlarge"
H100_G, L4 = "gcp/us-central1-a/a3-highgpu-8g", "aws/us-east-1c/g6.2xlarge"
A100_A, A100_B = "aws/us-east-1d/p4d.24xlarge", "aws/us-west-2a/p4d.24xlarge"
PRICES = {
    H100_A: (20.4, 55.04),
    H100_B: (22.1, 55.04),
    H100_G: (27.3, 88.49),
    A100_A: (8.7, 21.96),
    A100_B: (9.4, 21.96),
    L4: (0.38, 0.98),
}


class Stint(NamedTuple):
    """One machine and its attempt. With no `end`, it is still running."""

    pool: str
    hours: float
    end: str | None = None
    market: str = "spot"
    version: int = 1


def staged(job_id, name, stints, *, ago_s=0, size_bytes=2_100_000_000, group=None, **spec):
    """A job whose last stint ended `ago_s` ago. `work_h` and `deadline_h` are from its start."""
    at = time.time() - ago_s - sum(stint.hours for stint in stints) * HOUR
    if "work_h" in spec:
        spec["work_s"] = spec.pop("work_h") * HOUR
    if "deadline_h" in spec:
        spec["deadline_at"] = at + spec.pop("deadline_h") * HOUR
    job = Job(id=job_id, name=name, spec=Spec(**spec), submitted_at=at, phase_since=at, begun=True)
    events = []
    for stint in stints:
        _live(job, stint, at, size_bytes, events)
        at += stint.hours * HOUR
    ends = {"succeeded": "succeeded", "crashed": "failed", "cancelled": "cancelled"}
    if stints and (outcome := ends.get(stints[-1].end)):
        job.outcome, job.ended_at, job.phase = outcome, at, "ended"
        job.reason = {
            "succeeded": "the command exited 0 and its result is stored",
            "failed": "the command exited with code 1: torch.OutOfMemoryError: CUDA out of memory",
            "cancelled": "cancelled on request",
        }[outcome]
    profile = Profile(infra=("aws", "gcp"), group=group)
    wake_at = None if job.outcome else at
    return JobRecord(revision=1, job=job, profile=profile, events=tuple(events), wake_at=wake_at)


def owned(record, owner, **labels):
    record.job.owner = owner
    return with_profile(record, labels=labels)


def with_profile(record, **changes):
    return replace(record, profile=replace(record.profile, **changes))


def member(group, index, stints, values=None, **options):
    name = f"{group.name}-{index}"
    record = staged(member_id(group.id, index), name, stints, group=group, **options)
    record.job.spec = replace(record.job.spec, group=group.id, group_index=index)
    return with_profile(record, values=values or {})


def paged(record, reason=None):
    """A job that has just failed, and that the daemon is yet to page about."""
    record.job.failure, record.job.reason = "job_failed", reason or record.job.reason
    return replace(record, wake_at=0)


def _live(job, stint, at, size_bytes, events):
    number = job.attempt_count = job.launch_count = job.attempt_count + 1
    job.version = stint.version
    machine, until = f"{job.id}-{number}", at + stint.hours * HOUR
    running_at = at + BOOT_S + RESTORE_S
    attempt = Attempt(
        number=number,
        version=stint.version,
        members=(machine,),
        addresses=("",),
        pool=stint.pool,
        market=stint.market,
        assigned_at=at + BOOT_S,
        running_at=running_at,
        kept_until=running_at,
        resumed_from=job.checkpoint and job.checkpoint.name,
        work_before_s=job.work_kept_s,
    )
    events.append(Event(at, "launched", f"launched in {stint.pool} ({stint.market})", machine))
    saves = [*range(int(running_at) + SAVE_EVERY_S, int(until) - 120, SAVE_EVERY_S)]
    if stint.end in ("evicted", "moved", "succeeded"):
        saves.append(until - (stint.end != "succeeded") * 40)
    for saved_at in saves:
        job.work_kept_s += saved_at - attempt.kept_until
        attempt.kept_until = saved_at
        name = f"step-{int(job.work_kept_s / 3)}"
        job.checkpoint = Checkpoint(
            attempt=number,
            sequence=len(events),
            name=name,
            size_bytes=size_bytes,
            saved_at=saved_at,
            committed_at=saved_at,
        )
        events.append(Event(saved_at, "checkpoint", f"committed {name}", machine))
    if stint.end == "evicted":
        events.insert(-1, Event(until - 120, "notice", "eviction notice: 120s left", machine))
    if stint.end == "lost":
        events.append(Event(until, "lost", "the machine died without notice", machine))
    spent = {"booting": BOOT_S, "restoring": RESTORE_S, "running": until - running_at}
    job.phase_totals_s = {k: job.phase_totals_s.get(k, 0) + span for k, span in spent.items()}
    job.phase_since = until
    _account(job, stint, attempt, at, until)


def _account(job, stint, attempt, at, until):
    provider, zone, kind = stint.pool.split("/")
    spot, on_demand = PRICES[stint.pool]
    offer = PoolOffer(
        pool=stint.pool,
        provider=provider,
        region=zone[:-1].rstrip("-"),
        zone=zone,
        instance_type=kind,
        spot_price=spot,
        on_demand_price=on_demand,
    )
    machine = {"market": stint.market, "launched_at": at, "ready_at": at + BOOT_S}
    if stint.end is None:
        machine |= {"state": "ready", "offer": offer, "requested_at": at, "version": job.version}
        job.instances = [Instance(id=attempt.members[0], **machine)]
        job.attempt, job.phase = attempt, "running"
        job.reason = f"running in {stint.pool} ({stint.market})"
        return
    attempt.ended_at, attempt.end = until, stint.end
    cost = offer.price(stint.market) * stint.hours
    bill = Bill(
        instance=attempt.members[0],
        pool=stint.pool,
        ended_at=until,
        cost=cost,
        on_demand_price=on_demand,
        **machine,
    )
    job.past_attempts, job.bills = (*job.past_attempts, attempt), (*job.bills, bill)
    job.billed, job.billed_s = job.billed + cost, job.billed_s + until - at
    job.lost_s += until - attempt.kept_until


def ended_jobs(count):
    """run-0 is the newest. Every tenth failed, and each was evicted once."""
    for n in range(count):
        stints = [Stint(L4, 0.4, "evicted"), Stint(L4, 0.5, "succeeded" if n % 10 else "crashed")]
        yield staged(f"e{n:07d}", f"run-{n}", stints, ago_s=2 * 86400 + n * 60)


def working_day():
    """A few jobs in every state, a sweep, and one job that has paged."""
    stints = [Stint(H100_A, 7.3, "evicted"), Stint(H100_B, 4.2, "lost")]
    stints += [Stint(H100_B, 2.2, "moved", "on-demand"), Stint(H100_G, 5.6, "evicted")]
    stints += [Stint(H100_A, 3.7, version=2)]
    large = {"size_bytes": 96_400_000_000, "work_h": 36, "deadline_h": 48, "budget": 1500}
    yield owned(staged("k7d2mq4x", "llama-8b-pretrain", stints, **large), "ana", team="llm")
    refused = refused_job("t6zj3bhm", "whisper-finetune")
    yield owned(refused, "bo", team="speech")
    reward = staged("w3hr8ncz", "reward-model-v4", [Stint(A100_B, 2.2)], work_h=5, deadline_h=9)
    yield owned(reward, "ana", team="llm", stage="rlhf")
    stints = [Stint(L4, 1.1, "lost"), Stint(L4, 4.2)]
    yield owned(staged("b5tq2fja", "embed-corpus", stints, work_h=6), "chen", team="search")
    done = [Stint(H100_G, 9, "evicted"), Stint(H100_A, 12, "succeeded")]
    lora = staged("p9xe6vug", "sdxl-lora", done, ago_s=1.5 * HOUR, work_h=21, deadline_h=30)
    yield owned(lora, "chen")
    yield staged("c4ny7sdk", "vit-batch-4096", [Stint(A100_A, 0.3, "crashed")], ago_s=30 * HOUR)
    yield from _sweep()


def _sweep():
    sweep = Group(id="g2fa8rwe", name="lr-sweep", size=6)
    losses = {"1e-5": 1.92, "3e-5": 1.41, "1e-4": 0.874, "3e-4": 0.912, "1e-3": 2.6, "3e-3": None}
    for n, (rate, loss) in enumerate(losses.items()):
        stints = [Stint(L4, 3, "succeeded" if loss else "cancelled")]
        record = member(sweep, n, stints, {"LR": rate, "SEED": "2"}, ago_s=33 * HOUR, work_h=3)
        record.job.metrics = {"loss": loss, "step": 3000} if loss else {}
        record = with_profile(record, rank_by=RankBy(metric="loss", goal="min"))
        yield owned(record, "bo", team="speech")


def refused_job(job_id, name):
    stints = [Stint(A100_B, 3.4, "evicted"), Stint(A100_A, 2.6, "evicted")]
    record = staged(job_id, name, stints, ago_s=1380, work_h=10, deadline_h=14)
    job = record.job
    job.drought.refused_since = job.phase_since
    job.phase = "waiting"
    job.drought.refusals = {
        f"{A100_A} spot": Refusal("capacity", "InsufficientInstanceCapacity"),
        f"{A100_B} spot": Refusal("quota", "MaxSpotInstanceCountExceeded"),
    }
    return record


def store(deployment, records, retired_cost=0):
    """Before the daemon starts."""
    deployment.bucket.mkdir(exist_ok=True)
    bucket = Bucket(deployment.bucket.as_uri(), {})
    if retired_cost:
        page = ledger.Page(number=1, total=CostReport(cost=retired_cost))
        assert ledger.append_page(bucket, page, time.time())
    shelf = Records(bucket)
    for record in records:
        assert shelf.append(record)
    return deployment
