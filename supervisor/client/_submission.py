"""A submit in its steps: pack, upload and send."""

import os
import re
from pathlib import Path
from typing import Self

from supervisor.client import _looks
from supervisor.client._connection import Connection, new_key
from supervisor.client._errors import ApiError, InvalidInput, NotFound
from supervisor.client._job_records import Job, Plan, Submitted
from supervisor.client._record import Json
from supervisor.client._uploads import Archives, StrPath


class Submission:
    """A job that is checked and packed. Use it in a `with`, which deletes its archives.

    `Client.prepare` makes one. Its `key` is the same for every `send`, so there is one job at most.
    """

    def __init__(
        self,
        connection: Connection,
        archives: Archives,
        fields: Json,
        key: str | None,
        start_from: StrPath | None,
        at: str | None,
    ) -> None:
        self.key = new_key() if key is None else key
        self.has_own_key = key is not None
        self._connection = connection
        self._archives = archives
        self._fields = fields
        self._at = at
        self._source_job: str | None = None
        self._uploaded = False
        if start_from is not None:
            self._start_from(start_from)
        elif at is not None:
            raise InvalidInput("--at picks a checkpoint of the job that --from names; give both")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._archives.close()

    def plan(self) -> Plan:
        """Where the job would run. Uploads and records nothing."""
        if self._source_job is not None:
            self._start_from_job(self._source_job)
        return Plan(self._connection.send("POST", "/v1/plans", {"job": self._fields["job"]}))

    def upload(self) -> None:
        """Stores the workdir and the mounts, which starts nothing. `send` does this if need be."""
        try:
            self.plan()  # so that a job that cannot run is refused before a long upload
        except ApiError as error:
            # A job whose deadline has since passed is refused here, yet its key still has an
            # answer. If the key is new, `send` gets the same refusal.
            if not (self.has_own_key and error.status == 400):
                raise
        else:
            self._archives.upload(self._connection)
        self._uploaded = True

    def send(self) -> Submitted:
        """Records the job. A lost reply is retried, and raises OutcomeUnknown in the end."""
        if not self._uploaded:
            self.upload()
        return Submitted(self._connection.send_keyed("/v1/jobs", self._fields, self.key))

    def _start_from(self, source: StrPath) -> None:
        """Settles what can be told without the daemon."""
        from supervisor.files.job import is_url

        text = os.fspath(source)
        if not text:
            raise InvalidInput("--from is empty; name a job, a path or a bucket's URL")
        if not isinstance(source, str) or re.match(r"(\.\.?|~)?(/|$)", text):
            self._start_from_path(text)
        elif text.startswith("job://"):
            raise InvalidInput(
                "--from takes a job's name or id alone, and starts from its checkpoint; "
                "job:// is for file_mounts"
            )
        elif is_url(text):
            self._refuse_at(f"{text} is a URL")
            self._fields["start_from"] = {"url": text}
        else:
            self._source_job = text

    def _start_from_job(self, source: str) -> None:
        """A bare word may be a job's name or a path."""
        job: Job | None = None
        try:
            job = _looks.find(self._connection, source, latest=True)
        except NotFound as error:
            if not os.path.exists(source):
                raise NotFound(
                    f"--from {source!r} is neither a job nor a path on this computer; "
                    "`supervisorctl status` lists the jobs",
                    error.status,
                ) from None
        if job is None:
            self._start_from_path(source)
        elif job.id != source and os.path.exists(source):
            raise InvalidInput(
                f"--from {source!r} is both a job and a path; write {job.id} for the job, or "
                f"./{source} for the path"
            )
        else:
            self._fields["start_from"] = {"job": job.id, "at": self._at}
        self._source_job = None

    def _start_from_path(self, typed: str) -> None:
        path = Path(os.path.abspath(os.path.expanduser(typed)))
        if not (path.is_dir() or path.is_file()):
            raise InvalidInput(
                f"--from: {path} is missing, or not a file or folder; check the path"
            )
        self._refuse_at(f"{typed} is a path")
        sha256 = self._archives.add_checkpoint(path)
        self._fields["start_from"] = {"archive": sha256, "name": path.name}

    def _refuse_at(self, because: str) -> None:
        if self._at is not None:
            raise InvalidInput(
                f"--at picks one of a job's checkpoints, and {because}; name the checkpoint "
                "itself with --from"
            )
