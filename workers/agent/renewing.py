"""On an untrusted host: takes up the bucket credentials that the controller renews."""

import json
import logging
import os
import threading
import time
from pathlib import Path

from cryptography.fernet import InvalidToken
from msgspec.structs import replace

from workers.agent.reporting import Reporter
from workers.agent.watch import Watch
from workers.storage import protocol
from workers.storage.bucket import CREDENTIALS_FILE, Bucket, BucketError
from workers.storage.protocol import Boot, Notice, Task
from workers.storage.renewals import Renewal, renewal_key
from workers.storage.sealing import unseal

LAPSE_NOTICE_S = 300
CLOCK_MARGIN_S = 30

log = logging.getLogger(__name__)


def bucket_options(boot: Boot, key: str, root: Path) -> dict[str, str]:
    """Credentials that expire go in a file, for visitors' processes and a restarted agent too."""
    secret = unseal(boot.sealed_bucket_options, key) if boot.sealed_bucket_options else {}
    if not boot.credentials_expire:
        return boot.bucket_options | secret
    path = root / "credentials.json"
    if not path.exists():
        root.mkdir(parents=True, exist_ok=True)
        _keep(path, secret)
    return boot.bucket_options | {CREDENTIALS_FILE: str(path)}


def with_own_secrets(task: Task, boot: Boot, bucket: Bucket) -> Task:
    """The task's are sealed under the job's key. Raises BucketError until ours have come."""
    if not (boot.is_untrusted and task.sealed_secrets):
        return task
    renewal = _newest(boot, bucket)
    if renewal is None or renewal.sealed_secrets is None:
        raise BucketError("the controller has not sent the job's secrets yet")
    return replace(task, sealed_secrets=renewal.sealed_secrets)


class Renewer:
    def __init__(
        self, boot: Boot, key: str, bucket: Bucket, path: Path, watch: Watch, reporter: Reporter
    ) -> None:
        self._boot = boot
        self._key = key
        self._bucket = bucket
        self._path = path
        self._watch = watch
        self._reporter = reporter
        self._taken = Renewal()

    def start(self) -> None:
        threading.Thread(target=self._keep_renewing, name="renewals", daemon=True).start()

    def _keep_renewing(self) -> None:
        while True:
            try:
                self._take_newest()
            except (BucketError, InvalidToken, OSError, ValueError) as error:
                log.warning("cannot renew the bucket's credentials: %r", error)
            self._warn_of_lapse()
            time.sleep(min(self._watch.task.heartbeat_s, LAPSE_NOTICE_S / 10))

    def _take_newest(self) -> None:
        renewal = _newest(self._boot, self._bucket)
        if renewal and renewal.sealed_credentials and renewal != self._taken:
            _keep(self._path, unseal(renewal.sealed_credentials, self._key))
            self._taken = renewal

    def _warn_of_lapse(self) -> None:
        """A renewal is read with the credentials before it, so a lapse is for good."""
        expires_at, now = self._taken.expires_at, time.time()
        if expires_at and expires_at - now < LAPSE_NOTICE_S and not self._watch.eviction_deadline:
            self._reporter.note(
                "credentials_lapsing",
                "the controller has not renewed this machine's bucket credentials, "
                "so it saves and leaves while it still can",
            )
            deadline = expires_at - CLOCK_MARGIN_S
            self._watch.hear_notice(Notice(kind="eviction", seen_at=now, deadline=deadline))


def _newest(boot: Boot, bucket: Bucket) -> Renewal | None:
    data = bucket.get(renewal_key(boot.job, boot.instance), protocol.MAX_RECORD_BYTES)
    return None if data is None else protocol.decode(data, Renewal)


def _keep(path: Path, credentials: dict[str, str]) -> None:
    draft = path.with_suffix(".new")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        json.dump(credentials, file)
    draft.replace(path)
