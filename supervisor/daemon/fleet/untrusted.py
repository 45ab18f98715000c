"""What a machine is given when its host's owner can read it, and when a job may not go there."""

from providers.base import Misconfigured, Provider
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.fleet.sessions import Sessions
from workers.storage import protocol, sealing
from workers.storage.bucket import Bucket
from workers.storage.renewals import Renewal

_BECAUSE = "its hosts can read their machines"


class UntrustedHosts:
    def __init__(self, access: BucketAccess) -> None:
        self._access = access
        self._settings = access.untrusted_hosts
        index = self._settings.package_index
        self.package_index = index.get_secret_value() if index else None
        self.sessions = Sessions(access)

    def is_scoped(self, provider: Provider) -> bool:
        """Whether its machines get sessions, and no way into the bucket that lasts."""
        return provider.traits.is_untrusted and self._access.why_unreachable(provider) is not None

    def objection(self, provider: Provider, has_secrets: bool) -> str | None:
        """Why the job may not use this untrusted provider, and then what to do."""
        if reason := self._bucket_objection(provider):
            return reason
        if self._access.has_package_index and not self.package_index:
            return (
                f"{_BECAUSE}, and package_index may hold a password; "
                "name an index that they may see in untrusted_hosts.package_index"
            )
        if has_secrets and not self._settings.allow_secrets:
            return (
                f"{_BECAUSE}, and the job has secrets; "
                "remove them, or have an admin set untrusted_hosts.allow_secrets"
            )
        return None

    def _bucket_objection(self, provider: Provider) -> str | None:
        settings, name = self._settings, provider.name
        if not self.is_scoped(provider):
            if settings.allow_broad_access:
                return None
            return (
                f"{_BECAUSE}, and would get into the whole bucket; remove any "
                f"worker_bucket_options.{name}, or set untrusted_hosts.allow_broad_access"
            )
        if self._access.cloud is None:
            return self._access.why_unreachable(provider)
        if self._access.cloud != "aws":
            return (
                f"{_BECAUSE}, and only an s3:// bucket's credentials can be limited to one job; "
                f"use one, or set worker_bucket_options.{name} "
                "and untrusted_hosts.allow_broad_access"
            )
        if settings.role_arn is None:
            return f"{_BECAUSE}, so they need short-lived credentials; set untrusted_hosts.role_arn"
        return None

    def renewal(
        self, provider: Provider, task: protocol.Task, instance: str, job_key: str
    ) -> Renewal:
        """Raises ProviderError."""
        key = sealing.machine_key(job_key, instance)
        secrets = None
        if task.sealed_secrets and self._settings.allow_secrets:
            secrets = sealing.seal(sealing.unseal(task.sealed_secrets, job_key), key)
        if not self.is_scoped(provider):
            return Renewal(sealed_secrets=secrets)
        session = self.sessions.open(task, instance)
        return Renewal(
            sealed_credentials=sealing.seal(session.credentials, key),
            expires_at=session.expires_at,
            sealed_secrets=secrets,
        )


def stored_task(bucket: Bucket, job: str, version: int) -> protocol.Task:
    key = protocol.task_key(job, version)
    if (data := bucket.get(key, protocol.MAX_RECORD_BYTES)) is None:
        raise Misconfigured(f"{key} is missing from the bucket; submit the job again")
    return protocol.decode(data, protocol.Task)
