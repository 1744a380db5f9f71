"""Image encoders. All are a vision transformer and a projector, and differ in a few figures."""

from dataclasses import dataclass
from typing import Literal

from moorage.sizing.models.fields import MAX_LAYERS, Fields
from moorage.sizing.shape import Split, Tensor, Tower

COLOURS = 3


@dataclass(frozen=True)
class _Kind:
    projector: Literal["linear", "mlp", "merger", "adapter"] = "mlp"
    merge: int = 1
    """Patches for each token, along one side."""
    tokens_per_image: int | None = None
    """None where `image_size` decides."""
    gated: bool = False
    wide_values: int = 2
    """Tensors of the MLP's width that are alive at once."""
    frames: int = 1
    layers_dropped: int = 0


_QWEN = _Kind("merger", 2, 16384, frames=2)
_KINDS = {
    "llava": _Kind(layers_dropped=1),
    "llava_next": _Kind(tokens_per_image=2928, layers_dropped=1),
    "gemma3": _Kind("linear", 4),
    "mistral3": _Kind("mlp", 2, gated=True, wide_values=3),
    "internvl_chat": _Kind("mlp", 2, 3328),
    "kimi_vl": _Kind("merger", 2, 1024),
    "llama4": _Kind("adapter", 2, 2448),
    "qwen2_vl": _Kind("merger", 2, 16384, wide_values=3, frames=2),
    "qwen2_5_vl": _Kind("merger", 2, 16384, gated=True, wide_values=3, frames=2),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
}


def knows_tower(model_type: str) -> bool:
    return model_type in _KINDS


def read_tower(config: Fields, text_hidden: int) -> Tower | None:
    vision, model_type = config.section("vision_config"), config.text("model_type")
    if not vision.data:
        return None
    kind = _KINDS.get(model_type, _Kind())
    hidden = vision.count("embed_dim", "hidden_size", default=1024)
    width = vision.count("intermediate_size", default=int(hidden * vision.number("mlp_ratio", default=4)))
    layers = vision.count("num_hidden_layers", "depth", default=24, most=MAX_LAYERS) - kind.layers_dropped
    patch = vision.count("patch_size", default=14, most=1024) if knows_tower(model_type) else 14
    side = vision.count("image_size", default=336, most=2**14) // patch if knows_tower(model_type) else 24
    pixel_values = COLOURS * kind.frames * patch**2
    # Mistral publishes its models in a format of its own too, which vLLM prefers and whose tower it does not split.
    # Quantized copies are made from the transformers format.
    whole = model_type == "mistral3" and not config.section("quantization_config").data
    split = Split.WHOLE if whole else Split.ROWS
    tensors = (
        Tensor("patches", hidden, pixel_values),
        Tensor("layers", layers * (4 * hidden + (3 if kind.gated else 2) * width), hidden, split),
        Tensor("projector", _projector_values(vision, kind, hidden, text_hidden), split=split),
    )
    tokens = kind.tokens_per_image or max((side // kind.merge) ** 2, 1)
    return Tower(tensors, hidden, kind.wide_values * width, kind.merge**2, pixel_values, tokens)


def _projector_values(vision: Fields, kind: _Kind, hidden: int, text_hidden: int) -> int:
    merged = hidden * kind.merge**2
    match kind.projector:
        case "linear":
            return hidden * text_hidden
        case "mlp":
            return (merged + text_hidden) * text_hidden
        case "merger":
            return (1 + len(vision.counts("deepstack_visual_indexes"))) * merged * (merged + text_hidden)
        case "adapter":
            inner = vision.count("projector_output_dim", default=4096)
            return inner * (merged + inner + text_hidden)
