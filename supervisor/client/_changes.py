"""The requests that resume or update a job."""

import math
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from supervisor.client import _looks
from supervisor.client._connection import Connection, new_key
from supervisor.client._errors import InvalidInput
from supervisor.client._job_records import Job
from supervisor.client._record import Json
from supervisor.client._uploads import Archives, Progress, StrPath, checked_env, workdir_has_changed


class Change(NamedTuple):
    """What a resume and an update have in common."""

    connection: Connection
    job: str
    file: StrPath | None
    env: Mapping[str, str] | None
    secrets: Mapping[str, str] | None
    key: str | None
    progress: Progress | None

    def resume(self, at: str | None, budget: float | None) -> Job:
        if self.file is not None:
            return self._send("resume", {"budget": budget, "at": at})
        if self.secrets:
            raise InvalidInput("secrets are stored with a job's code; give its job file too")
        envs = checked_env(self.env) or None
        resumed = self._send("resume", {"budget": budget, "at": at, "envs": envs})
        if not workdir_has_changed(resumed, self.progress):
            return resumed
        warning = (
            f"{resumed.workdir} has changed since it was uploaded, and the job runs the old code. "
            f"`supervisorctl update {resumed.id} FILE` gives it the new code while it is live, "
            f"and `supervisorctl resume {resumed.id} FILE` once it has ended."
        )
        return Job(resumed.json | {"warnings": [*resumed.warnings, warning]})

    def update(self, **policy: object) -> Job:
        changes_policy = any(value is not None for value in policy.values())
        if self.file is not None and changes_policy:
            raise InvalidInput("a job file sets the whole policy; make the change there")
        if self.file is None and (self.env or self.secrets):
            raise InvalidInput("new variables are new code for a live job; give its job file too")
        if self.file is None and not changes_policy:
            raise InvalidInput(
                "there is nothing to change; give a job file, or a deadline, work, budget, "
                "on-demand-after or priority"
            )
        return self._send("update", {name: _as_in_a_file(value) for name, value in policy.items()})

    def _send(self, verb: str, fields: Json) -> Job:
        body = {name: value for name, value in fields.items() if value is not None}
        if not math.isfinite(body.get("budget", 0)):
            raise InvalidInput("the budget should be dollars above 0, as in 500")
        path = f"/v1/jobs/{_looks.find(self.connection, self.job, latest=False).id}/{verb}"
        if self.file is not None:
            with Archives(self.progress) as archives:
                body |= archives.add_job(self.file, self.env, self.secrets)
                archives.upload(self.connection)
        key = new_key() if self.key is None else self.key
        return Job(self.connection.send_keyed(path, body, key))


def _as_in_a_file(value: object) -> object:
    if isinstance(value, datetime):
        return value.astimezone().isoformat(timespec="seconds")
    return f"{value.total_seconds():.3f}s" if isinstance(value, timedelta) else value
