"""Seeds, and the scenarios that once failed. `benchmarks/simulation.py` runs many more, and shrinks those that fail."""

import json
from pathlib import Path

import pytest

from simulation.scenarios import SETUPS, play, scenario_of

KEPT = [json.loads(line) for line in Path(__file__).with_name("kept.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("setup", range(42))
def test_the_invariants_hold(setup):
    for seed in range(setup, 10 * SETUPS, SETUPS):
        print(f"python benchmarks/simulation.py --show {seed}")
        play(scenario_of(seed))


@pytest.mark.parametrize("scenario", KEPT, ids=lambda scenario: scenario["name"])
def test_what_once_failed(scenario):
    play(scenario)


def test_a_seed_always_runs_the_same_way():
    first, second = (play(scenario_of(3)) for _ in range(2))
    assert first.log
    assert (first.log, first.now, first.state.table) == (second.log, second.now, second.state.table)
