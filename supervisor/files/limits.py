"""The configuration's `limits`: how much may run at once."""

from pydantic import Field

from supervisor.files.fields import Section
from supervisor.files.job_sections import Dollars


class Limit(Section):
    machines: int | None = Field(default=None, ge=0, le=10**9)
    gpus: int | None = Field(default=None, ge=0, le=10**9)
    hourly_cost: Dollars | None = None


class Limits(Section):
    total: Limit = Limit()
    each_user: Limit = Limit()
