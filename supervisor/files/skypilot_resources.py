"""Converts the `resources` section of a SkyPilot task."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from providers.registry import CLOUDS
from supervisor.files.errors import shown
from supervisor.files.fields import one_or_many
from supervisor.files.job import JobFile
from supervisor.files.job_sections import Resources
from supervisor.files.skypilot_gpus import named_by, our_names, with_stand_ins

# What SkyPilot takes when a task does not say. Ours is the cheapest machine, and a smaller disk.
_DEFAULT_DISK_GB = 256
_DEFAULT_CPUS = 8
_DEFAULT_GB_PER_CPU = 4
# GCP refuses a disk that is smaller than its image, and this is our default there.
_LEAST_DISK_GB = 150

_WITHOUT_REGIONS = {
    "kubernetes": "the daemon has one kubernetes cluster",
    "slurm": "the daemon has one slurm cluster",
    "vast": "an admin chooses the countries, in providers.vast.countries",
}
# There the machine is the container, so our agent has to start in the task's image.
_BOOT_IN_THE_CONTAINER = ("kubernetes", "vast")
_SYNONYMS = {"k8s": "kubernetes"}
_IMAGE_SHAPES = {
    "aws": "ami-[0-9a-f]+",
    "gcp": "projects/.+",
    "azure": "/subscriptions/.+|/CommunityGalleries/.+|[^:/]+(:[^:/]+){3}",
    "oci": r"ocid1\.image\..+",
}
_WARNINGS = {
    "kubernetes": "a pod has only the shared folders in providers.kubernetes.volumes",
    "ssh": "the task had those hosts' folders and software, which the job will not have",
    "oci": "a machine with a GPU boots Oracle Linux 9, which has dnf and no apt-get",
    "vast": "a host can read its machine, so the job gets secrets only if an admin allows that",
}
_INSTEAD = {
    "autostop": "the machine is removed when run ends",
    "ports": "reach a port with `supervisorctl forward`",
    "network_tier": "a job on several nodes gets its machines' fast network by itself",
}


class SkySection(BaseModel):
    """Keeps the keys that it does not know, so that each can be named."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}

    def leftovers(self, prefix: str, instead: Mapping[str, str] = _INSTEAD) -> list[str]:
        return [
            f"{shown(prefix + key, 200)[1:-1]} has no counterpart and was left out"
            + (f"; {instead[key]}" if key in instead else "")
            for key in self.model_extra or {}
        ]


class SkyRecovery(SkySection):
    strategy: str | None = None
    max_restarts_on_errors: int = 0
    recover_on_exit_codes: Annotated[list[int], BeforeValidator(one_or_many)] = Field(
        default=[], max_length=255
    )


Recovery = Annotated[
    SkyRecovery,
    BeforeValidator(lambda value: {"strategy": value} if isinstance(value, str) else value),
]


class SkyCandidate(SkySection):
    infra: str | None = None
    cloud: str | None = None
    region: str | None = None
    zone: str | None = None
    accelerators: str | list[str] | dict[str, str | None] | None = Field(
        default=None, max_length=64
    )
    cpus: str | None = None
    memory: str | None = None
    instance_type: str | None = None
    use_spot: bool = False
    disk_size: str | None = None
    image_id: str | dict[str, str] | None = None
    max_hourly_cost: float | None = None
    job_recovery: Recovery | None = None
    spot_recovery: Recovery | None = None


class SkyResources(SkyCandidate):
    labels: dict[str, str | None] = Field(default={}, max_length=100)
    any_of: list[SkyCandidate] = Field(default=[], max_length=256)
    ordered: list[SkyCandidate] = Field(default=[], max_length=256)


