"""The `providers.oci` section of the configuration."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from providers.prices import PriceOverrides
from providers.tags import tag_rules

Region = Annotated[str, Field(pattern=r"^[a-z]{2}(-[a-z]+)+-\d+$")]
Tags = Annotated[
    dict[str, str],
    Field(max_length=7),  # a machine takes ten, and three are ours
    tag_rules(
        r"[!-\-/-~]{1,100}",
        r".{0,256}",
        "a key has up to 100 ASCII characters and no dot or space, and a value up to 256",
    ),
]


def _ocid(kinds: str) -> str:
    return rf"^ocid1\.({kinds})\.[a-z0-9.-]+$"


class Network(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    subnet: str | None = Field(
        default=None,
        pattern=_ocid("subnet"),
        description="By default the one in the compartment that has the deployment's tag.",
    )
    security_groups: tuple[Annotated[str, Field(pattern=_ocid("networksecuritygroup"))], ...] = (
        Field(default=(), max_length=5, description="Network security groups for each machine.")
    )
    public_ip: bool = Field(
        default=True, description="Turn off for a subnet that has a NAT gateway."
    )


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    regions: tuple[Region, ...] = Field(min_length=1, description="Where machines may run.")
    config_file: Path = Field(
        default=Path("~/.oci/config"), description="Oracle's own file, which names the API key."
    )
    profile: str = Field(default="DEFAULT", min_length=1, description="A section of that file.")
    compartment: str | None = Field(
        default=None,
        pattern=_ocid("compartment|tenancy"),
        description="Where machines run. By default the one named spot-supervisor-DEPLOYMENT.",
    )
    networks: dict[Region, Network] = Field(default={}, description="Networks to use, by region.")
    event_stream: str | None = Field(
        default="spot-supervisor-events",
        min_length=1,
        description="The name of a stream, in every region, that gets the preemption events. "
        "With null, machines are taken without notice.",
    )
    image: str | None = Field(
        default=None,
        min_length=1,
        description="For machines with no GPU, when the job names no image. An OCID, or a name, "
        "which serves in every region that has a copy.",
    )
    gpu_image: str | None = Field(
        default=None, min_length=1, description="The same, for machines with a GPU."
    )
    tags: Tags = Field(default={}, description="Free-form tags for each machine and its interface.")
    prices: PriceOverrides = {}
    domain: str = Field(
        default="oraclecloud.com",
        pattern=r"^[a-z0-9-]+(\.[a-z0-9-]+)+$",
        description="Of the realm's APIs, such as oraclecloud.eu.",
    )
    endpoint_url: str | None = Field(
        default=None,
        pattern=r"^https?://[^/\s]+/?$",
        description="Replaces the address of every API, and of the price list.",
    )
    metadata_url: str | None = Field(
        default=None,
        pattern=r"^(https?://.+)?$",
        description="Replaces the address of the instance metadata service. "
        "Empty, if each machine sets SPOT_METADATA_URL itself.",
    )

    @field_validator("regions")
    @classmethod
    def _once_each(cls, regions: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(regions))

    @model_validator(mode="after")
    def _networks_are_in_regions(self) -> Self:
        if unlisted := sorted(self.networks.keys() - set(self.regions)):
            raise ValueError(f"networks names {', '.join(unlisted)}; add it to regions too")
        return self
