"""The tensors of each layer, and what it caches."""

from dataclasses import dataclass, replace
from functools import cache

from moorage.sizing.models.families import Family
from moorage.sizing.models.fields import MAX_LAYERS, Fields
from moorage.sizing.models.mixers import Mixer, Sizes, attention, latent_attention, linear, recurrent
from moorage.sizing.shape import Attention, Experts, Layer, Split, Tensor

MAX_EXPERTS = 2**16
_RECURRENT = {"linear_attention", "mamba"}
_FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"


@dataclass(frozen=True)
class _Mlp:
    tensors: list[Tensor]
    working_values: int
    experts: Experts | None = None


def read_layers(config: Fields, family: Family, sizes: Sizes) -> list[Layer]:
    count = config.count("num_hidden_layers", "n_layer", "n_layers", "num_layers", most=MAX_LAYERS)

    @cache
    def layer(kind: str, sparse: bool) -> Layer:
        mixer = _mixer(config, family, sizes, kind)
        mlp = (_mixture if sparse else _dense)(config, family, sizes.hidden)
        tensors = (*mixer.tensors, *mlp.tensors, Tensor("norms", family.norm_vectors * sizes.hidden))
        working = max(mixer.working_values, mlp.working_values)
        return Layer(tensors, mixer.cache if family.causal else None, working, mlp.experts)

    return list(map(layer, _kinds(config, family, count), _sparse_layers(config, count)))


def _kinds(config: Fields, family: Family, count: int) -> list[str]:
    if listed := config.texts("layer_types"):
        if len(listed) < count:
            raise config.error("layer_types", f"lists {len(listed)} layers of {count}")
        return listed[:count]
    if every := config.optional_count("full_attention_interval"):
        kind = "linear_attention"
    elif config.optional_count("attention_chunk_size"):
        kind, every = _CHUNKED, config.optional_count("no_rope_layer_interval")
    elif _window(config):
        kind, every = _SLIDING, family.full_attention_every
    else:
        return [_FULL] * count
    first = config.optional_count("max_window_layers") if kind == _SLIDING else 0
    return [_FULL if index < first or (every and (index + 1) % every == 0) else kind for index in range(count)]


def _window(config: Fields) -> int:
    return config.optional_count("sliding_window", most=2**31) if config.flag("use_sliding_window", default=True) else 0


def _mixer(config: Fields, family: Family, sizes: Sizes, kind: str) -> Mixer:
    if kind in _RECURRENT and (mixer := recurrent(config, sizes.hidden)):
        return mixer
    if config.optional_count("kv_lora_rank"):
        return latent_attention(config, sizes)
    window = {_SLIDING: _window(config), _CHUNKED: config.optional_count("attention_chunk_size")}.get(kind)
    cached = Attention(sizes.kv_heads, 2 * sizes.head, window or None, chunked=kind == _CHUNKED)
    return replace(attention(config, family, sizes), cache=cached)


def _expert_count(config: Fields) -> int:
    return config.optional_count("num_local_experts", "n_routed_experts", "num_experts", most=MAX_EXPERTS)


def _sparse_layers(config: Fields, count: int) -> list[bool]:
    if not _expert_count(config):
        return [False] * count
    if len(listed := config.texts("mlp_layer_types")) >= count:
        return [kind == "sparse" for kind in listed[:count]]
    first, dense = config.optional_count("first_k_dense_replace"), set(config.counts("mlp_only_layers"))
    step = config.count("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    return [index >= first and index not in dense and (index + 1) % step == 0 for index in range(count)]


def _dense(config: Fields, family: Family, hidden: int) -> _Mlp:
    names = ("intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner", "ffn_hidden_size", "hidden_dim")
    usual = None if family.gated else int(hidden * config.number("expansion_ratio", default=4))
    # Llama 4 keeps `intermediate_size` for its experts.
    width = config.optional_count("intermediate_size_mlp") or config.count(*names, default=usual)
    return _feed_forward(config, family, "mlp", hidden, width)


def _mixture(config: Fields, family: Family, hidden: int) -> _Mlp:
    count, width = _expert_count(config), config.count("moe_intermediate_size", "intermediate_size")
    active = config.count("num_experts_per_tok", "experts_per_token", default=min(2, count), most=count)
    expert = _feed_forward(config, family, "mlp.experts.0", hidden, width)
    tensors = [Tensor("mlp.gate", count, hidden), *(replace(tensor, experts=count) for tensor in expert.tensors)]
    shared_width = (
        config.optional_count("shared_expert_intermediate_size", "shared_intermediate_size")
        or config.optional_count("n_shared_experts") * width
        or (width if config.optional_count("interleave_moe_layer_step") else 0)
    )
    shared = _feed_forward(config, family, "mlp.shared_expert", hidden, shared_width) if shared_width else _Mlp([], 0)
    return _Mlp(tensors + shared.tensors, shared.working_values, Experts(count, active, width))


def _feed_forward(config: Fields, family: Family, prefix: str, hidden: int, width: int) -> _Mlp:
    bias = config.flag("mlp_bias", "use_bias", default=family.mlp_bias)
    inward = ("gate_proj", "up_proj") if family.gated else ("up_proj",)
    tensors = [tensor for name in inward for tensor in linear(f"{prefix}.{name}", width, hidden, Split.ROWS, bias)]
    tensors += linear(f"{prefix}.down_proj", hidden, width, Split.COLUMNS, bias)
    return _Mlp(tensors, working_values=(len(inward) + 1) * width)
