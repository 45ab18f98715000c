"""Checks a document against a model, and words each fault for the person who typed it."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from supervisor.files.errors import FileError, shown
from supervisor.files.reader import Document, Location, dotted

MAX_PROBLEMS_SHOWN = 10

M = TypeVar("M", bound=BaseModel)

_WORDING = {
    "union_tag_not_found": "needs a type, as in 'type: webhook'",
    "missing": "is required; add it",
    "model_type": "should hold 'key: value' lines, indented below it",
    "model_attributes_type": "should hold 'key: value' lines, indented below it",
    "dict_type": "should hold 'key: value' lines, indented below it",
    "tuple_type": "should be a list, such as [a, b]",
    "list_type": "should be a list, such as [a, b]",
    "string_type": "should be text; quote it, or put several lines under '|'",
    "int_parsing": "should be a whole number, such as 4",
    "int_type": "should be a whole number, such as 4",
    "float_parsing": "should be a plain number, such as 1500 or 2.5",
    "float_type": "should be a plain number, such as 1500 or 2.5",
}


class Conflict(ValueError):
    """Raised by a section's own check, to blame one of its keys."""

    def __init__(self, location: Location, problem: str) -> None:
        super().__init__(f"{dotted(location)}: {problem}")
        self.location = location
        self.problem = problem


def validate(model: type[M], document: Document) -> M:
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        faults = error.errors(include_url=False)
    # pydantic leaves a faulty entry out of its list, and may then find the list too short.
    parents = {fault["loc"][:size] for fault in faults for size in range(len(fault["loc"]))}
    faults = [f for f in faults if not (f["type"] == "too_short" and f["loc"] in parents)]
    # A misspelt key also shows up as a missing one, so it goes first.
    faults.sort(key=lambda fault: fault["type"] != "extra_forbidden")
    problems = [document.describe(*_explain(model, fault)) for fault in faults[:MAX_PROBLEMS_SHOWN]]
    if len(faults) > len(problems):
        problems.append(f"and {len(faults) - len(problems)} more")
    raise FileError("\n".join(dict.fromkeys(problems)))


def _explain(model: type[BaseModel], fault: ErrorDetails) -> tuple[Location, str]:
    location = tuple(part for part in fault["loc"] if part != "[key]")
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, Conflict):
        return (*location, *cause.location), cause.problem
    if fault["type"] == "extra_forbidden":
        return _unknown_key(model, location)
    if fault["type"] == "too_short":
        return location, f"needs {fault['ctx']['min_length']} or more entries"
    if fault["type"] == "too_long":
        return location, f"has more than the limit of {fault['ctx']['max_length']:,} entries"
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return location, _WORDING.get(fault["type"], message)


def _unknown_key(model: type[BaseModel], location: Location) -> tuple[Location, str]:
    key = str(location[-1])
    if key != key.strip() and ":" not in key:
        return location, "holds a non-breaking space, as pasted text often does; retype the line"
    if ":" in key:
        # In `{token:abc}` the value has become part of the key, and must not be echoed.
        return location[
            :-1
        ], f"put a plain space after the colon in {shown(key.split(':')[0] + ':')}"
    valid = _keys_at(model, location[:-1])
    homes = [dotted(home) for home in _homes(model, key, ())]
    if homes and not get_close_matches(key, valid, n=1, cutoff=0.8):
        return location, f"unknown key here; it belongs at {' or '.join(homes)}"
    if near := get_close_matches(key.lower()[:100], valid, n=1, cutoff=0.6):
        return location, f"unknown key; did you mean {near[0]!r}?"
    return location, f"unknown key; the valid ones here are {', '.join(valid)}"


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    models = [model]
    for part in location:
        fields = [each.model_fields[str(part)] for each in models if part in each.model_fields]
        if fields:
            models = [inner for field in fields for inner in _models_in(field.annotation)]
        else:  # an index, a mapping's key, or the tag that chose one member of a union
            models = [each for each in models if part in _tags(each)] or models
    return list(dict.fromkeys(key for each in models for key in each.model_fields))


def _homes(model: type[BaseModel], key: str, location: Location) -> Iterator[Location]:
    for name, field in model.model_fields.items():
        if name == key:
            yield (*location, name)
        inner = list(_models_in(field.annotation))
        if len(inner) == 1:
            yield from _homes(inner[0], key, (*location, name))


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


def _tags(model: type[BaseModel]) -> tuple[object, ...]:
    field = model.model_fields.get("type")
    return get_args(field.annotation) if field else ()
