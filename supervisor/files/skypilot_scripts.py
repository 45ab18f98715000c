"""Gives a converted task's scripts the shell, tools and variables that SkyPilot gave them.

All of it is lines at the top of `setup` and `run`, which the user can read and delete. The agent
knows nothing of SkyPilot.
"""

import re
import shlex
from collections.abc import Collection, Mapping

from supervisor.files.errors import shown
from supervisor.files.skypilot_mounts import SKY_WORKDIR, Mounts
from supervisor.files.skypilot_tools import Machine, Tools
from supervisor.files.skypilot_workdir import Workdir, without_comments

# SkyPilot's scripts carry on past a command that fails, and were written to count on that.
_LENIENT = "set +e +o pipefail"
# SkyPilot's shell is interactive. Root's .bashrc on Ubuntu returns at once unless PS1 is set.
_BASHRC = "PS1='$ '; [ ! -f ~/.bashrc ] || source ~/.bashrc"
_TRUST_NEW_HOSTS = r"printf '\nHost *\n  StrictHostKeyChecking accept-new\n' >> ~/.ssh/config"
_BOUNDARY = "# The task's own script:"
# Our scripts are on their shell's command line, where a search for a process would find them.
_FROM_A_FILE = """\
if [ -n "$BASH_EXECUTION_STRING" ]; then  # or a search by command line finds this shell too
  printf %s "$BASH_EXECUTION_STRING" > ~/.sky_{key} && exec bash ~/.sky_{key}
fi"""
_SEARCHES_COMMAND_LINES = re.compile(
    r"\bp(?:kill|grep)\b.{0,40}? (?:-\w{0,3}f|--full)|\bps +-?[ae]"
)

_JOB_ID = '"$SPOT_JOB_ID"'
_RUN_VARIABLES = {
    "SKYPILOT_TASK_ID": _JOB_ID,
    "SKYPILOT_NODE_RANK": '"$NODE_RANK"',
    "SKYPILOT_NODE_IPS": '"$SPOT_NODE_IPS"',
    "SKYPILOT_NUM_NODES": '"$NUM_NODES"',
    "SKYPILOT_NUM_GPUS_PER_NODE": '"$SPOT_NUM_GPUS"',
}
# These are exported only to a script that names them.
_FORMER_NAMES = {
    "SKY_NODE_RANK": '"$NODE_RANK"',
    "SKY_NODE_IPS": '"$SPOT_NODE_IPS"',
    "SKY_NUM_GPUS_PER_NODE": '"$SPOT_NUM_GPUS"',
}
_RARE_VARIABLES = {
    "SKYPILOT_JOB_ID": _JOB_ID,
    "SKY_JOB_ID": _JOB_ID,
    "SKYPILOT_TASK_IDS": _JOB_ID,
    "SKYPILOT_MANAGED_JOB_ID": _JOB_ID,
    "SKYPILOT_INTERNAL_JOB_ID": _JOB_ID,
    "SKYPILOT_JOB_RANK": '"${SPOT_ARRAY_INDEX:-0}"',
    "SKYPILOT_NUM_JOBS": '"${SPOT_ARRAY_SIZE:-1}"',
}

_NEEDS_SSH = re.compile(r"\b(?:mpirun|mpiexec|horovodrun|hostfile|pdsh)\b|(?<![\w./-])ssh ")
# What a task may count on and does not get, with what to say about it.
_MISSING = {
    r"/home/(?:ubuntu|gcpuser|azureuser|sky)\b|\bch(?:own|sh)\b.{0,40}? (?:ubuntu|gcpuser)\b": (
        "belongs to SkyPilot's user, but scripts run as root here; write ~ or $USER"
    ),
    r"sky_templates|sky_logs|\.sky/|skypilot-runtime|sky-user-env": (
        "is one of SkyPilot's own folders, which this machine does not have"
    ),
    r"/opt/conda\b": "is there only if the image has it; otherwise conda is in ~/miniconda3",
    r"\bsky (?:launch|exec|jobs|serve|down|stop|status|logs)\b": (
        "calls SkyPilot, which is not installed"
    ),
    r"\b(?:aws s3|gsutil|gcloud|azcopy|az storage|rclone)\b": (
        "must be in the image, and has the machine's identity and not your credentials"
    ),
    r"\b(?:singularity|apptainer|srun|sbatch|module load|kubectl)\b": (
        "is your cluster's software, which a cloud's machine does not have"
    ),
    r"\bppa:[\w/.-]{1,100}": "must have packages for the image's Ubuntu, which may be a newer one",
    r"\bcuda-compat-[\d-]{1,8}": "suits an older driver, and may keep CUDA from starting on ours",
    r"\bdocker (?:run|compose)\b": (
        "starts processes that get no save signal; name the image under container instead"
    ),
    r"\b(?:sleep infinity|tail -f /dev/null)\b": (
        "never ends, so the machine is billed until you cancel; set policy.max_runtime"
    ),
}


def _ssh(mounts: Mounts) -> list[str]:
    """SkyPilot turns off the question about a new host, to which a script cannot say yes."""
    has_key = any(path == "~/.ssh" or path.startswith("~/.ssh/") for path in mounts.copies)
    return [_TRUST_NEW_HOSTS] if has_key else []


