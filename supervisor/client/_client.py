"""The client's calls."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self

from supervisor.client import _feeds, _looks
from supervisor.client._changes import Change
from supervisor.client._connection import Connection, segment
from supervisor.client._errors import InvalidInput, SupervisorError, WaitTimeout
from supervisor.client._feeds import Feed
from supervisor.client._fleet_records import (
    Alert,
    AlertTest,
    Costs,
    Fleet,
    Instance,
    NewToken,
    NewUser,
    Pool,
    Token,
    User,
)
from supervisor.client._job_records import (
    Checkpoint,
    Event,
    Job,
    LogPart,
    Metrics,
    Pulled,
    Submitted,
)
from supervisor.client._record import Json
from supervisor.client._submission import Submission
from supervisor.client._transport import Transport
from supervisor.client._uploads import Archives, Progress, StrPath
from supervisor.reasons import gist


class Client:
    """Talks to one daemon: that of `url`, of the state folder `home`, or else of the environment.

    Every `job` is an id or a name, of a job or of a group. Where several jobs have had a name, a
    call that reads takes the newest live one or else the newest, and a call that changes a job
    raises Conflict. If you have jobs of that name, other users' count only for an admin's change.

    A request that a busy daemon turns away is repeated for `patience_s`. Calls that wait or follow
    ride out an outage of up to `outage_s`. `on_outage` is called as either wait begins. A client
    holds no open connection, and threads may share it.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        home: StrPath | None = None,
        timeout_s: float = 600,
        patience_s: float = 30,
        outage_s: float = 900,
        on_outage: Callable[[SupervisorError], object] | None = None,
    ) -> None:
        if url is not None and home is not None:
            raise InvalidInput("give a url or a home, not both")
        folder = None if home is None else Path(os.path.abspath(os.path.expanduser(home)))
        transport = Transport(url, token, folder)
        self._connection = Connection(transport, timeout_s, patience_s, on_outage)
        self._patient = self._connection._replace(persists=True, patience_s=outage_s)

    def __repr__(self) -> str:
        return f"Client({self.url!r})" if self.url else f"Client(home={str(self.home)!r})"

    @property
    def url(self) -> str | None:
        """The daemon's address, or None if it is reached by the socket in `home`."""
        url = self._connection.transport.url
        return url.geturl() if url else None

    @property
    def home(self) -> Path:
        """The state folder."""
        return self._connection.transport.home

    def patient(self) -> Self:
        """A client for the same daemon, all of whose calls ride out an outage as `wait` does."""
        from copy import copy

        twin = copy(self)
        twin._connection = self._patient
        return twin

    # Starting and steering

    def submit(
        self,
        file: StrPath,
        *,
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        after: str | Iterable[str] = (),
        start_from: StrPath | None = None,
        at: str | None = None,
        key: str | None = None,
        progress: Progress | None = None,
    ) -> Submitted:
        """Submits a job file, with its workdir and mounts.

        `env`, `name`, `labels` and `after` go over the file's. The file's secrets are taken from
        `secrets`, or else from the environment. `start_from` is a job, a path or a bucket's URL to
        take the first checkpoint from, and `at` picks one of that job's. A `key` that this user
        has used before gives the first job's id, and submits nothing.
        """
        with self.prepare(
            file,
            env=env,
            secrets=secrets,
            name=name,
            labels=labels,
            after=after,
            start_from=start_from,
            at=at,
            key=key,
            progress=progress,
        ) as submission:
            return submission.send()

    def prepare(
        self,
        file: StrPath,
        *,
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        after: str | Iterable[str] = (),
        start_from: StrPath | None = None,
        at: str | None = None,
        key: str | None = None,
        progress: Progress | None = None,
    ) -> Submission:
        """The first step of `submit`: checks and packs the job, and asks no daemon."""
        with ExitStack() as on_failure:
            archives = on_failure.enter_context(Archives(progress))
            overrides = {"name": name, "labels": dict(labels or {}), "after": _several(after)}
            fields = archives.add_job(file, env, secrets, **overrides)
            submission = Submission(self._connection, archives, fields, key, start_from, at)
            on_failure.pop_all()
        return submission

    def resume(
        self,
        job: str,
        file: StrPath | None = None,
        *,
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        at: str | None = None,
        budget: float | None = None,
        key: str | None = None,
        progress: Progress | None = None,
    ) -> Job:
        """Continues an ended job from its newest checkpoint, or from the one that `at` names.

        With `file`, it runs that file's code and settings. Without, it runs what it ran before,
        and the result's `warnings` say so if its workdir on this computer has changed since.
        """
        return Change(self._connection, job, file, env, secrets, key, progress).resume(at, budget)

    def update(
        self,
        job: str,
        file: StrPath | None = None,
        *,
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        deadline: str | timedelta | datetime | None = None,
        work: str | timedelta | None = None,
        on_demand_after: str | timedelta | None = None,
        budget: float | None = None,
        priority: int | None = None,
        key: str | None = None,
        progress: Progress | None = None,
    ) -> Job:
        """Changes a live job's policy, or gives it `file`'s code at its next checkpoint.

        Text reads as in a job file. A duration for the deadline counts from now.
        """
        times = {"deadline": deadline, "work": work, "on_demand_after": on_demand_after}
        change = Change(self._connection, job, file, env, secrets, key, progress)
        return change.update(**times, budget=budget, priority=priority)

    def cancel(self, job: str) -> Job:
        """Stops a job, and keeps its checkpoints. `wait` tells when its machines are gone."""
        return Job(self._connection.send("POST", f"/v1/jobs/{self.find(job).id}/cancel"))

    def evict(self, job: str, *, notice_s: float | None = None, node: int = 0) -> Job:
        """A drill: takes a machine away, with the pool's own notice unless `notice_s` is given."""
        path, drill = f"/v1/jobs/{self.find(job).id}/evict", {"notice_s": notice_s, "node": node}
        return Job(self._connection.send("POST", path, drill, once=True))

    def remove(self, job: str) -> Job:
        """Deletes an ended job's checkpoints, logs and outputs. Its cost stays on record."""
        found = self.find(job)
        if found.ended:
            _looks.settled(self._connection, found)
        self._connection.send("DELETE", f"/v1/jobs/{found.id}")
        return self.find(found.id)

    # Looking

    def status(self, job: str) -> Job:
        """One job, or one group."""
        return _looks.find(self._connection, job, latest=True)

    def find(self, job: str) -> Job:
        """As `status`, but raises Conflict for a name that several jobs have."""
        return _looks.find(self._connection, job, latest=False)

    def jobs(
        self,
        *,
        state: str | Iterable[str] = (),
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        group: str | None = None,
        search: str | None = None,
        ranked: bool = False,
        limit: int | None = None,
    ) -> list[Job]:
        """Newest first, with a group's members one by one, and without removed jobs.

        `search` is part of an id or a name. `ranked` puts a `group`'s best members first, by its
        `rank_by`.
        """
        query = {"state": _several(state), "group": group, "search": search}
        order = {"ranked": "true" if ranked else None}
        return _looks.listed(self._connection, limit, **query, **order, **_whose(owner, labels))

    def watch(
        self,
        job: str,
        *,
        timeout_s: float | None = None,
        machines_go_s: float = _looks.MACHINES_GO_S,
    ) -> Iterator[Job]:
        """The job's status, at least once a second, until it has ended or the time is up.

        After the end it goes on for up to `machines_go_s`, until no machine is left.
        """
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        connection = self._patient._replace(deadline=deadline)
        found = _looks.find(connection, job, latest=True)
        return _looks.until_over(connection, found, machines_go_s)

    def wait(
        self,
        job: str,
        *,
        timeout_s: float | None = None,
        machines_go_s: float = _looks.MACHINES_GO_S,
    ) -> Job:
        """The last status that `watch` gives, whether the job succeeded or not.

        Raises WaitTimeout if it has not ended in `timeout_s`.
        """
        [latest] = deque(self.watch(job, timeout_s=timeout_s, machines_go_s=machines_go_s), 1)
        if not latest.ended:
            raise WaitTimeout(
                f"timed out: {latest.id} is still {latest.state} ({gist(latest.reason)}); it goes "
                "on, so wait again or cancel it",
                latest,
            )
        return latest

    def events(self, job: str | None = None, *, follow: bool = False) -> Iterator[Event]:
        """A job's history, or the latest of all jobs. With a job, `follow` ends when it does."""
        connection = self._patient if follow else self._connection
        found = None if job is None else _looks.find(connection, job, latest=True)
        feed = _feeds.of_events(connection, found)
        if not follow:
            return feed.news()
        looks = _looks.until_over(connection, found) if found else _looks.for_ever()
        return (event for _ in looks for event in feed.news())

    def logs(
        self, job: str, *, attempt: int | None = None, tail: int | None = None, follow: bool = False
    ) -> Iterator[LogPart]:
        """The output of `setup` and of every attempt, or of one; or only its last `tail` lines.

        `follow` ends when the job does, or the attempt.
        """
        if tail is not None and tail < 0:
            raise InvalidInput("the tail should be a number of lines, 0 or more")
        connection = self._patient if follow else self._connection
        found = _looks.find(connection, job, latest=True)
        feed = _feeds.of_logs(connection, found, attempt, tail)
        looks = _looks.while_it_can_print(connection, found, attempt) if follow else [found]
        return (part for _ in looks for part in feed.news())

    def event_feed(self, job: str) -> Feed[Event]:
        """The job's events, to poll beside other things."""
        return _feeds.of_events(self._connection, self.status(job))

    def log_feed(self, job: str) -> Feed[LogPart]:
        """The job's output, to poll beside other things."""
        return _feeds.of_logs(self._connection, self.status(job), None, None)

    # Results

    def checkpoints(self, job: str) -> list[Checkpoint]:
        """The stored checkpoints, oldest first."""
        stored = self._connection.get(f"/v1/jobs/{self.status(job).id}/checkpoints")
        return [Checkpoint(each) for each in stored]

    def metrics(
        self, job: str, *, names: str | Iterable[str] = (), points: int | None = None
    ) -> Metrics:
        """The curves of what one job wrote to $SPOT_METRICS_FILE, with about `points` each."""
        path = f"/v1/jobs/{self.status(job).id}/metrics"
        return Metrics(self._connection.get(path, name=_several(names), points=points))

    def pull(
        self,
        job: str,
        folder: StrPath,
        *,
        checkpoint: bool = False,
        at: str | None = None,
        progress: Progress | None = None,
    ) -> Pulled:
        """Copies the outputs, the newest checkpoint or the one that `at` names, into `folder`.

        Files of the same name are replaced, once everything has arrived. Each member of a group
        gets a folder, named by its index.
        """
        from supervisor.client._pulling import pull

        what = "checkpoint" if checkpoint or at is not None else "output"
        report = progress or (lambda *_: None)
        return pull(self._connection, self.status(job), Path(folder), what, at, report)

    def cost(
        self,
        job: str | None = None,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        by: str | None = None,
        limit: int | None = None,
    ) -> Costs:
        """Of every job, or of those chosen. `by` is `owner` or `label:KEY`, and gives totals."""
        query = {"job": None if job is None else self.status(job).id, **_whose(owner, labels)}
        items, page = self._connection.first_pages("/v1/cost", limit, by=by, **query)
        rest = {key: value for key, value in page.items() if key not in ("items", "cursor", "more")}
        return Costs({"totals" if by else "jobs": items, **rest})

    # The deployment

    def fleet(self, *, owner: str | None = None, labels: Mapping[str, str] | None = None) -> Fleet:
        """Counts of jobs and machines, and what they cost."""
        return Fleet(self._connection.get("/v1/fleet", **_whose(owner, labels)))

    def instances(self) -> list[Instance]:
        """The live machines. Asks every provider."""
        return [Instance(each) for each in self._connection.get("/v1/instances")]

    def pools(self) -> list[Pool]:
        """The local pools, those that fit an unfinished job, and those ever used."""
        return [Pool(each) for each in self._connection.get("/v1/pools")]

    def set_capacity(self, pool: str, capacity: int) -> None:
        """Changes a local pool's spot capacity, and evicts the excess."""
        self._connection.send("PUT", "/v1/pools/capacity", {"pool": pool, "capacity": capacity})

    def alerts(self) -> list[Alert]:
        """The open alerts, and the last few that were resolved."""
        return [Alert(each) for each in self._connection.get("/v1/alerts")]

    def acknowledge(self, alert: str) -> Alert:
        """Says that someone has seen the alert with this id."""
        return Alert(self._connection.send("POST", f"/v1/alerts/{segment(alert)}/ack"))

    def test_alerts(self) -> list[AlertTest]:
        """Sends a test alert to every target."""
        return [AlertTest(each) for each in self.request("POST", "/v1/alerts/test")]

    def me(self) -> User:
        """Who the daemon takes this client for."""
        return User(self._connection.get("/v1/me"))

    def users(self) -> list[User]:
        """Those who have a token of their own."""
        return [User(each) for each in self._connection.get("/v1/users")]

    def add_user(self, name: str, *, admin: bool = False) -> NewUser:
        """Adds a user. The result has their token, which is not given again."""
        return NewUser(self.request("POST", "/v1/users", {"name": name, "admin": admin}))

    def remove_user(self, name: str) -> User:
        """Revokes a user's token at once. Their jobs go on."""
        return User(self.request("DELETE", f"/v1/users/{segment(name)}"))

    def tokens(self, service: str) -> list[Token]:
        """Those that open only this service's endpoint."""
        return [Token(each) for each in self._connection.get(f"/v1/jobs/{segment(service)}/tokens")]

    def add_token(self, service: str, name: str) -> NewToken:
        """Makes a token for the service's endpoint alone. It is not given again."""
        return NewToken(self.request("POST", f"/v1/jobs/{segment(service)}/tokens", {"name": name}))

    def remove_token(self, service: str, name: str) -> Token:
        """Revokes it at once."""
        return Token(self.request("DELETE", f"/v1/jobs/{segment(service)}/tokens/{segment(name)}"))

    def request(self, method: str, path: str, body: Json | None = None, **query: Any) -> Any:
        """Calls any route of the HTTP API that answers in JSON. Only a GET is ever sent twice."""
        if not (path.startswith("/") and path.isascii() and path.isprintable()) or " " in path:
            raise InvalidInput(f"{path!r} should be a route, quoted as in a URL, such as /v1/jobs")
        return self._connection.send(method, path, body, once=method != "GET", **query)


def _several(words: str | Iterable[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)


def _whose(owner: str | None, labels: Mapping[str, str] | None) -> Json:
    return {"owner": owner, "label": [f"{key}={value}" for key, value in (labels or {}).items()]}
