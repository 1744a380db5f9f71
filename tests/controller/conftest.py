import pytest
from simulation.planner import remembering
from simulation.world import World


@pytest.fixture
def serving():
    """`serving({"a": ["H100"]}, m={"share": 0.6})` is a simulated world whose start-up has been answered.

    Its invariants are checked after every event.
    """

    def start(cluster, top=None, options=None, **models):
        world = World(cluster, {"models": models, **(top or {})}, longest_tick=3, **(options or {}))
        world.answer(world.startup)
        return world.run(1)

    with remembering():
        yield start
