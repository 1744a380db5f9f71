"""What an engine's /metrics page says. The built-in engine uses vLLM's names."""

import re
from dataclasses import dataclass

_SAMPLE = re.compile(r"^vllm:(\w+)(\{.*\})? (\S+)$", re.MULTILINE)


@dataclass(frozen=True)
class EngineMetrics:
    prompt_tokens: float = 0
    generation_tokens: float = 0
    cache_usage: float | None = None
    """From 0 to 1."""
    cache_tokens: int | None = None


def read_metrics(page: str) -> EngineMetrics:
    totals: dict[str, float] = {}
    cache: dict[str, str] = {}
    for name, labels, value in _SAMPLE.findall(page):
        if name == "cache_config_info":
            cache = dict(re.findall(r'(\w+)="(\d+)"', labels))
        elif name in ("prompt_tokens_total", "generation_tokens_total", "kv_cache_usage_perc"):
            totals[name] = totals.get(name, 0) + float(value)
    # Releases before kv_cache_size_tokens give only the blocks.
    tokens = int(cache.get("kv_cache_size_tokens", 0)) or int(cache.get("num_gpu_blocks", 0)) * int(
        cache.get("block_size", 0)
    )
    return EngineMetrics(
        totals.get("prompt_tokens_total", 0),
        totals.get("generation_tokens_total", 0),
        totals.get("kv_cache_usage_perc"),
        tokens or None,
    )
