"""Short-lived S3 credentials that reach one machine's share of the bucket."""

import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from obstore.exceptions import PermissionDeniedError

from providers.base import Misconfigured, Throttled
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.fleet.session_policy import session_policy
from supervisor.daemon.state.records import TRIAL_PREFIX
from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError
from workers.storage.logs import logs_prefix

TIMEOUT_S = 10
_PASSING = ("Throttling", "ThrottlingException", "RequestLimitExceeded")


class Session(NamedTuple):
    credentials: dict[str, str]  # as options of a Bucket
    expires_at: float


class Sessions:
    """Raises Misconfigured, or Throttled for what may pass."""

    def __init__(self, access: BucketAccess) -> None:
        self._access = access
        self._settings = access.untrusted_hosts
        self._is_proven = False
        self._lock = threading.Lock()

    def policy(self, task: protocol.Task, instance: str) -> str:
        partition = (self._settings.role_arn or "arn:aws").split(":")[1]
        return session_policy(
            self._access.url,
            task,
            instance,
            partition if partition.startswith("aws") else "aws",
            kms="sse_kms_key_id" in self._access.options,
        )

    def open(self, task: protocol.Task, instance: str) -> Session:
        self.prove()
        return self._assume(task, instance)

    def prove(self) -> None:
        """Once, before any leaves this host: some stores take a policy and then ignore it."""
        with self._lock:
            if not self._is_proven:
                self._try_a_session()
                self._is_proven = True

    def _try_a_session(self) -> None:
        own, other = (f"{TRIAL_PREFIX}{uuid.uuid4().hex[:8]}" for _ in range(2))
        session = self._assume(protocol.Task(job=own, run=""), f"{own}-1")
        ours, theirs = f"{logs_prefix(own)}probe", f"{logs_prefix(other)}probe"
        try:
            bucket = Bucket(self._access.url, self._access.public_options | session.credentials)
            bucket.get(protocol.control_key(own), 1)  # must be missing, and not forbidden
            bucket.put(ours, b"")
            bucket.list(protocol.job_prefix(own))
            bucket.delete([ours])
            trespasses = (lambda: bucket.get(theirs, 1), lambda: bucket.put(theirs, b""))
            if all(map(_is_refused, trespasses)):
                return
        except BucketError as error:
            if isinstance(error.__cause__, PermissionDeniedError):
                raise Misconfigured(
                    f"untrusted_hosts.role_arn allows too little: {error}"
                ) from error
            raise Throttled(f"cannot try a machine's credentials: {error}") from error
        with suppress(BucketError):
            bucket.delete([theirs])
        raise Misconfigured(
            "this store ignores a session's policy, so one machine's credentials would reach "
            "every job; use a store that enforces it, such as S3 or MinIO"
        )

    def _assume(self, task: protocol.Task, instance: str) -> Session:
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

        try:
            granted = self._sts.assume_role(
                RoleArn=self._settings.role_arn,
                RoleSessionName=instance,
                Policy=self.policy(task, instance),
                DurationSeconds=int(self._settings.credential_life.total_seconds()),
            )["Credentials"]
        except ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            if status >= 500 or error.response.get("Error", {}).get("Code") in _PASSING:
                raise Throttled(f"cannot get bucket credentials: {error}") from error
            raise Misconfigured(f"cannot assume untrusted_hosts.role_arn: {error}") from error
        except NoCredentialsError as error:
            raise Misconfigured(f"cannot assume untrusted_hosts.role_arn: {error}") from error
        except BotoCoreError as error:
            raise Throttled(f"cannot get bucket credentials: {error}") from error
        credentials = {
            "access_key_id": granted["AccessKeyId"],
            "secret_access_key": granted["SecretAccessKey"],
            "session_token": granted["SessionToken"],
        }
        return Session(credentials, granted["Expiration"].timestamp())

    @cached_property
    def _sts(self) -> Any:
        import boto3
        from botocore.config import Config

        options = self._access.options
        limits = Config(
            connect_timeout=TIMEOUT_S, read_timeout=TIMEOUT_S, retries={"max_attempts": 1}
        )
        return boto3.Session().client(
            "sts",
            region_name=options.get("region", "us-east-1"),
            endpoint_url=self._settings.sts_endpoint or options.get("endpoint"),
            aws_access_key_id=options.get("access_key_id"),
            aws_secret_access_key=options.get("secret_access_key"),
            aws_session_token=options.get("session_token"),
            config=limits,
        )


def _is_refused(call: Callable[[], object]) -> bool:
    try:
        call()
    except BucketError as error:
        if isinstance(error.__cause__, PermissionDeniedError):
            return True
        raise
    return False