def convert_resources(
    sky: SkyResources, nodes: int, notes: list[str], *, needs_cuda_10: bool, serves: bool
) -> dict[str, Any]:
    """The job file's `labels`, `container`, `resources` and `policy`."""
    notes += sky.leftovers("resources.")
    if sky.ordered or (isinstance(sky.accelerators, list) and len(sky.accelerators) > 1):
        notes.append("resources: the order of choices is not kept; pools rank by expected cost")
    candidates = []
    for choice in [*sky.any_of, *sky.ordered]:
        notes += choice.leftovers("resources.any_of." if sky.any_of else "resources.ordered.")
        candidates.append(
            sky.model_copy(update={key: getattr(choice, key) for key in choice.model_fields_set})
        )
    candidates = [_with_named_gpus(each, notes) for each in candidates or [sky]]
    # A choice that was meant for another cloud must not loosen what the rest ask for.
    supported = [each for each in candidates if _is_supported(each, notes)]
    if not supported:
        notes.append("resources.infra: no named cloud is left, so any configured one may be used")
    chosen = supported or candidates
    container, image_id = _image(chosen, notes)
    container = container and _bootable(container, {_parts(each)[0] for each in chosen}, notes)
    resources = _choices(chosen, notes) | _sizes(chosen, notes)
    if image_id:
        resources |= _machine_image(image_id, resources.get("infra"), notes)
    elif not _is_pod(*chosen) and resources["disk_size"] < _LEAST_DISK_GB:
        resources["disk_size"] = _LEAST_DISK_GB
        notes.append(f"resources.disk_size became {_LEAST_DISK_GB}, to hold the provider's image")
    if not image_id and not container:
        notes.append("the job runs as root on the provider's image, Ubuntu 24.04 with Python 3.12")
    if "accelerators" in resources and "instance_type" not in resources:
        places = one_or_many(resources.get("infra", []))
        clouds = list(dict.fromkeys(place.partition("/")[0] for place in places))
        gpus = with_stand_ins(
            one_or_many(resources["accelerators"]),
            clouds,
            notes,
            has_image=bool(image_id),
            needs_cuda_10=needs_cuda_10,
        )
        resources["accelerators"] = _one_or_list(gpus)
    if limits := [each.max_hourly_cost for each in candidates if each.max_hourly_cost]:
        resources["max_hourly_cost"] = _plain(max(limits) * nodes)
        if nodes > 1 or len(set(limits)) > 1:
            notes.append(
                "resources.max_hourly_cost is for all nodes together here, so it became "
                f"{nodes} x {max(limits):g}"
            )
    return {
        "labels": _labels(sky, notes),
        "container": container,
        "resources": resources,
        "policy": _market(chosen, serves, notes) | _retries(candidates, notes),
    }


