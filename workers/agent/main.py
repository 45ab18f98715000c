"""The life of an instance: set up, wait, run the attempts that name it, and remove the machine.

Run as `python -m workers.agent BOOT_JSON ROOT_DIR`, with the job's key in SPOT_JOB_KEY. It exits 0
when it is done with the machine. After any other exit it should be started again.
"""

import logging
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import tenacity
from msgspec.structs import replace

from workers.agent import renewing
from workers.agent.attempt import Attempt
from workers.agent.fetching import SetupFailed
from workers.agent.fitness import Fitness
from workers.agent.job import Job
from workers.agent.log_writer import TAIL_CHARACTERS
from workers.agent.preparing import Preparation, Spoiled
from workers.agent.replica_attempt import ReplicaAttempt
from workers.agent.reporting import Reporter
from workers.agent.runners import Runner
from workers.agent.twins import is_first
from workers.agent.visitors import Visitors
from workers.agent.watch import Watch
from workers.clouds.base import Cloud, own_cloud
from workers.machine.host import Unfit
from workers.storage import protocol
from workers.storage.bucket import CREDENTIALS_FILE, Bucket, BucketError
from workers.storage.protocol import Assignment, Boot, Exit, Task
from workers.storage.sealing import machine_key

OVERSTAY_S = 30  # past its notice, after which a machine that is still here removes itself
LAST_REPORT_LIMIT_S = 10  # for a report that nobody is waiting for
BUDGET_MARGIN_S = 2
REMOVAL_LIMIT_S = 3600
REBOOT_LIMIT_S = 300
FAILED = "the job failed"

log = logging.getLogger(__name__)


class _Leave(Exception):
    """The machine has no further use. The message says why."""


class _Noticed(Exception):
    """The machine is being evicted or shut down, and must start nothing more."""


class _Twin(Exception):
    """Another machine has this instance's name, so this one must not even report."""


