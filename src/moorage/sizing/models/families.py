"""The architectures we know, by `model_type`: each is written as its difference from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """Where a config has a field for one of these, such as `attention_bias`, the config wins."""

    gated: bool = True
    """The MLP has three matrices, not two."""
    tied: bool = False
    qkv_bias: bool = False
    out_bias: bool | None = None
    """None follows the bias of the queries, keys and values."""
    mlp_bias: bool = False
    norm_vectors: int = 2
    """In each layer. A LayerNorm with a bias has two."""
    outer_norm_vectors: int = 1
    qk_norm: Literal["head", "all"] | None = None
    gated_attention: bool = False
    learned_positions: bool = False
    rotary: bool = True
    full_attention_every: int = 0
    """With a sliding window, one layer in this many still sees everything."""
    causal: bool = True
    has_tp_plan: bool = True
    needs_own_code: bool = False
    overflows_float16: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What the model's class assumes for a field that is left out."""
    nested_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The same for sizes, which only a config nested in another is saved without."""


def _sizes(hidden: int, mlp: int, layers: int, heads: int, vocabulary: int, length: int) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": length,
    }


LLAMA = Family()
_OWN_CODE = Family(has_tp_plan=False, needs_own_code=True)
_QWEN2 = Family(qkv_bias=True, out_bias=False, defaults={"use_sliding_window": False})
_QWEN3 = Family(qk_norm="head", defaults={"use_sliding_window": False})
_QWEN3_NEXT = Family(qk_norm="head", gated_attention=True, defaults={"partial_rotary_factor": 0.25})
_GEMMA = Family(tied=True, defaults={"head_dim": 256})
_GEMMA2 = replace(_GEMMA, norm_vectors=4, full_attention_every=2, overflows_float16=True)
_GLM = Family(qkv_bias=True, out_bias=False, defaults={"partial_rotary_factor": 0.5})
_COHERE = Family(tied=True, norm_vectors=1)
_BIASED = Family(gated=False, qkv_bias=True, mlp_bias=True, norm_vectors=4, outer_norm_vectors=2, has_tp_plan=False)
_GPT2 = replace(_BIASED, tied=True, learned_positions=True, rotary=False)
_BERT = replace(_GPT2, causal=False)

_FAMILIES = {
    "llama": Family(nested_defaults=_sizes(4096, 11008, 32, 32, 32000, 2048)),
    "mistral": Family(nested_defaults=_sizes(4096, 14336, 32, 32, 32000, 131072) | {"num_key_value_heads": 8}),
    "mixtral ministral ministral3 phi3 granite granitemoe granitemoehybrid smollm3 internlm3 exaone": LLAMA,
    "deepseek_v2 deepseek_v3 deepseek_v32 glm_moe_dsa glm4_moe_lite": LLAMA,
    "llama4_text": Family(defaults={"no_rope_layer_interval": 4}),
    "qwen2 qwen2_moe qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text": _QWEN2,
    "qwen3 qwen3_moe qwen3_vl_text qwen3_vl_moe_text": _QWEN3,
    "qwen3_next qwen3_5_text qwen3_5_moe_text": _QWEN3_NEXT,
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2,
        qk_norm="head",
        full_attention_every=6,
        nested_defaults=_sizes(2304, 9216, 26, 8, 262208, 131072) | {"num_key_value_heads": 4},
    ),
    "glm glm4_moe": _GLM,
    "glm4": replace(_GLM, norm_vectors=4, overflows_float16=True),
    "chatglm": replace(_GLM, has_tp_plan=False, needs_own_code=True),
    "gpt_oss": Family(qkv_bias=True, mlp_bias=True, full_attention_every=2),
    "minimax_m2 olmo2 olmoe": Family(qk_norm="all"),
    "olmo3": Family(qk_norm="all", full_attention_every=4),
    "olmo": Family(norm_vectors=0, outer_norm_vectors=0),
    "cohere": _COHERE,
    "cohere2": replace(_COHERE, full_attention_every=4),
    "exaone4": Family(qk_norm="head", full_attention_every=4),
    "seed_oss": Family(qkv_bias=True, out_bias=False),
    "ernie4_5": Family(tied=True),
    "phimoe": Family(norm_vectors=4, outer_norm_vectors=2),
    "stablelm": Family(out_bias=False, norm_vectors=4, outer_norm_vectors=2, has_tp_plan=False),
    "internlm2 baichuan kimi_k2": _OWN_CODE,
    "phi": replace(_BIASED, norm_vectors=2, has_tp_plan=True, defaults={"partial_rotary_factor": 0.5}),
    "gpt_neox": replace(_BIASED, has_tp_plan=True),
    "gptj": replace(_BIASED, qkv_bias=False, norm_vectors=2, has_tp_plan=True),
    "starcoder2": replace(_BIASED, tied=True, has_tp_plan=True),
    "falcon": replace(
        _BIASED, tied=True, qkv_bias=False, mlp_bias=False, norm_vectors=2, defaults={"multi_query": True}
    ),
    "bloom": replace(_BIASED, tied=True, rotary=False, outer_norm_vectors=4),
    "mpt": Family(gated=False, tied=True, rotary=False, has_tp_plan=False),
    "gpt2 opt": _GPT2,
    "gpt_bigcode": replace(_GPT2, defaults={"multi_query": True}),
    "bert roberta xlm-roberta camembert mpnet distilbert": _BERT,
    "modernbert nomic_bert": Family(tied=True, causal=False, has_tp_plan=False),
}
FAMILIES: Mapping[str, Family] = {name: family for names, family in _FAMILIES.items() for name in names.split()}