def _labels(sky: SkyResources, notes: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, value in sky.labels.items():
        try:
            labels = JobFile.model_validate({"run": "x", "labels": labels | {name: value}}).labels
        except ValidationError:
            notes.append(f"resources.labels: {shown(name)} is no valid label, and was left out")
    if labels:
        notes.append("resources.labels now label the job, and are not put on its machines")
    return labels


def _parts(sky: SkyCandidate) -> list[str]:
    """Cloud, region and zone, each empty where any will do."""
    parts = sky.infra.split("/") if sky.infra else [sky.cloud, sky.region, sky.zone]
    cloud, *rest = ((part or "").strip("* ").lower() for part in [*parts, "", ""][:3])
    return [_SYNONYMS.get(cloud, cloud), *rest]


def _is_pod(*choices: SkyCandidate) -> bool:
    """There a disk size is a request that a node must meet, so we make up none."""
    return all(_parts(each)[0] == "kubernetes" for each in choices)


def _is_foreign(sky: SkyCandidate) -> bool:
    return _parts(sky)[0] not in ("", *CLOUDS)


def _is_supported(sky: SkyCandidate, notes: list[str]) -> bool:
    cloud = _parts(sky)[0]
    if _is_foreign(sky):
        notes.append(f"resources: the cloud {shown(cloud)} is not supported and was left out")
    if cloud in _WARNINGS:
        notes.append(f"resources: on {cloud}, {_WARNINGS[cloud]}")
    elif _is_foreign(sky) and not sky.image_id:
        notes.append("resources: setup must install what that cloud's image had, such as PyTorch")
    return not _is_foreign(sky)


def _infra(sky: SkyCandidate, notes: list[str]) -> list[str]:
    cloud, region, zone = _parts(sky)
    if cloud in _WITHOUT_REGIONS and region:
        notes.append(f"resources: {shown(region)} was left out; {_WITHOUT_REGIONS[cloud]}")
        region = zone = ""
    if cloud == "oci" and region and (domain := re.search("-ad-[0-9]$", zone)):
        zone = region + domain[0]
    if zone and not region and (match := re.fullmatch(r"(.+[0-9])-?[a-z]", zone)):
        region = match[1]
    if region and not cloud:
        # Each cloud has its own way to spell a region: us-east-1, us-east1, eastus.
        shapes = {"aws": r"[a-z-]+-[0-9]+", "gcp": r"[a-z]+-[a-z]+[0-9]+", "azure": r"[a-z]+[0-9]?"}
        cloud = next((name for name, shape in shapes.items() if re.fullmatch(shape, region)), "")
        if cloud:
            notes.append(f"resources: took the region {shown(region)} to be one of {cloud}'s")
    if (zone and not region) or (region and not cloud):
        notes.append(f"resources: could not place {shown(zone or region)}; set resources.infra")
    if cloud not in CLOUDS:
        return []
    return ["/".join(filter(None, (cloud, region, region and zone)))]


def _accelerators(sky: SkyCandidate, notes: list[str]) -> list[str]:
    given = sky.accelerators or []
    if isinstance(given, dict):
        given = [name if count is None else f"{name}:{count}" for name, count in given.items()]
    return [name for item in one_or_many(given) for name in our_names(item, notes)]


def _other_owner(sky: SkyCandidate) -> str | None:
    """Whose name `instance_type` is, if no provider here knows it."""
    # SkyPilot has names of its own for Vast.ai's offers and for Oracle's flexible shapes.
    if _parts(sky)[0] == "vast" or "$" in (sky.instance_type or ""):
        return "SkyPilot's own"
    return "another cloud's" if _is_foreign(sky) else None


def _with_named_gpus(sky: SkyResources, notes: list[str]) -> SkyResources:
    """An instance type that is left out must not take the task's GPUs with it."""
    gpus = _other_owner(sky) and not sky.accelerators and named_by(sky.instance_type or "")
    if not gpus:
        return sky
    notes.append(f"resources.accelerators is {gpus}, going by the instance type's name")
    return sky.model_copy(update={"accelerators": gpus})


def _instance_type(sky: SkyCandidate, notes: list[str]) -> list[str]:
    if sky.instance_type and (whose := _other_owner(sky)):
        notes.append(
            f"resources.instance_type: {shown(sky.instance_type)} is {whose} and was left out; "
            "ask for its accelerators, cpus and memory"
        )
        return []
    return [sky.instance_type] if sky.instance_type else []


def _one_or_list(values: list[str]) -> str | list[str]:
    distinct = list(dict.fromkeys(values))
    return distinct if len(distinct) > 1 else distinct[0]


def _choices(candidates: list[SkyResources], notes: list[str]) -> dict[str, Any]:
    columns = {
        "accelerators": [_accelerators(each, notes) for each in candidates],
        "instance_type": [_instance_type(each, notes) for each in candidates],
        "infra": [_infra(each, notes) for each in candidates],
    }
    varying = [key for key, column in columns.items() if any(row != column[0] for row in column)]
    if len(varying) > 1:
        notes.append(
            f"resources: the choices were merged, so any mix of their {' and '.join(varying)} "
            "may now be used"
        )
    merged = {}
    for key, column in columns.items():
        if all(column):
            merged[key] = _one_or_list([value for row in column for value in row])
        elif any(column):
            notes.append(f"resources.{key} was left out, because one of the choices allows any")
    return merged


def _sizes(candidates: list[SkyResources], notes: list[str]) -> dict[str, Any]:
    sizes = {}
    needs = [_needs(each, notes) for each in candidates]
    for key, pick in (("cpus", min), ("memory", min), ("disk_size", max)):
        values = {each[key] for each in needs}
        if chosen := _plain(pick(values)):
            sizes[key] = chosen
        if len(values) > 1:
            notes.append(f"resources.{key} differs between the choices; took {chosen or 'any'}")
    return sizes


def _needs(sky: SkyCandidate, notes: list[str]) -> dict[str, float]:
    cpus = _size("cpus", sky.cpus, notes)
    is_plain = not sky.accelerators and not _instance_type(sky, notes)
    if is_plain and not cpus and not sky.memory:
        cpus = _DEFAULT_CPUS
    ratio = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]+)?)x", sky.memory or "")
    if ratio and cpus:
        memory = cpus * float(ratio[1])
    elif is_plain and not sky.memory:
        memory = cpus * _DEFAULT_GB_PER_CPU
        notes.append("resources: cpus and memory that the task leaves open are SkyPilot's defaults")
    else:
        memory = _size("memory", sky.memory, notes)
    disk_size = _size("disk_size", sky.disk_size, notes)
    if not disk_size and not _is_pod(sky):
        disk_size = _DEFAULT_DISK_GB
        notes.append(f"resources.disk_size is SkyPilot's default of {_DEFAULT_DISK_GB} GB")
    return {"cpus": cpus, "memory": memory, "disk_size": disk_size}


def _size(key: str, typed: str | None, notes: list[str]) -> float:
    if typed is None:
        return 0
    try:
        size: float = getattr(Resources.model_validate({key: typed.replace("_", "")}), key)
    except ValidationError:
        notes.append(f"resources.{key}: {shown(typed)} has no counterpart and was left out")
        return 0
    if key != "disk_size" and not typed.endswith("+"):
        notes.append(f"resources.{key}: {shown(typed)} now means at least that, not exactly")
    return size


