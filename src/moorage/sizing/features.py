"""What each engine, release and card can run."""

from collections.abc import Iterator
from dataclasses import dataclass

from moorage.sizing.profiles import Profile, Release
from moorage.sizing.quantization import WHILE_LOADING, method_of
from moorage.sizing.settings import Settings
from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Card

LEAST_CAPABILITY = 7.0
_FIRST, _LAST = (0, 0, 0), (2**31, 0, 0)


@dataclass(frozen=True)
class Refusal:
    key: str
    reason: str
    advice: str
    certain: bool = True


@dataclass(frozen=True)
class _Method:
    since: Release
    capability: float
    until: Release = _LAST
    """From here on it takes a plugin or a flag, which we cannot see."""


_METHODS = {
    "awq": _Method(_FIRST, 7.5),
    "gptq": _Method((0, 2, 6), 6.0),
    "fp8": _Method((0, 4, 1), 7.5),
    "fbgemm_fp8": _Method((0, 5, 3), 8.0, until=(0, 15, 0)),
    "compressed-tensors": _Method((0, 5, 0), 7.5),
    "bitsandbytes": _Method((0, 5, 0), 7.0, until=(0, 28, 0)),
    "experts_int8": _Method((0, 5, 5), 8.0),
    "modelopt": _Method((0, 6, 1), 7.5),
    "mxfp4": _Method((0, 10, 1), 8.0),
    **dict.fromkeys(("fp8_per_tensor", "fp8_per_block", "fp8_per_channel"), _Method((0, 20, 0), 7.5)),
}
_MARLIN_ON_TURING = (0, 14, 0)
_MARLIN = {"awq": ((0, 5, 3), (0, 23, 0)), "gptq": ((0, 4, 3), (0, 22, 0))}
"""Since when vLLM chooses this kernel, which takes bfloat16: by itself, and even when told the plain method."""


def _spelled(release: Release) -> str:
    return ".".join(map(str, release))


def missing_features(shape: ModelShape, profile: Profile, settings: Settings, card: Card | None) -> Iterator[Refusal]:
    if profile.engine == "builtin":
        return _missing_from_builtin(shape, settings)
    return _missing_from_vllm(shape, profile, settings, card)


def _missing_from_builtin(shape: ModelShape, settings: Settings) -> Iterator[Refusal]:
    split, generates = settings.tensor_parallel_size > 1, settings.runner == "generate"
    quantized = "model" if shape.quantization else "quantization"
    for wanted, key, feature in (
        (settings.pipeline_parallel_size > 1, "pipeline_parallel_size", "run pipeline stages"),
        (settings.quantization, quantized, "run quantized weights"),
        (shape.adapter_slots, "adapters", "serve adapters"),
        (settings.kv_cache_dtype not in (None, settings.dtype), "kv_cache_dtype", "keep its cache in another type"),
        (settings.enable_expert_parallel, "enable_expert_parallel", "split a model by expert"),
        (split and not generates, "tensor_parallel_size", "split an embedding model over ranks"),
        (split and generates and not shape.has_tp_plan, "tensor_parallel_size", f"split {shape.model_type} over ranks"),
    ):
        if wanted:
            yield Refusal(key, f"the built-in engine cannot {feature}; vLLM can", "install vLLM, and set engine: vllm")


def _missing_from_vllm(shape: ModelShape, profile: Profile, settings: Settings, card: Card | None) -> Iterator[Refusal]:
    piped = settings.pipeline_parallel_size > 1
    for wanted, key, feature, since in (
        (piped, "pipeline_parallel_size", "pipeline stages", (0, 5, 1)),
        (shape.adapter_slots, "adapters", "adapters", (0, 3, 0)),
        ((settings.kv_cache_dtype or "").startswith("fp8"), "kv_cache_dtype", "an FP8 cache", (0, 3, 0)),
        (settings.enable_expert_parallel, "enable_expert_parallel", "expert parallelism", (0, 8, 0)),
        (settings.runner == "pooling", "runner", "embedding models", (0, 4, 3)),
    ):
        if wanted and profile.release < since:
            yield Refusal(key, f"vLLM {profile.version} has no {feature}", f"use vLLM {_spelled(since)} or later")
    if piped and not shape.causal:
        yield Refusal("pipeline_parallel_size", "vLLM cannot run an encoder in stages", "set pipeline_parallel_size: 1")
    if settings.enable_expert_parallel and shape.known and not any(layer.experts for layer in shape.distinct_layers):
        yield Refusal("enable_expert_parallel", "it has no experts to split", "leave enable_expert_parallel out")
    if card and (card.compute_capability or LEAST_CAPABILITY) < LEAST_CAPABILITY:
        reason = f"vLLM takes compute capability {LEAST_CAPABILITY}, and the {card.name} has {card.compute_capability}"
        yield Refusal("gpu", reason, "use a newer card, or set engine: builtin")


