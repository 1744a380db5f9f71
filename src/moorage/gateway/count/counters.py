"""Counts of each model's traffic. They are plain numbers, because some change with every token."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from copy import copy
from typing import Self

from moorage.gateway.context import RequestContext

WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
GAPS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)

NO_MODEL = ""
"""For requests that were refused before a model was known."""


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.total += seconds

    def copy(self) -> Self:
        twin = copy(self)
        twin.counts = self.counts.copy()
        return twin


class Counters:
    def __init__(self) -> None:
        self.statuses: Counter[int] = Counter()
        self.errors: Counter[str] = Counter()
        self.failed = self.retries = self.resumed = 0
        self.duration, self.queue_wait, self.first_token = Histogram(WAITS), Histogram(WAITS), Histogram(WAITS)
        self.between_tokens = Histogram(GAPS)

    def count(self, context: RequestContext) -> None:
        self.statuses[context.status] += 1
        if context.error or (context.status >= 400 and context.status != 499):
            self.errors[context.error or ("engine_failed" if context.status >= 500 else "engine_refused")] += 1
            self.failed += 1
        if context.attempts or context.queue_seconds:
            self.retries += max(0, context.attempts - 1)
            self.duration.observe(context.seconds)
            self.queue_wait.observe(context.queue_seconds)

    def copy(self) -> Self:
        """For another thread to read."""
        twin = copy(self)
        twin.statuses, twin.errors = self.statuses.copy(), self.errors.copy()
        twin.duration, twin.queue_wait = self.duration.copy(), self.queue_wait.copy()
        twin.first_token, twin.between_tokens = self.first_token.copy(), self.between_tokens.copy()
        return twin
