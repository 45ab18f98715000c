"""Every state that an instance can be in, and every way from one to another.

A row names the triggers that move an instance on, and those that it ignores because the news is
late or repeated. Any other trigger is a bug in the caller. `scripts/draw_states.py` draws the
diagram in docs/instances.md from this table.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

InstanceState = Literal[
    "requested",
    "queued",
    "parked",
    "booting",
    "ready",
    "leaving",
    "killed",
    "written_off",
    "withdrawn",
    "released",
    "abandoned",
    "gone",
]

Trigger = Literal[
    "launch",
    "refusal",
    "queue",
    "park",
    "recall",
    "ready",
    "assign",
    "notice",
    "leave",
    "kill",
    "write_off",
    "release",
    "end",
]

TRIGGERS: dict[Trigger, str] = {
    "launch": "The cloud or the agent shows that the machine exists",
    "refusal": "The cloud says that the launch created nothing",
    "queue": "The provider says that the request waits for room",
    "park": "It has waited for its pool's patience, or for as long as the job can afford",
    "recall": "Another node of its gang has left the queue",
    "ready": "The agent has run `setup` and fetched the newest checkpoint",
    "assign": "An attempt starts on the machine",
    "notice": "The cloud or a drill gives notice of an eviction",
    "leave": "The agent says that it is removing its own machine",
    "kill": "A drill without notice",
    "write_off": "The machine has died, fallen silent or run out of time",
    "release": "The job has finished with the machine",
    "end": "The cloud says that the machine is gone",
}


class Row(NamedTuple):
    meaning: str
    moves: Mapping[Trigger, InstanceState]
    ignores: tuple[Trigger, ...] = ()
    exists: bool = True  # the cloud is known to have made it, so it is billed
    usable: bool = False  # counts towards the job's next attempt
    released: bool = False  # the evidence on which a machine is destroyed
    call: Literal["launch", "terminate"] | None = None  # sent until it is answered


_AFTER_LAUNCH: tuple[Trigger, ...] = ("launch", "refusal", "queue")
_AFTER_READY: tuple[Trigger, ...] = (*_AFTER_LAUNCH, "ready")
_AFTER_RELEASE: tuple[Trigger, ...] = (*_AFTER_READY, "notice", "leave", "write_off", "release")
_UPSETS: dict[Trigger, InstanceState] = {
    "notice": "leaving",
    "leave": "leaving",
    "kill": "killed",
    "write_off": "written_off",
    "release": "released",
}
_OUT_OF_THE_QUEUE: dict[Trigger, InstanceState] = {
    "launch": "booting",
    "release": "withdrawn",
    "end": "gone",
}

STATES: dict[InstanceState, Row] = {
    "requested": Row(
        "The launch is recorded, and nobody knows yet whether it worked",
        {"launch": "booting", "queue": "queued", "refusal": "gone", "release": "withdrawn"},
        # A listing may lack a machine that is still being made.
        ignores=("end", "write_off"),
        exists=False,
        usable=True,
        call="launch",
    ),
    "queued": Row(
        "The request waits for room, at no cost, and the job waits for it",
        {"park": "parked", **_OUT_OF_THE_QUEUE},
        ignores=("refusal", "queue", "write_off"),
        exists=False,
        usable=True,
    ),
    "parked": Row(
        "It keeps its place in the queue, while the job asks other pools",
        {"recall": "queued", **_OUT_OF_THE_QUEUE},
        ignores=("refusal", "queue", "write_off"),
        exists=False,
    ),
    "booting": Row(
        "The machine exists, and is starting or running `setup`",
        {"ready": "ready", **_UPSETS},
        ignores=_AFTER_LAUNCH,
        usable=True,
    ),
    "ready": Row(
        "It runs an attempt, or waits for one",
        {"assign": "ready", **_UPSETS},
        ignores=_AFTER_READY,
        usable=True,
    ),
    "leaving": Row(
        "It will be gone by a known time, and may still save",
        {"notice": "leaving", "write_off": "written_off", "release": "released"},
        ignores=(*_AFTER_READY, "leave"),
    ),
    "killed": Row(
        "A drill is terminating it. The job finds out from the cloud, as of any death",
        {"leave": "killed", "write_off": "written_off", "release": "released"},
        ignores=(*_AFTER_READY, "notice"),
        call="terminate",
    ),
    "written_off": Row(
        "The job expects nothing more of it. If an eviction would be free, it is left to the cloud",
        {"release": "abandoned", "end": "gone"},
        ignores=(*_AFTER_READY, "notice", "leave", "write_off"),
    ),
    "withdrawn": Row(
        "The job no longer wants it, and its launch may yet have worked",
        {"launch": "released", "refusal": "gone", "end": "gone"},
        ignores=("queue", "write_off", "release"),
        exists=False,
        released=True,
        call="terminate",
    ),
    "released": Row(
        "The job has finished with it, and it is being terminated",
        {"end": "gone"},
        ignores=_AFTER_RELEASE,
        released=True,
        call="terminate",
    ),
    "abandoned": Row(
        "It was written off, and is being terminated",
        {"end": "gone"},
        ignores=_AFTER_RELEASE,
        released=True,
        call="terminate",
    ),
    "gone": Row("It has left the job's record, but for its bill", {}, exists=False),
}


class IllegalTransition(Exception):
    """A bug: no order of observations leads here."""


def next_state(state: InstanceState, trigger: Trigger) -> InstanceState | None:
    """None when the state ignores this trigger."""
    row = STATES[state]
    if trigger not in row.moves and trigger not in row.ignores:
        raise IllegalTransition(f"an instance that is {state} cannot take `{trigger}`")
    return row.moves.get(trigger)
