"""One seed's whole world, and its run: faults, then healing, then the demand for quiet."""

import itertools
import logging
import random
import re
import traceback
from collections.abc import Mapping
from contextlib import contextmanager, nullcontext
from typing import NamedTuple
from unittest import mock

import structlog

from supervisor.core.admission import permits
from supervisor.core.jobs.paging import FAILURE_PAGES_FOR_S
from supervisor.daemon.operations import submission
from supervisor.files.config import Config
from supervisor.files.limits import Limits
from tests.faults.attempt import Attempt
from tests.faults.checks import Checks
from tests.faults.checks.pages import OnCall
from tests.faults.cloud import Cloud
from tests.faults.daemon import Daemon
from tests.faults.faults import Faults
from tests.faults.memory_bucket import MemoryBucket
from tests.faults.memory_file import MemoryFile
from tests.faults.memory_store import MemoryRedis
from tests.faults.scheduler import TRAITS, Scheduler
from tests.faults.threads import virtual_locks
from tests.faults.timeline import Timeline, Violation
from tests.faults.training import Training
from tests.faults.troubles import CONTROLLER, Troubles
from tests.faults.user import Operator
from workers.storage import protocol

# Shorter than the defaults, so that a short run meets every limit.
CONFIG = Config.model_validate(
    {
        "cloud_calls_per_second": 0,
        "gateway": {"address": "gateway.invalid:8471"},  # which a service needs; nobody dials it
        "timing": {
            "silence_limit": "5m",
            "boot_limit": "10m",
            "gang_wait": "3m",
            "return_after": "2m",
            "stop_grace": "1m",
            "prune_grace": "1m",
        },
    }
)
# The largest gang fits each, even on on-demand.
LIMITS = (
    {"total": {"machines": 3}},
    {"total": {"machines": 4}, "each_user": {"machines": 3}},
    {"total": {"hourly_cost": 110}, "each_user": {"machines": 4}},
)
# A duty with no news rests this long. Its skipped ticks would have found nothing.
IDLE_S = 150
WATCH_S = 120  # a longer gap between looks at the heartbeats would pass for a hang
DEAL_S = 20  # members spend their allowances with no news
QUEUE_S = 30  # a budget needs to hear that a request is still waiting
NOTICE_S = 400  # for a healthy controller to notice and page what is wrong
PROGRESS_LIMIT_S = 7200  # for each submission, since they may have to take turns


class Bias(NamedTuple):
    """Fixes what a seed would draw, so that a few seeds meet a rare case."""

    faults: tuple[str, ...] = ()  # these alone
    lasting_s: float | None = None  # each of them
    cut_off_at: str | None = None  # once, at an attempt's "commit 2" or when it has "succeeded"
    job: Mapping[str, object] = {}  # keys of every job file
    acts: tuple[str, ...] = ()  # of the operator
    limits: Mapping[str, object] = {}  # of the configuration
    pipeline: bool = False  # each submission waits for an earlier one
    traits: tuple[str, ...] = ()  # of the provider, from `scheduler.TRAITS`


UNBIASED = Bias()


