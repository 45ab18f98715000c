"""The JSON of the requests that submit or change a job."""

from posixpath import basename
from typing import Annotated, Self

from msgspec import UNSET
from pydantic import AfterValidator, BaseModel, Field, model_validator

from supervisor.api.schemas import JobView, Request, Sha256, ShortText
from supervisor.core.observations import Amend
from supervisor.daemon.operations.job_parts import Uploads, moment_of
from supervisor.daemon.operations.submission import OtherJob
from supervisor.daemon.operations.versions import NewFile
from supervisor.files.fields import Duration, OrNever, PositiveDuration, shaped, text
from supervisor.files.job import MAX_TEXT_BYTES, EnvValue, JobFile, check_source
from supervisor.files.job_sections import Deadline, Dollars, EnvName, Priority
from workers.storage.protocol import Mount

BucketUrl = Annotated[
    str, text(4096), shaped(r"\w+://.+", "a bucket's address"), AfterValidator(check_source)
]
FileName = Annotated[str, text(255), shaped(r"(?!\.\.?$)[^/]+", "a name without '/'")]
_POLICY = {"deadline", "work", "budget", "on_demand_after", "priority"}


class PlanRequest(Request):
    job: JobFile


class _WithFile(Request):
    secrets: dict[ShortText, Annotated[str, text(MAX_TEXT_BYTES)]] = Field({}, repr=False)
    workdir_archive: Sha256 | None = None
    mount_archives: dict[str, Sha256] = Field({})  # by the path on the machine
    key: ShortText | None = None  # a request that repeats it is not carried out again

    @property
    def uploads(self) -> Uploads:
        return Uploads(self.workdir_archive, self.mount_archives)


class StartFrom(Request):
    """Another job's checkpoint, a bucket's file or folder, or an uploaded one."""

    job: ShortText | None = None
    at: ShortText | None = None
    url: BucketUrl | None = None
    archive: Sha256 | None = None
    name: FileName = "checkpoint"  # of what the archive holds

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if sum(source is not None for source in (self.job, self.url, self.archive)) != 1:
            raise ValueError("needs exactly one of job, url and archive")
        if self.at and not self.job:
            raise ValueError("`at` picks among a job's checkpoints; leave it out for a path or URL")
        return self

    def source(self) -> OtherJob | Mount:
        if self.job:
            return OtherJob(self.job, self.at)
        name = basename(self.url.rstrip("/")).strip(".") if self.url else ""
        return Mount(path=name or self.name, url=self.url, archive=self.archive)


class SubmitRequest(_WithFile):
    job: JobFile
    start_from: StartFrom | None = None


class _Change(_WithFile):
    job: JobFile | None = None

    @property
    def new_file(self) -> NewFile | None:
        return NewFile(self.job, self.secrets, self.uploads) if self.job else None


class ResumeRequest(_Change):
    budget: float | None = Field(None, gt=0, le=1e9)
    envs: dict[EnvName, EnvValue] = Field({}, max_length=1000)
    at: ShortText | None = None  # a checkpoint's id or name

    @model_validator(mode="after")
    def _put_envs_in_the_file(self) -> Self:
        if self.job and self.envs:
            typed = self.job.model_dump(mode="json")
            self.job = JobFile.model_validate(typed | {"envs": self.job.envs | self.envs})
        return self


class UpdateRequest(_Change):
    """A new job file, or changes to the policy, written as in one."""

    deadline: Deadline | None = None
    work: PositiveDuration | None = None
    budget: Dollars | None = None
    on_demand_after: Annotated[Duration | None, OrNever] = None
    priority: Priority | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_means_unchanged(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if (self.job is None) == self.model_fields_set.isdisjoint(_POLICY):
            raise ValueError(f"give either a job file, or some of {', '.join(sorted(_POLICY))}")
        return self

    def amendment(self, now: float) -> Amend:
        wait = self.on_demand_after
        wait_s = None if wait is None else wait.total_seconds()
        return Amend(
            deadline_at=UNSET if self.deadline is None else moment_of(self.deadline, now),
            work_s=UNSET if self.work is None else self.work.total_seconds(),
            budget=UNSET if self.budget is None else self.budget,
            on_demand_after_s=wait_s if "on_demand_after" in self.model_fields_set else UNSET,
            priority=UNSET if self.priority is None else self.priority,
        )


class EvictRequest(Request):
    notice_s: float | None = Field(None, ge=0, le=86400)  # default: the pool's own
    node: int = Field(0, ge=0, le=100_000)


class Submitted(BaseModel):
    id: str  # of the group, for a sweep or an array
    job_count: int
    warnings: list[str]
    repeated: bool = False  # an earlier submit had the same key, and nothing new was recorded


class Changed(JobView):
    warnings: list[str]
