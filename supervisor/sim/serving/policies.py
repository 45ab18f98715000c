"""The policies that a service can be simulated under."""

from collections.abc import Callable

from supervisor.sim.serving.replay import default
from supervisor.sim.serving.spothedge import spothedge
from supervisor.sim.serving.world import Run, World

POLICIES: dict[str, Callable[[World, float], Run]] = {"default": default, "spothedge": spothedge}
