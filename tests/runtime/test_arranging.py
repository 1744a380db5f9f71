"""Re-planning around what runs: after a loss, for a waking model, and for a new config."""

import pytest
from support.instances import assigned
from support.serving import EXAMPLE_MODELS

from moorage.app.planning import read_shapes
from moorage.planning.planner import make_plan
from moorage.planning.problem import Problem
from moorage.runtime.decisions.arranging import Demand, arrange
from moorage.runtime.decisions.rollout import roll_out
from moorage.runtime.decisions.scaling import Load, Scale
from moorage.runtime.decisions.turns import Tenancy, claims_of
from moorage.spec.catalogue import find_card
from moorage.spec.cluster import Cluster, Gpu, Node
from moorage.spec.config_file import load_config

MODEL = str(EXAMPLE_MODELS / "Qwen/Qwen3-0.6B")


def problem(nodes="ab", top=None, **models):
    """One H100 a node. `share` is short for gpu_memory_utilization."""
    entries = {}
    for name, keys in models.items():
        rest = {key: value for key, value in keys.items() if key != "share"}
        entries[name] = {"model": MODEL, "gpu_memory_utilization": keys.get("share"), **rest}
    config = load_config({"models": entries, **(top or {})})
    cluster = Cluster(tuple(Node(name, (Gpu(0, find_card("H100")),), engines={"vllm": "0.33.0"}) for name in nodes))
    return Problem(config, cluster, read_shapes(config))


def drained(*nodes):
    return {"nodes": {node: {"drain": True} for node in nodes}}


def where(replicas):
    return {replica.name: replica.ranks[0].node for replica in replicas}


def after_losing(model, nodes="ab", top=None, **models):
    """The node of that model's first replica is lost."""
    before = make_plan(problem(nodes, top, **models)).replicas
    smaller = problem(nodes, {**(top or {}), **drained(where(before)[f"{model}/0"])}, **models)
    lengths = {replica.model: replica.max_model_len for replica in before}
    return before, arrange(smaller, Demand(before, smaller.counts, lengths))


def test_with_survive_a_lost_replica_returns_at_its_length_and_nothing_else_moves():
    before, after = after_losing("x", "abc", {"survive": "node"}, x={"replicas": 2}, y={})
    assert where(after.replicas).keys() == where(before).keys()
    assert (len(set(before) & set(after.replicas)), after.evicted) == (2, ())
    assert len({each.max_model_len for each in (*before, *after.replicas) if each.model == "x"}) == 1


def test_what_has_no_place_comes_with_the_reason():
    _, after = after_losing("x", x={"share": 0.8}, y={"share": 0.8})
    assert list(where(after.replicas)) == ["y/0"]
    assert [(finding.model, finding.code) for finding in after.findings] == [("x", "gpu-overcommitted")]


def test_a_lesser_model_gives_way_to_a_first_replica_but_not_to_a_second():
    _, after = after_losing("x", x={"share": 0.8, "priority": 1}, y={"share": 0.8})
    assert (list(where(after.replicas)), list(where(after.evicted))) == (["x/0"], ["y/0"])
    _, after = after_losing("x", "abc", x={"share": 0.8, "priority": 1, "replicas": 2}, y={"share": 0.8})
    assert (sorted(where(after.replicas)), after.evicted) == (["x/1", "y/0"], ())


def test_when_a_node_returns_only_the_crowded_move_to_it():
    models = {"x": {"share": 0.3, "replicas": 2}}
    _, crowded = after_losing("x", **models)
    whole = problem(**models)
    after = arrange(whole, Demand(crowded.replicas, whole.counts, {}, newcomers=frozenset("a")))
    assert (sorted(where(after.replicas).values()), len(set(after.replicas) & set(crowded.replicas))) == (["a", "b"], 1)
    assert arrange(
        problem("abc", **models), Demand(after.replicas, whole.counts, {}, newcomers=frozenset("c"))
    ).replicas == tuple(sorted(after.replicas, key=lambda each: each.index))


