"""The user: submits jobs of every shape, then cancels, resumes, drills and removes them."""

from supervisor.core.admission.groups import member_id
from supervisor.daemon.errors import RequestError
from supervisor.daemon.operations import changes, commands, submission
from supervisor.files.job import JobFile
from tests.faults.training import Workload

PAGE_AFTER_S = 120
RAISED_BUDGET = 40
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

    def schedule(self, duration_s):
        random = self._random
        self._timeline.after(1, self.submit)
        if random.random() < 0.25:
            self._timeline.after(random.uniform(0, duration_s / 2), self.submit)
        for _ in range(random.randint(1, 6)):
            self._timeline.after(random.uniform(0, duration_s), self.act)

    def submit(self):
        name = f"job{len(self.files)}"
        data = self._job_file(name)
        self.files[name] = data
        self._timeline.say("operator", f"submits {data}")
        file, uploads = JobFile.model_validate(data), submission.Uploads(None, {})
        self._ask(lambda context: submission.submit(context, file, {}, uploads))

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
        return self.files[job.name.partition("-")[0]]["policy"].get("budget")

    def workload(self, job):
        random = self._random
        return Workload(
            work_s=job.spec.work_s or random.uniform(100, 600),
            saves=random.randint(0, 3),
            saves_when_asked=random.random() < 0.6,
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
            try:
                request(daemon.context)
                self._timeline.say("operator", f"{daemon.name}: done")
            except RequestError as error:
                self._timeline.say("operator", f"{daemon.name}: {error}")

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

    def _drill(self, context, target):
        self._world.troubles.note(target.id)
        commands.evict(context, target, self._random.choice((None, 0, 20)), 0)

    def _remove(self, context, target):
        commands.remove(context, target)
