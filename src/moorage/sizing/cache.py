"""The KV cache of one rank, in the blocks that engines hand out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from moorage.sizing.profiles import Profile
from moorage.sizing.settings import Settings
from moorage.sizing.shape import Attention, State
from moorage.sizing.weights import divide_up, round_up

BLOCK_TOKENS = 16
NULL_BLOCKS = 1
"""vLLM sets one aside, to stand for tokens that have left a window."""

CACHE_DTYPE_BYTES = {
    "float16": 2,
    "bfloat16": 2,
    "fp8": 1,
    "fp8_e4m3": 1,
    "fp8_e5m2": 1,
    "fp8_inc": 1,
    "fp8_ds_mla": 656 / 576,
}


@dataclass(frozen=True)
class CacheLayout:
    block_bytes: int
    blocks_per_request: int
    spare_blocks: int
    request_tokens: int

    def bytes_for(self, requests: int) -> int:
        return (requests * self.blocks_per_request + self.spare_blocks) * self.block_bytes if requests else 0

    def tokens_in(self, cache_bytes: int) -> int:
        if not self.block_bytes:
            return 0
        blocks = max(cache_bytes // self.block_bytes - self.spare_blocks, 0)
        return blocks * self.request_tokens // self.blocks_per_request


NO_CACHE = CacheLayout(0, 0, 0, 0)


def cache_layout(kinds: Sequence[tuple[Attention | State, int]], profile: Profile, settings: Settings) -> CacheLayout:
    """For a stage with these kinds of layers, and so many of each.

    vLLM sorts layers into groups of one kind and equal size, padding the last of each kind.
    A block is one page for each layer of one group, and all pages are equally large.
    """
    if not kinds:
        return NO_CACHE
    token_bytes = max(
        (bytes_per_token(each, profile, settings) for each, _ in kinds if isinstance(each, Attention)), default=0
    )
    state_bytes = max((_state_bytes(each, settings) for each, _ in kinds if isinstance(each, State)), default=0)
    # Beside recurrent layers, a page of attention grows until a state fits in one.
    page_tokens = round_up(max(divide_up(state_bytes, token_bytes), 1), BLOCK_TOKENS) if token_bytes else BLOCK_TOKENS
    layers: Counter[Attention | State | None] = Counter()
    for kind, count in kinds:
        layers[kind if isinstance(kind, State) or _frees_old_tokens(kind, profile) else None] += count
    fewest, most = min(layers.values()), max(layers.values())
    group = most if most < 1.5 * fewest else fewest
    blocks = sum(
        divide_up(count, group) * _pages(kind, page_tokens, profile, settings) for kind, count in layers.items()
    )
    page_bytes = max(page_tokens * token_bytes, state_bytes)
    return CacheLayout(group * page_bytes, blocks, NULL_BLOCKS, settings.max_model_len)


def _frees_old_tokens(attention: Attention, profile: Profile) -> bool:
    return bool(attention.window) and (profile.frees_chunks if attention.chunked else profile.frees_windows)


def _pages(kind: Attention | State | None, page_tokens: int, profile: Profile, settings: Settings) -> int:
    """The most that one layer holds for one request. None is attention that keeps every token."""
    if isinstance(kind, State):
        return 2 if profile.overlaps_steps else 1
    if kind is None or kind.window is None:
        return divide_up(settings.max_model_len, page_tokens)
    steps = settings.pipeline_parallel_size + 1 if profile.overlaps_steps else 1
    tokens = min(kind.window + steps * settings.step_tokens, settings.max_model_len)
    # A window that slides need not start at the edge of a page.
    return divide_up(tokens, page_tokens) + (not kind.chunked)


def bytes_per_token(attention: Attention, profile: Profile, settings: Settings) -> int:
    values = divide_up(attention.kv_heads, settings.tensor_parallel_size) * attention.values_per_head
    if attention.latent_values and profile.caches_latents:
        values = attention.latent_values
    value_bytes = CACHE_DTYPE_BYTES.get(settings.kv_cache_dtype or "", settings.value_bytes)
    return round(values * value_bytes) + attention.index_bytes


def _state_bytes(state: State, settings: Settings) -> int:
    recurrent = state.recurrent_values * (4 if state.float32 else settings.value_bytes)
    return divide_up(state.convolution_values * settings.value_bytes + recurrent, settings.tensor_parallel_size)
