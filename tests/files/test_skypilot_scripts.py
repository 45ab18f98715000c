"""Runs converted scripts as the agent does, in a scratch home folder and with no network."""

import os
import shutil
import subprocess
import uuid

import pytest

from supervisor.files.job import load_job
from supervisor.files.skypilot import convert
from workers.agent.command import BASH, for_bash

TOOLS = "bash cat chmod cp dirname git ln mkdir mv printenv rm rmdir touch uname"
# Stand-ins for what would download something. Each leaves what the real one leaves.
PIP = """
[ "$1 $2 $3 $5 $7" = "-m pip install --target uv" ] || exit 9
mkdir -p "$6/bin" && echo 'echo "uv $* in ${UV_PYTHON##*/}"' > "$6/bin/uv" && chmod +x "$6/bin/uv"
"""
MINIFORGE = """
mkdir -p "$4/condabin" "$4/etc/profile.d"
echo "echo '$4'" > "$4/condabin/conda" && chmod +x "$4/condabin/conda"
echo 'conda() { export CONDA_DEFAULT_ENV=$2; }' > "$4/etc/profile.d/conda.sh"
"""


class Machine:
    def __init__(self, root):
        self.root = root
        for name in ("project", "home", "work dir", "out puts", "bin"):
            (root / name).mkdir()
        self.project, self.home = root / "project", root / "home"
        self.workdir, self.outputs = root / "work dir", root / "out puts"
        # Only these, so that a uv, conda or apt-get of this computer is never found.
        for tool in TOOLS.split():
            (root / "bin" / tool).symlink_to(shutil.which(tool))

    def program(self, name, script):
        (self.root / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.root / "bin" / name).chmod(0o755)

    def convert(self, task):
        (self.project / "task.yaml").write_text(task)
        conversion = convert(self.project / "task.yaml")
        (self.project / "job.yaml").write_text(conversion.text)
        self.job, self.notes = load_job(self.project / "job.yaml"), "\n".join(conversion.notes)
        if self.job.workdir:
            ignore = shutil.ignore_patterns(".git")
            shutil.copytree(self.job.workdir, self.workdir, dirs_exist_ok=True, ignore=ignore)
        for path, source in self.job.file_mounts.items():
            if "://" in source:
                continue  # a test that needs a bucket's files makes them
            copy = shutil.copytree if os.path.isdir(source) else shutil.copy
            copy(source, self.workdir / path.replace("~", str(self.home)))
        return self

    def setup(self):
        return self._bash(self.job.setup, {})

    def run(self):
        attempt = {"NODE_RANK": "1", "NUM_NODES": "2", "SPOT_NODE_IPS": "10.0.0.1\n10.0.0.2"}
        return self._bash(self.job.run, attempt | {"OUTPUT_DIR": str(self.outputs)})

    def _bash(self, script, variables):
        ours = {"PATH": f"{self.root}/bin", "HOME": self.home, "SPOT_JOB_ID": "j-1"}
        return subprocess.check_output(
            [*BASH, for_bash(script)],
            env=ours | {"SPOT_NUM_GPUS": "8"} | self.job.envs | variables,
            cwd=self.workdir,
            stdin=subprocess.DEVNULL,
            text=True,
        ).splitlines()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.chdir(machine.project)
    return machine


@pytest.fixture
def repository(machine):
    """The project, with the tag `old` one commit back."""
    git = "git -c user.name=a -c user.email=a@example.com -c commit.gpgsign=false"
    script = f"""
        git init -q; echo old > version; echo theirs > config; git add .; {git} commit -qm old
        git tag old; echo new > version; {git} commit -qam new
    """
    subprocess.run(["bash", "-ec", script], check=True, cwd=machine.project)
    return machine.project


def test_the_scripts_get_skypilots_variables(machine):
    machine.convert("""
        num_nodes: 2
        setup: printenv SKYPILOT_TASK_ID SKYPILOT_NUM_NODES
        run: |
          for name in TASK_ID NODE_RANK NODE_IPS NUM_NODES NUM_GPUS_PER_NODE; do
            printenv SKYPILOT_$name
          done
          echo $SKY_NODE_RANK $SKYPILOT_JOB_ID $SKYPILOT_JOB_RANK/$SKYPILOT_NUM_JOBS
    """)
    assert machine.setup() == ["j-1", "2"]
    assert machine.run() == ["j-1", "1", "10.0.0.1", "10.0.0.2", "2", "8", "1 j-1 0/1"]


def test_a_variable_whose_name_we_also_set_keeps_the_tasks_value(machine):
    machine.convert("""
        envs: {OUTPUT_DIR: my $results}
        setup: printenv OUTPUT_DIR
        run: printenv OUTPUT_DIR
    """)
    assert machine.setup() == machine.run() == ["my $results"]


def test_a_script_carries_on_past_a_failure_and_ends_with_its_last_command(machine):
    machine.convert("setup: 'false; echo set up'\nrun: 'false | cat; (exit 3)'")
    assert machine.setup() == ["set up"]
    with pytest.raises(subprocess.CalledProcessError, match="status 3"):
        machine.run()