class World:
    FAULTS_FOR_S = (200, 900)
    Attempt = Attempt

    def __init__(self, seed, bias=UNBIASED):
        self.bias = bias
        self.seed, self.random = seed, random.Random(seed)
        # How the deployment is used. Drawn apart, so that adding a use leaves other seeds alone.
        self.usage = random.Random(f"usage {seed}")
        limits = self.usage.choice(LIMITS) if self.draws(0.25) else bias.limits
        self.config = CONFIG.model_copy(update={"limits": Limits.model_validate(limits)})
        self.limits = self.config.limits.for_core()
        self.timeline = Timeline()
        self.troubles = Troubles(self.timeline)
        self.bucket = MemoryBucket(lambda: self.timeline.now)
        self.redis = MemoryRedis(lambda: self.timeline.now)
        self.bucket.on_write, self.bucket.before_list = self._on_write, self._before_list
        self.redis.on_save = self._on_save
        self.traits = bias.traits or self._draw_traits()
        self.cloud = Scheduler(self, self.traits) if self.traits else Cloud(self)
        self.faults = Faults(self)
        self.pipeline = self.draws(0.2) or bias.pipeline
        self.takes_turns = self.pipeline or bool(self.limits)
        self.operator = Operator(self)
        self.on_call = OnCall(self)
        self.checks = Checks(self)
        self.idle_s = IDLE_S
        self.daemons, self.reports = [], []
        self.workloads, self.trainings = {}, {}
        self._tasks = {}
        self._daemon_numbers = itertools.count(1)

    def run(self):
        timeline, checks = self.timeline, self.checks
        for _ in range(self.random.choice((1, 2, 2))):
            self.start_daemon()
        duration_s = self.random.uniform(*self.FAULTS_FOR_S)
        self.operator.schedule(duration_s)
        self.faults.schedule(duration_s)
        timeline.run_for(duration_s)

        self._announce("the controller has no more faults", self.faults.stop)
        while not self.daemons:
            timeline.run_for(10)
        with checks.expecting_pages():
            timeline.run_for(NOTICE_S)

        self._announce("everything is healed", self.faults.heal)
        self.when_healed()
        give_up_at = timeline.now + PROGRESS_LIMIT_S * (
            len(self.operator.files) if self.takes_turns else 1
        )
        while not checks.is_all_over() and timeline.now < give_up_at:
            timeline.run_for(100)
            self.operator.give_up_on(checks.orphans())
        checks.demand_progress()
        self.idle_s = NOTICE_S / 2
        timeline.run_for(NOTICE_S + 100)
        checks.settled()

        self._announce("a person removes the unknown machines", self._remove_unknown_machines)
        self.idle_s = FAILURE_PAGES_FOR_S
        with checks.expecting_quiet():
            timeline.run_for(FAILURE_PAGES_FOR_S + 100)
        checks.finished()

    def when_healed(self):
        """Jobs need nothing more: they end by themselves."""

    def draws(self, chance):
        """Whether this seed has a use that only some have. With a bias it has just those named."""
        return self.bias._replace(traits=()) == UNBIASED and self.usage.random() < chance

    def _draw_traits(self):
        dice = random.Random(f"provider {self.seed}")
        if self.bias != UNBIASED or dice.random() >= 1 / 3:
            return ()
        return tuple(dice.sample(TRAITS, dice.randint(1, len(TRAITS))))

    def rest_s(self, duty):
        """How long a duty with no news may skip its ticks."""
        if duty == "heartbeats" and not self.checks.is_all_over():
            return WATCH_S
        if duty.startswith("listing") and self.cloud.queued():
            return QUEUE_S
        jobs = (record.job for record in self.checks.records.values())
        if duty == "groups" and any(job.group_budget and not job.outcome for job in jobs):
            return DEAL_S
        return self.idle_s

    def nudge(self, duty, within_s):
        for daemon in self.daemons:
            daemon.nudge(duty, within_s * self.random.random())

    def rouse(self):
        for daemon in self.daemons:
            daemon.rouse(self.random.random() / 2)

    def watch_timers(self):
        for daemon in self.daemons:
            daemon.watch_timers(0.01 + self.random.random() / 10)

    def on_death(self, daemon):
        self.daemons.remove(daemon)
        delay_s = self.random.choice((2, 2, 20, 100, 600)) * self.random.random()
        self.timeline.after(delay_s, lambda: self.start_daemon(daemon.spool))
        self.troubles.note(CONTROLLER, 0 if self.daemons else delay_s)

    def agents(self):
        return [vm.agent for vm in self.cloud.with_twins() if vm.agent and vm.agent.running]

    def task(self, job, version):
        return self._tasks[protocol.task_key(job, version)]

    def workload(self, job):
        if job not in self.workloads:
            self.workloads[job] = self.operator.workload(self.checks.records[job].job)
            self.timeline.say(job, str(self.workloads[job]))
        return self.workloads[job]

    def training(self, job, assignment):
        key = job, assignment.number
        if key not in self.trainings:
            self.trainings[key] = Training(self, job, len(assignment.members))
        return self.trainings[key]

    def _announce(self, what, action):
        self.timeline.say("=====", what)
        action()

    def start_daemon(self, spool=None):
        name = f"daemon{next(self._daemon_numbers)}"
        self.daemons.append(Daemon(self, name, spool or MemoryFile({}, "spool")))

    def _remove_unknown_machines(self):
        for vm in self.cloud.existing():
            self.cloud.end(vm, "removed by a person")

    def _on_write(self, key, data):
        folder, _, name = key.partition("/")
        if folder == "records" and not name.endswith("history.json"):
            self.checks.recorded(data)
        elif folder in ("admissions", "submits"):
            self.nudge("groups" if folder == "admissions" else folder, 5)
        elif folder == "inbox":
            self.reports.append((key, data))
            self.nudge("inbox", 0.5)
        elif name.endswith("/control.json"):
            for agent in self.agents():
                if name.startswith(f"{agent.vm.job}/"):
                    agent.poke(self.random.uniform(0, 2 if agent.attempt else 0.25))
        elif re.search(r"/task(-\d+)?\.json$", name):
            self._tasks[key] = protocol.decode(data, protocol.Task)

    def _before_list(self, prefix):
        if prefix == protocol.HEARTBEATS:
            for agent in self.agents():
                agent.beat()

    def _on_save(self, before, after):
        old, new = before and before.job, after.job
        if not old or old.conditions != new.conditions:
            self.nudge("pager", 0.25)
        if new.spec.group and (not old or old.outcome != new.outcome or not new.instances):
            self.nudge("groups", 0.5)
        if any(permits.concerns(r.job, self.limits) for r in self.checks.records.values()):
            self.nudge("groups", 0.5)
        if old and old.checkpoint != new.checkpoint:
            self.nudge("janitor", 1)


@contextmanager
def deterministic():
    """Ids by count, and no log: the trace says what happened."""
    numbers, before = itertools.count(1), structlog.get_config()
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL),
        logger_factory=structlog.ReturnLoggerFactory(),
    )
    try:
        with mock.patch.object(submission, "_new_id", lambda kind: f"{kind}{next(numbers)}"):
            yield
    finally:
        structlog.configure(**before)


def simulate(seed, bias=UNBIASED, kind=World):
    """The world as it ended, and the promise that was broken, if any."""
    with deterministic():
        world = kind(seed, bias)
        try:
            with virtual_locks() if world.faults.may_hang else nullcontext():
                world.run()
        except Violation as violation:
            return world, str(violation)
        except Exception:
            return world, f"unexpected error: {traceback.format_exc()}"
    return world, None
