"""Who gets the room when more replicas are wanted than fit."""

from collections import Counter

import pytest
from simulation.looking import HALF, ON_DEMAND, WHOLE, codes, engines, gpus, states

LONG = 10_000


def test_a_model_that_wants_more_replicas_than_fit_gets_those_that_do(serving):
    scaling = {"min": 4, "max": 20, "target_requests": 1, "up_after": 1}
    world = serving({"a": ["H100"] * 6 + ["L40S"] * 6}, m={"share": 0.6, "replicas": scaling})
    world.send("m", count=24, seconds=LONG)
    assert (Counter(states(world.run(120), "m")), codes(world.status())) == ({"ready": 12, "pending": 8}, [])


def test_a_failed_replica_makes_way_before_one_that_serves(serving):
    scaling = {"min": 1, "max": 2, "target_requests": 1, "up_after": 1}
    world = serving(gpus(2), m={**WHOLE, "replicas": scaling}, z=WHOLE | ON_DEMAND)
    world.send("m", count=4, seconds=LONG)
    world.run(30).break_gpu("a", 0)
    world.crash("m", 0)
    world.run_until(lambda: states(world, "m") == ["failed", "ready"]).faults.clear()
    before, requests = engines(world, "m"), world.send("z")
    world.run_until(lambda: requests.outcome)
    assert (requests.outcome, engines(world, "m")) == ("answered", before)


@pytest.mark.parametrize(
    ("busy_for", "priorities", "waited", "evicted"),
    [
        ((20, 5), (0, 0), 1, ["b"]),
        ((20, 5), (-1, 0), 1, ["a"]),
        ((LONG, 5), (0, 0), 1, ["b"]),
        ((LONG, LONG), (0, 0), 1, ["a"]),
        ((LONG, LONG), (1, 1), 100, []),
        ((LONG, LONG), (1, 1), 290, ["a"]),
    ],
    ids=["longest idle", "lowest priority", "idle before busy", "turn over", "outranked", "no starving"],
)
def test_who_makes_room_for_a_waking_model(serving, busy_for, priorities, waited, evicted):
    awake = {name: {**HALF, **ON_DEMAND, "priority": each} for name, each in zip("ab", priorities, strict=True)}
    world = serving(gpus(1), **awake, c=HALF | ON_DEMAND)
    for name, seconds in zip("ab", busy_for, strict=True):
        world.run(1).send(name, seconds=seconds)
    world.run(60).send("c")
    world.run(waited)
    assert [name for name in "ab" if not engines(world, name)] == evicted


def test_a_busy_model_keeps_its_room_for_a_turn(serving):
    world = serving(gpus(1), a=WHOLE | ON_DEMAND, b=WHOLE | ON_DEMAND)
    world.send("a", seconds=LONG)
    world.run_until(lambda: engines(world, "a")).send("b")
    assert engines(world.run(9), "a")
    assert not engines(world.run(30), "a")
