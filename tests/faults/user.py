"""The user: submits jobs of every shape, then cancels, resumes, updates and removes them."""

import itertools
from contextlib import suppress

from supervisor.core.admission.groups import member_id
from supervisor.core.observations import Amend
from supervisor.daemon.errors import RequestError
from supervisor.daemon.operations import changes, commands, submission
from supervisor.daemon.operations.versions import NewFile
from supervisor.files.job import JobFile
from tests.faults.scheduler import SHORT_RUN_S
from tests.faults.training import Workload
from workers.storage.checkpoints.errors import NothingStored
from workers.storage.checkpoints.store import CheckpointStore

PAGE_AFTER_S = 120
RAISED_BUDGET = 40
NO_UPLOADS = submission.Uploads(None, {})
CHANGES = ("update_code", "update_policy", "cancel", "resume_with_code", "resume_at")
FLEX_POLICIES = ({"market": "flex"}, {"flex_after": "0s"}, {"flex_after": "60s"})
SHAPES = (
    {},
    {},
    {"num_nodes": 2},
    {"num_nodes": 3},
    {"num_nodes": {"min": 1, "max": 2}},
    {"num_nodes": {"min": 2, "max": 3}},
    {"array": 2},
    {"array": 3, "max_parallel": 2, "on_demand_members": 1},
)