def _image(candidates: list[SkyResources], notes: list[str]) -> tuple[str | None, str | None]:
    """The container's image and the machine's."""
    containers: list[str] = []
    machines: list[str] = []
    for each in candidates:
        given = each.image_id or {}
        by_region = given if isinstance(given, dict) else {"": given}
        if by_region.keys() - {"", "docker"}:
            notes.append(
                "resources.image_id: its regions no longer limit where the job runs; "
                "set resources.infra"
            )
        own_containers, own_machines = [], []
        is_container = _parts(each)[0] in _BOOT_IN_THE_CONTAINER
        for region, image in by_region.items():
            label = f"resources.image_id: {shown(image)}"
            if image.startswith("skypilot:"):
                notes.append(f"{label} is SkyPilot's own and was left out")
            elif image.startswith("docker:") or region == "docker" or is_container:
                own_containers.append(image.removeprefix("docker:"))
            elif not _cloud_of(image) and re.search("[:/]" if _is_foreign(each) else ":", image):
                notes.append(f"{label} was taken to be a container's image")
                own_containers.append(image)
            elif _is_foreign(each):
                notes.append(f"{label} is another cloud's and was left out")
            else:
                own_machines.append(image)
        containers += own_containers or [""]
        machines += own_machines or [""]
    return _only_image(containers, notes), _only_image(machines, notes)


def _bootable(container: str, clouds: set[str], notes: list[str]) -> str | None:
    label = f"resources.image_id: {shown(container)}"
    if clouds == {"vast"} and re.match(r"(docker\.io/|nvcr\.io/)?nvidia/cuda[:@]", container):
        notes.append(
            f"{label} has no Python to start our agent, and was left out; the provider's image "
            "is one of that family with Python, and its CUDA and Ubuntu may be other versions"
        )
        return None
    for cloud in sorted(clouds.intersection(_BOOT_IN_THE_CONTAINER)):
        notes.append(f"{label} needs bash and Python 3.11 or later on {cloud}")
    return container


def _only_image(images: list[str], notes: list[str]) -> str | None:
    if len(set(images)) > 1:
        listed = ", ".join(shown(image) for image in dict.fromkeys(images) if image)
        notes.append(f"resources.image_id: a job has one image, so these were left out: {listed}")
        return None
    return images[0] or None


def _cloud_of(image: str) -> str | None:
    return next((name for name, shape in _IMAGE_SHAPES.items() if re.fullmatch(shape, image)), None)


def _machine_image(image: str, infra: Any, notes: list[str]) -> dict[str, str]:
    notes.append("resources.image_id: the image needs bash and Python 3.11 or later")
    if (cloud := _cloud_of(image)) and not infra:
        notes.append(f"resources.infra is {cloud}, since the image is one of that cloud's")
        return {"image_id": image, "infra": cloud}
    return {"image_id": image}


def _market(candidates: list[SkyResources], serves: bool, notes: list[str]) -> dict[str, Any]:
    if all(each.use_spot for each in candidates):
        return {"market": "spot"}
    if serves and any(each.use_spot for each in candidates):
        notes.append("use_spot differs between the choices: any of them may run in either market")
        return {"market": "spot"}
    if any(each.use_spot for each in candidates):
        notes.append("use_spot differs between the choices: spot, then on-demand after 1m without")
        return {"market": "spot", "on_demand_after": "1m"}
    notes.append("use_spot is not true, so the job is on-demand; set policy.market: spot to save")
    return {"market": "on-demand"}


def _retries(candidates: list[SkyResources], notes: list[str]) -> dict[str, Any]:
    policy: dict[str, Any] = {}
    for each in candidates:
        key = "job_recovery" if each.job_recovery else "spot_recovery"
        recovery: SkyRecovery = getattr(each, key) or SkyRecovery()
        notes += recovery.leftovers(f"resources.{key}.")
        if recovery.strategy:
            notes.append(
                f"resources.{key}: the strategy {shown(recovery.strategy)} was left out; every "
                "eviction is recovered from, in the pool of least expected cost"
            )
        if recovery.max_restarts_on_errors > policy.get("max_failures", 0):
            policy["max_failures"] = recovery.max_restarts_on_errors
        if recovery.recover_on_exit_codes:
            codes = {*policy.get("retry_on_exit_codes", ()), *recovery.recover_on_exit_codes}
            policy["retry_on_exit_codes"] = sorted(codes)
    return policy


def _plain(number: float) -> float:
    return int(number) if float(number).is_integer() else round(number, 6)
