"""A seed's world with one service in it. Once healed, the service must be whole, and then go."""

from supervisor.daemon.state.admissions import Revision
from tests.faults.serving.checks import ServiceChecks
from tests.faults.serving.server import Server, is_bad
from tests.faults.serving.user import Owner
from tests.faults.world import UNBIASED, World
from workers.storage import protocol

TICK_S = 20  # between two looks at the replicas, and two turns of an admission with no news
SETTLES_WITHIN_S = 3600  # an update of four replicas, one at a time, and after three failures
STEADY_S = 900


class ServiceWorld(World):
    FAULTS_FOR_S = (600, 2400)
    Attempt = Server

    def __init__(self, seed, bias=UNBIASED):
        super().__init__(seed, bias)
        self.pipeline = False
        self.operator = Owner(self)
        self.checks = ServiceChecks(self)
        self._is_watched = True
        self.timeline.after(TICK_S, self._tick)

    def servers(self):
        """The agents whose replicas would truly answer a request."""
        return [agent for agent in self.agents() if agent.attempt and agent.attempt.is_serving]

    def when_healed(self):
        timeline, service = self.timeline, self.checks.service
        if is_bad(service.code()) and service.is_live():
            self.operator.do("update_code")
        give_up_at = timeline.now + SETTLES_WITHIN_S
        steady_since = timeline.now
        while timeline.now < steady_since + STEADY_S:
            timeline.run_for(TICK_S)
            if service.flaw():
                steady_since = timeline.now
                if timeline.now > give_up_at:
                    service.demand_whole()
        service.demand_page_for_failed_update()
        self._is_watched = False
        self.operator.do("cancel")

    def rest_s(self, duty):
        return TICK_S if duty == "groups" and self._is_watched else super().rest_s(duty)

    def _tick(self):
        if self._is_watched:
            servers = self.servers()
            for agent in servers:
                agent.attempt.carry(self.operator.load / len(servers))
            self.checks.service.look()
            self.timeline.after(TICK_S, self._tick)

    def _on_write(self, key, data):
        super()._on_write(key, data)
        if key.startswith("admissions/g"):
            self.checks.service.admitted(protocol.decode(data, Revision))
            self.nudge("groups", 0.5)

    def _on_save(self, before, after):
        super()._on_save(before, after)
        self.nudge("groups", 0.5)
