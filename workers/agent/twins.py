"""A cloud with no launch tokens may start two machines for one request. Only one may stay."""

import secrets
from pathlib import Path

import tenacity

from workers.storage import protocol
from workers.storage.bucket import Bucket, BucketError

CLAIM_LIMIT_S = 120  # after which the agent crashes, and in the end its machine is removed


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(BucketError),
    wait=tenacity.wait_random_exponential(0.2, 10),
    stop=tenacity.stop_after_delay(CLAIM_LIMIT_S),
    reraise=True,
)
def is_first(bucket: Bucket, instance: str, root: Path) -> bool:
    """The mark is on disk first, so a lost reply or a restart finds the claim to be its own."""
    path, key = root / "mark", protocol.claim_key(instance)
    if not path.exists():
        root.mkdir(parents=True, exist_ok=True)
        path.write_text(secrets.token_hex())
    mark = path.read_bytes()
    return bucket.create(key, mark) or bucket.get(key, protocol.MAX_REPORT_BYTES) == mark
