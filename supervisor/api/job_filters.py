"""Which jobs a list or a total covers, and in which order."""

from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple

from fastapi import Depends, Query

from supervisor.daemon.errors import RequestError
from supervisor.daemon.state.records import JobRecord, RankBy

MAX_LABELS = 64

Metrics = Mapping[str, Mapping[str, float | None]]  # by job, then by name; None is not a number


class Scope(NamedTuple):
    """A job must have this owner, and every one of these labels."""

    owner: str
    labels: list[tuple[str, str]]

    @property
    def is_whole(self) -> bool:
        return not (self.owner or self.labels)

    def covers(self, record: JobRecord) -> bool:
        labels = record.profile.labels
        return self.owner in ("", record.job.owner) and all(
            labels.get(key) == value for key, value in self.labels
        )

    def within(self, records: Iterable[JobRecord]) -> list[JobRecord]:
        return list(records if self.is_whole else filter(self.covers, records))


async def _scope(
    label: Annotated[
        list[str],
        Query(default_factory=list, max_length=MAX_LABELS, description="KEY=VALUE; repeatable."),
    ],
    owner: Annotated[str, Query(description="A user's name.")] = "",
) -> Scope:
    pairs = [text.partition("=") for text in label]
    for key, sign, value in pairs:
        if not (key and sign):
            given = f"{key}{sign}{value}"[:100]
            raise RequestError(f"a label is given as KEY=VALUE, such as team=speech, not {given!r}")
    return Scope(owner, [(key, value) for key, _, value in pairs])


TheScope = Annotated[Scope, Depends(_scope)]


def matches(record: JobRecord, search: str) -> bool:
    """`search` is already casefolded."""
    job = record.job
    return (
        search in job.id
        or search in job.name.casefold()
        or any(search in f"{k}={v}".casefold() for k, v in record.profile.values.items())
    )


def best_first(records: list[JobRecord], by: RankBy, metrics: Metrics) -> list[JobRecord]:
    """Those with no value come last. Ties keep their order."""

    def place(record: JobRecord) -> tuple[bool, float]:
        value = metrics[record.job.id].get(by.metric)
        return value is None, (value or 0) * (1 if by.goal == "min" else -1)

    return sorted(records, key=place)
