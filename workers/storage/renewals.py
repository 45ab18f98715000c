"""What the controller keeps in the bucket for a machine on an untrusted host.

Such a machine never has its job's key, only `sealing.machine_key`. What is sealed for one machine
does not open on the next, so a host that has been left cannot follow the job.
"""

from workers.storage.protocol import Record, job_prefix


def renewal_key(job: str, instance: str) -> str:
    return f"{job_prefix(job)}renewals/{instance}.json"


class Renewal(Record, frozen=True, kw_only=True):
    sealed_credentials: str | None = None  # None where the operator has given lasting ones
    expires_at: float | None = None
    sealed_secrets: str | None = None  # in place of the task's, if the operator allows them
