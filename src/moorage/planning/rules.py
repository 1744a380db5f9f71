"""Whether an engine accepts a model with these settings on this card. Memory is judged elsewhere."""

from collections.abc import Iterator
from dataclasses import dataclass

from moorage.sizing.cache import CACHE_DTYPE_BYTES
from moorage.sizing.features import Refusal, missing_features, unusable_quantization
from moorage.sizing.profiles import Profile
from moorage.sizing.settings import Settings, has_bfloat16, longest_request
from moorage.sizing.shape import ModelShape
from moorage.sizing.splits import uneven_groups, uneven_split, usable_ranks
from moorage.spec.cluster import Card
from moorage.spec.findings import Code, Finding, Fix, Location, Severity


@dataclass(frozen=True)
class _Case:
    name: str
    shape: ModelShape
    profile: Profile
    settings: Settings
    card: Card | None

    def finding(self, code: Code, key: str, message: str, *fixes: str, severity: Severity = Severity.ERROR) -> Finding:
        return Finding(code, severity, message, self.name, Location(path=key), tuple(map(Fix, fixes)))

    def refused(self, code: Code, refusal: Refusal) -> Finding:
        severity = Severity.ERROR if refusal.certain else Severity.WARNING
        message = f"{self.name}: {refusal.reason}"
        return self.finding(code, refusal.key, message, refusal.advice, severity=severity)


def judge_settings(
    name: str, shape: ModelShape, profile: Profile, settings: Settings, card: Card | None
) -> list[Finding]:
    """Each finding's location is the key at fault, such as `dtype`, for the caller to resolve to a line."""
    case = _Case(name, shape, profile, settings, card)
    rules = (_features, _ranks, _stages, _quantization, _dtype, _cache_dtype, _length, _own_code, _architecture)
    return [finding for rule in rules for finding in rule(case)]


def _features(case: _Case) -> Iterator[Finding]:
    for refusal in missing_features(case.shape, case.profile, case.settings, case.card):
        yield case.refused(Code.ENGINE_LACKS_FEATURE, refusal)


def _ranks(case: _Case) -> Iterator[Finding]:
    ranks = case.settings.tensor_parallel_size
    if part := uneven_split(case.shape, case.profile, case.settings):
        code, message = Code.HEADS_NOT_DIVISIBLE, f"{case.name} has {part}, which {ranks} ranks cannot share evenly"
    elif detail := uneven_groups(case.shape, case.profile, case.settings):
        code, message = Code.QUANTIZATION_NOT_DIVISIBLE, f"{case.name} cannot be split over {ranks} ranks\n{detail}"
    else:
        return
    *others, last = map(str, usable_ranks(case.shape, case.profile, case.settings))
    fixes = [f"set tensor_parallel_size to {', '.join(others)}{' or ' if others else ''}{last}"]
    if case.profile.engine == "vllm":
        fixes.append("split it by layers with pipeline_parallel_size, which need not divide anything")
    yield case.finding(code, "tensor_parallel_size", message, *fixes)


def _stages(case: _Case) -> Iterator[Finding]:
    layers, stages = case.shape.layers, case.settings.pipeline_parallel_size
    if stages > layers:
        message = f"{case.name} has {layers} layers, too few for {stages} pipeline stages"
        advice = f"set pipeline_parallel_size to at most {layers}"
        yield case.finding(Code.HEADS_NOT_DIVISIBLE, "pipeline_parallel_size", message, advice)


def _quantization(case: _Case) -> Iterator[Finding]:
    if refusal := unusable_quantization(case.shape, case.profile, case.settings, case.card):
        yield case.refused(Code.QUANTIZATION_UNSUPPORTED, refusal)


def _dtype(case: _Case) -> Iterator[Finding]:
    dtype, card, fragile = case.settings.dtype, case.card, case.shape.overflows_float16
    if dtype == "bfloat16" and card and not has_bfloat16(card):
        message = (
            f"{case.name} would run in bfloat16, which the {card.name} lacks\n"
            f"It takes compute capability 8.0, and the card has {card.compute_capability}."
        )
        yield case.finding(
            Code.DTYPE_UNSUPPORTED, "dtype", message, f"set dtype: {'float32' if fragile else 'float16'}"
        )
    if dtype == "float16" and fragile:
        refused = case.profile.refuses_unstable_float16
        outcome = (
            f"vLLM {case.profile.version} refuses it." if refused else "It starts, but may answer with empty text."
        )
        message = f"{case.name} overflows in float16, as {case.shape.model_type} models do\n{outcome}"
        advice = f"set dtype: {'bfloat16' if has_bfloat16(card) else 'float32'}"
        severity = Severity.ERROR if refused else Severity.WARNING
        yield case.finding(Code.DTYPE_UNSUPPORTED, "dtype", message, advice, severity=severity)


def _cache_dtype(case: _Case) -> Iterator[Finding]:
    """Newer releases add formats quickly, so one that we do not know is not called wrong."""
    dtype = case.settings.kv_cache_dtype
    if dtype and dtype not in CACHE_DTYPE_BYTES and case.profile.engine == "vllm":
        message = (
            f"{case.name}: Moorage does not know the cache format {dtype!r:.40}\n"
            f"The cache is counted in {case.settings.dtype}, and vLLM may refuse the name."
        )
        advice = "use fp8, fp8_e4m3 or fp8_e5m2, or leave kv_cache_dtype out"
        yield case.finding(Code.DTYPE_UNSUPPORTED, "kv_cache_dtype", message, advice, severity=Severity.WARNING)


def _length(case: _Case) -> Iterator[Finding]:
    asked, longest = case.settings.max_model_len, longest_request(case.shape, case.profile)
    if asked > longest:
        message = f"{case.name} reads at most {longest:,} tokens, and max_model_len is {asked:,}"
        fixes = [f"set max_model_len to at most {longest}"]
        if case.shape.rotary_values:
            fixes.append("if its makers document a longer context, put their settings for it under hf_overrides")
        yield case.finding(Code.CONTEXT_BEYOND_MODEL, "max_model_len", message, *fixes)


def _own_code(case: _Case) -> Iterator[Finding]:
    if case.settings.trust_remote_code:
        return
    advice = "read that code, then set trust_remote_code: true and pin its revision"
    if case.shape.needs_own_code:
        message = f"{case.name} loads only by running code that comes with it"
        yield case.finding(Code.REMOTE_CODE_NEEDED, "trust_remote_code", message, advice)
    elif case.shape.has_own_code and not case.shape.known:
        message = f"{case.name} comes with code of its own, which the engine may need"
        yield case.finding(Code.REMOTE_CODE_NEEDED, "trust_remote_code", message, advice, severity=Severity.NOTE)


def _architecture(case: _Case) -> Iterator[Finding]:
    shape = case.shape
    if not shape.known:
        kind = f"{shape.model_type or 'no model_type'}{f', {shape.quantization}' if shape.quantization else ''}"
        weights = "come from its checkpoint's headers" if shape.weighed else "are counted as if it were a Llama"
        message = (
            f"Moorage does not know how {case.name} is built ({kind})\n"
            f"Its weights {weights}, its cache is a guess from its heads, and its margin is wider."
        )
        advice = "if it runs short of memory, set extra_memory"
        yield case.finding(Code.ARCHITECTURE_UNKNOWN, "model", message, advice, severity=Severity.NOTE)
