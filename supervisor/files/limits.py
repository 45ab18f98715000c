"""The configuration's `limits`: how much may run at once."""

import math

from pydantic import Field

from supervisor.core import limits
from supervisor.files.fields import Section
from supervisor.files.job_sections import Dollars


class Limit(Section):
    machines: int | None = Field(default=None, ge=0, le=10**9)
    gpus: int | None = Field(default=None, ge=0, le=10**9)
    hourly_cost: Dollars | None = None

    def as_room(self) -> limits.Room:
        return limits.Room(**{key: math.inf if most is None else most for key, most in self})


class Limits(Section):
    total: Limit = Limit()
    each_user: Limit = Limit()

    def for_core(self) -> limits.Limits:
        return limits.Limits(total=self.total.as_room(), each_user=self.each_user.as_room())
