"""Counts of each model's traffic. They are plain numbers, because some change with every token."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

from moorage.engines.metrics import EngineMetrics
from moorage.gateway.exchange import Exchange
from moorage.gateway.paths import INFERENCE_PATHS
from moorage.runtime.routes import Endpoint, Routes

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


class Tally:
    def __init__(self) -> None:
        self.statuses: Counter[int] = Counter()
        self.errors: Counter[str] = Counter()
        self.failed = self.retries = self.resumed = 0
        self.prompt_tokens = self.generation_tokens = 0.0
        self.duration, self.queue_wait, self.first_token = Histogram(WAITS), Histogram(WAITS), Histogram(WAITS)
        self.between_tokens = Histogram(GAPS)


class Tallies:
    def __init__(self, routes: Routes) -> None:
        self.by_model: defaultdict[str, Tally] = defaultdict(Tally)
        self._routes = routes
        self._last_seen: dict[Endpoint, tuple[str, EngineMetrics]] = {}

    def count(self, exchange: Exchange) -> None:
        if exchange.route not in INFERENCE_PATHS:
            return
        tally = self.by_model[exchange.model or NO_MODEL]
        tally.statuses[exchange.status] += 1
        if exchange.error or (exchange.status >= 400 and exchange.status != 499):
            tally.errors[exchange.error or ("engine_failed" if exchange.status >= 500 else "engine_refused")] += 1
            tally.failed += 1
        if exchange.attempts or exchange.queue_seconds:
            tally.retries += max(0, exchange.attempts - 1)
            tally.duration.observe(exchange.seconds)
            tally.queue_wait.observe(exchange.queue_seconds)

    def catch_up(self) -> None:
        """Add the tokens that engines have reported since the last call, so that totals outlast restarts."""
        serving = {endpoint: name for name, route in self._routes.models.items() for endpoint in route.endpoints}
        known = {endpoint: (name, EngineMetrics()) for endpoint, name in serving.items()} | self._last_seen
        self._last_seen = {}
        for endpoint, (name, before) in known.items():
            tally, now = self.by_model[name], endpoint.metrics
            tally.prompt_tokens += max(0, now.prompt_tokens - before.prompt_tokens)
            tally.generation_tokens += max(0, now.generation_tokens - before.generation_tokens)
            if endpoint in serving or endpoint.ongoing:
                self._last_seen[endpoint] = (name, now)
        for name in self.by_model.keys() - self._routes.models.keys() - {NO_MODEL}:
            del self.by_model[name]
