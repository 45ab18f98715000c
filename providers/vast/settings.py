"""The `providers: vast:` section of the configuration."""

import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

DEFAULT_IMAGE = "vastai/base-image:cuda-12.8.1-cudnn-devel-ubuntu24.04-py312"
_ENDPOINT = r"(https://[\w.-]+|http://127\.0\.0\.1)(:\d+)?(/[\w/.-]*)?"

Figure = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    api_key: SecretStr = Field(
        description="A key with the permissions misc, instance_read and instance_write."
    )
    image: str = Field(
        default=DEFAULT_IMAGE,
        pattern=r"^\S+$",
        description="Container image for jobs that name none. It needs bash and Python 3.11.",
    )
    disk_gb: int = Field(default=50, ge=8, description="Disk size, for jobs that set no disk_size.")
    bid_margin: Figure = Field(
        default=0.1, le=10, description="Bid this share above the lowest bid that would win."
    )
    min_reliability: Figure = Field(
        default=0.98, le=1, description="The least of Vast.ai's reliability score, from 0 to 1."
    )
    verified_only: bool = Field(default=True, description="Only hosts that Vast.ai has verified.")
    datacenter_only: bool = Field(default=False, description="Only hosts in data centres.")
    countries: tuple[Annotated[str, Field(pattern=r"^[A-Z]{2}$")], ...] = Field(
        default=(), description="Only hosts in these countries, such as US or DE."
    )
    excluded_hosts: tuple[int, ...] = Field(
        default=(), description="Never these hosts, by the number in a pool's name."
    )
    min_days: Figure = Field(
        default=1, description="Only hosts whose offer lasts for this many more days."
    )
    min_cuda: Figure = Field(default=12.8, description="Only drivers that run this CUDA version.")
    min_mbps: Figure = Field(
        default=200, description="Only hosts this fast in both directions, in megabits a second."
    )
    max_traffic_price: Figure = Field(
        default=0.05, description="Only hosts that charge at most this many dollars a GB, each way."
    )
    hosts_offered: int = Field(
        default=32, ge=1, le=200, description="How many of the cheapest hosts a job chooses among."
    )
    call_spacing: Figure = Field(
        default=1, le=100, description="Multiplies the pauses between calls; 2 for two daemons."
    )
    endpoint_url: str = Field(
        default="https://console.vast.ai/api", description="Where the daemon and machines call."
    )

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr) -> SecretStr:
        if not re.fullmatch("[!-~]+", value := key.get_secret_value().strip()):
            raise ValueError("should be ASCII, without spaces, not empty")
        return SecretStr(value)

    @field_validator("endpoint_url")
    @classmethod
    def _keeps_the_key_private(cls, url: str) -> str:
        if not re.fullmatch(_ENDPOINT, url):
            raise ValueError("should be an https:// URL, since every call carries the API key")
        return url.rstrip("/")
