"""The exact LaunchInstance request for an order."""

import hashlib
import math
from typing import Any

from providers.base import (
    DEPLOYMENT_TAG,
    INSTANCE_TAG,
    JOB_TAG,
    KEY_PLACEHOLDER,
    Misconfigured,
    Order,
    Request,
)
from providers.oci import volumes
from providers.oci.account import Account
from providers.oci.images import BootImage
from providers.oci.scripts import packed, script, user_data
from providers.oci.shapes import Size

_MAX_METADATA_BYTES = 32_000


def build_request(account: Account, order: Order, size: Size, image: BootImage) -> Request:
    region = order.pool.region
    network, subnet = account.network(region), account.subnet(region)
    tags = account.settings.tags | {
        DEPLOYMENT_TAG: account.deployment,
        JOB_TAG: order.job,
        INSTANCE_TAG: order.instance,
    }
    image_gb = math.ceil((image.size_mb or 0) / 1024)
    prepare = script("prepare.sh", peers=subnet.cidr_block if order.gang else "")
    details: dict[str, Any] = {
        "availabilityDomain": account.domain(order.pool),
        "compartmentId": account.compartment(region),
        "displayName": account.prefix + order.instance,
        "shape": size.shape.name,
        "sourceDetails": {
            "sourceType": "image",
            "imageId": image.id,
            "bootVolumeSizeInGBs": max(volumes.boot_gb(size, order.disk_gb), image_gb),
            "bootVolumeVpusPerGB": volumes.BALANCED_VPUS,
        },
        "createVnicDetails": {
            "subnetId": subnet.id,
            "assignPublicIp": network.public_ip,
            "nsgIds": list(network.security_groups),
            "freeformTags": tags,
        },
        "instanceOptions": {"areLegacyImdsEndpointsDisabled": True},
        "freeformTags": tags,
        "metadata": {"user_data": user_data(prepare, order.boot_script)},
    }
    if size.shape.is_flexible:
        details["shapeConfig"] = {"ocpus": size.ocpus, "memoryInGBs": size.memory_gb}
    if order.market == "spot":
        action = {"type": "TERMINATE", "preserveBootVolume": False}
        details["preemptibleInstanceConfig"] = {"preemptionAction": action}
    filled(details, KEY_PLACEHOLDER)  # so that a dry run refuses what is too large
    token = hashlib.sha256(f"{account.deployment}/{order.instance}".encode()).hexdigest()
    return {"opcRetryToken": token, "launchInstanceDetails": details}


def filled(details: dict[str, Any], job_key: str) -> dict[str, Any]:
    data = packed(details["metadata"]["user_data"].replace(KEY_PLACEHOLDER, job_key))
    if (size := len(f'{{"user_data":"{data}"}}')) > _MAX_METADATA_BYTES:
        raise Misconfigured(
            f"the boot data is {size} bytes when compressed, and OCI takes {_MAX_METADATA_BYTES}; "
            "shorten worker_bucket_options.oci"
        )
    return details | {"metadata": {"user_data": data}}
