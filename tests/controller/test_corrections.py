"""A failed start teaches the plan, and only what Moorage chose is changed."""

import pytest
from simulation.engine import LONGEST, MOST_SEQUENCES
from simulation.looking import codes, config, finding, gpus, replicas, starts, states

from moorage.controller.corrections import MAX_CORRECTIONS
from moorage.controller.lifecycle import MAX_FAILED_STARTS


@pytest.mark.parametrize(
    ("fault", "key", "most"),
    [
        ("too-many-sequences", "max_num_seqs", MOST_SEQUENCES),
        ("too-long", "max_model_len", LONGEST),
        ("out-of-memory", "max_num_seqs", 128),
    ],
)
def test_a_setting_that_moorage_chose_is_corrected(serving, fault, key, most):
    world = serving(gpus(1), m={"fault": fault})
    [replica] = replicas(world, "m")
    assert (world.startup.outcome.applied, states(world, "m")) == (True, ["ready"])
    assert most / 2 < getattr(replica, key) <= most
    assert finding(world.status(), "plan-corrected").fixes[0].patch["models"]["m"][key] == getattr(replica, key)


def test_a_setting_that_the_user_wrote_fails_with_the_fix(serving):
    world = serving(gpus(2), m={"fault": "too-many-sequences", "max_num_seqs": 256})
    failure = finding(world.startup.outcome, "state-slots-too-few")
    assert (world.startup.outcome.applied, starts(world, "m")) == (False, MAX_FAILED_STARTS)
    assert [fix.patch for fix in failure.fixes] == [{"models": {"m": {"max_num_seqs": MOST_SEQUENCES}}}]


def test_corrections_are_bounded(serving):
    world = serving(gpus(1), m={"fault": "never-enough"})
    assert (codes(world.startup.outcome), starts(world, "m")) == (
        ["state-slots-too-few"],
        MAX_CORRECTIONS + MAX_FAILED_STARTS,
    )


def test_later_replicas_start_from_the_corrected_figures(serving):
    model = {"share": 0.3, "fault": "too-many-sequences"}
    world = serving(gpus(1), m={**model, "replicas": 2})
    assert (states(world, "m"), starts(world, "m")) == (["ready"] * 2, 3)
    assert world.answer(world.apply(config(m={**model, "replicas": 3}))).applied
    assert (states(world, "m"), starts(world, "m")) == (["ready"] * 3, 4)


def test_a_change_is_corrected_too_and_its_answer_says_so(serving):
    world = serving(gpus(2), m={"share": 0.8})
    outcome = world.answer(world.apply(config(m={"share": 0.8, "fault": "too-many-sequences"})))
    assert (outcome.applied, finding(outcome, "plan-corrected").model) == (True, "m")


def test_a_successor_that_waits_for_an_old_replicas_room_is_corrected_before_it_starts(serving):
    model = {"share": 0.8, "replicas": 3}
    world = serving(gpus(4), m=model)
    assert world.answer(world.apply(config(m={**model, "fault": "too-many-sequences"}))).applied
    assert starts(world, "m") == 3 + 1 + 3


def test_with_no_retries_the_first_failure_is_final(serving):
    world = serving(gpus(2), options={"retries": False}, m={"fault": "too-many-sequences"})
    assert (codes(world.startup.outcome), starts(world, "m")) == (["state-slots-too-few"], 1)
