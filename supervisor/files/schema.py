"""The job file's JSON Schema, for editors."""

from typing import Any

from supervisor.files.job import JobFile


def job_schema() -> dict[str, Any]:
    """Describes the file as people type it, with its short forms."""
    schema = JobFile.model_json_schema()
    defaults = JobFile(run="true").model_dump(mode="json")
    sections = schema["$defs"]
    for name, section in (("", schema), *sections.items()):
        values = defaults.get(name.lower(), {}) if name else defaults
        for key, field in section["properties"].items():
            field.pop("title", None)
            field.pop("default", None)
            if isinstance(values, dict) and isinstance(values.get(key), str | int | float):
                field["default"] = values[key]
    for key in ("name", "run"):
        del schema["properties"][key]["default"]
    sections["Container"] = {"anyOf": [{"type": "string"}, sections["Container"]]}
    sections["Nodes"] = {"anyOf": [{"type": "integer", "minimum": 1}, sections["Nodes"]]}
    sections["Replicas"] = {"anyOf": [{"type": "integer", "minimum": 1}, sections["Replicas"]]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "spot-supervisor job file",
    }
