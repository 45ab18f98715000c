"""The image that a machine boots."""

import re

from msgspec import field

from providers.base import Misconfigured
from providers.memo import Memo
from providers.oci.account import Account
from providers.oci.api import Model, memo
from providers.oci.errors import NotFound
from providers.oci.shapes import Shape

_OCID = re.compile(r"ocid1\.image\.[a-z0-9.-]+")
_PLAIN = {"operatingSystem": "Canonical Ubuntu", "operatingSystemVersion": "24.04"}
# Of Oracle's own images, only these have NVIDIA's driver. prepare.sh adds a Python to them.
_WITH_DRIVER = {"operatingSystem": "Oracle Linux", "operatingSystemVersion": "9"}


class BootImage(Model):
    id: str
    lifecycle_state: str
    display_name: str = ""
    compartment_id: str | None = None  # None for Oracle's own
    size_mb: int | None = field(name="sizeInMBs", default=None)


class Images:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._found: Memo[BootImage | None] = memo(900)

    def configured(self, shape: Shape) -> str | None:
        settings = self._account.settings
        return settings.gpu_image if shape.gpus else settings.image

    def choose(self, region: str, shape: Shape, wanted: str | None = None) -> BootImage:
        wanted = wanted or self.configured(shape)
        image = self.named(region, wanted) if wanted else self.oracles(region, shape)
        if image:
            return image
        if wanted:
            raise Misconfigured(
                f"{region} has no image {wanted!r} that the daemon may use; an OCID belongs to "
                "one region, and a name is looked up in the deployment's compartment"
            )
        key = "gpu_image" if shape.gpus else "image"
        raise Misconfigured(
            f"Oracle has no default image for {shape.name} in {region}; set providers.oci.{key}"
        )

    def named(self, region: str, wanted: str) -> BootImage | None:
        return self._found.get(region, ("named", wanted), lambda: self.find(region, wanted)).value

    def find(self, region: str, wanted: str) -> BootImage | None:
        if not _OCID.fullmatch(wanted):
            return next(iter(self._newest_first(region, displayName=wanted)), None)
        try:
            url = self._account.compute(region, f"images/{wanted}")
            image = self._account.api.get(BootImage, url)
        except NotFound:
            return None
        return image if image.lifecycle_state in ("AVAILABLE", "EXPORTING") else None

    def oracles(self, region: str, shape: Shape) -> BootImage | None:
        """The newest that Oracle lists for the shape, which also settles the architecture."""

        def look_up() -> BootImage | None:
            system = _WITH_DRIVER if shape.gpus else _PLAIN
            for image in self._newest_first(region, shape=shape.name, **system):
                has_driver = "-Gen2-GPU-" in image.display_name
                if image.compartment_id is None and has_driver == bool(shape.gpus):
                    return image
            return None

        if shape.series.gpu.startswith("MI"):  # AMD's, which need ROCm
            return None
        return self._found.get(region, ("default", shape.name), look_up).value

    def _newest_first(self, region: str, **filters: str) -> list[BootImage]:
        return self._account.api.get_all(
            BootImage,
            self._account.compute(region, "images"),
            compartmentId=self._account.compartment(region),
            lifecycleState="AVAILABLE",
            sortBy="TIMECREATED",
            sortOrder="DESC",
            **filters,
        )
