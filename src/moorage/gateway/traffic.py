"""The last few minutes of each model's traffic, for the dashboard and `status --watch`."""

from collections import deque
from dataclasses import dataclass
from itertools import accumulate, pairwise

from moorage.gateway.bodies import Json
from moorage.gateway.tally import WAITS, Tallies, Tally
from moorage.runtime.routes import Routes

SAMPLE_SECONDS = 2
SAMPLES = 90
RATE_SAMPLES = 5
"""Rates are over this many samples, since engines report their tokens only every few seconds."""


@dataclass(frozen=True, slots=True)
class _Sample:
    time: float
    requests: int
    failed: int
    tokens: float
    first_tokens: tuple[int, ...]

    @classmethod
    def of(cls, tally: Tally, now: float) -> "_Sample":
        return cls(now, tally.statuses.total(), tally.failed, tally.generation_tokens, tuple(tally.first_token.counts))


class Traffic:
    def __init__(self, routes: Routes, tallies: Tallies) -> None:
        self._routes, self._tallies = routes, tallies
        self._samples: dict[str, deque[_Sample]] = {}

    def sample(self, now: float) -> None:
        self._tallies.catch_up()
        self._samples = {name: self._samples.get(name) or deque(maxlen=SAMPLES + 1) for name in self._routes.models}
        for name, samples in self._samples.items():
            samples.append(_Sample.of(self._tallies.by_model[name], now))

    def to_dict(self) -> Json:
        return {name: _summary(list(samples)) for name, samples in self._samples.items()}


def _summary(samples: list[_Sample]) -> Json:
    oldest, recent, last = samples[0], samples[-RATE_SAMPLES - 1 :][0], samples[-1]
    seconds = last.time - recent.time or 1
    waits = [now - then for now, then in zip(last.first_tokens, oldest.first_tokens, strict=True)]
    return {
        "requests_per_second": (last.requests - recent.requests) / seconds,
        "tokens_per_second": (last.tokens - recent.tokens) / seconds,
        "median_first_token_seconds": _median(waits),
        "requests": [after.requests - before.requests for before, after in pairwise(samples)],
        "errors": [after.failed - before.failed for before, after in pairwise(samples)],
    }


def _median(counts: list[int]) -> float | None:
    """As Prometheus does, it takes the times in a bucket to be evenly spread."""
    half = sum(counts) / 2
    buckets = zip(pairwise((0, *WAITS, WAITS[-1])), counts, accumulate(counts), strict=True)
    inside = (high - (high - low) * (upto - half) / n for (low, high), n, upto in buckets if n and upto >= half)
    return next(inside, None)
