"""Lays the operator's `pod_template` over a pod."""

import re
from typing import Any

from kubernetes import client

from providers.kubernetes.api import Object

_TRUTH = {"true": True, "false": False}
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,19}")


def with_template(pod: Object, template: Object) -> Object:
    merged: Object = _merge(pod, _typed(template, "V1Pod"))
    return merged


def _typed(value: Any, kind: str) -> Any:
    """The configuration holds only text, and the client's models say what each field is.

    What does not fit is left as it is, for the API server to refuse by name.
    """
    if isinstance(value, list):
        return [_typed(each, kind.removeprefix("List[").removesuffix("]")) for each in value]
    if isinstance(value, dict):
        kinds = _fields_of(kind)
        return {key: _typed(each, kinds.get(key, "str")) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    if kind == "bool":
        return _TRUTH.get(value.lower(), value)
    # An "object" is a number or a name, as a port is.
    if kind in ("int", "object") and _WHOLE_NUMBER.fullmatch(value):
        return int(value, 8 if re.fullmatch("0[0-7]+", value) else 10)  # as kubectl reads a mode
    return value


def _fields_of(kind: str) -> dict[str, str]:
    if not (model := getattr(client, kind, None)):
        return {}
    return {model.attribute_map[name]: each for name, each in model.openapi_types.items()}


def _merge(base: Any, more: Any) -> Any:
    """Maps merge by key and lists grow, except that a list's entries of one name are merged."""
    if isinstance(base, dict) and isinstance(more, dict):
        return base | {key: _merge(base.get(key), value) for key, value in more.items()}
    if not (isinstance(base, list) and isinstance(more, list)):
        return more
    merged = list(base)
    names = [_name_of(entry) for entry in base]
    for entry in more:
        if (name := _name_of(entry)) and name in names:
            merged[names.index(name)] = _merge(merged[names.index(name)], entry)
        else:
            merged.append(entry)
    return merged


def _name_of(entry: Any) -> object:
    # One volume can be mounted at several paths.
    return entry.get("mountPath", entry.get("name")) if isinstance(entry, dict) else None
