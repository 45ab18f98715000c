"""What one machine may do in S3, as the inline policy of its session."""

import json
import re
from collections import defaultdict
from typing import Any

from providers.base import Misconfigured
from workers.storage import protocol

MOST_CHARACTERS = 2048  # AssumeRole's limit
# Other machines run the task, the orders and the cache, so those are never among these.
WRITABLE = ("checkpoints/", "logs/", "metrics/")
_DIGITS_OF_AN_ARCHIVE = 32  # as good as all 64, in less room


class _Rights:
    def __init__(self, bucket_url: str) -> None:
        self._bucket, _, prefix = bucket_url.removeprefix("s3://").partition("/")
        self._root = f"{prefix}/" if prefix else ""
        self.read: list[str] = []
        self.write: list[str] = []
        self.listed: defaultdict[str, list[str]] = defaultdict(list)  # prefixes, by bucket

    def allow(self, start: str, *, write: bool = False, listing: bool = False) -> None:
        """The deployment's keys that begin so."""
        pattern = f"{_literal(self._root + start)}*"
        (self.write if write else self.read).append(f"{self._bucket}/{pattern}")
        if listing:
            self.allow_listing(start)

    def allow_key(self, key: str) -> None:
        self.write.append(f"{self._bucket}/{_literal(self._root + key)}")

    def allow_listing(self, start: str) -> None:
        """S3 admits that a key is missing only to a lister."""
        self.listed[self._bucket].append(f"{_literal(self._root + start)}*")

    def allow_source(self, mount: protocol.Mount) -> None:
        if mount.archive:
            self.allow_archive(mount.archive)
        elif mount.job:  # its outputs are stored among its checkpoints
            self.allow(f"{protocol.job_prefix(mount.job)}checkpoints/", listing=True)
        elif mount.url and mount.url.startswith("s3://"):
            self._allow_url(mount.url)

    def allow_archive(self, sha256: str) -> None:
        self.allow(protocol.ARCHIVES + sha256[:_DIGITS_OF_AN_ARCHIVE])

    def _allow_url(self, url: str) -> None:
        bucket, _, path = url.removeprefix("s3://").partition("/")
        key = path.strip("/")
        folder = f"{key}/" if key else ""
        if bucket == self._bucket and f"{self._root}jobs/".startswith(folder):
            raise Misconfigured(f"{url} holds every job's data; mount a folder of your own")
        patterns = [f"{_literal(folder)}*"]
        if key and not path.endswith("/"):
            patterns.append(_literal(key))
        self.read += [f"{_literal(bucket)}/{pattern}" for pattern in patterns]
        self.listed[bucket] += patterns


def session_policy(
    bucket_url: str, task: protocol.Task, instance: str, partition: str = "aws", kms: bool = False
) -> str:
    """Raises Misconfigured if what the task mounts cannot be granted."""
    rights, own = _Rights(bucket_url), protocol.job_prefix(task.job)
    rights.allow(own, listing=True)
    rights.allow("agents/")
    if task.workdir_archive:
        rights.allow_archive(task.workdir_archive)
    if task.cache and task.cache.owner != task.job:
        rights.allow(protocol.cache_prefix(task.cache.owner), listing=True)
    for mount in filter(None, (*task.mounts, task.start_from)):
        rights.allow_source(mount)
    for folder in (*WRITABLE, f"visits/{instance}/runs/"):
        rights.allow(own + folder, write=True)
    # No pattern where jobs share a folder: one name such as `a//b` fails every listing of it.
    rights.allow_key(protocol.heartbeat_key(instance))
    rights.allow_key(protocol.claim_key(instance))
    rights.allow_listing(f"{protocol.HEARTBEATS}{instance}.")  # the dot tells 1 from 10

    def statement(actions: object, resources: list[str], **more: Any) -> dict[str, Any]:
        arns = [f"arn:{partition}:s3:::{resource}" for resource in dict.fromkeys(resources)]
        return {"Effect": "Allow", "Action": actions, "Resource": arns, **more}

    writing = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
    statements = [statement("s3:GetObject", rights.read), statement(writing, rights.write)]
    for bucket, prefixes in rights.listed.items():
        within = {"StringLike": {"s3:prefix": list(dict.fromkeys(prefixes))}}
        statements.append(statement("s3:ListBucket", [_literal(bucket)], Condition=within))
    if kms:  # the role says which keys
        using = ["kms:Decrypt", "kms:GenerateDataKey"]
        statements.append({"Effect": "Allow", "Action": using, "Resource": "*"})
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements}, separators=(",", ":"))
    if len(policy) > MOST_CHARACTERS:
        raise Misconfigured(
            f"the policy for the job's bucket credentials takes {len(policy):,} characters, and "
            f"S3 allows {MOST_CHARACTERS:,}; put its file_mounts under fewer folders"
        )
    return policy


def _literal(text: str) -> str:
    """A user's `*` must not become a wildcard."""
    return re.sub(r"[*?$]", r"${\g<0>}", text)
