"""How many replicas the load needs. More are wanted at once, and fewer only after a wait."""

import math

from msgspec.structs import replace

from supervisor.core.admission.service_state import Service, Terms


def follow_load(
    service: Service, terms: Terms, in_flight: float | None, patience_s: float, now: float
) -> Service:
    """With `in_flight` unknown, as when no replica is ready, the number stays."""

    def bounded(count: int) -> int:
        return min(max(count, terms.least), terms.most)

    wanted = needed = bounded(service.wanted)
    if in_flight is not None and terms.in_flight:
        needed = bounded(math.ceil(round(in_flight / terms.in_flight, 2)))
    if needed >= wanted:
        return replace(service, wanted=needed, surplus_since=None, surplus_peak=0)
    since = now if service.surplus_since is None else min(service.surplus_since, now)
    peak = min(max(service.surplus_peak, needed), wanted)
    if now < since + patience_s:
        return replace(service, wanted=wanted, surplus_since=since, surplus_peak=peak)
    # Down to the most that the wait has seen. If the load is below that, the next wait begins.
    if needed < peak:
        return replace(service, wanted=peak, surplus_since=now, surplus_peak=needed)
    return replace(service, wanted=peak, surplus_since=None, surplus_peak=0)
