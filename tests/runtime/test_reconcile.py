from support.instances import assigned, replica

from moorage.engines.causes import Cause
from moorage.runtime.decisions.instance import Instance, Move, Phase, after
from moorage.runtime.decisions.reconcile import Seen, reconcile
from moorage.spec.config import ModelConfig
from moorage.spec.findings import Code

CRASH = Cause(Code.REPLICA_FAILED, "it crashed")
CAPACITY = {("a", 0): 100, ("a", 1): 100}


def instance(id_, phase, model="chat", card=0, size=50, priority=0, **seen):
    config = ModelConfig(model="org/name", priority=priority)
    return Instance(assigned(replica(model, places=[("a", card)], size=size), id_, config), phase, 0, **seen)


def moves(wanted=(), unwanted=(), now=1):
    seen = Seen({each.assignment.id: each for each in (*wanted, *unwanted)}, CAPACITY, now)
    return {move.id: move for move in reconcile({each.assignment.id: each.assignment for each in wanted}, seen)}


def phases(*args, **kwargs):
    return {id_: move.to for id_, move in moves(*args, **kwargs).items()}


def test_a_new_replica_downloads_first():
    wanted = {"new": assigned(replica(), "new")}
    assert reconcile(wanted, Seen({}, CAPACITY, 0)) == [Move("new", Phase.DOWNLOADING)]


def test_one_engine_starts_on_a_card_at_a_time_the_more_important_first():
    found = moves([instance("low", Phase.WAITING), instance("high", Phase.WAITING, "main", priority=1)])
    assert found["high"].to is Phase.STARTING
    assert (found["low"].to, found["low"].reason) == (Phase.WAITING, "waiting for main/0 to start on the same card")


def test_engines_on_different_cards_start_together():
    found = phases([instance("x", Phase.WAITING), instance("y", Phase.WAITING, card=1)])
    assert found == {"x": Phase.STARTING, "y": Phase.STARTING}


def test_nothing_stops_on_a_card_while_an_engine_measures_it():
    assert phases([instance("new", Phase.STARTING)], [instance("old", Phase.DRAINING)]) == {"old": Phase.DRAINING}


def test_an_old_replica_serves_until_its_successor_is_ready():
    old = instance("old", Phase.READY)
    assert phases([instance("new", Phase.STARTING)], [old]) == {}
    assert phases([instance("new", Phase.READY)], [old]) == {"old": Phase.DRAINING}


def test_old_replicas_make_way_one_at_a_time():
    new = [instance(f"new-{card}", Phase.WAITING, card=card, size=90) for card in (0, 1)]
    old = [instance(f"old-{card}", Phase.READY, card=card, size=90) for card in (0, 1)]
    assert [id_ for id_, to in phases(new, old).items() if to is Phase.DRAINING] == ["old-0"]


def test_a_busy_replica_drains_until_its_deadline():
    busy = instance("old", Phase.DRAINING, ongoing=2)
    assert moves(unwanted=[busy])["old"] == Move("old", Phase.DRAINING, "requests still open: 2")
    assert phases(unwanted=[busy], now=301) == {"old": Phase.STOPPING}


def test_a_draining_replica_that_is_wanted_again_serves_again():
    assert phases([instance("old", Phase.DRAINING)]) == {"old": Phase.READY}


def test_a_start_that_takes_too_long_is_a_fault():
    move = moves([instance("slow", Phase.STARTING)], now=1201)["slow"]
    assert (move.to, move.reason) == (Phase.STOPPING, "its start did not finish within 20 min")


def test_rests_double_and_three_failed_starts_are_a_failure():
    def rests_at(failures, now):
        return not phases([instance("x", Phase.RESTING, failed_starts=failures)], now=now)

    assert [rests_at(1, 0.4), rests_at(1, 0.5), rests_at(2, 0.9), rests_at(2, 1)] == [True, False, True, False]
    assert phases([instance("x", Phase.STOPPING, done=True, failed_starts=3)]) == {"x": Phase.FAILED}


def test_a_crash_after_steady_service_starts_a_new_count():
    flaky, crash = instance("x", Phase.READY, crashes=5), Move("x", Phase.STOPPING, fault=CRASH)
    assert (after(flaky, crash, now=10).crashes, after(flaky, crash, now=60).crashes) == (6, 1)
