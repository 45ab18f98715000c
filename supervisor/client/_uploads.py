"""A job file with its workdir and mounts, from this disk to the daemon.

What reads and packs them is imported on use, since it loads pydantic.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from supervisor.client._connection import Connection
from supervisor.client._errors import InvalidInput
from supervisor.client._job_records import Job
from supervisor.client._record import Json
from supervisor.client._transport import Body
from supervisor.files.errors import FileError

Progress = Callable[[str, int, int | None], None]
"""Called with a stage, how much of it is done, and its total if that is known."""

StrPath = str | os.PathLike[str]

_CHUNK_BYTES = 1 << 20


class Archives:
    """Packed folders, kept in a temporary folder until `close`."""

    def __init__(self, progress: Progress | None = None) -> None:
        import tempfile

        self._progress = progress or (lambda *_: None)
        self._scratch = tempfile.TemporaryDirectory(prefix="spot-submit-")
        self._draft = Path(self._scratch.name, "draft")
        self._packed: dict[str, Path] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._scratch.cleanup()

    def add_job(
        self,
        file: StrPath,
        env: Mapping[str, str] | None,
        secrets: Mapping[str, str] | None,
        **overrides: Any,
    ) -> Json:
        """Gives the fields of a request that describe the job."""
        from supervisor.files.job import is_url, load_job, read_secrets

        with _as_invalid_input():
            job = load_job(Path(file), checked_env(env), **overrides)
            fields: Json = {
                "job": job.model_dump(mode="json"),
                "secrets": read_secrets(job, {**os.environ, **(secrets or {})}),
            }
        if job.workdir:
            fields["workdir_archive"] = self.add_workdir(job.workdir)
        local = {path: source for path, source in job.file_mounts.items() if not is_url(source)}
        return fields | {"mount_archives": {p: self._add_mount(s) for p, s in local.items()}}

    def add_workdir(self, folder: str) -> str:
        from supervisor.files.archive import pack_workdir

        with _as_invalid_input():
            return self._keep(pack_workdir(folder, self._draft, partial(self._progress, "packing")))

    def add_checkpoint(self, path: Path) -> str:
        from supervisor.files.archive import pack_checkpoint

        with _as_invalid_input():
            progress = partial(self._progress, "packing")
            return self._keep(pack_checkpoint(path, self._draft, progress))

    def _add_mount(self, path: str) -> str:
        from supervisor.files.archive import pack_mount

        with _as_invalid_input():
            return self._keep(pack_mount(path, self._draft))

    def _keep(self, sha256: str) -> str:
        self._packed[sha256] = self._draft.rename(self._draft.with_name(sha256))
        return sha256

    def upload(self, connection: Connection) -> None:
        sizes = {sha256: path.stat().st_size for sha256, path in self._packed.items()}
        before, total = 0, sum(sizes.values())
        for sha256, size_bytes in sizes.items():
            chunks = partial(self._chunks, self._packed[sha256], before, total)
            body = Body("application/gzip", size_bytes, chunks)
            connection.send("PUT", f"/v1/archives/{sha256}", body)
            before += size_bytes

    def _chunks(self, archive: Path, before: int, total: int) -> Iterator[bytes]:
        with archive.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
                self._progress("uploading", before + file.tell(), total)


def checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (env or {}).items():
        if not isinstance(value, str):  # 3e-4 would reach the job as 0.0003
            raise InvalidInput(f"the value of {name} should be text, as in {str(value)!r}")
    return dict(env or {})


def workdir_has_changed(job: Job, progress: Progress | None) -> bool:
    """False where that cannot be told, as on another computer than the submitter's."""
    if not (job.workdir and job.workdir_archive and os.path.isdir(job.workdir)):
        return False
    try:
        with Archives(progress) as archives:
            return archives.add_workdir(job.workdir) != job.workdir_archive
    except (InvalidInput, OSError):
        return False


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise InvalidInput(str(error)) from None
