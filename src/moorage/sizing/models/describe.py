"""A model's shape from its config."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from moorage.sizing.models.context import read_context
from moorage.sizing.models.families import FAMILIES, LLAMA, Family
from moorage.sizing.models.fields import Fields
from moorage.sizing.models.layers import read_layers
from moorage.sizing.models.mixers import read_sizes
from moorage.sizing.models.schemes import read_scheme
from moorage.sizing.models.towers import knows_tower, read_tower
from moorage.sizing.shape import Layer, ModelShape, Split, Tensor
from moorage.spec.config import Dtype, Runner

_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ChatModel", "ChatGLMModel")
_POOLING = ("Model", "Classification", "Embedding", "ForMaskedLM", "ForRanking", "ForRetrieval")
# These reserve the first two positions for padding.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet"}


def describe(data: Mapping[str, Any], *, pooled: bool = False, sentence_length: int | None = None) -> ModelShape:
    """`pooled` and `sentence_length` come from sentence-transformers' own files. Raises `FieldError`."""
    outer = Fields(data)
    text, model_type, family = _language_model(outer)
    sizes, context = read_sizes(text), read_context(text, model_type)
    vocabulary = text.count("vocab_size", "padded_vocab_size")
    tower = read_tower(outer, sizes.hidden)
    scheme = read_scheme((outer if data.get("quantization_config") else text).section("quantization_config"))
    layers = read_layers(text, family, sizes)
    if scheme:
        layers = [
            replace(layer, tensors=tuple(scheme.apply(tensor, index) for tensor in layer.tensors))
            for index, layer in enumerate(layers)
        ]
    embedding = Tensor("embed_tokens", vocabulary, sizes.hidden, Split.VOCABULARY)
    positions = Tensor("embed_positions", context.length if family.learned_positions else 0, sizes.hidden)
    rotated = text.optional_count("qk_rope_head_dim") or int(sizes.head * context.rotary_fraction)
    usable_length = max(context.length - 2, 1) if model_type in _OFFSET_POSITIONS else context.length
    has_own_code = bool(outer.section("auto_map").data)
    return ModelShape(
        model_type=outer.text("model_type"),
        runner="pooling" if pooled or not family.causal else _runner(outer),
        dtype=_dtype(outer, text),
        heads=sizes.heads,
        kv_heads=sizes.kv_heads,
        hidden_size=sizes.hidden,
        vocab_size=vocabulary,
        max_length=sentence_length or usable_length,
        yarn_length=None if sentence_length else context.yarn_length,
        unscaled_length=context.unscaled_length,
        stack=tuple(map(shared, layers)),
        inputs=(embedding, positions),
        outputs=(Tensor("norm", family.outer_norm_vectors * sizes.hidden), *_pooler(text, family, sizes.hidden)),
        tower=tower,
        output_layer=replace(embedding, name="lm_head"),
        tied=_tied(outer, text, family),
        rotary_values=context.rotary_positions * rotated if family.rotary else 0,
        quantization=scheme.method if scheme else None,
        known=model_type in FAMILIES
        and (not text.path or knows_tower(outer.text("model_type")))
        and (scheme is None or scheme.packing is not None),
        causal=family.causal,
        has_own_code=has_own_code,
        needs_own_code=has_own_code and family.needs_own_code,
        has_tp_plan=family.has_tp_plan,
        overflows_float16=family.overflows_float16,
    )


@lru_cache(maxsize=4096)
def shared(layer: Layer) -> Layer:
    """The one object for all equal layers, so that comparing two shapes need not look inside them."""
    return layer


def _language_model(outer: Fields) -> tuple[Fields, str, Family]:
    nested = outer.section("text_config", "llm_config", "language_config")
    text = nested if nested.data else outer
    model_type = text.text("model_type") or outer.text("model_type")
    family = FAMILIES.get(model_type)
    if family is None:
        # Read as a Llama, with an MLP of the usual width where its own goes by a name that we do not know.
        text = replace(text, by_layer=True)
        return replace(text, defaults={"intermediate_size": 4 * read_sizes(text).hidden}), model_type, LLAMA
    defaults = {**family.defaults, **(family.nested_defaults if nested.data else {})}
    return replace(text, defaults=defaults), model_type, family


def _runner(config: Fields) -> Runner:
    architecture = next(iter(config.texts("architectures")), "")
    return "pooling" if architecture.endswith(_POOLING) and not architecture.endswith(_GENERATING) else "generate"


def _tied(outer: Fields, text: Fields, family: Family) -> bool:
    """Where a nested config contradicts the outer one, engines differ, and untied is the larger count."""
    key = "tie_word_embeddings"
    given = [each.flag(key) for each in (outer, text) if each.data.get(key) is not None]
    return all(given) if given else family.tied


def _dtype(outer: Fields, text: Fields) -> Dtype:
    name = (outer.text("dtype", "torch_dtype") or text.text("dtype", "torch_dtype")).removeprefix("torch.")
    if name == "float16":
        return "float16"
    return "float32" if name in ("", "float32") else "bfloat16"


def _pooler(config: Fields, family: Family, hidden: int) -> list[Tensor]:
    """BERT's dense layer over the first token, and its embedding of segments."""
    if family.causal or not family.learned_positions:
        return []
    return [Tensor("pooler", hidden + 1 + config.optional_count("type_vocab_size"), hidden)]