class Scripts:
    def __init__(
        self,
        setup: str,
        run: str,
        envs: Mapping[str, str | None],
        workdir: Workdir,
        notes: list[str],
    ) -> None:
        self._own = {"setup": setup, "run": run}
        self._envs = envs
        self._workdir = workdir
        self._notes = notes
        self._unread: list[str] = []
        # Each is a script without its comments, followed by the values of the variables that it
        # uses, which may be commands, and by the scripts that it calls.
        self.setup_code = self._code(setup)
        self.run_code = self._code(run)
        self.code = f"{self.setup_code}\n{self.run_code}"

    def convert(
        self,
        machine: Machine,
        mounts: Mounts,
        envs: Mapping[str, str | None],
        exports: Mapping[str, str],
    ) -> tuple[str | None, str]:
        """`setup` and `run`. `exports` are the task's variables that `envs` may not hold."""
        self._review(machine, envs)
        tools = Tools(self.code, machine, is_partly_unread=bool(self._unread), notes=self._notes)
        clone = self._workdir.clone(mounts.copies)
        is_mounted = SKY_WORKDIR in mounts.copies
        link = [] if is_mounted else [f'ln -sfn "$PWD" {SKY_WORKDIR}']
        shell = [*tools.activate, _BASHRC, *([f"cd {SKY_WORKDIR} || exit"] if is_mounted else [])]
        own = {name: shlex.quote(value) for name, value in exports.items()}

        def script(key: str, first: list[str]) -> str:
            variables = self._variables(key, machine.num_nodes, [*envs, *own]) | own
            lines = [*first, *shell, *(f"export {k}={value}" for k, value in variables.items())]
            if _SEARCHES_COMMAND_LINES.search(self.setup_code if key == "setup" else self.run_code):
                lines.insert(0, _FROM_A_FILE.format(key=key))
            text = tools.adapt(key, self._own[key])
            return "\n".join([_LENIENT, *lines, *([_BOUNDARY, text] if text else [""])])

        preparing = [*tools.packages(clones=bool(clone)), *_ssh(mounts), *clone, *mounts.setup]
        if not (self._own["setup"] or preparing or tools.install):
            return None, script("run", [*link, *mounts.run])
        setup = script("setup", [*link, *preparing, *tools.paths, *tools.install])
        return setup, script("run", [*mounts.run, *tools.paths])

    def _code(self, script: str) -> str:
        code = without_comments(script)
        used = dict.fromkeys(re.findall(r"\$\{?(\w+)", code))
        code = "\n".join([code, *filter(None, map(self._envs.get, used))])
        called, missing = self._workdir.called_by(code)
        # One that the script downloads is an installer, which brings what it needs.
        fetched = " ".join(re.findall(r"\b(?:curl|wget)\b.*", code))
        self._unread += [name for name in missing if name.rpartition("/")[2] not in fetched]
        return f"{code}\n{called}"

    def _setup_variables(self, num_nodes: int) -> dict[str, str]:
        variables = {
            "SKYPILOT_TASK_ID": _JOB_ID,
            "SKYPILOT_NUM_NODES": str(num_nodes),
            "SKYPILOT_SETUP_NUM_GPUS_PER_NODE": '"$SPOT_NUM_GPUS"',
        }
        # Ranks are given out at each attempt, after setup, so only a lone node knows its own.
        if num_nodes == 1:
            variables |= {"SKYPILOT_SETUP_NODE_RANK": "0", "SKYPILOT_SETUP_NODE_IPS": "127.0.0.1"}
        return variables

    def _variables(self, key: str, num_nodes: int, own: Collection[str]) -> dict[str, str]:
        if key == "setup":
            code, variables = self.setup_code, self._setup_variables(num_nodes)
            known = _RARE_VARIABLES
        else:
            code, variables = self.run_code, dict(_RUN_VARIABLES)
            known = _RARE_VARIABLES | _FORMER_NAMES
        assigned = {*re.findall(r"\b(SKY\w+)=", code), *own}
        for name in dict.fromkeys(re.findall(r"\bSKY(?:PILOT)?_[A-Z_]+\b", code)):
            if name in variables or name in assigned:
                continue
            if name in known:
                variables[name] = known[name]
                if re.search("MANAGED|INTERNAL", name):
                    self._notes.append(f"{key}: {name} is the job's id, which is not a number")
            elif name.startswith("SKYPILOT_SETUP_NODE_") and key == "setup":
                self._notes.append(
                    f"setup: {name} is unset, because ranks are given out after setup; "
                    "move the lines that need it to run"
                )
            else:
                self._notes.append(f"{key}: {shown(name)[1:-1]} has no counterpart and is unset")
        return variables

    def _review(self, machine: Machine, envs: Mapping[str, str | None]) -> None:
        values = "\n".join(value or "" for value in envs.values())
        for key, text in (("setup", self.setup_code), ("run", self.run_code), ("envs", values)):
            for pattern, problem in _MISSING.items():
                if found := re.search(pattern, text):
                    self._notes.append(f"{key}: {shown(found[0])} {problem}")
            # Until its first `cd`, a script is in the workdir.
            if re.search(r"(?<![\w./])\.\.(?![\w.])", re.split(r"\bcd +(?!\.\.)", text)[0]):
                self._notes.append(
                    f"{key}: the folder above the workdir is not ~; write ~ for '..'"
                )
        if machine.num_nodes > 1 and (found := _NEEDS_SSH.search(self.code)):
            self._notes.append(
                f"{shown(found[0])} needs SSH between the nodes, which is not set up here; "
                "start each node's workers with torchrun"
            )
        if self._unread:
            listed = ", ".join(map(shown, dict.fromkeys(self._unread)))
            self._notes.append(
                f"could not read {listed}; install in setup what it needs, such as conda"
            )
        for line in self.setup_code.splitlines():
            if ".bashrc" in line:
                self._notes += [
                    f"setup: the {name} in ~/.bashrc now outranks the one that the job is given"
                    for name in re.findall(r"\bexport (\w+)=", line)
                    if name in envs
                ]
