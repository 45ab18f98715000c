"""A job's side of the line for a cloud's quota, whose size nobody here knows.

While a quota is refusing launches, a job that has not started asks only when its permit says that
it is first in line. The others need no word from anyone. `admission.quota_lines` is the other side.
"""

from collections.abc import Iterable

from supervisor.core.machines.pools import SCOPES, UNKNOWN, PoolOffer, scope_key
from supervisor.core.spec import Market
from supervisor.core.state import QuotaWait
from supervisor.core.step import Step

ANSWER_S = 30  # for a cloud to refuse
SURE_AFTER = 3  # refusals in a row, since a cloud may be slow to free the quota of a machine


def is_behind(step: Step, key: str) -> bool:
    job = step.job
    if not _has_line(step, key) or key in job.permit.quotas:
        return False
    return not (job.has_started or job.has_enough_machines)


def waits(step: Step, places: Iterable[tuple[PoolOffer, Market]]) -> dict[str, QuotaWait]:
    """The lines that a job stands in, if it wants machines in any of these pools."""
    job = step.job
    found: dict[str, QuotaWait] = {}
    for offer, market in places:
        for key in (scope_key(offer, market, scope) for scope in SCOPES):
            if _has_line(step, key):
                refusal = job.drought.refusals.get(scope_key(offer, market))
                wait = QuotaWait(
                    size=job.spec.min_nodes * max(offer.gpus, 1),
                    able=refusal is None or refusal.cause == "quota",
                    too_large=_is_too_large(step, key),
                )
                found[key] = min(wait, found.get(key, wait), key=lambda w: (not w.able, w.size))
    return found


def _is_too_large(step: Step, key: str) -> bool:
    job = step.job
    if key not in job.quota_waits:
        return False
    alone = key in job.permit.quotas and not job.permit.why and job.quota_waits[key].able
    refused = step.view.pool_stats.get(key, UNKNOWN).refusals_in_a_row >= SURE_AFTER
    return job.quota_waits[key].too_large or (alone and refused)


def _has_line(step: Step, key: str) -> bool:
    """Whoever is first keeps asking, so a quota with a line has refused someone lately."""
    if step.view.limits is None:
        return False
    if key in step.job.quota_waits:
        return True
    stats = step.view.pool_stats.get(key, UNKNOWN)
    if stats.refusal is None or stats.refusal.cause != "quota":
        return False
    return step.now - (stats.refused_at or 0) < 2 * step.view.timing.retry_max_s + ANSWER_S
