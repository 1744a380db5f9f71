"""The memory of one rank in each pipeline stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from moorage.sizing.profiles import Profile
from moorage.sizing.settings import Settings
from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Card
from moorage.spec.units import GIB, MIB


@dataclass(frozen=True)
class StageMemory:
    weights_bytes: int
    overhead_bytes: int
    """Inside the budget, `extra_memory` included."""
    margin_bytes: int
    """Held back from the cache in case the estimate is wrong."""
    context_bytes: int
    """On the card but outside the budget."""
    _token_bytes: int
    _length: int

    def cache_bytes_for(self, requests: int) -> int:
        """The cache that holds this many requests of `max_model_len`; 0 for a model that keeps none."""
        return requests * -(-self._length // 16) * 16 * self._token_bytes

    def tokens_in(self, cache_bytes: int) -> int:
        """The tokens that a cache of this size holds, in requests of `max_model_len`."""
        return max(cache_bytes, 0) // (16 * self._token_bytes) * 16 if self._token_bytes else 0


def footprint(
    shape: ModelShape, profile: Profile, settings: Settings, cards: Sequence[Card | None]
) -> tuple[StageMemory, ...]:
    """One result for each pipeline stage, on that stage's card. None is a CPU."""
    size, ranks = 4 if settings.dtype == "float32" else 2, settings.tensor_parallel_size
    weight_size = {None: size, "awq": 0.55, "gptq": 0.55}.get(settings.quantization, 1.05)
    token = 2 * max(shape.kv_heads // ranks, 1) * shape.head_size * (1 if settings.kv_cache_dtype else size)
    working = settings.max_num_seqs * shape.vocab_size * 15 + settings.max_num_batched_tokens * shape.hidden_size * 8
    return tuple(
        StageMemory(
            int(shape.parameters * weight_size * layers / shape.layers / ranks),
            working + (256 * MIB if card else 600 * MIB) + settings.extra_memory,
            400 * MIB if card else 128 * MIB,
            500 * MIB if card else 0,
            token * layers if settings.runner == "generate" else 0,
            settings.max_model_len,
        )
        for layers, card in zip(settings.layers_per_stage, cards, strict=True)
    )


def host_bytes(profile: Profile, settings: Settings) -> int:
    """The RAM that one rank on a GPU needs."""
    return 4 * GIB