@pytest.mark.parametrize("bashrc", [None, '[ -z "$PS1" ] && return\n'])
def test_what_setup_adds_to_bashrc_reaches_run(machine, bashrc):
    if bashrc:
        (machine.home / ".bashrc").write_text(bashrc)
    machine.convert("""
        setup: echo export X=abc >> ~/.bashrc; source ~/.bashrc; echo $X
        run: printenv X
    """)
    assert machine.setup() == machine.run() == ["abc"]


@pytest.mark.parametrize("keys", ["workdir: .", "file_mounts: {~/sky_workdir: .}"])
def test_the_code_is_in_sky_workdir(machine, keys):
    (machine.project / "data").write_text("here\n")
    machine.convert(f"{keys}\nrun: cat data ~/sky_workdir/data")
    assert machine.run() == machine.run() == ["here", "here"]


def test_uv_is_installed_once_and_installs_into_the_jobs_python(machine):
    machine.program("python3", PIP)
    machine.program("python", "")
    machine.convert("""
        setup: source ~/.local/bin/env && uv pip install --system a
        run: ~/.local/bin/uv pip list
    """)
    assert machine.setup() == ["uv pip install a in python"]
    machine.program("python3", "exit 1")
    assert machine.setup() == ["uv pip install a in python"]
    assert machine.run() == ["uv pip list in python"]


def test_setup_stops_if_a_tool_cannot_be_had(machine):
    machine.program("python3", "exit 7")
    with pytest.raises(subprocess.CalledProcessError, match="status 7"):
        machine.convert("run: uv run train.py").setup()


def test_conda_is_installed_for_a_script_that_the_task_calls(machine):
    (machine.root / "installer").write_text(MINIFORGE)
    machine.program("curl", f'cp "{machine.root}/installer" "$3"')
    (machine.project / "train.sh").write_text("conda activate bert; printenv CONDA_DEFAULT_ENV")
    machine.convert("workdir: .\nrun: printenv CONDA_DEFAULT_ENV; bash ./train.sh")
    machine.setup()
    assert machine.run() == ["base", "bert"]


@pytest.mark.parametrize(
    ("pin", "python"), [("torch==2.0.1", "3.10"), ("torch>=1.6, <1.11", "3.8")]
)
def test_an_old_torch_gets_a_python_that_it_was_built_for(machine, pin, python):
    machine.program("uv", 'mkdir -p "$6/bin" && echo "export VERSION=$5" > "$6/bin/activate"')
    machine.program("pip", "echo $VERSION")
    (machine.project / "requirements.txt").write_text(pin)
    machine.convert("workdir: .\nsetup: pip install -r requirements.txt\nrun: pip")
    assert machine.setup() == machine.run() == [python]


def test_a_torchrun_that_came_with_another_clouds_image_is_installed(machine):
    machine.program("pip", 'echo "$*"')
    assert machine.convert("run: torchrun a.py").setup() == ["install torch"]
    assert machine.convert("setup: pip install .\nrun: torchrun a.py").setup() == ["install ."]


def test_docker_is_installed_where_the_image_has_none(machine):
    machine.program("apt-get", 'echo "$*"')
    assert machine.convert("run: docker run a").setup() == ["update -qq", "install -y docker.io"]
    machine.program("docker", "")
    assert machine.setup() == []


@pytest.mark.skipif(not shutil.which("ssh"), reason="needs ssh")
def test_a_task_that_brings_an_ssh_key_is_not_asked_about_a_new_host(machine):
    (machine.root / "bin/ssh").symlink_to(shutil.which("ssh"))
    (machine.project / "keys").mkdir()
    (machine.project / "keys/config").write_text("Host mine\n  User me")
    # With -G, ssh prints its settings for the host and does not connect.
    machine.convert("file_mounts: {~/.ssh: keys}\nrun: ssh -F ~/.ssh/config -G mine").setup()
    assert {"user me", "stricthostkeychecking accept-new"} <= set(machine.run())


def test_a_script_that_a_variable_names_is_read_too(machine):
    machine.program("mpirun", "echo $OMPI_ALLOW_RUN_AS_ROOT")
    (machine.project / "train.sh").write_text("mpirun a")
    assert machine.convert("workdir: .\nenvs: {S: train.sh}\nrun: bash ${S}").run() == ["1"]


def test_mpi_may_run_as_root(machine):
    machine.program("mpirun", "echo $OMPI_ALLOW_RUN_AS_ROOT$OMPI_ALLOW_RUN_AS_ROOT_CONFIRM")
    assert machine.convert("run: mpirun -np 8 train").run() == ["11"]


@pytest.mark.parametrize("run", ["bash ~/code/train.sh", "cd ~/code && bash train.sh"])
def test_a_script_in_a_mount_is_read_too(machine, run):
    machine.program("mpirun", "echo $OMPI_ALLOW_RUN_AS_ROOT")
    (machine.project / "train.sh").write_text("mpirun a")
    assert machine.convert(f"file_mounts: {{~/code: .}}\nrun: {run}").run() == ["1"]
    assert "could not read" not in machine.notes


