import random
from itertools import groupby

from moorage.controller.scaling import Scale, rescale
from moorage.spec.config import ModelConfig
from moorage.spec.routes import Load


def counts(loads, **replicas):
    """The replica count after each second of these loads. A negative load is that many queued requests."""
    model = ModelConfig(
        model="org/name", replicas={"target_requests": 10, "up_after": 15, "down_after": 60, **replicas}
    )
    scale, last_used, seen = Scale(0, 0), float("-inf"), []
    for now, load in enumerate(loads):
        last_used = now if load else last_used
        scale = rescale(scale, model, Load(max(load, 0), max(-load, 0)), last_used, now)
        seen.append(scale.count)
    return seen


def changes(seen):
    return [count for count, _ in groupby(seen)]


def test_a_lasting_load_gets_the_replicas_it_needs_up_to_max():
    assert changes(counts([35] * 60, min=1, max=8)) == [1, 4]
    assert changes(counts([500] * 60, min=1, max=3)) == [1, 3]


def test_a_short_burst_changes_nothing():
    assert changes(counts([5] * 20 + [30] * 4 + [5] * 60, min=1, max=4)) == [1]


def test_it_shrinks_only_after_a_long_lull():
    seen = counts([35] * 40 + [2] * 90, min=1, max=4)
    assert (seen[95], seen[-1]) == (4, 1)


def test_a_noisy_load_on_the_boundary_does_not_flap():
    noise = random.Random(0)
    seen = changes(counts([round(noise.gauss(20, 4)) for _ in range(3600)], min=1, max=4))
    assert seen == sorted(seen)


def test_a_waiting_request_wakes_a_model_at_once_and_only_silence_stops_it():
    seen = counts([0, 0, -1, 1] + [0] * 50 + [1] + [0] * 70, min=0, max=2)
    assert (seen[:3], seen[110], seen[-1]) == ([0, 0, 1], 1, 0)
