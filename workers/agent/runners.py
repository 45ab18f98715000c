"""The two places where a job's scripts can run: on the machine, or in the job's container."""

import hashlib
import os
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from workers.agent import nursery
from workers.agent.command import BASH, Command, for_bash
from workers.agent.fetching import SetupFailed, mount_path
from workers.agent.nursery import Launch
from workers.agent.venue import VISIT_LABEL, Venue
from workers.agent.workspace import Workspace
from workers.clouds.base import own_cloud
from workers.machine import cuda, engine, gpus, python_env
from workers.machine.host import Host
from workers.storage.protocol import Boot, Container, Task

ENGINE_LIMIT_S = 120
PULL_LIMIT_S = 3600


class RegistryError(SetupFailed):
    """Worth a few more tries: a registry's outage looks much like a wrong name."""


class Runner:
    """Runs scripts straight on the machine."""

    def __init__(self, workspace: Workspace, host: Host | None = None) -> None:
        self._workspace = workspace
        self._host = host
        self.image_id = ""  # of the container, once it is fetched
        self._tag = hashlib.sha256(bytes(workspace.root)).hexdigest()[:16] + "/"

    def fetch(self) -> None:
        """Slow work that needs none of the job's files. Raises SetupFailed or Unfit."""

    def prepare(self) -> None:
        """Once those are in place, and again if `setup` must start over. Raises as `fetch` does."""
        if self._host:
            python_env.provide(self._host, self._workspace.python_env)

    def kill_leftovers(self) -> None:
        """End whatever an earlier run of the agent started."""
        nursery.kill_all(self._tag)

    def remove(self) -> None:
        """Delete what it made outside the workspace."""

    def launch(self, label: str, script: str, variables: dict[str, str]) -> Launch:
        env = self._workspace.machine_variables()
        if self._host:
            env = cuda.without_demoted(self._host, env)
        if (programs := self._workspace.python_env / "bin").is_dir():
            # Not VIRTUAL_ENV too, or uv and Poetry would prefer it to the job's own `.venv`.
            env["PATH"] = f"{programs}{os.pathsep}{env['PATH']}"
        return Launch(
            argv=[*BASH, for_bash(script)],
            env=env | variables,
            cwd=str(self._workspace.workdir),
            tag=f"{self._tag}{label}/",
        )

    def venue(self, variables: dict[str, str]) -> Venue:
        launch = self.launch(VISIT_LABEL, "", variables)
        return Venue(cwd=launch.cwd, env=launch.env, tag=launch.tag)

    def root(self, command: Command) -> psutil.Process | None:
        """The process at the top of the script's tree."""
        return command.root

    def pids(self, command: Command) -> list[int]:
        return command.pids()


