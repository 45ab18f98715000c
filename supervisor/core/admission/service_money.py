"""A service's budget, dealt so that all its replicas can run for equally long.

As in any group, the allowances never add up to more than the budget, and each member keeps to its
own. Half of what is left is kept back for replacements, until it would last under an hour.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from supervisor.core.admission.allowances import BILLING_ERROR
from supervisor.core.admission.members import Member
from supervisor.core.machines import billing

LAST_STRETCH_S = 3600


class Deal(NamedTuple):
    allowances: dict[str, float]  # the new ones. A member that gets none yet must not start
    spent: float
    lasts_s: float  # what is left, at these prices


def deal(
    budget: float,
    members: Sequence[Member],
    prices: Mapping[str, float],
    entering: Sequence[str],
    now: float,
) -> Deal:
    """`prices` are by the hour, for each member that has a replica or is `entering` with one."""
    spent = dict.fromkeys(entering, 0.0)
    spent |= {m.id: billing.spent(m.job, now) if m.job else 0 for m in members}
    unspent = {m.id: max(_allowance(m) - spent[m.id], 0) for m in members}
    left = budget - sum(spent.values())
    # The bills of machines that are gone may have been counted a little short.
    left -= BILLING_ERROR * min(sum(m.job.billed for m in members if m.job), budget)
    hourly = sum(prices.values())
    hours = max(left, 0) / hourly if hourly else math.inf
    # A machine that costs nothing needs only some allowance above what its member has spent.
    dealt = 1 if hours * 3600 <= LAST_STRETCH_S else 0.5
    due = {
        id: dealt * hours * price if price else max(left, 0) / 1000 for id, price in prices.items()
    }
    free = left - sum(unspent.values())

    allowances, is_short = {}, False
    for id in entering:
        if free >= due[id] / 2 and (free > 0 or not any(unspent.values())):
            allowances[id] = spent[id] + min(due[id], free)
            free -= min(due[id], free)
        else:
            is_short = True
    for id in (m.id for m in members if m.id in prices and m.grant and m.is_told):
        more = min(due[id] - unspent[id], free)
        if is_short and unspent[id] > 1.05 * due[id]:
            allowances[id] = spent[id] + due[id]  # it is free once the member has been told
        elif unspent[id] < due[id] / 2 and more > due[id] / 10:
            allowances[id] = spent[id] + unspent[id] + more
            free -= more
    return Deal(allowances, sum(spent.values()), hours * 3600)


def _allowance(member: Member) -> float:
    """The most that it may yet come to have spent, by its record or a grant on its way."""
    job, grant = member.job, member.grant
    own = job.spec.budget if job and (job.instances or job.admitted) else 0
    granted = grant.budget if grant and not member.is_told else 0
    return max(own or 0, granted or 0)
