"""How a call fails, sorted by what the caller can do next."""

from supervisor.client._job_records import Job


class SupervisorError(Exception):
    """The base of the client's errors. The text names the cause and the next step."""

    def __str__(self) -> str:
        # Further arguments are kept in `args` so that an error survives pickling.
        return str(self.args[0])


class InvalidInput(SupervisorError):
    """A job file, an argument or a variable is wrong. Nothing was changed."""


class Unreachable(SupervisorError):
    """No daemon could be reached, so nothing was sent."""


class NoReply(SupervisorError):
    """The reply did not arrive whole. The request may or may not have been carried out."""


class OutcomeUnknown(NoReply):
    """A submit, resume or update got no answer, however often it was tried.

    Calling again with `key` is safe: the daemon acts on a key once.
    """

    def __init__(self, message: str, key: str) -> None:
        super().__init__(message, key)
        self.key = key


class ApiError(SupervisorError):
    """The daemon, or a proxy before it, answered with the HTTP error `status`."""

    def __init__(self, message: str, status: int, retry_after_s: float | None = None) -> None:
        super().__init__(message, status, retry_after_s)
        self.status = status
        self.retry_after_s = retry_after_s


class Denied(ApiError):
    """The token is missing, wrong or revoked (401), or its user may not do this (403)."""


class NotFound(ApiError):
    """There is no such job, checkpoint, output, user or alert."""


class Conflict(ApiError):
    """The job's state does not allow this now, or several jobs have that name."""


class WaitTimeout(SupervisorError):
    """The job had not ended in time, and goes on. `job` is its last status."""

    def __init__(self, message: str, job: Job) -> None:
        super().__init__(message, job)
        self.job = job


class PullFailed(SupervisorError):
    """The download was damaged, or could not be put in the folder."""
