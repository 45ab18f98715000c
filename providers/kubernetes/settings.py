"""The `providers.kubernetes` section of the configuration."""

from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)

from providers.base import Accelerator, Market, Needs
from providers.durations import Duration, PositiveDuration
from providers.prices import Dollars
from providers.tags import tag_rules

CONTAINER = "agent"
_FIXED_FIELDS = {"args", "command", "image", "restartPolicy", "terminationGracePeriodSeconds"}
_LABEL_NAME = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_LABEL_NAME}"
_LABEL_RULES = "a key is [PREFIX/]NAME, and a name or value has up to 63 of a-z, A-Z, 0-9 and -_."


def _as_text(value: Any) -> Any:
    """Labels are text, though YAML reads `true` and `8` as something else."""
    return str(value).lower() if isinstance(value, int) else value


def _check_template(template: dict[str, Any]) -> dict[str, Any]:
    metadata, spec = template.get("metadata", {}), template.get("spec", {})
    if set(template) - {"metadata", "spec"} or {type(metadata), type(spec)} != {dict}:
        raise ValueError("should have only the sections metadata and spec, as a pod has")
    if set(metadata) - {"annotations"}:
        raise ValueError("can set only annotations in metadata; use `labels` for labels")
    containers = spec.get("containers", [])
    if not (isinstance(containers, list) and all(isinstance(c, dict) for c in containers)):
        raise ValueError("spec.containers should be a list of containers")
    ours = [key for each in containers if each.get("name") == CONTAINER for key in each]
    if fixed := _FIXED_FIELDS & {*spec, *ours}:
        raise ValueError(f"cannot set {min(fixed)}, which the provider decides; remove it")
    return template


Text = Annotated[str, BeforeValidator(_as_text)]
ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)]
Labels = Annotated[dict[str, Text], tag_rules(_LABEL_KEY, f"({_LABEL_NAME})?", _LABEL_RULES)]
PodTemplate = Annotated[dict[str, JsonValue], AfterValidator(_check_template)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Toleration(_Section):
    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: Text | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    seconds: int | None = Field(default=None, alias="tolerationSeconds")


class Placement(_Section):
    """Where a pool's pods go in one market, and what that costs."""

    price: Dollars = Field(default=0, description="Dollars an hour for one pod.")
    node_selector: Labels = Field(default={}, description="The labels that its nodes have.")
    tolerations: tuple[Toleration, ...] = Field(default=(), description="As in a pod's spec.")
    priority_class: ObjectName | None = Field(default=None, description="A PriorityClass.")


class Volume(_Section):
    claim: ObjectName = Field(description="A PersistentVolumeClaim in the namespace.")
    path: str = Field(pattern=r"^/[^:\n]+$", description="Where every pod sees it.")
    read_only: bool = False


class PodPool(Placement):
    name: str = Field(pattern=f"^{_LABEL_NAME}$", description="Serves as its instance type.")
    cpus: float = Field(ge=0.001, le=1e6, description="What each pod requests.")
    memory: float = Field(ge=0.01, le=1e6, description="In GB: each pod's request and limit.")
    accelerators: str | None = Field(
        default=None, pattern=r"^[\w.-]+(:[1-9]\d{0,3})?$", description="Each pod's, as A100:8."
    )
    accelerator_resource: str = Field(
        default="nvidia.com/gpu",
        pattern=f"^{_LABEL_KEY}$",
        description="The name under which nodes offer them.",
    )
    on_demand: Placement | None = Field(
        default=None, description="Where its pods are safe from preemption. By default, nowhere."
    )
    grace_period: PositiveDuration = Field(
        default=timedelta(minutes=2), description="From SIGTERM to SIGKILL: the notice."
    )
    queue_patience: Duration = Field(
        default=timedelta(minutes=5),
        description="How long a pending pod waits for an autoscaler before other pools are asked.",
    )
    pod_template: PodTemplate = Field(default={}, description="Merged after the provider's own.")

    @property
    def accelerator(self) -> Accelerator | None:
        return Accelerator.parse(self.accelerators) if self.accelerators else None

    def placement(self, market: Market) -> Placement | None:
        """What `on_demand` leaves unsaid is as on spot."""
        if market == "spot":
            return self
        if self.on_demand is None:
            return None
        given = {name: getattr(self.on_demand, name) for name in self.on_demand.model_fields_set}
        return self.model_copy(update=given)

    def fits(self, needs: Needs) -> bool:
        return (
            (not needs.instance_types or self.name in needs.instance_types)
            and needs.accepts(self.accelerator)
            and self.cpus >= needs.cpus
            and self.memory >= needs.memory_gb
        )


class Settings(_Section):
    pools: tuple[PodPool, ...] = Field(min_length=1, description="The kinds of pod on offer.")
    namespace: str = Field(
        default="spot-jobs",
        pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$",
        description="Where the pods run. It serves as the region and the zone.",
    )
    kubeconfig: Path | None = Field(
        default=None,
        description="By default the daemon's own pod's account, or else what kubectl would use.",
    )
    context: str | None = Field(default=None, description="By default, the current one.")
    image: str = Field(
        default="python:3.12-bookworm",
        pattern=r"^[!-~]+$",
        description="For a job with no `container`.",
    )
    image_pull_secrets: tuple[ObjectName, ...] = Field(
        default=(), description="Secrets in the namespace, for private registries."
    )
    service_account: ObjectName | None = Field(default=None, description="The pods' identity.")
    workload_identity: bool = Field(
        default=False, description="Whether that identity opens the bucket in a cloud."
    )
    volumes: tuple[Volume, ...] = Field(default=(), description="Mounted in every pod.")
    labels: Labels = Field(default={}, description="Put on every pod and its secret.")
    pod_template: PodTemplate = Field(default={}, description="Merged into every pod.")

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        names = [f"the pool {pool.name}" for pool in self.pools]
        names += [f"the path {Path(volume.path)}" for volume in self.volumes]
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"{name} is listed twice; keep one")
        return self
