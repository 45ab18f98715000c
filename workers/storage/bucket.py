"""One interface to S3, GCS, Azure Blob and folders on disk."""

import html
import json
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import tenacity
from obstore import exceptions
from obstore.store import from_url

if TYPE_CHECKING:
    from obstore import PutMode
    from obstore.store import ObjectStore, RetryConfig, S3Credential

# An option of our own: a file of S3 credentials that may be replaced while the bucket is open.
CREDENTIALS_FILE = "credentials_file"

# Short, because callers have their own ways of waiting out a long failure.
_RETRY: "RetryConfig" = {"max_retries": 3, "retry_timeout": timedelta(seconds=20)}
# obstore's default limits a whole request to 30 s, which a long stream cannot meet.
_REQUEST_LIMIT = timedelta(hours=6)
_STALL_S = 60.0
_SLOWEST_UPLOAD_BYTES_PER_S = 128 << 10
_CONTENTION_LIMIT_S = 10
# A multipart upload that is cut short is billed and invisible, but any other holds the whole file
# in memory. This is about what one has in flight.
_MULTIPART_FROM_BYTES = 64 << 20
_STREAM_BYTES = 1 << 20
# S3, Azure and GCS answer 404 for a missing bucket too. Only the body tells the two apart.
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound|specified bucket does not exist")
# obstore gives a refusal's status and body only as text.
_REFUSAL = re.compile(r"non-2xx status code: (\d{3})[^:]*: (.*)", re.DOTALL)
# obstore panics when it finds a setting of its HTTP client among a store's.
_CLIENT_SETTING = re.compile(
    r"(aws_|azure_|google_)?((allow|http[12]|pool|proxy)_.+|(connect_|read_)?timeout"
    r"|default_content_type|randomize_addresses|user_agent)",
    re.IGNORECASE,
)
_CAUSE_CHARACTERS = 600
_DRAFT = re.compile(r"#\d+$")
_DRAFT_ABANDONED_S = 600


class BucketError(Exception):
    """The bucket did not answer or refused. Says nothing about what it holds."""


class TooLarge(BucketError):
    """An object is bigger than its reader allows."""


class Entry(NamedTuple):
    key: str
    size_bytes: int
    modified_at: float


class Bucket:
    """`url` is s3://, gs:// or az:// with an optional prefix, or an absolute path."""

    def __init__(
        self, url: str, options: Mapping[str, str] | None = None, credential_provider: object = None
    ) -> None:
        self.url = url
        with self._errors("open", ""):
            on_disk = url.startswith("/")
            self._backend = (
                _Folder(url) if on_disk else _Cloud(url, options or {}, credential_provider)
            )

    def get(self, key: str, max_bytes: int) -> bytes | None:
        """None only when the bucket says that there is no such object."""
        with self._errors("read", key), self._may_be_missing():
            size_bytes, blocks = self._backend.open(key)
            if size_bytes > max_bytes:
                raise TooLarge(f"{key} is larger than {max_bytes} bytes")
            return b"".join(blocks)
        return None

    def get_range(self, key: str, start: int, end: int) -> bytes | None:
        """Shorter than asked when the object is; None when there is no such object."""
        with self._errors("read", key), self._may_be_missing():
            return b"".join(self._backend.stream_range(key, start, end))
        return None

    def stream_range(self, key: str, start: int, end: int) -> Iterator[bytes]:
        """Ends early when the object does, and at once when there is no such object."""
        with self._errors("read", key), self._may_be_missing():
            yield from self._backend.stream_range(key, start, end)

    def stat(self, key: str) -> Entry | None:
        """None for a missing object, and in a cloud for a missing bucket: HEAD has no body."""
        with self._errors("read", key), self._may_be_missing():
            return self._backend.stat(key)
        return None

    def stream(self, key: str) -> Iterator[bytes]:
        with self._errors("read", key):
            yield from self._backend.open(key)[1]

    def put(self, key: str, data: bytes | memoryview | Path) -> None:
        """Readers see the whole object or the one before it."""
        with self._errors("write", key):
            self._backend.put(key, data, overwrite=True)

    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is free; False when it is taken."""
        with self._errors("write", key), suppress(exceptions.AlreadyExistsError):
            self._backend.put(key, data, overwrite=False)
            return True
        return False

    def copy(self, source: str, key: str) -> bool:
        """No byte passes through a cloud's client. False when there is no such source."""
        with self._errors("copy", source), self._may_be_missing():
            self._backend.copy(source, key)
            return True
        return False

    def list(self, prefix: str) -> list[Entry]:
        """Everything under a folder-like prefix, sorted by key."""
        with self._errors("list", prefix):
            return sorted(self._backend.list(prefix))

    def delete(self, keys: Iterable[str]) -> None:
        """Keys that are already gone are no error."""
        doomed = tuple(keys)
        if len(doomed) > 1 and self._backend.delete_in_bulk(doomed):
            return
        for key in doomed:
            with self._errors("delete", key), self._may_be_missing():
                self._backend.delete(key)

    @contextmanager
    def _may_be_missing(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            self._backend.check_present(error)

    @contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise BucketError(f"cannot {verb} {self.url}/{key}: {_cause(error)}") from error


class _Refusal(NamedTuple):
    status: str
    code: str
    message: str


def _summary(error: BaseException) -> str:
    return str(error).partition("\n\nDebug source:")[0]


def _refusal(error: BaseException) -> _Refusal | None:
    """Takes only the fields that explain: S3's others may echo the request's credentials."""
    found = _REFUSAL.search(_summary(error))
    if found is None:
        return None
    status, body = found.groups()
    fields = dict(re.findall(r"<(Code|Message|Details)>([^<]*)<", body))
    code = fields.pop("Code", "")
    return _Refusal(status, code, html.unescape(" ".join(fields.values())))


def _cause(error: BaseException) -> str:
    cause = _summary(error)
    if (refusal := _refusal(error)) and refusal.code:
        cause = f"{refusal.status} {refusal.code}: {refusal.message}"
    return " ".join(cause.split())[:_CAUSE_CHARACTERS]


def _is_contention(error: BaseException) -> bool:
    """Whether a change was refused only because of another one to the same object.

    GCS answers 429 to a second change within a second. S3 answers 409 to a create that races a
    delete, which obstore reports as "already exists". Only Azure means that by a 409.
    """
    refusal = _refusal(error)
    return bool(
        refusal and refusal.status in ("409", "429") and refusal.code != "BlobAlreadyExists"
    )


def _outlast_contention(change: Callable[[], object]) -> None:
    try:
        tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_contention),
            wait=tenacity.wait_random(0.1, 0.4),
            stop=tenacity.stop_after_delay(_CONTENTION_LIMIT_S),
        )(change)
    except tenacity.RetryError as gave_up:
        raise OSError(str(gave_up.last_attempt.exception())) from gave_up


