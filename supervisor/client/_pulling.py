"""Copies the outputs or a checkpoint of a job, or of each member of a group, into a folder."""

import json
from pathlib import Path

from supervisor.client import _looks
from supervisor.client._connection import Connection
from supervisor.client._errors import NotFound, PullFailed
from supervisor.client._job_records import Job, Pulled
from supervisor.client._record import Json
from supervisor.client._staging import Staging
from supervisor.client._uploads import Progress


def pull(
    connection: Connection, job: Job, folder: Path, what: str, at: str | None, progress: Progress
) -> Pulled:
    members = _looks.listed(connection, group=job.id) if job.members else [job]
    newest = job.checkpoint if what == "checkpoint" and at is None else None
    missing: list[str] = []
    warnings: list[str] = []
    source = None

    def copy(member: Job) -> Json:
        with connection.download(f"/v1/jobs/{member.id}/{what}", at=at) as reply:
            if job.members:
                staging.unpack(reply.read, str(member.index))
            else:
                total = newest.size_bytes if newest else None
                staging.unpack(reply.read, "", lambda done: progress("pulling", done, total))
        return dict(json.loads(reply.headers.get("spot-pull", "{}")))

    try:
        with Staging(folder) as staging:
            for done, member in enumerate(members, 1):
                try:
                    about = copy(member)
                except NotFound as error:
                    missing.append(member.id)
                    if len(missing) == len(members):
                        step = _next_step(job, what, at)
                        raise NotFound(f"{error}; {step}", error.status) from None
                    continue
                who = f"{member.id}: " if job.members else ""
                warnings += [who + warning for warning in about.get("warnings", ())]
                if job.members:
                    progress("pulling members", done, len(members))
                else:
                    source = about.get("checkpoint")
            staging.commit()
    except OSError as error:
        raise PullFailed(f"{error}; check the path, its permissions and the disk") from error
    return Pulled(
        {
            "id": job.id,
            "folder": str(folder),
            "file_count": staging.file_count,
            "size_bytes": staging.size_bytes,
            "checkpoint": source,
            "missing": missing,
            "warnings": warnings,
            "state": job.state,
            "links_left_out": staging.links_left_out,
        }
    )


def _next_step(job: Job, what: str, at: str | None) -> str:
    if job.removed:
        return "`rm` deleted its data"
    if at is not None:
        return f"`supervisorctl checkpoints {'MEMBER' if job.members else job.id}` lists them"
    if what == "checkpoint":
        return "a job makes one by writing to $CHECKPOINT_DIR"
    return "outputs are what a job writes to $OUTPUT_DIR, and --checkpoint pulls its checkpoint"
