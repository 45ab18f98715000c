"""A service's account of the time for which it has had too few replicas ready.

`availability: 99%` allows 36 seconds of that in every hour. Time spent short is a debt, and the
allowance pays it off. The higher the debt, the more the service will pay to avoid adding to it.
"""

import math

from msgspec import Struct

DAY_S = 86400
PLANNED_SHARE = 0.75  # of the allowance. The rest is a margin, since spares follow the trouble
# In days of allowance: neither a calm month nor one long outage is remembered for ever.
MOST_SAVED_DAYS, MOST_OWED_DAYS = 1, 3
STEEPNESS = 3  # the price of downtime grows e to this power with each day's allowance owed
MAX_EXPONENT = 30


class Downtime(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Stored. It changes only when the service falls short, recovers or changes size."""

    reached: int = 0  # replicas; starting up and scaling up are not downtime
    is_short: bool = False
    since: float = 0
    owed_s: float = 0  # at `since`; below zero where it has saved


def owed_s(account: Downtime, availability: float, now: float) -> float:
    allowed, passed_s = 1 - availability, max(now - account.since, 0) if account.reached else 0
    owed = account.owed_s + passed_s * (account.is_short - PLANNED_SHARE * allowed)
    return min(max(owed, -MOST_SAVED_DAYS * DAY_S * allowed), MOST_OWED_DAYS * DAY_S * allowed)


def note(account: Downtime, ready: int, wanted: int, availability: float, now: float) -> Downtime:
    reached = min(max(account.reached, ready), wanted)
    if (reached, ready < reached) == (account.reached, account.is_short):
        return account
    owed = owed_s(account, availability, now)
    return Downtime(reached=reached, is_short=ready < reached, since=now, owed_s=owed)


def weight_s(owed: float, outage_s: float, availability: float) -> float:
    """What one more outage of this length is worth avoiding, in seconds of a spot replica.

    With a day's allowance owed, a spare is worth its price if it avoids downtime at the rate that
    is allowed. The outage itself counts as owed, so a target that one outage would break buys
    its spares before the first.
    """
    allowed = max(1 - availability, 1e-9)
    days = (owed + outage_s) / (allowed * DAY_S)
    return outage_s / allowed * math.exp(min(STEEPNESS * (days - 1), MAX_EXPONENT))
