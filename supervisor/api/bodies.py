"""The JSON of the requests that submit or change a job."""

from typing import Annotated

from pydantic import BaseModel, Field

from supervisor.api.schemas import Request, Sha256, ShortText
from supervisor.files.fields import text
from supervisor.files.job import MAX_TEXT_BYTES, JobFile


class PlanRequest(Request):
    job: JobFile


class SubmitRequest(PlanRequest):
    secrets: dict[ShortText, Annotated[str, text(MAX_TEXT_BYTES)]] = Field({}, repr=False)
    workdir_archive: Sha256 | None = None
    mount_archives: dict[str, Sha256] = Field({})  # by the path on the machine


class ResumeRequest(Request):
    budget: float | None = Field(None, gt=0, le=1e9)


class EvictRequest(Request):
    notice_s: float | None = Field(None, ge=0, le=86400)  # default: the pool's own
    node: int = Field(0, ge=0, le=100_000)


class Submitted(BaseModel):
    id: str  # of the group, for a sweep or an array
    job_count: int
    warnings: list[str]
