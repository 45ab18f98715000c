"""The `providers: gcp:` section of the configuration."""

from datetime import timedelta
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

from providers.durations import Duration
from providers.prices import Dollars, Price
from providers.tags import tag_rules

IMAGE_PATTERN = r"projects/([^/]+)/global/images/(family/)?([^/]+)$"
GPU_IMAGE = (
    "projects/deeplearning-platform-release/global/images/family/"
    "common-cu129-ubuntu-2404-nvidia-580"
)
SHORTEST_RUN, LONGEST_RUN = timedelta(minutes=10), timedelta(days=7)
SHORTEST_WAIT, LONGEST_WAIT = timedelta(seconds=90), timedelta(hours=2)
Labels = Annotated[
    dict[str, str],
    tag_rules(
        r"[a-z][a-z0-9_-]{0,62}",
        r"[a-z0-9_-]{0,63}",
        "keys and values have up to 63 of a-z, 0-9, '_' and '-', and a key starts with a letter",
    ),
]


class Prices(Price):
    """An instance type's prices. One that is left out is looked up."""

    flex: Dollars | None = Field(default=None, description="Dollars an hour with Flex-start.")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    project: str = Field(
        pattern=r"^[a-z][a-z0-9.:-]*$", description="The project's id, not its name or number."
    )
    regions: tuple[Annotated[str, Field(pattern=r"^[a-z]+-[a-z]+[0-9]+$")], ...] = Field(
        description="Regions to launch in, such as us-central1; not zones."
    )
    service_account: str = Field(
        pattern=r"^[\w.-]+@[\w.-]+$",
        description="Email of the machines' identity, for the bucket and to delete themselves.",
    )
    subnetwork: str = Field(
        default="default",
        pattern=r"^[a-z][a-z0-9-]*$",
        description="Name of the subnetwork to use; the same in every region.",
    )
    public_ip: bool = Field(
        default=True, description="Give machines a public address. Without one they need Cloud NAT."
    )
    image: str = Field(
        default=GPU_IMAGE,
        pattern=IMAGE_PATTERN,
        description="Boot image or image family, for jobs that set no image_id.",
    )
    disk_gb: int = Field(
        default=150, ge=10, description="Boot disk size, for jobs that set no disk_size."
    )
    local_ssd: bool = Field(
        default=True,
        description="Attach local SSDs to a G2 or A2 whose boot disk is too slow for its notice.",
    )
    labels: Labels = Field(default={}, description="For each machine and its disk.")
    prices: dict[str, Prices] = Field(
        default={}, description="Prices to use in place of the cloud's own, by instance type."
    )
    flex_wait: Duration = Field(
        default=LONGEST_WAIT,
        description="How long Google queues a Flex-start request. 0s means now or not at all.",
    )
    flex_max_run: Duration = Field(
        default=LONGEST_RUN, description="The longest run to ask for with Flex-start."
    )
    endpoint_url: str | None = Field(
        default=None,
        pattern=r"^https?://[^/]+/?$",
        description="Send API calls here instead of to Google. Plain HTTP carries no credentials.",
    )
    metadata_url: str = Field(
        default="http://metadata.google.internal",
        description="Where machines find their metadata server.",
    )

    @field_validator("regions")
    @classmethod
    def _once_each(cls, regions: tuple[str, ...]) -> tuple[str, ...]:
        if not regions:
            raise ValueError("name at least one region")
        return tuple(dict.fromkeys(regions))

    @field_validator("flex_wait")
    @classmethod
    def _wait_that_google_takes(cls, wait: timedelta) -> timedelta:
        if wait and not SHORTEST_WAIT <= wait <= LONGEST_WAIT:
            raise ValueError("should be 0s, or from 90s to 2h")
        return wait

    @field_validator("flex_max_run")
    @classmethod
    def _run_that_google_takes(cls, run: timedelta) -> timedelta:
        if not SHORTEST_RUN <= run <= LONGEST_RUN:
            raise ValueError("should be from 10m to 7d")
        return run

    @field_validator("endpoint_url", "metadata_url")
    @classmethod
    def _without_final_slash(cls, url: str | None) -> str | None:
        return url and url.rstrip("/")
