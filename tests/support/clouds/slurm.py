"""Stand-ins for Slurm's commands, behind the conformance suite's interface.

Each command is a few lines of bash that hand their arguments to a loopback server. Its answers
have the form of Slurm 22.05's; tests/clusters holds the adapter against the real ones.
"""

import shlex
import signal
import socketserver
import threading
import time
from dataclasses import dataclass, field

import psutil

from providers.base import Accelerator, Needs, Pool
from tests.support.clouds.base import CloudHarness
from tests.support.guest_machine import GuestMachine

GRACE_S = 120
CLIENT = r"""#!/bin/bash
exec 3<>/dev/tcp/127.0.0.1/PORT || exit 1
name=${0##*/} script=''
[ "$name" != sbatch ] || IFS= read -rd '' script
printf '%s\0' "$(($# + 4))" "$name" $$ "$script" "$(export -p)" "$@" >&3
IFS= read -rd '' code <&3 && IFS= read -rd '' answer <&3 || exit 1
[ "$name" != srun ] || [ "$code" != 0 ] || exec sleep 3600 3>&-
printf %s "$answer" >&$((code ? 2 : 1))
exit "$code"
"""
REFUSED = "sbatch: error: Batch job submission failed: "
REFUSALS = {
    "quota": f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{REFUSED}Job violates accounting/QOS"
    " policy (job submit limit, user's size and/or time limits)",
    "throttled": f"{REFUSED}Rate limit exceeded, please retry later",
    "forbidden": f"{REFUSED}Invalid account or account/partition combination specified",
}
LIVE = ("PENDING", "RUNNING", "SUSPENDED", "COMPLETING")


class Failure(Exception):
    """What a command prints before it exits with 1."""


@dataclass
class Job:
    id: int
    options: dict
    script: str
    state: str = "PENDING"
    reason: str = "Resources"
    comment: str = "(null)"
    submitted: int = field(default_factory=lambda: int(time.time()))
    start: int | None = None
    end: int | None = None
    preempted: int | None = None
    restarts: int = 0
    node: str = ""
    guest: GuestMachine | None = None
    step: psutil.Process | None = None

    def shown(self, name):
        return {
            "Name": self.options["job-name"],
            "JobID": self.id,
            "State": self.state,
            "SubmitTime": self.submitted,
            "StartTime": self.start or "N/A",
            "EndTime": self.end or "N/A",
            "PreemptTime": self.preempted or "N/A",
            "RestartCnt": self.restarts,
            "NodeList": self.node,
            "Reason": self.reason,
            "Comment": self.comment,
        }[name]


