"""A checkpoint's `quantization_config`: how its matrices are packed, and which are left alone."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import translate

from moorage.sizing import quantization as packings
from moorage.sizing.models.fields import Fields
from moorage.sizing.quantization import EXPERTS_ONLY, Packing, method_of
from moorage.sizing.shape import Tensor

MAX_PATTERNS = 512
_SKIP_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules", "exclude_modules")
_OTHER_PARTS = re.compile(r"vis(ion|ual)|projector|audio|mtp")
_BEFORE_LAYERS = re.compile(r"^[\w.]*\.(?=layers\.)")
_REPEATED_GROUP = re.compile(r"\)[*+{]")


@dataclass(frozen=True)
class Scheme:
    method: str
    packing: Packing | None
    """None for a method that we do not know."""
    skipped_names: frozenset[str]
    skipped_patterns: tuple[re.Pattern[str], ...]

    def apply(self, tensor: Tensor, layer: int) -> Tensor:
        eligible = tensor.linear and (tensor.experts or self.method not in EXPERTS_ONLY)
        if not eligible or self._skips(f"model.layers.{layer}.{tensor.name}"):
            return tensor
        return replace(tensor, packing=self.packing)

    def _skips(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))
        return not self.skipped_names.isdisjoint(runs) or any(each.match(name) for each in self.skipped_patterns)


def read_scheme(config: Fields) -> Scheme | None:
    if not config.data:
        return None
    method = method_of(config.text("quant_method").lower()) or _implied_method(config)
    reader = _READERS.get(method)
    key = next((key for key in _SKIP_KEYS if config.texts(key)), _SKIP_KEYS[0])
    skipped = {_BEFORE_LAYERS.sub("", name) for name in config.texts(key) if not _OTHER_PARTS.search(name)}
    patterns = sorted(name for name in skipped if name.startswith("re:") or "*" in name)
    if len(patterns) > MAX_PATTERNS:
        raise config.error(key, f"has more than {MAX_PATTERNS} patterns")
    compiled = tuple(_compile(pattern, config, key) for pattern in patterns)
    return Scheme(method, reader(config) if reader else None, frozenset(skipped), compiled)


def _implied_method(config: Fields) -> str:
    if config.flag("load_in_4bit") or config.flag("load_in_8bit"):
        return "bitsandbytes"
    if config.text("quant_algo"):
        return "modelopt"
    if config.optional_count("w_bit"):
        return "awq"
    if config.optional_count("bits"):
        return "gptq"
    raise config.error("quant_method", "is missing")


def _compile(pattern: str, config: Fields, key: str) -> re.Pattern[str]:
    if not pattern.startswith("re:"):
        return re.compile(translate(f"*{pattern[:200]}*"))
    source = pattern.removeprefix("re:")
    # Python's matcher backtracks, so a pattern with many ways to repeat could take for ever.
    repeats, choices = len(re.findall(r"[*+{]", source)), len(re.findall(r"[?(]", source))
    if _REPEATED_GROUP.search(source) or repeats > 5 or choices > 8 or len(source) > 2000:
        raise config.error(key, f"has a pattern that is too intricate to match quickly: {source!r:.60}")
    try:
        return re.compile(source)
    except (re.error, OverflowError) as cause:
        raise config.error(key, f"has a broken pattern, {source!r:.60}: {cause}") from None


def _group(config: Fields, default: int) -> int | None:
    """-1 stands for a whole row."""
    return max(config.count("group_size", "q_group_size", default=default, least=-1), 0) or None


def _awq(config: Fields) -> Packing:
    bits = config.count("bits", "w_bit", default=4, most=8)
    return Packing(bits, _group(config, 128), scale_bytes=2 + bits / 8)


def _gptq(config: Fields) -> Packing:
    bits = config.count("bits", default=4, most=8)
    zero_point = 0 if config.flag("sym", default=True) else bits / 8
    return Packing(bits, _group(config, 128), scale_bytes=2 + zero_point, column_bytes=8 * config.flag("desc_act"))


def _by_block(config: Fields, key: str, otherwise: Packing) -> Packing:
    block = config.counts(key)
    if block and (len(block) != 2 or min(block) < 1):
        raise config.error(key, f"must be two sizes above 0, not {block!r:.40}")
    return replace(otherwise, group_rows=block[0], group=block[1]) if block else otherwise


def _compressed_tensors(config: Fields) -> Packing | None:
    """Of several groups the widest stands for all, until the checkpoint's headers say better."""
    groups = config.section("config_groups")
    weights = [groups.section(name).section("weights") for name in groups.data]
    return max((_compressed(each) for each in weights if each.data), key=lambda packing: packing.bits, default=None)


def _compressed(weights: Fields) -> Packing:
    bits, floating = weights.count("num_bits", most=16), weights.text("type") == "float"
    if group := _group(weights, -1):
        zero_point = 0 if weights.flag("symmetric", default=True) else bits / 8
        return Packing(bits, group, scale_bytes=1 if floating else 2 + zero_point, floating=floating)
    return _by_block(weights, "block_structure", Packing(bits, scale_bytes=4, floating=floating))


def _bitsandbytes(config: Fields) -> Packing:
    if config.flag("load_in_8bit"):
        return packings.INT8_BY_ROW
    return packings.NF4_NESTED if config.flag("bnb_4bit_use_double_quant") else packings.NF4


def _modelopt(config: Fields) -> Packing | None:
    algorithm = config.text("quant_algo").upper()
    known = {"NVFP4": packings.NVFP4, "MXFP8": packings.MXFP8, "FP8": packings.FP8_BY_TENSOR}
    return next((packing for name, packing in known.items() if name in algorithm), None)


_READERS: dict[str, Callable[[Fields], Packing | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _gptq,
    "fp8": lambda config: _by_block(config, "weight_block_size", packings.FP8_BY_TENSOR),
    "fbgemm_fp8": lambda _: packings.FP8_BY_ROW,
    "mxfp4": lambda _: packings.MXFP4,
    "compressed-tensors": _compressed_tensors,
    "bitsandbytes": _bitsandbytes,
    "modelopt": _modelopt,
}
