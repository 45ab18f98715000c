"""The job as this machine has it: what its setup and all its attempts share."""

import signal
from pathlib import Path

from cryptography.fernet import InvalidToken

from workers.agent.checkpoint_dir import CheckpointDir
from workers.agent.command import Command
from workers.agent.diagnosis import FAULTHANDLER
from workers.agent.fetching import SetupFailed
from workers.agent.log_writer import LogWriter
from workers.agent.masking import Masker
from workers.agent.metrics import MetricsWriter
from workers.agent.nursery import Launch
from workers.agent.replica import Replica
from workers.agent.reporting import Reporter
from workers.agent.runners import ContainerRunner, Runner
from workers.agent.sources import Sources
from workers.agent.venue import Venue
from workers.agent.watch import Watch
from workers.agent.workspace import Workspace, job_variables
from workers.checkpoints.checkpointer import Checkpointer, Folders
from workers.machine.host import host_of
from workers.storage.bucket import Bucket
from workers.storage.metrics import curves_key
from workers.storage.protocol import Assignment, Boot, Commit, Task, Trouble
from workers.storage.sealing import unseal


class Job:
    """Also the listener of the checkpointer, whose threads call its last five methods."""

    def __init__(
        self,
        boot: Boot,
        task: Task,
        job_key: str,
        bucket: Bucket,
        bucket_options: dict[str, str],
        workspace: Workspace,
        reporter: Reporter,
        watch: Watch,
    ) -> None:
        self.boot = boot
        self.task = task
        self.bucket = bucket
        self.workspace = workspace
        self._reporter = reporter
        self._watch = watch
        try:
            self.secrets = unseal(task.sealed_secrets, job_key) if task.sealed_secrets else {}
        except (InvalidToken, ValueError) as error:
            raise SetupFailed(
                "the job's secrets do not open with this machine's key; if secrets_key has"
                " changed, submit the job again"
            ) from error
        try:
            self.save_signal = signal.Signals[task.save_signal] if task.save_signal else None
        except KeyError as error:
            raise SetupFailed(f"this machine has no signal named {task.save_signal}") from error
        reporter.configure(task.heartbeat_s, Masker(self.secrets.values()), workspace.progress)
        self.host = host_of(boot, workspace.root, workspace.machine_variables())
        self.runner = (
            ContainerRunner(workspace, boot, task, task.container, self.secrets, self.host)
            if task.container
            else Runner(workspace, self.host)
        )
        self.command: Command | None = None  # the running attempt's
        self.replica = Replica(task.serving, reporter, watch.ring) if task.serving else None
        self._attempt_variables: dict[str, str] = {}
        self.commits = 0
        self.checkpoint_dir = place = CheckpointDir(workspace, boot, task)
        self.sources = Sources(task, bucket, bucket_options, reporter.note)
        self.checkpointer = Checkpointer(
            bucket,
            boot.job,
            boot.instance,
            task.checkpoint_format,
            Folders(
                place.folder, workspace.outputs, workspace.scratch, workspace.workdir, place.seed
            ),
            self,
            start=self.sources.starting_point(),
        )

    def open_log(self, stream: str) -> LogWriter:
        secrets = self.secrets.values()
        return LogWriter(self.bucket, self.boot.job, stream, secrets, self.task.heartbeat_s)

    def open_metrics(
        self, assignment: Assignment, rank: int, restored: Commit | None
    ) -> MetricsWriter:
        is_shown = rank in (0, len(assignment.members) - 1)
        metrics = MetricsWriter(
            self.workspace.metrics_file,
            self.bucket,
            curves_key(self.boot.job, assignment.number, rank) if is_shown else None,
            restored,
            self.task.heartbeat_s,
            self._reporter.presentable,
            self._reporter.note,
        )
        self._reporter.follow_metrics(metrics.latest)
        return metrics

    def setup_launch(self, script: str) -> Launch:
        return self.runner.launch("setup", script, self._variables())

    def attempt_launch(self, assignment: Assignment, rank: int, resume_from: Path | None) -> Launch:
        place = self.checkpoint_dir
        resume_from = resume_from and place.as_seen(resume_from)
        self._attempt_variables = self.workspace.attempt_variables(
            self.boot.job, assignment, rank, place.path, resume_from
        )
        if self.replica:
            self._attempt_variables["SPOT_PORT"] = str(self.replica.choose_port())
        variables = (
            self.workspace.attempt_defaults(assignment)
            | ({FAULTHANDLER: "1"} if self.task.stall_after_s else {})
            | self._variables()
            | self._attempt_variables
        )
        return self.runner.launch(f"attempt-{assignment.number}", self.task.run, variables)

    def venue(self) -> Venue:
        """For visitors: as the last attempt ran, but for its TMPDIR, which ends with it."""
        return self.runner.venue(self._variables() | self._attempt_variables)

    def _variables(self) -> dict[str, str]:
        defaults = {"PYTHONUNBUFFERED": "1"} | self.boot.network_variables
        return defaults | self.task.envs | self.secrets | job_variables(self.boot, self.task)

    def committed(self, commit: Commit) -> None:
        self._reporter.update(commit=commit, reboots=0)
        self.commits += 1
        self._watch.ring()

    def note(self, kind: str, message: str) -> None:
        self._reporter.note(kind, message)

    def trouble(self, kind: Trouble, detail: str | None) -> None:
        self._reporter.trouble(kind, detail)

    def progress(self) -> float | None:
        return self.workspace.progress()

    def pids(self) -> list[int]:
        command = self.command
        return self.runner.pids(command) if command else []
