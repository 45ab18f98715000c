"""Invented jobs on a bad day, to add to those of `staged_fleet.working_day`."""

from msgspec.structs import replace

from supervisor.core.admission.groups import Group
from supervisor.core.state import Event
from tests.support.browser import MARKUP
from tests.support.staged_fleet import (
    A100_A,
    L4,
    Stint,
    member,
    owned,
    paged,
    refused_job,
    staged,
    with_profile,
)

LONG_NAME = "ablation-of-the-warmup-schedule-on-the-multilingual-mixture-with-packing"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory"
BAD_VALUE = "ValueError: warmup must be shorter than the run"
CRASH = [Stint(L4, 0.3, "crashed")]


def bad_day():
    yield from _two_causes()
    yield from _one_cause()
    yield from _low_budget()
    yield from _stalled_group()
    yield staged("overdue1", "outran", [Stint(L4, 3)], work_h=2, deadline_h=9)
    yield _eventful()
    removed = staged("removed1", "tidied", [Stint(L4, 1, "succeeded")], ago_s=600)
    removed.job.removed = True
    yield removed
    marked = staged("markup01", MARKUP, [Stint(L4, 1, "succeeded")], ago_s=900)
    marked.job.metrics = {MARKUP: 1.5, "__proto__": 2.5}
    yield with_profile(owned(marked, "bo", note=MARKUP), values={"PROMPT": MARKUP})


def _traceback(exception):
    lines = ["the command exited with code 1", "Traceback (most recent call last):"]
    lines += ['  File "train.py", line 88, in <module>', "    trainer.train()", exception]
    return "\n".join([*lines, "wandb: Run history:", "wandb: Synced 5 W&B file(s)"])


def _two_causes():
    group = Group(id="gcauses", name=LONG_NAME, size=3)
    for n, exception in enumerate((OUT_OF_MEMORY, OUT_OF_MEMORY, BAD_VALUE)):
        record = member(group, n, CRASH, {"LR": "3e-4", "SEED": str(n)}, ago_s=300)
        yield paged(owned(record, "ana"), _traceback(exception))


def _one_cause():
    group = Group(id="gshards", name="shards", size=14)
    for n in range(group.size):
        yield paged(member(group, n, CRASH, ago_s=200), _traceback(OUT_OF_MEMORY))


def _low_budget():
    """Three members spent $26.10 of $32, and the fourth has begun."""
    group = Group(id="gbudget", name="thrifty", size=4, max_parallel=1)
    for n in range(3):
        record = member(group, n, [Stint(A100_A, 1, "succeeded")], ago_s=3600)
        record.job.group_budget = 32
        yield record
    record = member(group, 3, [Stint(L4, 0.1)], budget=4)
    record.job.group_budget, record.job.budget_low = 32, True
    yield record


def _stalled_group():
    """In the same drought as whisper-finetune, having spent $8.70."""
    group = Group(id="gdrought", name="parched", size=1)
    record = member(group, 0, [Stint(A100_A, 1, "evicted")], ago_s=1500)
    record.job.drought = refused_job("", "").job.drought
    record.job.phase = "waiting"
    yield record


def _eventful():
    """150 notices, and after each of them four checkpoints."""
    record = staged("eventful", "long-lived", [Stint(L4, 5, "succeeded")], ago_s=1200)
    at = record.job.submitted_at
    events = [Event(at, "submitted", "submitted as long-lived")]
    for n in range(150):
        events.append(Event(at + 100 * n + 1, "notice", f"notice {n}"))
        saves = range(4 * n, 4 * n + 4)
        events += [Event(at + 25 * s + 2, "checkpoint", f"committed step-{s}") for s in saves]
    return replace(record, events=tuple(events))
