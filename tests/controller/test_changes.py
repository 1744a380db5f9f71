"""A change takes effect when it works, and one that cannot run leaves everything as it was."""

from simulation.looking import HALF, NEXT, ON_DEMAND, WHOLE, codes, config, engines, gpus, nodes, places, states, watch
from simulation.world import World


def test_an_alias_moves_only_when_its_new_model_is_ready(serving):
    world = serving(gpus(2), old={**WHOLE, "aliases": "prod"})
    change = world.apply(config(old=WHOLE, new={**WHOLE, "aliases": "prod"}))
    sent = [world.run(0.5).send("prod") for _ in range(40)]
    world.run(2)
    assert change.outcome.applied
    assert {each.outcome for each in sent} == {"answered"}
    assert (sent[0].model, sent[-1].model) == ("old", "new")


def test_a_removed_model_serves_until_the_change_is_known_to_work(serving):
    world = serving(gpus(3), a=WHOLE, b=WHOLE)
    before = engines(world, "b")
    change = world.apply(config(a=WHOLE, c={**WHOLE, "fault": "fails"}))
    assert watch(world, lambda: engines(world, "b"), lambda: change.outcome) == [before]
    assert (change.outcome.applied, codes(change.outcome), world.alive("c")) == (False, ["replica-failed"], [])


def test_a_removed_models_room_needs_permission_and_a_rollback_starts_it_again(serving):
    world = serving(gpus(1), x=WHOLE)
    assert codes(world.answer(world.apply(config(y=WHOLE)))) == ["restarts-needed"]
    outcome = world.answer(world.apply(config(y={**WHOLE, "fault": "fails"}), allow_restarts=True))
    assert (outcome.applied, states(world, "x")) == (False, ["ready"])
    assert world.answer(world.apply(config(y=WHOLE), allow_restarts=True)).applied


def test_a_lower_count_drops_the_replica_that_has_failed(serving):
    world = serving(gpus(2), m={**WHOLE, "replicas": 2})
    world.break_gpu("a", 0)
    world.crash("m", 0)
    world.run_until(lambda: states(world, "m") == ["failed", "ready"])
    before = engines(world, "m")
    assert world.answer(world.apply(config(m=WHOLE))).applied
    assert (states(world, "m"), engines(world, "m")) == (["ready"], before)


def test_a_replica_that_has_failed_or_is_stuck_leaves_no_change_unanswered(serving):
    world = serving(gpus(4), broken={**WHOLE, "fault": "unknown-flag"}, m=WHOLE)
    world.hang_driver("a")
    began = world.now
    assert world.answer(world.apply(config(broken={**WHOLE, "fault": "unknown-flag"}, m=WHOLE | NEXT))).applied
    assert "replica-stuck" in codes(world.status())
    more = {**WHOLE, "fault": "unknown-flag", "replicas": 2}
    assert codes(world.answer(world.apply(config(broken=more, m=WHOLE | NEXT)))) == ["flag-unknown"]
    assert world.now - began < 200


def test_a_change_that_hangs_says_what_it_waits_for_and_can_be_cancelled(serving):
    world = serving(gpus(2), m=WHOLE)
    before, change = engines(world, "m"), world.apply(config(m={**WHOLE, "fault": "hangs"}))
    behind = world.run(30).apply(config(m={**WHOLE, "aliases": "prod"}))
    assert world.run(1).status().change.waiting_for == ("m/0 is starting: loading",)
    assert world.dry_run(config(m=WHOLE | NEXT)).rolls == ("m/0",)
    assert world.cancel().outcome.applied
    assert (codes(world.answer(change)), world.answer(behind).applied) == (["change-cancelled"], True)
    assert engines(world, "m") == before


def test_undo_goes_back_one_change(serving):
    world = serving(gpus(2), m=WHOLE)
    world.answer(world.apply(config(m=WHOLE, n=WHOLE)))
    assert world.answer(world.undo()).applied
    assert (list(world.state.table.routes), world.alive("n")) == (["m"], [])


def test_an_old_replica_serves_until_its_successor_is_ready(serving):
    world = serving(gpus(2), m=WHOLE)
    change = world.apply(config(m=WHOLE | NEXT))
    assert [len(each) for each in watch(world, lambda: engines(world, "m"), lambda: change.outcome)] == [1, 1]


def test_with_no_room_to_double_replicas_roll_one_at_a_time(serving):
    world = serving(gpus(4), m={**WHOLE, "replicas": 3})
    before, change = engines(world, "m"), world.apply(config(m={**WHOLE, **NEXT, "replicas": 3}))
    assert min(watch(world, lambda: len(engines(world, "m")), lambda: change.outcome)) == 3
    assert (change.outcome.applied, change.outcome.restarts, len(change.outcome.rolls)) == (True, (), 3)
    assert before.isdisjoint(engines(world, "m"))


def test_with_no_room_at_all_a_roll_needs_permission_and_still_goes_one_at_a_time(serving):
    world, new = serving(gpus(3), m={**WHOLE, "replicas": 3}), config(m={**WHOLE, **NEXT, "replicas": 3})
    assert codes(world.answer(world.apply(new))) == ["restarts-needed"]
    change = world.apply(new, allow_restarts=True)
    assert min(watch(world, lambda: len(engines(world, "m")), lambda: change.outcome)) == 2
    assert change.outcome.applied


def test_a_roll_may_take_longer_than_any_one_wait_is_allowed_to(serving):
    model = {**WHOLE, "replicas": 12, "timeouts": {"start": 60, "drain": 0}}
    world = serving(gpus(13), options={"load_seconds": 55}, m=model)
    assert world.answer(world.apply(config(m=model | NEXT))).applied
    assert not any("too long" in text for _, text in world.log)