def _read_credentials(path: str) -> "S3Credential":
    stored = json.loads(Path(path).read_bytes())
    return {
        "access_key_id": stored["access_key_id"],
        "secret_access_key": stored["secret_access_key"],
        "token": stored["session_token"],
        "expires_at": datetime.now(UTC) + timedelta(seconds=1),  # so that obstore asks again
    }


class _Cloud:
    def __init__(self, url: str, options: Mapping[str, str], credential_provider: object) -> None:
        config = dict(options)
        if refused := next(filter(_CLIENT_SETTING.fullmatch, config), None):
            raise ValueError(
                f"remove the option {refused}: the HTTP client cannot be configured, "
                "and an http:// endpoint needs no setting"
            )
        if path := config.pop(CREDENTIALS_FILE, None):
            credential_provider = partial(_read_credentials, path)
        if not url.startswith("s3://"):
            config.pop("region", None)  # only S3 must be told; for the others it prices transfers
        plain_http = config.get("endpoint", config.get("base_url", "")).startswith("http://")

        @cache
        def store_that_waits(limit_s: float) -> "ObjectStore":
            store: ObjectStore = from_url(  # type: ignore[call-overload]
                url,
                config=config,
                client_options={
                    "allow_http": plain_http,
                    "timeout": _REQUEST_LIMIT,
                    "read_timeout": timedelta(seconds=limit_s),
                },
                retry_config=_RETRY,
                credential_provider=credential_provider,
            )
            return store

        self._store_that_waits = store_that_waits
        self._store = store_that_waits(_STALL_S)

    def check_present(self, not_found: FileNotFoundError) -> None:
        if _NO_BUCKET.search(str(not_found)):
            raise OSError("the bucket does not exist") from not_found

    def open(self, key: str) -> tuple[int, Iterator[bytes]]:
        reply = self._store.get(key)
        return reply.meta["size"], map(bytes, reply.stream(min_chunk_size=_STREAM_BYTES))

    def stream_range(self, key: str, start: int, end: int) -> Iterator[bytes]:
        try:
            reply = self._store.get(key, options={"range": (start, end)})
        except exceptions.GenericError:
            if self.stat(key).size_bytes > start:
                raise
        else:
            # Blocks as they arrive: joining them costs a copy, and memory that is not given back.
            yield from reply.stream(min_chunk_size=1)

    def stat(self, key: str) -> Entry:
        meta = self._store.head(key)
        return Entry(key, meta["size"], meta["last_modified"].timestamp())

    def put(self, key: str, data: bytes | memoryview | Path, overwrite: bool) -> None:
        size_bytes = data.stat().st_size if isinstance(data, Path) else memoryview(data).nbytes
        huge = isinstance(data, Path) and size_bytes > _MULTIPART_FROM_BYTES
        store = self._store_for_upload(_MULTIPART_FROM_BYTES if huge else size_bytes)
        mode: PutMode = "overwrite" if overwrite else "create"
        _outlast_contention(lambda: store.put(key, data, mode=mode, use_multipart=huge))

    def copy(self, source: str, key: str) -> None:
        _outlast_contention(lambda: self._store.copy(source, key))

    def _store_for_upload(self, size_bytes: int) -> "ObjectStore":
        """obstore's read timeout also runs while it sends, and is fixed for each store.

        The limits double, so that there are few stores, each with its own connections.
        """
        stalls = max(size_bytes / _SLOWEST_UPLOAD_BYTES_PER_S / _STALL_S, 1)
        return self._store_that_waits(_STALL_S * 2 ** math.ceil(math.log2(stalls)))

    def list(self, prefix: str) -> Iterator[Entry]:
        for page in self._store.list(prefix, chunk_size=1000):
            for meta in page:
                yield Entry(meta["path"], meta["size"], meta["last_modified"].timestamp())

    def delete(self, key: str) -> None:
        _outlast_contention(lambda: self._store.delete(key))

    def delete_in_bulk(self, keys: Sequence[str]) -> bool:
        """False when some may be left: GCS and Azure stop at a key that is already gone."""
        with suppress(exceptions.BaseError, OSError, ValueError):
            self._store.delete(keys)
            return True
        return False