class Agent:
    def __init__(self, boot: Boot, job_key: str, cloud: Cloud, root: Path) -> None:
        self._boot = boot
        self._job_key = job_key
        self._cloud = cloud
        self._bucket_options = renewing.bucket_options(boot, job_key, root)
        self._bucket = Bucket(boot.bucket_url, self._bucket_options)
        if boot.may_have_twin and not is_first(self._bucket, boot.instance, root):
            raise _Twin
        self._fitness = Fitness(boot, root)
        self._workspace = self._fitness.open_workspace()
        self._reporter = Reporter(self._bucket, boot, self._workspace.report_file)
        self._watch = Watch(boot, self._bucket, cloud, self._reporter, self._fitness.is_rebooting)
        self._job: Job | None = None
        self._visitors: Visitors | None = None
        self._idle_since: float | None = time.monotonic()

    def run(self) -> None:
        self._watch.start()
        if self._boot.credentials_expire:
            path = Path(self._bucket_options[CREDENTIALS_FILE])
            parts = self._bucket, path, self._watch, self._reporter
            renewing.Renewer(self._boot, self._job_key, *parts).start()
        try:
            self._serve()
        except SetupFailed as error:
            problem = self._reporter.presentable(str(error), TAIL_CHARACTERS)
            self._reporter.update(setup_error=problem, leaving="the job's setup failed")
        except Unfit as error:
            fault = self._reporter.presentable(str(error))
            self._reporter.update(unfit=fault, leaving=f"the machine is at fault: {fault}")
        except (_Leave, Spoiled) as reason:
            self._reporter.update(leaving=self._reporter.report.leaving or str(reason))
        except _Noticed:
            self._await_the_end()
        report = self._reporter.report
        going = "the machine is rebooting" if report.rebooting else "the machine is being evicted"
        log.info("leaving: %s", report.leaving or going)
        self._send_last_report()
        if self._visitors:
            self._visitors.close(report.leaving or going)
        if self._job:
            self._job.runner.remove()
        if self._watch.shutdown_deadline is None:
            self._remove_machine()

    def _serve(self) -> NoReturn:
        self._recover()
        self._fitness.note_boot(self._reporter, self._workspace)
        job = self._job = self._load_job()
        if self._reporter.is_restart:
            self._watch.call(job.runner.kill_leftovers, self._check)
        boot, key = self._boot, self._job_key
        own_key = key if boot.is_untrusted else machine_key(key, boot.instance)
        visitors = self._visitors = Visitors(job, own_key, self._bucket_options, self._watch)
        if self._reporter.report.ready_at is None:
            if self._reporter.report.kept_until:  # after a reboot, which `setup` would not undo
                raise _Leave(FAILED)
            self._idle_since = None
            self._watch.call(lambda: self._fitness.before_setup(job.task), self._check)
            preparation = Preparation(job, self._watch, self._check)
            startup = preparation.run()
            if self._fitness.is_rebooting():  # `reboot` returns at once, and `setup` with it
                self._watch.pause(REBOOT_LIMIT_S, self._check)
            self._watch.call(self._fitness.check_gpus, self._check)
            if not self._reporter.report.attempt:  # or the folders are no longer `setup`'s alone
                preparation.keep_cache()
            self._watch.call(job.checkpoint_dir.set_aside_seed, self._check)
            self._watch.retry(lambda: self._prefetch(job), self._check)
            address = self._watch.call(self._address, self._check)
            self._reporter.update(ready_at=time.time(), startup=startup, address=address)
        while True:
            self._idle_since = time.monotonic()
            with visitors.between_attempts():
                assignment = self._await_assignment(job)
            self._run_attempt(job, assignment)

    def _recover(self) -> None:
        """Pick up after an earlier run of the agent on this machine, if there was one."""
        report = self._reporter.report
        if report.attempt:
            Runner(self._workspace).kill_leftovers()
            if report.exit is None:
                detail = "the agent restarted"
                self._reporter.update(exit=Exit(kind="interrupted", at=time.time(), detail=detail))
        if report.leaving:
            raise _Leave(report.leaving)

    def _load_job(self) -> Job:
        key = protocol.task_key(self._boot.job, self._boot.version)

        def read() -> Task:
            if (data := self._bucket.get(key, protocol.MAX_RECORD_BYTES)) is None:
                raise BucketError(f"{key} is not in the bucket")
            return renewing.with_own_secrets(protocol.decode(data, Task), self._boot, self._bucket)

        try:
            task = self._watch.retry(read, self._check)
        except protocol.BadRecord as error:
            raise SetupFailed(f"cannot read {key}: {error}") from error
        if self._boot.in_image and task.container:
            cache = task.cache and replace(task.cache, image_id=task.container.image)
            task = replace(task, container=None, cache=cache)
        self._watch.task = task
        return Job(
            self._boot,
            task,
            self._job_key,
            self._bucket,
            self._bucket_options,
            self._workspace,
            self._reporter,
            self._watch,
        )

    def _address(self) -> str:
        for pause_s in (0.1, 0.5, 1, 2):
            with suppress(OSError, ValueError):
                return self._cloud.address()
            time.sleep(pause_s)
        # Clouds resolve their machines' names, and a job on one node never uses it.
        return socket.gethostname()

    def _prefetch(self, job: Job) -> None:
        with suppress(OSError):  # the attempt's own restore will report it
            job.checkpointer.prefetch(self._watch.control.rewind)

    def _await_assignment(self, job: Job) -> Assignment:
        while True:
            self._watch.until(self._assignment, self._check, job.task.running_poll_s)
            assignment = self._assignment()
            self._check()
            if assignment:
                return assignment
            if self._may_be_kept():
                job.checkpointer.abandon()
                continue  # fetching ahead takes what it can from the job's folders
            with suppress(BucketError):
                self._watch.call(lambda: self._prefetch(job), self._check)

    def _may_be_kept(self) -> bool:
        """Only the controller knows whether a gang's crash, or a peer's, has ended the job."""
        return bool(self._watch.task.keep_failed_s and self._reporter.report.exit)

    def _assignment(self) -> Assignment | None:
        newest = self._watch.control.attempt
        is_new = newest is not None and newest.number > self._reporter.report.attempt
        return newest if newest and is_new and self._boot.instance in newest.members else None

    def _run_attempt(self, job: Job, assignment: Assignment) -> None:
        # On disk before anything runs, so that a restarted agent never runs it again.
        self._reporter.follow_metrics(dict)
        self._reporter.update(
            attempt=assignment.number,
            restored=None,
            started_at=None,
            exit=None,
            stall=None,
            kept_until=None,
        )
        self._watch.expect_orders(soon=False)
        kind = ReplicaAttempt if job.replica else Attempt
        attempt = kind(job, assignment, self._watch, self._reporter)
        ending = attempt.run()
        self._watch.expect_orders(soon=True)
        log.info("attempt %d: %s", assignment.number, ending.kind)
        leaving = self._reporter.report.leaving or _reason_to_leave(attempt, ending)
        kept_until = None
        if leaving == FAILED and job.task.keep_failed_s:
            leaving, kept_until = None, time.time() + job.task.keep_failed_s
        # One report says both, so that a restart between the two cannot leave the machine waiting.
        self._reporter.update(
            exit=ending, leaving=leaving, kept_until=kept_until, machine_fault=attempt.machine_fault
        )
        if leaving:
            raise _Leave(leaving)

    def _check(self) -> None:
        """Ends every wait outside an attempt, when the machine has nothing left to wait for."""
        watch = self._watch
        if reason := watch.reason_to_drop_everything():
            raise _Leave(reason)
        if watch.deadline is not None:
            raise _Noticed
        if self._budget_left_s() <= BUDGET_MARGIN_S:
            raise _Leave("the budget ran out")
        if (kept_until := self._reporter.report.kept_until) is not None:
            if time.time() >= kept_until:
                raise _Leave(f"{FAILED}, and keep_failed has run out")
            return
        limit_s = watch.task.idle_limit_s
        if self._may_be_kept():
            limit_s = max(limit_s, watch.task.keep_failed_s)
        if self._idle_since is not None and time.monotonic() - self._idle_since > limit_s:
            raise _Leave(f"it had no attempt to run for {limit_s:g} s")

    def _budget_left_s(self) -> float:
        stop_by = self._watch.control.stop_by
        return float("inf") if stop_by is None else stop_by - time.time()

    def _await_the_end(self) -> None:
        """A cloud may waive the charge for a machine it evicts, but not for one that leaves."""
        watch = self._watch
        watch.until(
            lambda: (
                watch.shutdown_deadline
                or watch.reason_to_drop_everything()
                or self._budget_left_s() <= BUDGET_MARGIN_S
                or time.time() > (watch.deadline or 0) + OVERSTAY_S
            ),
            check=lambda: None,
        )

    def _send_last_report(self) -> None:
        """An outcome is worth waiting out an outage for: without it the job would run again."""
        watch = self._watch
        started = time.monotonic()

        def is_over() -> bool:
            waited_s = time.monotonic() - started
            if watch.reason_to_drop_everything() or self._budget_left_s() <= 0:
                return waited_s > min(LAST_REPORT_LIMIT_S, watch.task.heartbeat_s)
            shutdown_deadline = watch.shutdown_deadline or float("inf")
            return time.time() > shutdown_deadline or waited_s > watch.task.offline_limit_s

        watch.until(lambda: self._reporter.flush(0.25) or is_over(), lambda: None, tick_s=0)

    def _remove_machine(self) -> None:
        tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((OSError, ValueError)),
            wait=tenacity.wait_random_exponential(0.5, 60),
            stop=tenacity.stop_after_delay(REMOVAL_LIMIT_S),
            before_sleep=tenacity.before_sleep_log(log, logging.WARNING),
            retry_error_callback=lambda _: log.error("gave up removing the machine"),
        )(self._cloud.remove_machine)


def _reason_to_leave(attempt: Attempt, ending: Exit) -> str | None:
    if ending.kind == "succeeded":
        return "the job succeeded"
    if attempt.machine_fault:
        return f"the machine is at fault: {attempt.machine_fault}"
    if ending.kind == "restore_failed":
        return "no checkpoint could be restored"
    if ending.kind == "crashed" and attempt.was_last_try:
        return FAILED
    return "the budget ran out" if attempt.ran_out_of_budget else None


def main() -> NoReturn:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    if len(sys.argv) != 3:
        sys.exit("usage: python -m workers.agent BOOT_JSON ROOT_DIR")
    boot = protocol.decode(Path(sys.argv[1]).read_bytes(), Boot)
    cloud = own_cloud(boot)
    job_key = os.environ.pop("SPOT_JOB_KEY", "")
    try:
        Agent(boot, job_key, cloud, Path(sys.argv[2]).resolve()).run()
    except _Twin:
        log.info("leaving: another machine was started for %s first", boot.instance)
    except BaseException:
        log.exception("the agent failed")
        os._exit(1)
    os._exit(0)  # a transfer that was given up on must not hold up the exit