def test_a_roll_that_fails_half_way_is_rolled_back_without_going_below_the_minimum(serving):
    world = serving(gpus(4), m={**WHOLE, "replicas": 3})
    change = world.apply(config(m={**WHOLE, **NEXT, "replicas": 3}))
    world.run_until(lambda: "draining" in states(world, "m"))
    world.break_model("m", "unknown-flag")
    world.run_until(lambda: world.state.rollout is None)
    world.faults.clear()
    assert not world.answer(change).applied
    world.invariants.check_end()
    assert [each.spec.launch.model.env for _, each in world.alive("m")] == [{}] * 3


def test_a_roll_counts_ram_as_the_planner_does(serving):
    world = serving({"a": ["H100", "H100", 6]}, m=WHOLE)
    assert codes(world.answer(world.apply(config(m=WHOLE | NEXT)))) == ["restarts-needed"]
    change = world.apply(config(m=WHOLE | NEXT), allow_restarts=True)
    assert watch(world, lambda: len(world.alive()), lambda: change.outcome) == [1, 0, 1]


def test_a_model_that_wakes_during_a_roll_takes_a_gpu_that_is_free_now(serving):
    world = serving(gpus(3), m=WHOLE, z=WHOLE | ON_DEMAND)
    change = world.apply(config(m={**WHOLE, "fault": "hangs"}, z=WHOLE | ON_DEMAND))
    requests = world.run(5).send("z")
    world.run(15)
    assert (requests.outcome, change.outcome) == ("answered", None)


def test_a_rollback_leaves_alone_what_started_meanwhile(serving):
    others = {"z": HALF | ON_DEMAND, "r": HALF}
    world = serving(nodes("abcd"), m=WHOLE, **others)
    change = world.apply(config(m={**WHOLE, "fault": "hangs"}, **others))
    world.run(5).lose(places(world, "r")[0][0])
    world.send("z", seconds=100)
    before = engines(world.run(30), "z"), engines(world, "r")
    world.cancel()
    assert all(before)
    assert not world.answer(change).applied
    assert (engines(world.run(30), "z"), engines(world, "r")) == before


def test_a_change_that_comes_while_the_first_leases_are_taken_stands():
    world = World(gpus(2), config(m=WHOLE))
    world.run_until(lambda: world.state.jobs).slow_leases(20)
    world.run_until(lambda: world.state.leasing).slow_leases(0.05)
    assert world.answer(world.apply(config(n=WHOLE))).applied
    world.invariants.check_end()
    assert (list(world.state.table.routes), states(world, "n")) == (["n"], ["ready"])


def test_a_dry_run_lists_every_roll_and_does_nothing(serving):
    model = {**HALF, "replicas": 2}
    world = serving(nodes("ab"), m=model)
    before = world.state
    command = world.dry_run(config({"engines": {"vllm": {"command": "/opt/next/vllm"}}}, m=model))
    drain = world.dry_run(config({"nodes": {"b": {"drain": True}}}, m=model))
    assert (command.rolls, drain.rolls) == (("m/0", "m/1"), ("m/1",))
    assert [(each.model, each.kind) for each in drain.changes] == [(None, "updated"), ("m", "replaced")]
    assert world.state is before


def test_a_nodes_env_replaces_only_the_replicas_on_it(serving):
    model = {"share": 0.3, "replicas": 2}
    world = serving(nodes("ab"), x=model)
    before = engines(world, "x")
    outcome = world.answer(world.apply(config({"nodes": {"b": {"env": {"NCCL_DEBUG": "INFO"}}}}, x=model)))
    assert (outcome.rolls, outcome.restarts, len(before & engines(world, "x"))) == (("x/1",), (), 1)


def test_a_new_model_restarts_the_fewest_others(serving):
    world = serving(nodes("ab"), x=HALF, y=HALF)
    before, new = engines(world, "x") | engines(world, "y"), config(x=HALF, y=HALF, big=WHOLE)
    assert codes(world.answer(world.apply(new))) == ["restarts-needed"]
    outcome = world.answer(world.apply(new, allow_restarts=True))
    assert (outcome.applied, len(outcome.restarts)) == (True, 1)
    assert len(before & (engines(world, "x") | engines(world, "y"))) == 1


def test_asking_to_survive_warns_when_the_running_caches_have_taken_the_room(serving):
    tight, roomy = serving(nodes("ab"), x={}, y={}), serving(nodes("abc"), x={}, y={})
    assert codes(tight.answer(tight.apply(config({"survive": "node"}, x={}, y={})))) == ["cannot-survive-loss"]
    assert codes(roomy.answer(roomy.apply(config({"survive": "gpu"}, x={}, y={})))) == []


def test_what_a_rollback_left_serving_can_make_way_for_the_next_change(serving):
    model = {**WHOLE, "replicas": 2}
    world = serving(gpus(3), m=model)
    world.apply(config(m=model | NEXT))
    world.run_until(lambda: "draining" in states(world, "m")).cancel()
    change = world.apply(config(m={**model, "env": {"VERSION": "3"}}))
    assert min(watch(world, lambda: len(engines(world, "m")), lambda: change.outcome)) == 2
    assert change.outcome.applied


def test_a_dry_run_lists_the_roll_of_a_model_on_demand_that_is_running(serving):
    world = serving(gpus(2), m=WHOLE | ON_DEMAND)
    world.send("m", 1, 100)
    other_vllm = config({"engines": {"vllm": {"command": "/opt/next/vllm"}}}, m=WHOLE | ON_DEMAND)
    assert world.run(30).dry_run(other_vllm).rolls == ("m/0",)
