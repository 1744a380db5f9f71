"""The built-in engine's working memory and cache, which transformers lays out its own way."""

from collections.abc import Sequence
from math import lcm

from moorage.sizing.cache import BLOCK_TOKENS, NO_CACHE, CacheLayout, bytes_per_token
from moorage.sizing.profiles import Profile
from moorage.sizing.settings import Settings
from moorage.sizing.shape import Attention, ModelShape, State
from moorage.sizing.stage import Stage
from moorage.sizing.weights import divide_up
from moorage.spec.units import MIB

PROCESS_BYTES = 640 * MIB
"""Python, torch, a tokenizer and the requests being parsed."""


def cpu_overhead(shape: ModelShape, stage: Stage, settings: Settings) -> int:
    """The C library keeps freed blocks, about as much again as is in use."""
    return PROCESS_BYTES + 2 * _working_bytes(shape, stage, settings)


def gpu_overhead(shape: ModelShape, stage: Stage, settings: Settings) -> int:
    return 64 * MIB + _working_bytes(shape, stage, settings) * 5 // 4


def cache_layout(kinds: Sequence[tuple[Attention | State, int]], profile: Profile, settings: Settings) -> CacheLayout:
    """Every layer is counted at full length. Two blocks are spare, or four sectors where kinds of layers are mixed."""
    attending = [(kind, count) for kind, count in kinds if isinstance(kind, Attention)]
    if not attending or settings.runner == "pooling":
        return NO_CACHE
    counts = [count for _, count in attending]
    spare = 2 if len(counts) == 1 else max(divide_up(4 * lcm(*counts), sum(counts)), 2)
    token_bytes = sum(count * bytes_per_token(kind, profile, settings) for kind, count in attending)
    blocks = divide_up(settings.max_model_len, BLOCK_TOKENS)
    return CacheLayout(BLOCK_TOKENS * token_bytes, blocks, spare, settings.max_model_len)


def _working_bytes(shape: ModelShape, stage: Stage, settings: Settings) -> int:
    ranks, length, size = settings.tensor_parallel_size, settings.max_model_len, settings.value_bytes
    routed = 3 * stage.experts.active * stage.experts.width if stage.experts else 0
    activations = settings.step_tokens * (2 * (stage.working_values + routed) // ranks + 8 * shape.hidden_size) * size
    if settings.runner == "pooling":
        return activations + settings.step_tokens * length * (1 + size)
    head_values = max((kind.values_per_head for kind, _ in stage.caches if isinstance(kind, Attention)), default=0)
    # One layer's keys and values for the whole step, and one request's again for each query head.
    gathered = length * (settings.max_num_seqs * shape.kv_heads + shape.heads) * head_values * size // ranks
    mask = min(settings.step_tokens, length) * length * (1 + size)
    logits = shape.vocab_size * (settings.max_num_seqs * size * min(ranks, 2) + 6 * 4)
    return activations + gathered + mask + logits
