"""Reads a pod as a machine."""

import re
from datetime import datetime

from msgspec.structs import replace

from providers.base import INSTANCE_TAG, JOB_TAG, Machine, Pool
from providers.kubernetes.api import Object
from providers.kubernetes.request import MARKET_TAG, POOL_TAG
from providers.kubernetes.settings import CONTAINER

# The kubelet tries for ever to start a container, and a registry may be down for a moment.
START_PATIENCE_S = 180
# A pod that is this far past its grace period is on a node that no longer answers.
OVERDUE_S = 120
_MOST_CHARACTERS = 500
_VERDICT = "spot-supervisor: giving up this machine: "
_PULL_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAULTS = ("CreateContainerConfigError", "CreateContainerError", "ImageInspectError")
_HOPELESS_PULL = re.compile(
    "ErrImageNeverPull|InvalidImageName|not found|manifest unknown|denied|unauthorized"
    "|no match for platform|403 Forbidden",
    re.IGNORECASE,
)


def machine_of(pod: Object, now: float) -> Machine:
    metadata, status = pod["metadata"], pod.get("status", {})
    notes, namespace = metadata.get("annotations", {}), metadata["namespace"]
    scheduling = condition(pod, "PodScheduled")
    machine = Machine(
        instance=notes.get(INSTANCE_TAG, metadata["name"]),
        job=notes.get(JOB_TAG, ""),
        pool=Pool("kubernetes", namespace, namespace, notes.get(POOL_TAG, "")),
        market="on-demand" if notes.get(MARKET_TAG) == "on-demand" else "spot",
        launched_at=_time(metadata["creationTimestamp"]) or now,
        cloud_id=f"{namespace}/{metadata['name']}",
    )
    ending = _agent_state(pod).get("terminated", {})
    has_ended = ending or status.get("phase") in ("Succeeded", "Failed")
    if not (pod["spec"].get("nodeName") or has_ended):
        return replace(machine, state="queued", reason=_brief(scheduling.get("message", "")))

    scheduled_at = scheduling.get("lastTransitionTime") if pod["spec"].get("nodeName") else None
    disruption = condition(pod, "DisruptionTarget")
    is_disrupted = disruption.get("status") == "True"
    dies_at = _time(metadata.get("deletionTimestamp"))
    machine = replace(
        machine,
        launched_at=_time(scheduled_at) or machine.launched_at,
        # A plain deletion may be ours, or a person's.
        evicted=True if is_disrupted else None if dies_at else False,
    )
    stopped = replace(machine, state="stopped", billed=False)
    if has_ended:
        why = disruption.get("message", "") if is_disrupted else _why_it_ended(status, ending)
        return replace(stopped, ended_at=_time(ending.get("finishedAt")), reason=_brief(why))
    if is_overdue(pod, now):
        return replace(stopped, ended_at=dies_at, reason="its node does not answer")
    if not dies_at and (fault := _why_it_cannot_start(pod, now - machine.launched_at)):
        return replace(stopped, reason=fault)
    return replace(machine, dies_at=dies_at)


def condition(pod: Object, kind: str) -> Object:
    conditions = pod.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == kind), {})


def is_overdue(pod: Object, now: float) -> bool:
    dies_at = _time(pod["metadata"].get("deletionTimestamp"))
    return dies_at is not None and now > dies_at + OVERDUE_S


def has_started(pod: Object) -> bool:
    return bool({"running", "terminated"} & set(_agent_state(pod)))


def _agent_state(pod: Object) -> Object:
    containers = pod.get("status", {}).get("containerStatuses", [])
    return next((each.get("state", {}) for each in containers if each["name"] == CONTAINER), {})


def _why_it_ended(status: Object, ending: Object) -> str:
    said = ending.get("message", "").strip()
    if status.get("reason"):  # the kubelet's own doing
        return f"{status['reason']}: {status.get('message', '')}"
    if ending.get("reason") == "OOMKilled":
        return "the pod ran out of memory; ask for more under resources.memory"
    if ending.get("reason") == "StartError" and '"bash"' in said:
        return "the image has no bash, which starts the agent; use one that has"
    if code := ending.get("exitCode"):
        return _last_words(said) or f"the pod exited with code {code}"
    return ""


def _last_words(log: str) -> str:
    """The log goes with the pod, so the boot script's verdict keeps the line that led to it."""
    before, _, last = log.rpartition("\n")
    if not last.startswith(_VERDICT):
        return last
    cause = before.rpartition("\n")[2]
    return last.removeprefix(_VERDICT) + f" ({cause})" * bool(cause)


def _why_it_cannot_start(pod: Object, age_s: float) -> str | None:
    status = pod.get("status", {})
    for each in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        waiting = each.get("state", {}).get("waiting", {})
        kind = waiting.get("reason")
        said = _brief(f"{kind}: {waiting.get('message', '')}")
        if kind in _PULL_FAULTS and (age_s > START_PATIENCE_S or _HOPELESS_PULL.search(said)):
            return (
                f"cannot pull the image {each['image']}; check its name, and"
                f" providers.kubernetes.image_pull_secrets ({said})"
            )
        if kind in _START_FAULTS and age_s > START_PATIENCE_S:
            return f"the pod cannot start ({said})"
    return None


def _brief(text: str) -> str:
    return " ".join(text.split())[:_MOST_CHARACTERS]


def _time(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None
