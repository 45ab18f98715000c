"""Converts a SkyPilot task's `workdir`, and reads the uploaded scripts that the task calls."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from supervisor.files.errors import shown
from supervisor.files.job import MAX_TEXT_BYTES, is_url
from supervisor.files.skypilot_mounts import SKY_WORKDIR, SkyMount, fill
from supervisor.files.skypilot_resources import SkySection

_MAX_SCRIPTS = 20
_IGNORE_FILES = (".gitignore", ".skyignore")
_GIT_COMMAND = re.compile(r"(?<![\w.-])git +(?:-[Cc] +\S+ +|--[\w-]+ +)?([a-z-]+)( +install)?")
_GIT_COMMANDS = {
    "add", "apply", "branch", "checkout", "commit", "describe", "diff", "fetch", "lfs", "log",
    "ls-files", "merge", "pull", "push", "remote", "reset", "restore", "rev-list", "rev-parse",
    "show", "stash", "status", "submodule", "switch", "tag",
}  # fmt: skip
_NEEDS_GIT = re.compile(r"\bdvc (?:exp|pull|push|repro)\b|\bpre-commit ")
_VERSION_FROM_GIT = re.compile("setuptools[-_]scm|hatch-vcs|versioneer|dynamic-versioning")


class SkyRepository(SkySection):
    url: str
    ref: str | None = None


def without_comments(script: str) -> str:
    return re.sub(r"(?<!\S)#.*", "", script)


class Workdir:
    def __init__(
        self,
        given: str | SkyRepository | None,
        mounts: Mapping[str, SkyMount],
        task_file: Path,
        envs: Mapping[str, str | None],
        notes: list[str],
    ) -> None:
        self._notes = notes
        self.path = fill(given, envs, "workdir", notes) if isinstance(given, str) else None
        self._url = self._ref = None
        if isinstance(given, SkyRepository):
            notes += given.leftovers("workdir.")
            self._url = fill(given.url, envs, "workdir.url", notes)
            self._ref = given.ref and fill(given.ref, envs, "workdir.ref", notes)
        # SkyPilot starts a relative path where `sky` runs, which is often beside the task.
        self._starts = (Path(), task_file.parent)
        self._folders = self._find_folders(self.path) if self.path else []
        self._mounted = [
            (path.rstrip("/"), folder)
            for path, mount in mounts.items()
            for source in mount.source[:1]
            for folder in self._find_folders(source)
        ]

    def called_by(self, script: str) -> tuple[str, list[str]]:
        """The text of the scripts and requirements that `script` leads to; scripts not found."""
        texts, missing = [script], []
        seen: set[str] = set()
        for text in texts:
            words = re.findall(r"[\w./~$-]+", text)
            names = [word for word in words if _is_script(word) or _is_requirements(word)]
            names += ["Makefile"] if re.search(r"(?m)(?:^|[;&]) {0,40}make\b", text) else []
            for name in dict.fromkeys(name.rpartition("sky_workdir/")[2] for name in names):
                if name in seen or len(seen) >= _MAX_SCRIPTS:
                    continue
                seen.add(name)
                if (found := self._read_script(name, text)) is not None:
                    texts.append(without_comments(found))
                elif not _is_requirements(name):
                    missing.append(name)
        return "\n".join(texts[1:]), missing

    def clone(self, copies: Mapping[str, str]) -> list[str]:
        """The lines that fetch a workdir which is a repository."""
        if not self._url:
            return []
        self._notes.append(
            "workdir: setup clones it on each new machine, with none of your credentials; "
            "name a commit there, or an eviction may bring newer code"
        )
        url, ref = shlex.quote(self._url), shlex.quote(self._ref or "HEAD")
        if all(path.startswith(("/", "~")) for path in copies):
            return [f"git clone -q -- {url} . && git checkout -q {ref} -- || exit"]
        # Git clones only into an empty folder, and the mounts' files must stay as they are.
        return [
            f"git clone -q -- {url} .clone && git -C .clone checkout -q {ref} -- || exit",
            "cp -Rn .clone/. .; rm -rf .clone",
        ]

    def history(self, scripts: str) -> dict[str, str]:
        """A mount of `.git` if the task needs one. SkyPilot uploads it, and we do not."""
        if not self.path:
            return {}
        is_there = any(os.path.isdir(folder / ".git") for folder in self._folders)
        is_link = any(os.path.isfile(folder / ".git") for folder in self._folders)
        source = os.path.join(self.path, ".git").removeprefix("./")
        builds = (self._read(name) or "" for name in ("pyproject.toml", "setup.py"))
        is_needed = (
            _uses_git(scripts)
            or bool(_NEEDS_GIT.search(scripts))
            or any(map(_VERSION_FROM_GIT.search, builds))
        )
        if is_needed and (is_there or not self._folders):
            self._notes.append("workdir: the task needs .git, so that is a mount, of up to 1 GiB")
            return {".git": source}
        if is_there:
            self._notes.append(
                "workdir: .git is not uploaded; if your code reads it, "
                f"add `.git: {shown(source)[1:-1]}` to file_mounts"
            )
        elif is_needed:
            why = "names a repository elsewhere" if is_link else "was not found in it"
            self._notes.append(f"workdir: the task uses git, but .git {why}, and is not uploaded")
        return {}

    def review(self, copies: Mapping[str, str]) -> None:
        local = [each for each in (self.path, *copies.values()) if each and not is_url(each)]
        if any(not each.startswith(("/", "~")) for each in local):
            self._notes.append("relative paths start at the job file: save it where you ran `sky`")
        if self._read(".skyignore") is not None:
            self._notes.append(
                "workdir: .gitignore decides what is uploaded, and .skyignore is not read; move "
                "its lines there, and name ignored files that the job needs under file_mounts"
            )
        for path, source in copies.items():
            folders = [] if is_url(source) else self._find_folders(source)
            if any(os.path.exists(each / name) for each in folders for name in _IGNORE_FILES):
                self._notes.append(f"file_mounts: {shown(path)} now includes its ignored files")
        if not (self.path or self._url or copies):
            self._notes.append("nothing is uploaded; add a workdir if you gave `sky` --workdir")
        if SKY_WORKDIR in copies and (self.path or self._url):
            self._notes.append(f"workdir: the mount at {SKY_WORKDIR} hides it; keep one of them")

    def _find_folders(self, path: str) -> list[Path]:
        with suppress(ValueError):  # a NUL, which the job file's own check reports
            folders = (start / os.path.expanduser(path) for start in self._starts)
            return [folder for folder in folders if os.path.isdir(folder)]
        return []

    def _read(self, name: str) -> str | None:
        return _first_text(folder / name for folder in self._folders)

    def _read_script(self, name: str, caller: str) -> str | None:
        """It is in the workdir, below a mount's path, or in a mount that its caller enters."""
        is_relative = not name.startswith(("/", "~"))
        paths = [folder / name for folder in self._folders if is_relative]
        for path, folder in self._mounted:
            if name.startswith(f"{path}/"):
                paths.append(folder / name.removeprefix(path).lstrip("/"))
            elif is_relative and f"cd {path}" in caller:
                paths.append(folder / name)
        return _first_text(paths)


def _first_text(paths: Iterable[Path]) -> str | None:
    for path in paths:
        with suppress(OSError, ValueError):
            if path.is_file():
                with path.open(errors="replace") as file:
                    return file.read(MAX_TEXT_BYTES)
    return None


def _is_script(word: str) -> bool:
    is_setting = word.endswith(("/conda.sh", "/mamba.sh")) or word.startswith("/etc/")
    return word[1:].endswith(".sh") and not word.startswith("//") and not is_setting


def _is_requirements(word: str) -> bool:
    return "requirements" in word and word.endswith((".txt", ".lock"))


def _uses_git(scripts: str) -> bool:
    for command, install in _GIT_COMMAND.findall(scripts):
        if command in ("clone", "init"):
            return False  # what follows is most likely about that repository
        if command in _GIT_COMMANDS and not install:
            return True
    return False