class ContainerRunner(Runner):
    """One container serves the instance. It is started anew for `setup` and for each attempt.

    So what `setup` installs stays, and no process survives from one start to the next. Its first
    process is a shell that takes the variables and the script from standard input, which keeps
    secrets off every command line and out of the engine's records.
    """

    def __init__(
        self,
        workspace: Workspace,
        boot: Boot,
        task: Task,
        container: Container,
        secrets: dict[str, str],
        host: Host | None = None,
    ) -> None:
        super().__init__(workspace, host)
        self._container = container
        self._registry = _registry(container.image)
        self._mounts = task.mounts
        self._boot = boot
        self._password = secrets.get(container.password_secret or "")
        self._name = f"spot-{boot.instance}"
        self._root: psutil.Process | None = None
        path = workspace.machine_variables()["PATH"]
        found = (shutil.which(name, path=path) for name in engine.ENGINES)
        self._engine = next(filter(None, found), "")

    def fetch(self) -> None:
        if self._host:
            self._engine = engine.provide(self._host)
        if not self._engine:
            raise SetupFailed(
                "the job names a container, but the machine has neither docker nor podman;"
                " install one of them"
            )
        inspect = ("image", "inspect", "--format", "{{.Id}}", "--", self._container.image)
        if not self._try(*inspect):
            self._pull()
        self.image_id = self._try(*inspect).strip().removeprefix("sha256:")

    def prepare(self) -> None:
        for inside, outside in self._workspace.container_folders.items():
            if not outside.exists():
                self._copy_from_image(inside, outside)
        self.remove()
        self._call("create", *self._create_options(), "--", self._container.image, "-s")

    def kill_leftovers(self) -> None:
        self._try("kill", self._name)
        super().kill_leftovers()

    def remove(self) -> None:
        self._try("rm", "--force", self._name)

    def launch(self, label: str, script: str, variables: dict[str, str]) -> Launch:
        lines = _preamble(variables)
        for link, target in self._workspace.container_links.items():
            folder, name, to = (shlex.quote(str(path)) for path in (link.parent, link, target))
            lines.append(
                f"mkdir -p {folder}; rmdir {name} 2>/dev/null; ln -sfT {to} {name} || exit"
            )
        # In a subshell: a container's first process ignores signals that it has no handler for.
        lines += [
            shlex.join(["set", "--", "sh", "-e", "-c", script]),
            f"command -v bash >/dev/null && set -- {shlex.join([*BASH, for_bash(script)])}",
            'exec 2>/dev/null; (exec "$@" </dev/null 2>&1); exit $?\n',
        ]
        return Launch(
            argv=[self._engine, "start", "--attach", "--interactive", self._name],
            env=self._workspace.machine_variables(),
            cwd=str(self._workspace.root),
            tag=f"{self._tag}{label}/",
            input="\n".join(lines),
            kill_argv=[self._engine, "kill", self._name],
        )

    def venue(self, variables: dict[str, str]) -> Venue:
        return Venue(
            cwd=str(self._workspace.workdir),
            env=self._workspace.machine_variables(),
            tag=f"{self._tag}{VISIT_LABEL}/",
            engine=self._engine,
            container=self._name,
            preamble="\n".join(_preamble(variables)),
        )

    def root(self, command: Command) -> psutil.Process | None:
        if self._root is None or not nursery.is_alive(self._root):
            self._root = None
            with suppress(ValueError, psutil.Error):
                pid = int(self._try("inspect", "--format", "{{.State.Pid}}", self._name))
                # An engine in a virtual machine names a process there, and some stranger here.
                if pid and nursery.has_tag(process := psutil.Process(pid), self._tag):
                    self._root = process
        return self._root

    def pids(self, command: Command) -> list[int]:
        with suppress(psutil.Error):
            if command.code is None and (root := self.root(command)):
                processes = root, *root.children(recursive=True)
                return [process.pid for process in processes if not nursery.is_visitor(process)]
        return []

    def _create_options(self) -> list[str]:
        workspace = self._workspace
        is_podman = Path(self._engine).name == "podman"
        # The agent's own user, which podman calls root: the two share files and signals.
        user = "0:0" if is_podman else f"{os.getuid()}:{os.getgid()}"
        options = [
            f"--name={self._name}",
            "--interactive",
            "--entrypoint=sh",
            "--network=host",
            "--ipc=host",  # data loaders and NCCL need far more shared memory than the default
            "--pids-limit=-1",  # podman's default of 2048 counts every thread of every loader
            f"--user={user}",
            "--security-opt=label=disable",
            "--log-driver=none",  # the engine's own log would hold secrets unmasked, and unbounded
            f"--env={nursery.TAG_VARIABLE}={self._tag}container/",
            f"--workdir={workspace.workdir}",
            _bind(workspace.shared, workspace.shared),
        ]
        for mount in self._mounts:
            outside = mount_path(mount, workspace.workdir)
            if not Path(os.path.normpath(outside)).is_relative_to(workspace.shared):
                in_home = mount.path.startswith("~/")
                options.append(
                    _bind(outside, Path("/root", mount.path[2:]) if in_home else outside)
                )
        options += (_bind(out, inside) for inside, out in workspace.container_folders.items())
        if self._boot.gpus:
            options += self._gpu_options(is_podman)
        if self._host:
            options += _passing_in(engine.own_paths(self._host, self._boot.network_paths))
        if self._boot.gpus or self._boot.network_paths:
            options.append("--ulimit=memlock=-1:-1")  # both pin their buffers
        return options

    def _gpu_options(self, is_podman: bool) -> list[str]:
        host = self._host
        if host and not gpus.is_nvidia(host, self._boot.accelerator):
            return _passing_in(engine.other_accelerators(host, self._boot.accelerator))
        if host is None or engine.has_gpu_toolkit(host, self._engine):
            return ["--device=nvidia.com/gpu=all" if is_podman else "--gpus=all"]
        return _passing_in(engine.nvidia_driver(host))

    def _copy_from_image(self, inside: Path, outside: Path) -> None:
        """Or the mount would hide what the image has there, if it has anything."""
        outside.mkdir(parents=True)
        self.remove()
        self._call("create", f"--name={self._name}", "--entrypoint=sh", "--", self._container.image)
        with suppress(SetupFailed):
            self._call("cp", f"{self._name}:{inside}/.", str(outside), limit_s=PULL_LIMIT_S)

    def _pull(self) -> None:
        """With the job's password, then the machine's identity, then the machine's own logins.

        The password may be a token that has expired since the job was submitted.
        """
        image = self._container.image
        problems = []
        for how, find_login in (
            ("", self._jobs_login),
            ("as the machine's identity, ", self._clouds_login),
        ):
            try:
                if login := find_login():
                    return self._pull_as(*login)
            except (SetupFailed, OSError, ValueError) as error:
                problems.append(f"{how}{error}")
        if self._password is None:
            try:
                return self._pull_with({})
            except SetupFailed as error:
                problems = problems or [str(error)]
        raise RegistryError(f"cannot get the image {image}: {'; '.join(problems)}")

    def _jobs_login(self) -> tuple[str, str] | None:
        return None if self._password is None else (self._container.username or "", self._password)

    def _clouds_login(self) -> tuple[str, str] | None:
        return own_cloud(self._boot).registry_login(self._registry) if self._host else None

    def _pull_as(self, user: str, password: str) -> None:
        """The login is kept in a folder of its own, for as long as the pull takes."""
        folder = self._workspace.downloads / "registry"
        env = {"DOCKER_CONFIG": str(folder), "REGISTRY_AUTH_FILE": f"{folder}/config.json"}
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            login = ("login", f"--username={user}", "--password-stdin", "--", self._registry)
            self._call(*login, env=env, stdin=password)
            self._pull_with(env)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _pull_with(self, env: dict[str, str]) -> None:
        image = _qualified(self._container.image)
        self._call("pull", "--quiet", "--", image, env=env, limit_s=PULL_LIMIT_S)

    def _try(self, *arguments: str) -> str:
        with suppress(SetupFailed):
            return self._call(*arguments)
        return ""

    def _call(
        self,
        *arguments: str,
        env: dict[str, str] | None = None,
        stdin: str = "",
        limit_s: float = ENGINE_LIMIT_S,
    ) -> str:
        command = f"`{Path(self._engine).name} {arguments[0]}`"
        try:
            result = subprocess.run(
                [self._engine, *arguments],
                env=self._workspace.machine_variables() | (env or {}),
                input=stdin,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=limit_s,
            )
        except subprocess.TimeoutExpired as error:
            raise SetupFailed(f"{command} took more than {limit_s:g} s") from error
        except OSError as error:
            raise SetupFailed(f"cannot run {command}: {error}") from error
        if result.returncode:
            last_line = result.stderr.strip().rpartition("\n")[2]
            raise SetupFailed(f"{command} failed: {last_line}")
        return result.stdout


