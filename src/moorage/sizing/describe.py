"""A model's shape from its config."""

from collections.abc import Mapping
from typing import Any

from moorage.sizing.shape import ModelShape


def describe(config: Mapping[str, Any], *, pooled: bool, sentence_length: int | None) -> ModelShape:
    text = config.get("text_config", config)
    hidden, layers = text.get("hidden_size") or text["n_embd"], text.get("num_hidden_layers") or text["n_layer"]
    heads = text.get("num_attention_heads") or text["n_head"]
    kv_heads, head_size = text.get("num_key_value_heads") or heads, text.get("head_dim") or hidden // heads
    mlp = text.get("intermediate_size") or 4 * hidden
    layer = hidden * (2 * (heads + kv_heads) * head_size + 3 * mlp)
    embeddings = text["vocab_size"] * hidden * (1 if config.get("tie_word_embeddings") else 2)
    return ModelShape(
        layers=layers,
        max_length=sentence_length or text.get("max_position_embeddings") or text.get("n_positions") or 2048,
        runner="pooling" if pooled else "generate",
        dtype=config.get("torch_dtype") or config.get("dtype") or "float32",
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        hidden_size=hidden,
        vocab_size=text["vocab_size"],
        parameters=layers * layer + embeddings,
        quantization=config.get("quantization_config", {}).get("quant_method"),
    )