class _Folder:
    """Not obstore's LocalStore, which neither syncs to disk nor notices that its root is gone."""

    def __init__(self, root: str) -> None:
        self._root = Path(root)
        self._root.mkdir(parents=True, exist_ok=True)

    def check_present(self, not_found: FileNotFoundError) -> None:
        if not self._root.is_dir():
            raise OSError("the bucket does not exist") from not_found

    def open(self, key: str) -> tuple[int, Iterator[bytes]]:
        def blocks() -> Iterator[bytes]:
            with self._path(key).open("rb") as file:
                yield from iter(partial(file.read, _STREAM_BYTES), b"")

        return self.stat(key).size_bytes, blocks()

    def stream_range(self, key: str, start: int, end: int) -> Iterator[bytes]:
        end = min(end, self.stat(key).size_bytes)
        with self._path(key).open("rb") as file:
            file.seek(start)
            for offset in range(start, end, _STREAM_BYTES):
                yield file.read(min(_STREAM_BYTES, end - offset))

    def stat(self, key: str) -> Entry:
        path = self._path(key)
        if path.is_dir():
            raise FileNotFoundError(key)
        found = path.stat()
        return Entry(key, found.st_size, found.st_mtime)

    def put(self, key: str, data: bytes | memoryview | Path, overwrite: bool) -> None:
        path = self._path(key)
        draft = self._new_draft(path)
        try:
            with draft.open("wb") as file:
                if isinstance(data, Path):
                    with data.open("rb") as source:
                        shutil.copyfileobj(source, file)
                else:
                    file.write(data)
                file.flush()
                os.fsync(file.fileno())
            (os.replace if overwrite else os.link)(draft, path)
        except FileExistsError as error:
            raise exceptions.AlreadyExistsError(key) from error
        finally:
            draft.unlink(missing_ok=True)
        with suppress(FileNotFoundError):  # a reader has deleted it already
            _sync_folder(path.parent)

    def copy(self, source: str, key: str) -> None:
        """A hard link will do, since no object is ever changed in place."""
        self.stat(source)
        path = self._path(key)
        draft = self._new_draft(path)  # keeps the folder there
        try:
            os.link(self._path(source), path)
        except OSError:  # the key is taken, or this file system cannot link
            self.put(key, self._path(source), overwrite=True)
        else:
            _sync_folder(path.parent)
        finally:
            draft.unlink(missing_ok=True)

    def list(self, prefix: str) -> Iterator[Entry]:
        pending = [prefix.rstrip("/")]
        while pending:
            folder = pending.pop()
            try:
                children = tuple(os.scandir(self._path(folder) if folder else self._root))
            except NotADirectoryError:
                continue
            except FileNotFoundError as error:
                self.check_present(error)
                continue
            for child in children:
                key = f"{folder}/{child.name}" if folder else child.name
                with suppress(FileNotFoundError):
                    if child.is_dir():
                        pending.append(key)
                    elif not _DRAFT.search(key):
                        yield Entry(key, child.stat().st_size, child.stat().st_mtime)
                    elif time.time() - child.stat().st_mtime > _DRAFT_ABANDONED_S:
                        with suppress(OSError):  # its writer was killed, and no caller can see it
                            self.delete(key)

    def delete(self, key: str) -> None:
        self._path(key).unlink()
        with suppress(OSError):  # stops at the first folder that is not empty
            for folder in Path(key).parents[:-2]:
                (self._root / folder).rmdir()

    def delete_in_bulk(self, keys: Sequence[str]) -> bool:
        return False

    def _new_draft(self, path: Path) -> Path:
        draft = path.with_name(f"{path.name}#{secrets.randbits(48)}")
        # A delete elsewhere may remove an empty folder between our making and using it.
        for _ in range(10):
            try:
                draft.touch()
            except FileNotFoundError as error:
                self.check_present(error)
                self._make_folders(path.parent)
            else:
                return draft
        raise OSError(f"{path.parent} keeps disappearing")

    def _make_folders(self, folder: Path) -> None:
        above = self._root
        for name in folder.relative_to(self._root).parts:
            with suppress(FileExistsError, FileNotFoundError):
                (above / name).mkdir()
                _sync_folder(above)
            above /= name

    def _path(self, key: str) -> Path:
        if {"", ".", ".."} & set(key.split("/")):
            raise ValueError("not a valid key")
        return self._root / key


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
