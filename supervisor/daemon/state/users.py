"""The deployment's users, as every daemon knows them.

The roster has three kinds of copy, and each daemon merges them all and mends those that are behind:

- The bucket's outlasts the daemons. Jobs can write there, so it alone is not enough.
- Redis's carries a removal to the other daemons. It is looked at for every request.
- The state folder's remembers removals when Redis is emptied and a job has put back an old copy.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import structlog
from msgspec.structs import replace
from redis import Redis, RedisError
from redis.exceptions import LockError

from supervisor.core.state import ADMIN
from supervisor.daemon.errors import NotFound, RequestError, WrongState
from supervisor.daemon.state import roster
from supervisor.daemon.state.mirror import Rebuilding
from supervisor.daemon.state.roster import Forged, Roster, Signer, User
from workers.storage.bucket import Bucket, BucketError, TooLarge
from workers.storage.protocol import BadRecord

TOKEN_PREFIX = "spot_"
SYNC_EVERY_S = 1
CHECK_BUCKET_EVERY_S = 30
ADD_WAIT_S = 10

log = structlog.get_logger()


class StoredUsers:
    """For a gateway with no daemon, which has only the bucket's copy and its own memory."""

    def __init__(self, secrets_key: str, deployment: str) -> None:
        self._signer = Signer(secrets_key, deployment)
        self._roster: Roster = {}
        self._seen: bytes | None = None

    def read(self, bucket: Bucket) -> Roster:
        """Raises BucketError and BadRecord."""
        key = _bucket_key(self._signer)
        if (signed := bucket.get(key, roster.MAX_ROSTER_BYTES)) and signed != self._seen:
            try:
                self._roster = roster.merged(self._roster, self._signer.verify(signed))
            except Forged:
                raise BadRecord(f"{key} has been tampered with") from None
            self._seen = signed
        return self._roster


