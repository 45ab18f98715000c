"""Converts a SkyPilot task's `file_mounts` and `volumes`.

There, a job keeps its work by writing to a mounted bucket. Here nothing is mounted: one such path
becomes `checkpoint.dir`, others lead into $OUTPUT_DIR, and any other source is copied in.
"""

import posixpath
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import BeforeValidator, Field, ValidationError

from supervisor.files.errors import shown
from supervisor.files.fields import BUCKET_SCHEMES, one_or_many
from supervisor.files.job import is_url
from supervisor.files.job_sections import Checkpoint
from supervisor.files.skypilot_resources import SkySection

SKY_WORKDIR = "~/sky_workdir"

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}|\$([A-Za-z_]\w*)")
_AZURE_URL = re.compile(r"^https://([a-z0-9]{3,24})\.blob\.core\.windows\.net/([^/@]+)")
_STORE_SCHEMES = {"s3": "s3", "gcs": "gs", "azure": "az"}
_CHECKPOINTS = re.compile("(?i)checkpoint|ckpt")
_RESULTS = re.compile(r"(?i)\b(out|runs|logs|experiments)\b|output|result|artifact")
_OUTPUT_OPTION = re.compile(
    r"(?i)\b(?:out|(?:out|output|save|checkpoint|ckpt|results?)[-_]?(?:dir|path|folder)|output)"
    r"[= ]+[\"']?([\w~./${}-]{1,300})"
)
_MAX_PATH_CHARACTERS = 4096
# Folders in the workdir, for what `setup` writes to a mount.
_CHECKPOINT_FOLDER = "sky_checkpoint"
_SETUP_OUTPUTS = "sky_outputs"


class _Storage(SkySection):
    name: str | None = None
    source: Annotated[list[str], BeforeValidator(one_or_many)] = Field(default=[], max_length=100)
    store: str | None = None
    mode: str = "MOUNT"


SkyMount = Annotated[
    _Storage,
    BeforeValidator(
        lambda value: {"source": value, "mode": "COPY"} if isinstance(value, str) else value
    ),
]


@dataclass
class Mounts:
    """What the mounts became, with the lines that each script needs for that."""

    copies: dict[str, str] = field(default_factory=dict)
    checkpoint_dir: str | None = None
    setup: list[str] = field(default_factory=list)
    run: list[str] = field(default_factory=list)


def fill(text: str, envs: Mapping[str, str | None], label: str, notes: list[str]) -> str | None:
    """With the task's variables put in, as SkyPilot does. None if that leaves no path."""
    names = [braced or bare for braced, bare in _VARIABLE.findall(text)]
    declared = {name: envs[name] for name in names if name in envs}
    if len(text) + sum(len(declared.get(name) or "") for name in names) > _MAX_PATH_CHARACTERS:
        notes.append(f"{label} was left out, because {shown(text)} is too long for a path")
        return None
    filled = _VARIABLE.sub(lambda match: declared.get(match[1] or match[2], match[0]) or "", text)
    if None in declared.values() or re.fullmatch(r"\s*|\w+://(/.*)?", filled):
        options = [f"--env {name}=VALUE" for name, value in declared.items() if not value]
        step = f"convert again with {' '.join(options)}" if options else "give it a path"
        notes.append(f"{label} was left out, because {shown(text)} is not filled in; {step}")
        return None
    notes += [f"{label}: ${name} was filled in, and ignores `submit --env`" for name in declared]
    notes += [
        f"{label}: ${name} is not under envs, so it stays as written"
        for name in names
        if name not in declared
    ]
    return filled