def test_a_script_that_cannot_be_read_gets_uv_unless_it_is_a_containers(machine):
    assert "uv" in machine.convert("run: bash /app/train.sh").job.setup
    machine.convert("run: bash /app/train.sh\nresources: {image_id: 'docker:team/app'}")
    assert machine.job.setup is None


def test_a_task_that_needs_no_tool_is_given_none(machine):
    machine.convert("run: |\n  cat uv.lock  # not conda\n  echo torch==2.10.0 torch\\<3.0 anaconda")
    assert machine.job.setup is None


def test_a_container_gets_the_programs_that_it_lacks(machine):
    machine.program("apt-get", 'echo "$*"')
    task = "resources: {image_id: 'docker:ubuntu'}\nrun: sudo rsync a b"
    assert machine.convert(task).setup() == ["update -qq", "install -y rsync sudo"]
    machine.program("sudo", "")
    machine.program("rsync", "")
    assert machine.setup() == []


def test_apt_has_its_lists_before_the_first_install(machine):
    machine.program("apt-get", 'echo "$1"')
    assert machine.convert("setup: apt-get install a\nrun: x").setup() == ["update", "install"]


def test_git_finds_the_workdirs_history(machine, repository):
    machine.convert("workdir: .\nsetup: git checkout -q old\nrun: cat version")
    machine.setup()
    assert machine.run() == ["old"]


def test_history_that_no_script_needs_stays_behind_with_a_note(machine, repository):
    machine.convert("workdir: .\nrun: git clone a b && cd b && git pull")
    assert machine.job.file_mounts == {}
    assert "add `.git: .git` to file_mounts" in machine.notes


@pytest.mark.parametrize(("run", "build"), [("dvc repro", ""), ("x", "[tool.setuptools_scm]")])
def test_history_is_uploaded_for_a_tool_that_reads_it(machine, repository, run, build):
    (repository / "pyproject.toml").write_text(build)
    assert list(machine.convert(f"workdir: .\nrun: {run}").job.file_mounts) == [".git"]


@pytest.mark.parametrize(
    ("rest", "lines"),
    [
        ("}", ["new", "theirs"]),
        (", ref: old}\nfile_mounts: {config: mine}", ["old", "mine"]),
    ],
)
def test_a_workdir_that_is_a_repository_is_cloned(machine, repository, rest, lines):
    (repository / "mine").write_text("mine\n")
    machine.convert(
        f"run: git log >/dev/null && cat version config\nworkdir: {{url: {repository}{rest}"
    )
    machine.setup()
    assert machine.run() == lines


@pytest.mark.parametrize(
    "rest", ["setup: mkdir ~/ckpt/a", "envs: {A: ckpt/a, B: ~/ckpt}\nsetup: mkdir ~/$A"]
)
def test_setup_may_write_to_the_checkpoint_mount(machine, rest):
    machine.convert(f"file_mounts: {{~/ckpt: {{name: b}}}}\nrun: touch ~/ckpt/a/last.pt\n{rest}")
    machine.setup()
    machine.run()
    assert (machine.workdir / machine.job.checkpoint.dir / "a/last.pt").exists()


@pytest.mark.parametrize("earlier", [[], ["old"]])
def test_results_in_a_bucket_that_is_also_read_are_in_the_checkpoint(machine, earlier):
    task = """
        file_mounts: {~/b: {source: "s3://b"}}
        run: train() { cp ~/b/data $2/new; }; train --out ~/b/runs
    """
    (machine.home / "b").mkdir()
    (machine.home / "b/data").touch()
    for name in earlier:
        (machine.home / "b/runs" / name).mkdir(parents=True)
    machine.convert(task).setup()
    machine.setup()
    machine.run()
    assert sorted(os.listdir(machine.workdir / machine.job.checkpoint.dir)) == ["new", *earlier]


def test_other_mounts_that_are_written_to_lead_to_the_outputs(machine):
    machine.convert("""
        file_mounts:
          /checkpoint: {name: a}
          ~/my results: {name: b}
          ~/logs: {name: c}
        setup: mkdir ~/logs/train
        run: touch ~/"my results"/score && touch ~/logs/train/events
    """)
    machine.setup()
    machine.run()
    machine.run()
    found = {str(path.relative_to(machine.outputs)) for path in machine.outputs.rglob("*")}
    assert found == {"my-results", "my-results/score", "logs", "logs/train", "logs/train/events"}


def test_a_folder_that_holds_files_is_not_replaced_by_a_link(machine):
    (machine.home / "results").mkdir()
    (machine.home / "results/mine").touch()
    machine.convert("file_mounts: {/ckpt: {name: a}, ~/results: {name: b}}\nrun: 'true'")
    with pytest.raises(subprocess.CalledProcessError):
        machine.run()
    assert (machine.home / "results/mine").exists()


@pytest.mark.skipif(not shutil.which("pgrep"), reason="needs pgrep")
def test_a_search_for_a_process_does_not_find_the_script_itself(machine):
    (machine.root / "bin/pgrep").symlink_to(shutil.which("pgrep"))
    machine.convert(f"run: pgrep -f server-{uuid.uuid4()}; echo $?")
    assert machine.run() == ["1"]