class Users:
    """Its methods raise RedisError and Rebuilding, rather than go by what may be out of date."""

    def __init__(
        self,
        *,
        bucket: Bucket,
        redis: Redis,
        redis_prefix: str,
        epoch: Callable[[], str | None],
        home: Path,
        secrets_key: str,
        deployment: str,
    ) -> None:
        self._signer = signer = Signer(secrets_key, deployment)
        self._bucket, self._bucket_key = bucket, _bucket_key(signer)
        self._redis: Any = redis
        self._redis_key = f"{redis_prefix}users:{signer.key_id}"
        self._file = home / f"users-{signer.key_id}"
        self._epoch = epoch

        self._lock = threading.Lock()  # guards the roster and its file
        self._roster: Roster = {}
        self._signed = signer.sign({})
        self._in_file = self._in_bucket = self._signed
        self._read_in: str | None = None  # the epoch in which the bucket was last read
        self._check_bucket_at = 0.0
        with suppress(OSError, BadRecord):
            self._in_file = self._file.read_bytes()
            self._take_in(self._in_file, str(self._file))

    def last_known(self, token: str) -> User | None:
        """Asks nobody, so only a removal that it shows is certain."""
        return self._roster.get(roster.token_sha256(token))

    def holder(self, token: str) -> User | None:
        """As of now, even if another daemon has just added or removed them."""
        self._catch_up()
        return self.last_known(token)

    def everyone(self) -> Roster:
        """For the gateway, which goes on through an outage with what was last known."""
        try:
            self._catch_up()
        except (RedisError, Rebuilding, BucketError):
            if self._read_in is None and not self._roster:
                raise
        return self._roster

    def current(self, service: str | None = None) -> list[User]:
        """The users, or the holders of that service's own tokens."""
        self._catch_up()
        present = (user for user in self._roster.values() if user.removed_at is None)
        return sorted((user for user in present if user.service == service), key=lambda u: u.name)

    def named(self, name: str) -> list[User]:
        """All who have had this name, oldest first."""
        self._catch_up()
        found = (user for user in self._roster.values() if user.name == name)
        return sorted(found, key=lambda user: user.created_at)

    def add(self, name: str, admin: bool, by: str, service: str | None = None) -> tuple[User, str]:
        """Returns the token too, which is kept nowhere."""
        if name == ADMIN:
            raise RequestError(f"{ADMIN!r} is the daemon's own token and socket; pick another name")
        token = TOKEN_PREFIX + secrets.token_urlsafe(32)
        user = User(
            name=name,
            admin=admin,
            token_sha256=roster.token_sha256(token),
            created_at=time.time(),
            created_by=by,
            service=service,
        )
        with self._turn_to_add():
            if any(earlier.removed_at is None for earlier in self.named(name)):
                if service:
                    raise WrongState(f"the token {name} exists; for a new one, remove it first")
                raise WrongState(f"{name} is already a user; for a new token, remove them first")
            # Any owner can add these, and must not use up the room for users.
            scoped = sum(each.service is not None for each in self._roster.values())
            if service and scoped >= roster.MAX_TOKENS // 2:
                raise WrongState(f"a deployment can give out {scoped:,} tokens for services in all")
            if len(self._roster) >= roster.MAX_TOKENS:
                raise WrongState(f"a deployment can give out {roster.MAX_TOKENS:,} tokens in all")
            self._announce([user])
        self._store_if_possible()
        log.info("user added", user=name, admin=admin, by=by)
        return user, token

    def remove(self, name: str, by: str) -> User:
        """Removing twice is no error, so a request whose reply was lost can be sent again."""
        if name == ADMIN:
            raise RequestError(f"{ADMIN!r} cannot be removed; change `token` in the configuration")
        if not (held := self.named(name)):
            raise NotFound(f"no user is named {name!r}; `supervisorctl users` lists them")
        removed = [replace(user, removed_at=user.removed_at or time.time()) for user in held]
        self._announce(removed)
        self._store_if_possible()
        log.info("user removed", user=name, by=by)
        return removed[-1]

    def is_stored(self) -> bool:
        """Whether the bucket has had every change."""
        return self._signed == self._in_bucket

    def tick(self) -> None:
        """Every daemon does this, so that each state folder hears of a removal within a second."""
        self._catch_up()
        if self._signed != self._in_bucket or time.monotonic() >= self._check_bucket_at:
            self._merge_with_bucket()

    def _catch_up(self) -> None:
        if (epoch := self._epoch()) is None:
            raise Rebuilding
        if epoch != self._read_in:  # Redis may have lost a removal
            self._merge_with_bucket()
            self._read_in = epoch
        self._merge_with_redis()

    def _merge_with_redis(self) -> None:
        """It holds rosters by signature. A writer deletes only those that its own includes."""
        held = set(self._redis.hkeys(self._redis_key))
        if held == ({_signature(self._signed)} if self._roster else set()):
            return
        copies = self._redis.hgetall(self._redis_key)
        for copy in copies.values():
            self._take_in(copy, "Redis")
        signed = self._signed
        if copies != {_signature(signed): signed}:
            change = self._redis.pipeline()
            if copies:
                change.hdel(self._redis_key, *copies)
            if self._roster:
                change.hset(self._redis_key, _signature(signed), signed)
            change.execute()

    def _announce(self, changed: list[User]) -> None:
        signed = self._signer.sign(roster.merged(self._roster, changed))
        self._redis.hset(self._redis_key, _signature(signed), signed)
        self._take_in(signed, "memory")

    def _store_if_possible(self) -> None:
        """Neither an outage nor a job that meddles with the bucket may hold up a removal."""
        try:
            self._merge_with_bucket()
        except BucketError as error:
            log.warning("the users will be stored when the bucket answers", error=str(error))

    def _merge_with_bucket(self) -> None:
        try:
            stored = self._bucket.get(self._bucket_key, roster.MAX_ROSTER_BYTES)
        except TooLarge:
            stored = b""
        if stored is not None:
            self._take_in(stored, f"{self._bucket.url}/{self._bucket_key}")
        signed = self._signed
        try:
            if self._roster and stored != signed:
                self._bucket.put(self._bucket_key, signed)
        except BucketError as error:
            # A full disk must not lock out the users who could free it.
            if time.monotonic() >= self._check_bucket_at:
                log.warning("cannot store the users in the bucket", error=str(error))
        else:
            self._in_bucket = signed
        if time.monotonic() >= self._check_bucket_at:
            self._check_bucket_at = time.monotonic() + CHECK_BUCKET_EVERY_S

    def _take_in(self, signed: bytes, place: str) -> None:
        try:
            users = self._signer.verify(signed)
        except Forged:
            log.error("ignoring a copy of the users that has been tampered with", place=place)
            return
        with self._lock:
            if (merged := roster.merged(self._roster, users)) is not self._roster:
                self._signed, self._roster = self._signer.sign(merged), merged
            if self._in_file != self._signed:
                self._write_file()

    def _write_file(self) -> None:
        draft = self._file.with_suffix(".draft")
        try:
            with draft.open("wb") as file:
                file.write(self._signed)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._file)
            self._in_file = self._signed
        except OSError as error:
            log.warning("cannot keep the users in the state folder", error=str(error))

    @contextmanager
    def _turn_to_add(self) -> Iterator[None]:
        """Or two daemons could each give out a token for one name."""
        turn = self._redis.lock(f"{self._redis_key}:adding", ADD_WAIT_S)
        if not turn.acquire(blocking_timeout=ADD_WAIT_S):
            raise WrongState("another user is being added; try again")
        try:
            yield
        finally:
            with suppress(LockError):  # it ran out
                turn.release()


def _bucket_key(signer: Signer) -> str:
    return f"users/{signer.key_id}"


def _signature(signed: bytes) -> bytes:
    return signed.partition(b"\n")[0]
