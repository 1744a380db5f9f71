"""What an engine says of itself: the memory that it found when it started, and its counters since."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    """None where the engine did not say.

    Sizes are for one rank of the first pipeline stage: where such ranks differ, the one that is worst off.
    """

    weights_bytes: int | None = None
    kv_cache_bytes: int | None = None
    """Below zero when all else took more than the budget."""
    kv_cache_tokens: int | None = None
    """For the whole replica, in requests of `max_model_len`."""
    activation_bytes: int | None = None
    """At their peak."""
    non_torch_bytes: int | None = None
    """What libraries took outside torch's allocator."""
    graph_bytes: int | None = None
    estimated_graph_bytes: int | None = None
    """What the engine set aside for CUDA graphs before it captured them."""
    total_bytes: int | None = None
    """The size of the GPU."""
    free_at_start_bytes: int | None = None
    """Once its CUDA context existed. On an empty GPU, the context is all that is missing from the total."""
    free_after_warmup_bytes: int | None = None


@dataclass(frozen=True)
class Metrics:
    prompt_tokens: float = 0
    generation_tokens: float = 0
    cache_usage: float | None = None
    """From 0 to 1."""
    cache_tokens: int | None = None
