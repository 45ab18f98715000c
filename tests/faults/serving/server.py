"""A model of the agent's attempt on a replica: the server starts, serves, and is told to stop."""

from msgspec.structs import replace

from tests.faults.attempt import Attempt

LONGEST_START_S = 30
CRASHES, NEVER_READY = "crashes", "never ready"  # how bad code's name begins


def is_bad(code):
    return code.startswith((CRASHES, NEVER_READY))


class Server(Attempt):
    def __init__(self, world, agent, assignment):
        super().__init__(world, agent, assignment)
        self.code = agent.task.envs["CODE"]
        self.is_serving = False
        self._fault = None

    def fail(self, fault):
        """With "crash" it exits, and with "hang" it stops answering its probe."""
        self._fault = fault
        self._agent.poke()

    def carry(self, requests):
        self._agent.report = replace(self._agent.report, in_flight=requests)
        self._agent.beat()

    def abandon(self):
        self._stop_serving(was_told=False)

    def _run(self):
        agent, world, serving = self._agent, self._world, self._agent.task.serving
        world.checks.running(agent.vm, self._assignment.number)
        yield from agent.until(agent.is_online, self._check_may_start)
        self._check_may_start()
        agent.update(started_at=agent.clock())
        start_s = world.random.uniform(1, LONGEST_START_S)
        yield from self._wait(
            serving.ready_within_s if self.code.startswith(NEVER_READY) else start_s
        )
        if not (self._must_stop() or is_bad(self.code)):
            self.is_serving = True
            world.timeline.say(agent.vm.instance, f"serves code {self.code}")
            agent.update(serving_at=agent.clock())
            yield from agent.until(lambda: self._must_stop() or self._fault, self._check)
            self._stop_serving(was_told=bool(self._assignment.stop))
        if self._fault == "hang":
            yield from self._wait(serving.unhealthy_after_s)
        if not self._must_stop():
            self.training.workload.crashes += 1
            return "crashed"
        self._asked_at = agent.clock()
        yield from agent.until(self._is_time_to_kill, self._check, world.random.uniform(0, 10))
        return "interrupted"

    def _wait(self, duration_s):
        return self._agent.until(self._must_stop, self._check, duration_s)

    def _stop_serving(self, was_told):
        if self.is_serving:
            self.is_serving = False
            self._agent.update(serving_at=None, in_flight=None)
            self._world.checks.stopped_serving(self._agent.vm, was_told)

    def _must_stop(self):
        """A notice is no reason to, until it has all but run out."""
        self._catch_up()
        is_due = self._agent.reached(self._agent.deadline() - 1)
        return bool(self._assignment.stop) or self.ran_out_of_budget or is_due
