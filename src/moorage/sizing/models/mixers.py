"""The half of a layer that mixes tokens: attention, latent attention, or a recurrence."""

from dataclasses import dataclass

from moorage.sizing.models.families import Family
from moorage.sizing.models.fields import Fields
from moorage.sizing.shape import Attention, Split, State, Tensor

MAX_HEADS = 4096
MAX_HEAD_SIZE = 2**14


@dataclass(frozen=True)
class Sizes:
    hidden: int
    heads: int
    kv_heads: int
    head: int


@dataclass(frozen=True)
class Mixer:
    tensors: list[Tensor]
    working_values: int
    cache: Attention | State | None = None


def read_sizes(config: Fields) -> Sizes:
    hidden = config.count("hidden_size", "n_embd", "n_embed", "d_model", "dim")
    heads = config.count("num_attention_heads", "n_head", "n_heads", most=min(MAX_HEADS, hidden))
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        kv_heads = 1
    else:
        names = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
        kv_heads = config.count(*names, default=heads, most=heads)
    head = config.count("head_dim", "kv_channels", default=hidden // heads, most=MAX_HEAD_SIZE)
    return Sizes(hidden, heads, kv_heads, head)


def linear(name: str, rows: int, columns: int, split: Split, bias: bool = False) -> list[Tensor]:
    matrix = Tensor(name, rows, columns, split, linear=True)
    bias_split = Split.WHOLE if split is Split.COLUMNS else split
    return [matrix, Tensor(f"{name}.bias", rows, split=bias_split)] if bias else [matrix]


def attention(config: Fields, family: Family, sizes: Sizes) -> Mixer:
    queries, keys = sizes.heads * sizes.head, sizes.kv_heads * sizes.head
    bias = config.flag("attention_bias", "qkv_bias", "use_qkv_bias", "use_bias", default=family.qkv_bias)
    out_bias = bias if family.out_bias is None else family.out_bias
    gates = queries if family.gated_attention else 0
    tensors = [
        *linear("self_attn.q_proj", queries + gates, sizes.hidden, Split.ROWS, bias),
        *linear("self_attn.k_proj", keys, sizes.hidden, Split.KV_HEADS, bias),
        *linear("self_attn.v_proj", keys, sizes.hidden, Split.KV_HEADS, bias),
        *linear("self_attn.o_proj", sizes.hidden, queries, Split.COLUMNS, out_bias),
    ]
    if family.qk_norm:
        tensors.append(Tensor("self_attn.qk_norm", 2 * sizes.head if family.qk_norm == "head" else queries + keys))
    # The projections, the rotated queries and keys, and the result.
    return Mixer(tensors, working_values=3 * (queries + keys) + gates)


def latent_attention(config: Fields, sizes: Sizes) -> Mixer:
    latent, query_latent = config.count("kv_lora_rank"), config.optional_count("q_lora_rank")
    rotated, value = config.count("qk_rope_head_dim"), config.count("v_head_dim")
    key = config.count("qk_nope_head_dim") + rotated
    tensors = [
        *linear("self_attn.q_b_proj", sizes.heads * key, query_latent or sizes.hidden, Split.ROWS),
        *linear("self_attn.kv_a_proj_with_mqa", latent + rotated, sizes.hidden, Split.WHOLE),
        *linear("self_attn.kv_b_proj", sizes.heads * (key - rotated + value), latent, Split.ROWS),
        *linear("self_attn.o_proj", sizes.hidden, sizes.heads * value, Split.COLUMNS),
        Tensor("self_attn.latent_norms", latent + query_latent),
    ]
    if query_latent:
        tensors += linear("self_attn.q_a_proj", query_latent, sizes.hidden, Split.WHOLE)
    if index_key := config.optional_count("index_head_dim"):
        index_heads = config.count("index_n_heads", most=MAX_HEADS)
        tensors += linear("self_attn.indexer.wq_b", index_heads * index_key, query_latent or sizes.hidden, Split.WHOLE)
        tensors += linear("self_attn.indexer.wk", index_key, sizes.hidden, Split.WHOLE)
        tensors.append(Tensor("self_attn.indexer.weights_proj", index_heads, sizes.hidden))
    # The index's key is FP8, with a float32 scale for every 128 values.
    cached = Attention(sizes.heads, key + value, latent_values=latent + rotated, index_bytes=index_key * 33 // 32)
    return Mixer(tensors, 2 * sizes.heads * (key + value), cached)


def recurrent(config: Fields, hidden: int) -> Mixer | None:
    """A gated delta net or a Mamba-2 block; None when the config describes neither."""
    if heads := config.optional_count("linear_num_value_heads", most=MAX_HEADS):
        groups, key = config.count("linear_num_key_heads", most=heads), config.count("linear_key_head_dim")
        values, kernel = heads * config.count("linear_value_head_dim"), config.count("linear_conv_kernel_dim")
        name, gates, split_by = "linear_attn", 2 * heads, groups
    elif heads := config.optional_count("mamba_n_heads", most=MAX_HEADS):
        groups, key = config.count("mamba_n_groups", most=heads), config.count("mamba_d_state")
        values, kernel = hidden * config.count("mamba_expand"), config.count("mamba_d_conv")
        name, gates, split_by = "mamba", heads, heads
    else:
        return None
    convolved = 2 * groups * key + values
    tensors = [
        *linear(f"{name}.in_proj", convolved + values, hidden, Split.ROWS),
        *linear(f"{name}.out_proj", hidden, values, Split.COLUMNS),
        Tensor(f"{name}.gates", gates, hidden, Split.ROWS),
        Tensor(f"{name}.conv1d", convolved, kernel, Split.ROWS),
    ]
    float32 = config.text("mamba_ssm_dtype") == "float32"
    return Mixer(tensors, 3 * (convolved + values), State(split_by, convolved * (kernel - 1), values * key, float32))
