"""The lines that give a converted task the programs that SkyPilot's machines have.

Each function takes `code`: the text of the task's scripts, and of those that they call.
"""

import re
from typing import NamedTuple

from supervisor.files.errors import shown

_UV_PATH = 'export PATH="$HOME/.local/bin:$PATH"'
# With --target, pip changes no environment, and a distribution's Python does not refuse.
_GET_UV = """\
if ! command -v uv >/dev/null; then
  python3 -m pip install -q --target ~/.uv uv || exit
  mkdir -p ~/.local/bin && ln -sf ~/.uv/bin/uv* ~/.local/bin && touch ~/.local/bin/env
fi"""
_CONDA_PATH = 'export PATH="$PATH:$HOME/miniconda3/condabin:/opt/conda/condabin"'
_GET_CONDA = """\
if ! command -v conda >/dev/null; then
  miniforge=https://github.com/conda-forge/miniforge/releases/latest/download
  curl -fsSL -o ~/miniforge.sh "$miniforge/Miniforge3-$(uname)-$(uname -m).sh" || exit
  bash ~/miniforge.sh -b -u -p ~/miniconda3 || exit
fi"""
# With -a the function is exported, so that `conda activate` works in the scripts that it calls.
_CONDA_FUNCTION = 'set -a; source "$(conda info --base)/etc/profile.d/conda.sh"; set +a'
# GCP's default image has NVIDIA's Container Toolkit, but no engine.
_GET_DOCKER = """\
if ! command -v docker >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y docker.io || exit
fi"""
# What an image of the task's choice may lack, with its package. SkyPilot adds most to any image.
_PACKAGES = {
    "curl": "curl",
    "git": "git",
    "patch": "patch",
    "pip": "python3-pip",
    "python": "python-is-python3",
    "rsync": "rsync",
    "sudo": "sudo",
    "wget": "wget",
}

_MAKES_AN_ENVIRONMENT = re.compile(r"\buv (?:venv|sync|run|init|add)\b|\bactivate\b|VIRTUAL_ENV")
_UV_SYSTEM = re.compile(r"(\buv pip (?:install|uninstall|sync)\b[^\n;&|]{0,500}?) --system(?!\S)")
_FILLS_PATH = re.compile(
    r"\bpip[3x]? +(?:-\S+ +){0,5}(?:install|sync)|activate|conda|PATH=|poetry|pixi"
)
_TORCH_PIN = re.compile(r"(?<![\w-])torch[>=0-9., ]{0,20}?(==|<=?) ?([12])\.([0-9]{1,2})([\w.+]*)")


class Machine(NamedTuple):
    num_nodes: int
    has_container: bool
    has_own_image: bool


