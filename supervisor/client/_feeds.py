"""What is new in a job's events or logs since the last look."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from supervisor.client import _looks
from supervisor.client._connection import Connection
from supervisor.client._job_records import Event, Job, LogPart

T = TypeVar("T")


class Feed(ABC, Generic[T]):
    """Events or output, for a program that has its own loop."""

    @abstractmethod
    def news(self) -> Iterator[T]:
        """What has come since the last call, without waiting. Read it to its end."""


def of_events(connection: Connection, job: Job | None) -> Feed[Event]:
    if job is None:
        return _Events(connection, "/v1/events")
    if job.members:
        return _GroupEvents(connection, job.id)
    return _Events(connection, f"/v1/jobs/{job.id}/events")


def of_logs(
    connection: Connection, job: Job, attempt: int | None, tail: int | None
) -> Feed[LogPart]:
    return (_GroupLogs if job.members else _Logs)(connection, job.id, attempt, tail)


class _Events(Feed[Event]):
    def __init__(self, connection: Connection, path: str) -> None:
        self._connection = connection
        self._path = path
        self._cursor = ""

    def news(self) -> Iterator[Event]:
        for page in self._connection.pages(self._path, self._cursor):
            self._cursor = page["cursor"]
            yield from map(Event, page["items"])


class _Logs(Feed[LogPart]):
    def __init__(
        self, connection: Connection, job: str, attempt: int | None, tail: int | None
    ) -> None:
        self._connection = connection
        self._path = f"/v1/jobs/{job}/logs"
        self._attempt = attempt
        self._tail = tail
        self._cursor = ""

    def news(self) -> Iterator[LogPart]:
        query = {"attempt": self._attempt, "tail_lines": None if self._cursor else self._tail}
        for page in self._connection.pages(self._path, self._cursor, **query):
            self._cursor = page["cursor"]
            yield from map(LogPart, page["items"])


class _Members(Generic[T]):
    """The feeds of a group's members."""

    def __init__(self, connection: Connection, group: str, new: Callable[[Job], Feed[T]]) -> None:
        self._connection = connection
        self._group = group
        self._new = new
        self._feeds: dict[str, Feed[T]] = {}
        self._read_at_rest: dict[str, object] = {}

    def news(self, attempt: int | None = None) -> Iterator[tuple[Job, T]]:
        for member in self._stirring():
            if (attempt or 0) <= max((each.number for each in member.attempts), default=0):
                feed = self._feeds.setdefault(member.id, self._new(member))
                yield from ((member, item) for item in feed.news())

    def _stirring(self) -> Iterator[Job]:
        """Most of a large group waits or has ended, and is not asked again at every look."""
        members = _looks.listed(self._connection, group=self._group)
        for member in sorted(members, key=lambda job: job.index or 0):
            if not member.machine_count:
                seen = (member.state, member.reason, member.ended_at, member.cost)
                if self._read_at_rest.get(member.id) == seen:
                    continue
                self._read_at_rest[member.id] = seen
            yield member


class _GroupEvents(Feed[Event]):
    """In the order of time."""

    def __init__(self, connection: Connection, group: str) -> None:
        self._members = _Members(connection, group, lambda job: of_events(connection, job))

    def news(self) -> Iterator[Event]:
        for member, event in sorted(self._members.news(), key=lambda pair: pair[1].at):
            event.member = member
            yield event


class _GroupLogs(Feed[LogPart]):
    """A member at a time. A tail is of each member."""

    def __init__(
        self, connection: Connection, group: str, attempt: int | None, tail: int | None
    ) -> None:
        self._attempt = attempt
        self._tail = tail
        self._members = _Members(
            connection, group, lambda job: of_logs(connection, job, attempt, self._tail)
        )

    def news(self) -> Iterator[LogPart]:
        for member, part in self._members.news(self._attempt):
            named = LogPart(part.json | {"source": f"{member.name}: {part.source}"})
            named.member = member
            yield named
        self._tail = None  # all that a member prints from now on is new
