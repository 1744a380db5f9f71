"""Drives `reconcile` through seeded orders of events: work finishing, faults, traffic and new plans."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

from support.instances import assigned, replica

from moorage.engines.causes import Cause
from moorage.runtime.decisions.instance import HOLDS_MEMORY, Instance, Phase, after
from moorage.runtime.decisions.reconcile import Seen, reconcile
from moorage.spec.findings import Code

CARDS = [("a", 0), ("a", 1), ("b", 0)]
CAPACITY = dict.fromkeys(CARDS, 100)
WORKING = (Phase.DOWNLOADING, Phase.STARTING, Phase.STOPPING)
ORDERS, EVENTS = 3000, 25


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.ids = count()
        self.wanted, self.earlier, self.instances, self.now = {}, {}, {}, 0.0

    def replan(self):
        """Any plan that fits by itself, whatever is still running."""
        self.earlier = self.wanted
        self.wanted = {id_: each for id_, each in self.wanted.items() if self.random.random() < 0.5}
        for _ in range(self.random.randint(1, 4)):
            places = self.random.sample(CARDS, self.random.choice([1, 1, 2]))
            planned = replica(
                self.random.choice("xyz"), self.random.randrange(2), places, self.random.choice([30, 50, 90])
            )
            if fits([planned, *(each.replica for each in self.wanted.values())]):
                new = assigned(planned, f"r{next(self.ids)}")
                self.wanted[new.id] = new

    def roll_back(self):
        self.wanted, self.earlier = self.earlier, self.wanted

    def finish(self):
        self._change_one(WORKING, done=True)

    def fail(self):
        phases = (Phase.DOWNLOADING, Phase.STARTING, Phase.READY, Phase.DRAINING)
        self._change_one(phases, fault=Cause(Code.REPLICA_FAILED, "it crashed"))

    def load(self):
        self._change_one((Phase.READY, Phase.DRAINING), ongoing=self.random.randrange(2))

    def wait(self):
        self.now += self.random.choice([0.1, 5, 400])

    def step(self):
        for _ in range(20):
            if not (moves := reconcile(self.wanted, Seen(dict(self.instances), CAPACITY, self.now))):
                return
            for move in moves:
                before = self.instances.get(move.id) or Instance(self.wanted[move.id], Phase.GONE, self.now)
                self.instances[move.id] = after(before, move, self.now)
                if move.to is Phase.GONE:
                    assert before.phase not in HOLDS_MEMORY or before.done, "a running engine was forgotten"
                    del self.instances[move.id]
                self.check()
        raise AssertionError("reconcile goes round in circles")

    def check(self):
        assert fits(each.assignment.replica for each in self.instances.values() if each.phase in HOLDS_MEMORY)
        starting = [each for each in self.instances.values() if each.phase is Phase.STARTING]
        assert max(Counter(card for each in starting for card in each.assignment.cards).values(), default=0) <= 1

    def settle(self):
        """From here on nothing goes wrong."""
        for _ in range(60):
            self.step()
            if {id_: each.phase for id_, each in self.instances.items()} == dict.fromkeys(self.wanted, Phase.READY):
                return True
            self.instances = {id_: replace(each, done=each.phase in WORKING) for id_, each in self.instances.items()}
            self.now += 100
        return False

    def _change_one(self, phases, **seen):
        if ids := [id_ for id_, each in self.instances.items() if each.phase in phases]:
            id_ = self.random.choice(ids)
            self.instances[id_] = replace(self.instances[id_], **seen)


def fits(replicas):
    load = Counter()
    for rank in (rank for each in replicas for rank in each.ranks):
        load[rank.node, rank.gpu] += rank.budget_bytes
    return all(load[card] <= CAPACITY[card] for card in load)


def test_no_card_is_ever_overcommitted_and_it_always_settles():
    for seed in range(ORDERS):
        world = World(seed)
        events = [world.replan, world.roll_back, world.finish, world.fail, world.load, world.wait]
        world.replan()
        for event in world.random.choices(events, weights=[2, 1, 12, 2, 2, 2], k=EVENTS):
            event()
            world.step()
        assert world.settle(), f"seed {seed}"