def convert_mounts(
    mounts: Mapping[str, SkyMount],
    envs: Mapping[str, str | None],
    seen_by_setup: str,
    run: str,
    notes: list[str],
    *,
    serves: bool,
) -> Mounts:
    """`seen_by_setup` is the text from which `setup` could learn a path."""
    placed = {}
    for typed, mount in mounts.items():
        notes += mount.leftovers(f"file_mounts.{typed}.")
        in_home = re.sub(r"^\$(HOME|\{HOME\})(?=/)", "~", typed)
        if path := fill(in_home, envs, f"file_mounts: {shown(typed)}", notes):
            placed[posixpath.normpath(path)] = mount
    # A mount at the workdir's own path takes its place, and the others then lie inside that.
    if SKY_WORKDIR not in placed:
        placed = {path.removeprefix(f"{SKY_WORKDIR}/"): mount for path, mount in placed.items()}

    claims = {path: claim for path, mount in placed.items() if (claim := _claim(path, mount))}
    claims = {} if serves else claims  # a replica keeps nothing
    checkpoint = max(claims, key=claims.__getitem__, default=None)
    outputs = [path for path in claims if path != checkpoint and is_for_writing(path)]
    result = Mounts()
    for path, mount in placed.items():
        if path != checkpoint and path not in outputs:
            result.copies |= _copies(path, mount, envs, notes)
    # Tasks often read and write one mounted bucket, which is only a copy here.
    written = [] if serves else _OUTPUT_OPTION.findall(run)
    buckets = [path for path in result.copies if path in placed and _is_mounted(placed[path])]
    inside = None if checkpoint else _output_folder(written, buckets)
    if checkpoint:
        _keep_checkpoints(result, checkpoint, placed[checkpoint], seen_by_setup, notes)
    elif inside:
        _keep_part_of_copy(result, inside, notes)
    elif not serves:
        notes.append(
            "the task mounts no bucket to save in, so an eviction starts it over, and its files "
            "go with the machine: set checkpoint.dir to its trainer's folder, and write results "
            "to $OUTPUT_DIR. With no checkpoint it pages after checkpoint.page_after"
        )
    for path in outputs:
        below = "/" + re.sub(r"\W+", "-", path).strip("-") if len(outputs) > 1 else ""
        _keep_outputs(result, path, below, seen_by_setup, notes)
    notes += [
        f"run: {shown(value)} lies in a copy, and would be lost; "
        'write "$CHECKPOINT_DIR" or "$OUTPUT_DIR" in its place'
        for value in written
        if _lies_in(value, result.copies) and not _lies_in(value, [inside] if inside else [])
    ]
    return result


def _lies_in(path: str, folders: Collection[str]) -> bool:
    return any(PurePosixPath(path).is_relative_to(folder) for folder in folders)


def _output_folder(written: list[str], buckets: list[str]) -> str | None:
    """The first folder that is written to below a bucket's top. The top is the job's data."""
    for value in written:
        path = PurePosixPath(posixpath.normpath(re.sub(r"[^/]*\$.*", "", value)))
        folder = path.parent if path.suffix[1:].isalpha() else path
        if str(folder) not in buckets and _lies_in(str(folder), buckets):
            return str(folder)
    return None


def _keep_part_of_copy(result: Mounts, path: str, notes: list[str]) -> None:
    result.checkpoint_dir = _CHECKPOINT_FOLDER
    target, word = f'"$PWD"/{_CHECKPOINT_FOLDER}', _word(path)
    result.setup.append(f"[ ! -d {word} ] || [ -L {word} ] || mv {word} {target} || exit")
    result.setup += _link(path, target)
    notes.append(
        f"run: {shown(path)} is a link to {_CHECKPOINT_FOLDER}, which is now checkpoint.dir. It "
        "starts with what your bucket has there, and is stored in the deployment's bucket, not in "
        "yours. Fetch it with `supervisorctl pull --checkpoint`"
    )


def is_for_writing(path: str) -> bool:
    return bool(_CHECKPOINTS.search(path) or _RESULTS.search(path))


def _is_mounted(mount: SkyMount) -> bool:
    # A source that is only a variable may still turn out to be a bucket.
    is_local = any(each and not is_url(each) and each[0] != "$" for each in mount.source)
    return mount.mode.upper() != "COPY" and not is_local


def _claim(path: str, mount: SkyMount) -> int:
    """How likely it is that the job saves there. 0 is for a mount that it only reads."""
    if not _is_mounted(mount):
        return 0
    if _CHECKPOINTS.search(path):
        return 4
    # With no source the bucket starts empty, so it is there to be written to.
    is_new = not any(mount.source)
    if is_new and _CHECKPOINTS.search(mount.name or ""):
        return 3
    if _RESULTS.search(path):
        return 2
    return int(is_new and "data" not in path.lower())


