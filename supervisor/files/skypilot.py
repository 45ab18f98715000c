"""Turns a SkyPilot task file into a job file, and names all that does not carry over."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import BeforeValidator, Field

from supervisor.files.errors import shown
from supervisor.files.fields import one_or_many
from supervisor.files.job import JobFile, Script
from supervisor.files.job_sections import is_our_variable
from supervisor.files.reader import MAX_FILE_BYTES, Document, read_document
from supervisor.files.skypilot_gpus import fewest
from supervisor.files.skypilot_mounts import SkyMount, convert_mounts, is_for_writing
from supervisor.files.skypilot_resources import SkyResources, SkySection, convert_resources
from supervisor.files.skypilot_scripts import Scripts
from supervisor.files.skypilot_service import SkyService, convert_service, take_port, with_our_port
from supervisor.files.skypilot_tools import Machine, needs_cuda_10
from supervisor.files.skypilot_workdir import SkyRepository, Workdir
from supervisor.files.validation import validate

_PASSWORD = "SKYPILOT_DOCKER_PASSWORD"
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


class Conversion(NamedTuple):
    text: str
    notes: list[str]


def _names_only(value: Any) -> Any:
    return dict.fromkeys(map(str, value)) if isinstance(value, list) else value


class _Task(SkySection):
    name: str | None = None
    workdir: str | SkyRepository | None = None
    setup: Script = ""
    run: Script
    envs: dict[str, str | None] = Field(default={}, max_length=1000)
    secrets: Annotated[dict[str, str | None], BeforeValidator(_names_only)] = Field(
        default={}, max_length=100
    )
    file_mounts: dict[str, SkyMount] = Field(default={}, max_length=100)
    volumes: dict[str, Any] = Field(default={}, max_length=100)
    num_nodes: int = Field(default=1, ge=1, le=100_000)
    resources: SkyResources = SkyResources()
    service: SkyService | None = None


def convert(path: Path | str, env_overrides: Mapping[str, str] | None = None) -> Conversion:
    """The result is a valid job file. Raises FileError when there can be none."""
    document = read_document(Path(path))
    if not str(document.data.get("run") or "").strip():
        raise document.error(
            ("run",), "is required, since a job's machine goes when it ends; add the command to run"
        )
    task = validate(_Task, document)
    notes = task.leftovers("")
    overrides = dict(env_overrides or {})
    booleans = _booleans(document.path, task.envs.keys() - overrides.keys(), notes)
    task.envs |= booleans | overrides
    # A secret's value is never written out, so it cannot fill in a path.
    variables = task.envs | dict.fromkeys(task.secrets)

    workdir = Workdir(task.workdir, task.file_mounts, document.path, variables, notes)
    port = _port(task, document, notes)
    serves = task.service is not None
    scripts = Scripts(task.setup, task.run, variables, workdir, notes)
    sections = convert_resources(
        task.resources,
        task.num_nodes,
        notes,
        needs_cuda_10=needs_cuda_10(scripts.code),
        serves=serves,
    )
    on_spot = sections["policy"]["market"] == "spot"
    service = task.service and convert_service(
        task.service, port, scripts.run_code, on_spot=on_spot, notes=notes
    )
    container = _container(sections.pop("container"), task, notes)
    machine = Machine(task.num_nodes, bool(container), "image_id" in sections["resources"])
    # A program in `setup` may read a path from a variable that the script does not name.
    seen_by_setup = task.setup and "\n".join(
        filter(None, [scripts.setup_code, *variables.values()])
    )
    mounts = convert_mounts(
        _volumes(task, notes) | task.file_mounts,
        variables,
        seen_by_setup,
        scripts.run_code,
        notes,
        serves=serves,
    )
    if mounts.checkpoint_dir and task.num_nodes > 1:
        notes.append(
            "checkpoint.dir is not shared: a node sees the others' files only after a restore"
        )
    mounts.copies = workdir.history(scripts.code) | mounts.copies
    workdir.review(mounts.copies)
    _show_all_gpus(task, sections["resources"].get("accelerators", []), notes)
    envs, exports = _envs(task, notes)
    setup, run = scripts.convert(machine, mounts, envs | dict.fromkeys(task.secrets), exports)
    job = {
        "name": task.name,
        "workdir": workdir.path,
        "num_nodes": task.num_nodes if task.num_nodes > 1 else None,
        "service": service,
        "container": container,
        **sections,
        "checkpoint": mounts.checkpoint_dir and {"dir": mounts.checkpoint_dir},
        "envs": envs,
        "secrets": _secrets(task, notes),
        "file_mounts": mounts.copies,
        "setup": setup,
        "run": run,
    }
    job = {key: value for key, value in job.items() if value}
    given_at_submit = {name: value or "" for name, value in envs.items()}
    validate(JobFile, Document(document.path, job | {"envs": given_at_submit}, document.lines))
    text = yaml.dump(job, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)
    return Conversion(text, list(dict.fromkeys(notes)))


def _port(task: _Task, document: Document, notes: list[str]) -> int | None:
    """The port that a service must be told of. None once `run` has been given SPOT_PORT."""
    if task.service is None:
        return None
    if task.num_nodes > 1:
        raise document.error(
            ("num_nodes",), "should be 1 beside service, since a replica has one machine here"
        )
    port = take_port(task.service, task.resources, document, notes)
    own, task.run = task.run, with_our_port(task.run, port, [task.setup, *task.envs.values()])
    return port if task.run == own else None


def _booleans(file: Path, names: set[str], notes: list[str]) -> dict[str, str]:
    """SkyPilot passes an unquoted `true` or `yes` as `True`. Our reader keeps no quotes."""
    found = {}
    content = file.read_bytes()[:MAX_FILE_BYTES] if names and file.is_file() else b""
    for root in yaml.compose_all(content, Loader=yaml.CSafeLoader):
        for name, node in _entries(_entries(root).get("envs")).items():
            if name in names and node.tag == "tag:yaml.org,2002:bool":
                found[name] = str(yaml.safe_load(node.value))
                if found[name] != node.value:
                    notes.append(f"envs: {shown(name)} became {found[name]}, as SkyPilot passes it")
    return found


def _entries(node: yaml.Node | None) -> dict[str, yaml.Node]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return {key.value: value for key, value in pairs}


def _volumes(task: _Task, notes: list[str]) -> dict[str, SkyMount]:
    """One that is there to be written to is treated as a new bucket."""
    notes += [
        f"volumes: {shown(path)} was left out; put its files in a bucket, under file_mounts"
        for path in task.volumes
        if not is_for_writing(path)
    ]
    return {path: SkyMount() for path in task.volumes if is_for_writing(path)}


def _container(image: str | None, task: _Task, notes: list[str]) -> str | dict[str, str] | None:
    """Takes the login's variables out of the task."""
    if not image or _PASSWORD not in task.envs | task.secrets:
        return image
    if _PASSWORD in task.envs:
        task.secrets[_PASSWORD] = task.envs.pop(_PASSWORD)
    names = ("SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_SERVER")
    values = [(task.envs.pop(name, None), task.secrets.pop(name, None)) for name in names]
    username, server = (plain or secret for plain, secret in values)
    if server and not image.startswith(f"{server}/"):
        image = f"{server}/{image}"
    if not username:
        notes.append(
            "container: the login was left out, since it has no user; "
            "convert again with --env SKYPILOT_DOCKER_USERNAME=NAME"
        )
        return image
    return {"image": image, "username": username, "password_secret": _PASSWORD}