def unusable_quantization(shape: ModelShape, profile: Profile, settings: Settings, card: Card | None) -> Refusal | None:
    if not settings.quantization or profile.engine == "builtin":
        return None
    name = settings.quantization
    key = "model" if name == shape.quantization else "quantization"
    return (
        _wrong_for_checkpoint(shape, name)
        or _wrong_for_release(profile, name, key)
        or _wrong_for_card(shape, profile, name, key, card)
        or _wrong_for_dtype(profile, settings, name, card)
    )


def _wrong_for_checkpoint(shape: ModelShape, name: str) -> Refusal | None:
    method = method_of(name)
    if shape.quantization and method != shape.quantization and method in _METHODS:
        reason = f"its checkpoint is quantized with {shape.quantization}, not {name}"
        return Refusal("quantization", reason, "leave quantization out; the checkpoint's own is used")
    if shape.quantization or method in WHILE_LOADING:
        return None
    advice = "name a checkpoint that is quantized that way, or use fp8, which is applied while loading"
    if method in _METHODS:
        return Refusal("quantization", f"its checkpoint is not quantized, and {name} cannot be applied to it", advice)
    reason = f"Moorage does not know the method {name!r:.40}, so it counts the weights unquantized; vLLM may refuse it"
    return Refusal("quantization", reason, "check its spelling; fp8 can be applied to any checkpoint", certain=False)


def _wrong_for_release(profile: Profile, name: str, key: str) -> Refusal | None:
    method = _METHODS.get(method_of(name))
    if method and profile.release < method.since:
        return Refusal(key, f"vLLM {profile.version} has no {name}", f"use vLLM {_spelled(method.since)} or later")
    if method and profile.release >= method.until:
        reason = f"vLLM {profile.version} no longer loads {name} unless a plugin or a flag brings it back"
        advice = f"use a checkpoint of another kind, or a vLLM before {_spelled(method.until)}"
        return Refusal(key, reason, advice, certain=False)
    return None


def _wrong_for_card(shape: ModelShape, profile: Profile, name: str, key: str, card: Card | None) -> Refusal | None:
    method = _METHODS.get(method_of(name))
    if method is None:
        return None
    if card is None:
        advice = "use a GPU, or a checkpoint that is not quantized"
        if shape.quantization:
            return Refusal(key, f"only some CPU builds of vLLM run {name}", advice, certain=False)
        return Refusal(key, f"vLLM cannot apply {name} on a CPU", "use a GPU, or leave quantization out")
    least = method.capability
    if _needs_marlin(shape, name) and profile.release < _MARLIN_ON_TURING:
        least = 8.0
    if (card.compute_capability or least) >= least:
        return None
    reason = f"{name} takes compute capability {least}, and the {card.name} has {card.compute_capability}"
    return Refusal(key, reason, "use a newer card, or a checkpoint that is unquantized or quantized with GPTQ")


def _needs_marlin(shape: ModelShape, name: str) -> bool:
    """On a card without FP8 arithmetic. Eight-bit integers with a scale for each row have a kernel of their own."""
    packings = {tensor.packing for layer in shape.distinct_layers for tensor in layer.tensors if tensor.packing}
    plain_int8 = all(each.bits == 8 and not each.floating and not each.group for each in packings)
    return name.endswith("_marlin") or name in ("fp8", "modelopt") or (name == "compressed-tensors" and not plain_int8)


def _wrong_for_dtype(profile: Profile, settings: Settings, name: str, card: Card | None) -> Refusal | None:
    method = method_of(name)
    if settings.dtype == "float32" and card and method in ("awq", "gptq", "fp8", "mxfp4"):
        return Refusal("dtype", f"{name} computes in 16 bits, not in float32", "leave dtype out, or use a newer card")
    if settings.dtype == "float16" and method == "mxfp4" and profile.fits_dtype_to_card:
        return Refusal("dtype", "mxfp4 computes in bfloat16 alone", "set dtype: bfloat16")
    if settings.dtype == "bfloat16" and name in _MARLIN:
        chosen_since, forced_since = _MARLIN[name]
        if profile.release < (forced_since if settings.names_quantization else chosen_since):
            advice = "set dtype: float16" + (", or leave quantization out" if profile.release >= chosen_since else "")
            return Refusal("dtype", f"in vLLM {profile.version}, the {name} kernel computes in float16 alone", advice)
    return None
