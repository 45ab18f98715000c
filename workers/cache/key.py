"""Names a cache by all that decides what `setup` makes."""

import os
import platform
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from workers.checkpoints.tree import stat_of, walk
from workers.storage.checkpoints.records import digest_of
from workers.storage.protocol import Boot, Caching, Task

MAX_SCRIPT_BYTES = 1 << 20
# Programs that run a file without being given its name.
_RUNS_UNNAMED = {"make": "Makefile", "just": "justfile", "pip": "setup.py", "pip3": "setup.py"}


def cache_key(
    boot: Boot, task: Task, caching: Caching, workdir: Path, mounted: Sequence[str] = ()
) -> str:
    """For a member of a group, `workdir` must hold the job's code.

    `mounted` has a fingerprint of each mount that another job has stored.
    """
    variables = task.envs | {"SPOT_NUM_GPUS": str(boot.gpus)}
    if task.array_index is not None:
        variables = _read_by_setup(variables, task, caching.swept, workdir)
    image = task.container.image if task.container else (boot.cloud, caching.image_id, _system())
    # An extension that was compiled for one GPU imports on another, and then crashes the job.
    hardware = platform.machine(), boot.accelerator
    inputs = (task.setup, task.workdir_archive, task.mounts, caching.paths, variables, image)
    return digest_of(msgspec.json.encode((*inputs, hardware, *mounted), order="sorted")).hex()[:32]


def _system() -> tuple[str, ...]:
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        return release["ID"], release.get("VERSION_ID", "")
    return (platform.system(),)


def _read_by_setup(
    variables: dict[str, str], task: Task, swept: tuple[str, ...], workdir: Path
) -> dict[str, str]:
    """Members would share nothing if all that tells them apart counted.

    A swept variable that neither script names still counts: some tool may read it, such as pip.
    """
    files, root = defaultdict(list), workdir.resolve()
    for path, found in walk(workdir):
        file = workdir / path
        if found.kind == "link" and (target := Path(os.path.realpath(file))).is_relative_to(root):
            found = stat_of(target) or found
        if found.kind == "file" and found.size_bytes <= MAX_SCRIPT_BYTES:
            is_package = file.name in ("__init__.py", "__main__.py")
            files[f"{file.parent.name}.py" if is_package else file.name].append(file)
    in_setup, in_run = (_words_in_reach(script, files) for script in (task.setup or "", task.run))
    only_for_run = set(swept) & in_run - in_setup
    ours = {"SPOT_JOB_ID": task.job, "SPOT_ARRAY_INDEX": str(task.array_index)}
    return {name: value for name, value in variables.items() if name not in only_for_run} | {
        name: value for name, value in ours.items() if name in in_setup
    }


def _words_in_reach(script: str, files: dict[str, list[Path]]) -> set[str]:
    """Those of the script, of the files and Python modules that it names, and so on."""
    words: set[str] = set()
    unread, texts = dict(files), [script]
    while texts:
        text = texts.pop()
        found = set(re.findall(r"\w+", text))
        words |= found
        names = {*re.findall(r"[\w.+-]+", text), *(f"{word}.py" for word in found)}
        names |= {name for program, name in _RUNS_UNNAMED.items() if program in found}
        for name in names & unread.keys():
            texts += (path.read_text("utf-8", "replace") for path in unread.pop(name))
    return words
