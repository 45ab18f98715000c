"""The contract between the pager and whatever it pages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from supervisor.alerts.notices import Notice
from supervisor.alerts.wording import Message
from supervisor.core.conditions import Severity


class DeliveryError(Exception):
    """Try again later. The text is stored and shown, so it holds no secret and no URL."""

    def __init__(self, message: str, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class DeliveryRejected(DeliveryError):
    """The target will never take this message; go on to the next."""


class Target(ABC):
    spacing_s: float = 0  # the least time between two messages
    repeat_s: float | None = None  # for a target that forgets what it is not told again
    takes_acknowledgements = False
    takes_notices = False  # never true of one that may wake somebody

    def __init__(self, name: str, severities: Sequence[Severity] = ("critical", "warning")) -> None:
        self.name = name
        self.severities = severities

    @abstractmethod
    def send(self, message: Message) -> None:
        """One try, bounded in time. Raises DeliveryError unless the target took the message."""

    def notify(self, notice: Notice, deployment: str, now: float) -> None:
        """As `send`, for a target that `takes_notices`."""
        raise DeliveryRejected("this target takes only alerts")

    def check(self) -> str:
        """Say what could be verified without paging anybody, or raise DeliveryError."""
        return "not checked"
