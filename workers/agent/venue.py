"""What the agent tells the process that receives visitors: a Setup, then a Briefing at each change.

Each is one line of JSON on that process's standard input. A replica's answers with Traffic.
"""

import json
from typing import TypeVar

import msgspec
from msgspec import Struct

from workers.storage.protocol import Boot
from workers.storage.replicas import Load, Status

VISIT_LABEL = "visit"  # in the tag of a visitor's processes, where the job's have their attempt


class Venue(Struct, frozen=True, kw_only=True):
    """Where a visitor's command runs."""

    cwd: str
    env: dict[str, str]  # the command's, or with a container the engine's
    tag: str
    engine: str = ""
    container: str = ""
    preamble: str = ""  # shell lines that give the container the job's environment


class Setup(Struct, frozen=True, kw_only=True):
    boot: Boot
    machine_key: str
    bucket_options: dict[str, str]
    own_folder: str  # lasts as long as the machine
    shared_folder: str  # a container sees it too
    is_replica: bool = False


class Briefing(Struct, frozen=True, kw_only=True):
    until: float
    venue: Venue
    closed: str | None = None  # why visitors must go
    replica: Status | None = None  # with one, the machine stays reachable


class Traffic(Struct, frozen=True, kw_only=True):
    loads: tuple[Load, ...]  # the newest from each gateway that is connected


M = TypeVar("M", Setup, Briefing, Traffic)


def encode(message: Setup | Briefing | Traffic) -> bytes:
    """The standard encoder, because a file's name in a variable need not be valid text."""
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode(line: bytes, kind: type[M]) -> M:
    return msgspec.convert(json.loads(line), kind)
