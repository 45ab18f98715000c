"""Makes a file or folder from `submit --from` look like a checkpoint that was just fetched."""

import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workers.checkpoints import formats, outputs, resume_from
from workers.checkpoints.activity import Activity
from workers.checkpoints.formats import SEALS, Incomplete, Sealed
from workers.checkpoints.names import counts_saves, has_step, series_of, step_in
from workers.checkpoints.tree import Tree, by_owner, files_of, scan, without
from workers.storage.checkpoints.errors import RestoreFailed
from workers.storage.checkpoints.records import (
    CHECKPOINT,
    NO_CHECKPOINT,
    OUTPUT,
    Manifest,
    quoted,
    readable,
)
from workers.storage.protocol import CheckpointFormat, Commit

_NAME = re.compile(r"(?!\.\.?\Z)[^/\0]+")
_PRETRAINED = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_TRAINER_RESUMES_BY = re.compile(r"(optimizer|scheduler)\.pt|rng_state(_\d+)?\.pth")


class StartingPoint(NamedTuple):
    name: str
    # Creates that path, as a file or a folder. Raises RestoreFailed, or Abandoned once stopped.
    fetch: Callable[[Path, Callable[[], bool]], None]


def lay_out(
    start: StartingPoint, folder: Path, wanted: CheckpointFormat, stopped: Callable[[], bool]
) -> Manifest:
    """Fills the two empty folders under `folder`. The manifest is stored nowhere."""
    source = folder / "source"
    start.fetch(source, stopped)
    if source.is_dir() and not files_of(scan(source)):
        raise RestoreFailed(f"{start.name}, which the job is to start from, holds no files")
    name = start.name if _NAME.fullmatch(start.name) else "start"
    root = folder / (OUTPUT if wanted == "outputs" else CHECKPOINT)
    if wanted == "outputs":
        source.replace(root if source.is_dir() else root / name)
        return _describe(root, outputs.NAME, None, "outputs")
    if source.is_dir() and not _is_one_save(source, name):
        _stamp_in_order(source)
        if newest := _newest_save(source, wanted):
            source.replace(root)
            return _describe(root, *newest, wanted)
    step = step_in(name)
    if (trainers := _trainers_step(source)) is not None:
        step, name = trainers, f"checkpoint-{trainers}"  # the only name that Trainer looks for
    source.replace(root / name)
    _stamp_in_order(root)
    return _describe(root, name, step, wanted)


def _is_one_save(folder: Path, name: str) -> bool:
    """Otherwise it is taken for a whole CHECKPOINT_DIR."""
    names = set(os.listdir(folder))
    seals = names & SEALS.keys() - {"meta.pt"}
    if counts_saves(name) or name.endswith(".ckpt") or seals - {"trainer_state.json"}:
        return True
    # Trainer also leaves its state and the final model in the folder that holds its checkpoints.
    if seals and any(map(_TRAINER_RESUMES_BY.fullmatch, names)):
        return True
    if any(map(has_step, names)) or formats.find_sealed(scan(folder), "auto"):
        return False
    is_pretrained = bool(names & {"config.json", "adapter_config.json"}) and any(
        map(_PRETRAINED.fullmatch, names)
    )
    return bool(seals) or has_step(name) or is_pretrained


def _trainers_step(source: Path) -> int | None:
    save = Sealed(source.name, "huggingface", f"{source.name}/trainer_state.json")
    with suppress(Incomplete):
        return formats.examine(source.parent, scan(source.parent), save, 1, alone=True).step
    return None


def _stamp_in_order(root: Path) -> None:
    """Neither an archive nor a bucket keeps mtimes, by which trainers find their newest save."""
    places = {
        path: series_of(save).numbers if (save := series_of(path).save) else (math.inf,)
        for path in scan(root)
    }
    ages_s = {place: age for age, place in enumerate(sorted({*places.values()}, reverse=True), 1)}
    now = int(time.time())
    for path, place in places.items():
        os.utime(root / path, (now - ages_s[place],) * 2, follow_symlinks=False)


def _newest_save(root: Path, wanted: CheckpointFormat) -> tuple[str, int | None] | None:
    """With its step. It chooses as the agent does among a job's own files."""
    activity = Activity(root, tuple, quiet_s=0, is_alone=True)
    sealed = formats.find_sealed(activity.tree, "auto")
    whole = []
    for path, tree in by_owner(activity.tree, sealed).items():
        with suppress(Incomplete):
            whole.append(formats.examine(root, tree, sealed[path], 1, alone=True))
    loose: Tree = files_of(without(activity.tree, sealed))
    file = resume_from.choose(activity, loose, any_top_file=wanted == "file")
    if whole and not (wanted == "file" and file and "/" not in file):
        newest = max(
            whole,
            key=lambda save: (
                save.format == wanted,
                save.format == "marker",
                save.step or 0,
                series_of(save.path).numbers,
                save.path,
            ),
        )
        return newest.path, newest.step
    if file is None:
        return None
    path = resume_from.save_of(file)
    return path, resume_from.step_of(activity, path, loose)


def _describe(root: Path, path: str, step: int | None, wanted: CheckpointFormat) -> Manifest:
    now = time.time()
    commit = Commit(
        attempt=NO_CHECKPOINT.attempt,
        sequence=NO_CHECKPOINT.sequence,
        name=readable(path),
        size_bytes=sum(found.size_bytes for found in files_of(scan(root)).values()),
        saved_at=now,
        committed_at=now,
        step=step,
    )
    return Manifest(
        commit=commit,
        quoted_path=quoted(path),
        format=wanted,
        parts=(),
        peak_step=step,
        resumable=wanted != "outputs",
        proven=False,
    )
