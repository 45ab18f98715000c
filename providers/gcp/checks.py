"""What `doctor` asks of a project. Every call here only reads."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from google.cloud import compute_v1
from msgspec.structs import replace

from providers.base import Check, Misconfigured, ProviderError
from providers.checks import run_check
from providers.gcp.api import ONCE, Api
from providers.gcp.catalogue import Catalogue
from providers.gcp.errors import translated
from providers.gcp.quotas import gpu_limits
from providers.gcp.settings import IMAGE_PATTERN, Settings

_ACT_AS = "iam.serviceAccounts.actAs"
_FLEX_GPU = re.compile(r"PREEMPTIBLE_NVIDIA_(\w+?)(?<!_VWS)_GPUS")
_QUOTA_FIX = "Ask for more under IAM & Admin > Quotas in the console, or free what is in use."


def run_checks(api: Api, settings: Settings, catalogue: Catalogue) -> list[Check]:
    credentials = _check(
        "credentials",
        partial(_credentials, api),
        "Run as the controller account of deploy/gcp, or set GOOGLE_APPLICATION_CREDENTIALS;"
        " check providers.gcp.project, and that it has compute.googleapis.com enabled.",
    )
    if not credentials.ok:
        return [credentials]  # the rest would only repeat it
    checks = [
        credentials,
        _check(
            "worker identity",
            partial(_worker_identity, api, settings),
            "Check providers.gcp.service_account, and grant the controller"
            " roles/iam.serviceAccountUser on it.",
        ),
        _check(
            "image",
            partial(_image, api, settings),
            "Set providers.gcp.image to a current image and disk_gb to at least its size; see"
            " `gcloud compute images list --project deeplearning-platform-release`.",
        ),
        _check(
            "prices",
            partial(_prices, catalogue, settings),
            "Enable cloudbilling.googleapis.com in the project, or set providers.gcp.prices.",
        ),
        _check("global quota", partial(_global_quota, api), _QUOTA_FIX),
        _check("GPU limits", partial(_gpu_limits, api, settings), _QUOTA_FIX),
        _check("Flex-start", partial(_flex_start, api, settings, catalogue), _QUOTA_FIX),
    ]
    for region in settings.regions:
        network_fix = (
            f"Add {region} to the regions of deploy/gcp, or correct providers.gcp.regions and"
            " subnetwork. Without public_ip, turn on Private Google Access and Cloud NAT."
        )
        checks += [
            _check(f"{region} network", partial(_network, api, settings, region), network_fix),
            _check(f"{region} quota", partial(_quota, api, settings, region), _QUOTA_FIX),
        ]
    return checks


def _check(name: str, probe: Callable[[], str], fix: str) -> Check:
    check = run_check(f"gcp {name}", probe, fix, translated())
    if needed := re.search(r"Required '([\w.]+)' permission", check.detail):
        fix = f"Grant the controller {needed[1]}; the roles in deploy/gcp include it."
        return replace(check, fix=fix)
    return check


def _project(api: Api) -> compute_v1.Project:
    return api.client(compute_v1.ProjectsClient).get(project=api.project, **ONCE)


def _credentials(api: Api) -> str:
    return f"can read project {_project(api).name}"


def _worker_identity(api: Api, settings: Settings) -> str:
    path = f"/v1/projects/-/serviceAccounts/{settings.service_account}:testIamPermissions"
    held = api.call("POST", "iam", path, dict[str, list[str]], json={"permissions": [_ACT_AS]})
    if _ACT_AS not in held.get("permissions", []):
        raise Misconfigured(f"the controller may not act as {settings.service_account}")
    return f"machines run as {settings.service_account}"


def _image(api: Api, settings: Settings) -> str:
    project, family, name = re.findall(IMAGE_PATTERN, settings.image)[0]
    images = api.client(compute_v1.ImagesClient)
    if family:
        image = images.get_from_family(project=project, family=name, **ONCE)
    else:
        image = images.get(project=project, image=name, **ONCE)
    if image.deprecated.state in ("OBSOLETE", "DELETED"):
        raise Misconfigured(f"{image.name} has been withdrawn")
    if image.disk_size_gb > settings.disk_gb:
        raise Misconfigured(f"{image.name} needs a disk of {image.disk_size_gb} GB")
    return str(image.name)


def _prices(catalogue: Catalogue, settings: Settings) -> str:
    try:
        return f"{len(catalogue.rates().hourly)} rates in the catalogue"
    except ProviderError as error:
        if not settings.prices:
            raise
        return f"only the types under providers.gcp.prices can be used: {error}"


def _network(api: Api, settings: Settings, region: str) -> str:
    subnetwork = api.client(compute_v1.SubnetworksClient).get(
        project=api.project, region=region, subnetwork=settings.subnetwork, **ONCE
    )
    if not (settings.public_ip or subnetwork.private_ip_google_access):
        raise Misconfigured(f"without a public address, {subnetwork.name} cannot reach the bucket")
    return f"subnetwork {subnetwork.name}, {subnetwork.ip_cidr_range}"


def _global_quota(api: Api) -> str:
    free = _free(list(_project(api).quotas), {"CPUS_ALL_REGIONS": 2})
    if free.get("GPUS_ALL_REGIONS", 1) < 1:
        # Where a new project starts. Jobs without GPUs still run.
        return "no GPU can start in any region until GPUS_ALL_REGIONS is raised"
    return "room for another machine"


def _gpu_limits(api: Api, settings: Settings) -> str:
    """Never a failure: jobs need neither this API nor, all of them, a GPU."""
    try:
        with translated():
            by_region = gpu_limits(api, settings.regions)
    except ProviderError as error:
        return (
            "unknown for the H100 and newer; enable cloudquotas.googleapis.com and grant the"
            f" controller cloudquotas.quotas.get, as deploy/gcp does: {error}"
        )

    def granted(limits: dict[str, int]) -> str:
        shown = (f"{name} {'unlimited' if n < 0 else n}" for name, n in limits.items() if n)
        return ", ".join(shown) or "none"

    return "; ".join(f"{region}: {granted(limits)}" for region, limits in by_region.items())


def _flex_start(api: Api, settings: Settings, catalogue: Catalogue) -> str:
    """Never a failure, since a job need not use it. Nothing else would tell of a missing quota."""
    discounted, limits = set(), {}
    with suppress(ProviderError):
        discounted = {region for region, market, _ in catalogue.rates().hourly if market == "flex"}
    with suppress(ProviderError), translated():
        limits = gpu_limits(api, settings.regions)
    parts = []
    for region in settings.regions:
        known = dict(limits.get(region, {}))
        with suppress(ProviderError), translated():
            known |= {quota.metric: int(quota.limit) for quota in api.region(region).quotas}
        gpus = [match[1] for name, n in known.items() if n and (match := _FLEX_GPU.fullmatch(name))]
        quota = "no preemptible GPU quota was found, and a request that lacks it only waits"
        if gpus:
            quota = f"preemptible quota for {', '.join(sorted(gpus))}"
        price = "" if region in discounted else " (no discounted rates were found)"
        parts.append(f"{region}: {quota}{price}")
    return "; ".join(parts)


def _quota(api: Api, settings: Settings, region: str) -> str:
    least = {"CPUS": 2, "INSTANCES": 1, "SSD_TOTAL_GB": settings.disk_gb}
    if settings.public_ip:
        least["IN_USE_ADDRESSES"] = 1
    free = _free(list(api.region(region).quotas), least)
    shown = re.compile(r"(PREEMPTIBLE_)?(CPUS|NVIDIA_[A-Z0-9]+(_80GB)?_GPUS)")
    return "free: " + ", ".join(f"{m} {n:g}" for m, n in free.items() if n and shown.fullmatch(m))


def _free(quotas: list[compute_v1.Quota], least: dict[str, int]) -> dict[str, float]:
    free = {quota.metric: quota.limit - quota.usage for quota in quotas if quota.limit >= 0}
    if short := [metric for metric, n in least.items() if free.get(metric, n) < n]:
        raise Misconfigured(f"too little {', '.join(short)} quota is left for one machine")
    return free