def _keep_checkpoints(
    result: Mounts, path: str, mount: SkyMount, seen_by_setup: str, notes: list[str]
) -> None:
    label = f"file_mounts: {shown(path)}"
    result.checkpoint_dir = path
    is_in_setup = _mentions(path, seen_by_setup)
    # Outside the workdir, checkpoint.dir has to be empty after `setup`.
    if (is_in_setup and path.startswith(("/", "~"))) or not _may_hold_checkpoints(path):
        result.checkpoint_dir = _CHECKPOINT_FOLDER
        result.setup += _link(path, f'"$PWD"/{_CHECKPOINT_FOLDER}')
        label += f" is a link to {_CHECKPOINT_FOLDER}, which"
    notes.append(
        f"{label} is now checkpoint.dir: it outlives evictions in the deployment's bucket, but "
        "for the older saves of a series. Fetch it with `supervisorctl pull --checkpoint`"
    )
    step = "; `submit --from URL` starts it from there" if any(mount.source) else ""
    notes.append(
        f"file_mounts: {shown(path)} starts empty, and your own storage is neither read nor "
        f"written{step}"
    )
    if is_in_setup:
        notes.append(f"setup: {shown(path)} is restored only after setup, in place of what it left")


def _may_hold_checkpoints(path: str) -> bool:
    try:
        Checkpoint(dir=path)
    except ValidationError:
        return False
    return True


def _keep_outputs(
    result: Mounts, path: str, below: str, seen_by_setup: str, notes: list[str]
) -> None:
    target = f'"$OUTPUT_DIR"{below}'
    result.run += _link(path, target)
    if _mentions(path, seen_by_setup):  # which comes before there is an $OUTPUT_DIR
        result.setup += _link(path, f'"$PWD"/{_SETUP_OUTPUTS}{below}')
        result.run.append(f"cp -Rn {_SETUP_OUTPUTS}{below}/. {target}")
    notes.append(
        f"file_mounts: {shown(path)} is now a link to $OUTPUT_DIR{below}, which starts empty and "
        "is restored only with a checkpoint. Fetch it with `supervisorctl pull`"
    )


def _mentions(path: str, text: str) -> bool:
    tail = re.sub("^~", "", path)  # whichever way the text spells the home folder
    start = "" if tail != path else r"(?<![\w.-])"
    return bool(re.search(rf"{start}{re.escape(tail)}(?![\w.-])", text))


def _word(path: str) -> str:
    word = "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)
    return f"./{word}" if path.startswith("-") else word


def _link(path: str, target: str) -> list[str]:
    word = _word(path)
    # Given a real folder, `ln` would put the link inside it, and nothing would be stored.
    return [
        f"if [ -d {word} ] && [ ! -L {word} ]; then rmdir {word} || exit; fi",
        f'mkdir -p {target} "$(dirname {word})" && ln -sfn {target} {word} || exit',
    ]


def _copies(
    path: str, mount: SkyMount, envs: Mapping[str, str | None], notes: list[str]
) -> dict[str, str]:
    label = f"file_mounts: {shown(path)}"
    typed = [source for source in mount.source if source]
    if not typed and mount.name and (scheme := _STORE_SCHEMES.get((mount.store or "").lower())):
        typed = [f"{scheme}://{mount.name}"]
    if not typed:
        notes.append(f"{label} has no source to copy and was left out; give its bucket's address")
    filled = (fill(source, envs, label, notes) for source in typed)
    sources = [_AZURE_URL.sub(r"az://\2@\1", source) for source in filled if source]
    if not sources:
        return {}
    if is_url(sources[0]) and sources[0].partition("://")[0] not in BUCKET_SCHEMES:
        notes.append(f"{label} was left out: only s3://, gs:// and az:// can be copied")
        return {}
    if mount.mode.upper() != "COPY":
        notes.append(
            f"{label} is copied in whole before setup, not mounted: it must fit on the disk, and "
            "what the job writes there is not kept"
        )
    if is_url(sources[0]):
        notes.append(f"{label} is read with the machine's identity, not with your credentials")
    elif mount.name:
        notes.append(f"{label} is uploaded with the job, up to 1 GiB; its named bucket is unused")
    if len(typed) == 1:
        return {path: sources[0]}
    return {f"{path}/{PurePosixPath(source).name}": source for source in sources}
