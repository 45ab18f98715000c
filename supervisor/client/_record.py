"""Typed access to the daemon's JSON. Not dataclasses: making a score of those slows `status`."""

from datetime import datetime
from types import UnionType
from typing import Any, get_args, get_origin

Json = dict[str, Any]

_REQUIRED: Any = object()


class Record:
    """A reply, whose fields are attributes.

    `json` is the reply as it came, with any field that a newer daemon has added.
    """

    def __init__(self, json: Json) -> None:
        self.json = json

    def __init_subclass__(cls) -> None:
        for name, kind in cls.__annotations__.items():
            setattr(cls, name, _Field(name, kind, vars(cls).get(name, _REQUIRED)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.json == other.json

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.json.items())
        return f"{type(self).__name__}({fields})"


class _Field:
    """Converts on first use, since a list of 10,000 jobs is read for a few fields each."""

    def __init__(self, name: str, kind: Any, default: Any) -> None:
        self._name = name
        self._kind = kind
        self._default = default

    def __get__(self, record: Record | None, owner: type) -> Any:
        if record is None:
            return self
        value = record.json.get(self._name, self._default)
        if value is _REQUIRED:
            raise AttributeError(f"the daemon gave no {self._name!r} for this {owner.__name__}")
        vars(record)[self._name] = converted = _convert(self._kind, value)
        return converted


def _convert(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    origin = get_origin(kind)
    if origin is UnionType:  # always `X | None`
        return _convert(get_args(kind)[0], value)
    if origin is list:
        return [_convert(get_args(kind)[0], item) for item in value]
    if origin is dict:
        return {key: _convert(get_args(kind)[1], item) for key, item in value.items()}
    if kind is datetime:
        return datetime.fromisoformat(value)
    return kind(value) if isinstance(kind, type) and issubclass(kind, Record) else value
