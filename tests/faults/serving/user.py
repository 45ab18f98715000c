"""The user of a service: submits it, updates it to good and bad code, and loads it."""

from supervisor.daemon.operations import changes, commands
from supervisor.daemon.operations.versions import NewFile
from supervisor.files.job import JobFile
from tests.faults.serving.server import CRASHES, NEVER_READY
from tests.faults.user import NO_UPLOADS, PAGE_AFTER_S, Operator

NAME = "job0"
IN_FLIGHT = 10  # requests for each replica
NO_SPARES = 0.5  # an availability that needs none
UPDATES = ("update_code", "update_code", "update_badly", "resize")
UPSETS = ("drill", "crash_server", "hang_server", "change_load")


class Owner(Operator):
    def __init__(self, world):
        super().__init__(world)
        mixes = (
            UPDATES,
            UPSETS,
            UPDATES + UPSETS,
            (*UPDATES, *UPSETS, "cancel", "resume", "resume"),
        )
        self._acts = world.bias.acts or self._random.choice(mixes)
        self.load = 0  # requests in flight
        self.has_cancelled = False
        # If the last update was acknowledged: its code, and that of any under way as it began.
        self.promised = []
        self._under_way = []
        self.sizes = []  # every `service` that it has asked for

    def schedule(self, duration_s):
        self._timeline.after(1, self._submit_until_it_exists)
        for _ in range(self._random.randint(2, 8)):
            self._timeline.after(self._random.uniform(0, duration_s), self.act)

    def _submit_until_it_exists(self):
        if self._world.checks.records:
            return
        if not self.unanswered:  # a submit that hangs may still make a service
            self.files.clear()
            self.submit()
        self._timeline.after(600, self._submit_until_it_exists)

    def act(self):
        if self._world.checks.records and self._world.faults.active:
            self.do(self._random.choice(self._acts))

    def do(self, act):
        self._timeline.say("operator", act)
        self._ask(lambda context: getattr(self, f"_{act}")(context, commands.find(context, NAME)))

    def _job_file(self, name):
        random = self._random
        policy = {"page_after": f"{PAGE_AFTER_S}s", "max_failures": random.choice((0, 0, 1))}
        if self._world.draws(0.15):
            policy["budget"] = random.randint(10, 60)
        return {"name": name, "run": "serve", "policy": policy, "service": self._service()}

    def _service(self):
        random = self._random
        # A limit leaves room for one more machine, or no replica could overlap with another.
        most = random.randint(1, 2 if self._world.limits else 4)
        least = random.choice((most, most, random.randint(1, most)))
        service = {
            "replicas": {"min": least, "max": most, "in_flight": IN_FLIGHT},
            "on_demand_base": min(random.choice((0, 1, 1, 2)), least),
            "availability": random.choice((NO_SPARES, NO_SPARES, 0.99, 0.9999)),
            "ready_within": "2m",
        }
        self.sizes.append(service | self._world.bias.job.get("service", {}))
        return self.sizes[-1]

    def _update(self, context, target, changed):
        self.promised = []
        data = self.files[NAME] = self.files[NAME] | changed
        self._timeline.say("operator", f"to {changed}")
        self._under_way.append(code := data["envs"]["CODE"])
        in_any_order = list(self._under_way)
        try:
            new = NewFile(JobFile.model_validate(data), {}, NO_UPLOADS)
            changes.update_code(context, target, new)
        finally:
            self._under_way.remove(code)
        if data is self.files[NAME]:
            self.promised = in_any_order

    def _update_code(self, context, target):
        self._update(context, target, {"envs": {"CODE": next(self._codes)}})

    def _update_badly(self, context, target):
        code = f"{self._random.choice((CRASHES, NEVER_READY))} {next(self._codes)}"
        self._update(context, target, {"envs": {"CODE": code}})

    def _resize(self, context, target):
        self._update(context, target, {"service": self._service()})

    def _cancel(self, context, target):
        self.has_cancelled = True
        commands.cancel(context, target)

    def _resume(self, context, target):
        changes.resume(context, target)

    def _drill(self, context, target):
        self._world.checks.upset()
        commands.evict(context, target, self._random.choice((None, 0, 20)), 0)

    def _crash_server(self, context, target, fault="crash"):
        if servers := self._world.servers():
            self._world.checks.upset()
            self._random.choice(servers).attempt.fail(fault)

    def _hang_server(self, context, target):
        self._crash_server(context, target, "hang")

    def _change_load(self, context, target):
        self.load = self._random.randint(0, 5) * IN_FLIGHT
