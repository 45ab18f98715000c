"""Puts the job's code and mounts on the machine."""

import hashlib
import os
import re
import secrets
import shutil
import tarfile
import tempfile
import urllib.error
import urllib.request
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError, Entry
from workers.storage.protocol import Mount

PARALLEL_DOWNLOADS = 8
REGION_LIMIT_S = 10
MOUNT_ENTRY = "content"


class SetupFailed(Exception):
    """The job cannot be set up as it was submitted, on this machine or any other."""


def fetch_archive(bucket: Bucket, sha256: str, destination: Path, scratch: Path) -> None:
    key = protocol.archive_key(sha256)
    if bucket.get_range(key, 0, 1) is None:  # unlike `stat`, this raises for a missing bucket
        raise SetupFailed(f"{key} is missing from the bucket; submit the job again")
    with blaming(f"unpack {key}"), tempfile.TemporaryFile(dir=scratch) as file:
        digest = hashlib.sha256()
        for chunk in bucket.stream(key):
            digest.update(chunk)
            file.write(chunk)
        if digest.hexdigest() != sha256:
            raise SetupFailed(f"{key} does not match its checksum; submit the job again")
        file.seek(0)
        with tarfile.open(fileobj=file, mode="r:gz") as archive:
            for member in archive:
                _extract(archive, member, destination.resolve())


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, root: Path) -> None:
    # tarfile's own filters need Python 3.11.4, and the strict one refuses a link to /data.
    path = Path(os.path.normpath(root / member.name))
    folder = path if member.isdir() else path.parent
    if not folder.resolve().is_relative_to(root):
        raise SetupFailed(f"the archive's entry {member.name!r} lies outside its folder")
    folder.mkdir(parents=True, exist_ok=True)
    if member.isdir():
        return
    path.unlink(missing_ok=True)  # never write through a link
    if member.issym():
        path.symlink_to(member.linkname)
    elif content := archive.extractfile(member):
        with path.open("xb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(member.mode & 0o777 | 0o600)
        os.utime(path, (member.mtime, member.mtime))


def mount_path(mount: Mount, workdir: Path) -> Path:
    return workdir / os.path.expanduser(mount.path)


class Destination(NamedTuple):
    path: Path
    may_replace: bool  # whether a file that is there already gives way


def fetch_archived_mount(
    bucket: Bucket, sha256: str, destination: Destination, scratch: Path
) -> None:
    with blaming(f"copy to {destination.path}"), tempfile.TemporaryDirectory(dir=scratch) as temp:
        fetch_archive(bucket, sha256, Path(temp), scratch)
        move_over(Path(temp, MOUNT_ENTRY), destination.path, destination.may_replace)


def place_mount(fetched: Path, mount: Mount, destination: Destination) -> None:
    """As if it had been fetched there. A bucket's object goes inside a folder of its path."""
    path = destination.path
    if mount.url and fetched.is_file() and path.is_dir():
        path /= mount.url.rpartition("/")[2]
    with blaming(f"copy to {path}"):
        move_over(fetched, path, destination.may_replace)


def move_over(source: Path, path: Path, may_replace: bool) -> None:
    """A folder is merged with one that is there."""
    if source.is_dir() and not source.is_symlink() and path.is_dir():
        for entry in source.iterdir():
            move_over(entry, path / entry.name, may_replace)
    elif may_replace or not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        shutil.move(source, path)


class BucketMount:
    """An object or a prefix in any bucket. A second `fetch` picks up where the first failed."""

    def __init__(
        self,
        url: str,
        destination: Destination,
        options: dict[str, str],
        named_by: str = "file_mounts",
    ) -> None:
        self._url = url
        self._named_by = named_by
        self._scheme, _, location = url.partition("://")
        self._name, _, key = location.partition("/")
        self._key = key.strip("/")
        self._may_be_object = bool(self._key) and not key.endswith("/")
        self._path, self._may_replace = destination
        self._options = options
        if self._scheme == "az" and "@" in self._name:
            self._name, _, account = self._name.partition("@")
            self._options = _for_azure_account(account, options)
        self._fetched: set[Entry] = set()

    def fetch(self) -> None:
        """Raises BucketError when the source does not answer or refuses."""
        with blaming(f"copy {self._url} to {self._path}"):
            try:
                bucket, files = self._list_in_its_region({})
            except BucketError as refusal:
                # A public bucket may refuse a signed request: S3 weighs the signer's own rights.
                try:
                    bucket, files = self._list_in_its_region({"skip_signature": "true"})
                except BucketError:
                    raise refusal from refusal.__cause__
            with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
                list(pool.map(lambda entry: self._download(bucket, entry, files[entry]), files))

    def _list_in_its_region(self, signing: dict[str, str]) -> tuple[Bucket, dict[Entry, Path]]:
        try:
            return self._list(signing)
        except BucketError as error:
            if self._scheme != "s3" or "region" not in str(error.__cause__):
                raise
        self._options = self._options | self._s3_region()
        return self._list(signing)

    def _s3_region(self) -> dict[str, str]:
        """Data often lives in another region than our bucket. S3 tells anyone which."""
        endpoint = self._options.get("endpoint", "https://s3.amazonaws.com")
        request = urllib.request.Request(f"{endpoint}/{self._name}", method="HEAD")
        try:
            reply = urllib.request.urlopen(request, timeout=REGION_LIMIT_S)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        except OSError:
            return {}
        with reply:
            region = reply.headers.get("x-amz-bucket-region")
        return {"region": region} if region else {}

    def _list(self, signing: dict[str, str]) -> tuple[Bucket, dict[Entry, Path]]:
        bucket = Bucket(f"{self._scheme}://{self._name}", self._options | signing)
        entry = bucket.stat(self._key) if self._may_be_object else None
        prefix = f"{self._key}/" if self._key else ""
        # Consoles and FUSE drivers write an empty object to stand for each folder.
        below = [] if entry and entry.size_bytes else bucket.list(prefix)
        below = [other for other in below if other.key != self._key]
        if entry and not below:
            name = Path(self._key).name if self._path.is_dir() else ""
            return bucket, {entry: self._path / name}
        if not below:
            raise SetupFailed(f"there is nothing at {self._url}; check it under {self._named_by}")
        files = {other: self._path / other.key.removeprefix(prefix) for other in below}
        folders = {parent for path in files.values() for parent in path.parents}
        return bucket, {other: path for other, path in files.items() if path not in folders}

    def _download(self, bucket: Bucket, entry: Entry, path: Path) -> None:
        if entry in self._fetched or (os.path.lexists(path) and not self._may_replace):
            return
        if not Path(os.path.normpath(path)).is_relative_to(os.path.normpath(self._path)):
            raise SetupFailed(f"the object {entry.key!r} would land outside its folder")
        if entry.size_bytes == 0 and bucket.stat(entry.key) is None:
            path.mkdir(parents=True, exist_ok=True)  # "name/", listed without its slash
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".download-{secrets.token_hex(8)}")
        try:
            with draft.open("xb") as file:
                file.writelines(bucket.stream(entry.key))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self._fetched.add(entry)


def _for_azure_account(account: str, options: dict[str, str]) -> dict[str, str]:
    """An identity holds in any account. A key or a shared access signature belongs to ours."""
    ours = options.get("account_name")
    if account == ours:
        return options
    kept = {name: value for name, value in options.items() if not re.search("(?i)key|sas", name)}
    if ours and "endpoint" in kept:
        kept["endpoint"] = re.sub(rf"(?<=/){re.escape(ours)}\b", account, kept["endpoint"], count=1)
    return kept | {"account_name": account}


@contextmanager
def blaming(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, EOFError, tarfile.TarError, zlib.error) as error:
        raise SetupFailed(f"cannot {action}: {error}") from error
