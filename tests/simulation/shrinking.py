"""Cuts a failing scenario down to the actions that it needs."""

import random

from hypothesis import HealthCheck, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from simulation.invariants import ViolationError
from simulation.scenarios import play

_SETTINGS = settings(database=None, deadline=None, max_examples=2000, suppress_health_check=list(HealthCheck))


def failure_of(scenario):
    """The rule that it breaks or the type of what it raises, or None."""
    try:
        play(scenario)
    except ViolationError as violation:
        return violation.rule
    except Exception as cause:  # noqa: BLE001  That `step` raises is one more way to fail.
        return type(cause).__name__
    return None


def shrunk(scenario):
    """It fails in the same way."""
    failure, actions, known = failure_of(scenario), scenario["actions"], {}

    def only(kept):
        return {**scenario, "actions": [action for action, keep in zip(actions, kept, strict=True) if keep]}

    def fails(kept):
        if kept not in known:
            known[kept] = failure_of(only(kept)) == failure
        return known[kept]

    # Most draws keep an action, so one that fails is soon found. Shrinking then leads to False.
    subsets = st.tuples(*[st.sampled_from((False, *[True] * 5))] * len(actions))
    try:
        return only(find(subsets, fails, settings=_SETTINGS, random=random.Random(0)))
    except NoSuchExample:
        return scenario
