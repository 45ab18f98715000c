"""Which messages one target gets next, and when."""

from collections.abc import Collection, Container
from random import Random

from supervisor.alerts.records import Alert, Stage
from supervisor.alerts.target import Target

FIRST_RETRY_S = 1
MAX_RETRY_S = 60
MAX_RETRY_AFTER_S = 3600
REPEAT_RESOLVED_FOR_S = 300


class Outbox:
    """Backs off as a whole, so a dead target costs one try at a time however much is waiting."""

    def __init__(self, target: Target, deployment: str) -> None:
        self.target = target
        self.resting_until = 0.0
        self._failures = 0
        self._told_at: dict[str, float] = {}
        self._jitter = Random(f"{deployment}/{target.name}")  # seeded, so simulations replay

    def due(
        self, alerts: Collection[Alert], held: Container[str], now: float
    ) -> list[tuple[Alert, Stage]]:
        """At most one message a key: targets know an incident by its key, so order matters."""
        name = self.target.name
        # An open alert has the last word, even if an older one was handed over after it opened.
        alerts = sorted(alerts, key=lambda alert: alert.resolved_at is None)
        owed: dict[str, tuple[Alert, Stage]] = {}
        for alert in alerts:
            if alert.key not in owed and (stage := self.owed(alert)):
                owed[alert.key] = (alert, stage)
        # Fewest tries first, so a message that the target chokes on holds up no other.
        ready = sorted(
            (item for item in owed.values() if item[0].id not in held),
            key=lambda item: (
                item[0].deliveries[name].tries,
                item[0].severity != "critical",
                item[1] != "firing",
            ),
        )
        return ready + [(a, a.status) for a in self._repeats(alerts, now) if a.key not in owed]

    def owed(self, alert: Alert) -> Stage | None:
        if status := alert.owes(self.target.name):
            return status
        delivery = alert.deliveries.get(self.target.name)
        untold = delivery and (delivery.firing, delivery.acknowledged) == ("sent", "pending")
        wanted = self.target.takes_acknowledgements and alert.resolved_at is None
        return "acknowledged" if alert.acknowledged and untold and wanted else None

    def answered(self, alert: Alert | None, now: float) -> None:
        self._failures = 0
        self.resting_until = now + self.target.spacing_s if self.target.spacing_s else 0
        if alert and self.target.repeat_s is not None:
            self._told_at[alert.id] = now

    def failed(self, retry_after_s: float, now: float) -> None:
        backoff_s = min(MAX_RETRY_S, FIRST_RETRY_S * 2 ** min(self._failures, 16))
        self._failures += 1
        self.resting_until = now + max(
            backoff_s * self._jitter.uniform(0.5, 1), min(retry_after_s, MAX_RETRY_AFTER_S)
        )

    def _repeats(self, alerts: Collection[Alert], now: float) -> list[Alert]:
        if (repeat_s := self.target.repeat_s) is None:
            return []
        newest = {alert.key: alert for alert in alerts if self.target.name in alert.deliveries}
        live = [
            alert
            for alert in newest.values()
            if alert.resolved_at is None or now - alert.resolved_at < REPEAT_RESOLVED_FOR_S
        ]
        told_at = {alert.id: self._told_at.get(alert.id, now - repeat_s) for alert in live}
        self._told_at = told_at
        return [alert for alert in live if told_at[alert.id] <= now - repeat_s]