def _preamble(variables: dict[str, str]) -> list[str]:
    """Shell lines that give a process in the container the job's environment."""
    return [
        *(f"export {shlex.quote(f'{name}={value}')}" for name, value in variables.items()),
        *(
            f'[ ! -d {folder} ] || export {name}="${{{name}:+${name}:}}{folder}"'
            for name, folder in engine.DRIVER_PATHS.items()
        ),
        # Docker 29 starts at 1,024, too few for a data loader. Not the engine's --ulimit, which
        # fails where it may not raise a hard limit.
        'ulimit -n "$(ulimit -Hn)" 2>/dev/null',
    ]


def _passing_in(parts: engine.Parts) -> list[str]:
    return [
        *(f"--device={device}" for device in parts.devices),
        *(f"{_bind(outside, inside)},readonly" for inside, outside in parts.files.items()),
    ]


def _bind(outside: Path, inside: Path) -> str:
    """Both engines read this option as a line of CSV."""
    fields = (f"source={outside}", f"target={inside}")
    return "--mount=type=bind," + ",".join('"' + f.replace('"', '""') + '"' for f in fields)


def _registry(image: str) -> str:
    host, slash, _ = image.partition("/")
    return host if slash and ("." in host or ":" in host or host == "localhost") else "docker.io"


def _qualified(image: str) -> str:
    """Podman does not assume Docker Hub for a name with no registry."""
    registry = _registry(image)
    return image if image.startswith(f"{registry}/") else f"{registry}/{image}"