class Harness(CloudHarness):
    name = "slurm"
    pool = Pool("slurm", "cluster", "spot", "a100")
    needs = Needs(accelerators=(Accelerator("A100", 1),))
    faults = frozenset({*REFUSALS, "failed_operation", "lost_reply", "delete_fails"})
    queues = True

    def __enter__(self):
        self.jobs = []
        self.calls = []  # each command's name, arguments and environment
        self.answers = {}  # by command: text, or a Failure, to give instead
        self.slurm_conf = {"KillWait": "30 sec", "PreemptType": "preempt/partition_prio"}
        self.settings = {}
        self.bin = self.folder / "slurm bin"
        self._capacity, self._fault = 10_000, None
        self._lock = threading.RLock()
        self._server = socketserver.TCPServer(("127.0.0.1", 0), self._serve)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        self.bin.mkdir(parents=True)
        for name in ("sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"):
            (self.bin / name).write_text(
                CLIENT.replace("PORT", str(self._server.server_address[1]))
            )
            (self.bin / name).chmod(0o755)
        return self

    def __exit__(self, *_):
        for job in self.jobs:
            if job.guest:
                job.guest.kill()
        self._server.shutdown()
        self._server.server_close()

    def config(self):
        pool = {"partition": "spot", "name": "a100", "accelerators": "A100", "price": 0.1}
        pool["on_demand"] = {"partition": "owned", "price": 0.5}
        return {"bin": str(self.bin), "pools": [pool], **self.settings}

    def set_capacity(self, pool, capacity):
        with self._lock:
            self._capacity = capacity
            self._schedule()

    def set_fault(self, fault):
        self._fault = fault

    def give_notice(self, instance):
        """As Slurm does, it signals only the job's steps."""
        with self._lock:
            job = self.job(instance)
            job.preempted = int(time.time())
            job.end = job.preempted + GRACE_S
            if job.step:
                job.step.terminate()

    def kill(self, instance):
        """Its node fails, and comes back with an empty disk."""
        with self._lock:
            job = self.job(instance)
            guest, job.guest = job.guest, None
            self._end(job, "NODE_FAIL")
        if guest:
            guest.kill()

    def boot_script(self, instance):
        words = shlex.shlex(self.job(instance).script.partition("\nboot_script=")[2], posix=True)
        words.whitespace_split = True
        return words.get_token()

    def leftovers(self):
        guests = [job.guest for job in self.jobs if job.guest]
        files = [
            p for g in guests for folder in ("tmp", "root") for p in (g.root / folder).iterdir()
        ]
        return [f"job {job.id}" for job in self.jobs if job.state in LIVE] + list(map(str, files))

    def job(self, instance):
        return next(job for job in self.jobs if f":{instance}:" in job.options["job-name"])

    def _serve(self, connection, *_):
        data = b""
        while len(words := data.split(b"\0")) < 2 or len(words) < int(words[0]) + 2:
            if not (more := connection.recv(1 << 16)):
                return
            data += more
        name, pid, script, environment, *arguments = (word.decode() for word in words[1:-1])
        self.calls.append((name, arguments, environment))
        options = dict(a[2:].partition("=")[::2] for a in arguments if a.startswith("--"))
        options["words"] = [word for word in arguments if not word.startswith("--")]
        try:
            with self._lock:
                answer = self.answers.get(name)
                if answer is None and "version" in options:
                    answer = "slurm 22.05.8\n"
                if answer is None:
                    answer = getattr(self, f"_{name}")(options, script=script, pid=int(pid))
            if isinstance(answer, Failure):
                raise answer
            connection.sendall(f"0\0{answer}\0".encode())
        except Failure as failure:
            connection.sendall(f"1\0{failure}\n\0".encode())

    def _sbatch(self, options, script, **_):
        if self._fault in REFUSALS:
            raise Failure(REFUSALS[self._fault])
        if options["partition"] not in ("spot", "owned"):
            raise Failure(f"{REFUSED}Invalid partition name specified")
        if "test-only" in options:
            return ""
        self.jobs.append(job := Job(len(self.jobs) + 1001, options, script))
        if self._fault == "failed_operation":
            self._end(job, "NODE_FAIL")
        self._schedule()
        if self._fault == "lost_reply":
            raise Failure(f"{REFUSED}Socket timed out on send/recv operation")
        return f"{job.id}\n"

    def _squeue(self, options, **_):
        columns = [column.split(":") for column in options["Format"].split(",")]
        return "".join(
            "".join(f"{job.shown(name)}{suffix}" for name, suffix in columns) + "\n"
            for job in self.jobs
            if job.state in LIVE or options.get("states") == "all"
            if options.get("jobs", str(job.id)) == str(job.id)
        )

    def _scancel(self, options, **_):
        if self._fault == "delete_fails":
            raise Failure("scancel: error: Kill job error: Socket timed out on send/recv operation")
        job = self._by_id(*options["words"])
        if "signal" in options:
            assert (options["signal"], "batch" in options) == ("USR1", True)
            if job.guest:
                job.step.parent().parent().send_signal(signal.SIGUSR1)
        elif job.guest and job.state == "RUNNING":
            job.state = "COMPLETING"
            job.guest.send_sigterm()
        elif job.state in LIVE:
            self._end(job, "CANCELLED")
        return ""

    def _scontrol(self, options, **_):
        match options["words"]:
            case ["show", "config"]:
                return "".join(f"{name:23} = {value}\n" for name, value in self.slurm_conf.items())
            case ["show", "partition"]:
                return (
                    f"PartitionName=spot GraceTime={GRACE_S} MaxTime=1-00:00:00"
                    " PreemptMode=REQUEUE\n"
                    "PartitionName=owned GraceTime=0 MaxTime=UNLIMITED PreemptMode=OFF\n"
                )
            case ["update", job_id, comment]:
                self._by_id(job_id.removeprefix("JobId=")).comment = comment.partition("=")[2]
        return ""

    def _sinfo(self, *_, **__):
        return "127.0.0.1|\n"

    def _srun(self, options, pid, **_):
        step = psutil.Process(pid)
        job = self._by_id(step.environ()["SLURM_JOB_ID"])
        job.step = step
        return ""

    def _by_id(self, job_id):
        return next(job for job in self.jobs if str(job.id) == job_id)

    def _schedule(self):
        for job in self.jobs:
            if job.state == "PENDING" and not job.restarts and self._has_room_for(job):
                job.state, job.reason, job.node = "RUNNING", "None", f"n{job.id}"
                job.start = int(time.time())
                job.end = job.start + 60 * int(job.options["time"])
                if self.run_guests:
                    self._start(job)

    def _has_room_for(self, job):
        running = [
            j for j in self.jobs if j.state == "RUNNING" and j.options["partition"] == "spot"
        ]
        return job.options["partition"] != "spot" or len(running) < self._capacity

    def _start(self, job):
        def on_exit():
            with self._lock:
                ending = "FAILED" if guest.exit_code else "COMPLETED"
                self._end(job, "CANCELLED" if job.state == "COMPLETING" else ending)

        env = {"SLURM_JOB_ID": str(job.id), "SLURM_NTASKS": "1", "SLURMD_NODENAME": job.node}
        url, root = "http://127.0.0.1:9", self.folder / job.node
        guest = job.guest = GuestMachine(root, job.script, url, on_exit, env, as_command=True)
        guest.env["PATH"] = f"{self.bin}:{guest.env['PATH']}"
        guest.start()

    def _end(self, job, state):
        if job.state in LIVE:
            job.state, job.end = state, int(time.time())
            job.start = job.start or job.end
            self._schedule()
