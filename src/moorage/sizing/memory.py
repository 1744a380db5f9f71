"""The memory of one rank in each pipeline stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from moorage.sizing import builtin
from moorage.sizing.cache import CacheLayout, cache_layout
from moorage.sizing.overhead import overhead_of
from moorage.sizing.profiles import Profile
from moorage.sizing.settings import Settings
from moorage.sizing.shape import ModelShape
from moorage.sizing.stage import stage_of
from moorage.sizing.weights import Loading, stage_weights
from moorage.spec.cluster import Card
from moorage.spec.units import GIB

# CUDA's libraries and torch, mapped by the rank's process; vLLM's own server processes come on top.
HOST_RANK_BYTES, HOST_SERVER_BYTES = 2 * GIB, 2 * GIB


@dataclass(frozen=True)
class StageMemory:
    weights_bytes: int
    overhead_bytes: int
    """Inside the budget, `extra_memory` included."""
    margin_bytes: int
    """Held back from the cache in case the estimate is wrong."""
    context_bytes: int
    """On the card but outside the budget."""
    cache: CacheLayout

    def cache_bytes_for(self, requests: int) -> int:
        """The cache that holds this many requests of `max_model_len`; 0 for a model that keeps none."""
        return self.cache.bytes_for(requests)

    def tokens_in(self, cache_bytes: int) -> int:
        """The tokens that a cache of this size holds, in requests of `max_model_len`."""
        return self.cache.tokens_in(cache_bytes)


def footprint(
    shape: ModelShape, profile: Profile, settings: Settings, cards: Sequence[Card | None]
) -> tuple[StageMemory, ...]:
    """One result for each pipeline stage, on that stage's card. None is a CPU."""
    spans = pairwise(accumulate(settings.layers_per_stage, initial=0))
    return tuple(
        _stage_memory(shape, profile.on(card), settings, card, start, end)
        for card, (start, end) in zip(cards, spans, strict=True)
    )


def host_bytes(profile: Profile, settings: Settings) -> int:
    """The RAM that one rank on a GPU needs, with its part of the server's."""
    ranks = settings.tensor_parallel_size * settings.pipeline_parallel_size
    server = HOST_SERVER_BYTES // ranks if profile.engine == "vllm" else 0
    return HOST_RANK_BYTES + server + profile.swap_bytes


def _stage_memory(
    shape: ModelShape, profile: Profile, settings: Settings, card: Card | None, start: int, end: int
) -> StageMemory:
    stage = stage_of(shape, start, end)
    weights = stage_weights(shape, Loading.of(profile, settings, card), start, end)
    overhead = overhead_of(shape, stage, profile, settings, card, weights)
    return StageMemory(
        weights_bytes=weights,
        overhead_bytes=overhead.inside_bytes + settings.extra_memory,
        margin_bytes=overhead.margin_bytes,
        context_bytes=overhead.outside_bytes,
        cache=(builtin.cache_layout if profile.engine == "builtin" else cache_layout)(stage.caches, profile, settings),
    )
