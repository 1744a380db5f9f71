"""Simulated time, and the connections that carry messages through it."""

import heapq
import itertools
import math
import random

LATENCY_SECONDS = 0.01


class Clock:
    """It jumps to the next thing that is due."""

    def __init__(self):
        self.now, self._due, self._order = 0.0, [], itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action, arguments))

    @property
    def next_time(self):
        return self._due[0][0] if self._due else math.inf

    def run_next(self):
        self.now, _, action, arguments = heapq.heappop(self._due)
        action(*arguments)


class Link:
    """Between the controller and one agent or gateway.

    The controller must repeat what it loses. The far end repeats its last report once the link is whole again.
    """

    def __init__(self, clock, seed, when_whole):
        self._clock, self._seed, self._when_whole = clock, seed, when_whole
        self._chance, self.is_cut = None, False

    def send(self, receive, *message):
        if self.is_cut:
            return
        delays = [LATENCY_SECONDS]
        if chance := self._chance:
            delays = [chance.choice((LATENCY_SECONDS, 0.7, 3, 11)) for _ in range(chance.choice((0, 1, 1, 2)))]
        for delay in delays:
            self._clock.after(delay, receive, *message)

    def garble(self):
        """From now on messages are lost, late, out of order and repeated."""
        self._chance = self._chance or random.Random(self._seed)

    def mend(self):
        if self._chance or self.is_cut:
            self._chance, self.is_cut = None, False
            self._when_whole()