def _show_all_gpus(task: _Task, accelerators: str | list[str], notes: list[str]) -> None:
    """A task that picked its card on a shared host would see no GPU on a machine of its own."""
    count = fewest(one_or_many(accelerators))
    picked = (task.envs.get(_VISIBLE_GPUS) or "").replace(" ", "").split(",")
    if count and any(re.fullmatch("[0-9]{1,4}", each) and int(each) >= count for each in picked):
        del task.envs[_VISIBLE_GPUS]
        notes.append(
            f"envs: {_VISIBLE_GPUS} was left out, because it names a GPU past the job's {count}"
        )


def _envs(task: _Task, notes: list[str]) -> tuple[dict[str, str | None], dict[str, str]]:
    """The job's `envs`, and those that the scripts must export, since we set their names too."""
    envs, exports = {}, {}
    for name, value in task.envs.items():
        label = f"envs: {shown(name)}"
        if name in task.secrets:
            continue
        if not is_our_variable(name) or not re.fullmatch(r"\w+", name, re.ASCII):
            envs[name] = value
            if value is None:
                notes.append(f"{label} has no value; give it with `submit --env`")
            if re.search("(TOKEN|KEY|PASSWORD|SECRET)$", name):
                notes.append(f"{label} would be stored as plain text; move it under secrets")
        elif value is None:
            notes.append(f"{label} has the value that we give it; for yours, use `convert --env`")
        else:
            exports[name] = value
            notes.append(f"{label} is a name that we set too, so the scripts now export your value")
    return envs, exports


def _secrets(task: _Task, notes: list[str]) -> list[str]:
    for name, value in task.secrets.items():
        step = "export it in the shell that submits"
        if value or task.envs.get(name):
            step = f"its value was not copied; {step}"
        elif value == "":
            step = f"it may not be empty; {step}, or take it off the list"
        notes.append(f"secrets: {shown(name)}: {step}")
    return list(task.secrets)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)

    def analyze_scalar(self, scalar: str) -> Any:
        # PyYAML would put a whole script on one quoted line because of a tab or a trailing space.
        analysis = super().analyze_scalar(scalar)
        tidy = super().analyze_scalar(re.sub("[ \t]", "x", scalar))
        analysis.allow_block = tidy.allow_block
        return analysis


_Dumper.add_representer(str, _Dumper.represent_text)