def evicted_for_c(a, b, waited=0, now=100, priorities=(0, 0)):
    """a and b run on one card, each given as (ready since, load), and c has a request waiting."""
    sleeper = {"share": 0.45, "replicas": {"min": 0}}
    models = {"a": {**sleeper, "priority": priorities[0]}, "b": {**sleeper, "priority": priorities[1]}, "c": sleeper}
    running = make_plan(problem("n", a={"share": 0.45}, b={"share": 0.45})).replicas
    whole = problem("n", **models)
    tenancies = [Tenancy(each, ready_since) for each, (ready_since, _) in zip(running, (a, b), strict=True)]
    scales = {"a": Scale(1, now), "b": Scale(1, now), "c": Scale(1, now, waiting_since=now - waited)}
    claims = claims_of(whole, tenancies, scales, {"a": a[1], "b": b[1], "c": Load(queued=1)}, now)
    return list(where(arrange(whole, Demand(running, dict.fromkeys("abc", 1), {}, claims)).evicted))


BUSY = Load(ongoing=1, last_used=100)


@pytest.mark.parametrize(
    ("situation", "evicted"),
    [
        ({"a": (0, Load(last_used=60)), "b": (0, Load(last_used=50))}, ["b/0"]),
        ({"a": (0, Load(last_used=60)), "b": (0, Load(last_used=50)), "priorities": (-1, 0)}, ["a/0"]),
        ({"a": (0, BUSY), "b": (95, Load(last_used=96))}, ["b/0"]),
        ({"a": (95, BUSY), "b": (None, BUSY)}, []),
        ({"a": (80, BUSY), "b": (70, BUSY)}, ["b/0"]),
        ({"a": (0, BUSY), "b": (1, BUSY), "priorities": (1, 1)}, []),
        ({"a": (0, BUSY), "b": (1, BUSY), "priorities": (1, 1), "waited": 150}, ["a/0"]),
    ],
    ids=[
        "longest idle",
        "lowest priority",
        "idle before busy",
        "turn not over",
        "turn over",
        "outranked",
        "no starving",
    ],
)
def test_who_makes_room_for_a_waking_model(situation, evicted):
    assert evicted_for_c(**situation) == evicted


def rollout(old, new):
    running = [assigned(each, model=old.config.models[each.model]) for each in make_plan(old).replicas]
    return roll_out(old, new, running, {each.replica.model: each.replica.max_model_len for each in running})


def test_a_new_model_restarts_the_fewest_others():
    small = {name: {"share": 0.45} for name in "xy"}
    found = rollout(problem(**small), problem(**small, big={"share": 0.9}))
    assert (len(found.restarts), len(found.kept), len(found.added)) == (1, 1, 2)


def test_a_removed_models_room_needs_no_permission():
    found = rollout(problem("a", x={"share": 0.9}), problem("a", y={"share": 0.9}))
    assert (found.restarts, list(where(found.added))) == ((), ["y/0"])


def test_a_nodes_env_replaces_only_the_replicas_on_it():
    models = {"x": {"share": 0.3, "replicas": 2}}
    found = rollout(problem(**models), problem(top={"nodes": {"b": {"env": {"NCCL_DEBUG": "INFO"}}}}, **models))
    assert (where(each.replica for each in found.kept), len(found.added), found.restarts) == ({"x/0": "a"}, 1, ())


def test_asking_to_survive_warns_when_the_running_caches_have_taken_the_room():
    models = {"x": {}, "y": {}}
    found = rollout(problem(**models), problem(top={"survive": "node"}, **models))
    assert ([finding.code for finding in found.findings], len(found.kept)) == (["cannot-survive-loss"], 2)
    assert not rollout(problem("abc", **models), problem("abc", {"survive": "gpu"}, **models)).findings