class Operator:
    def __init__(self, world):
        self._world, self._timeline, self._random = world, world.timeline, world.random
        self.files = {}
        self._raised = set()  # the jobs and groups whose budget a resume has asked to raise
        self._acts = world.bias.acts or self._random.choice(
            (
                [],
                ["cancel"],
                ["drill"],
                ["cancel", "resume"],
                ["cancel", "resume", "drill", "remove"],
            )
        )
        self._changes = world.draws(0.3)
        if self._changes:
            self._acts = [*self._acts, *CHANGES]
        self._codes = map(str, itertools.count(1))
        self.unanswered = 0  # requests that a daemon is still working on

    def schedule(self, duration_s):
        random = self._random
        self._timeline.after(1, self.submit)
        if random.random() < 0.25:
            self._timeline.after(random.uniform(0, duration_s / 2), self.submit)
        usage = self._world.usage
        for _ in range(usage.randint(1, 2) if self._world.takes_turns else 0):
            self._timeline.after(usage.uniform(1, duration_s / 2), self.submit)
        for _ in range(random.randint(1, 6) + 3 * self._changes):
            self._timeline.after(random.uniform(0, duration_s), self.act)

    def submit(self):
        name = f"job{len(self.files)}"
        data = self._job_file(name)
        usage = self._world.usage
        user, data["envs"] = usage.choice(("ann", "bob")), {"CODE": "0"}
        if self._world.takes_turns:
            data["policy"] = {"priority": usage.randint(0, 1), **data["policy"]}
        if self._world.pipeline and self.files:
            data["after"] = [usage.choice(list(self.files))]
        self.files[name] = data
        self._timeline.say("operator", f"{user} submits {data}")
        file = JobFile.model_validate(data)
        self._ask(lambda context: submission.submit(context, file, {}, NO_UPLOADS, user=user))

    def give_up_on(self, jobs):
        """Those whose reason says that a parent will not succeed. Any other is left to hang."""
        for job in jobs:
            if any(words in job.reason for words in ("which failed", "cancelled", "removed")):
                self._timeline.say("operator", f"cancel {job.id}, which is {job.reason}")
                self._ask(
                    lambda context, j=job.id: self._cancel(context, commands.find(context, j))
                )

    def act(self):
        checks = self._world.checks
        if not self._acts or not checks.records or not self._world.faults.active:
            return
        act = self._random.choice(self._acts)
        job = self._random.choice(list(checks.records.values())).job
        whole = job.spec.group and act != "drill" and self._random.random() < 0.5
        name = job.spec.group if whole else job.id
        self._timeline.say("operator", f"{act} {name}")
        self._ask(lambda context: getattr(self, f"_{act}")(context, commands.find(context, name)))

    def budget(self, job):
        """The most that the user has allowed the job, or its group."""
        if (job.spec.group or job.id) in self._raised:
            return RAISED_BUDGET
        return self.first_budget(job)

    def first_budget(self, job):
        return self._file_of(job)["policy"].get("budget")

    def _file_of(self, job):
        return self.files[job.name.partition("-")[0]]

    def workload(self, job):
        random = self._random
        # A job that saves nothing within a run could never finish.
        must_save = self._world.cloud.longest_run_s == SHORT_RUN_S
        return Workload(
            work_s=job.spec.work_s or random.uniform(100, 600),
            saves=random.randint(0, 3),
            saves_when_asked=random.random() < 0.6 or must_save,
            hangs_without_peers=random.random() < 0.5,
            crashes_left=random.choice((0, 0, 0, 0, 1, 2)),
            setup_failures_left=int(random.random() < 0.05),
            restore_s=random.uniform(0, 20),
            save_s=random.uniform(1, 15),
            upload_s=random.uniform(1, 15),
        )

    def _job_file(self, name):
        random = self._random
        policy = {"page_after": f"{PAGE_AFTER_S}s", "max_failures": random.choice((0, 0, 1, 2))}
        work_s = random.randint(200, 700)
        for chance, options in (
            (0.05, {"market": "on-demand"}),
            (0.3, {"on_demand_after": f"{random.choice((0, 60))}s"}),
            (
                0.7 if self._world.faults.market_only else 0.25,
                {"work": f"{work_s}s", "deadline": f"{work_s + random.randint(100, 900)}s"},
            ),
            (0.25, {"budget": random.randint(1, 20)}),
        ):
            if random.random() < chance:
                policy |= options
        if "flex" in self._world.traits:
            policy |= random.choice(FLEX_POLICIES)
        checkpoint = {"keep": random.choice((1, 1, 3))}
        fixed = self._world.bias.job
        shape = {} if {"array", "num_nodes"} & set(fixed) else random.choice(SHAPES)
        drawn = {"name": name, "run": "train", "policy": policy, "checkpoint": checkpoint, **shape}
        return drawn | fixed

    def _ask(self, request):
        """Of any daemon that answers. An error leaves it open whether the request took effect."""
        daemons = [daemon for daemon in self._world.daemons if not daemon.busy]
        if not daemons:
            return
        daemon = self._random.choice(daemons)

        def ask():
            self.unanswered += 1
            try:
                request(daemon.context)
                self._timeline.say("operator", f"{daemon.name}: done")
            except RequestError as error:
                self._timeline.say("operator", f"{daemon.name}: {error}")
            finally:
                self.unanswered -= 1

        if not daemon.do(ask):
            self._timeline.say("operator", f"{daemon.name}: no answer")
        self._world.rouse()

    def _cancel(self, context, target):
        group = target.group
        jobs = [member_id(group.id, index) for index in range(group.size)] if group else [target.id]
        with self._world.checks.cancelling(jobs):
            commands.cancel(context, target)

    def _resume(self, context, target):
        budget = self._random.choice((None, None, RAISED_BUDGET))
        if budget:
            self._raised.update(job.spec.group or job.id for job in target.jobs)
        with self._world.checks.resuming([job.id for job in target.jobs]):
            changes.resume(context, target, budget)

    def _new_file(self, target):
        """The same file with other code."""
        code = next(self._codes)
        data = self._file_of(target.jobs[0]) | {"envs": {"CODE": code}}
        return NewFile(JobFile.model_validate(data), {}, NO_UPLOADS), code

    def _update_code(self, context, target):
        new, code = self._new_file(target)
        live = [job.id for job in target.jobs if job.outcome is None]
        for job in live:
            self._world.troubles.note(job)
        with self._world.checks.revising(live, code):
            changes.update_code(context, target, new)

    def _resume_with_code(self, context, target):
        new, code = self._new_file(target)
        checks, jobs = self._world.checks, [job.id for job in target.jobs]
        ended = [job.id for job in target.jobs if job.outcome in ("failed", "cancelled")]
        with checks.resuming(jobs), checks.revising(ended, code):
            changes.resume(context, target, new=new)

    def _resume_at(self, context, target):
        job = target.only().job.id
        if serials := CheckpointStore(self._world.bucket, job).history().current:
            with suppress(NothingStored), self._world.checks.resuming([job]):
                changes.resume(context, target, at=str(self._random.choice(serials)))

    def _update_policy(self, context, target):
        spec = target.jobs[0].spec
        options = [Amend(priority=self._random.randint(-1, 2)), Amend(on_demand_after_s=0)]
        if spec.deadline_at:
            options.append(Amend(deadline_at=spec.deadline_at + 300))
        if self.first_budget(target.jobs[0]):
            options.append(Amend(budget=RAISED_BUDGET))
        request = self._random.choice(options)
        if request.budget == RAISED_BUDGET:
            self._raised.update(job.spec.group or job.id for job in target.jobs)
        changes.update_policy(context, target, request)

    def _drill(self, context, target):
        self._world.troubles.note(target.id)
        commands.evict(context, target, self._random.choice((None, 0, 20)), 0)

    def _remove(self, context, target):
        commands.remove(context, target)