class Tools:
    """`install` is for `setup` alone, and `activate` for both scripts."""

    def __init__(
        self, code: str, machine: Machine, *, is_partly_unread: bool, notes: list[str]
    ) -> None:
        self._code = code
        self._machine = machine
        self._notes = notes
        self._needed: set[str] = set()  # by our own lines
        self.paths: list[str] = []
        self.install: list[str] = []
        self.activate: list[str] = []
        self._uses_default_python = not machine.has_container and not (
            _MAKES_AN_ENVIRONMENT.search(code) or _names("conda|mamba", code)
        )
        old_torch = _old_torch(code) if self._uses_default_python else None
        # SkyPilot always has uv, so a script that we cannot read may count on it.
        may_use_uv = is_partly_unread and not machine.has_container
        if _names("uvx?", code) or may_use_uv or old_torch:
            self._add_uv()
        if _names("conda|mamba|source activate|miniconda3", code):
            self._add_conda()
        if needs_cuda_10(code):
            notes.append("the task's torch is built for CUDA 10, and for no GPU newer than a T4")
        if old_torch:
            self._add_older_python(*old_torch)
        elif _names("uv pip", code) and not machine.has_container:
            self._give_uv_an_environment()
        # A torchrun that nothing in the task can have put on PATH came with its cloud's image.
        is_provided = machine.has_container or is_partly_unread or _FILLS_PATH.search(code)
        if _names("(?<!run )(?<!/)torchrun", code) and not is_provided:
            self.install.append("command -v torchrun >/dev/null || pip install torch || exit")
            notes.append("the task calls torchrun without installing it, so setup installs torch")
        if _names("docker (?:run|build|pull|login)", code) and not machine.has_container:
            self.install.append(_GET_DOCKER)
        if _names("mpirun|mpiexec|horovodrun", code):  # SkyPilot's user is not root
            self.activate.append("export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1")

    def packages(self, *, clones: bool) -> list[str]:
        """The lines for the distribution's packages, which come before all others."""
        lines = []
        needed = self._needed | ({"git"} if clones else set())
        used = [tool for tool in _PACKAGES if tool in needed or _names(f"{tool}3?", self._code)]
        if used and (self._machine.has_container or self._machine.has_own_image):
            packages = " ".join(_PACKAGES[tool] for tool in used)
            lines += [
                f"if ! type {' '.join(used)} >/dev/null 2>&1; then",
                "  apt-get update -qq",
                f"  DEBIAN_FRONTEND=noninteractive apt-get install -y {packages}",
                "fi",
            ]
        # SkyPilot has fetched the package lists by now, and a fresh image has none.
        first_use = re.search(r"\bapt(?:-get)?(?: +-\S+){0,5} +(update|install)\b", self._code)
        if first_use and first_use[1] == "install":
            lines.append("apt-get update -qq")
        return lines

    def adapt(self, key: str, script: str) -> str:
        """The job's Python is a virtual environment, which `uv pip --system` would pass over."""
        if not self._uses_default_python or not _UV_SYSTEM.search(script):
            return script
        self._notes.append(f"{key}: `uv pip` lost its --system, and installs in the job's Python")
        return _UV_SYSTEM.sub(r"\1", script)

    def _add_uv(self) -> None:
        self._needed.add("pip")
        self.paths.append(_UV_PATH)
        self.install.append(_GET_UV)

    def _add_conda(self) -> None:
        self._needed.add("curl")
        self.paths.append(_CONDA_PATH)
        self.install.append(_GET_CONDA)
        self.activate.append(_CONDA_FUNCTION)
        if not self._machine.has_container:  # where SkyPilot leaves the image's Python in front
            self.activate.append("conda activate base")
        self._notes.append(
            "the task uses conda, so setup installs Miniforge if the image has none: its only "
            "default channel is conda-forge, and its base environment has a recent Python"
        )

    def _add_older_python(self, pin: str, newest: tuple[int, int]) -> None:
        version = "3.10" if newest >= (1, 11) else "3.8"
        make = f"uv venv -q --seed --python {version} ~/python{version}"
        self.install.append(f"[ -d ~/python{version} ] || {make} || exit")
        self.activate.append(f"source ~/python{version}/bin/activate")
        self._notes.append(
            f"{shown(pin)} has no build for Python 3.12, so the job gets Python {version}"
        )

    def _give_uv_an_environment(self) -> None:
        """In SkyPilot one is active from the start, and `uv pip` installs into that."""
        before = _MAKES_AN_ENVIRONMENT.split(self._code, maxsplit=1)[0]
        if before == self._code:
            self.activate.append('export UV_PYTHON="$(command -v python)"')
        elif "uv pip" in before or _UV_SYSTEM.search(self._code):
            self._notes.append(
                "no environment is active until the task activates one, and the system's Python "
                "is not the job's: give such a `uv pip` --python python, in place of any --system"
            )


def needs_cuda_10(code: str) -> bool:
    """Before 1.13, a plain `pip install torch` gave such a build."""
    old = _old_torch(code)
    return old is not None and old[1] < (1, 13) and not re.search(r"\bcu11[0-9]\b", code)


def _old_torch(code: str) -> tuple[str, tuple[int, int]] | None:
    """A requirement that only releases from before Python 3.12 meet, and the newest of those."""
    for pin in _TORCH_PIN.finditer(code):
        is_below = pin[1] == "<" and not pin[4].strip(".0")
        if (newest := (int(pin[2]), int(pin[3]) - is_below)) < (2, 2):
            return pin[0], newest
    return None


def _names(pattern: str, code: str) -> bool:
    """Whether it stands there as a word of its own, and not in a longer name such as uv.lock."""
    return bool(re.search(rf"(?<![\w.-])(?:{pattern})(?![\w.-])", code))
